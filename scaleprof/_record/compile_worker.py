"""The process that compiles texts for compiler.py. It runs alone, so it imports nothing of ours."""

import _signal  # type: ignore[import-not-found]  # `signal` takes longer to import than all the rest
import contextlib
import importlib.machinery
import marshal
import resource
import sys
import warnings
from types import CodeType
from typing import Any

_MOST_BYTES = 2 << 30


def serve(extension_path: str) -> None:
    """Answers each request on its standard input, until that is closed."""
    warnings.simplefilter("ignore")
    _signal.signal(_signal.SIGPROF, _signal.SIG_DFL)
    _signal.pthread_sigmask(_signal.SIG_SETMASK, ())
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # A preloaded allocator or sanitizer may have reserved more than our limit already.
    with open("/proc/self/statm", "rb") as sizes:
        most_bytes = int(sizes.read().split()[5]) * resource.getpagesize() + _MOST_BYTES
    with contextlib.suppress(ValueError):  # it has a lower limit already
        resource.setrlimit(resource.RLIMIT_DATA, (most_bytes, most_bytes))
    loader = importlib.machinery.ExtensionFileLoader("scaleprof._native", extension_path)
    spec = importlib.machinery.ModuleSpec(loader.name, loader, origin=extension_path)
    extension = loader.create_module(spec)
    loader.exec_module(extension)
    while True:
        text, level, most_cpu_s = marshal.load(sys.stdin.buffer)
        _signal.setitimer(_signal.ITIMER_PROF, most_cpu_s)  # whose signal ends this process
        marshal.dump(_describe(text, level, extension.fingerprint), sys.stdout.buffer)
        sys.stdout.buffer.flush()


def _describe(text: str, level: int, fingerprint: Any) -> Any:
    """The whole module's fingerprint, and the name, first line and fingerprint of each code.

    None if it is not Python.
    """
    try:
        module = compile(text, "<scaleprof>", "exec", dont_inherit=True, optimize=level)
    except SyntaxError:
        return None
    except (ValueError, RecursionError):
        return None, []
    codes, waiting = [], [module]
    while waiting:
        code = waiting.pop()
        waiting += (each for each in code.co_consts if isinstance(each, CodeType))
        name = getattr(code, "co_qualname", code.co_name)
        codes.append((name, code.co_firstlineno, fingerprint(code, False)))
    return fingerprint(module, True), codes
