"""Settings, caps and strategies for the tests that feed damaged input to the parsers."""

import contextlib
import copy
import functools
import os
import resource
import signal
from collections import defaultdict
from pathlib import Path

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

# benchmarks/fuzz.py sets it, to try that many times as many inputs, and new ones.
SCALE = float(os.environ.get("FUZZ_SCALE", 0))

MOST_CPU_S = 10
MOST_BYTES = 1 << 30


_accepted = []


def examples(count, accepted=None):
    """`accepted` is the least share of the inputs that must get past the first checks.

    A test that says so of each input through `counted` fails if its generator makes only rubbish.
    """
    configure = settings(
        max_examples=round(count * (SCALE or 1)),
        derandomize=not SCALE,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )

    def decorate(test):
        test = configure(test)

        @functools.wraps(test)
        def run(*arguments, **keywords):
            _accepted.clear()
            test(*arguments, **keywords)
            assert sum(_accepted) >= accepted * len(_accepted) > 0

        return test if accepted is None else run

    return decorate


def counted(result):
    """Returns what a reader made of one input, which is empty or None if it was refused."""
    _accepted.append(bool(result))
    return result


@contextlib.contextmanager
def capped(cpu_s=MOST_CPU_S, more_bytes=MOST_BYTES):
    """CPU time, unlike the clock on the wall, does not depend on how busy the machine is."""
    overruns = []

    def interrupt(*_):
        overruns.append(TimeoutError(f"it took over {cpu_s} s of CPU time"))
        raise overruns[0]

    size = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    limits = resource.getrlimit(resource.RLIMIT_AS)
    handler = signal.signal(signal.SIGPROF, interrupt)
    signal.setitimer(signal.ITIMER_PROF, cpu_s, 1)
    resource.setrlimit(resource.RLIMIT_AS, (size + more_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, handler)
    assert not overruns  # it may have been caught on the way


WHOLE_NUMBERS = [0, 1, -1, 2, 3, 100, 2**31, 2**53, 2**63 - 1, 1 - 2**63]
AMOUNTS = [0, 0.0, 5e-324, 1e-300, 1e-12, 1e-9, 1e-3, 0.5, 1, 101.0, 1e9, 9e18]
TEXTS = ["", " ", "\0", "\n", "\udcff", "\ud800", "²", "٣", "[/b]", "{0}%s", "/", "../x", "a:b"]
TEXTS += ["0", "-1", "nan", "inf", "1e999", "9" * 5000, "名" * 300, "<x>", "nvidia:0", "h/amd:x"]
STRANGERS = [None, True, [], {}, [[]], [None], {"": {}}, -1.5, 2**64, 10**400, 1e308]
STRANGERS += [float("nan"), float("inf"), *WHOLE_NUMBERS[:3], *TEXTS[:6]]


def _places(value, shape=()):
    """Each value's shape of path, holder and key. The items of a list have one shape."""
    if isinstance(value, (dict, list)):
        for key in value if isinstance(value, dict) else range(len(value)):
            own = (*shape, key if isinstance(value, dict) else "*")
            yield own, value, key
            yield from _places(value[key], own)


def _alike(value, key, random):
    """Of the same type, so that it gets past the first checks."""
    if isinstance(value, list):
        return random.choice([[], value[:1], value[1:], value[::-1], value + copy.deepcopy(value)])
    if isinstance(value, dict):
        keys = [*value, *TEXTS]
        return {random.choice(keys) if random.random() < 0.2 else k: v for k, v in value.items()}
    if isinstance(value, bool):
        return not value
    if isinstance(value, str):
        return random.choice([*TEXTS, value + random.choice(TEXTS), value[: len(value) // 2]])
    is_amount = isinstance(value, float) or str(key).endswith(("_s", "_pct", "_j", "_w"))
    return random.choice(AMOUNTS if is_amount else WHOLE_NUMBERS)


def _edit(document, random, strangeness):
    by_shape = defaultdict(list)
    for shape, holder, key in _places(document):
        by_shape[shape].append((holder, key))
    if not by_shape:
        return
    places = random.choice(list(by_shape.values()))
    chance = random.random()
    for holder, key in places if random.random() < 0.4 else [random.choice(places)]:
        if chance < strangeness:
            holder[key] = copy.deepcopy(random.choice(STRANGERS))
        elif chance > 0.9 and isinstance(holder, dict):
            del holder[key]
        elif chance > 0.8:
            holder[key] = None
        else:
            holder[key] = _alike(holder[key], key, random)


@st.composite
def edited(draw, documents, strangeness=0.3, most_edits=6, is_kept=lambda document: True):
    """One of the JSON documents, with a few values changed. An edit stays if `is_kept`."""
    random = draw(st.randoms(use_true_random=True))  # Hypothesis's own favours the first choices
    document = random.choice(documents)
    for _ in range(draw(st.integers(1, most_edits))):
        changed = copy.deepcopy(document)
        _edit(changed, random, strangeness)
        document = changed if is_kept(changed) else document
    return document


@st.composite
def spliced(draw, samples, pieces=()):
    """One of the byte strings, with a few stretches cut, repeated or replaced."""
    random = draw(st.randoms(use_true_random=True))
    data = random.choice(samples)
    for _ in range(draw(st.integers(1, 4))):
        start = random.randint(0, len(data))
        end = random.choice([start, start + 1, start + 1, start + 8, start + 100, len(data)])
        noise = random.randbytes(random.choice([1, 1, 8]))
        filling = random.choice([b"", noise, data[start:end] * 2, *pieces])
        data = data[:start] + filling + data[end:]
    return data


JSON_PIECES = [b'"', b"\\", b",", b"}", b"]", b"-", b"e999", b"\\ud800", b"\xff", b"\0", b"null"]
JSON_PIECES += [b"[" * 5000, b'{"a":' * 5000, b"9" * 5000]
