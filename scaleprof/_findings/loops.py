"""The loop that a line runs in, and the time that a thread spends in that loop."""

import ast
import warnings
from typing import NamedTuple

from scaleprof._job import Job, steady_wall_s

_LOOPS = (ast.For, ast.AsyncFor, ast.While)
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


class _Block(NamedTuple):
    first: int
    last: int
    is_loop: bool  # or else a function


class Loops:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._blocks: dict[str, list[_Block]] = {}
        self._inside: dict[tuple[str, _Block], list[int | None]] = {}

    def wall_s(self, thread: int, stack: int) -> float | None:
        """The thread's time in the user's innermost loop around the stack, if there is one."""
        for frame in self._job.user_frames(stack):
            blocks = self._blocks_of(frame.file)
            around = [block for block in blocks if block.first <= frame.line <= block.last]
            if around and max(around).is_loop:
                inside = self._stacks_inside(frame.file, max(around))
                costs = self._job.costs_of[thread]
                return sum(steady_wall_s(cost) for cost in costs if inside[cost.stack] is not None)
        return None

    def _stacks_inside(self, file: str, loop: _Block) -> list[int | None]:
        if (file, loop) not in self._inside:
            self._inside[file, loop] = self._job.innermost(
                lambda frame: frame.file == file and loop.first <= frame.line <= loop.last
            )
        return self._inside[file, loop]

    def _blocks_of(self, file: str) -> list[_Block]:
        if file not in self._blocks:
            self._blocks[file] = _blocks(self._job.profile.sources.get(file, ""))
        return self._blocks[file]


def syntax_tree(source: str) -> ast.Module:
    """Empty if the text cannot be parsed."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # they would land on the program's stderr
            return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return ast.Module([], [])


def _blocks(source: str) -> list[_Block]:
    return [
        _Block(node.lineno, node.end_lineno or node.lineno, isinstance(node, _LOOPS))
        for node in ast.walk(syntax_tree(source))
        if isinstance(node, _FUNCTIONS) or (isinstance(node, _LOOPS) and not _yields(node))
    ]


def _yields(loop: ast.AST) -> bool:
    """A generator's loop only passes items on to the loop that does the work."""
    return any(isinstance(node, (ast.Yield, ast.YieldFrom)) for node in ast.walk(loop))
