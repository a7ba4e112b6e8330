"""`python -m precision_guard`, which is the `precision-guard` command."""

import sys

from precision_guard._cli import main

if __name__ == "__main__":
    sys.exit(main())
