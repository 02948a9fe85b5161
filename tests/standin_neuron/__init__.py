"""NeuronCores for tests: a stand-in `neuron-monitor` executable, whose load a script can set.

A test calls environment(), and runs the product with the variables that it returns:

    variables = standin_neuron.environment(tmp_path / "neuron", cores=128)
    standin_neuron.set_core(5, 80, 1 << 30, pid=4242, folder=tmp_path / "neuron")  # a tenant

A script run with them, and with `tests` on its path (the variables see to that), loads a core:

    import standin_neuron
    standin_neuron.set_core(0, utilization=90, memory_bytes=1 << 30)

As with the real tool, the first line comes at once with a period near zero, utilization is the
mean over the period, and every process lists every core. A device has two cores and 32 GiB.
"""

import json
import os
import sys
import time

CORE_BYTES = 16 << 30
FOLDER_VARIABLE = "STANDIN_NEURON"

_FOLDER = os.path.dirname(os.path.abspath(__file__))


def environment(
    folder,
    *,
    cores=2,
    period_s=None,
    replay=None,
    models=1,
    faults=(),
    first_core=0,
    start_s=0,
    hardware=None,
):
    """Installs the executable in the folder, and gives the variables that make it found.

    cores     an even number, or 1
    period_s  the real time between lines, to hurry a test; they still claim the configured period
    replay    a file whose lines are printed as they are, one a period; the last one repeats
    models    loaded models listed for each process, about 500 bytes each, to make lines long
    faults    one for each start of the monitor, in order, as (lines printed first, fault);
              None or no entry is a sound start. See set_fault() for the faults.
    first_core  the host's number of the first core, as in a container with some of the devices
    start_s   how long the first line takes, as where the instance's metadata cannot be reached
    hardware  keys that replace those of `neuron_hardware_info`
    """
    folder = os.path.abspath(folder)
    os.makedirs(folder, exist_ok=True)
    settings = {"cores": cores, "period_s": period_s, "models": models, "faults": list(faults)}
    settings |= {"first_core": first_core, "start_s": start_s, "hardware": hardware or {}}
    settings["replay"] = replay and os.path.abspath(replay)
    with open(os.path.join(folder, "settings.json"), "w") as stream:
        json.dump(settings, stream)
    executable = os.path.join(folder, "neuron-monitor")
    with open(executable, "w") as stream, open(os.path.join(_FOLDER, "monitor.py")) as source:
        stream.write(f"#!{sys.executable} -IS\n{source.read()}")
    os.chmod(executable, 0o755)
    python_path = filter(None, [os.path.dirname(_FOLDER), os.environ.get("PYTHONPATH")])
    return {
        "PATH": folder + os.pathsep + os.environ["PATH"],
        "PYTHONPATH": os.pathsep.join(python_path),
        FOLDER_VARIABLE: folder,
    }


def set_core(core, utilization=0, memory_bytes=1 << 20, *, pid=None, tag=None, folder=None):
    """From now on a process, by default the caller, has this load on the core.

    For a process in a container, give the host's pid: the tag stays the caller's own pid, or its
    NEURON_PROCESS_TAG. A process listed under the caller's pid leaves the list when it ends.
    """
    tag = tag or os.environ.get("NEURON_PROCESS_TAG") or str(os.getpid())
    load = {"core": core, "utilization": utilization, "memory_bytes": memory_bytes}
    _append(folder, {**load, "pid": pid or os.getpid(), "tag": tag, "is_real": pid is None})


def set_fault(fault, *, folder=None):
    """From now on the monitor has this fault, after a restart too. None mends it.

    "hang", "die" (status 3), "garbage" (nothing else), "noise" (garbage around sound lines),
    "no_driver", or an error in "neuroncore_counters" or "memory_used" of every process.
    """
    _append(folder, {"fault": fault})


def starts(folder):
    """For each start of the monitor so far: its `pid`, its `config` and `config_path`."""
    try:
        with open(os.path.join(folder, "starts.jsonl")) as stream:
            return [json.loads(line) for line in stream if line.endswith("\n")]
    except FileNotFoundError:
        return []


def _append(folder, event):
    with open(os.path.join(folder or os.environ[FOLDER_VARIABLE], "events.jsonl"), "a") as stream:
        stream.write(json.dumps({"time_s": time.monotonic(), **event}) + "\n")
