"""``python -m ndfold``."""

import sys

from ndfold.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
