"""`python -m xetile` is the `xetile` command."""

import sys

from xetile.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
