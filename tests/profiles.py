"""Example profiles for the tests of the reports."""

from scaleprof._job import Job
from scaleprof._model import (
    Device,
    Finding,
    Frame,
    Line,
    LineDevice,
    Moment,
    Place,
    Process,
    Profile,
    Stack,
    StackCost,
    ThreadGroup,
)

GIB = 1024**3
TRAIN = "/job/project/train.py"
LONG_SOURCE = "loss = criterion(model(batch.to(device, non_blocking=True)), labels).mean()"
# What profile_with_text puts before the text, in the fields that both reports show.
TEXT_FIELDS = ("command", "warning", "id", "name", "file", "function", "source", "finding")


def make_line(number, source=None, *, file=TRAIN, **fields):
    return Line(file=file, line=number, source=source, **fields)


def make_profile(lines=(), **fields):
    """A run of 10 s that used 8 s of CPU."""
    defaults = {"command": ["python", "train.py"], "exit_code": 0, "elapsed_s": 10.0, "cpu_s": 8.0}
    ranked = sorted(lines, key=lambda line: line.ranked_s, reverse=True)
    return Profile(lines=ranked, **(defaults | fields))


def make_device(index=0, **fields):
    defaults = {
        "name": "NVIDIA H100 80GB HBM3",
        "used_by_job": True,
        "utilization_pct": 62.0,
        "busy_s": 6.2,
        "idle_s": 3.8,
        "peak_memory_bytes": 61 * GIB,
        "total_memory_bytes": 80 * GIB,
        "mean_power_w": 412.0,
        "energy_j": 4120.0,
    }
    return Device(id=f"nvidia:{index}", **(defaults | fields))


def busy(*percents, resolved=True):
    """A line's figures for nvidia:0 and onwards."""
    return {
        f"nvidia:{index}": LineDevice(utilization_pct=pct, resolved=resolved)
        for index, pct in enumerate(percents)
    }


