"""Where arrays are stored: a file per format, behind the protocol in `protocol.py`."""
