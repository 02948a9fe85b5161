"""Resident memory by line, over time and for the whole job, with no flags."""

import random

import pytest
from helpers import SPIN, script

from scaleprof._findings import find_all
from scaleprof._model import Process, Profile

MIB = 1 << 20


def grown_mib(run, marker):
    return run.line(marker)["memory_growth_bytes"] / MIB


@pytest.mark.timing
def test_growth_goes_to_the_lines_that_take_and_free_memory(profile_source):
    run = profile_source(
        script(
            SPIN,
            """
            spin(0.2)
            large = b"x" * (300 << 20)  # large
            spin(0.2)
            small = [str(n) for n in range(1_500_000)]  # small
            spin(0.2)
            del large  # freed
            spin(0.2)
            for _ in range(20):
                (b"x" * (60 << 20)).count(b"y")  # temporary
                spin(0.02)
            """,
        )
    )
    assert grown_mib(run, "# large") == pytest.approx(300, rel=0.15)
    assert grown_mib(run, "# small") == pytest.approx(103, rel=0.2)
    assert abs(grown_mib(run, "# temporary")) < 100
    assert sum(row["memory_growth_bytes"] for row in run.profile["lines"]) / MIB < 180
    assert grown_mib(run, "# freed") < -150
    assert run.profile["findings"] == []
    (process,) = run.profile["processes"]
    assert max(filter(None, process["timeline"]["rss_bytes"])) / MIB == pytest.approx(415, rel=0.1)
    assert run.profile["peak_memory_bytes"] == process["peak_rss_bytes"]


@pytest.mark.timing
def test_pages_that_forked_workers_share_count_once(profile_source):
    run = profile_source("""
        import mmap, multiprocessing, time
        data = b"x" * (150 << 20)
        shared = mmap.mmap(-1, 100 << 20)
        shared.write(data[: 100 << 20])
        def work():
            shared.find(b"y", 0)
            own = b"y" * (40 << 20)  # own
            together.wait(); time.sleep(1.5)
        context = multiprocessing.get_context("fork")
        together = context.Barrier(4)
        workers = [context.Process(target=work) for _ in range(4)]
        for worker in workers: worker.start()
        for worker in workers: worker.join()
    """)
    assert sum(process["peak_rss_bytes"] for process in run.profile["processes"]) > 1400 * MIB
    assert run.profile["peak_memory_bytes"] / MIB == pytest.approx(250 + 4 * 40 + 25, rel=0.15)
    assert run.profile["peak_private_bytes"] / MIB == pytest.approx(150 + 4 * 40 + 15, rel=0.15)
    assert sum(row["memory_growth_bytes"] for row in run.profile["lines"]) / MIB < 370
    assert grown_mib(run, "# own") > 80


LEAK = """
    import time
    kept = []
    for _ in range(120):
        kept.append(b"x" * (2 << 20))  # leak
        time.sleep(0.015)
"""


def test_a_process_that_keeps_growing_is_told_to_use_the_memory_option(profile_source):
    run = profile_source(LEAK)
    (finding,) = run.profile["findings"]
    assert (finding["kind"], finding["line"]) == ("memory_growth", run.line("# leak")["line"])
    assert "--memory" in finding["text"]


def test_what_imports_take_is_not_growth(profile_source, write_script):
    write_script(LEAK, "large_library.py")
    run = profile_source("import large_library", "--exclude", "large_library.py")
    assert run.profile["peak_memory_bytes"] > 200 * MIB
    assert run.profile["findings"] == []


@pytest.mark.timing
def test_the_pages_of_a_mapped_file_are_told_from_allocated_memory(profile_source, tmp_path):
    (tmp_path / "data").write_bytes(b"x" * (120 << 20))
    run = profile_source("""
        import mmap, time
        with open("data", "rb") as file:
            data = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
        for start in range(0, len(data), 1 << 20):
            data[start : start + (1 << 20)].count(b"y")  # scan
            time.sleep(0.015)  # nap
    """)
    (process,) = run.profile["processes"]
    assert run.profile["peak_memory_bytes"] > 120 * MIB
    assert run.profile["peak_private_bytes"] == process["peak_private_bytes"] < 25 * MIB
    assert run.line("# scan")["mapped_growth_bytes"] / MIB == pytest.approx(120, rel=0.25)
    assert abs(grown_mib(run, "# scan")) < 5
    assert run.line("# nap")["mapped_growth_bytes"] == grown_mib(run, "# nap") == 0
    assert run.profile["findings"] == []


@pytest.mark.timing
@pytest.mark.parametrize(
    ("last_line", "mib"), [('(b"x" * (200 << 20)).count(b"y")', 0), ('x = b"x" * (200 << 20)', 200)]
)
def test_the_last_line_has_grown_by_what_it_keeps(profile_source, last_line, mib):
    run = profile_source(f"import time\ntime.sleep(0.2)\n{last_line}  # last\n")
    assert grown_mib(run, "# last") == pytest.approx(mib, abs=10)


def findings_for(mib_at, **other_columns):
    noise = random.Random(1)
    sizes = [(mib_at(step / 100) + noise.uniform(0, 10)) * MIB for step in range(100)]
    timeline = {"time_s": [1.0 + step for step in range(100)], "rss_bytes": sizes, **other_columns}
    process = Process(pid=1, role="main", timeline=timeline)
    return find_all(Profile(command=[], elapsed_s=100, lines=[], processes=[process]))


@pytest.mark.parametrize(
    "mib_at",
    [
        lambda part: 500 + 300 * part,
        lambda part: 500 + 100 * int(part * 6),  # at each epoch
        lambda part: 500 + 300 * part + 900 * (int(part * 100) % 3 == 0),  # under temporaries
        lambda part: 500 + 300 * part if part < 0.9 else 50,  # and then exits slowly
        lambda part: min(20_000 * part, 2000) + 300 * part,  # after loading its data
    ],
)
def test_steady_growth_is_found(mib_at):
    assert [finding.kind for finding in findings_for(mib_at)] == ["memory_growth"]


@pytest.mark.parametrize(
    "mib_at",
    [
        lambda part: 500,
        *(lambda part, end=end: 100 + 2000 * min(part / end, 1) for end in (0.1, 0.4, 0.6, 0.75)),
        *(lambda part, at=at: 100 + 2000 * (part > at) for at in (0.3, 0.5, 0.9)),
        lambda part: 100 + 2000 * max(0, part - 0.7),  # loads at its end
        lambda part: 100 + 1000 * (part * 5 % 1),  # fills and empties
        lambda part: 2000 - 1500 * 0.001**part,  # a cache that fills up
    ],
)
def test_loading_once_or_levelling_off_is_not_growth(mib_at):
    assert findings_for(mib_at) == []


def test_reading_through_a_mapped_file_is_not_growth():
    assert findings_for(lambda part: 500 + 3000 * part, private_bytes=[400 * MIB] * 100) == []
