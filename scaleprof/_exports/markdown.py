"""A short report for a pull request: the findings first, then the lines that cost most."""

from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter

from scaleprof._exports.markdown_text import code, prose, table
from scaleprof._model import Line, Profile
from scaleprof._reports import figures, labels, selection, summary

_MOST_SENTENCES = 8
_MOST_DEVICES = 8
_MOST_DEVICE_COLUMNS = 2
_MOST_EXTRA_LINES = 4
_LEAST_SHARE_OF_LARGEST = 0.01
_LEAST_BYTES = 1 << 20
# These keep the report under the 65,536 characters of a GitHub comment.
_LONGEST_NAME = 60
_LONGEST_COMMAND = 200
_LONGEST_SENTENCE = 600

_Column = tuple[str, Callable[[Line], str]]


def to_markdown(profile: Profile, top: int | None = None) -> str:
    blocks = [*_header(profile), *_findings(profile), *_devices(profile)]
    if profile.sampled_lines:
        blocks += _LineTables(profile, top).blocks() if profile.lines else [summary.NO_LINES]
    return "\n\n".join(blocks) + "\n"


def _name(text: str | None) -> str:
    return code(labels.shortened(text or "", _LONGEST_NAME))


def _header(profile: Profile) -> Iterator[str]:
    yield f"### Profile of {code(labels.shortened(labels.title(profile), _LONGEST_COMMAND))}"
    yield " · ".join(
        f"{fact.label} **{fact.value}**" + (f" ({fact.remark})" if fact.remark else "")
        for fact in summary.run_facts(profile)
    )
    if not profile.complete:
        yield summary.INCOMPLETE
    if profile.focus:
        yield _sentence(summary.narrowing(profile))


def _sentence(text: str) -> str:
    return prose(labels.shortened(text, _LONGEST_SENTENCE))


def _findings(profile: Profile) -> Iterator[str]:
    findings = [finding.text for finding in profile.findings]
    for noun, marker, texts in (("finding", "1.", findings), ("warning", "-", profile.warnings)):
        if texts:
            yield f"#### {noun.capitalize()}s"
            yield "\n".join(f"{marker} {_sentence(text)}" for text in texts[:_MOST_SENTENCES])
            yield from _left_out(len(texts) - _MOST_SENTENCES, noun)


def _left_out(count: int, noun: str) -> Iterator[str]:
    if count > 0:
        yield f"{figures.counted(count, f'more {noun}')} left out."


def _devices(profile: Profile) -> Iterator[str]:
    devices = sorted(profile.devices, key=lambda each: each.used_by_job is False)[:_MOST_DEVICES]
    if not devices:
        return
    yield "#### Devices"
    remarks = [" (not used by the job)" * (each.used_by_job is False) for each in devices]
    columns = [
        ("Device", [_name(each.id) + end for each, end in zip(devices, remarks, strict=True)]),
        ("Name", [_name(each.name) or figures.UNKNOWN for each in devices]),
        ("Busy", [figures.percent(each.utilization_pct) for each in devices]),
        ("Peak memory", [figures.device_memory(each) for each in devices]),
        ("Power", [figures.power(each.mean_power_w) for each in devices]),
        ("Energy", [figures.energy(each.energy_j) for each in devices]),
    ]
    yield table(columns, text_columns=2)
    yield from _left_out(len(profile.devices) - _MOST_DEVICES, "device")


