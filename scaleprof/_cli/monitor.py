"""`scaleprof monitor`: device readings alone, around any command or by itself."""

import argparse
import math
import sys

from scaleprof._cli.device_options import add_device_options, choose_devices
from scaleprof._cli.finish import deliver_or_rescue, end_as_program
from scaleprof._cli.options import Parser, positive_number
from scaleprof._cli.target import parse_target
from scaleprof._errors import UsageError
from scaleprof._messages import tell
from scaleprof._outputs import Output

_FORMATS = (".csv", ".txt", ".json", ".json.gz", ".html", ".md", ".trace.json", ".trace.json.gz")
_EPILOG = """\
FILE.csv gets the readings as they come, FILE.txt their statistics,
FILE.trace.json their curves for Perfetto, and FILE.json, FILE.html or FILE.md
a profile without lines. With no command it runs until Ctrl-C or --duration.
With one, the exit status is the command's."""


def monitor(arguments: list[str]) -> int:
    options, command = _parse(arguments)
    outputs = [Output(name, _FORMATS) for name in dict.fromkeys(options.output)]
    if sys.platform != "linux":
        raise UsageError("monitoring needs Linux; `scaleprof view` works here")
    choice = choose_devices(options)

    from scaleprof._monitor.csv_log import CsvLog
    from scaleprof._monitor.live import live_view
    from scaleprof._monitor.session import Session

    tables_to = None if options.quiet else sys.stderr if command or options.json else sys.stdout
    logs = [CsvLog(output) for output in outputs if output.extension == ".csv"]
    view = live_view(tables_to, shares_terminal=bool(command))
    session = Session(choice.ids, choice.environment, options.interval, [*logs, *view])
    if command:
        profile = session.around(command, options.duration, stdout_to_stderr=options.json)
    else:
        profile = session.alone(options.duration)
    reports = [output for output in outputs if output.extension != ".csv"]
    written = [log.name for log in logs if log.is_whole]
    for log in logs:
        if not log.is_whole:
            tell(f"could not write all of {log.name}; see that its disk has room.")
    is_delivered = deliver_or_rescue(profile, reports, options.json, tables_to, written)
    if not command:
        return 0 if is_delivered and len(written) == len(logs) else 2
    return end_as_program(profile)


def _parse(arguments: list[str]) -> tuple[argparse.Namespace, list[str]]:
    parser = Parser(
        prog="scaleprof monitor",
        usage="%(prog)s [OPTIONS] [-- COMMAND [ARGS]]",
        description="Record the accelerators' readings, around any command or by itself.",
        epilog=_EPILOG,
    )
    parser.add_report_options("one of the kinds below", has_lines=False)
    add_device_options(parser)
    parser.add_argument(
        "--interval",
        type=positive_number,
        default=0.5,
        metavar="S",
        help="seconds between recorded readings (default: 0.5; at least 0.05)",
    )
    parser.add_argument(
        "--duration",
        type=positive_number,
        default=math.inf,
        metavar="S",
        help="stop recording after S seconds; a command runs on",
    )
    count = arguments.index("--") if "--" in arguments else len(arguments)
    options, unknown = parser.parse_known_args(arguments[:count])
    if unknown:
        hint = "" if unknown[0].startswith("-") else " (put -- before a command)"
        parser.error(f"unrecognized arguments: {' '.join(unknown)}{hint}")
    command = parse_target(arguments[count:]).command if arguments[count:] else []
    if options.run_on and not command:
        parser.error("--run-on needs a command to confine")
    return options, command
