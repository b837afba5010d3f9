"""Hands over to the `warpmill` program, which is written in C and lies beside this file."""

import os
import sys
from pathlib import Path


def main() -> None:
    os.execv(Path(__file__).with_name("warpmill-cli"), ["warpmill", *sys.argv[1:]])


if __name__ == "__main__":
    main()
