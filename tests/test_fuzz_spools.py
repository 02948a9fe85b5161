"""A program that writes over its spool or its greeting loses only its own samples."""

import contextlib
import os
import time

import pytest
from fuzzing import capped, counted, examples, spliced
from fuzzing.reports import assert_loads_again, report_every_way
from fuzzing.spools import RANDOMS, RING_WORDS, Spool, greeting_for, knock, make_records
from hypothesis import given
from hypothesis import strategies as st
from test_spool import end, fold, record, sample

from scaleprof._record.border import Border
from scaleprof._record.extension import load_extension
from scaleprof._record.recording import Recording
from scaleprof._record.settings import Settings
from scaleprof._record.spool import Kind


def recorded(act):
    """The profile of a job in which `act` stands in for the sampler."""
    recording = Recording(["job"], {}, Border(), Settings(device_ids=[], memory=True))
    try:
        with Spool() as spool:
            act(recording, spool)
    finally:
        profile = recording.finish(time.monotonic() + 0.2)
    assert not [text for text in profile.warnings if "scaleprof failed" in text]
    return profile


def with_damaged_spool(random):
    def act(recording, spool):
        knock(recording.doorway, greeting_for(recording.doorway), [spool.descriptor])
        recording.collector.collect()
        scribbles = random.choice([0, 0.03])
        for data in make_records(random):
            spool.write(data)
            if random.random() < scribbles:
                spool.scribble(random)
            if random.random() < 0.05:
                recording.collector.collect()
                recording.collector.settle()

    profile = recorded(act)
    counted(profile.lines)
    return profile


@examples(150, accepted=0.4)
@given(RANDOMS)
def test_a_damaged_spool_gives_a_profile_that_loads(tmp_path, random):
    with capped():
        assert_loads_again(with_damaged_spool(random), tmp_path)


@examples(10, accepted=0.4)
@given(RANDOMS)
def test_that_profile_can_be_reported(random):
    with capped():
        report_every_way(with_damaged_spool(random))


@examples(100, accepted=0.2)
@given(st.data(), st.integers(0, 3), st.booleans())
def test_a_damaged_greeting_leaves_no_descriptor_open(tmp_path, data, count, is_spool):
    def act(recording, spool):
        sound = greeting_for(recording.doorway)
        message = data.draw(spliced([sound], [b"\0", b"\xff", b"/" * 70_000]))
        with open(os.devnull) as other:
            descriptor = spool.descriptor if is_spool else other.fileno()
            knock(recording.doorway, message, [descriptor] * count)
            before = len(os.listdir("/proc/self/fd"))
            recording.collector.collect(is_last=True)
            assert len(os.listdir("/proc/self/fd")) <= before

    with capped():
        profile = recorded(act)
        assert_loads_again(profile, tmp_path)
    counted(profile.processes)


@examples(60)
@given(RANDOMS)
def test_the_reader_gives_back_what_was_written_lap_after_lap(random):
    with Spool() as spool:
        reader = load_extension().SpoolReader(spool.descriptor)
        while spool.head < 2 * RING_WORDS:
            sizes = random.choices([0, 8, 4096, 500_000], k=random.randrange(4))
            bodies = (random.randbytes(8) * (size // 8) for size in sizes)
            written = [spool.write(record(Kind.HEAP, f"{len(body)}s", body)) for body in bodies]
            assert reader.take(random.random() < 0.5) == b"".join(written)


@examples(200, accepted=0.4)
@given(RANDOMS)
def test_the_reader_keeps_within_a_spool_that_is_written_over(random):
    with capped(), Spool() as spool, contextlib.suppress(ValueError):
        reader = load_extension().SpoolReader(spool.descriptor)
        for data in make_records(random):
            spool.write(data)
            spool.scribble(random)
            taken = counted(reader.take(random.random() < 0.5))
            assert len(taken) % 8 == 0
            assert len(taken) <= 8 * RING_WORDS


@pytest.mark.parametrize(
    "data",
    [
        sample(1, 1, user_ms=-1),
        sample(1, 1, wait_ms=10**12),
        record(Kind.STACK, "QQq", 9, 7, -(2**63)),
        end(1, -1),
        record(Kind.POOLS, "qqqqq", 1, 0, -1, 0, 0),
        record(Kind.HEAP, "qQQIIq", 0, 1, 101, 1, 0, 2**62),
    ],
    ids=["cpu", "wait", "line", "end", "helpers", "heap"],
)
def test_an_impossible_figure_is_an_error_that_the_collector_expects(data):
    with pytest.raises(ValueError, match="impossible figure"):
        fold(data)
