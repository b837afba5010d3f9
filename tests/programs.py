"""Runs the command line and the C test tools."""

import hashlib
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
BUILD = Path(os.environ.get("WARPMILL_BUILD", ROOT / "build"))

# The digest is there because the kernel cache sees only the options. The path is from ROOT.
_DIGEST = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(ROOT.glob("tests/emulation/*.h")))).hexdigest()
EMULATION = f"-Itests/emulation --pre-include=tests/emulation/tcgen05.h -DEMULATION_{_DIGEST[:16]} -DWM_BOUNDED_WAITS"


def run(*command, status=0, **environment):
    """Its output and error text. A variable set to None is removed."""
    env = {name: str(value) for name, value in {**os.environ, **environment}.items() if value is not None}
    done = subprocess.run([*map(str, command)], env=env, capture_output=True, text=True, timeout=600, check=False)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def cli(line, **arguments):
    return run(sys.executable, "-m", "warpmill", *line.split(), **arguments)
