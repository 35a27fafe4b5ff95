"""Arrays of other libraries, on their way in and out."""
