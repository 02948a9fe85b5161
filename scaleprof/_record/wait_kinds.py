"""What a thread waits for, by its stack. C functions have no frame, so the source line tells."""

import re
from typing import NamedTuple

from scaleprof._model import StackCost
from scaleprof._record.frames import Function, StackNode

_LEAST_PART_S = 1e-6

# Files and functions in which any wait, however deep, is of one kind.
_CALLS = {
    "torch/utils/data/dataloader.py": "loader",
    "torch/distributed/distributed_c10d.py": "collective",
    "torch/distributed/_functional_collectives.py": "collective",
    "jax/experimental/multihost_utils.py": "collective",
    "horovod/torch/mpi_ops.py": "collective",
    "deepspeed/comm/comm.py": "collective",
    "torch/cuda/__init__.py:synchronize": "device",
    "torch/cuda/streams.py:synchronize": "device",
    "torch/accelerator/__init__.py:synchronize": "device",
    "torch/xpu/__init__.py:synchronize": "device",
    "torch_xla/core/xla_model.py:wait_device_ops": "device",
    "jax/_src/api.py:block_until_ready": "device",
    "concurrent/futures/_base.py": "workers",
    "concurrent/futures/process.py:shutdown": "workers",
    "joblib/parallel.py:_retrieve": "workers",
    "multiprocessing/pool.py:get": "workers",
    "multiprocessing/pool.py:next": "workers",
    "multiprocessing/pool.py:wait": "workers",
    "multiprocessing/process.py:join": "workers",
    "subprocess.py": "workers",
    "threading.py:join": "workers",
    "threading.py:_shutdown": "workers",
    "multiprocessing/queues.py": "queue",
    "queue.py": "queue",
}
# Here the loader has called the data set, whose waits are its own.
_FETCHER = "torch/utils/data/_utils/fetch.py"

# These tell only as the innermost frame, since they also run other code.
_INNERMOST_FILES = {
    "torch/nn/parallel/distributed.py": "collective",
    "multiprocessing/synchronize.py": "lock",
    "threading.py": "lock",
    "multiprocessing/connection.py": "io",
    "selectors.py": "io",
    "shutil.py": "io",
    "socket.py": "io",
    "ssl.py": "io",
    "torch/serialization.py": "io",
}


def _call_of(names: str, before: str = r"\b") -> str:
    return rf"{before}({'|'.join(names.split())})\s*\("


_COLLECTIVE = re.compile(
    _call_of("Barrier Bcast Allreduce Allgatherv? Alltoallv? Waitall Waitany", r"(?<!threading)\.")
    + "|"
    + _call_of(
        "barrier bcast (all)?reduce (all)?gatherv? scatterv? alltoall (send)?[rR]ecv Reduce Gather",
        r"(?i:\b\w*comm(_\w+)?)\.",
    ),
)
_HANDLE_WAIT = re.compile(_call_of("[wW]ait", r"\."))
_DEVICE = re.compile(_call_of("synchronize block_until_ready", r"\."))
_DEVICE_COPY = re.compile(_call_of("item cpu cuda numpy tolist to copy_", r"\."))
_PLAIN_KINDS = {
    "sleep": re.compile(_call_of("sleep")),
    "lock": re.compile(
        _call_of("acquire flock lockf")
        + r"|^\s*with\s[^(]*"
        + r"(?i:(?<![bc])lock|mutex|semaphore|condition|(?<![a-z])(sem|cond|cv)(?![a-z]))"
        + r"\w*(\[.*\])?\s*[:,]"
    ),
    "workers": re.compile(_call_of(r"wait\w* system", r"\bos\.")),
    "io": re.compile(
        _call_of(
            r"open input print p?read(into|lines?|_bytes|_text)? p?write(lines|_bytes|_text)? flush"
            r" f(data)?sync recv\w* send(all|to|msg|file) accept connect listdir scandir"
            r" getaddrinfo select\.select"
        )
    ),
}
_STRING_OR_COMMENT = re.compile(r"""(?<!f)"[^"]*"|(?<!f)'[^']*'|#.*""")


class Setting(NamedTuple):
    """What gives a call its meaning: `.item()` waits for nothing in a job with no device."""

    is_rank: bool
    has_device: bool


ALONE = Setting(is_rank=False, has_device=False)


class WaitKinds:
    def __init__(self) -> None:
        self._kinds: dict[tuple[StackNode, Setting], str | None] = {}

    def explain(self, entry: StackCost, node: StackNode, setting: Setting) -> None:
        """Says what the time is. The samples alone tell only of waits for a core or the GIL."""
        sampled, entry.waits_s = entry.waits_s, {}
        if node.is_importing:
            entry.import_cpu_s, entry.import_wait_s = entry.cpu_s, entry.blocked_s
            return
        if (node, setting) not in self._kinds:
            self._kinds[node, setting] = waits_for(node, setting)
        kind = entry.waits_for = self._kinds[node, setting]
        if _waits_for_gradients(node, setting):
            kind = "collective"
        core_s = min(sampled.get("core", 0.0), entry.blocked_s)
        rest_s = entry.blocked_s - core_s
        if kind is None:
            kind, rest_s = "lock", min(rest_s, sampled.get("lock", 0.0))
        parts = {kind: rest_s, "core": core_s}
        entry.waits_s = {kind: part_s for kind, part_s in parts.items() if part_s >= _LEAST_PART_S}


def waits_for(node: StackNode, setting: Setting) -> str | None:
    """The kind of wait that the stack stands for, whether the thread sleeps or spins there."""
    kind = None
    for function in library_calls(node):  # the outermost says the most
        path = function.library_path
        if path == _FETCHER:
            kind = None
        elif path and not kind:
            kind = _CALLS.get(path) or _CALLS.get(f"{path}:{function.short_name}")
    if kind:
        return kind
    path = node.function.library_path or ""
    return _INNERMOST_FILES.get(path) or kind_of_line(node.source, setting)


def tells_of_waits(function: Function) -> bool:
    """Whether its place among a stack's callers can decide the kind of wait."""
    path = function.library_path
    return path == _FETCHER or path in _CALLS or f"{path}:{function.short_name}" in _CALLS


def code_of(source: str) -> str:
    return _STRING_OR_COMMENT.sub("", source)


def kind_of_line(source: str, setting: Setting) -> str | None:
    code = code_of(source)
    kinds = [kind for kind, pattern in _PLAIN_KINDS.items() if pattern.search(code)]
    if _COLLECTIVE.search(code) or (setting.is_rank and not kinds and _HANDLE_WAIT.search(code)):
        return "collective"
    if _DEVICE.search(code) or (setting.has_device and _DEVICE_COPY.search(code)):
        return "device"
    return kinds[0] if len(kinds) == 1 else None


def _waits_for_gradients(node: StackNode, setting: Setting) -> bool:
    """On a CPU the backward pass runs on its caller's thread, which stops only for other ranks."""
    in_autograd = (node.function.library_path or "").startswith("torch/autograd/")
    return in_autograd and setting.is_rank and not setting.has_device


def library_calls(leaf: StackNode) -> list[Function]:
    """The frames inside the innermost line of the user's, outermost first."""
    calls = []
    node: StackNode | None = leaf
    while node and not node.is_user_code:
        calls.append(node.function)
        node = node.own_caller
    return calls[::-1]
