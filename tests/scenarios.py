"""Seeded jobs and drivers on which the fit is judged, and its score on them."""

import random
from dataclasses import dataclass, field
from itertools import pairwise

from simulation import NEURON, TICK_S, Driver, Job, SharedJob, Step, loop, simulate, true_pct

HELD = Driver()


def three_lines(step_s, rng, loads=None):
    """A loop that loads a batch, trains and logs, with each line running or waiting."""
    loads = loads or rng.choice([(0, 95, 0), [rng.uniform(0, 100) for _ in range(3)]])
    first, second = rng.uniform(0.2, 0.4), rng.uniform(0.35, 0.45)
    shares = first, second, 1 - first - second
    return [
        Step(line, step_s * share, pct, is_wait=rng.random() < 0.5)
        for line, share, pct in zip(("load", "train", "log"), shares, loads, strict=True)
    ]


def steady(step_s, driver=HELD, seconds=20, variation=0.2, loads=None):
    def make(rng):
        body = three_lines(step_s, rng, loads)
        return loop(body, seconds, rng, variation, together=rng.random() < 0.5), driver

    return make


def brief_and_long_lines(rng):
    """Three long lines, and between them three runs of lines that take about a millisecond."""
    body = []
    for number, step in enumerate(three_lines(0.3, rng)):
        level = rng.uniform(10, 90)
        body += [step] + [
            Step(
                f"brief {number} {index}", rng.uniform(0.0002, 0.002), level + rng.uniform(-10, 10)
            )
            for index in range(66 - (number == 0))
        ]
    return body


def many_brief_lines(rng):
    return loop(brief_and_long_lines(rng), 60, rng), HELD


def many_long_lines(rng):
    body = [Step(f"{index}", rng.uniform(0.01, 0.1), rng.uniform(0, 100)) for index in range(200)]
    return loop(body, 120, rng), HELD


def new_phase(rng):
    """Start-up, training, and then an evaluation with lines of its own."""
    evaluation = [step._replace(line=f"evaluate {step.line}") for step in three_lines(0.15, rng)]
    steps = [Step("start", 3, 0), *loop(three_lines(0.25, rng), 20, rng)]
    return [*steps, Step("save", 1, 0, True), *loop(evaluation, 15, rng)], HELD


def new_loads(rng):
    """The same lines throughout, whose times and loads change twice."""
    ends_s = [0, rng.uniform(10, 20), rng.uniform(25, 35), 45]
    steps = []
    for start_s, end_s in pairwise(ends_s):
        steps += loop(three_lines(rng.uniform(0.1, 0.4), rng), end_s - start_s, rng)
    return steps, HELD


def work_that_ends_within_a_line(rng):
    """Queued kernels run on into the next line, so that its load is not even."""
    load, train, log = three_lines(0.25, rng, loads=(0, 95, 0))
    share = rng.uniform(0.2, 0.8)
    parts = [
        log._replace(seconds=log.seconds * share, pct=95),
        log._replace(seconds=log.seconds * (1 - share)),
    ]
    return loop([load, train, *parts], 20, rng), HELD


def warm_up(rng):
    """A line's first call compiles while the device idles, and then the loop is very regular."""
    body = three_lines(rng.uniform(0.2, 0.3), rng)
    first_call = body[1]._replace(seconds=rng.uniform(1, 6), pct=0)
    return [body[0], first_call, *loop(body, 20, rng, variation=0.01)], HELD


def one_burst(rng):
    burst = Step("burst", rng.uniform(0.3, 1), 90, is_wait=rng.random() < 0.5)
    return [Step("before", rng.uniform(1, 8), 0), burst, Step("after", rng.uniform(1, 8), 0)], HELD


def few_bursts(driver):
    def make(rng):
        steps = [Step("before", rng.uniform(1, 4), 0, True)]
        for number in range(rng.randint(1, 4)):
            steps.append(Step(f"burst {number}", rng.uniform(0.1, 0.8), 90, rng.random() < 0.5))
            steps.append(Step(f"rest {number}", rng.uniform(0.2, 1.5), 0, True))
        return steps, driver

    return make


def fast_phase(rng):
    """The same lines with other loads, in a loop that is too fast to show in the readings."""
    fast = three_lines(rng.choice([0.006, 0.02, 0.04]), rng)
    slow = [
        step._replace(is_wait=like.is_wait)
        for step, like in zip(three_lines(0.3, rng), fast, strict=True)
    ]
    return loop(slow, rng.uniform(8, 25), rng) + loop(fast, rng.uniform(3, 20), rng), HELD


