"""Starts the sampler in every Python process of the job, then steps out of the way.

Any Python at all may find this file on PYTHONPATH, so it keeps to syntax that they all accept.
It leaves nothing in sys.modules or on sys.path.
"""

import os
import sys

this_module = sys.modules.pop(__name__)  # held, because Python 2 empties a module that it drops
here = os.path.dirname(__file__)
sys.path[:] = [entry for entry in sys.path if entry != here]
sys.path_importer_cache.pop(here, None)

try:
    address, secret, settings, extension = os.environ["SCALEPROF_LAUNCHER"].split(":", 3)
    # A limit may have been set since the launcher looked. scaleprof/_limits.py has the figure.
    if os.path.exists("/proc/self/limits"):
        with open("/proc/self/limits", "rb", 0) as stream:
            rows = stream.read().split(b"\n")
        limits = [row[26:46].strip() for row in rows if row.startswith((b"Max addr", b"Max data"))]
        if any(limit.isdigit() and int(limit) < 700 << 20 for limit in limits):
            raise MemoryError  # the sampler would take too much of it
    import _imp
    from _frozen_importlib_external import ExtensionFileLoader, spec_from_file_location

    # The first suffix names this interpreter's version and build.
    if extension.endswith(_imp.extension_suffixes()[0]):
        loader = ExtensionFileLoader("scaleprof._native", extension)
        spec = spec_from_file_location("scaleprof._native", extension, loader=loader)
        native = _imp.create_dynamic(spec)  # type: ignore[arg-type]
        try:
            folder = os.getcwd()
        except OSError:
            folder = "/"
        scripts = os.path.join(sys.prefix, "bin")
        fields = [secret, folder, os.path.dirname(os.__file__), scripts] + sys.orig_argv
        if native.start(address, b"\0".join(map(os.fsencode, fields)), settings):
            had_atexit = "atexit" in sys.modules
            import atexit

            atexit.register(native.before_finalization)  # registered first, so it runs last
            os.register_at_fork(after_in_child=native.after_fork)
            if not had_atexit:
                del sys.modules["atexit"]
except Exception:
    pass  # the program comes first; the launcher lists it as not profiled

# The real one takes our place. If there is none, site ignores the ImportError as it always does.
__import__("sitecustomize")
