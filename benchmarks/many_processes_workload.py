"""Does COUNT of one thing that a job can do without end: python THIS_FILE KIND COUNT.

One in the middle is hot. The last line of output is JSON, with what the profile is compared with.
"""

import contextlib
import json
import multiprocessing
import os
import resource
import shutil
import subprocess
import sys
import time
import uuid
from collections.abc import Callable
from pathlib import Path

HOT_S = 1.0
COLD = "sum(range(200_000))\n"
HOT = f"""\
import time
end = time.thread_time() + {HOT_S}
while time.thread_time() < end: sum(range(2000))  # hot
"""


def word(number: int) -> str:
    """Names that differ only in their digits are one role."""
    return "".join(chr(ord("a") + int(digit)) for digit in str(number))


def run_script(name: str, text: str, **variables: str) -> None:
    Path(name).write_text(text)
    subprocess.run([sys.executable, name], check=True, env={**os.environ, **variables})


def run_text(name: str, text: str) -> None:
    exec(compile(text, name, "exec"), {})


def run_program(number: int, text: str) -> None:
    os.symlink(shutil.which("sleep") or "", f"program_{word(number)}")
    subprocess.run([f"./program_{word(number)}", "0.05"], check=False)
    if text == HOT:
        run_script("hot.py", text)


def leave_a_zombie(number: int, text: str) -> None:
    if not (pid := os.fork()):
        run_text("<hot>" if text == HOT else "<cold>", text)
        os._exit(0)
    os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
    time.sleep(0.03)


def import_module(number: int, text: str) -> None:
    Path(f"module_{number}.py").write_text(text if text == HOT else text * 5)
    sys.path_importer_cache.clear()
    __import__(f"module_{number}")
    del sys.modules[f"module_{number}"]


def use_a_pool(number: int, text: str) -> None:
    with multiprocessing.get_context("fork").Pool(2, maxtasksperchild=1) as pool:
        pool.apply(run_text, ("<hot>" if text == HOT else "<cold>", text))


STEPS: dict[str, Callable[[int, str], None]] = {
    "same script": lambda n, text: run_script("hot.py" if text == HOT else "job.py", text),
    "distinct scripts": lambda n, text: run_script(f"job_{word(n)}.py", text),
    "hashed scripts": lambda n, text: run_script(f"job_{uuid.uuid4().hex}.py", text),
    "edited script": lambda n, text: run_script("job.py", f"{text.rstrip()} {'#' * n}\n"),
    "large scripts": lambda n, text: run_script(f"job_{n}.py", text + f"# {n:98}\n" * 3000),
    "distinct ranks": lambda n, text: run_script(f"job{text == HOT}.py", text, RANK=str(n)),
    "distinct programs": run_program,
    "zombies": leave_a_zombie,
    "pools": use_a_pool,
    "compiled texts": lambda n, text: run_text(f"<text {n}>", text if text == HOT else text * 5),
    "new modules": import_module,
}
CHAINS = "chain of execs", "chain of forks"


def report() -> None:
    with contextlib.suppress(ChildProcessError):
        while True:
            os.wait()
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    cpu_s = sum(usage.ru_utime + usage.ru_stime for usage in usages)
    print(json.dumps({"cpu_s": cpu_s, "ended_s": time.monotonic()}), flush=True)


def work(number: int, count: int) -> None:
    run_text(*(("<hot>", HOT) if number == count // 2 else ("<cold>", COLD * 5)))


def main() -> None:
    kind, count, done = sys.argv[1], int(sys.argv[2]), int(sys.argv[3]) if sys.argv[3:] else 0
    sys.path.insert(0, os.getcwd())
    if not done:
        print(os.getpid(), flush=True)
    if kind == "chain of execs" and done < count:
        work(done, count)
        os.execv(sys.executable, [sys.executable, __file__, kind, str(count), str(done + 1)])
    elif kind == "chain of forks":
        import ctypes

        ctypes.CDLL(None).prctl(36, 1)  # PR_SET_CHILD_SUBREAPER, so that it can wait for them all
        if not os.fork():
            for number in range(count):
                work(number, count)
                if os.fork():
                    break
            os._exit(0)
    elif kind in STEPS:
        for number in range(count):
            STEPS[kind](number, HOT if number == count // 2 else COLD)
    report()


if __name__ == "__main__":
    main()
