"""Compiles the job's texts in another process, to learn the fingerprints of their code.

Python's compiler cannot be interrupted, and holds the GIL. A megabyte of text takes it hundreds of
megabytes, twenty nested `finally` blocks take it minutes, and a long expression can overflow its
stack. The process starts when it is first needed, which in most jobs is never.
"""

import atexit
import marshal
import os
import socket
import subprocess
import sys
from typing import NamedTuple

from scaleprof._record.extension import load_extension

_MOST_CHARACTERS = 1 << 20  # about half a second's work
_MOST_CPU_S = 5.0
_LONGEST_WAIT_S = 30.0  # a stopped process never reaches that
# A script would be compiled anew for each job.
_SOURCE = "import sys; sys.path.append('.'); import compile_worker as w; w.serve(sys.argv[1])"


class Code(NamedTuple):
    """A code object of the program's, as the sampler describes it."""

    name: str
    first_line: int
    fingerprint: int

    @property
    def short_name(self) -> str:
        return self.name.rpartition(".")[2]


class Compiled(NamedTuple):
    whole: int | None = None  # the module's fingerprint, with all nested code
    codes: frozenset[Code] = frozenset()
    is_in_another_language: bool = False


class _Worker:
    def __init__(self) -> None:
        # Options and variables such as no_debug_ranges change the code, as they do the program's.
        options = [f"-X{name}" + f"={on}" * (on is not True) for name, on in sys._xoptions.items()]
        self._link, theirs = socket.socketpair()
        self._link.settimeout(_LONGEST_WAIT_S)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, *options, "-S", "-c", _SOURCE, load_extension().__file__],
                cwd=os.path.dirname(__file__),
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C is for the job
            )

    def compile(self, text: str, level: int) -> Compiled:
        self._link.sendall(marshal.dumps((text, level, _MOST_CPU_S)), socket.MSG_NOSIGNAL)
        with self._link.makefile("rb") as answers:
            answer = marshal.load(answers)
        if answer is None:
            return Compiled(is_in_another_language=True)
        whole, codes = answer
        return Compiled(whole, frozenset(map(Code._make, codes)))

    def stop(self) -> None:
        self._link.close()
        self._process.kill()
        self._process.wait()


_workers: list[_Worker] = []  # at most one, for one thread at a time


def compile_text(text: str | None, level: int) -> Compiled:
    """Finds no code in a text that is too much for the compiler."""
    if text is None or len(text) > _MOST_CHARACTERS:
        return Compiled()
    try:
        if not _workers:
            _workers.append(_Worker())
        return _workers[0].compile(text, level)
    except (OSError, EOFError, ValueError):
        stop_compiler()
        return Compiled()


@atexit.register
def stop_compiler() -> None:
    while _workers:
        _workers.pop().stop()
