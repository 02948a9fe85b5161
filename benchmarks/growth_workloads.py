"""Jobs that keep finding something new for the launcher to remember. Usage: NAME CPU_SECONDS."""

import asyncio
import copy
import dataclasses
import itertools
import multiprocessing
import random
import string
import sys
import threading
import time
from collections.abc import Callable, Iterator

choose = random.Random(1)
kept: list[bytes] = []


def turns(seconds: float) -> Iterator[int]:
    return itertools.takewhile(lambda _: time.process_time() < seconds, itertools.count())


def descend(depth: int, at_bottom: Callable[[], object]) -> None:
    choice = choose.random()
    if not depth:
        at_bottom()
    elif choice < 0.33:  # noqa: SIM114, since each call needs a line of its own
        descend(depth - 1, at_bottom)
    elif choice < 0.66:
        descend(depth - 1, at_bottom)
    else:
        descend(depth - 1, at_bottom)


def search(seconds: float, depth: int = 40) -> None:
    for _ in turns(seconds):
        descend(depth, lambda: sum(range(300)))


def shallow_search(seconds: float) -> None:
    search(seconds, depth=8)


def deep_search(seconds: float) -> None:
    sys.setrecursionlimit(2000)
    search(seconds, depth=1000)


def backtracking(seconds: float) -> None:
    """Each outer path is hot for a while, and never comes again."""

    def visit(depth: int) -> None:
        if not depth:
            sum(range(200_000))
        elif time.process_time() < seconds:
            visit(depth - 1)
            visit(depth - 1)

    visit(30)


def many_searches(seconds: float) -> None:
    with multiprocessing.get_context("fork").Pool(8) as pool:
        pool.map(search, [seconds / 8] * 8, chunksize=1)


def waiting_search(seconds: float) -> None:
    end_s = time.monotonic() + seconds
    while time.monotonic() < end_s:
        descend(40, lambda: time.sleep(0.003))


def allocating_search(seconds: float) -> None:
    kept.extend([b""] * 200)
    for turn in turns(seconds):
        descend(40, lambda: kept.__setitem__(turn % 200, b"x" * 100_000))  # noqa: B023


def no_recursion(seconds: float) -> None:
    """Twenty levels, on each of which one of three functions calls one of the next three."""
    level = "def f{0}_{1}(): return choose.choice((f{2}_0, f{2}_1, f{2}_2))()\n"
    text = "".join(level.format(depth, n, depth + 1) for depth in range(20) for n in range(3))
    names: dict[str, object] = {"choose": choose}
    exec(
        compile(text + "f20_0 = f20_1 = f20_2 = lambda: sum(range(900))", "<levels>", "exec"), names
    )
    for _ in turns(seconds):
        eval("f0_0()", names)


class Copied:
    def __init__(self, depth: int) -> None:
        part = Copied(depth - 1) if depth else None
        self.part = choose.choice([[part], (part,), {"part": part}])

    def __deepcopy__(self, memo: dict[int, object]) -> object:
        return copy.deepcopy(self.part, memo)


def through_a_library(seconds: float) -> None:
    for _ in turns(seconds):
        copy.deepcopy(Copied(15))


def generated_code(seconds: float) -> None:
    for turn in turns(seconds):
        text = f"def f{turn}():\n    return sum(range({100_000 + turn}))\nf{turn}()"
        exec(compile(text, f"<made {turn}>", "exec"), {})
        exec(text, {})
        eval(f"lambda: sum(range({50_000 + turn}))")()
        dataclasses.make_dataclass(f"Made{turn}", [f"field{turn}"])(turn)


def thread_names(seconds: float) -> None:
    async def step() -> None:
        sum(range(500_000))

    for _ in turns(seconds):
        name = "".join(choose.choices(string.ascii_lowercase, k=12))
        thread = threading.Thread(target=asyncio.run, args=[step()], name=name)
        thread.start()
        thread.join()


def new_coroutines(seconds: float) -> None:
    """Each also blocks the loop, on a stack of its own."""
    text = "async def task{0}():\n    await asyncio.sleep(0.02)\n    descend(20, work)"
    names = {"asyncio": asyncio, "descend": descend, "work": lambda: sum(range(1_000_000))}

    async def main() -> None:
        for turn in turns(seconds):
            made: dict[str, Callable[[], asyncio.Future[None]]] = {}
            for number in range(8 * turn, 8 * turn + 8):
                exec(compile(text.format(number), f"<task {number}>", "exec"), names, made)
            await asyncio.gather(*(each() for each in made.values()))

    asyncio.run(main())


if __name__ == "__main__":
    globals()[sys.argv[1]](float(sys.argv[2]))
