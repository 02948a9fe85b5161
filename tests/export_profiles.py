"""Example profiles for the tests of the exports."""

from profiles import GIB, TRAIN, JobBuilder, make_device, profile_with_text

from scaleprof._model import Frame, Kernel, LineDevice, Moment, Stack, StackCost, Step, ThreadGroup

HOSTILE = (
    '</script><img src=x onerror=alert(1)>[/red]\x1b[2J\u202e\udcff\r\n=cmd|"/c calc"!A1;@SUM(1)'
    " @octocat #12 [a](http://a.example) ![b](b.png) www.c.example :smile: `x` \\| *y* $z$ 7 8"
)


def two_rank_profile():
    """Two ranks on two hosts, with one pid. Rank 0 has a second thread, tasks and memory."""
    job = JobBuilder()
    first = job.process("rank", rank=0, pid=50, host="a")
    second = job.process("rank", rank=1, pid=50, host="b")
    fetch = job.thread(first, "fetch")
    job.spend(first, 1, 2, python_s=1.0, native_s=0.5, system_s=0.25, samples=175)
    job.spend(first, 1, 3, "torch/dist.py:all_reduce", waits=("collective", 2.0))
    job.spend(second, 1, 2, python_s=4.0, samples=400, memory_growth_bytes=-4096)
    job.spend(fetch, 7, await_s=30.0, memory_at_peak_bytes=5 * GIB, memory_growth_bytes=GIB)
    job.spend(fetch, 8, wait_s=9.0, parked_s=8.5)
    profile = job.finished()
    computing, meeting = (cost.stack for cost in profile.stack_costs[:2])
    # JobBuilder makes every frame anew, where a run has each once.
    profile.stacks[profile.stacks[meeting].caller].caller = profile.stacks[computing].caller
    profile.moments = [
        Moment(start_s=1.0, end_s=2.0, thread=first, stack=computing, cpu_s=0.98),
        Moment(start_s=2.0, end_s=3.0, thread=first, stack=meeting, wait_s=0.75),
        Moment(start_s=2.0, end_s=3.0, thread=first, stack=computing, cpu_s=0.25),
    ]
    profile.processes[0].timeline = {
        "time_s": [2.0, 3.0],
        "cpu_pct": [98.0, 25.0],
        "rss_bytes": [None, None],
    }
    timeline = {
        "time_s": [2.5, 5.0, 7.5, 10.0],
        "utilization_pct": [80.0, None, 0.0, 40.0],
        "memory_bytes": [61 * GIB] * 4,
        "power_w": [None] * 4,
    }
    profile.devices = [make_device(timeline=timeline)]
    profile.lines[0].devices = {"nvidia:0": LineDevice(utilization_pct=0.0, resolved=True)}
    profile.steps = [
        Step(process=1, number=6, start_s=1.0, duration_s=2.0, device="nvidia:0", kernel_s=1.5),
        Step(process=1, number=7, start_s=3.0, duration_s=2.0, device="nvidia:0"),
    ]
    return profile


def full_profile_with_text(text):
    """The text also in threads, stacks, timelines and steps."""
    profile = profile_with_text(text)
    (line,), kind = profile.lines, f"kind{text}"
    line.wait_s, line.waits_s = 1.0, {kind: 1.0}
    profile.focus = [f"focus{text}"]
    profile.sources = {TRAIN: text}
    profile.processes[0].role = f"role{text}"
    profile.devices[0].timeline = {"time_s": [1.0], f"reading{text}": [1.0]}
    profile.threads = [
        ThreadGroup(process=0, name=f"thread{text}"),
        ThreadGroup(process=1, name=""),
    ]
    profile.frames = [Frame(file=line.file, line=1, function=line.function)]
    profile.stacks = [Stack(frame=0)]
    profile.stack_costs = [
        StackCost(thread=0, stack=0, wait_s=1.0, waits_s={kind: 1.0}, waits_for=kind),
        StackCost(thread=1, stack=0, python_s=1.0),
    ]
    profile.moments = [Moment(start_s=0.0, end_s=1.0, thread=0, stack=0, wait_s=1.0)]
    profile.steps = [Step(process=0, number=1, start_s=0.0, duration_s=1.0, device=f"id{text}")]
    kernel = Kernel(device=f"id{text}", name=f"kernel{text}", count=1, total_s=1.0, longest_s=1.0)
    profile.kernels = [kernel]
    return profile
