"""Example profiles for the tests of the reports."""

from scaleprof._model import Device, Line, LineDevice, Process, Profile

GIB = 1024**3
TRAIN = "/home/ada/project/train.py"
LONG_SOURCE = "loss = criterion(model(batch.to(device, non_blocking=True)), labels).mean()"
# What profile_with_text puts before the text, in the fields that both reports show.
TEXT_FIELDS = ("command", "warning", "id", "name", "file", "function", "source")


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
            file="/home/ada/project/data.py",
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
        devices=[Device(id=device_id, name=f"name{text}", used_by_job=False)],
        processes=[
            Process(pid=1, host=f"host{text}", command=[f"child{text}"]),
            Process(pid=2, host="other"),
        ],
    )
