"""Profiles a small program with the installed scaleprof. cibuildwheel runs it on each wheel."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from helpers import SPIN, cpu

with tempfile.TemporaryDirectory() as folder:
    Path(folder, "script.py").write_text(SPIN + "spin(1)")
    subprocess.run([sys.executable, "-m", "scaleprof", "script.py"], cwd=folder, check=True)
    lines = json.loads(Path(folder, "scaleprof.json").read_text())["lines"]
    hottest = max(lines, key=cpu)
    assert (hottest["function"], round(cpu(hottest))) == ("spin", 1), hottest
    assert "# spinning" in Path(folder, "scaleprof.html").read_text()