def nearly_in_step_with_the_timer(rng):
    """Each tick finds the loop a little further on, so it seems to stay long on each line."""
    step_s = TICK_S * rng.choice([1, 0.5]) * (1 + rng.choice([-1, 1]) * rng.uniform(0.0005, 0.004))
    share = rng.uniform(0.3, 0.7)
    body = [Step("load", step_s * share, 0), Step("train", step_s * (1 - share), 90)]
    return loop(body, 20, rng, variation=0), HELD


def no_loop(rng):
    return [
        Step(f"{index}", 3 * 0.03 ** rng.random(), rng.uniform(0, 100), rng.random() < 0.5)
        for index in range(8)
    ], rng.choice([HELD, Driver(hold_s=None), NEURON])


def many_holders(rng):
    """Eight processes run one loop on one device, and only the first or last few load it."""
    body, working = three_lines(0.5, rng, loads=(0, 0, 0)), rng.choice([1, 2, 4, 8])
    loaded = [step._replace(pct=95 / working * (step.line == "train")) for step in body]
    bodies = ([body] * (8 - working) + [loaded] * working)[:: rng.choice([1, -1])]
    return SharedJob(
        [Job(loop(each, 15, rng), 0.05 + n / 100) for n, each in enumerate(bodies)]
    ), HELD


def constant(rng):
    level = rng.uniform(10, 90)
    driver = rng.choice([HELD, Driver(noise_pct=3), Driver(0.5, None, noise_pct=2)])
    return steady(rng.choice([0.03, 0.1, 0.25, 1]), driver, loads=[level] * 3)(rng)


SCENARIOS = {
    "1 s steps": steady(1),
    "250 ms steps": steady(0.25),
    "100 ms steps": steady(0.1),
    "30 ms steps": steady(0.03),
    "4 ms steps": steady(0.004),
    "250 ms steps for 3 s": steady(0.25, seconds=3),
    "One burst of 0.3 to 1 s": one_burst,
    "Lines of 0.1 to 3 s, run once": no_loop,
    "A few bursts, 1 s window, updated every 0.2 s": few_bursts(Driver(1, 0.2)),
    "A few bursts": few_bursts(HELD),
    "1 s window, 2 minutes": steady(0.25, NEURON, seconds=120),
    "1 s window, 20 s": steady(0.25, Driver(1, 1)),
    "Sliding 0.5 s window": steady(0.25, Driver(0.5, None)),
    "1 s window, updated every 0.2 s": steady(0.25, Driver(1, 0.2), seconds=60),
    "25 ms window, updated every 0.1 s": steady(0.25, Driver(0.025, 0.1)),
    "No window": steady(0.25, Driver(0.001, None)),
    "30 ms delay": steady(0.25, Driver(delay_s=0.03)),
    "0.4 s delay": steady(0.25, Driver(delay_s=0.4)),
    "Noise of 3 points": steady(0.25, Driver(noise_pct=3)),
    "Noise of 10 points": steady(0.25, Driver(noise_pct=10)),
    "Perfectly regular, 230 ms": steady(0.23, variation=0),
    "Perfectly regular, 230 ms, 0.1 s delay": steady(0.23, Driver(delay_s=0.1), variation=0),
    "Perfectly regular, one step a window": steady(1 / 6, variation=0),
    "200 lines, most of 1 ms, 60 s": many_brief_lines,
    "200 lines of 10 to 100 ms, 2 minutes": many_long_lines,
    "New lines in a new phase": new_phase,
    "Loads that change between phases": new_loads,
    "Other loads in a phase of fast steps": fast_phase,
    "Nearly in step with the CPU timer": nearly_in_step_with_the_timer,
    "A slow first call, then a regular loop": warm_up,
    "Work that ends within a line": work_that_ends_within_a_line,
    "Eight processes on one device": many_holders,
    "Constant load": constant,
}


@dataclass
class Score:
    errors: list = field(default_factory=list)  # of resolved lines, in points
    bars: list = field(default_factory=list)  # likewise
    lines: int = 0
    covered: int = 0
    resolved_and_covered: int = 0
    resolved_s: float = 0.0
    total_s: float = 0.0


def run(name, seed):
    """The true utilization and the figures of each line."""
    steps, driver = SCENARIOS[name](random.Random(f"{name} {seed}"))
    truth = steps.true_pct() if isinstance(steps, SharedJob) else true_pct(steps)
    return truth, simulate(steps, driver, seed)[1]


def score(name, seeds):
    result = Score()
    for seed in seeds:
        truth, lines = run(name, seed)
        for line, figure in lines.items():
            error, seconds = (
                abs(figure.utilization_pct - truth[line]),
                figure.busy_s + figure.idle_s,
            )
            is_covered = error <= figure.error_pct + 1e-9
            result.lines += 1
            result.covered += is_covered
            result.total_s += seconds
            if figure.resolved:
                result.resolved_and_covered += is_covered
                result.resolved_s += seconds
                result.errors.append(error)
                result.bars.append(figure.error_pct)
    return result
