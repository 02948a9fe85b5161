"""A short report for a pull request: the findings first, then the lines that cost most."""

from collections.abc import Iterator

from scaleprof._exports.markdown_lines import LineTables
from scaleprof._exports.markdown_text import code, prose, short_code, table
from scaleprof._model import Profile
from scaleprof._reports import figures, labels, summary

# These keep the report under the 65,536 characters of a GitHub comment.
_MOST_SENTENCES = 8
_MOST_DEVICES = 8
_MOST_KERNELS = 5
_LONGEST_COMMAND = 200
_LONGEST_SENTENCE = 600


def to_markdown(profile: Profile, top: int | None = None) -> str:
    blocks = [*_header(profile), *_findings(profile), *_devices(profile)]
    if profile.sampled_lines:
        tables = LineTables(profile, top)
        blocks += tables.blocks() if profile.lines else [summary.NO_LINES]
        blocks += _left_out(sum(id(line) not in tables.shown for line in profile.lines), "line")
    blocks += _kernels(profile, top or _MOST_KERNELS)
    return "\n\n".join(blocks) + "\n"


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
        ("Device", [short_code(each.id) + end for each, end in zip(devices, remarks, strict=True)]),
        ("Name", [short_code(each.name) or figures.UNKNOWN for each in devices]),
        ("Busy", [figures.percent(each.utilization_pct) for each in devices]),
        ("Peak memory", [figures.device_memory(each) for each in devices]),
        ("Power", [figures.power(each.mean_power_w) for each in devices]),
        ("Energy", [figures.energy(each.energy_j) for each in devices]),
    ]
    yield table(columns, text_columns=2)
    yield from _left_out(len(profile.devices) - _MOST_DEVICES, "device")


def _kernels(profile: Profile, most: int) -> Iterator[str]:
    if kernels := profile.kernels[:most]:
        yield "#### Costliest kernels"
        columns = [
            ("Kernel", [short_code(each.name) for each in kernels]),
            ("Device", [short_code(each.device) for each in kernels]),
            ("Runs", [f"{each.count:,}" for each in kernels]),
            ("Time", [figures.fine_seconds(each.total_s) for each in kernels]),
        ]
        yield table(columns, text_columns=2)
        yield from _left_out(len(profile.kernels) - most, "kernel")
