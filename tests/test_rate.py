"""--rate, and the perf events that free samples from the kernel's tick."""

import time

import pytest
from helpers import SPIN, assert_refused, cpu, script

TICK_S = time.clock_getres(6)  # CLOCK_MONOTONIC_COARSE


def needs_perf_events(run):
    if run.profile["sampled_on_ticks"]:
        pytest.skip("perf_event_open is refused here")
    return run


@pytest.mark.timing
@pytest.mark.parametrize(("options", "rate_hz"), [([], 250), (["--rate=40"], 40)])
def test_the_rate_that_was_reached_is_reported(profile_source, options, rate_hz):
    run = profile_source(script(SPIN, "spin(1.0)"), *options)
    row = run.line("# spinning")
    assert cpu(row) == pytest.approx(1.0, abs=0.1)
    assert run.profile["sample_rate_hz"] == pytest.approx(row["samples"] / cpu(row), rel=0.1)
    assert run.profile["sample_rate_hz"] == pytest.approx(min(rate_hz, 1 / TICK_S), rel=0.3)
    assert f"{run.profile['sample_rate_hz']:.0f} Hz" in run.stderr


@pytest.mark.timing
def test_a_rate_above_the_tick_is_reached_and_keeps_system_time_on_its_line(profile_source):
    source = """
        import os, time
        truth = [0.0, 0.0]
        for _ in range(1000):
            began = time.thread_time()
            os.urandom(150_000)  # kernel
            between = time.thread_time()
            for n in range(20_000): n * n  # user
            truth = truth[0] + between - began, truth[1] + time.thread_time() - between
        print(*truth)
    """
    run = needs_perf_events(profile_source(source, "--rate", "4000"))
    kernel, user = run.line("# kernel"), run.line("# user")
    assert [cpu(kernel), cpu(user)] == pytest.approx([*map(float, run.stdout.split())], rel=0.3)
    assert user["samples"] / cpu(user) == pytest.approx(4000, rel=0.3)


@pytest.mark.timing
@pytest.mark.parametrize(
    ("work", "after_s"),
    # The first trial of the fine timer ends at about 0.22 s.
    [("sum(range(30))", 0.5), ("os.getppid(); sum(range(9))", 0.5), ("sum(range(30))", 0.21)],
)
def test_work_in_step_with_the_tick_is_not_biased(profile_source, work, after_s):
    source = f"""
        import os, time
        began = time.thread_time()
        while time.thread_time() < began + {after_s}: sum(range(999))  # other work comes first
        now, truth = time.monotonic, [0.0, 0.0]
        while sum(truth) < 2:
            start = now() // {TICK_S} * {TICK_S}
            began = time.thread_time()
            while now() < start + {TICK_S / 2}: {work}  # first half
            between = time.thread_time()
            while now() < start + {TICK_S}: {work}  # second half
            truth = truth[0] + between - began, truth[1] + time.thread_time() - between
        print(truth[0] / sum(truth))
    """
    run = needs_perf_events(profile_source(source))
    first, second = cpu(run.line("# first half")), cpu(run.line("# second half"))
    assert first / (first + second) == pytest.approx(float(run.stdout), abs=0.12)


@pytest.mark.timing
def test_parked_threads_give_their_fine_timers_back(profile_source):
    source = """
        import threading
        for _ in range(140):
            threading.Thread(target=lambda: (spin(0.003), time.sleep(99)), daemon=True).start()
        time.sleep(1.5)
        print(open("/proc/self/maps").read().count("perf_event"))
    """
    assert int(needs_perf_events(profile_source(script(SPIN, source), "--rate=2000")).stdout) < 20


def test_the_highest_rate_interrupts_no_system_call_and_takes_no_descriptor(profile_source):
    source = """
        import ctypes, os, time
        poll, pause = ctypes.CDLL(None).ppoll, (ctypes.c_long * 2)(0, 1000)
        failures = 0
        while time.thread_time() < 1:
            sum(range(1000))
            failures += poll(None, 0, pause, None) != 0
        print(failures, os.listdir("/proc/self/fd"))
    """
    run = needs_perf_events(profile_source(source, "--rate", "10000"))
    assert run.stdout == "0 ['0', '1', '2', '3']\n"


@pytest.mark.parametrize("rate", ["0", "9", "10001", "1.5", "fast"])
def test_a_bad_rate_is_refused(profile_source, rate):
    assert_refused(profile_source("print('ran')", "--rate", rate), "from 10 to 10000")


@pytest.mark.timing
def test_a_low_rate_is_not_biased_by_work_of_its_period(profile_source):
    source = """
        import time
        now = time.thread_time
        while now() < 3:
            start = now() // 0.02 * 0.02
            while now() < start + 0.01: sum(range(3000))  # first half
            while now() < start + 0.02: sum(range(3000))  # second half
    """
    run = profile_source(source, "--rate=50")
    first, second = cpu(run.line("# first half")), cpu(run.line("# second half"))
    assert first / (first + second) == pytest.approx(0.5, abs=0.17)
