"""Takes a million samples of tests/stress, at the highest rate.

Runs take turns with and without --memory, through the command and through the Python API. The
API's are one long block, or a series of short ones. Exits 1 on a crash, a hang, or a frame with a
wrong function, file or line.
"""

import argparse
import itertools
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from stress.runs import stress

# The form, and its CPU seconds. A series of short blocks spends most of its time between them.
TURNS = {
    "command": [("plain", 15), ("memory", 15)],
    "api": [("api", 5), ("block", 15), ("memory block", 15)],
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=1_000_000, help="(default: a million)")
    parser.add_argument("--seed", type=int, default=100, help="of the first run (default: 100)")
    parser.add_argument("--through", choices=TURNS, help="only this way in (default: both)")
    options = parser.parse_args()
    turns = TURNS[options.through] if options.through else [*TURNS["command"], *TURNS["api"]]

    print(f"Python {sys.version}")
    samples = made_samples = 0
    for seed, (form, seconds) in enumerate(itertools.cycle(turns), options.seed):
        outcome = stress(form, seed, seconds)
        samples += outcome.samples
        made_samples += outcome.samples_in_made_code
        print(f"seed {seed}, {form}: {outcome.samples:,} samples", flush=True)
        if outcome.faults:
            print("FAILED", *outcome.faults[:20], sep="\n")
            return 1
        if samples >= options.samples:
            break
    print(f"{samples:,} samples, {made_samples:,} of them in code that was made and dropped")
    print("no crash, hang or wrong name")
    return 0


if __name__ == "__main__":
    sys.exit(main())
