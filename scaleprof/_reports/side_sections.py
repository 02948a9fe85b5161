"""The terminal's tables of lines for tasks, memory and kernels, which appear where they matter."""

from dataclasses import replace
from operator import attrgetter

from scaleprof._model import Kernel, Line, Place, Profile
from scaleprof._reports import figures
from scaleprof._reports.columns import Column, Section
from scaleprof._reports.selection import largest, launchers, on_devices, tracks_allocations
from scaleprof._reports.shares import OF_KERNEL_TIME, kernel_share

_SCREEN_TASK_LINES = 3
_SCREEN_MEMORY_LINES = 4
_SCREEN_KERNEL_ROWS = 4
_LEAST_SHARE_OF_RUN = 0.02
_LEAST_SHARE_OF_PEAK = 0.05
_LEAST_GROWTH_BYTES = 32 << 20
_LEAST_HELD_BYTES = 2 << 20


def side_sections(profile: Profile, top: int | None, blockers: Section) -> list[Section]:
    """Some may have no lines."""
    return [
        _launchers(profile, top),
        _kernels(profile, top),
        blockers,
        _awaits(profile, top),
        _memory(profile, top),
        _parked(profile, top),
    ]


def _launchers(profile: Profile, top: int | None) -> Section:
    lines = launchers(profile, top)
    times = [on_devices(line, "kernel_s") or 0.0 for line in lines]
    counts = [on_devices(line, "kernel_count") for line in lines]
    columns = [
        Column("time", [figures.fine_seconds(each) for each in times], "bold"),
        Column(OF_KERNEL_TIME, [kernel_share(profile, each) for each in times], "bold"),
        Column("kernels", [figures.UNKNOWN if each is None else f"{each:,}" for each in counts]),
    ]
    return Section("Kernel time", "by the line that launched it", lines, columns)


def _kernels(profile: Profile, top: int | None) -> Section:
    """A kernel's name takes the place of the source."""
    kernels = _over_all_devices(profile.kernels)
    count, kernels = len(kernels), kernels[: top or _SCREEN_KERNEL_ROWS]
    known = {(line.file, line.line): line for line in profile.lines} if kernels else {}
    lines = []
    for kernel in kernels:
        place = kernel.launched_by or Place(file=f"<{figures.UNKNOWN}>", line=0)
        line = known.get((place.file, place.line)) or Line(file=place.file, line=place.line)
        lines.append(replace(line, source=kernel.name.removeprefix("void ")))
    columns = [
        Column("time", [figures.fine_seconds(each.total_s) for each in kernels], "bold"),
        Column(OF_KERNEL_TIME, [kernel_share(profile, each.total_s) for each in kernels], "bold"),
        Column("runs", [f"{each.count:,}" for each in kernels]),
        Column("longest", [figures.fine_seconds(each.longest_s) for each in kernels]),
        Column("occupancy", [figures.percent(each.occupancy_pct) for each in kernels]),
    ]
    meaning = f"the {len(kernels):,} longest of {count:,}" if len(kernels) < count else "by time"
    return Section("Kernels", meaning, lines, columns, heading="mostly launched by")


def _over_all_devices(kernels: list[Kernel]) -> list[Kernel]:
    """Every rank runs the same ones. The launcher and occupancy are those of the longest."""
    by_name: dict[str, Kernel] = {}
    for kernel in sorted(kernels, key=lambda each: -each.total_s):
        if (known := by_name.get(kernel.name)) is None:
            by_name[kernel.name] = replace(kernel)
        else:
            known.count += kernel.count
            known.total_s += kernel.total_s
            known.longest_s = max(known.longest_s, kernel.longest_s)
    return sorted(by_name.values(), key=lambda each: -each.total_s)


def _awaits(profile: Profile, top: int | None) -> Section:
    least_s = _LEAST_SHARE_OF_RUN * (profile.elapsed_s or 0.0)
    # A library's own tasks, such as a server's or a notebook's, mostly await the next request.
    own = [] if top else [line for line in profile.lines if line.is_user_code]
    lines = largest(own or profile.lines, attrgetter("await_s"), top, _SCREEN_TASK_LINES, least_s)
    times = [line.await_s or 0.0 for line in lines]
    run_s = profile.elapsed_s
    columns = [
        Column("await", [figures.seconds(each) for each in times], "bold"),
        Column("mean tasks", [figures.quantity(each / run_s if run_s else None) for each in times]),
    ]
    return Section("Longest awaits", "time suspended, summed over tasks", lines, columns)


def _memory(profile: Profile, top: int | None) -> Section:
    # Without --memory nobody has asked, so only what would surprise is shown.
    is_asked = tracks_allocations(profile)
    least = max(_LEAST_GROWTH_BYTES, _LEAST_SHARE_OF_PEAK * (profile.peak_memory_bytes or 0))
    candidates = (line for line in profile.lines if top or is_asked or not line.is_mostly_import)
    lines = largest(
        candidates,
        lambda line: max(abs(each or 0) for each in _memory_figures(line).values()),
        top,
        _SCREEN_MEMORY_LINES,
        _LEAST_HELD_BYTES if is_asked else least,
    )
    rows = [_memory_figures(line) for line in lines]
    columns: list[Column] = []
    for heading in rows[0] if rows else ():
        values = [row[heading] for row in rows]
        is_unknown = heading == "at peak" and is_asked and None in values
        if is_unknown or any(abs(v or 0) >= (1 if top else _LEAST_HELD_BYTES) for v in values):
            write = figures.size if heading == "at peak" else figures.size_change
            is_rare = heading in ("piled up", "untracked")  # only a few lines have these figures
            cells = ["" if each is None and is_rare else write(each) for each in values]
            columns.append(Column(heading, cells, "" if columns else "bold"))
    return Section("Memory", "held or gained by the line", lines, columns)


def memory_legends(profile: Profile, sections: list[Section]) -> list[str]:
    # A profile that does not tell mapped pages apart has them in its growth.
    is_apart = any(line.mapped_growth_bytes is not None for line in profile.lines)
    kind = "private resident" if is_apart else "resident"
    legends = {
        "untracked": "untracked is growth for which --memory saw no allocation.",
        "growth": f"growth is the net change of {kind} memory.",
        "mapped": "mapped is the net change of resident pages of mapped files and shared memory.",
    }
    headings = {column.heading for each in sections for column in each.columns}
    return [text for heading, text in legends.items() if heading in headings]


def _memory_figures(line: Line) -> dict[str, int | None]:
    on_all = on_devices(line, "memory_growth_bytes") if line.devices else None
    return {
        "at peak": line.memory_at_peak_bytes,
        "piled up": line.memory_piled_bytes,
        "untracked": line.memory_untracked_bytes,
        "growth": line.memory_growth_bytes,
        "mapped": line.mapped_growth_bytes,
        "on devices": None if on_all is None else round(on_all),
    }


def _parked(profile: Profile, top: int | None) -> Section:
    lines = largest(profile.lines if top else [], attrgetter("parked_s"), top, 0)
    write = figures.seconds_of(profile)
    columns = [Column("parked", [write(line.parked_s) for line in lines])]
    return Section("Parked", "threads with nothing to do", lines, columns)
