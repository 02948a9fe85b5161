"""--memory, --delay and --duration."""

import argparse

from scaleprof._record.settings import Settings

RECORDING_OPTIONS_WITH_A_VALUE = ("--delay", "--duration")


def add_recording_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--memory",
        action="store_true",
        help="also sample allocations, to name the lines that hold memory or leak it",
    )


def settings_from(options: argparse.Namespace, device_ids: list[str] | None) -> Settings:
    return Settings(device_ids=device_ids, memory=options.memory)
