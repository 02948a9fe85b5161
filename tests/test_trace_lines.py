"""Whom a trace's time, kernels and idle gaps are charged to."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from trace_builder import AUTOGRAD, TraceBuilder, imported, one_step

from scaleprof._model import Place
from scaleprof._trace.border import Border
from scaleprof._trace.calls import ROOT, CallTree
from scaleprof._trace.tables import Kind, Label
from scaleprof._trace.tracks import follow


def microseconds(profile, name, device=None):
    """A figure for each function that has it."""
    holders = {
        line.function: line.devices.get(device) if device else line for line in profile.lines
    }
    scale = 1 if name == "kernel_count" else 1e6
    figures = {key: getattr(holder, name) for key, holder in holders.items() if holder}
    return {key: round(figure * scale) for key, figure in figures.items() if figure}


def training_step(link):
    trace = TraceBuilder()
    trace.step(1, 0, 1000)
    trace.python("train.py(30): main", 0, 1000)
    trace.python("data/sets.py(5): load", 0, 400)
    trace.python("model.py(12): forward", 400, 100)
    trace.python("torch/nn/modules/linear.py(130): forward", 405, 90)
    sequence = {"Sequence number": 9} if link == "sequence" else {}
    trace.operator("aten::linear", 410, 50, args=sequence)
    trace.kernel("gemm", 450, 100, launch=420)
    trace.python("train.py(20): backward", 500, 200)
    trace.python(
        "<built-in method run_backward of torch._C._EngineBase object at 0x7f00>", 500, 200
    )
    wrapper = "autograd::engine::evaluate_function: "
    trace.operator(f"{wrapper}AddmmBackward0", 510, 50, AUTOGRAD, sequence | {"Fwd thread id": 1})
    trace.operator("AddmmBackward0", 512, 20, AUTOGRAD)
    trace.kernel("gemm backward", 550, 200, launch=520, tid=AUTOGRAD)
    trace.kernel("sum", 750, 10, launch=540, tid=AUTOGRAD)
    trace.operator(f"{wrapper}torch::autograd::AccumulateGrad", 600, 50, AUTOGRAD)
    trace.kernel("accumulate", 760, 40, launch=610, tid=AUTOGRAD)
    trace.operator("aten::item", 700, 100)
    trace.runtime("cudaStreamSynchronize", 710, 90)
    if link == "flow":
        trace.flow(410, 512, AUTOGRAD)
    return trace


@pytest.mark.parametrize("link", ["flow", "sequence"])
def test_kernels_go_to_the_forward_code_and_idle_time_to_where_the_cpu_was(tmp_path, link):
    profile = imported(training_step(link).save(tmp_path / "t.json"))
    assert microseconds(profile, "kernel_s", "nvidia:0") == {"forward": 310, "backward": 40}
    assert microseconds(profile, "kernel_count", "nvidia:0") == {"forward": 3, "backward": 1}
    assert microseconds(profile, "idle_s", "nvidia:0") == {"load": 400, "forward": 50, "main": 200}
    assert microseconds(profile, "busy_s", "nvidia:0") == {
        "forward": 50,
        "backward": 200,
        "main": 100,
    }
    assert microseconds(profile, "wait_s") == {"backward": 200, "main": 90}
    assert profile.kernels[0].launched_by == Place(file="model.py", line=12)
    assert all(line.stands_for_function == (line.line > 0) for line in profile.lines)
    assert [thread.name for thread in profile.threads] == ["MainThread", "autograd"]
    first = profile.findings[0]
    assert (first.kind, first.file, first.line) == ("device_idle", "data/sets.py", 5)
    busiest = profile.moments[0]
    assert profile.frames[profile.stacks[busiest.stack].frame].function == "load"
    assert (busiest.start_s, busiest.end_s, busiest.cpu_s) == (0, 1e-4, 1e-4)


def test_time_is_python_native_or_a_wait_by_the_innermost_call(tmp_path):
    trace = TraceBuilder()
    trace.python("a.py(1): run", 0, 100)
    trace.operator("aten::to", 10, 50)
    copy = trace.runtime("cudaMemcpyAsync", 20, 30)
    trace.span("gpu_memcpy", "Memcpy DtoH (Device -> Pageable)", 45, 5, args={"correlation": copy})
    trace.python("<built-in function sleep>", 60, 15)
    trace.operator("aten::to", 80, 20)
    trace.runtime("cudaMemcpyAsync", 85, 10)
    trace.step(0, 0, 100)
    trace.python("threading.py(359): wait", 0, 100, tid=5)
    own, parked = imported(trace.save(tmp_path / "t.json")).lines
    assert (own.python_s, own.native_s, own.wait_s) == pytest.approx((15e-6, 40e-6, 45e-6))
    assert own.waits_s == pytest.approx({"device": 30e-6, "sleep": 15e-6})
    assert (parked.parked_s, parked.ranked_s, parked.is_user_code) == (1e-4, 0, False)


def test_without_stacks_operators_and_annotations_explain_the_idle_time(tmp_path):
    trace = one_step()
    loader = "enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__"
    trace.annotation(loader, 700, 250)
    trace.operator("aten::empty", 12, 2)
    trace.operator("MmBackward0", 400, 80, AUTOGRAD, {"Sequence number": 1, "Fwd thread id": 1})
    trace.kernel("gemm", 100, 1, launch=401, tid=AUTOGRAD)
    profile = imported(trace.save(tmp_path / "t.json"))
    assert microseconds(profile, "idle_s", "nvidia:0") == {
        loader: 250,
        "aten::mm": 20,
        "aten::relu": 20,
        "MmBackward0": 80,
        "ProfilerStep": 230,
    }
    assert microseconds(profile, "wait_s") == {loader: 250, "ProfilerStep": 470}
    assert profile.findings[0].text.endswith(f"25 of those points pass on {loader}.")


def test_an_early_trace_gives_the_lines_themselves(tmp_path):
    library = "/env/lib/python3.7/site-packages/torch/nn/modules/conv.py(440): forward"
    trace = TraceBuilder()
    trace.span("Operator", "ProfilerStep#1", 0, 100, args={"Call stack": "t.py(54): <module>"})
    trace.span("Operator", "aten::conv2d", 0, 60, "100", {"Call stack": f"{library};t.py(46): f"})
    correlation = trace.runtime("cudaLaunchKernel", 5, 1, category="Runtime")
    figures = {"device": 0, "correlation": correlation, "theoretical occupancy %": 25}
    trace.span("Kernel", "conv", 50, 40, "stream 7", figures, pid=0)
    profile = imported(trace.save(tmp_path / "t.json"))
    line = profile.lines[0]
    assert (line.file, line.line, line.stands_for_function) == ("t.py", 46, False)
    assert (line.devices["nvidia:0"].kernel_count, profile.devices[0].occupancy_pct) == (1, 25)
    assert profile.findings[0].text.endswith("t.py:46, where the CPU is mostly in aten::conv2d.")


def test_each_way_to_a_launch_finds_the_users_code(tmp_path):
    trace = TraceBuilder()
    trace.step(1, 0, 100)
    for number, name in enumerate(["by_driver", "by_graph", "by_operator"]):
        trace.python(f"a.py({number + 1}): {name}", 10 * number, 10)
    driver = trace.runtime("cuLaunchKernel", 1, 1, category="cuda_driver")
    graph = trace.runtime("cudaGraphLaunch", 11, 1)
    trace.operator("aten::add", 21, 5, args={"External id": 50})
    for correlation in (driver, graph, graph, 50):
        trace.kernel("k", 50, 1, args={"correlation": correlation, "External id": correlation})
    trace.kernel("k", 50, 1, launch=22, tid=-5, args={"External id": 50})
    trace.kernel("k", 50, 1, args={"External id": 50})
    counts = microseconds(imported(trace.save(tmp_path / "t.json")), "kernel_count", "nvidia:0")
    assert counts == {"by_driver": 1, "by_graph": 2, "by_operator": 2, "unknown launcher": 1}


def test_each_gpu_follows_the_thread_that_drives_it(tmp_path):
    trace = TraceBuilder()
    trace.step(1, 0, 100)
    trace.python("a.py(1): join", 0, 100)
    for device in range(2):
        trace.python(f"a.py({device + 2}): feed{device}", 0, 100, tid=device + 1)
        trace.kernel("k", 10, 30 + device, launch=5, tid=device + 1, device=device)
    profile = imported(trace.save(tmp_path / "t.json"))
    assert microseconds(profile, "idle_s", "nvidia:0") == {"feed0": 70}
    assert microseconds(profile, "idle_s", "nvidia:1") == {"feed1": 69}


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 30), st.integers(1, 30)), max_size=10, unique=True))
def test_a_track_has_the_spans_that_are_open_at_each_moment_however_they_overlap(spans):
    tick = 10_000
    tree = CallTree([Label(Kind.ANNOTATION, str(span)) for span in spans], Border())
    starts, lengths = tick * np.array(spans, np.int64).reshape(-1, 2).T
    track = follow(starts, starts + lengths, np.arange(len(spans)), tree)
    for time in range(-1, 62) if spans else ():
        node, names = track.at(np.array([time * tick]))[0], []
        while node != ROOT:
            names.insert(0, tree.nodes[node].call.function)
            node = tree.nodes[node].parent
        open_now = [span for span in spans if span[0] <= time < sum(span)]
        assert names == list(map(str, sorted(open_now, key=lambda span: (span[0], -span[1]))))


@pytest.mark.parametrize(
    ("file", "is_own"),
    [
        ("train.py", True),
        ("datasets/coco.py", True),
        ("/home/me/job/torch/train.py", True),
        ("C:\\job\\train.py", True),
        ("<ipython-input-3-ab>", True),
        ("torch/nn/modules/module.py", False),
        ("torch\\nn\\modules\\module.py", False),
        ("transformers/trainer.py", False),
        ("multiprocessing/spawn.py", False),
        ("threading.py", False),
        ("<frozen os>", False),
        ("<string>", False),
        ("/usr/lib/python3.11/queue.py", False),
        ("/env/lib/python3.7/site-packages/rare/thing.py", False),
        ("/tmp/torchinductor_me/ab/cabc.py", False),
        (f"/scratch/kernels/ab/c{'ab2' * 17}.py", False),
        ("/home/me/.triton/cache/launcher.py", False),
    ],
)
def test_the_border_between_the_users_code_and_libraries(file, is_own):
    assert Border().is_user_code(file, "f") == is_own


def test_include_and_exclude_move_the_border(tmp_path):
    path = training_step("flow").save(tmp_path / "t.json")
    profile = imported(path, include=["torch.nn"], exclude=["data"])
    assert profile.kernels[0].launched_by == Place(file="torch/nn/modules/linear.py", line=130)
    assert microseconds(profile, "idle_s", "nvidia:0")["main"] == 600
