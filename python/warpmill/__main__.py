"""Hands over to the `warpmill` program, which is written in C and lies beside this file."""

import os
import sys
from pathlib import Path

from warpmill._prepare import SHIPPED_BUNDLE


def main() -> None:
    if SHIPPED_BUNDLE.is_dir():
        os.environ["WARPMILL_BUNDLES"] = f"{os.environ.get('WARPMILL_BUNDLES', '')}:{SHIPPED_BUNDLE}"
    os.execv(Path(__file__).with_name("warpmill-cli"), ["warpmill", *sys.argv[1:]])


if __name__ == "__main__":
    main()
