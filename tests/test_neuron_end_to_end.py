"""Whole runs on a machine with stand-in NeuronCores."""

import re

import pytest
import standin_neuron

JOB = """
    import time, standin_neuron
    standin_neuron.set_core(1, 80, 1 << 30, pid={pid})
    time.sleep(3.3)  # step
"""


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
