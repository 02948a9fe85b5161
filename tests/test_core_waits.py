"""A wait for a free core is named as such, and no other wait is."""

import os

import pytest

from scaleprof._model import Cost
from scaleprof._record.core_waits import CoreWaits

MS = 1_000_000


def kinds_ms(cost):
    return {kind: round(part_s * 1e3) for kind, part_s in cost.waits_s.items() if part_s > 1e-6}


@pytest.mark.parametrize("guess", [None, "lock"])
@pytest.mark.parametrize("never_blocked", [True, False])
def test_the_next_cpu_sample_tells_what_a_wait_was(guess, never_blocked):
    waits, cost = CoreWaits(), Cost()
    waits.note_run(cost, 100 * MS, 4 * MS, 0, never_blocked=False)
    waits.note_wait(cost, 120 * MS, 18 * MS, is_standing=True, kind=guess)
    waits.note_run(cost, 134 * MS, 4 * MS, 0, never_blocked)
    waits.note_wait(cost, 130 * MS, 12 * MS, is_standing=False, kind=guess)
    assert kinds_ms(cost) == ({"core": 30} if never_blocked else {guess: 30} if guess else {})


def test_the_end_of_a_sleep_that_is_reported_late_stays_a_sleep():
    waits, sleep, work = CoreWaits(), Cost(), Cost()
    waits.note_wait(sleep, 100 * MS, 50 * MS, is_standing=True, kind=None)
    waits.note_run(work, 110 * MS, 4 * MS, 0, never_blocked=False)
    waits.note_run(work, 134 * MS, 4 * MS, 0, never_blocked=True)
    waits.note_wait(sleep, 126 * MS, 6 * MS, is_standing=False, kind=None)
    assert kinds_ms(sleep) == {}


def test_the_kernels_run_delay_goes_first_to_the_lines_that_run():
    waits, sleep, work = CoreWaits(), Cost(wait_s=1.0), Cost(native_s=1.0, wait_s=1.0)
    waits.note_run_delay(500 * MS, is_standing=False)
    waits.note_wait(sleep, 100 * MS, 50 * MS, is_standing=True, kind=None)
    waits.note_wait(work, 130 * MS, 30 * MS, is_standing=True, kind=None)
    waits.note_run_delay(532 * MS, is_standing=False)
    assert (kinds_ms(work), kinds_ms(sleep)) == ({"core": 30}, {"core": 2})


@pytest.mark.timing
@pytest.mark.parametrize("between", ["pass", "time.sleep(0.0005)"])
def test_processes_that_share_a_core_wait_for_it(profile_source, between):
    if between != "pass" and not os.path.exists("/proc/self/schedstat"):
        pytest.skip("the kernel does not count run delays")
    run = profile_source(f"""
        import hashlib, os, time
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        is_parent, block = os.fork() and os.fork(), bytes(4 << 20)
        while time.thread_time() < 0.4:
            hashlib.md5(block)  # lets go of the GIL
            {between}
        if is_parent: os.wait(), os.wait()
    """)
    line = run.line("# lets go")
    assert line["waits_s"]["core"] > 0.85 * line["wait_s"] > 0.5
