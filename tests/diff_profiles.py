"""Made-up runs for the tests of `diff`."""

from profiles import make_line, make_profile

from scaleprof._diff import change
from scaleprof._diff.comparison import compare
from scaleprof._diff.repeats import side_of
from scaleprof._diff.run import Run
from scaleprof._model import Process, Step

SAMPLE_S = 0.004


def job(*cpu_s, sleep_s=0.0, core_s=0.0, workers=1, **fields):
    """Line N runs for the Nth of the times, and line 99 sleeps."""
    lines = []
    for number, seconds in enumerate(cpu_s, 1):
        line = make_line(number, f"work_{number}()", python_s=seconds)
        line.samples, line.wait_s = round(seconds / SAMPLE_S), core_s * seconds / sum(cpu_s)
        line.waits_s = {"core": line.wait_s}
        lines.append(line)
    if sleep_s:
        lines.append(make_line(99, "sleep(t)", wait_s=sleep_s, waits_s={"sleep": sleep_s}))
    elapsed_s = (sum(cpu_s) + core_s) / workers + sleep_s
    return make_profile(lines, **({"elapsed_s": elapsed_s, "cpu_s": sum(cpu_s)} | fields))


def traced(step_s, count):
    steps = [Step(process=0, number=n, start_s=0.0, duration_s=step_s) for n in range(count)]
    steps[0].duration_s *= 10  # warming up
    profile = job(step_s * count, from_trace=True, steps=steps, processes=[Process(pid=1)])
    profile.lines[0].samples, profile.cpu_s = 0, None
    return profile


def compared(old, new, **options):
    """Each side is a profile or a list of repeats."""

    def side(name, profiles):
        if not isinstance(profiles, list):
            return Run(f"{name}.json", profiles)
        return side_of(name, [Run(f"{name}/{n}.json", each) for n, each in enumerate(profiles)])

    return compare(side("old", old), side("new", new), **options)


def changed(comparison, measure=change.CPU):
    pairs = zip(comparison.pairs, comparison.lines[measure], strict=True)
    return {pair.latest.line: each.amount for pair, each in pairs if each.is_real}