def training_profile(device_count=0):
    """A training loop, in which each device is 2 points less busy than the one before."""

    def on_devices(pct, resolved=True):
        percents = (max(0.0, pct - 2 * index) for index in range(device_count))
        return busy(*percents, resolved=resolved)

    lines = [
        make_line(
            31,
            "pixels = [normalize(pixel) for pixel in image]",
            file="/job/project/data.py",
            function="decode",
            python_s=3.6,
            native_s=0.3,
            system_s=0.1,
            devices=on_devices(0.0),
        ),
        make_line(
            52,
            f"        {LONG_SOURCE}",
            function="step",
            python_s=0.2,
            native_s=1.7,
            system_s=0.1,
            wait_s=0.05,
            devices=on_devices(43.0, resolved=False),
        ),
        make_line(
            55, "torch.cuda.synchronize()", function="step", wait_s=3.0, devices=on_devices(100.0)
        ),
        make_line(
            70,
            "torch.save(model.state_dict(), path)",
            function="<module>",
            native_s=0.2,
            system_s=0.6,
            wait_s=0.5,
            devices=on_devices(12.0),
        ),
        make_line(61, "graph.replay()", function="step", wait_s=0.02, devices=on_devices(90.0)),
        make_line(
            88,
            "data = pin(data)",
            file="/venv/site-packages/torch/utils/pin_memory.py",
            function="_pin_memory_loop",
            is_user_code=False,
            native_s=0.4,
        ),
        make_line(12, "job = jobs.get()", function="log_worker", wait_s=9.5, parked_s=9.5),
    ]
    command = ["python", "train.py", "--epochs", "3"]
    processes = [
        Process(pid=4100, command=command, cpu_s=3.9, peak_rss_bytes=3 * GIB),
        Process(pid=4107, parent_pid=4100, command=command, cpu_s=4.1, peak_rss_bytes=GIB // 2),
        Process(pid=4111, parent_pid=4100, command=["python", "-I", "upload.py"], profiled=False),
    ]
    return make_profile(
        lines,
        command=command,
        unattributed_cpu_s=0.8,
        processes=processes,
        devices=[make_device(i, utilization_pct=62.0 - 2 * i) for i in range(device_count)],
    )


def unknown_profile():
    """None in every field that allows it."""
    line = make_line(1, python_s=1.0, wait_s=1.0, devices={"nvidia:0": LineDevice()})
    return Profile(
        command=[],
        elapsed_s=None,
        lines=[line],
        processes=[Process(pid=7)],
        devices=[Device(id="nvidia:0")],
    )


def profile_with_text(text):
    """The text in every field that a program, a driver or a saved file controls."""
    device_id = f"id{text}"
    line = make_line(
        1,
        f"source{text}",
        file=f"<file{text}>",
        function=f"function{text}",
        python_s=1.0,
        devices={device_id: LineDevice(utilization_pct=50.0, resolved=True)},
    )
    return make_profile(
        [line],
        command=[f"command{text}"],
        warnings=[f"warning{text}"],
        findings=[Finding(kind="any", text=f"finding{text}", file=line.file, line=1)],
        devices=[Device(id=device_id, name=f"name{text}", used_by_job=False)],
        processes=[
            Process(pid=1, host=f"host{text}", command=[f"child{text}"]),
            Process(pid=2, host="other"),
        ],
    )


def idling_profile():
    """A device that the job leaves idle, with every sort of figure, beside one of another job."""

    def figure(pct, idle_s, **fields):
        own = LineDevice(utilization_pct=pct, idle_s=idle_s, busy_s=0.0, **fields)
        return {"nvidia:0": own, "nvidia:1": LineDevice(idle_s=9.0)}

    lines = [
        make_line(
            10, "step()", python_s=5.0, devices=figure(95.0, 0.25, resolved=True, error_pct=3.2)
        ),
        make_line(
            11, "log()", python_s=2.0, devices=figure(0.0, 2.0, resolved=True, error_pct=11.0)
        ),
        make_line(12, "left()", python_s=1.0, devices=figure(20.0, 0.8, group=7, error_pct=80.0)),
        make_line(13, "right()", python_s=0.9, devices=figure(20.0, 0.7, group=7)),
        make_line(14, "brief()", python_s=0.1, devices=figure(62.0, 0.05)),
    ]
    text = "nvidia:0 is idle 38% of the run; 20 of those points pass on train.py:11."
    cause = Place(file=TRAIN, line=14)
    return make_profile(
        lines,
        devices=[make_device(0, follows_job=True), make_device(1)],
        findings=[Finding(kind="device_idle", file=TRAIN, line=11, cause=cause, text=text)],
    )


class JobBuilder:
    """Makes up a job. A frame is a line of TRAIN, or a library's `file:function`."""

    def __init__(self, source=""):
        self.profile = make_profile(sources={TRAIN: source})

    def process(self, role, parent=None, **fields):
        """Returns its main thread."""
        processes = self.profile.processes
        if parent is not None:
            fields["parent_pid"] = processes[self.profile.threads[parent].process].pid
        processes.append(Process(**{"pid": 100 + len(processes), "role": role, **fields}))
        thread = ThreadGroup(process=len(processes) - 1, name="MainThread", is_main=True)
        self.profile.threads.append(thread)
        return len(self.profile.threads) - 1

    def thread(self, sibling, name):
        threads = self.profile.threads
        threads.append(ThreadGroup(process=threads[sibling].process, name=name))
        return len(threads) - 1

    def spend(self, thread, *frames, waits=None, **fields):
        """`waits` is a kind and its seconds."""
        profile, stack = self.profile, None
        for each in frames:
            if isinstance(each, int):
                profile.frames.append(Frame(file=TRAIN, line=each, function="train"))
            else:
                file, function = f"/venv/{each}".split(":")
                profile.frames.append(
                    Frame(file=file, line=1, function=function, is_user_code=False)
                )
            profile.stacks.append(Stack(frame=len(profile.frames) - 1, caller=stack))
            stack = len(profile.stacks) - 1
        if waits:
            fields = {"wait_s": waits[1], "waits_s": dict([waits]), "waits_for": waits[0]} | fields
        profile.stack_costs.append(StackCost(thread=thread, stack=stack, **fields))

    def finished(self):
        profile = self.profile
        profile.lines = []
        for (file, number), cost in Job(profile).by_line(range(len(profile.threads))).items():
            profile.lines.append(make_line(number, file=file, is_user_code=file == TRAIN))
            profile.lines[-1].add(cost)
        return profile


def ranks_profile(count, slow=(1,), extra_s=4.0):
    """Each rank computes on line 1 and meets the others on line 3. Slow ones also run line 2."""
    job = JobBuilder()
    for rank in range(count):
        thread = job.process("rank", rank=rank, cpu_s=5.0)
        job.spend(thread, 9, python_s=3.0, import_cpu_s=3.0)
        job.spend(thread, 1, python_s=5.0)
        if rank in slow:
            job.spend(thread, 2, python_s=extra_s)
        job.spend(thread, 3, waits=("collective", 1.0 if rank in slow else 1.0 + extra_s))
        worker = job.process("DataLoader worker", thread, owner_rank=rank, count=20, cpu_s=1.0)
        job.spend(worker, 20, python_s=1.0)
        job.spend(worker, "queue.py:get", wait_s=9.0, parked_s=9.0)
    return job.finished()


def job_with_text(text):
    job = JobBuilder()
    job.profile.focus = [f"focus{text}"]
    thread = job.thread(job.process(f"role{text}", job.process("main")), f"thread{text}")
    job.spend(thread, 1, waits=(f"kind{text}", 1.0))
    return job.finished()


LOOP_SOURCE = """\
'''A made-up job,
with a docstring of two lines.'''
import torch


def decode(image):
    return [normalize(pixel) for pixel in image]  # slow


def train(model, loader):
    for batch in loader:
        loss = model(batch).mean()
        torch.distributed.all_reduce(loss)
{}    graph.replay()


train(build(), load())
""".format("    print('never sampled')\n" * 20)
IMPORTLIB = "<frozen importlib._bootstrap>"


def loop_profile(rank_count=1, device_count=1):
    """LOOP_SOURCE with stacks, timelines and moments. Each rank has a loader and a logger.

    The ranks wait for their loaders in the first 5 s, with the devices idle, and then compute.
    """
    job = JobBuilder(LOOP_SOURCE)
    profile = job.profile
    ends_s = [float(second) for second in range(1, 11)]

    def halves(first, second):
        return [first] * 5 + [second] * 5

    def timeline(*cpu_pcts):
        return {"time_s": ends_s, "cpu_pct": halves(*cpu_pcts), "rss_bytes": halves(GIB, 2 * GIB)}

    def spend(thread, *frames, during=None, **fields):
        job.spend(thread, *frames, **fields)
        if during:
            cost = profile.stack_costs[-1]
            times = {"start_s": during[0], "end_s": during[1], "wait_s": cost.wait_s}
            profile.moments.append(
                Moment(thread=thread, stack=cost.stack, cpu_s=cost.cpu_s, **times)
            )

    layers = ("module.py:_call_impl", "container.py:forward", "linear.py:linear")
    for rank in range(rank_count):
        main = job.process("rank", rank=rank, cpu_s=5.0, timeline=timeline(0, 100))
        spend(main, 3, "importlib:_load", "torch.py:<module>", python_s=1.0, import_cpu_s=1.0)
        profile.frames[-2].file = IMPORTLIB
        spend(main, 37, 11, "loader.py:next", waits=("loader", 4.0), during=(0, 5))
        spend(main, 37, 12, *layers, native_s=2.5, system_s=0.5, during=(5, 10))
        spend(main, 37, 13, waits=("collective", 0.1 if rank == 1 else 1.5))
        spend(main, 37, 34, python_s=0.001)
        spend(job.thread(main, "logger"), "logging.py:flush", system_s=0.25)
        fields = {"owner_rank": rank, "cpu_s": 5.0, "timeline": timeline(100, 0)}
        worker = job.process("DataLoader worker", main, **fields)
        spend(worker, "worker.py:loop", 7, python_s=5.0, during=(0, 5))
    _share_frames(profile)
    job.finished()
    profile.cpu_s = 10.0 * rank_count
    pcts = {7: 3.0, 11: 2.5, 12: 97.25, 13: 62.5, 34: 90.0}
    for line in profile.lines:
        if line.is_user_code:
            line.function = _LOOP_FUNCTIONS.get(line.line, "train")
            line.source = LOOP_SOURCE.split("\n")[line.line - 1]
        if line.is_user_code and line.line in pcts:
            percents = (pcts[line.line] * (1 - each / device_count) for each in range(device_count))
            line.devices = busy(*(round(pct, 2) for pct in percents), resolved=line.line != 13)
    for index in range(device_count):
        top = 100 * (1 - index / device_count)
        readings = {"utilization_pct": halves(0, top), "power_w": halves(80, 80 + 4 * top)}
        readings |= {"time_s": ends_s, "memory_bytes": halves(GIB, 61 * GIB)}
        profile.devices.append(make_device(index, utilization_pct=top / 2, timeline=readings))
    text = "The ranks wait 40% of their time for their loaders."
    cause = Place(file=TRAIN, line=7)
    profile.findings = [Finding(kind="loader_wait", file=TRAIN, line=11, cause=cause, text=text)]
    return profile


_LOOP_FUNCTIONS = {3: "<module>", 7: "decode", 37: "<module>"}


def _share_frames(profile):
    """Equal frames become one, as the recorder gives them."""
    first = {}
    for stack in profile.stacks:
        frame = profile.frames[stack.frame]
        if frame.is_user_code:
            frame.function = _LOOP_FUNCTIONS.get(frame.line, "train")
        stack.frame = first.setdefault((frame.file, frame.line, frame.function), stack.frame)
