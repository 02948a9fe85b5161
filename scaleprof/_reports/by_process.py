"""The figures that tell a job's processes and threads apart."""

from collections import defaultdict
from typing import NamedTuple

from scaleprof._activity import LineKey
from scaleprof._job import Job, process_name, role_of, steady_wall_s
from scaleprof._landmarks import BRIEF_CALLS
from scaleprof._model import Cost, Line
from scaleprof._reports import figures
from scaleprof._unknowns import largest, total

_LEAST_SHARE_OF_RANK = 0.02


class Role(NamedTuple):
    name: str
    process_count: int
    cpu_s: float | None
    peak_rss_bytes: int | None
    main_threads: Cost
    top_line: LineKey | None


class RankRow(NamedTuple):
    line: Line
    pct_by_rank: dict[int, float]  # of the rank's time


class ByProcess:
    def __init__(self, job: Job) -> None:
        self._profile = job.profile
        self._job = job

    def roles(self, most_ranks: int) -> list[Role]:
        """Each rank by itself, unless there are more than `most_ranks`."""
        processes = self._profile.processes
        is_apart = len({process.rank for process in processes} - {None}) <= most_ranks
        alike: defaultdict[tuple[str, int | None], list[int]] = defaultdict(list)
        for index, process in enumerate(processes):
            alike[role_of(process), process.rank if is_apart else None].append(index)
        order = {role: place for place, role in enumerate(dict.fromkeys(key[0] for key in alike))}
        keys = sorted(alike, key=lambda key: (order[key[0]], key[1] or 0))
        return [self._role(alike[key]) for key in keys]

    def _role(self, indexes: list[int]) -> Role:
        processes = [self._profile.processes[index] for index in indexes]
        lines = self._job.by_line(self._job.main_threads(indexes))
        whole = Cost()
        for cost in lines.values():
            whole.add(cost)
        named = (line for line in lines if line[0] != BRIEF_CALLS)
        top = max(named, key=lambda line: lines[line].steady_s, default=None)
        is_idle = top is None or lines[top].steady_s < _LEAST_SHARE_OF_RANK * whole.wall_s
        return Role(
            name=process_name(processes),
            process_count=sum(process.count for process in processes),
            cpu_s=total(process.cpu_s for process in processes),
            peak_rss_bytes=largest(process.peak_rss_bytes for process in processes),
            main_threads=whole,
            top_line=None if is_idle else top,
        )

    def rank_rows(self, most: int) -> list[RankRow]:
        """The lines on which the ranks differ most, less those that none spends much on."""
        job = self._job
        if len(job.rank_threads) < 2:
            return []
        pcts: defaultdict[LineKey, dict[int, float]]
        pcts = defaultdict(lambda: dict.fromkeys(job.rank_threads, 0.0))
        for rank, threads in job.rank_threads.items():
            wall_s = sum(job.wall_of[thread] for thread in threads)
            for cost in (cost for thread in threads for cost in job.costs_of[thread]):
                if seconds := steady_wall_s(cost):
                    pcts[job.charged_line(cost.stack)][rank] += 100 * seconds / wall_s
        rows = [
            RankRow(line, of_line)
            for line in self._profile.lines
            if (of_line := pcts.get((line.file, line.line)))
            and line.file != BRIEF_CALLS
            and max(of_line.values()) >= 100 * _LEAST_SHARE_OF_RANK
        ]
        rows.sort(key=lambda row: min(row.pct_by_rank.values()) - max(row.pct_by_rank.values()))
        return rows[:most]


def rank_cells(row: RankRow, is_summary: bool) -> dict[str, str]:
    """By heading: a cell for each rank or, for too many, the least, the median and the most."""
    pcts = row.pct_by_rank
    if not is_summary:
        return {f"rank {rank}": figures.percent(pct) for rank, pct in pcts.items()}
    least, most = min(pcts, key=lambda rank: pcts[rank]), max(pcts, key=lambda rank: pcts[rank])

    def extreme(rank: int) -> str:
        ties = sum(pct == pcts[rank] for pct in pcts.values())
        return f"{figures.percent(pcts[rank])} ({f'rank {rank}' if ties == 1 else f'{ties} ranks'})"

    import statistics  # it is slow to import, and most runs never get here

    median = figures.percent(statistics.median(pcts.values()))
    return {"least": extreme(least), "median": median, "most": extreme(most)}


def time_split(cost: Cost) -> dict[str, float]:
    """The parts of a thread's wall time, as percentages."""
    if not cost.wall_s:
        return {}
    import_s = min(cost.import_s, max(0.0, cost.wall_s - cost.parked_s - cost.steady_wait_s))
    parts = {
        "running": max(0.0, cost.wall_s - cost.parked_s - cost.steady_wait_s - import_s),
        "waiting": cost.steady_wait_s,
        "importing": import_s,
        "parked": cost.parked_s,
    }
    return {name: 100 * part_s / cost.wall_s for name, part_s in parts.items()}
