"""Which waits are those of a thread with nothing to do."""

import re

from scaleprof._landmarks import AGENT
from scaleprof._record.stacks import StackNode

# Loops in which a worker process waits to be given work.
_WORKER_LOOPS = frozenset(
    {
        ("concurrent/futures/process.py", "_process_worker"),
        ("joblib/externals/loky/backend/resource_tracker.py", "main"),
        ("joblib/externals/loky/process_executor.py", "_process_worker"),
        ("multiprocessing/forkserver.py", "main"),
        ("multiprocessing/managers.py", "serve_forever"),
        ("multiprocessing/pool.py", "worker"),
        ("multiprocessing/resource_tracker.py", "main"),
        ("ray/_private/worker.py", "main_loop"),
        ("torch/utils/data/_utils/worker.py", "_worker_loop"),
    }
)

# A compiled event loop such as uvloop has no frames, so it idles on the line that started it.
_RUNS_A_LOOP = re.compile(r"^[^#]*\brun_(forever|until_complete)\s*\(")

_SPAWN_JOIN = ("torch/multiprocessing/spawn.py", "join")


def is_idle_loop(node: StackNode) -> bool:
    """Whether a wait here is that of an event loop with no task to run."""
    if node.function.library_path == "selectors.py":
        return node.caller is not None and node.caller.function.short_name == "_run_once"
    return bool(_RUNS_A_LOOP.search(node.source))


def is_parked(node: StackNode, is_main: bool, is_first_process: bool) -> bool:
    if is_idle_loop(node):
        return True
    if is_main:
        return _supervises(node) or (_in_worker_loop(node) and not is_first_process)
    return node.waits_for_others


def _supervises(node: StackNode | None) -> bool:
    while node and not node.is_user_code:
        function = node.function
        if function.role == AGENT or (function.library_path, function.short_name) == _SPAWN_JOIN:
            return True
        node = node.own_caller
    return False


def _in_worker_loop(node: StackNode) -> bool:
    while (node.function.library_path, node.function.short_name) not in _WORKER_LOOPS:
        if not (node.waits_for_others and node.caller):
            return False
        node = node.caller
    return True
