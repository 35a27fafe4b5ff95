"""The release. Clients and workers must agree on it."""

__version__ = "0.3.0"
