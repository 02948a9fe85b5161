"""No fault of a driver ends, hangs or changes the job, and each leaves a named gap."""

import csv
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import standin_neuron
import standin_nvml as nvml
import standin_sysfs
from conftest import SCALEPROF
from helpers import is_running, script, wait_until
from standin_nvml.fixtures import gpus_fixture  # noqa: F401

from scaleprof._devices import supervisor
from scaleprof._devices.companion import Companion

BUSY = {"utilization": 60, "window_s": 0.01, "list_delay_s": 1e-6}
PRELUDE = """
    import os, sys, time
    from standin_nvml import *

    def until(condition):
        while not condition(): time.sleep(0.01)

    def await_readings():
        calls = os.environ["STANDIN_NVML_LOG"] + ".calls"
        size = lambda: os.path.exists(calls) and os.path.getsize(calls)
        for _ in range(2):  # the second list shows that the first was sent
            before = size()
            until(lambda: size() > before)
            time.sleep(0.06)
"""


def job(*parts):
    return script(PRELUDE, *parts, "print('done'); sys.exit(7)")


def assert_unharmed(run):
    assert (run.returncode, run.stdout) == (7, "done\n"), run.stderr
    assert "Traceback" not in run.stderr


def device_warnings(run):
    return [each for each in run.profile["warnings"] if re.search("nvidia|NVIDIA|Device", each)]


@pytest.fixture
def watch(gpus, monkeypatch):
    """watch(settings, ...) starts a companion in this process, with real helper processes."""
    companions = []

    def start(*settings, **variables):
        for name, value in (gpus(*settings) | variables).items():
            monkeypatch.setenv(name, value)
        companions.append(Companion(time.monotonic(), None, environment=os.environ))
        companions[-1].start()
        return companions[-1]

    yield start
    for companion in companions:
        companion.stop(time.monotonic())


def is_read(companion, device_id="nvidia:0", since_s=0.0):
    time_s, reading = companion.latest().get(device_id, (0, None))
    return time_s > since_s and reading.utilization_pct is not None


def stopped(companion):
    companion.stop(time.monotonic())
    return companion.report()


@pytest.mark.timing
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (nvml.SEGFAULT, "crashed with SIGSEGV"),
        (nvml.ABORT, "crashed with SIGABRT"),
        (nvml.EXIT, "exited with status 0"),
        (nvml.HANG, "did not answer"),
        (nvml.HANG_WITH_GIL, "did not answer"),
        (nvml.SCRIBBLE, "garbled its readings"),
        (nvml.LEAK, "took over 256 MiB of memory"),
        (nvml.LEAK_FILES, "leaked file descriptors or threads"),
    ],
)
def test_a_fault_is_a_named_gap_and_readings_resume(watch, monkeypatch, fault, cause):
    if cause == "did not answer":
        monkeypatch.setattr(supervisor, "_FIRST_PATIENCE_S", 1.5)
    companion = watch(BUSY)
    wait_until(lambda: is_read(companion))
    nvml.set_gpu(fault_once=1, fault_at=nvml.AT_READING, fault=fault)
    wait_until(lambda: len(nvml.noted_pids("loads")) == 2)
    restarted_s = time.monotonic()
    wait_until(lambda: is_read(companion, since_s=restarted_s))
    report = stopped(companion)
    [device] = report.devices
    [gap] = [gap for gap in device.gaps if gap.cause == f"the driver {cause}"]
    assert (
        f"nvidia:0 was lost at {gap.start_s:.1f} s (the driver {cause}); device figures leave out "
        f"the gap until {gap.end_s:.1f} s."
    ) in report.warnings
    assert device.utilization_pct == pytest.approx(60, abs=6)
    assert not any(map(is_running, nvml.noted_pids("loads")))


def test_a_job_outlives_a_crash_and_its_lines_in_the_gap_get_no_figures(profile_source, gpus):
    source = job("""
        set_gpu(held_by=os.getpid()); await_readings()
        time.sleep(0.5)  # before
        set_gpu(fault_at=AT_READING, fault=SEGFAULT); until(lambda: noted_pids("faults"))
        time.sleep(0.3)
        time.sleep(0.5)  # unseen
        time.sleep(0.3)
        set_gpu(fault=0); await_readings()
        time.sleep(0.5)  # after
    """)
    run = profile_source(source, env=gpus(BUSY, BUSY))
    assert_unharmed(run)
    assert "crashed with SIGSEGV" in " ".join(run.stderr.split())
    device = run.profile["devices"][0]
    assert "the driver crashed with SIGSEGV" in [gap["cause"] for gap in device["gaps"]]
    assert device["busy_s"] + device["idle_s"] <= run.profile["elapsed_s"] - device["gap_s"] + 1e-3
    unseen = run.line("# unseen")["devices"].get("nvidia:0", {})
    assert {value for key, value in unseen.items() if key != "resolved"} <= {None}
    for marker in ("# before", "# after"):
        assert run.line(marker)["devices"]["nvidia:0"]["utilization_pct"] == pytest.approx(
            60, abs=6
        )
    assert len(run.profile["processes"]) == 1


