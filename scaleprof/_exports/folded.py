"""Collapsed stacks, as flamegraph.pl and inferno read them: `outer;inner MICROSECONDS`."""

import re
from collections import defaultdict

from scaleprof._exports.call_paths import CallPaths, frame_name, timed_parts
from scaleprof._model import Profile
from scaleprof._reports.text import printable


def to_folded(profile: Profile) -> str:
    paths = CallPaths(profile)
    names = [_one_frame(frame_name(frame, paths.short_files)) for frame in paths.frames]
    roots = _roots(paths)
    totals_s: defaultdict[str, float] = defaultdict(float)
    for thread, path, cost in paths.samples:
        stack = roots.get(thread, "") + ";".join([names[frame] for frame in path])
        for wait, seconds in timed_parts(cost):
            totals_s[f"{stack};{_one_frame(wait)}" if wait else stack] += seconds
    counts = ((stack, round(totals_s[stack] * 1e6)) for stack in sorted(totals_s))
    text = "".join(f"{stack} {count}\n" for stack, count in counts if count)
    return re.sub("^#", r"\\x23", text, flags=re.MULTILINE)  # or the row would be a comment


def _roots(paths: CallPaths) -> dict[int | None, str]:
    """By thread, frames for its process and its name, where those tell threads apart."""
    profile = paths.profile
    working = {cost.thread for cost in profile.stack_costs if cost.ranked_s > 0}
    processes = {i: paths.process_names[profile.threads[i].process] for i in working}
    threads = {i: f"thread {printable(profile.threads[i].name)}" for i in working}
    levels = [names for names in (processes, threads) if len(set(names.values())) > 1]
    return {i: "".join(f"[{_one_frame(names[i])}];" for names in levels) for i in working}


def _one_frame(name: str) -> str:
    """The format has no quoting, and a semicolon would end the frame."""
    return name.replace(";", r"\x3b")
