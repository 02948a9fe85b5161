"""What every report says about the run as a whole."""

import signal
from typing import NamedTuple

from scaleprof._model import Profile, charged_devices, total_energy_j
from scaleprof._reports import figures, labels
from scaleprof._reports.shares import cpu_heading

NO_ACCELERATOR = "No accelerator was found."
NO_LINES = "No line was sampled: the run was too short, or ran no Python code."
INCOMPLETE = "Incomplete: this profile was saved before the job ended."

# Start-up alone leaves some CPU time on no line, which is not worth a mention.
_MATERIAL_UNATTRIBUTED_SHARE = 0.05
_MATERIAL_UNATTRIBUTED_S = 0.1
_MATERIAL_MAPPED_BYTES, _MATERIAL_MAPPED_SHARE = 32 << 20, 0.1
_MATERIAL_CORE_WAIT_S = 0.5
_MATERIAL_CORE_WAIT_SHARE = 0.1


class Fact(NamedTuple):
    label: str
    value: str
    remark: str = ""
    is_alarming: bool = False


def why_no_devices(profile: Profile) -> str:
    if profile.from_trace:
        return "The trace has no GPU work."
    return NO_ACCELERATOR if profile.watched_devices else "No accelerator was watched."


def narrowing(profile: Profile) -> str:
    remark = " Device figures are still the whole job's." if profile.devices else ""
    return f"Narrowed by --process to: {', '.join(profile.focus)}.{remark}"


def run_facts(profile: Profile) -> list[Fact]:
    if profile.from_trace:  # it tells no CPU time, exit status or energy
        return [Fact("traced", figures.fine_seconds(profile.elapsed_s)), *_processes(profile)]
    elapsed = Fact("elapsed", figures.seconds(profile.elapsed_s))
    if labels.is_bare_monitor(profile):
        return [elapsed, *_energy(profile)]
    facts = [elapsed, _cpu(profile)]
    if profile.peak_memory_bytes is not None:
        facts.append(_peak_memory(profile.peak_memory_bytes, profile.peak_private_bytes))
    facts += _processes(profile)
    if profile.exit_code is not None or not profile.complete:  # a block of code has no status
        facts.append(_ending(profile.exit_code))
    facts += [*_energy(profile), *_rate(profile)]
    unattributed_s = profile.unattributed_cpu_s or 0.0
    least_s = max(_MATERIAL_UNATTRIBUTED_S, _MATERIAL_UNATTRIBUTED_SHARE * (profile.cpu_s or 0.0))
    if unattributed_s >= least_s and profile.sampled_lines:
        share = f"{figures.share(unattributed_s, profile.cpu_s)} {cpu_heading(profile)}"
        remark = share if profile.cpu_s else ""
        facts.append(Fact("CPU on no line", figures.seconds(unattributed_s), remark))
    core_s = sum(line.waits_s.get("core", 0.0) for line in profile.lines)
    if core_s >= max(_MATERIAL_CORE_WAIT_S, _MATERIAL_CORE_WAIT_SHARE * (profile.cpu_s or 0.0)):
        facts.append(Fact("waiting for a free core", figures.seconds(core_s)))
    return facts


def _energy(profile: Profile) -> list[Fact]:
    with_unused = not profile.sampled_lines  # `monitor` is about the machine, not about a job
    devices = charged_devices(profile.devices, with_unused)
    if not devices:
        return []
    known, count = sum(each.energy_j is not None for each in devices), len(profile.devices)
    remark = f"{known} of {count} devices" if 0 < known < count else ""
    energy = figures.energy_both_ways(total_energy_j(devices, with_unused))
    return [Fact("device energy", energy, remark)]


def _rate(profile: Profile) -> list[Fact]:
    if profile.sample_rate_hz is None:
        return []
    remark = "on the kernel's tick: perf_event_open is refused" if profile.sampled_on_ticks else ""
    return [Fact("sampled at", f"{profile.sample_rate_hz:.0f} Hz", remark)]


def _peak_memory(peak_bytes: int, private_bytes: int | None) -> Fact:
    mapped_bytes = 0 if private_bytes is None else peak_bytes - private_bytes
    if mapped_bytes < max(_MATERIAL_MAPPED_BYTES, _MATERIAL_MAPPED_SHARE * peak_bytes):
        return Fact("peak memory", figures.size(peak_bytes))
    remark = f"{figures.size(private_bytes)} without mapped files and shared memory"
    return Fact("peak memory", figures.size(peak_bytes), remark)


def _cpu(profile: Profile) -> Fact:
    cores = ""
    if profile.cpu_s and profile.elapsed_s:
        cores = f"{profile.cpu_s / profile.elapsed_s:.2f} cores"
    return Fact("CPU", figures.seconds(profile.cpu_s), cores)


def _processes(profile: Profile) -> list[Fact]:
    count = sum(process.count for process in profile.processes)
    unprofiled = sum(process.count for process in profile.processes if not process.profiled)
    remark = f"{unprofiled:,} not profiled" if unprofiled else ""
    return [Fact("processes", f"{count:,}", remark)] if count > 1 else []


def _ending(exit_code: int | None) -> Fact:
    if exit_code is None:
        return Fact("exit status", figures.UNKNOWN)
    if exit_code >= 0:
        return Fact("exit status", str(exit_code), is_alarming=exit_code != 0)
    try:
        name = signal.Signals(-exit_code).name
    except ValueError:
        name = f"signal {-exit_code}"
    return Fact("ended by", name, is_alarming=True)
