"""Warnings about what the profile does not cover."""

import os
import sys
from collections import defaultdict

from scaleprof._model import Profile
from scaleprof._record.parking import is_idle_hub
from scaleprof._record.processes import JobProcess
from scaleprof._record.spool import NO_TIMER, OWN_WORK

_LEAST_LOSS_S = 0.03
_LEAST_LOSS_SHARE = 0.03
_LEAST_UNEXPLAINED_S = 0.25
_LEAST_UNEXPLAINED_SHARE = 0.25
# Where most of the time is on no line, less than the above is worth a word.
_LEAST_MAJORITY_S = 0.15

_LEAST_RATE_SHARE = 0.7
_LEAST_CPU_FOR_A_RATE_S = 0.2

_UNSAMPLED_PYTHON = (
    "only Python {}.{} can be sampled here, without -E, -I or -S, with the launcher's "
    "PYTHONPATH, with two descriptors to spare, and with no `ulimit -v` or `-d` under 700 MiB"
).format(*sys.version_info)


def gap_warnings(
    processes: list[JobProcess], attributed_cpu_s: float, job_cpu_s: float
) -> list[str]:
    troubled: defaultdict[tuple[bool, str], list[JobProcess]] = defaultdict(list)
    lost_s: defaultdict[str, float] = defaultdict(float)
    for process in processes:
        if trouble := process.trouble or _why_not_sampled(process, process is processes[0]):
            troubled[bool(process.folds), trouble].append(process)
        for cause, seconds in process.lost_cpu_s.items():
            lost_s[cause] += seconds

    # Compilers and installers probe with brief Pythons of their own, which hide nothing of note.
    unsampled = troubled.get((False, _UNSAMPLED_PYTHON), [])
    is_slight = sum(each.cpu_s or 0.0 for each in unsampled) < job_cpu_s * _LEAST_LOSS_SHARE
    if unsampled and is_slight and processes[0] not in unsampled:
        del troubled[False, _UNSAMPLED_PYTHON]

    warnings = [
        f"{_name(alike)} {'only partly' if partly else 'not'} profiled: {trouble}."
        for (partly, trouble), alike in troubled.items()
    ]
    if not warnings and not any(process.folds for process in processes):
        warnings.append("The command started no Python process that could be profiled.")
    own_s = lost_s.pop(OWN_WORK, 0.0)  # it is none of the program's, so nothing is missing
    cpu_s = sum(process.cpu_s or 0.0 for process in processes if process.folds) - own_s
    job_cpu_s -= own_s
    if (coarse_s := lost_s.pop(NO_TIMER, 0.0)) >= _LEAST_LOSS_S:
        warnings.append(
            f"{coarse_s:.2f} s of CPU time was sampled less often and less exactly, "
            f"because {NO_TIMER}."
        )
    warnings += [
        f"{seconds:.2f} s of CPU time is on no line, because {cause}."
        for cause, seconds in lost_s.items()
        if seconds >= max(_LEAST_LOSS_S, cpu_s * _LEAST_LOSS_SHARE)
    ]

    unexplained_s = cpu_s - attributed_cpu_s - sum(lost_s.values())
    unsampled_s = job_cpu_s - cpu_s
    is_mostly_missing = job_cpu_s - attributed_cpu_s > max(_LEAST_MAJORITY_S, job_cpu_s / 2)
    needs_a_word = is_mostly_missing and not warnings
    if needs_a_word and unsampled_s > unexplained_s:
        warnings.append(
            f"{unsampled_s:.2f} s of CPU time is on no line: it was spent in processes that were "
            f"not profiled{_busiest_unsampled(processes)}."
        )
    elif needs_a_word or unexplained_s > max(
        _LEAST_UNEXPLAINED_S, cpu_s * _LEAST_UNEXPLAINED_SHARE
    ):
        warnings.append(
            f"{unexplained_s:.2f} s of CPU time is on no line: it was spent in start-up or "
            "shutdown, after an exec, between greenlets, or on native threads that no one line "
            "was seen to run with or wait for."
        )
    return warnings + _greenlet_warnings(processes)


def _greenlet_warnings(processes: list[JobProcess]) -> list[str]:
    groups = (group for each in processes for fold in each.folds for group in fold.groups.values())
    idle_s = sum(
        cost.parked_s
        for group in groups
        for node, cost in group.costs.items()
        if cost.parked_s and is_idle_hub(node)
    )
    if idle_s < _LEAST_UNEXPLAINED_S:
        return []
    return [
        f"For {idle_s:.2f} s every greenlet of a thread was waiting. Where greenlets wait is not "
        "known, so that time is parked."
    ]


def rate_warnings(profile: Profile, asked_hz: int | None) -> list[str]:
    reached_hz = profile.sample_rate_hz
    if not asked_hz or not reached_hz or reached_hz >= _LEAST_RATE_SHARE * asked_hz:
        return []
    if sum(line.cpu_s for line in profile.lines) < _LEAST_CPU_FOR_A_RATE_S:
        return []
    return [
        f"Sampling reached {reached_hz:.0f} Hz, not {asked_hz} Hz. To go beyond the kernel's tick "
        "it needs perf_event_open (see kernel.perf_event_paranoid, and a container's seccomp "
        "profile), and it never does so inside system calls."
    ]


def _busiest_unsampled(processes: list[JobProcess]) -> str:
    known = [each for each in processes if not each.folds and each.cpu_s and each.command]
    busiest = max(known, key=lambda process: process.cpu_s or 0.0, default=None)
    return f", such as {os.path.basename(busiest.command[0])}" if busiest else ""


def _why_not_sampled(process: JobProcess, is_root: bool) -> str | None:
    # One that has hardly run may simply not have reached its first line yet.
    has_run = is_root or (process.cpu_s or 0.0) >= 2 * _LEAST_LOSS_S
    return _UNSAMPLED_PYTHON if process.is_unsampled_python and has_run else None


def _name(processes: list[JobProcess]) -> str:
    first = f"Process {processes[0].pid} ({' '.join(processes[0].command)[:60]})"
    more = sum(process.count for process in processes) - 1
    return f"{first} and {more} more were" if more else f"{first} was"
