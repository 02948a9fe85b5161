"""The figures of a GPU, its kernels and its steps, from traces whose answers are known."""

import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from trace_builder import BASE_NS, BLOCKS, OCCUPANCY, TraceBuilder, imported, one_step

from scaleprof._trace.intervals import Coverage

SAMPLES = Path(__file__).resolve().parents[2] / "shared/devices/samples/kineto"
US = 1e-6

repeatable = settings(
    derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)


def percentages(device):
    return device.utilization_pct, device.sm_efficiency_pct, device.occupancy_pct


@pytest.mark.skipif(not SAMPLES.is_dir(), reason="../shared is absent")
@pytest.mark.parametrize("gpu", ["a100", "h100", "mi250", "v100"])
def test_real_traces_give_the_figures_of_tensorboard(scaleprof, gpu):
    (path,) = SAMPLES.glob(f"{gpu}_*.json.gz")
    expected = json.loads((SAMPLES / "expected.json").read_text())["traces"][path.name]
    expected = expected["torch_tb_profiler_last_source"]
    ((number, figures),) = expected["gpus"].items()
    run = scaleprof("import", path, "-o", "scaleprof.json", "-o", "scaleprof.html")
    (device,) = run.profile["devices"]
    assert (run.returncode, run.profile["warnings"]) == (0, [])
    assert device["id"] == f"{'amd' if gpu == 'mi250' else 'nvidia'}:{number}"
    assert device["kernel_count"] == figures["kernel_count"]
    assert [device[f"{key}_pct"] for key in ("utilization", "sm_efficiency", "occupancy")] == [
        figures[f"{key}_pct"] and pytest.approx(figures[f"{key}_pct"], rel=0.005)
        for key in ("gpu_utilization", "est_sm_efficiency", "est_achieved_occupancy")
    ]
    assert [str(step["number"]) for step in run.profile["steps"]] == expected["steps"]
    on_lines = [each for line in run.profile["lines"] for each in line["devices"].values()]
    assert sum(each["kernel_count"] for each in on_lines) == device["kernel_count"]
    assert sum(each["idle_s"] for each in on_lines) == pytest.approx(device["idle_s"], rel=0.01)


def test_one_step(tmp_path):
    profile = imported(one_step(offset=5000).save(tmp_path / "t.json"))
    (device,) = profile.devices
    assert (device.id, device.name, device.total_memory_bytes) == ("nvidia:0", "GPU 0", 2**34)
    assert percentages(device) == pytest.approx((40, 35, 40))
    assert (device.busy_s, device.idle_s) == pytest.approx((400 * US, 600 * US))
    assert (device.energy_j, profile.cpu_s, profile.from_trace) == (None, None, True)
    assert profile.started_unix_s == pytest.approx(BASE_NS / 1e9 + 0.005, abs=US)
    assert [(k.name, k.count, k.blocks_per_sm, k.occupancy_pct) for k in profile.kernels] == [
        ("gemm", 1, 1, 50),
        ("relu", 1, 0.5, 10),
    ]
    by_end = dict(zip(device.timeline["time_s"], device.timeline["utilization_pct"], strict=True))
    assert [by_end[end / 1e6] for end in (100, 120, 400, 420, 1000)] == [0, 100, 100, 0, 0]


kernels = st.lists(
    st.tuples(
        st.integers(0, 1),  # the device
        st.integers(-10, 70),
        st.integers(0, 30),
        st.sampled_from([0.125, 0.25, 0.5, 1.0, 7.5]),
        st.integers(0, 100),
    ),
    min_size=1,
    max_size=12,
)


