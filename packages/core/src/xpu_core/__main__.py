import sys

from xpu_core._cli.main import main

if __name__ == "__main__":
    sys.exit(main())
