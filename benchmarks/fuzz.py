"""Runs the tests of damaged input with many more inputs than usual, and new ones each time.

Exits 1 if one gives a traceback, or takes over 10 s of CPU time or 1 GiB of memory.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to pytest.")
    parser.add_argument("--scale", type=float, default=20, help="times as many (default: 20)")
    options, others = parser.parse_known_args()
    command = [sys.executable, "-m", "pytest", "-q", *sorted(ROOT.glob("tests/test_fuzz_*.py"))]
    environment = os.environ | {"FUZZ_SCALE": str(options.scale)}
    return int(subprocess.run([*command, *others], cwd=ROOT, env=environment).returncode != 0)


if __name__ == "__main__":
    sys.exit(main())
