"""Traces whose events lack times or launches, or come from other accelerators."""

import pytest
from trace_builder import TraceBuilder, imported, one_step

START = 6_000_000_000_000
ALL = ("cpu_op", "cuda_runtime", "kernel")
LOSSES = {
    "zero": {"ts": 0, "dur": 0},
    "zero with a length": {"ts": 0},
    "from zero to its end": {"ts": 0, "dur": START},
    "null": {"ts": None},
    "negative": {"ts": -1},
    "early": {"ts": 12345},
    "late": {"ts": 500 * START},
    "endless": {"dur": START},
    "negative length": {"dur": -START},
}


def hundred_steps(offset=START, is_recorded=False):
    """100 ms, with the GPU 90% busy."""
    trace = TraceBuilder(offset=offset)
    for number in range(100):
        trace.operator("aten::mm", 1000 * number, 990)
        trace.kernel("gemm", 1000 * number + 50, 900, launch=1000 * number + 5)
    if is_recorded:
        trace.span("Trace", "PyTorch Profiler (0)", -10, 100_020, "PyTorch Profiler", pid="Spans")
    return trace


def events_of(trace, categories, numbers):
    chosen = (trace.events[3 * number : 3 * number + 3] for number in numbers)
    return [event for events in chosen for event in events if event["cat"] in categories]


@pytest.fixture
def read(tmp_path):
    return lambda trace: imported(trace.save(tmp_path / "t.json"))


def assert_unknown(profile):
    (device,) = profile.devices
    assert (device.utilization_pct, device.idle_s, device.sm_efficiency_pct) == (None, None, None)
    figures = [figure for line in profile.lines for figure in line.devices.values()]
    assert not any(figure.idle_s or figure.utilization_pct for figure in figures)
    assert profile.findings == []
    assert profile.warnings[-1].startswith("The utilization of nvidia:0 is unknown")


@pytest.mark.parametrize("is_recorded", [False, True])
@pytest.mark.parametrize("loss", LOSSES)
def test_half_of_the_kernels_without_times_make_the_utilization_unknown(read, loss, is_recorded):
    trace = hundred_steps(is_recorded=is_recorded)
    for event in events_of(trace, ["kernel"], range(50, 100)):
        event.update(LOSSES[loss])
    profile = read(trace)
    assert_unknown(profile)
    assert profile.warnings[-2].endswith("left out: 50 kernels.")
    assert profile.elapsed_s == pytest.approx(0.1, abs=1e-4)
    percents = profile.devices[0].timeline["utilization_pct"]
    assert None not in percents[:290]
    assert set(percents[305:]) == {None}


@pytest.mark.parametrize("numbers", [range(50), range(50, 100), range(10, 100)])
@pytest.mark.parametrize("loss", LOSSES)
def test_with_one_end_lost_whole_the_figures_cover_the_rest(read, loss, numbers):
    trace = hundred_steps(is_recorded=True)
    for event in events_of(trace, ALL, numbers):
        event.update(LOSSES[loss])
    profile = read(trace)
    assert profile.elapsed_s == pytest.approx(0.1 - len(numbers) / 1000, abs=1e-4)
    assert profile.devices[0].utilization_pct == pytest.approx(90, abs=0.1)
    assert f"{len(numbers)} kernels" in profile.warnings[-1]
    assert profile.findings == []


@pytest.mark.parametrize("offset", [START, 1000, 0])
@pytest.mark.parametrize("categories", [["kernel"], ALL])
@pytest.mark.parametrize("numbers", [range(1, 100, 2), range(30, 60)])
def test_losses_inside_the_range_are_not_idle_time(read, numbers, categories, offset):
    trace = hundred_steps(offset)
    for event in events_of(trace, categories, numbers):
        event.update(LOSSES["zero"])
    assert_unknown(read(trace))


def test_a_gpu_whose_kernels_all_lack_times_is_still_listed(read):
    trace = hundred_steps()
    for event in events_of(trace, ["kernel"], range(100)):
        del event["ts"]
    profile = read(trace)
    assert_unknown(profile)
    assert (profile.devices[0].kernel_count, profile.devices[0].kernel_s) == (None, None)


def test_a_loss_that_cannot_move_the_utilization_leaves_it_and_the_other_steps(read):
    trace = TraceBuilder(offset=START)
    for number in range(10):
        trace.step(number, 1000 * number, 1000)
        trace.kernel("first", 1000 * number + 10, 400, launch=1000 * number + 1)
        brief = trace.kernel("brief", 1000 * number + 420, 10, launch=1000 * number + 3)
        trace.kernel("last", 1000 * number + 440, 100, launch=1000 * number + 5)
        brief.update(LOSSES["zero"] if number == 4 else {})
    profile = read(trace)
    assert profile.devices[0].utilization_pct == pytest.approx(50.9)
    assert [step.utilization_pct for step in profile.steps] == [51] * 4 + [None] + [51] * 5


def test_idle_time_is_not_blamed_on_the_caller_of_a_lost_call(read):
    trace = one_step(offset=START)
    trace.python("train.py(1): main", 0, 1000)
    trace.python("train.py(9): load", 700, 300)["ts"] = 0
    profile = read(trace)
    assert profile.devices[0].utilization_pct == 40
    assert [line.devices["nvidia:0"].idle_s for line in profile.lines] == [None]
    assert not any(finding.line for finding in profile.findings)
    assert "1 Python call. So the lines have no busy or idle time" in profile.warnings[0]


