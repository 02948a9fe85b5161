"""Starts a collector: a process that hosts a recording, and that the program does not notice."""

import os
import sys
from collections.abc import Sequence

from scaleprof._record.extension import load_extension

_MAIN = os.path.join(os.path.dirname(os.path.abspath(__file__)), "detached_main.py")

# These tell Python where its own files are. The rest of its variables are for the program.
_KEPT_VARIABLES = ("PYTHONHOME", "PYTHONPLATLIBDIR", "PYTHONPYCACHEPREFIX")


def start_detached(module: str, arguments: Sequence[str], descriptor: int) -> int:
    """Runs `main(descriptor, *arguments)` of one of our modules. Returns its pid at once."""
    native = load_extension()
    options = ["-S", f"-Xutf8={sys.flags.utf8_mode}", *["-B"] * sys.dont_write_bytecode]
    command = [_interpreter(), *options, _MAIN, module, *arguments]
    environment = {
        name: value
        for name, value in os.environ.items()
        if name in _KEPT_VARIABLES or not name.startswith(("PYTHON", "SCALEPROF_LAUNCHER"))
    }
    folders = [os.path.dirname(os.path.abspath(native.__file__)), *_import_path()]
    environment["SCALEPROF_COLLECTOR_PATH"] = "\n".join(folders)
    variables = [os.fsencode(f"{name}={value}") for name, value in environment.items()]
    return int(native.spawn_detached(list(map(os.fsencode, command)), variables, descriptor))


def _interpreter() -> str:
    """Where Python is embedded, as in uWSGI, sys.executable may be the host."""
    if os.path.basename(sys.executable or "").startswith("python"):
        return sys.executable
    name = "python{}.{}".format(*sys.version_info) + sys.abiflags
    return os.path.join(sys.base_exec_prefix, "bin", name)


def _import_path() -> list[str]:
    """Installed packages come first, so that a user's rich.py does not replace what we import."""
    installed: list[str] = getattr(sys.modules.get("site"), "getsitepackages", list)()
    entries = [entry for entry in sys.path if isinstance(entry, str) and os.path.isabs(entry)]
    packages = [entry for entry in entries if entry.endswith("-packages")]
    return list(dict.fromkeys([*packages, *installed, *entries]))
