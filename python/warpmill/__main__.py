"""Hands over to the `warpmill` program, which is written in C and lies beside this file."""

import os
import sys

from warpmill._emit import PROGRAM
from warpmill._prepare import SHIPPED_BUNDLE


def main() -> None:
    if SHIPPED_BUNDLE.is_dir():
        os.environ["WARPMILL_BUNDLES"] = f"{os.environ.get('WARPMILL_BUNDLES', '')}:{SHIPPED_BUNDLE}"
    os.execv(PROGRAM, ["warpmill", *sys.argv[1:]])


if __name__ == "__main__":
    main()
