"""The workloads of memory.py. The arguments name one, and a clock of `time`.

Each line of input asks for one turn of about 0.1 s. The answer is the seconds that it took.
"""

import json
import sys
import time
from collections.abc import Callable

from call_heavy import descend
from turn_taker import requests

Turn = Callable[[], object]


class Point:
    def __init__(self, x: int, label: str) -> None:
        self.x, self.label = x, label


def calls() -> Turn:
    return lambda: descend(37, 1_000_000)


def objects() -> Turn:
    """Next to nothing but small objects that come and go, among many that stay."""
    staying = [Point(n, str(n)) for n in range(500_000)]

    def turn() -> int:
        for _ in range(25):
            points = [Point(n * 1000, f"point {n}") for n in range(5000)]
            by_label = {point.label: [point.x, point.x + 1] for point in points}
        return len(by_label) + len(staying)

    return turn


def text() -> Turn:
    """Parsing, and a long string that is reallocated for every word."""
    document = json.dumps([{"id": n, "tags": ["a" * (n % 900), "b"]} for n in range(4000)])

    def turn() -> None:
        for _ in range(6):
            joined = ""
            for row in json.loads(document):
                for tag in row["tags"] * 2:
                    joined += tag

    return turn


def arrays() -> Turn:
    """Temporaries from 8 KB to 2 MB. The largest are all sampled."""
    import numpy as np

    operands = [(np.ones(size), 4_000_000 // size) for size in (1000, 30_000, 250_000)]

    def turn() -> None:
        for operand, count in operands:
            for _ in range(count):
                (np.sqrt(operand * 2 + 1) - operand).sum()

    return turn


def training() -> Turn:
    import torch
    from torch import nn

    torch.set_num_threads(1)
    model = nn.Sequential(nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 64), nn.LayerNorm(64))
    optimizer = torch.optim.Adam(model.parameters())

    def turn() -> None:
        for batch in (8, 8, 8, 8, 64, 512) * 10:
            optimizer.zero_grad()
            model(torch.randn(batch, 64)).square().mean().backward()
            optimizer.step()

    return turn


WORKLOADS = {make.__name__: make for make in (calls, objects, text, arrays, training)}

if __name__ == "__main__":
    take_turn, clock = WORKLOADS[sys.argv[1]](), getattr(time, sys.argv[2])
    for _ in requests(clock):
        take_turn()
