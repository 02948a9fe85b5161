"""Checks that a sample costs no more in very long code than in short code. Exits 1 on a miss.

Each size runs a million lines of straight-line code, in copies that each run once. That is the
worst case, since all of each line table has to be decoded.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

SIZES = (20_000, 100_000, 500_000)
MAX_GROWTH = 1.5
MIN_SHARE_OF_RATE = 0.9

WORKLOAD = """
import sys, time
from scaleprof._record.extension import load_extension

lines = int(sys.argv[1])
code = compile("x = sum(range(150))\\n" * lines, "<long>", "exec")
copies = [code.replace() for _ in range(1_000_000 // lines)]
before, start_s = load_extension().handler_totals(), time.thread_time()
for each in copies:
    exec(each)
after, cpu_s = load_extension().handler_totals(), time.thread_time() - start_s
samples, handler_ns = after[0] - before[0], after[1] - before[1]
print(samples / cpu_s, handler_ns / samples / 1e3, handler_ns / cpu_s / 1e7)
"""


def main() -> int:
    rates, costs = [], []
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "workload.py").write_text(WORKLOAD)
        for lines in SIZES:
            command = [sys.executable, "-m", "scaleprof", "-q", "workload.py", str(lines)]
            rate_hz, cost_us, share_pct = map(
                float, subprocess.check_output(command, cwd=folder).split()
            )
            print(
                f"{lines:,} lines: {rate_hz:.0f} Hz, {cost_us:.0f} us a sample ({share_pct:.1f}%)"
            )
            rates.append(rate_hz)
            costs.append(cost_us)
    is_met = costs[-1] <= MAX_GROWTH * costs[0] and min(rates) >= MIN_SHARE_OF_RATE * 250
    print("met" if is_met else "MISSED")
    return int(not is_met)


if __name__ == "__main__":
    sys.exit(main())
