"""Library functions that tell what a process is for, and the names that a profile gives."""

MAIN = "main"
RANK = "rank"
LOADER_WORKER = "DataLoader worker"
POOL_WORKER = "pool worker"
CHILD = "child process"
OTHER = "other process"  # of an entry that stands for short-lived ones of several roles
AGENT = "torchrun agent"
FORK_SERVER = "fork server"
RESOURCE_TRACKER = "resource tracker"

# Frames that stand for those folded away. Each is the name of both a file and a function.
BRIEF_CALLS = "<brief library calls>"  # with none of the user's code among them
RECURSIVE_CALLS = "<recursive calls>"  # of functions that the stack shows elsewhere
RARE_CALLS = "<rare calls>"  # of any kind
RARE_GENERATED_CODE = "<rare generated code>"
STAND_INS = frozenset({BRIEF_CALLS, RECURSIVE_CALLS, RARE_CALLS, RARE_GENERATED_CODE})
TRUNCATED_FILE = "<truncated>"  # of the frame that stands for those beyond the greatest depth

SPINNING_KINDS = ("collective", "device")  # of wait, in which a thread may stay on the CPU

_ROLES = {
    "_bootstrap": {"multiprocessing/process.py": CHILD},
    "_process_worker": {
        "concurrent/futures/process.py": POOL_WORKER,
        "loky/process_executor.py": POOL_WORKER,
    },
    "_run_server": {"multiprocessing/managers.py": "manager"},
    "_serve_one": {"multiprocessing/forkserver.py": CHILD},
    "_worker_loop": {"torch/utils/data/_utils/worker.py": LOADER_WORKER},
    "_wrap": {"torch/multiprocessing/spawn.py": RANK},
    "launch_agent": {"torch/distributed/launcher/api.py": AGENT},
    "main": {
        "multiprocessing/forkserver.py": FORK_SERVER,
        "multiprocessing/resource_tracker.py": RESOURCE_TRACKER,
        "loky/backend/resource_tracker.py": RESOURCE_TRACKER,
    },
    "main_loop": {"ray/_private/worker.py": "Ray worker"},
    "spawn_main": {"multiprocessing/spawn.py": CHILD},
    "worker": {"multiprocessing/pool.py": POOL_WORKER},
}

# A thread that waits in one of these waits for another thread or process.
_COORDINATION_FILES = frozenset(
    {"threading.py", "queue.py", "selectors.py", "gevent/_threading.py"}
    | {f"concurrent/futures/{name}.py" for name in ("_base", "process", "thread")}
    | {
        f"multiprocessing/{name}.py"
        for name in ("connection", "forkserver", "pool", "popen_fork", "queues", "synchronize")
    }
)

_GRPC_SERVER = ("grpc/_server.py", "_serve")  # its thread waits there for the next request


def waits_for_others(library_path: str | None, function: str) -> bool:
    """Whether a wait in this function is one for another thread or process."""
    return library_path in _COORDINATION_FILES or (library_path, function) == _GRPC_SERVER


def role_shown_by(file: str, function: str) -> str | None:
    """The role of a process whose main thread is inside this function."""
    for ending, role in _ROLES.get(function.rpartition(".")[2], {}).items():
        if file.endswith("/" + ending):
            return role
    return None


def starts_a_process(file: str, function: str) -> bool:
    """Whether its callers are only left over: a forking parent's frames, or a `python -c` line."""
    return role_shown_by(file, function) in (CHILD, FORK_SERVER, RESOURCE_TRACKER)
