"""Which waits are those of a thread with nothing to do, as far as one stack can tell."""

import re
from enum import Enum, auto

from scaleprof._landmarks import AGENT
from scaleprof._record.frames import StackNode
from scaleprof._record.service_loops import Position, is_receiving
from scaleprof._record.wait_kinds import ALONE, code_of, library_calls, waits_for


class Seat(Enum):
    """What a thread is to the job. A wait can be idle in one seat and not in another."""

    DRIVER = auto()  # the main thread of the first process, or of a rank
    WORKER = auto()  # the main thread of another process
    BACKGROUND = auto()


# Loops in which a worker process waits to be given work.
_WORKER_LOOPS = frozenset(
    {
        ("billiard/pool.py", "workloop"),
        ("concurrent/futures/process.py", "_process_worker"),
        ("execnet/gateway_base.py", "integrate_as_primary_thread"),
        ("execnet/gateway_base.py", "serve"),
        ("joblib/externals/loky/backend/resource_tracker.py", "main"),
        ("joblib/externals/loky/process_executor.py", "_process_worker"),
        ("multiprocessing/forkserver.py", "main"),
        ("multiprocessing/managers.py", "serve_forever"),
        ("multiprocessing/pool.py", "worker"),
        ("multiprocessing/resource_tracker.py", "main"),
        ("ray/_private/worker.py", "main_loop"),
        ("torch/utils/data/_utils/worker.py", "_worker_loop"),
        ("xdist/remote.py", "get"),
    }
)

# Where a server waits for the next connection, or a supervisor for news of its workers.
_SERVER_LOOPS = frozenset(
    {
        ("billiard/pool.py", "body"),
        ("gunicorn/arbiter.py", "sleep"),
        ("gunicorn/arbiter.py", "spawn_workers"),
        ("gunicorn/arbiter.py", "stop"),
        ("gunicorn/arbiter.py", "wait_for_signals"),
        ("gunicorn/workers/gthread.py", "run"),
        ("gunicorn/workers/gthread.py", "wait_for_and_dispatch_events"),
        ("gunicorn/workers/gthread.py", "wait_for_data"),
        ("gunicorn/workers/sync.py", "wait"),
        ("http/server.py", "handle_one_request"),
        ("kombu/asynchronous/hub.py", "create_loop"),
        ("kombu/transport/virtual/base.py", "drain_events"),
        ("socketserver.py", "handle_request"),
        ("socketserver.py", "serve_forever"),
        ("uvicorn/supervisors/basereload.py", "pause"),
        ("uvicorn/supervisors/multiprocess.py", "join"),
        ("uvicorn/supervisors/multiprocess.py", "run"),
        ("xdist/dsession.py", "loop_once"),
    }
)
# Such a loop waits through these, as it does through the standard library's queues and selectors.
_TRANSPORT_FILES = frozenset(
    {"socket.py", "ssl.py", "multiprocessing/process.py", "kombu/utils/eventio.py"}
    | {f"billiard/{name}.py" for name in ("connection", "pool", "queues", "synchronize")}
)

# With no greenlet to run, the thread waits in its hub.
_HUBS = re.compile(r"gevent/hub\.py:run|eventlet/hubs/\w+\.py:(wait|do_poll)")

# A compiled event loop such as uvloop has no frames, so it idles on the line that started it.
_RUNS_A_LOOP = re.compile(r"^[^#]*\brun_(forever|until_complete)\s*\(")

_SPAWN_JOIN = ("torch/multiprocessing/spawn.py", "join")

_POOL_FILES = re.compile(r"(.*/)?(futures/\w+|pool|process_executor|threadpool\w*)\.py")
_CALLS_A_TASK = re.compile(r"\(\*[\w.]*args\b|map\(")
_LOCK_FILES = ("threading.py", "multiprocessing/synchronize.py")
_BARE_WITH = re.compile(r"\s*with\s[^(]*[:,]")  # only an `__enter__` in C can block there
_MAY_TAKE_A_LOCK = re.compile(r"^\s*with\b|\b(acquire|enter_context)\(")


def is_parked(node: StackNode, seat: Seat) -> bool:
    if is_idle_loop(node) or is_idle_hub(node) or _waits_in(node, _SERVER_LOOPS):
        return True
    if node.is_importing or _calls_a_task(node):
        return False
    if seat is Seat.BACKGROUND:
        if takes_a_lock(node):
            return node.user_frame is None and node.waits_for_others
        if node.waits_for_others:
            return not _awaits_a_condition_once(node)
        return _awaits_a_message(node) or _pauses_between_rounds(node) or _watches_a_child(node)
    if supervises(node) or (seat is Seat.WORKER and in_worker_loop(node)):
        return True
    if seat is Seat.WORKER:
        # To wait for one of its own threads is a process's own business, as it is the driver's.
        return node.function.library_path != "threading.py" and _awaits_a_message(node)
    return ".accept(" in code_of(node.charged_frame.source) and _awaits_a_message(node)


