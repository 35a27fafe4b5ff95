"""The public functions, a file per topic."""

from ndfold.api import notebook as notebook  # it adds a method, and has no function to export