class _LineTables:
    def __init__(self, profile: Profile, top: int | None) -> None:
        self._profile = profile
        self._top = top
        self._file_names = labels.short_file_names(profile.lines)
        self._shown: dict[int, Line] = {}

    def blocks(self) -> Iterator[str]:
        yield from self._times()
        for title, heading, figure, least, write in (
            ("Longest awaits, summed over tasks", "Await", "await_s", 0, figures.seconds),
            ("Memory at the peak", "Held", "memory_at_peak_bytes", _LEAST_BYTES, figures.size),
            ("Resident memory gained", "Gained", "memory_growth_bytes", _LEAST_BYTES, figures.size),
        ):
            yield from self._largest(title, heading, figure, least, write)
        shown = self._shown.values()
        if selection.device_columns(self._profile, shown):
            unresolved = " `~` marks the average around the line."
            yield "A device's column says how busy it was while the line ran or waited." + (
                unresolved if selection.any_unresolved(shown) else ""
            )
        yield from _left_out(len(self._profile.lines) - len(shown), "line")

    def _times(self) -> Iterator[str]:
        screen = selection.first_screen(self._profile, self._top)
        idle_s = {id(waste.line): waste.idle_s for waste in screen.by_waste}
        yield from self._table(
            "Where devices idle",
            [waste.line for waste in screen.by_waste],
            ("Idle", lambda line: figures.seconds(idle_s[id(line)])),
        )
        yield from self._table(
            "Hottest lines",
            screen.by_cpu,
            ("CPU", lambda line: figures.seconds(line.steady_cpu_s)),
            ("Of job", lambda line: figures.share(line.steady_cpu_s, self._profile.cpu_s)),
            (
                " / ".join(figures.CPU_KINDS),
                lambda each: " / ".join(figures.cpu_split(each).values()),
            ),
        )
        yield from self._table(
            "Longest waits, summed over threads",
            screen.by_wait,
            ("Wait", lambda line: figures.seconds(line.steady_wait_s)),
            ("For", lambda line: prose(labels.shortened(figures.wait_kind(line), _LONGEST_NAME))),
        )
        yield from self._table("Other lines with busy devices", screen.by_device)
        yield from self._table(
            "Slowest imports",
            screen.by_import,
            ("Time", lambda line: figures.seconds(line.import_s)),
        )

    def _largest(
        self, title: str, heading: str, figure: str, least: int, write: Callable[[int], str]
    ) -> Iterator[str]:
        amount = attrgetter(figure)
        lines = [line for line in self._profile.lines if (amount(line) or 0) > least]
        lines = sorted(lines, key=amount, reverse=True)[: self._top or _MOST_EXTRA_LINES]
        lines = [
            each for each in lines if amount(each) >= _LEAST_SHARE_OF_LARGEST * amount(lines[0])
        ]
        return self._table(title, lines, (heading, lambda line: write(amount(line))))

    def _table(self, title: str, lines: Sequence[Line], *own: _Column) -> Iterator[str]:
        if not lines:
            return
        self._shown.update((id(line), line) for line in lines)
        columns = [("Line", [self._place(line) for line in lines])]
        if any(sources := [_name(labels.source_text(line)) for line in lines]):
            columns.append(("Source", sources))
        text_columns = len(columns)
        columns += [(heading, list(map(cell, lines))) for heading, cell in own]
        ids = selection.device_columns(self._profile, lines)
        if len(ids) <= _MOST_DEVICE_COLUMNS:
            columns += [(_name(id_), [_busy(line, [id_]) for line in lines]) for id_ in ids]
        else:
            columns.append((f"{len(ids)} devices", [_busy(line, ids) for line in lines]))
        yield f"#### {title}"
        yield table(columns, text_columns)

    def _place(self, line: Line) -> str:
        file = self._file_names[line.file]
        if len(file) > _LONGEST_NAME:
            file = "..." + file[3 - _LONGEST_NAME :]
        return f"{code(f'{file}:{line.line}')} {_name(labels.function_name(line))}".rstrip()


def _busy(line: Line, ids: list[str]) -> str:
    """The least and the most busy of the devices."""
    found = (line.devices[id_] for id_ in ids if id_ in line.devices)
    known = [each for each in found if each.utilization_pct is not None]
    known.sort(key=lambda each: each.utilization_pct or 0.0)
    ends = dict.fromkeys(figures.line_utilization(each) for each in known[:1] + known[-1:])
    return " to ".join(ends).replace("~", r"\~") or figures.UNKNOWN  # two would strike through
