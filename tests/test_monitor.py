"""`scaleprof monitor`, against stand-in GPUs."""

import csv
import json
import os
import pty
import random
import resource
import select
import signal
import subprocess
import sys
import time
from datetime import datetime

import numpy
import pytest
import standin_neuron
import standin_nvml
from conftest import SCALEPROF
from helpers import assert_refused, wait_until
from standin_nvml.fixtures import gpus_fixture  # noqa: F401

from scaleprof._devices.backend import DeviceIdentity, Reading
from scaleprof._monitor.csv_log import CsvLog
from scaleprof._monitor.rows import Row
from scaleprof._monitor.statistics import Distribution
from scaleprof._outputs import Output

OUTPUTS = ["-o", "out.csv", "-o", "out.txt", "-o", "scaleprof.json"]


@pytest.fixture
def busy_gpu(gpus):
    """40% busy, and so at 130 W, since before the run."""
    env = gpus({"utilization": 40, "memory_bytes": 1 << 30})
    time.sleep(0.4)
    return env


def rows_in(folder):
    if not (folder / "out.csv").exists():
        return []
    with open(folder / "out.csv", newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.timing
def test_it_records_by_itself_for_a_duration(scaleprof, busy_gpu):
    options = ["--duration", "1.5", "--interval", "0.1", *OUTPUTS, "-o", "out.html"]
    options += ["-o", "out.trace.json", "-o", "out.md"]
    run = scaleprof("monitor", *options, env=busy_gpu)
    (device,), rows = run.profile["devices"], rows_in(run.folder)
    assert (run.returncode, run.profile["lines"], run.profile["elapsed_s"]) == (0, [], 1.5)
    assert device["energy_j"] == run.profile["energy_j"] == pytest.approx(130 * 1.5, rel=0.1)
    assert device["used_by_job"] is None
    events = json.loads((run.folder / "out.trace.json").read_text())["traceEvents"]
    assert {each["args"]["W"] for each in events if each["name"] == "power"} == {130}
    assert "| 130 W |" in (run.folder / "out.md").read_text()

    assert 5 <= len(rows) <= 17
    readings = {(r["device_id"], r["utilization_pct"], r["power_w"], r["voltage_v"]) for r in rows}
    assert readings == {("nvidia:0", "40.0", "130.0", "")}
    assert datetime.fromisoformat(rows[0]["timestamp"]).timestamp() == pytest.approx(
        run.profile["started_unix_s"] + float(rows[0]["time_s"]), abs=0.01
    )
    assert device["statistics"]["power_w"]["count"] == len(rows)
    assert device["statistics"]["voltage_v"]["mean"] is None

    for text in (run.stdout, (run.folder / "out.txt").read_text()):
        words = " ".join(text.split())
        assert "count mean std min 25% 50% 75% max" in words
        assert f"utilization % {len(rows)} 40.0 0 40.0 40.0 40.0 40.0 40.0" in words
        assert "elapsed 1.50 s" in words
        assert " Wh" in words
        assert "unknown: voltage" in words
    assert 'data-pct="40"' in (run.folder / "out.html").read_text()
    assert scaleprof("view", "scaleprof.json").stdout == run.stdout


def test_a_failing_command_keeps_its_status_its_output_and_its_environment(scaleprof, busy_gpu):
    command = ["sh", "-c", "echo mine$SCALEPROF_LAUNCHER; sleep 0.5; exit 3"]
    run = scaleprof("monitor", *OUTPUTS, "--", *command, env=busy_gpu)
    assert (run.returncode, run.stdout, run.profile["exit_code"]) == (3, "mine\n", 3)
    assert "utilization %" in run.stderr
    assert "line" not in run.stderr
    assert rows_in(run.folder)


def test_the_commands_own_use_of_a_device_is_recognized(scaleprof, gpus):
    code = "import os, time, standin_nvml as s; s.set_gpu(held_by=os.getpid()); time.sleep(1)"
    command = ["sh", "-c", '"$@"; true', "sh", sys.executable, "-c", code]
    run = scaleprof("monitor", *OUTPUTS, "--", *command, env=gpus({}))
    assert run.profile["devices"][0]["used_by_job"] is True


@pytest.mark.timing
def test_a_command_outlasts_the_duration(scaleprof, busy_gpu):
    command = ["sh", "-c", "sleep 1.6; exit 4"]
    run = scaleprof("monitor", "--duration", "0.8", *OUTPUTS, "--", *command, env=busy_gpu)
    assert run.returncode == 4
    assert run.profile["devices"][0]["energy_j"] == pytest.approx(130 * 0.8, rel=0.15)
    assert run.profile["devices"][0]["used_by_job"] is None
    assert "first 0.8 s" in run.profile["warnings"][0]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("command", [[], ["--", "sleep", "60"]], ids=["alone", "with a command"])
def test_a_signal_loses_nothing(tmp_path, busy_gpu, number, command):
    with subprocess.Popen(
        [*SCALEPROF, "monitor", "-q", "--interval", "0.1", *OUTPUTS, *command],
        cwd=tmp_path,
        env={**os.environ, **busy_gpu},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as monitor:
        try:
            wait_until(lambda: len(rows_in(tmp_path)) >= 3)  # so it is written as it goes
        finally:
            monitor.send_signal(number)
    assert monitor.returncode == (-number if command else 0)
    (device,) = json.loads((tmp_path / "scaleprof.json").read_text())["devices"]
    assert device["statistics"]["utilization_pct"]["count"] == len(rows_in(tmp_path)) >= 3
    assert "utilization %" in (tmp_path / "out.txt").read_text()


def test_with_no_device_it_says_so_and_gives_the_elapsed_time(scaleprof, gpus):
    env = gpus({"init_error": standin_nvml.DRIVER_NOT_LOADED})
    run = scaleprof("monitor", "--duration", "0.2", *OUTPUTS, env=env)
    assert (run.returncode, rows_in(run.folder), run.profile["energy_j"]) == (0, [], None)
    for text in (run.stdout, (run.folder / "out.txt").read_text()):
        assert "No accelerator" in text
        assert "elapsed 0.200 s" in text


@pytest.mark.timing
@pytest.mark.parametrize("choice", [[], ["--device", "nvidia:0"]], ids=["all", "by id"])
def test_a_hung_vendor_costs_the_others_no_rows(scaleprof, busy_gpu, tmp_path, choice):
    env = {**standin_neuron.environment(tmp_path / "neuron", faults=[(0, "hang")] * 4), **busy_gpu}
    run = scaleprof("monitor", "--duration", "1", "--interval", "0.1", *choice, *OUTPUTS, env=env)
    times_s = [float(row["time_s"]) for row in rows_in(run.folder)]
    assert len(times_s) >= 4
    assert max(times_s) <= 1.5
    assert ["Neuron" in warning for warning in run.profile["warnings"]] == [True] * (not choice)


def test_a_csv_that_cannot_grow_stays_readable_and_the_run_goes_on(scaleprof, busy_gpu):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (400, 400))

    options = ["--duration", "1.5", "--interval", "0.05", "-o", "out.csv", "--json"]
    run = scaleprof("monitor", *options, env=busy_gpu, preexec_fn=limit)
    profile = json.loads(run.stdout)
    assert (run.returncode, "could not write all of out.csv" in run.stderr) == (2, True)
    assert "out.csv stopped" in profile["warnings"][0]
    assert {row["power_w"] for row in rows_in(run.folder)} == {"130.0"}
    assert profile["devices"][0]["statistics"]["power_w"]["count"] > len(rows_in(run.folder))


@pytest.mark.parametrize(
    ("arguments", "live_text"),
    [(["--duration", "1"], "Ctrl-C to stop"), (["--", "sleep", "1"], " s: nvidia:0 40% busy")],
)
def test_a_terminal_gets_a_live_view(busy_gpu, arguments, live_text):
    screen, device = pty.openpty()
    env, shown = {**os.environ, **busy_gpu, "TERM": "xterm", "COLUMNS": "100"}, b""
    command = [*SCALEPROF, "monitor", *arguments]
    with subprocess.Popen(command, stdout=device, stderr=device, env=env) as monitor:
        while (is_ready := select.select([screen], [], [], 0.1)[0]) or monitor.poll() is None:
            shown += os.read(screen, 1 << 16) if is_ready else b""
    os.close(screen)
    os.close(device)
    assert live_text in shown.decode()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--interval", "0"], "number above 0"),
        (["--interval", "nan"], "number above 0"),
        (["--duration", "soon"], "number above 0"),
        (["-o", "out.xlsx"], "profile.csv"),
        (["-o", "out.speedscope.json"], "names no format"),
        (["-o", "nowhere/out.csv"], "cannot write"),
        (["sleep", "1"], "put -- before"),
        (["--run-on", "0"], "needs a command"),
        (["--", "no-such-program"], "cannot start"),
    ],
)
def test_bad_input_is_refused_and_an_earlier_csv_is_kept(scaleprof, tmp_path, arguments, cause):
    (tmp_path / "out.csv").write_text("precious")
    assert_refused(scaleprof("monitor", "-o", "out.csv", *arguments), cause)
    assert (tmp_path / "out.csv").read_text() == "precious"