def is_parked_if_idle(node: StackNode, is_joined: bool) -> bool:
    """For a thread that used next to no CPU and never ended. Not all of those had nothing to do."""
    if node.user_frame is None:
        return not _is_in_a_task(node)
    if takes_a_lock(node) or _is_in_a_task(node) or _awaits_a_condition_once(node):
        return False
    kind = waits_for(node, ALONE)
    if kind is None and _MAY_TAKE_A_LOCK.search(code_of(node.charged_frame.source)):
        return False
    position, is_asleep = Position(node), kind == "sleep"
    if position.is_in_bounded_loop or position.follows_a_message:
        return False
    if is_joined:
        return is_asleep and position.is_in_endless_loop
    return is_asleep or not position.follows_a_request


def is_idle_loop(node: StackNode) -> bool:
    """Whether a wait here is that of an event loop with no task to run."""
    if node.function.library_path == "selectors.py":
        return node.caller is not None and node.caller.function.short_name == "_run_once"
    return bool(_RUNS_A_LOOP.search(node.source))


def is_idle_hub(node: StackNode) -> bool:
    return bool(_HUBS.fullmatch(f"{node.function.library_path}:{node.function.short_name}"))


def in_worker_loop(node: StackNode) -> bool:
    return _waits_in(node, _WORKER_LOOPS)


def takes_a_lock(node: StackNode) -> bool:
    """A mutex or a semaphore, which another thread holds. An event or a condition is neither."""
    kind = waits_for(node, ALONE)
    if node.function.library_path not in _LOCK_FILES:
        return kind == "lock" or (kind is None and bool(_BARE_WITH.match(code_of(node.source))))
    names = {each.short_name for each in library_calls(node) if each.library_path in _LOCK_FILES}
    return kind == "lock" and not names.isdisjoint({"acquire", "__enter__", "_acquire_restore"})


def has_time_limit(node: StackNode) -> bool:
    """`Condition.wait`, on which events, queues and futures rest, has a line for each case."""
    in_condition = node.function.library_path == "threading.py" and "waiter." in node.source
    return (in_condition and "timeout" in node.source) or waits_for(node, ALONE) == "sleep"


def _awaits_a_condition_once(node: StackNode) -> bool:
    """The user's own condition, with no loop around it in which the thread would take more work."""
    calls = [(each.library_path, each.short_name) for each in library_calls(node)]
    if node.user_frame is None or calls[-1:] != [("threading.py", "wait")]:
        return False
    is_direct = calls[:-1] in ([], [("threading.py", "wait_for")])
    return is_direct and not has_time_limit(node) and not Position(node).comes_back


def _awaits_a_message(node: StackNode) -> bool:
    return (
        is_receiving(node)
        and is_receiving(node.charged_frame)
        and waits_for(node, ALONE) in (None, "io", "queue")
        and not _is_in_a_task(node)
        and Position(node).awaits_a_message
    )


def _pauses_between_rounds(node: StackNode) -> bool:
    """As a library's monitoring thread does."""
    if node.user_frame or waits_for(node, ALONE) != "sleep" or _is_in_a_task(node):
        return False
    position = Position(node)
    is_at_rest = position.is_loop_itself and not position.follows_a_message
    return position.is_in_endless_loop and is_at_rest


def _watches_a_child(node: StackNode) -> bool:
    """A library's thread that waits for the end of a process which another thread started."""
    if node.user_frame or waits_for(node, ALONE) != "workers" or _is_in_a_task(node):
        return False
    calls = (call for call in library_calls(node) if call.library_path == "subprocess.py")
    return all("wait" in call.short_name for call in calls)


def _waits_in(node: StackNode, loops: frozenset[tuple[str, str]]) -> bool:
    while (node.function.library_path, node.function.short_name) not in loops:
        is_transport = node.waits_for_others or node.function.library_path in _TRANSPORT_FILES
        if not (is_transport and node.own_caller):
            return False
        node = node.own_caller
    return True


def supervises(node: StackNode) -> bool:
    """It only waits for the ranks that it has started."""
    return any(
        function.role == AGENT or (function.library_path, function.short_name) == _SPAWN_JOIN
        for function in library_calls(node)
    )


def _calls_a_task(node: StackNode) -> bool:
    """A pool's line. It is the innermost if the task is a built-in, which has no frame."""
    is_pool = _POOL_FILES.fullmatch(node.function.library_path or "")
    return bool(is_pool and _CALLS_A_TASK.search(node.source))


def _is_in_a_task(node: StackNode | None) -> bool:
    while node and not _calls_a_task(node):
        node = node.own_caller
    return node is not None
