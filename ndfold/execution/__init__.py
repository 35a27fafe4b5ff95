"""Planning and running what users ask for: computing, saving and storing."""
