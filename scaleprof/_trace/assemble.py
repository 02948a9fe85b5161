"""Makes the profile of one trace."""

import os
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from scaleprof._devices.notices import compact_ids
from scaleprof._landmarks import MAIN, RANK
from scaleprof._model import Process, Profile
from scaleprof._reports.figures import counted
from scaleprof._trace.blame import Blame
from scaleprof._trace.border import Border
from scaleprof._trace.calls import ROOT
from scaleprof._trace.gpus import Gpu
from scaleprof._trace.host import Host
from scaleprof._trace.identity import UNKNOWN_VENDOR, identify
from scaleprof._trace.lines import UNKNOWN_LAUNCHER, Lines
from scaleprof._trace.stacks import Stacks
from scaleprof._trace.tables import NO_ID, Trace
from scaleprof._trace.untimed import Untimed
from scaleprof._trace.values import whole_or_none
from scaleprof._trace.window import Window, choose_window

_YEAR_2001_NS = 10**18  # times before it count from a base, and not from the epoch


class Imported(NamedTuple):
    profile: Profile  # with no start time and no findings yet
    start_ns: int  # on the trace's own clock
    base_ns: int | None  # where that clock starts, if the trace says


def assemble(trace: Trace, path: str, border: Border) -> Imported:
    untimed = Untimed(trace)
    host = Host(trace, border)
    window = choose_window(trace, host)
    process = _process(trace, host, os.path.basename(path))
    profile = Profile(
        command=[],
        elapsed_s=window.seconds(window.end),
        from_trace=True,
        lines=[],
        processes=[process],
        warnings=[*trace.warnings, *untimed.warnings(), *_warnings(trace, host, window)],
    )
    blame = Blame(host)
    stacks = Stacks(profile, host, window, np.flatnonzero(np.bincount(blame.launchers)).tolist())
    stacks.add_threads(trace.thread_names)
    lines = Lines(profile, stacks)
    numbers = sorted(set(trace.work.device.tolist()) | untimed.devices)
    identities = identify(trace, numbers, untimed.reserved_bytes)
    unknown_ids = []
    for number, identity in identities.items():
        gpu = Gpu(trace, number, identity, window, untimed)
        launchers = blame.launchers[gpu.kernel_rows]
        profile.devices.append(gpu.device(process.host))
        lines.add_kernels(gpu.id, launchers, gpu.kernel_ns)
        if not gpu.knows_utilization:
            unknown_ids.append(gpu.id)
        elif not untimed.lacks_calls:
            lines.add_states(gpu.id, *blame.busy_and_all(gpu.work_rows, gpu.busy, window))
        for kernel, runs in gpu.kernel_table():
            kernel.launched_by = lines.main_launcher(launchers[runs], gpu.kernel_ns[runs])
            profile.kernels.append(kernel)
        profile.steps += gpu.step_table()
    if unknown_ids and trace.is_whole:
        profile.warnings.append(
            f"The utilization of {compact_ids(unknown_ids)} is unknown, since kernels are missing. "
            "Kernel counts and times cover the others."
        )
    profile.warnings += _about_launches(trace, host, blame)
    profile.warnings += _about_unknown_runtimes(trace, [each.id for each in identities.values()])
    profile.lines = lines.ranked()
    profile.kernels.sort(key=lambda kernel: -kernel.total_s)
    profile.steps = profile.steps or [window.step(span) for span in window.steps]
    profile.steps.sort(key=lambda step: step.start_s)
    base_ns = 0 if window.start > _YEAR_2001_NS else trace.metadata.get("baseTimeNanoseconds")
    return Imported(profile, window.start, whole_or_none(base_ns))


def _process(trace: Trace, host: Host, file_name: str) -> Process:
    """What the trace does not say, its name may: tensorboard_trace_handler writes HOST_PID."""
    pid = host.threads[host.main].pid if host.main != NO_ID else ""
    host_name = trace.metadata.get("host_name")
    if not host_name or not isinstance(host_name, str):
        named = re.match(rf"(.+)_{re.escape(pid)}\.[0-9]+\.pt\.trace\.json", file_name)
        host_name = named[1] if named else None
    distributed = trace.metadata.get("distributedInfo")
    rank = whole_or_none(distributed.get("rank")) if isinstance(distributed, dict) else None
    if rank is None:
        named = re.search(r"(?<![a-z])rank[-_]?([0-9]{1,6})(?![0-9])", file_name)
        rank = int(named[1]) if named else None
    return Process(
        pid=whole_or_none(pid.removesuffix(".0")) or 0,
        host=host_name,
        rank=rank,
        role=MAIN if rank is None else RANK,
    )


def _warnings(trace: Trace, host: Host, window: Window) -> Iterator[str]:
    work = trace.work
    if not host.threads and not len(work.start):
        yield "The trace holds no operators, Python calls or kernels that have times."
    is_outside = (work.name >= 0) & ((work.end < window.start) | (work.start > window.end))
    if count := int(is_outside.sum()):
        stretch = "the steps" if window.steps else "the stretch from the first operator to the last"
        if window.dropped_steps:
            stretch += f" up to step {window.steps[-1].number}, after which tracing missed work"
        yield (
            f"The percentages and the lines' times cover {stretch}. Kernel counts and times also "
            f"take in {counted(count, 'kernel')} outside that."
        )
    if len(pids := {thread.pid for thread in host.threads} - {"0"}) > 1:
        yield (
            f"The trace mixes {len(pids)} processes, which are shown as one. Import the file of "
            "each to tell them apart."
        )


def _about_launches(trace: Trace, host: Host, blame: Blame) -> Iterator[str]:
    is_unlaunched = (trace.work.name >= 0) & (host.launches.thread == NO_ID)
    if count := int(is_unlaunched.sum()):
        unplaced = int((is_unlaunched & (blame.launchers == ROOT)).sum())
        text = f"The trace has no launch event for {counted(count, 'kernel')}."
        if unplaced:
            text += f" Among the lines, <{UNKNOWN_LAUNCHER}> stands for {unplaced:,} of them."
        if unplaced < count:
            text += f" The operator tells the line of {count - unplaced:,}."
        yield text


def _about_unknown_runtimes(trace: Trace, device_ids: list[str]) -> Iterator[str]:
    if trace.unknown_runtimes:
        ids = compact_ids(each for each in device_ids if each.startswith(UNKNOWN_VENDOR))
        yield (
            "The trace is from an accelerator that scaleprof does not know. Its "
            f"{' and '.join(trace.unknown_runtimes)} events are read as runtime calls, and "
            + (f"its work is listed as {ids}." if ids else "no kernel of it is in the trace.")
        )
