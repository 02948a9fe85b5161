"""The program under stress: `python -m stress.program`, with tests/ on the path."""

import argparse
import importlib
import os
import sys
import threading
import time
import warnings
from random import Random

from stress import hazards

HIGHEST_RATE_HZ = 10_000


def _cpu_s():
    return sum(os.times()[:4])


def _await_ended_threads(most):
    """A joined thread is still tidying up for a moment."""
    deadline = time.monotonic() + 1
    while len(os.listdir("/proc/self/task")) > most and time.monotonic() < deadline:
        time.sleep(0.001)


def _one_pass(random, choices, sanitized):
    """Each hazard once, most of them beside another."""
    for hazard in random.sample(choices, len(choices)):
        other, seed = random.choice(hazards.FOR_ANY_THREAD), random.getrandbits(64)
        if hazard in hazards.ALONE or (sanitized and hazard in hazards.ALONE_IF_SANITIZED):
            _await_ended_threads(most=3)  # this one, and two of the sampler's
            hazard(random)
            continue
        beside = threading.Thread(target=other, args=[Random(seed)])
        beside.start()
        hazard(random)
        beside.join()


def mix(random, options):
    costly = (hazards.shutdowns, hazards.execs, hazards.subinterpreters)
    cheap = [hazard for hazard in hazards.ALL if hazard not in costly]
    _one_pass(random, hazards.ALL, options.sanitized)
    while _cpu_s() < options.seconds:
        _one_pass(random, [*cheap, random.choice(costly)], options.sanitized)
    shutdown(random, options)


def shutdown(random, _):
    """Leaves while threads run, start and end."""

    def go_on(hazard, own):
        while True:
            try:
                hazard(own)
            except RuntimeError:  # no new threads at shutdown
                return

    for hazard in (hazards.code_objects, hazards.recursion, hazards.threads, hazards.generators):
        own = Random(random.getrandbits(64))
        threading.Thread(target=go_on, args=[hazard, own], daemon=True).start()
    hazards.work(random, random.randrange(30))


def api(random, options):
    """Starts and stops the sampler, over and over, under threads that never rest."""
    import scaleprof
    from scaleprof._record import settings

    settings.DEFAULT_RATE_HZ = HIGHEST_RATE_HZ  # the API has no option for it
    is_over = threading.Event()

    def go_on(own):
        while not is_over.is_set():
            own.choice(hazards.FOR_ANY_THREAD)(own)

    beside = threading.Thread(target=go_on, args=[Random(random.getrandbits(64))])
    beside.start()
    choices = hazards.FOR_ANY_THREAD + hazards.FORKING * (not options.sanitized)
    count = 0
    try:
        while count < 4 or _cpu_s() < options.seconds:
            rate = HIGHEST_RATE_HZ if count % 3 else None
            with scaleprof.profile(device="none", memory=bool(count % 2), rate=rate) as run:
                if count % 3:
                    random.choice(choices)(random)
                    hazards.code_objects(random)
            run.save(f"block{count}.json")
            count += 1
    finally:
        is_over.set()
        beside.join()


def _fail(fault):
    sys.excepthook(fault.exc_type, fault.exc_value, fault.exc_traceback)
    os._exit(1)


def main():
    parts = {part.__name__: part for part in (mix, shutdown, api)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--seconds", type=float, default=1, help="of CPU time")
    parser.add_argument("--sanitized", action="store_true", help="run more hazards alone")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", ".*multi-threaded", DeprecationWarning)
    threading.excepthook = _fail
    # The parser imports it at the first name outside ASCII. A child that is forked meanwhile
    # waits for that import for ever, with or without a profiler.
    importlib.import_module("unicodedata")
    sys.setrecursionlimit(5000)
    sys.setswitchinterval(0.001)
    parts[options.part](Random(options.seed), options)


if __name__ == "__main__":
    main()
