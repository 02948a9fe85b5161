"""The short form of benchmarks/endurance.py."""

import pytest
from stress import made_code
from stress.names import wrong_frames
from stress.runs import FORMS, stress


@pytest.mark.parametrize("form", FORMS)
def test_no_crash_hang_or_wrong_name_at_the_highest_rate(form):
    outcome = stress(form, seed=1, seconds=2.5)
    assert outcome.faults == []
    assert outcome.samples_in_made_code >= 20


def chain(*frames):
    return {
        "frames": [dict(zip(("function", "file", "line"), each, strict=True)) for each in frames],
        "stacks": [{"frame": n, "caller": n - 1 if n else None} for n in range(len(frames))],
    }


@pytest.mark.parametrize(
    ("function", "number", "line", "count"),
    [
        ("outer_x_4", 4, 82, 0),
        ("outer_x_8", 8, 162, 1),  # an earlier owner of the address
        ("outer_x_12", 4, 82, 1),
        ("outer_x_4", 4, 84, 1),  # it never runs
        ("outer_x_4", 4, 87, 1),
    ],
)
def test_the_check_tells_a_wrong_name_file_or_line(function, number, line, count):
    profile = chain(("caller_4", "<callers>", 1), (function, made_code.file_of(number), line))
    assert len(wrong_frames(profile)) == count
