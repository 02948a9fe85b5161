"""Spools as a program could leave them after writing over its own memory."""

import mmap
import os
import socket
import struct
import time

from hypothesis import strategies as st
from test_spool import MS, record

from scaleprof._record.extension import load_extension
from scaleprof._record.spool import Kind

# As in src/native/spool_format.h.
RING_START, RING_WORDS, HEAD_AT = 1 << 16, 1 << 18, 128
EXTREMES = [0, 1, -1, 2**31, 2**32, 10**15, 2**62, 2**63 - 1, -(2**63)]


def _sound_records(random, now_ns):
    """Each is a kind, a layout and fields."""
    for number, file in enumerate((b"/job.py", b"/lib/queue.py", b"<string>", b"a.py"), 7):
        yield Kind.FUNCTION, "QQqHHHH16s", [number, 0, 1, 1, len(file), 1, 1, b"f" + file]
    for stack in range(101, 107):
        callers = random.choices([1, 2, *range(7, 11)], k=random.randrange(4))
        frames = [n for each in (*callers, random.randrange(7, 11)) for n in (each, stack - 100)]
        yield Kind.STACK, "Q" + "Qq" * (len(callers) + 1), [stack, *frames]
    for thread in (1, 2):
        yield Kind.THREAD_START, "II120s", [thread, thread == 1, b"Thread-1"]
    for step in range(random.randrange(40)):
        at_ns, ns = now_ns + 4 * MS * step, random.choice([1, 4 * MS])
        stack, thread, flags = (
            random.randrange(101, 107),
            random.randint(1, 3),
            random.randrange(32),
        )
        size = random.choice([1, 1, -1]) << random.choice([19, 30])
        fact = random.choice(
            [(1, stack, ns), (2, 0, 0), (3, stack, ns), (4, now_ns, at_ns), (5, stack, 0)]
        )
        yield random.choice(
            [
                (Kind.SAMPLE, "qQIIqqq", [at_ns, stack, thread, flags, ns, ns // 2, 0]),
                (Kind.SAMPLE, "qQIIqqq", [at_ns, stack, thread, flags, ns, 0, ns]),
                (Kind.SAMPLE, "qQIIqqq", [at_ns, stack, thread, flags, 0, 0, ns]),
                (Kind.HEAP, "qQQIIq", [at_ns, flags % 4, stack, thread, flags % 8 == 7, size]),
                (Kind.TASKS, "IIQQ", [fact[0], thread, *fact[1:]]),
                (Kind.POOLS, "qqqqq", [1, 4096 * (step % 2), ns, at_ns, at_ns + ns]),
                (Kind.POOLS, "qqqqq8s", [2, 4096, 8192, step % 2, 0, b"/a.so"]),
                (Kind.POOLS, "qqqqq", [3 + step % 3, stack, 4096, 0, 0]),
                (Kind.SAMPLE, "qQIIqqq", [at_ns, 0, thread, 32, 0, 0, step * ns]),
                (Kind.THREAD_END, "Qqq", [thread, ns, ns]),
            ]
        )


def _spoiled(random, data):
    """A word that is extreme, or that undoes its neighbour."""
    at = 8 * random.randrange(1, len(data) // 8)
    (before,) = struct.unpack_from("<q", data, at - 8)
    word = random.choice([*EXTREMES, -before, random.getrandbits(64)])
    return data[:at] + struct.pack("<Q", word % 2**64) + data[at + 8 :]


def make_records(random):
    share = random.choice([0.02, 0.05, 0.3])
    sound = _sound_records(random, time.monotonic_ns())
    made = (record(kind, layout, *fields) for kind, layout, fields in sound)
    return [_spoiled(random, data) if random.random() < share else data for data in made]


RANDOMS = st.randoms(use_true_random=True)


class Spool:
    def __init__(self):
        self.descriptor = os.memfd_create("spool")
        os.ftruncate(self.descriptor, RING_START + 8 * RING_WORDS)
        self.memory = mmap.mmap(self.descriptor, 0)
        self.head = 0
        self.put(0, load_extension().SpoolReader.layout_id())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.memory.close()
        os.close(self.descriptor)

    def put(self, offset, word):
        struct.pack_into("<Q", self.memory, offset, word % 2**64)

    def write(self, data):
        """Returns the record with the tag that it got."""
        data = data[:4] + struct.pack("<I", ~self.head % 2**32) + data[8:]
        start = 8 * (self.head % RING_WORDS)
        whole = data + struct.pack("<Q", sum(memoryview(data).cast("Q")) % 2**64)
        first, rest = whole[: 8 * RING_WORDS - start], whole[8 * RING_WORDS - start :]
        self.memory[RING_START + start : RING_START + start + len(first)] = first
        self.memory[RING_START : RING_START + len(rest)] = rest
        self.head += len(whole) // 8
        self.put(HEAD_AT, self.head)
        return data

    def scribble(self, random):
        in_ring = RING_START + 8 * (random.randint(self.head - 50, self.head) % RING_WORDS)
        offset = random.choice([8 * random.randrange(32), in_ring])
        self.put(offset, random.choice([*EXTREMES, self.head + 9, random.getrandbits(64)]))


def greeting_for(doorway):
    fields = doorway.secret, "/", "/lib", "/bin", "python", "job.py"
    return struct.pack("<iiqqq", ord("S"), 1, 0, 0, 0) + "\0".join(fields).encode()


def knock(doorway, message, descriptors):
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as link:
        link.connect("\0" + doorway.address)
        socket.send_fds(link, [message[:100_000]], descriptors)  # a socket takes little more
