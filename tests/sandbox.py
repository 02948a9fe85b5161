"""Runs a command under a seccomp filter: `python sandbox.py refuse|kill CALL[,CALL] COMMAND...`."""

import ctypes
import errno
import os
import platform
import struct
import sys
import types

_NUMBERS = {
    "x86_64": {
        "openat": 257,
        "prctl": 157,
        "process_vm_readv": 310,
        "perf_event_open": 298,
        "timer_create": 222,
        "close_range": 436,
    },
    "aarch64": {
        "openat": 56,
        "prctl": 167,
        "process_vm_readv": 270,
        "perf_event_open": 241,
        "timer_create": 107,
        "close_range": 436,
    },
}
_VERDICTS = {"refuse": 0x50000 | errno.EPERM, "kill": 0x80000000, "allow": 0x7FFF0000}
_LOAD_NUMBER, _SKIP_UNLESS_EQUAL, _RETURN = 0x20, 0x15, 0x06
_PR_SET_NO_NEW_PRIVS, _SET_MODE_FILTER, _FOR_ALL_THREADS = 38, 1, 1
_PR_SET_SECCOMP, _MODE_FILTER = 22, 2


def _confine_with_libseccomp(verdict, calls):
    library = ctypes.CDLL("libseccomp.so.2")
    library.seccomp_init.restype = ctypes.c_void_p
    rules = ctypes.c_void_p(library.seccomp_init(_VERDICTS["allow"]))
    for call in calls.split(","):
        number = _NUMBERS[platform.machine()][call]
        assert library.seccomp_rule_add(rules, ctypes.c_uint(_VERDICTS[verdict]), number, 0) == 0
    assert library.seccomp_load(rules) == 0


def confine(verdict, calls, way="syscall"):
    """The way "unseen" stands for compiled code: the sampler cannot read its argument."""
    if way == "libseccomp":
        _confine_with_libseccomp(verdict, calls)
        return
    steps = [(_LOAD_NUMBER, 0, 0, 0)]
    for call in calls.split(","):
        number = _NUMBERS[platform.machine()][call]
        steps += [(_SKIP_UNLESS_EQUAL, 0, 1, number), (_RETURN, 0, 0, _VERDICTS[verdict])]
    steps.append((_RETURN, 0, 0, _VERDICTS["allow"]))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    libc, seccomp = ctypes.CDLL(None), {"x86_64": 317, "aarch64": 277}[platform.machine()]
    assert libc.prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0))) == 0
    if way == "prctl":
        assert libc.prctl(ctypes.c_int(_PR_SET_SECCOMP), ctypes.c_ulong(_MODE_FILTER), program) == 0
        return
    if way == "unseen":
        seccomp = types.SimpleNamespace(_as_parameter_=seccomp)
    assert libc.syscall(seccomp, _SET_MODE_FILTER, _FOR_ALL_THREADS, program) == 0


if __name__ == "__main__":
    confine(*sys.argv[1:3])
    os.execv(sys.argv[3], sys.argv[3:])
