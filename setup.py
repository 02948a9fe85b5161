"""Builds the sampler where it can run. The rest of the configuration is in pyproject.toml."""

import platform
import sys
import sysconfig
from glob import glob

from setuptools import Extension, setup

CAN_SAMPLE = (
    sys.platform == "linux"
    and platform.machine() in ("x86_64", "aarch64")
    and sys.maxsize > 2**32
    and sys.implementation.name == "cpython"
    and sys.version_info < (3, 16)
    and (sys.version_info >= (3, 14) or not sysconfig.get_config_var("Py_GIL_DISABLED"))
)

SAMPLER = Extension(
    "scaleprof._native",
    sources=sorted(glob("src/native/*.c")),
    depends=sorted(glob("src/native/*.h")),
    define_macros=[("_GNU_SOURCE", "1")],
    libraries=["dl", "pthread", "rt"],
    extra_compile_args=["-std=gnu11", "-O2", "-fvisibility=hidden"],
    # Lazy binding would run the dynamic linker inside the signal handler.
    extra_link_args=["-Wl,-z,now"],
)

setup(ext_modules=[SAMPLER] if CAN_SAMPLE else [])
