"""How likely a stack is to be the one that threads with no Python frames work for."""

import re
import struct
from enum import IntEnum

from scaleprof._record.spool import check_amount
from scaleprof._record.stacks import StackNode
from scaleprof._record.wait_kinds import code_of

_SOCKET_FILES = ("socket.py", "ssl.py")
# Modules of the standard library that start no threads, and calls that only wait.
_PLAIN_MODULES = "base64 bz2 gzip hashlib hmac json lzma math os pickle random re select time zlib"
_PLAIN_CALL = re.compile(
    rf"({'|'.join(_PLAIN_MODULES.split())})\..*|(.*\.)?(sleep|accept|recv\w*|sendall|flush)"
)
_CALL = re.compile(r"(?<![\w.])([^\W\d][\w.]*)\(")  # not a method of another call's result


class Likelihood(IntEnum):
    NONE = 0
    LOW = 1  # its operators may still have helpers
    HIGH = 2


def likelihood_of_helpers(node: StackNode) -> Likelihood:
    if node.function.library_path in _SOCKET_FILES:
        return Likelihood.NONE
    calls = _CALL.findall(code_of(node.source))
    is_plain = calls and all(map(_PLAIN_CALL.fullmatch, calls))
    return Likelihood.LOW if is_plain else Likelihood.HIGH


def helper_cpu_in(record: bytes) -> tuple[int, int]:
    if len(record) != 16:
        raise ValueError("a record has the wrong length")
    since_ns, cpu_ns = struct.unpack("<qq", record)
    check_amount(cpu_ns)
    return since_ns, cpu_ns
