"""The whole product in a pid namespace of its own, under each kind of NVIDIA driver."""

import re
import shutil
import subprocess
import sys

import pytest
from standin_nvml.fixtures import gpus_fixture  # noqa: F401

GIB = 1 << 30
HOST_PID = 4_000_000
CONTAINER = ["unshare", "--map-root-user", "--pid", "--fork", "--mount-proc", "--kill-child"]
TENANT = {"utilization": 98, "window_s": 0.01, "memory_bytes": 8 * GIB, "held_by": HOST_PID + 1}
# Steps of 40 ms, which the driver's window blurs into a flat 20%.
LOOP = """
import os, time
from standin_nvml import set_gpu
{start}
for _ in range(50):
    set_gpu(utilization=0); time.sleep(0.032)  # load
    set_gpu(utilization=100); time.sleep(0.008)  # train
"""
# A real framework takes far longer to reach the GPU than the launcher takes to list it.
AFTER_FIRST_LIST = """
while not os.path.exists(os.environ["STANDIN_NVML_LOG"] + ".calls"): time.sleep(0.05)
time.sleep(0.3)
"""


@pytest.fixture
def in_container(run_in_folder, write_script, gpus):
    probe = shutil.which("unshare") and subprocess.run([*CONTAINER, "true"], capture_output=True)
    if not probe or probe.returncode:
        pytest.skip("no pid namespace can be made")

    def profile(source, settings, command=("script.py",)):
        write_script(source)
        # The shell keeps the launcher from being pid 1.
        scaleprof = ["sh", "-c", '"$@"; exit $?', "sh", sys.executable, "-m", "scaleprof"]
        run = run_in_folder(*CONTAINER, *scaleprof, *command, env=gpus(*settings))
        assert run.returncode == 0, run.stderr
        return run

    return profile


def finding_devices(run):
    return {device for finding in run.profile["findings"] for device in finding["devices"]}


@pytest.mark.timing
@pytest.mark.parametrize(
    ("sampled_as", "job_pct"), [(0, pytest.approx(18, abs=6)), (HOST_PID, None)], ids=["580", "550"]
)
def test_other_tenants_gpus_are_not_charged_to_the_job(in_container, sampled_as, job_pct):
    start = (
        f"set_gpu(held_by=os.getpid(), process_memory_bytes={GIB}, process_utilization=20, "
        f"process_sampled_as={sampled_as})"
    )
    run = in_container(LOOP.format(start=start), [{"hides_other_namespaces": 1}, *[TENANT] * 3])
    ours, *theirs = run.profile["devices"]
    assert (ours["job_utilization_pct"], ours["job_peak_memory_bytes"]) == (job_pct, GIB)
    assert [device["used_by_job"] for device in (ours, *theirs)] == [True, False, False, False]
    assert {device for line in run.profile["lines"] for device in line["devices"]} == {"nvidia:0"}
    assert finding_devices(run) == {"nvidia:0"}
    assert "Not used by the job: nvidia:1, nvidia:2, nvidia:3" in run.stderr
    assert run.profile["energy_j"] == ours["energy_j"]
    headline_j = float(re.search(r"device energy\s+([\d.]+) J", run.stderr)[1])
    assert headline_j == pytest.approx(ours["energy_j"], abs=1)


@pytest.mark.parametrize(
    ("takes_gpu", "job_bytes"),
    [
        (f"held_by={HOST_PID}, process_memory_bytes={GIB}, memory_bytes={GIB}", GIB),
        ("held_by=1", None),
        (f"memory_bytes={GIB}", None),
    ],
    ids=["host pids", "all as pid 1", "unlisted"],
)
def test_an_underused_gpu_gets_its_finding_with_unmatched_pids(in_container, takes_gpu, job_bytes):
    source = LOOP.format(start=f"{AFTER_FIRST_LIST}set_gpu({takes_gpu})")
    run = in_container(source, [{"list_delay_s": 1e-4}])
    [device] = run.profile["devices"]
    assert (device["used_by_job"], device["job_peak_memory_bytes"]) == (True, job_bytes)
    assert finding_devices(run) == {"nvidia:0"}
    assert "nvidia:0 is idle" in run.stderr


@pytest.mark.parametrize(("opens_driver", "used"), [(False, False), (True, None)])
def test_a_job_that_never_opens_the_driver_uses_no_gpu(in_container, opens_driver, used):
    source = f"""
        import time, standin_nvml
        driver = {opens_driver} and open(standin_nvml.driver_file(), "a")
        time.sleep(2)
    """
    run = in_container(source, [TENANT | {"hides_other_namespaces": 1, "opens_driver_file": 1}])
    assert [device["used_by_job"] for device in run.profile["devices"]] == [used]
    assert (run.profile["energy_j"] is None) == (used is False)


@pytest.mark.timing
def test_monitor_counts_the_energy_of_every_gpu(in_container):
    source = LOOP.format(start="set_gpu(held_by=os.getpid())")
    command = ["monitor", "-o", "scaleprof.json", "--", sys.executable, "script.py"]
    run = in_container(source, [{"hides_other_namespaces": 1}, TENANT], command)
    ours, theirs = run.profile["devices"]
    assert (ours["used_by_job"], theirs["used_by_job"]) == (True, False)
    assert run.profile["energy_j"] == pytest.approx(ours["energy_j"] + theirs["energy_j"])
