"""The terminal's table of the job's processes, by role."""

from collections.abc import Iterator

from rich.console import RenderableType
from rich.text import Text

from scaleprof._reports import figures
from scaleprof._reports.by_process import ByProcess, time_split
from scaleprof._reports.screen import plain_table, table_title
from scaleprof._reports.text import encodable

_MOST_RANKS = 4
_MOST_ROLES = 8
_PARTS = ("running", "waiting", "importing", "parked")


def process_parts(
    by_process: ByProcess, encoding: str, top: int | None
) -> Iterator[RenderableType]:
    roles = by_process.roles(max(top or 0, _MOST_RANKS))
    if len(roles) < 2 and sum(role.process_count for role in roles) < 2:
        return
    busiest = sorted(roles, key=lambda role: -(role.cpu_s or 0.0))[: max(top or 0, _MOST_ROLES)]
    table = plain_table(["role"], ["count", "CPU", *_PARTS])
    shown = set(map(id, busiest))
    for role in (role for role in roles if id(role) in shown):
        split = time_split(role.main_threads)
        cells = [
            encodable(role.name, encoding),
            f"{role.process_count:,}",
            figures.seconds(role.cpu_s),
            *(figures.percent(split.get(part)) for part in _PARTS),
        ]
        table.add_row(*map(Text, cells))
    yield table_title("Processes", "shares of their main threads' time")
    yield table
    if left_out := len(roles) - len(busiest):
        yield Text(f"{figures.counted(left_out, 'more role')} left out.", "dim")