@pytest.mark.parametrize("ts", [0, None, -1, 500 * START])
def test_memory_and_flow_events_copies_and_steps_are_counted_too(read, ts):
    trace = one_step(offset=START)
    trace.step(2, 1000, 1000)["ts"] = ts
    trace.span("gpu_memcpy", "Memcpy HtoD", 50, 5, args={"device": 0})["ts"] = ts
    trace.flow(ts, START + 505, 100)
    for time, size in ((START + 5, 100), (ts, 200)):
        memory = {"Device Type": 1, "Device Id": 0, "Total Reserved": size}
        trace.events.append({"ph": "i", "name": "[memory]", "ts": time, "args": memory})
    profile = read(trace)
    (device,), (warning,) = profile.devices, profile.warnings
    assert (device.utilization_pct, device.copy_s, device.job_peak_memory_bytes) == (40, None, None)
    assert [step.number for step in profile.steps] == [1]
    assert "1 step, 1 device memory operation, 1 memory event, 1 flow event." in warning


@pytest.mark.parametrize(("pause_s", "is_recorded"), [(5, False), (600, False), (20_000, True)])
def test_a_long_pause_is_idle_time(read, pause_s, is_recorded):
    trace = hundred_steps(is_recorded=is_recorded)
    for event in events_of(trace, ALL, range(50, 100)):
        event["ts"] += pause_s * 10**6
    trace.events[-1]["dur"] += pause_s * 10**6 * is_recorded
    profile = read(trace)
    assert (profile.devices[0].busy_s, profile.warnings) == (pytest.approx(0.09), [])
    assert profile.elapsed_s == pytest.approx(pause_s + 0.1, abs=1e-4)


def test_kernels_with_no_launch_event_have_a_line_and_a_warning(scaleprof, tmp_path):
    trace = hundred_steps()
    for event in events_of(trace, ["cuda_runtime"], range(70, 100)):
        trace.events.remove(event)
    run = scaleprof("import", trace.save(tmp_path / "t.json"), "-o", "scaleprof.json")
    counts = {
        line["file"]: line["devices"]["nvidia:0"]["kernel_count"] for line in run.profile["lines"]
    }
    assert counts == {"<aten::mm>": 70, "<unknown launcher>": 30}
    assert run.profile["warnings"][0].startswith("The trace has no launch event for 30 kernels.")
    assert "unknown launcher 27.0 ms 30.0% 30" in " ".join((run.stdout + run.stderr).split())


@pytest.mark.parametrize(
    "category", ["privateuse1_runtime", "privateuse1_driver", "mtia_runtime", "hpu_op"]
)
def test_another_accelerator_has_its_launches_read_and_a_neutral_name(read, category):
    trace = one_step()
    for event in trace.events:
        event["cat"] = event["cat"].replace("cuda_runtime", category)
    profile = read(trace)
    assert [(each.id, each.utilization_pct) for each in profile.devices] == [("accelerator:0", 40)]
    assert [kernel.launched_by.file for kernel in profile.kernels] == ["<aten::mm>", "<aten::relu>"]
    (warning,) = profile.warnings
    assert f"Its {category} events are read as runtime calls" in warning


def test_a_gpu_keeps_its_vendor_beside_another_accelerator(read):
    trace = one_step()
    launch = trace.runtime("nrt_execute", 20, 1, category="privateuse1_runtime")
    trace.kernel("neff", 30, 5, device=1, args={"correlation": launch})
    names = [(device.id, device.name) for device in read(trace).devices]
    assert names == [("nvidia:0", "GPU 0"), ("accelerator:1", None)]


def test_events_of_unknown_categories_are_named_and_counted(read):
    trace = one_step()
    for category in ("mtia_ccp_events", "mtia_ccp_events", "npu_task", "cuda_sync"):
        trace.span(category, "job", 100, 50, pid=0)
    trace.span("collective_comm", "allreduce", 12, 2)
    (warning,) = read(trace).warnings
    assert "does not know: 2 of mtia_ccp_events, 1 of npu_task." in warning


@pytest.mark.parametrize(
    ("numbers", "peaks", "names", "expected"),
    [
        ([2], {0: 64}, ["MI250"], [("MI250", 64)]),
        ([3], {1: 64}, ["iGPU", "MI250"], [("MI250", 64)]),
        ([2, 3, 4], {0: 1, 1: 2, 2: 3}, ["A", "B", "C"], [("A", 1), ("B", 2), ("C", 3)]),
        ([0, 1], {1: 2}, ["A", "B"], [("A", None), ("B", 2)]),
        ([2], {}, ["MI250"] * 2, [("MI250", None)]),
        ([2], {0: 1, 2: 2}, ["A", "B", "C"], [(None, None)]),
    ],
)
def test_roctracers_numbers_are_paired_with_pytorchs(read, numbers, peaks, names, expected):
    trace = TraceBuilder(deviceProperties=[{"id": n, "name": name} for n, name in enumerate(names)])
    for number in numbers:
        launch = trace.runtime("hipLaunchKernel", 1, 1)
        trace.kernel("k", 10, 25, device=number, args={"correlation": launch})
    for index, size in peaks.items():
        memory = {"Device Type": 1, "Device Id": index, "Total Reserved": size}
        trace.events.append({"ph": "i", "name": "[memory]", "ts": 5, "args": memory})
    devices = read(trace).devices
    assert [(each.name, each.job_peak_memory_bytes) for each in devices] == expected
    is_paired = len(peaks) == len(numbers)
    assert [each.id for each in devices] == [f"amd:{n}" for n in (peaks if is_paired else numbers)]