@repeatable
@given(kernels, st.sampled_from([0, 1_623_142_623_460_172]))
def test_the_figures_match_a_count_of_each_microsecond(tmp_path, kernels, offset):
    trace = TraceBuilder(offset=offset)
    trace.step(1, 0, 60)
    for stream, (device, ts, dur, blocks, occupancy) in enumerate(kernels):
        figures = {BLOCKS: blocks, OCCUPANCY: occupancy}
        trace.kernel("k", ts, dur, device=device, stream=stream + 1, args=figures)
    profile = imported(trace.save(tmp_path / "t.json"))
    numbers = sorted({kernel[0] for kernel in kernels})
    for number, device, step in zip(numbers, profile.devices, profile.steps, strict=True):
        own = [kernel[1:] for kernel in kernels if kernel[0] == number]
        running = [[(b, o) for ts, dur, b, o in own if ts <= t < ts + dur] for t in range(60)]
        occupancies = [occupancy for now in running for _, occupancy in now]
        assert percentages(device) == pytest.approx(
            (
                100 * sum(map(bool, running)) / 60,
                100 * sum(min(1, sum(blocks for blocks, _ in now)) for now in running) / 60,
                sum(occupancies) / len(occupancies) if occupancies else None,
            )
        )
        assert device.kernel_count == len(own)
        assert device.kernel_s == pytest.approx(sum(kernel[1] for kernel in own) * US)
        assert step.kernel_s == pytest.approx(len(occupancies) * US)
        assert step.utilization_pct == device.utilization_pct


@repeatable
@given(kernels, st.lists(st.integers(-20, 110), min_size=2, max_size=8).map(sorted))
def test_coverage_between_any_times_matches_brute_force(kernels, times):
    _, starts, lengths, weights, _ = map(np.array, zip(*kernels, strict=True))
    ends = starts + lengths
    level = {t: min(1, weights[(starts <= t) & (t < ends)].sum()) for t in range(-20, 110)}
    expected = [sum(level[t] for t in range(*times[n : n + 2])) for n in range(len(times) - 1)]
    assert Coverage(starts, ends, weights).between(np.array(times)) == pytest.approx(expected)


def test_copies_and_annotations_on_the_gpu_are_not_kernels(tmp_path):
    trace = one_step()
    for category in ("gpu_memcpy", "gpu_memset", "cuda_sync"):
        trace.span(category, "other", 800, 50, pid=0, args={"device": 0})
    trace.span("gpu_user_annotation", "ProfilerStep#1", 100, 5000, pid=0)
    memory = {"Device Type": 1, "Device Id": 0, "Total Reserved": 4096}
    trace.events.append({"ph": "i", "name": "[memory]", "ts": 1, "args": memory})
    trace.events.append({"ph": "i", "name": "Record Window End", "ts": 10**30})
    profile = imported(trace.save(tmp_path / "t.json"))
    (device,) = profile.devices
    assert (device.kernel_count, device.utilization_pct, profile.warnings) == (2, 40, [])
    assert (device.copy_s, profile.steps[0].copy_s) == pytest.approx((50 * US, 50 * US))
    assert (device.job_peak_memory_bytes, device.peak_memory_bytes) == (4096, None)


def test_steps_follow_the_work_that_they_launched(tmp_path):
    trace = TraceBuilder()
    trace.kernel("left over", 0, 30)
    for number in range(4):
        trace.step(number, 100 * number, 100)
    for ts, launch in ((40, 10), (90, 20), (140, 110), (190, 120), (240, 210)):
        trace.kernel("k", ts, 40, launch=launch)
    profile = imported(trace.save(tmp_path / "t.json"))
    # The fourth has no work, and the third too little.
    assert [step.number for step in profile.steps] == [0, 1]
    assert [(step.start_s, step.duration_s) for step in profile.steps] == [(0, 1e-4), (1e-4, 1e-4)]
    assert (profile.devices[0].utilization_pct, profile.devices[0].kernel_count) == (80, 6)
    assert "up to step 1" in profile.warnings[0]


def test_with_no_steps_the_operators_and_their_work_set_the_range(tmp_path):
    trace = one_step()
    del trace.events[0]
    profile = imported(trace.save(tmp_path / "t.json"))
    assert (profile.elapsed_s, profile.steps) == (pytest.approx(690 * US), [])