@pytest.mark.parametrize(
    ("name", "cell"),
    [
        ("=1+1", "'=1+1"),
        (" @SUM(A1)", "' @SUM(A1)"),
        ("GPU;-2+3", "GPU;'-2+3"),
        ('A "B", C-D', 'A "B", C-D'),
        ("two\nrows", "two\\nrows"),
    ],
)
def test_names_stay_text_in_a_spreadsheet(tmp_path, name, cell):
    log = CsvLog(Output(str(tmp_path / "out.csv"), (".csv",)))
    log.start()
    log.add([Row(0.0, 0.0, DeviceIdentity(id="amd:0", name=name), Reading())], 0.0)
    log.close()
    assert [row["name"] for row in rows_in(tmp_path)] == [cell]


@pytest.mark.parametrize(("count", "tolerance"), [(2, 0), (7, 0), (1500, 0), (60_000, 0.002)])
def test_statistics_agree_with_numpy(count, tolerance):
    rng = random.Random(count)
    values = [1e9 + rng.expovariate(1) * number for number in range(1, count + 1)]
    distribution = Distribution()
    for value in values:
        distribution.add(value)
    found = distribution.statistics()
    assert (found.count, found.min, found.max) == (count, min(values), max(values))
    assert (found.mean, found.std) == pytest.approx((numpy.mean(values), numpy.std(values, ddof=1)))
    assert [found.lower_quartile, found.median, found.upper_quartile] == pytest.approx(
        list(numpy.percentile(values, [25, 50, 75])),
        abs=1e-6 + tolerance * numpy.ptp(values),
        rel=0,
    )


def test_its_profile_is_not_turned_into_an_empty_flame_graph(scaleprof, busy_gpu):
    scaleprof("monitor", "--duration", "0.2", "-o", "out.json", env=busy_gpu)
    assert_refused(scaleprof("view", "out.json", "-o", "out.folded"), "records no stacks")
