"""The terminal's table of a trace's training steps."""

from collections.abc import Iterator

from rich.console import RenderableType
from rich.text import Text

from scaleprof._job import process_name
from scaleprof._model import Profile
from scaleprof._reports import figures
from scaleprof._reports.screen import plain_table, table_title
from scaleprof._reports.text import encodable

_SCREEN_STEPS = 4


def step_parts(profile: Profile, top: int | None, encoding: str) -> Iterator[RenderableType]:
    steps = profile.steps
    if not steps:
        return
    slowest = sorted(steps, key=lambda step: -step.duration_s)[: top or _SCREEN_STEPS]
    slowest.sort(key=lambda step: (step.number, step.process))
    names = {"step": [str(step.number) for step in slowest]}
    if len({step.process for step in steps}) > 1:
        names["process"] = [process_name([profile.processes[step.process]]) for step in slowest]
    if len({step.device for step in steps}) > 1:
        names["device"] = [step.device or "" for step in slowest]
    values = {"duration": [figures.fine_seconds(step.duration_s) for step in slowest]}
    if any(step.device for step in steps):
        values["busy"] = [figures.percent(step.utilization_pct) for step in slowest]
        values["kernels"] = [figures.fine_seconds(step.kernel_s) for step in slowest]
        values["copies"] = [figures.fine_seconds(step.copy_s) for step in slowest]
    table = plain_table(list(names), list(values))
    for cells in zip(*names.values(), *values.values(), strict=True):
        table.add_row(*(Text(encodable(cell, encoding)) for cell in cells))

    import statistics  # it is slow to import, and most runs never get here

    median = figures.fine_seconds(statistics.median(step.duration_s for step in steps))
    which = f"the {len(slowest):,} slowest of {len(steps):,}; " if len(slowest) < len(steps) else ""
    yield table_title("Steps", f"{which}the median takes {median}")
    yield table
