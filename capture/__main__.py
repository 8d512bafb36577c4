"""`python -m capture` is the `capture` command."""

import sys

from capture._cli import main

if __name__ == "__main__":
    sys.exit(main())
