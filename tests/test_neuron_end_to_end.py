"""Whole runs on a machine with stand-in NeuronCores."""

import re

import pytest
import standin_neuron

JOB = """
    import time, standin_neuron
    standin_neuron.set_core(1, 80, 1 << 30, pid={pid})
    time.sleep(3.3)  # step
"""


@pytest.mark.timing
@pytest.mark.parametrize("pid", [None, 3999999], ids=["host", "container"])
def test_the_job_gets_its_own_core_and_not_a_tenants(profile_source, tmp_path, pid):
    folder = tmp_path / "neuron"
    variables = standin_neuron.environment(folder, cores=4)
    standin_neuron.set_core(2, 55, 4096, pid=3999998, tag="tenant", folder=folder)
    run = profile_source(JOB.format(pid=pid), env={**variables, "NEURON_RT_VISIBLE_CORES": "1-2"})
    assert (run.returncode, run.stdout) == (0, "")
    ours, theirs = (core for core in run.profile["devices"] if core["id"].startswith("neuron:"))
    assert (ours["id"], ours["used_by_job"]) == ("neuron:1", True)
    assert ours["job_peak_memory_bytes"] == 1 << 30
    assert max(filter(None, ours["timeline"]["utilization_pct"])) == pytest.approx(80)
    assert (ours["energy_j"], ours["mean_power_w"]) == (None, None)
    assert theirs["utilization_pct"] == pytest.approx(55)
    assert not theirs["used_by_job"]
    assert 50 < run.line("# step")["devices"]["neuron:1"]["utilization_pct"] <= 80.01
    assert not re.search("private-user|i-private", (tmp_path / "scaleprof.json").read_text())


def test_a_monitor_that_keeps_dying_is_a_warning(profile_source, tmp_path):
    faults = [(1, "die"), *[(0, "die")] * 3]
    variables = standin_neuron.environment(tmp_path / "neuron", period_s=0.2, faults=faults)
    run = profile_source("import time; time.sleep(2); print('done')", env=variables)
    assert (run.returncode, run.stdout) == (0, "done\n")
    (warning,) = (warning for warning in run.profile["warnings"] if "neuron:0" in warning)
    assert "neuron-monitor exited with status 3" in warning


def cores_of(run):
    return {core["id"]: core for core in run.profile["devices"]}


def test_a_core_may_fill_the_bank_that_it_shares(profile_source, tmp_path):
    trn2 = {"neuron_device_count": 1, "neuroncore_per_device_count": 8}
    trn2["neuron_device_memory_size"] = 96 << 30
    variables = standin_neuron.environment(tmp_path / "n", cores=8, period_s=0.2, hardware=trn2)
    source = (
        "import time, standin_neuron; standin_neuron.set_core(0, 80, 20 << 30); time.sleep(1.5)"
    )
    run = profile_source(source, env=variables)
    core = cores_of(run)["neuron:0"]
    assert (core["peak_memory_bytes"], core["job_peak_memory_bytes"]) == (20 << 30, 20 << 30)
    assert (core["total_memory_bytes"], run.profile["warnings"]) == (24 << 30, [])


@pytest.mark.timing
@pytest.mark.parametrize(
    ("first_core", "setting"),
    [(2, "2,3"), (2, None), (0, "2,3")],
    ids=["host", "unset", "renumbered"],
)
def test_a_container_with_one_device_gets_its_cores(profile_source, tmp_path, first_core, setting):
    variables = standin_neuron.environment(tmp_path / "n", first_core=first_core, period_s=0.3)
    variables |= {"NEURON_RT_VISIBLE_CORES": setting} if setting else {}
    source = f"""
        import time, standin_neuron
        time.sleep(1.5)
        standin_neuron.set_core({first_core + 1}, 80, 1 << 30, pid=3999999)
        time.sleep(1.5)  # step
    """
    run = profile_source(source, env=variables)
    idle, busy = run.profile["devices"]
    assert (idle["id"], busy["id"]) == (f"neuron:{first_core}", f"neuron:{first_core + 1}")
    assert (idle["used_by_job"], busy["used_by_job"], run.profile["warnings"]) == (False, True, [])
    percents = [pct for pct in busy["timeline"]["utilization_pct"] if pct is not None]
    assert (percents[0], percents[-1]) == (0, pytest.approx(80))
    assert busy["id"] in run.line("# step")["devices"]


def test_a_chosen_core_that_turns_out_not_to_exist_gets_a_warning(profile_source, tmp_path):
    variables = standin_neuron.environment(tmp_path / "n", first_core=2, period_s=0.2)
    source = """
        import time, standin_neuron
        time.sleep(1.5); standin_neuron.set_core(3, 80); time.sleep(1.2)
    """
    run = profile_source(source, "--device", "neuron:0", env=variables)
    [warning] = run.profile["warnings"]
    assert warning.startswith("neuron:0 turned out not to exist at ")


@pytest.mark.timing
def test_a_slow_first_report_loses_only_the_time_before_it(profile_source, tmp_path):
    variables = standin_neuron.environment(tmp_path / "n", period_s=0.2, start_s=5)
    source = "import time, standin_neuron; standin_neuron.set_core(0, 80); time.sleep(7)"
    core = cores_of(profile_source(source, env=variables))["neuron:0"]
    assert (core["used_by_job"], core["utilization_pct"]) == (True, pytest.approx(80))
    assert len(standin_neuron.starts(tmp_path / "n")) == 1
