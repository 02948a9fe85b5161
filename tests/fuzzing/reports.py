"""Everything that can be done with a profile."""

import contextlib
import io
import json

from scaleprof._diff.comparison import compare
from scaleprof._diff.documents import RENDERERS
from scaleprof._diff.repeats import Repeats
from scaleprof._diff.run import Run
from scaleprof._diff.verdict import judge
from scaleprof._errors import UsageError
from scaleprof._exports import PROFILE_FORMATS, render
from scaleprof._findings import find_all
from scaleprof._merge import Merger
from scaleprof._merge.reading import load_profiles
from scaleprof._profile_json import load_profile
from scaleprof._reports.narrowing import narrowed
from scaleprof._reports.no_source import without_source
from scaleprof._reports.terminal import print_report

_ENDINGS = [ending for ending in PROFILE_FORMATS if not ending.endswith(".json.gz")]


def assert_loads_again(profile, folder):
    path = folder / "again.json"
    path.write_bytes(render(profile, ".json"))
    load_profile(str(path))


def report_every_way(profile):
    print_report(profile, io.StringIO())
    for ending in _ENDINGS:
        made = render(profile, ending)
        if ending.endswith(".json"):
            json.loads(made, parse_constant=_refuse)
    find_all(profile)
    without_source(profile)


def report_one_process(profile):
    profile.focus = [str(process.pid) for process in profile.processes[:1]]
    with contextlib.suppress(UsageError):
        render(narrowed(profile), ".txt")


def merged(*paths):
    """None if they are refused."""
    merger, names = Merger(), list(map(str, paths))
    with contextlib.suppress(UsageError):
        for name, (part, stacks) in zip(names, load_profiles(names), strict=True):
            merger.add(name, part, stacks)
        return merger.finish()
    return None


def diff_every_way(old, new):
    runs = [Run(str(path), load_profile(str(path))) for path in (old, new)]
    for comparison in (compare(*runs), compare(Repeats("both", runs), runs[1])):
        verdict = judge(comparison, None)
        with contextlib.suppress(UsageError):
            verdict = judge(comparison, 5.0)
        for write in RENDERERS.values():
            write(comparison, verdict, None).encode()


def _refuse(constant):
    raise AssertionError(f"{constant} is not JSON")
