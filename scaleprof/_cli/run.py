"""`scaleprof [run]`: profiles a program."""

import argparse
import sys
from typing import NoReturn

from scaleprof._cli.device_options import add_device_options, choose_devices
from scaleprof._cli.failed_start import OutputChoice
from scaleprof._cli.finish import deliver_or_rescue, end_as_program
from scaleprof._cli.options import Parser
from scaleprof._cli.preloading import Preloading
from scaleprof._cli.recording_options import add_recording_options, settings_from
from scaleprof._cli.target import parse_target
from scaleprof._errors import UsageError
from scaleprof._model import Profile
from scaleprof._outputs import DEFAULT_OUTPUTS, Output
from scaleprof._record.checkpoints import Checkpoints
from scaleprof._record.extension import load_extension
from scaleprof._record.inherited import inherited_descriptors, let_go
from scaleprof._reports.no_source import without_source

_PYTHONS_OPTIONS = ("-B", "-O", "-OO", "-W", "-X", "-i", "-u")

_USAGE = """%(prog)s [run] [OPTIONS] SCRIPT [ARGS]
       %(prog)s [run] [OPTIONS] -m MODULE [ARGS]
       %(prog)s [run] [OPTIONS] -- COMMAND [ARGS]
       %(prog)s view PROFILE [-o FILE]...
       %(prog)s merge PROFILE... [-o FILE]...
       %(prog)s diff OLD NEW [--fail-above PCT] [-o FILE]...
       %(prog)s import TRACE... [-o FILE]...
       %(prog)s devices [--json]
       %(prog)s monitor [OPTIONS] [-- COMMAND [ARGS]]"""

_EPILOG = """\
Everything after the script, module or command is the program's own. With
neither -o nor --json, the profile is saved as scaleprof.json and
scaleprof.html. The exit status is the program's."""


def run(arguments: list[str]) -> int:
    options, words = _parse(arguments)
    target = parse_target(words)
    names = options.output or ([] if options.json else DEFAULT_OUTPUTS)
    outputs = [Output(name) for name in dict.fromkeys(names)]
    files = OutputChoice(outputs, are_default=not options.output)
    programs_own = [0, *([] if options.json else [1]), *inherited_descriptors()]
    load_extension()  # says why, where the modules below would fail to import
    choice = choose_devices(options)

    from scaleprof._record.border import Border
    from scaleprof._record.launcher import Launcher

    border = Border(options.include, options.exclude, target.script)
    settings = settings_from(options, choice.ids)
    launcher = Launcher(target.command, choice.environment, border, settings)
    checkpoints = Checkpoints(
        lambda: _as_asked(launcher.snapshot(), options), outputs, outputs_for=files.outputs_for
    )
    preloading = Preloading(outputs, has_tables=not options.quiet)

    def when_started() -> None:
        try:
            let_go(programs_own)
        finally:
            checkpoints.start()
        preloading.start()

    def when_recorded() -> None:
        files.replace_earlier()  # however short its --duration was
        checkpoints.save_now()

    def before_delivery() -> None:
        checkpoints.stop()
        preloading.stop()

    profile = launcher.run(
        stdout_to_stderr=options.json, when_started=when_started, when_recorded=when_recorded
    )
    profile = _as_asked(profile, options)
    profile.focus = options.process
    tables_to = None if options.quiet else sys.stderr
    outputs = files.outputs_for(profile)
    if deliver_or_rescue(
        profile, outputs, options.json, tables_to, first=before_delivery, top=options.top
    ):
        files.finish()
    return end_as_program(profile)


def _as_asked(profile: Profile, options: argparse.Namespace) -> Profile:
    return without_source(profile) if options.no_source else profile


def _parse(arguments: list[str]) -> tuple[argparse.Namespace, list[str]]:
    parser = Parser(
        prog="scaleprof",
        usage=_USAGE,
        description="Find the lines that make a Python job slow and leave its accelerators idle.",
        epilog=_EPILOG,
    )
    parser.add_report_options()
    parser.add_process_option()
    add_device_options(parser)
    add_recording_options(parser)
    parser.add_border_options()
    count = _count_own_arguments(parser, arguments)
    options, unknown = parser.parse_known_args(arguments[:count])
    if unknown:
        _refuse_unknown(parser, unknown)
    if count >= len(arguments):
        parser.error("give a script, `-m MODULE` or `-- COMMAND` to profile")
    return options, arguments[count:]


def _refuse_unknown(parser: Parser, words: list[str]) -> NoReturn:
    if words[0] == "-c":
        raise UsageError("-c is an option of Python's; use `scaleprof -- python -c CODE`")
    if words[0] in _PYTHONS_OPTIONS:
        remedy = "put it before `-m scaleprof`, as in `python -u -m scaleprof SCRIPT`"
        raise UsageError(f"{words[0]} is an option of Python's; {remedy}")
    parser.error(f"unrecognized arguments: {' '.join(words)}")


def _count_own_arguments(parser: Parser, arguments: list[str]) -> int:
    """argparse would look for our options among the program's arguments too."""
    count = 0
    while count < len(arguments):
        word = arguments[count]
        if word in ("-", "--") or word.startswith("-m") or not word.startswith("-"):
            break
        count += 2 if parser.takes_a_value(word) else 1
    return count