def test_a_trace_of_kernels_alone_covers_them_all(tmp_path):
    trace = TraceBuilder()
    trace.kernel("k", 100, 10)
    trace.kernel("k", 130, 10)
    assert imported(trace.save(tmp_path / "t.json")).devices[0].utilization_pct == 50


def test_the_zero_for_much_shared_memory_is_also_shown_apart(tmp_path):
    trace = one_step()
    trace.kernel("large", 700, 300, args={OCCUPANCY: 0, "shared memory": 48 * 1024 + 1})
    trace.kernel("tiny", 700, 100, args={OCCUPANCY: 0, "shared memory": 48 * 1024})
    profile = imported(trace.save(tmp_path / "t.json"))
    (device,) = profile.devices
    assert (device.occupancy_pct, device.known_occupancy_pct) == (20, 32)
    assert device.unknown_occupancy_share_pct == 37.5
    occupancies = {kernel.name: kernel.occupancy_pct for kernel in profile.kernels}
    assert (occupancies["large"], occupancies["tiny"]) == (None, 0)


def test_an_amd_trace_has_no_estimates(tmp_path):
    trace = TraceBuilder()
    trace.step(1, 0, 100)
    correlation = trace.runtime("hipLaunchKernel", 1, 1)
    trace.span("kernel", "k", 10, 25, pid=2, args={"device": 2, "correlation": correlation})
    (device,) = imported(trace.save(tmp_path / "t.json")).devices
    assert (device.id, percentages(device)) == ("amd:2", (25, None, None))
    assert (device.known_occupancy_pct, device.unknown_occupancy_share_pct) == (None, None)


@pytest.mark.parametrize(
    "value",
    ["-1", "-0.5", "inf", "-inf", "nan", "Infinity", "N/A", '"3"', "null", "true", "[]", "1e999"],
)
@pytest.mark.parametrize(
    ("key", "expected"), [(BLOCKS, (50, 35, 42)), (OCCUPANCY, (50, 45, 40)), ("dur", (40, 35, 40))]
)
def test_a_bad_value_is_left_out_and_named(tmp_path, key, value, expected):
    trace = one_step()
    kernel = trace.kernel("odd<float>", 800.5, 100, launch=510)
    (kernel if key == "dur" else kernel["args"])[key] = "BAD"
    if (key, value) == ("dur", '"3"'):
        value = '"x"'  # Chrome's format allows a time in quotes
    (tmp_path / "t.json").write_text(
        trace.text().replace('"BAD"', value).replace("800.5", "800.500")
    )
    profile = imported(tmp_path / "t.json")
    assert percentages(profile.devices[0]) == pytest.approx(expected)
    (warning,) = profile.warnings
    assert "odd<float> at ts 800.500 has " in warning


def test_many_bad_values_give_the_first_few_and_a_count(tmp_path):
    trace = one_step()
    for number in range(50):
        trace.kernel(f"k{number}", 100 + number, 1, launch=16, args={BLOCKS: 0})
    profile = imported(trace.save(tmp_path / "t.json"))
    (warning,) = profile.warnings
    assert warning.endswith("k1 at ts 101 has 0; k2 at ts 102 has 0; and 47 more, 50 in all.")
    assert profile.devices[0].sm_efficiency_pct == 35


def test_nanoseconds_survive_beside_microseconds_since_the_epoch(tmp_path):
    trace = TraceBuilder()
    trace.step(1, 111, 1)
    trace.kernel("k", 222, 0.5)
    text = (
        trace.text().replace("111", "1712000000000000.001").replace("222", "1712000000000000.901")
    )
    (tmp_path / "t.json").write_text(text)
    profile = imported(tmp_path / "t.json")
    assert (profile.devices[0].utilization_pct, profile.started_unix_s) == (10, 1712000000)
