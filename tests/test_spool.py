"""The launcher's side of the spool, on records made by hand."""

import os
import socket
import struct

import pytest

from scaleprof._record.border import Border
from scaleprof._record.fold import Fold
from scaleprof._record.greeting import Doorway
from scaleprof._record.history import History
from scaleprof._record.sources import Sources
from scaleprof._record.spool import SAMPLE_STANDING, Kind, parse_records
from scaleprof._record.stacks import StackTable

MS = 1_000_000


def record(kind, layout, *fields):
    body = struct.pack("<" + layout, *fields)
    body += bytes(-len(body) % 8)
    return struct.pack("<HH4x", kind, 1 + len(body) // 8) + body


def start(thread, name, is_main=False):
    return record(Kind.THREAD_START, "II120s", thread, is_main, name)


def end(thread, cpu_ms):
    return record(Kind.THREAD_END, "Qqq", thread, cpu_ms * MS, 0)


def sample(at_ms, line, thread=1, flags=0, user_ms=0, wait_ms=0):
    fields = at_ms * MS, 100 + line, thread, flags, user_ms * MS, 0, wait_ms * MS
    return record(Kind.SAMPLE, "qQIIqqq", *fields)


def fold(*records, heartbeat_ms=0):
    """Returns (python, native, wait) milliseconds by line."""
    folded = Fold(os.getpid(), "/", True, StackTable(Border(), Sources()), History(0.0))
    function = record(Kind.FUNCTION, "QQqHHHH8s", 7, 0, 1, 1, 7, 1, 1, b"f/job.py")
    stacks = [record(Kind.STACK, "QQq", 100 + line, 7, line) for line in (1, 2, 3)]
    folded.feed(b"".join([function, *stacks, start(1, b"MainThread", True), *records]))
    folded.finish(heartbeat_ms * MS)
    return {
        node.line: pytest.approx((cost.python_s * 1e3, cost.native_s * 1e3, cost.wait_s * 1e3))
        for group in folded.groups.values()
        for node, cost in group.costs.items()
    }


def test_a_thread_that_ends_unsampled_passes_its_time_to_the_next_of_its_kind():
    costs = fold(
        *(start(2, b"job-1"), end(2, 3)),
        *(start(3, b"other"), sample(9, 1, thread=3, user_ms=1), end(3, 0)),
        *(start(4, b"job-2"), sample(12, 2, thread=4, user_ms=2), end(4, 1)),
    )
    assert costs == {1: (1, 0, 0), 2: (6, 0, 0)}


def test_a_wait_that_never_ended_runs_to_the_last_heartbeat():
    costs = fold(sample(10, 1, flags=SAMPLE_STANDING, wait_ms=10), heartbeat_ms=700)
    assert costs == {1: (0, 0, 700)}


def test_a_wait_that_ended_just_before_the_process_did_is_kept():
    waited = sample(10, 1, flags=SAMPLE_STANDING, wait_ms=10)
    ran = sample(704, 2, user_ms=4), sample(708, 2, user_ms=4)
    assert fold(waited, *ran, heartbeat_ms=709) == {1: (0, 0, 700), 2: (8, 0, 0)}
    reported = sample(701, 1, wait_ms=691)
    assert fold(waited, *ran, reported, heartbeat_ms=709) == {1: (0, 0, 701), 2: (8, 0, 0)}


@pytest.mark.parametrize(
    "data",
    [
        bytes(8),
        record(99, "Q", 1),
        record(Kind.SAMPLE, "Q", 1),
        sample(1, 1)[:-8],
        record(Kind.FUNCTION, "QQqHHHH8s", 7, 0, 1, 1, 7, 3, 1, b"f/job.py"),
        record(Kind.FUNCTION, "QQqHHHH8s", 7, 0, 1, 4, 0, 4, 1, b"\xff" * 8),
    ],
)
def test_a_damaged_record_is_an_error_that_the_collector_expects(data):
    with pytest.raises(ValueError, match=r"record|decode"):
        list(parse_records(data))


def test_only_a_greeting_with_the_secret_is_let_in():
    doorway = Doorway()
    for secret, folder in (("guess", "/stranger"), (doorway.secret, "/job")):
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as link:
            link.connect("\0" + doorway.address)
            start = struct.pack("<iiqqq", ord("R"), 1, 0, 0, 0)
            link.send(start + f"{secret}\0{folder}\0/lib\0/bin".encode())
    (greeting,) = doorway.receive()
    doorway.close()
    assert (greeting.folder, greeting.pid) == ("/job", os.getpid())
    assert "process_vm_readv" in greeting.refusal
