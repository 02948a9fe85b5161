"""Reads one trace after another, and joins their profiles into one."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from scaleprof._errors import UsageError
from scaleprof._findings import find_all
from scaleprof._model import Profile
from scaleprof._trace.assemble import Imported, assemble
from scaleprof._trace.border import Border
from scaleprof._trace.collect import read_trace
from scaleprof._trace.files import TraceFile, no_traces
from scaleprof._trace.source import NotATrace, Source


def import_files(
    files: Sequence[TraceFile], border: Border, open_source: Callable[[str], Source] = Source
) -> Profile:
    imported: list[tuple[TraceFile, Imported]] = []
    others = []
    for file in files:
        try:
            imported.append((file, assemble(read_trace(open_source(file.path)), file.path, border)))
        except NotATrace:
            if file.folder is None:
                raise
            others.append(file.path)
    for folder in {file.folder for file in files} - {file.folder for file, _ in imported}:
        raise no_traces(str(folder))
    is_dated = _set_starts([each for _, each in imported])
    if len(imported) == 1:
        profile = imported[0][1].profile
        profile.findings = find_all(profile)
    else:
        profile = _joined([(file, each.profile) for file, each in imported])
    if not is_dated:
        profile.started_unix_s = None
    if others:
        more = f" and {len(others) - 1} more" * (len(others) > 1)
        profile.warnings.append(f"Passed over what is not a PyTorch trace: {others[0]}{more}.")
    return profile


def _set_starts(imported: list[Imported]) -> bool:
    """Returns whether they are dates. A cut-off trace may lack the base, which others share."""
    bases_ns = [each.base_ns for each in imported if each.base_ns is not None]
    for profile, start_ns, base_ns in imported:
        if base_ns is None:
            base_ns = max(bases_ns, default=0)
        if profile.elapsed_s:
            profile.started_unix_s = (base_ns + start_ns) / 1e9
    return bool(bases_ns) and all((each.profile.started_unix_s or 0) >= 0 for each in imported)


def _joined(parts: list[tuple[TraceFile, Profile]]) -> Profile:
    from scaleprof._merge import Merger

    warnings = list(_about_device_numbers([profile for _, profile in parts]))
    has_any = any(profile.elapsed_s for _, profile in parts)
    merger = Merger()
    for index, (file, profile) in enumerate(parts):
        if not profile.elapsed_s and (has_any or index):
            warnings.append(f"Passed over {file.path}, which is cut off or holds no events.")
            continue
        try:
            merger.add(file.path, profile)
        except UsageError:
            if file.folder is None:
                raise
            warnings.append(f"Passed over {file.path}, which repeats another trace.")
    merged = merger.finish()
    merged.warnings += warnings
    return merged


def _about_device_numbers(profiles: list[Profile]) -> Iterator[str]:
    uses = {
        (device.host, device.id, profile.processes[0].pid, profile.processes[0].rank)
        for profile in profiles
        for device in profile.devices
    }
    for (_, name), count in Counter(use[:2] for use in sorted(uses, key=str)).most_common(1):
        if count > 1:
            yield (
                f"{count} processes each call their GPU {name}. A trace does not say whether that "
                "is one GPU or several, so each is listed with the work of its own process."
            )
