"""Runs the job in the launcher's place, where it cannot be profiled.

Whatever has failed may be argparse or the memory for an import. So this reads the command line by
itself, and imports next to nothing.
"""

import _signal  # type: ignore[import-not-found]
import os
import sys

from scaleprof._errors import UsageError
from scaleprof._job_command import cannot_start, python_command, without_locale_coercion

# Those of `run` and `monitor`. A test compares them with the parsers.
FLAGS = ("--all", "--json", "--memory", "--no-source", "--quiet", "-q")
OPTIONS_WITH_VALUE = (
    *("--delay", "--device", "--duration", "--exclude", "--include", "--interval", "--output"),
    *("--process", "--rate", "--run-on", "--top", "-o"),
)
DEFAULT_OUTPUTS = ("scaleprof.json", "scaleprof.html")


def run_unprofiled(command: str, arguments: list[str], why: str) -> None:
    """Returns only if `arguments` name no job, or have an option such as --help."""
    options, words = _split(arguments)
    if words in ([], ["--"]) or (command == "monitor" and words[0] != "--"):
        return
    job = words[1:] if words[0] == "--" else [*python_command(), *words]
    environment = without_locale_coercion(_confined(options.get("--run-on", [])))
    note = _about_outputs(command, options)
    _tell(f"scaleprof: running the program unprofiled, since {why}. {note}.\n")
    if "--json" in options:
        os.dup2(os.open(os.devnull, os.O_WRONLY) if sys.stderr is None else 2, 1)
    for number in (_signal.SIGPIPE, _signal.SIGXFSZ):  # Python ignores them as it starts
        _signal.signal(number, _signal.SIG_DFL)
    if limits := sys.modules.get("scaleprof._limits"):
        for kind, given in limits.given_limits:
            limits.resource.setrlimit(kind, given)
    try:
        os.execvpe(job[0], job, environment)
    except OSError as error:
        raise UsageError(cannot_start(job[0], error)) from None


def _split(arguments: list[str]) -> tuple[dict[str, list[str]], list[str]]:
    """Our options with their values, and the job's words. None of those after an unknown option."""
    options: dict[str, list[str]] = {}
    words = list(arguments)
    while words and words[0][:1] == "-" and words[0] not in ("-", "--") and words[0][:2] != "-m":
        word = words.pop(0)
        if word.startswith("-q") and word != "-q":
            word = f"-{word[2:]}"
        name, equals, value = word.partition("=") if word[1] == "-" else (word[:2], "", word[2:])
        if name in OPTIONS_WITH_VALUE and not (equals or value) and words:
            value = words.pop(0)
        elif name not in OPTIONS_WITH_VALUE and word not in FLAGS:
            return options, []
        options.setdefault(name, []).append(value)
    return options, words


def _about_outputs(command: str, options: dict[str, list[str]]) -> str:
    """An earlier run's files are kept, and must not pass for this one's."""
    names = [*options.get("-o", []), *options.get("--output", [])]
    if not names and command == "run" and "--json" not in options:
        names = list(DEFAULT_OUTPUTS)
    earlier = " and ".join(map(repr, filter(os.path.isfile, names)))
    return "No profile is saved" + (f"; an earlier run wrote {earlier}" if earlier else "")


def _confined(choices: list[str]) -> dict[str, str]:
    if not choices:
        return dict(os.environ)
    try:
        import argparse

        from scaleprof._cli.device_options import choose_devices

        return choose_devices(argparse.Namespace(device=[], run_on=choices)).environment
    except UsageError:
        raise
    except Exception as error:  # on other devices it could harm another job
        raise UsageError(
            f"cannot find the devices for --run-on ({error!r}); set the vendor's variable instead"
        ) from None


def _tell(text: str) -> None:
    try:
        import select

        if sys.stderr is None or not select.select([], [2], [], 1.0)[1]:
            return
    except Exception:
        pass
    try:  # noqa: SIM105 (contextlib is one more import)
        os.write(2, os.fsencode(text))
    except OSError:
        pass
