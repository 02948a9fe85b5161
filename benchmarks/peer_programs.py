"""Ten of pyperformance's programs, each cut to a few hundredths of a second.

Each line of input is the index of one to run. The answer is the seconds that it took.
PYPERFORMANCE is the folder that holds that package.
"""

import importlib
import os
import sys
import time

from turn_taker import requests


def dump_json(program):
    cases = [getattr(program, name) for name in program.CASES]
    program.bench_json_dumps([(value, range(3 * count)) for value, count in cases])


PROGRAMS = {
    "deltablue": lambda program: program.delta_blue(800),
    "fannkuch": lambda program: program.fannkuch(8),
    "float": lambda program: program.benchmark(30_000),
    "hexiom": lambda program: program.main(5, 25),
    "json_dumps": dump_json,
    "nbody": lambda program: program.bench_nbody(1, "sun", 6000),
    "nqueens": lambda program: [program.bench_n_queens(7) for _ in range(2)],
    "raytrace": lambda program: program.bench_raytrace(1, 32, 32, None),
    "richards": lambda program: program.Richards().run(1),
    "spectral_norm": lambda program: program.eval_AtA_times_u([1.0] * 200),
}

if __name__ == "__main__":
    sys.path.append(f"{os.environ['PYPERFORMANCE']}/pyperformance/data-files/benchmarks")
    sys.modules["pyperf"] = time  # outside their runners, they use only its perf_counter
    programs = [importlib.import_module(f"bm_{name}.run_benchmark") for name in PROGRAMS]
    runs = list(PROGRAMS.values())
    for index in requests():
        runs[index](programs[index])
