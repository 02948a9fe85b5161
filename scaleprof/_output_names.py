"""The names under which the launchers of one job keep their files apart."""

import itertools
import os
import re
from collections.abc import Mapping, Sequence

from scaleprof._errors import UsageError
from scaleprof._exports import split_ending
from scaleprof._ranks import ranks_in, whole_number

_PLACEHOLDER = re.compile(r"\{(\w+)\}")
_DEFAULT_STEM = "scaleprof"

# As torchrun, DeepSpeed, Accelerate and Lightning spell them.
_NODE_OPTIONS = ("--node-rank", "--machine-rank")
_NODE_VARIABLES = ("GROUP_RANK", "PET_NODE_RANK", "NODE_RANK")
_NODE_COUNT_OPTIONS = ("--nnodes", "--num-nodes", "--num-machines")
_NODE_COUNT_VARIABLES = ("GROUP_WORLD_SIZE", "PET_NNODES")


def filled_in(name: str, environment: Mapping[str, str], arguments: Sequence[str]) -> str:
    """With {host}, {rank} and {pid} replaced. A process that is no rank counts as rank 0."""
    number, _ = _place(environment, arguments)
    values = {
        "host": _host() if "{host}" in name else "",
        "rank": str(number),
        "pid": str(os.getpid()),
    }
    for word in _PLACEHOLDER.findall(name):
        if word not in values:
            raise UsageError(
                f"{name!r} holds the unknown {{{word}}}; use {{host}}, {{rank}} or {{pid}}"
            )
    return _PLACEHOLDER.sub(lambda match: values[match[1]], name)


def kept_apart(name: str, environment: Mapping[str, str], arguments: Sequence[str]) -> str:
    """With what it lacks to differ from the names of the job's other launchers."""
    if "{pid}" in name:
        return name
    _, tag = _place(environment, arguments)
    tags = [tag] if tag and not any(word in name for word in _stand_ins(tag)) else []
    # A name of the user's own may hold the task's number already.
    task = whole_number(environment.get("SLURM_ARRAY_TASK_ID", ""))
    if task is not None and split_ending(name)[0] == _DEFAULT_STEM:
        tags.insert(0, f"task{task}")
    # The profile of the attempt that failed is the one that tells why.
    if restarts := whole_number(environment.get("TORCHELASTIC_RESTART_COUNT", "")):
        tags.append(f"restart{restarts}")
    return _tagged(name, tags)


def _stand_ins(tag: str) -> tuple[str, ...]:
    """The placeholders that tell launchers apart as well as the tag does."""
    if tag == "{host}":
        return ("{host}",)
    return ("{rank}",) if tag.startswith("rank") else ("{rank}", "{host}")


def private_name(name: str) -> str:
    """For when another writer has turned out to use `name`."""
    return _tagged(name, [f"{_host()}-{os.getpid()}"])


def _tagged(name: str, tags: list[str]) -> str:
    stem, extension = split_ending(name)
    return ".".join([stem, *tags]) + extension


def _host() -> str:
    import socket  # it takes 7 ms

    return re.sub(r"[^\w.-]", "_", socket.gethostname()).strip(".") or "localhost"


def _place(environment: Mapping[str, str], arguments: Sequence[str]) -> tuple[int, str | None]:
    """This launcher's number, and the tag for its files if it is one of several."""
    ranks = ranks_in(environment)
    for rank in ranks:
        if rank.number or (rank.world_size or 0) > 1:
            return rank.number, f"rank{rank.number}"
    if ranks and all(rank.world_size is None for rank in ranks):
        return 0, "rank0"

    # One launcher on each node, around the starter of that node's ranks.
    node = whole_number(_setting(_NODE_OPTIONS, _NODE_VARIABLES, environment, arguments))
    node_range = _setting(_NODE_COUNT_OPTIONS, _NODE_COUNT_VARIABLES, environment, arguments)
    most_nodes = whole_number(node_range.rpartition(":")[2])
    if node or (node == 0 and most_nodes != 1 and not ranks):
        return node, f"node{node}"
    return 0, "{host}" if (most_nodes or 0) > 1 else None


def _setting(
    options: Sequence[str],
    variables: Sequence[str],
    environment: Mapping[str, str],
    arguments: Sequence[str],
) -> str:
    # Split again, since the starter may stand inside `bash -c '...'`.
    words = re.split(r"[\s=]+", " ".join(arguments))
    for word, value in itertools.pairwise(words):
        if word.replace("_", "-") in options and value[:1].isdigit():
            return value
    return next((environment[name] for name in variables if name in environment), "")
