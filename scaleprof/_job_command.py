"""The command and the environment that the job would have had without the launcher."""

import os
import sys


def python_command() -> list[str]:
    return [sys.executable, *_interpreter_options()]


def _interpreter_options() -> list[str]:
    """Those before `-m scaleprof`, such as -u or -X dev, are meant for the program."""
    options = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
    if options[-1:] == ["scaleprof"] and len(options) > 1 and options[-2].endswith("m"):
        options[-2:] = [options[-2] + "scaleprof"]
    if not options or not (options[-1].startswith("-") and options[-1].endswith("mscaleprof")):
        return []  # started through the `scaleprof` script
    joined = options.pop().removesuffix("mscaleprof")  # as in -um
    return options if joined == "-" else [*options, joined]


def without_locale_coercion(environment: dict[str, str]) -> dict[str, str]:
    """In the C locale Python sets LC_CTYPE, which would turn off a child's UTF-8 mode."""
    if environment.get("LC_CTYPE") != "C.UTF-8":
        return environment
    try:
        with open("/proc/self/environ", "rb") as stream:
            given = dict(entry.partition(b"=")[::2] for entry in stream.read().split(b"\0"))
    except OSError:
        return environment
    if b"LC_CTYPE" in given:
        return {**environment, "LC_CTYPE": os.fsdecode(given[b"LC_CTYPE"])}
    return {name: value for name, value in environment.items() if name != "LC_CTYPE"}


def cannot_start(program: str, error: OSError) -> str:
    remedy = "give a program on PATH, or the path of an executable file"
    return f"cannot start {program!r} ({error.strerror}); {remedy}"
