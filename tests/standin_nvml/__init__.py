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
VERSION_MISMATCH = 18

_FOLDER = os.path.dirname(os.path.abspath(__file__))
_SETTINGS = {
    "utilization",  # the true load from now on, in percent
    "memory_bytes",
    "held_by",  # adds a pid to the process list; the next five apply to the last one added
    "process_memory_bytes",
    "process_utilization",
    "process_sampled_as",  # the pid in its utilization samples, as in a container
    "process_is_stale",  # its samples are a minute old
    "process_instance",
    "mig_instances",  # each has a quarter of the memory, and uses memory_bytes of it
    "unified_memory",
    "temperature_c",
    "delay_s",  # how long a utilization call takes
    "window_s",  # what utilization is averaged over
    "sliding",  # if not, a value is held for a window, as real drivers do
    "error",  # the status of every call on this GPU
    "hung",
    "init_error",
    "no_utilization",
    "no_memory",
    "no_power",
    "no_energy",
    "no_processes",
}


def build(folder, *, old_driver=False):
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
    command += [os.path.join(_FOLDER, "nvml.c"), "-lm"]
    subprocess.run([*command, "-o", os.path.join(folder, "libnvidia-ml.so.1")], check=True)
    return folder


def environment(library_folder, log_path, gpus):
    """The variables that give a process one GPU for each dict of settings."""
    for index, settings in enumerate(gpus):
        _append(log_path, index, {"window_s": 1 / 6, **settings})
    return {
        "LD_LIBRARY_PATH": _prepended(library_folder, "LD_LIBRARY_PATH"),
        "PYTHONPATH": _prepended(os.path.dirname(_FOLDER), "PYTHONPATH"),
        "STANDIN_NVML_LOG": str(log_path),
    }


def set_gpu(index=0, *, log_path=None, **settings):
    _append(log_path or os.environ["STANDIN_NVML_LOG"], index, settings)


def _append(log_path, index, settings):
    assert settings.keys() <= _SETTINGS, settings
    now_s = time.monotonic()
    lines = [f"{now_s} {index} {name} {float(value)}\n" for name, value in settings.items()]
    with open(log_path, "a") as log:
        log.write("".join(lines))


def _prepended(folder, variable):
    return os.pathsep.join(filter(None, [str(folder), os.environ.get(variable)]))