@pytest.mark.parametrize("point", [nvml.AT_LOAD, nvml.AT_INIT, nvml.AT_DISCOVERY])
def test_a_crash_at_the_start_leaves_no_core_file_and_no_device(
    run_in_folder, write_script, gpus, point
):
    write_script(job('until(lambda: len(noted_pids("faults")) > 1)'))
    command = ["sh", "-c", 'ulimit -c "$(ulimit -H -c)"; exec "$@"', "sh", *SCALEPROF, "script.py"]
    run = run_in_folder(*command, env=gpus({"fault": nvml.SEGFAULT, "fault_at": point}))
    assert_unharmed(run)
    assert run.profile["devices"] == []
    expected = "NVIDIA devices are not watched: its driver crashed with SIGSEGV."
    assert device_warnings(run) == [expected]
    assert not list(run.folder.glob("core*"))


def test_a_crash_at_the_first_start_is_a_gap_from_the_beginning(watch):
    companion = watch(BUSY | {"fault": nvml.ABORT, "fault_at": nvml.AT_INIT, "fault_once": 1})
    wait_until(lambda: is_read(companion))
    report = stopped(companion)
    gap = report.devices[0].gaps[0]
    assert (gap.start_s, gap.cause) == (0, "the driver crashed with SIGABRT")
    assert report.warnings[0].startswith("nvidia:0 was lost at 0.0 s (the driver crashed with ")


@pytest.mark.parametrize(
    ("point", "fault", "warning"),
    [
        (nvml.AT_READING, nvml.SEGFAULT, r"nvidia:0 was lost .*SIGSEGV.* until the end\."),
        (nvml.AT_READING, nvml.HANG_WITH_GIL, r"nvidia:0 stopped answering .* until the end\."),
        (nvml.AT_SHUTDOWN, nvml.ABORT, r"The NVIDIA driver crashed with SIGABRT after its last"),
        (nvml.AT_SHUTDOWN, nvml.HANG_WITH_GIL, None),
    ],
)
def test_a_fault_at_the_end_loses_no_reading(watch, monkeypatch, point, fault, warning):
    if fault == nvml.ABORT:
        monkeypatch.setattr(supervisor, "_LONGEST_CLOSING_S", 10)
    companion = watch(BUSY)
    wait_until(lambda: is_read(companion))
    nvml.set_gpu(fault_at=point, fault=fault)
    report = stopped(companion)
    assert report.devices[0].utilization_pct > 0
    assert not warning or any(re.match(warning, each) for each in report.warnings)
    assert not any(map(is_running, nvml.noted_pids("loads")))


def test_one_vendors_crash_costs_another_nothing(watch, tmp_path):
    machine = standin_sysfs.Machine(tmp_path / "machine")
    machine.add_amd("0000:03:00.0")
    companion = watch({"fault": nvml.SEGFAULT, "fault_at": nvml.AT_READING}, **machine.environment)
    wait_until(lambda: len(nvml.noted_pids("faults")) > 1)
    now_s = time.monotonic()
    wait_until(lambda: is_read(companion, "amd:0", now_s))
    geforce, radeon = stopped(companion).devices
    assert (geforce.utilization_pct, geforce.energy_j, radeon.id) == (None, None, "amd:0")
    assert not any("crashed" in gap.cause for gap in radeon.gaps)


def test_a_killed_helper_takes_its_hung_tool_along_and_is_started_again(watch, tmp_path):
    folder = tmp_path / "neuron"
    variables = standin_neuron.environment(folder, period_s=0.05, faults=[(3, "hang")])
    companion = watch(**variables)
    wait_until(lambda: is_read(companion, "neuron:0"))
    [first] = standin_neuron.starts(folder)
    os.kill(os.getsid(first["pid"]), signal.SIGKILL)
    wait_until(lambda: len(standin_neuron.starts(folder)) == 2)
    assert not is_running(first["pid"])
    now_s = time.monotonic()
    wait_until(lambda: is_read(companion, "neuron:0", now_s))
    warnings = stopped(companion).warnings
    assert any("neuron:0, neuron:1 were lost" in each and "SIGKILL" in each for each in warnings)
    assert not any(is_running(start["pid"]) for start in standin_neuron.starts(folder))


def test_a_helper_that_cannot_start_is_a_warning(watch, monkeypatch):
    monkeypatch.setattr(sys, "executable", "/nonexistent/python")
    [warning] = stopped(watch({})).warnings
    assert warning.startswith("NVIDIA devices are not watched: its driver could not be given a ")


