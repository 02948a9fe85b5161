"""The ring between the sampler's own writer and reader, when a writer never finishes."""

import mmap
import os
import subprocess
from pathlib import Path

import pytest
from fuzzing.spools import RING_START, RING_WORDS
from helpers import SPIN, script, wait_until

from scaleprof._record.extension import load_extension
from scaleprof._record.spool import parse_records

TESTS = Path(__file__).parent
NATIVE = TESTS.parent / "src/native"
LARGE = RING_WORDS // 16


class Ring:
    def __init__(self, writer):
        self.writer = writer
        descriptor = os.open(f"/proc/{writer.pid}/fd/{int(writer.stdout.readline())}", os.O_RDWR)
        self.reader = load_extension().SpoolReader(descriptor)
        self.memory = mmap.mmap(descriptor, 0)
        os.close(descriptor)

    def do(self, *words):
        print(*words, file=self.writer.stdin, flush=True)
        return bool(int(self.writer.stdout.readline()))

    def take(self, is_last=False):
        bodies = [
            memoryview(body).cast("Q") for _, (body,) in parse_records(self.reader.take(is_last))
        ]
        assert all(len(set(body)) == 1 for body in bodies)
        return [body[0] for body in bodies]

    def fill(self, first):
        """Returns the numbers of the records that fitted."""
        return [number for number in range(first, first + 20) if self.do("write", number, LARGE)]

    @property
    def lost_records(self):
        return self.reader.troubles()[1]


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    program = tmp_path_factory.mktemp("ring") / "writer"
    sources = TESTS / "spool_writer.c", NATIVE / "spool.c", NATIVE / "spool_layout.c"
    options = "-D_GNU_SOURCE", "-pthread", "-iquote", NATIVE
    subprocess.run(["cc", *options, *sources, "-o", program], check=True)
    return program


@pytest.fixture
def ring(program):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([program], **pipes) as writer:
        yield Ring(writer)


@pytest.mark.parametrize("ending", [["jump"], ["stall"], ["stall", "cancel"]], ids="-".join)
def test_the_reader_gets_past_an_unfinished_record_and_counts_it(ring, ending):
    ring.do("write", 1, 6)
    for verb in ending:
        ring.do(verb, 2, 6)
    assert ring.take() == [1]
    for lap in (100, 200, 300):
        written = ring.fill(lap)
        assert len(written) == 15
        assert ring.take() == written
    assert ring.lost_records == 1


def test_it_does_so_in_a_ring_that_is_nearly_empty(ring):
    ring.do("jump", 1, 6)
    ring.do("write", 2, 6)
    assert ring.take() == []
    assert wait_until(ring.take) == [2]


def test_a_slow_writer_loses_nothing(ring):
    ring.do("stall", 1, 6)
    ring.do("write", 2, 6)
    assert ring.take() == []
    assert ring.do("resume")
    assert (ring.take(), ring.lost_records) == ([1, 2], 0)


def test_a_writer_that_goes_on_too_late_is_told_and_spoils_no_later_record(ring):
    ring.do("stall", 1, 4096)
    ring.do("stall", 2, 4096)
    assert ring.take() == []
    written = ring.fill(100)
    assert ring.take() == written
    written = ring.fill(200)  # over the places of both
    assert (ring.do("resume"), ring.do("resume")) == (False, False)
    assert (ring.take(), ring.lost_records) == (written, 1)


def test_a_record_begun_after_the_stall_is_given_its_own_time(ring):
    ring.do("jump", 1, 6)
    assert ring.take() == []
    ring.do("stall", 2, 6)
    written = ring.fill(100)
    assert ring.take() == []
    assert ring.do("resume")
    assert ring.take() == [2, *written]


def test_a_writer_that_is_held_up_until_sampling_starts_anew_does_not_crash(ring):
    ring.do("stall", 1, 6)
    ring.do("renew")
    assert not ring.do("resume")
    assert ring.do("write", 2, 6)


def test_the_last_reading_passes_a_killed_writer(ring):
    ring.do("stall", 1, 6)
    ring.do("write", 2, 6)
    ring.writer.kill()
    assert (ring.take(is_last=True), ring.lost_records) == ([2], 1)


@pytest.mark.parametrize("word", range(8))
def test_a_record_that_is_written_over_is_dropped_and_counted(ring, word):
    for number in (1, 2, 3):
        ring.do("write", number, 6)
    ring.memory[RING_START + 8 * (8 + word) + 5] ^= 1
    assert (ring.take(is_last=True), ring.lost_records) == ([1, 3], 1)


_FINDS_SPOOL = """
    import ctypes, random, sys

    (mapping,) = [line for line in open("/proc/self/maps") if "memfd:scaleprof" in line]
    start, end = (int(address, 16) for address in mapping.split()[0].split("-"))
    """


@pytest.mark.parametrize("junk", ["bytes", "b'\\xff'.__mul__", "random.randbytes"])
def test_a_program_that_writes_over_its_whole_spool_runs_to_its_end(profile_source, junk):
    body = f"""
        for _ in range(10):
            spin(0.03)
            ctypes.memmove(start, ({junk})(end - start), end - start)
            kept = bytes(1 << 22)
        print("done")
        sys.exit(7)
        """
    run = profile_source(script(SPIN, _FINDS_SPOOL, body), "--memory")
    assert (run.returncode, run.stdout) == (7, "done\n")
    assert "Traceback" not in run.stderr
    # It is "not profiled" if the launcher had not yet opened the spool.
    assert any("profiled: " in text and "spool" in text for text in run.profile["warnings"])
    assert run.profile["cpu_s"] < 100
    assert run.profile["peak_memory_bytes"] < 1 << 30
