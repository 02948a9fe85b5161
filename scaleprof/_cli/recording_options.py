"""--rate, --memory, --delay and --duration."""

import argparse
import contextlib

from scaleprof._errors import UsageError
from scaleprof._record.settings import DEFAULT_RATE_HZ, RATES_HZ, RATES_IN_WORDS, Settings

_MOST_SECONDS = 1e9


def add_recording_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--rate",
        type=_rate,
        metavar="HZ",
        help=f"samples for each second that a thread is on a CPU (default: {DEFAULT_RATE_HZ})",
    )
    parser.add_argument(
        "--memory",
        action="store_true",
        help="also sample allocations, to name the lines that hold memory or leak it",
    )
    for name, effect in (
        ("--delay", "leave the first S seconds out of the profile"),
        ("--duration", "record for S seconds only; the program runs on"),
    ):
        parser.add_argument(name, type=_seconds, metavar="S", help=effect)


def _rate(text: str) -> int:
    with contextlib.suppress(ValueError):
        if int(text) in RATES_HZ:
            return int(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not {RATES_IN_WORDS}")


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= (value := float(text)) <= _MOST_SECONDS:
            return value
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds, such as 30 or 0.5")


def settings_from(options: argparse.Namespace, device_ids: list[str] | None) -> Settings:
    if options.duration == 0:
        raise UsageError("--duration 0 would record nothing; give the seconds to record")
    return Settings(
        device_ids=device_ids,
        memory=options.memory,
        rate_hz=options.rate,
        delay_s=options.delay or 0.0,
        duration_s=options.duration,
    )