def test_monitor_keeps_its_readings_and_its_command(scaleprof, write_script, gpus):
    write_script(
        job("""
            rows = lambda: open("log.csv").read().count(",60.0,")
            until(lambda: os.path.exists("log.csv") and rows())
            set_gpu(fault_once=1, fault_at=AT_READING, fault=SEGFAULT)
            until(lambda: len(noted_pids("loads")) == 2)
            before = rows()
            until(lambda: rows() > before)
        """)
    )
    options = ["--interval", "0.05", "-o", "log.csv", "-o", "scaleprof.json"]
    run = scaleprof("monitor", *options, "--", sys.executable, "script.py", env=gpus(BUSY))
    assert_unharmed(run)
    [device] = run.profile["devices"]
    [gap] = [gap for gap in device["gaps"] if "SIGSEGV" in gap["cause"]]
    with open(run.folder / "log.csv") as log:
        times_s = [float(row["time_s"]) for row in csv.DictReader(log) if row["utilization_pct"]]
    assert times_s[0] <= gap["start_s"] + 1e-3 < gap["end_s"] <= times_s[-1]
    assert not [each for each in times_s if gap["start_s"] + 1e-3 < each < gap["end_s"]]
    assert device["statistics"]["utilization_pct"]["count"] == len(times_s)


def test_a_crash_refuses_only_a_job_that_cannot_be_confined(scaleprof, gpus):
    env = gpus({"fault": nvml.SEGFAULT, "fault_at": nvml.AT_LOAD})
    reason = "NVIDIA: its driver crashed with SIGSEGV"
    show = ["--", "sh", "-c", 'echo "[${CUDA_VISIBLE_DEVICES-unset}]"']
    listing = scaleprof("devices", env=env)
    assert (listing.returncode, reason in listing.stdout) == (0, True)
    for option, device, shown in (("--device", "0", "[unset]\n"), ("--run-on", "none", "[]\n")):
        run = scaleprof("monitor", option, device, *show, env=env)
        assert (run.returncode, run.stdout) == (0, shown)
    refused = scaleprof("--run-on", "0", *show, env=env)
    assert (refused.returncode, refused.stdout, reason in refused.stderr) == (2, "", True)


@pytest.mark.parametrize(
    "setting",
    ["signal.signal(signal.SIGCHLD, signal.SIG_IGN)", "import gevent.monkey as m; m.patch_all()"],
)
def test_a_program_lists_devices_with_no_driver_thread_or_child(run_in_folder, gpus, setting):
    if "gevent" in setting:
        pytest.importorskip("gevent")
    code = script(f"""
        import os, signal, time
        {setting}
        time.sleep(0.001)  # gevent opens its loop
        import scaleprof
        def state(): return [len(os.listdir(f"/proc/self/{{each}}")) for each in ("task", "fd")]
        before = state()
        print([each.id for each in scaleprof.devices()], state() == before)
        print("nvidia-ml" in open("/proc/self/maps").read())
    """)
    env = gpus({"fault": nvml.SEGFAULT, "fault_at": nvml.AT_INIT, "fault_once": 1})
    run = run_in_folder(sys.executable, "-c", code, env=env)
    assert (run.stdout, run.stderr) == ("['nvidia:0'] True\nFalse\n", "")
    assert not any(map(is_running, nvml.noted_pids("loads", env["STANDIN_NVML_LOG"])))


def test_the_helper_is_no_part_of_the_job_and_dies_with_the_launcher(tmp_path, write_script, gpus):
    env = gpus(BUSY | {"fault": nvml.CHATTER, "fault_at": nvml.AT_READING})
    log = env["STANDIN_NVML_LOG"]
    write_script("raise SystemExit('not ours')", "shadows/pickle.py")
    write_script("import time; time.sleep(600)")
    env["PYTHONPATH"] = str(tmp_path / "shadows")
    reading, writing = os.pipe()
    launcher = subprocess.Popen(
        [*SCALEPROF, "script.py"],
        cwd=tmp_path,
        env=os.environ | env,
        stdout=writing,
        stderr=writing,
        pass_fds=[writing],
    )
    try:
        pipe = os.readlink(f"/proc/self/fd/{writing}")
        os.close(writing)
        helper = wait_until(lambda: nvml.noted_pids("faults", log))[0]
        assert nvml.noted_pids("loads", log) == [helper] == [os.getsid(helper)]
        assert b"SCALEPROF_LAUNCHER" not in Path(f"/proc/{helper}/environ").read_bytes()
        descriptors = [f"/proc/{helper}/fd/{number}" for number in (0, 1, 2, 3, 4, writing)]
        assert pipe not in [os.path.basename(os.path.realpath(each)) for each in descriptors]
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1):
            os.kill(helper, number)
        count = len(nvml.noted_pids("faults", log))
        wait_until(lambda: nvml.noted_pids("faults", log).count(helper) > count + 2)
        os.kill(helper, signal.SIGSTOP)  # so that only the kernel can end it
    finally:
        launcher.kill()
        launcher.wait()
    wait_until(lambda: not is_running(helper))
    with open(reading, "rb") as output:
        assert output.read() == b""
