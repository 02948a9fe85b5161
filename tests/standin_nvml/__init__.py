"""GPUs for tests: the real pynvml loads a stand-in library, whose load a script can set.

A test calls build() and environment(). A script run in that environment calls set_gpu().
Each GPU has 16 GiB, and draws 50 W plus 2 W for each point of utilization.
"""

import os
import time

TOTAL_BYTES = 16 << 30
RESERVED_BYTES = 256 << 20  # counted as used by version 1 of the memory call

NO_PERMISSION = 4
DRIVER_NOT_LOADED = 9
GPU_IS_LOST = 15
RESET_REQUIRED = 16
VERSION_MISMATCH = 18
UNKNOWN_ERROR = 999

COMPUTE, GRAPHICS, MPS_CLIENT = range(3)
AT_LOAD, AT_INIT, AT_DISCOVERY, AT_READING, AT_SHUTDOWN = range(1, 6)
SEGFAULT, ABORT, EXIT, HANG, HANG_WITH_GIL, CHATTER, SCRIBBLE, LEAK, LEAK_FILES = range(1, 10)

_FOLDER = os.path.dirname(os.path.abspath(__file__))
_SETTINGS = {
    "utilization",  # the true load from now on, in percent
    "memory_bytes",
    "held_by",  # adds a pid to the process list; the next six apply to the last one added
    "process_memory_bytes",
    "process_utilization",
    "process_sampled_as",  # the pid in its utilization samples, as in a container
    "process_is_stale",  # its samples are a minute old
    "process_instance",
    "process_kind",  # which of the three lists has it
    "released_by",  # takes a pid off the list
    "hides_other_namespaces",  # lists only pids that exist here, as drivers since 535.113 do
    "opens_driver_file",  # as the real library opens /dev/nvidiactl; see driver_file()
    "list_delay_s",  # how long a list call takes; such calls are logged for list_calls()
    "mig_instances",  # each has a quarter of the memory, and uses memory_bytes of it
    "compute_instances",  # how many of those share one GPU instance
    "unified_memory",
    "garbled_name",
    "has_c2c_link",  # as on Grace Hopper
    "counter_extra_w",  # what the energy counter takes in beside the GPU
    "power_w",  # a reading that is false
    "power_limit_w",
    "power_window_s",  # what the older power call averages over
    "no_instant_power",
    "temperature_c",
    "delay_s",  # how long a utilization call takes
    "window_s",  # what utilization is averaged over
    "sliding",  # if not, a value is held for a window, as real drivers do
    "error",  # the status of every call on this GPU
    "reading_error",  # the same, but for the calls that identify it
    "power_error",
    "hung",
    "fault",  # what the library does to its process, such as SEGFAULT; see noted_pids()
    "fault_at",  # where, such as AT_INIT
    "fault_once",  # in all processes together
    "init_error",
    "init_delay_s",
    "no_utilization",
    "no_memory",
    "no_power",
    "no_energy",
    "no_processes",
}


def build(folder, *, old_driver=False, early_535=False):
    """Compiles the library into the folder, and returns the folder."""
    import subprocess  # not at the top, where it would slow down every profiled script

    command = [
        os.environ.get("CC", "cc"),
        "-shared",
        "-fPIC",
        "-pthread",
        "-O1",
        "-Wall",
        "-Wextra",
    ]
    command += ["-DOLD_DRIVER"] if old_driver else []
    command += ["-DEARLY_535"] if early_535 else []
    command += [os.path.join(_FOLDER, "nvml.c"), "-lm", "-ldl"]
    subprocess.run([*command, "-o", os.path.join(folder, "libnvidia-ml.so.1")], check=True)
    return folder


def environment(library_folder, log_path, gpus):
    """The variables that give a process one GPU for each dict of settings."""
    os.makedirs(f"{log_path}.dev", exist_ok=True)
    for index, settings in enumerate(gpus):
        _append(log_path, index, {"window_s": 1 / 6, **settings})
    return {
        "LD_LIBRARY_PATH": _prepended(library_folder, "LD_LIBRARY_PATH"),
        "PYTHONPATH": _prepended(os.path.dirname(_FOLDER), "PYTHONPATH"),
        "STANDIN_NVML_LOG": str(log_path),
    }


def set_gpu(index=0, *, log_path=None, **settings):
    _append(log_path or os.environ["STANDIN_NVML_LOG"], index, settings)


def driver_file():
    return f"{os.environ['STANDIN_NVML_LOG']}.dev/nvidiactl"


def noted_pids(kind, log_path=None):
    """The process of each of the library's "loads" or "faults"."""
    try:
        with open(f"{log_path or os.environ['STANDIN_NVML_LOG']}.{kind}") as notes:
            return list(map(int, notes))
    except FileNotFoundError:
        return []


def list_calls(log_path):
    """The kind and the time of each slow list call."""
    with open(f"{log_path}.calls") as calls:
        return [(int(kind), float(time_s)) for kind, time_s in map(str.split, calls)]


def _append(log_path, index, settings):
    assert settings.keys() <= _SETTINGS, settings
    now_s = time.monotonic()
    lines = [f"{now_s} {index} {name} {float(value)}\n" for name, value in settings.items()]
    with open(log_path, "a") as log:
        log.write("".join(lines))


def _prepended(folder, variable):
    return os.pathsep.join(filter(None, [str(folder), os.environ.get(variable)]))
