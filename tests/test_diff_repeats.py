"""`diff` on folders of repeated runs, whose spread replaces the guessed noise."""

import gzip
import json
import random
from dataclasses import replace

import pytest
from diff_profiles import SAMPLE_S, changed, compared, job, traced
from profiles import GIB, TRAIN

from scaleprof._diff import change
from scaleprof._diff.inputs import read_side
from scaleprof._diff.spread import critical_t, shift
from scaleprof._diff.verdict import judge
from scaleprof._errors import UsageError
from scaleprof._model import Process
from scaleprof._profile_json import to_json

STEADY = (0.98, 1.01, 0.99, 1.02)
NOISY = (0.75, 1.2, 0.85, 1.3)


def runs(speeds, *cpu_s, starts=None, **fields):
    profiles = [job(*(speed * each for each in cpu_s), **fields) for speed in speeds]
    for profile, start_s in zip(profiles, starts or (), strict=False):
        profile.started_unix_s = start_s
    return profiles


def status(old, new, **options):
    return judge(compared(old, new, **options), 10).status


@pytest.mark.parametrize(
    ("level", "freedom", "value"),
    [(0.05, 1, 6.314), (0.05, 2, 2.920), (0.025, 3, 3.182), (0.005, 6, 3.707), (0.001, 31, 3.375)],
)
def test_critical_values_are_those_of_the_tables(level, freedom, value):
    assert critical_t(level, freedom) == pytest.approx(value, abs=0.001)


def test_the_statistics_of_a_case_worked_by_hand():
    """Far under its scale, the logarithm is the value itself."""
    old, new = [1, 2, 4, 9], [5, 7, 8, 20]
    plain, trimmed = (shift(old, new, 1e6, outliers) for outliers in (0, 1))
    assert (plain.degrees_of_freedom, trimmed.degrees_of_freedom) == (6, 5)
    assert plain.size / plain.error == pytest.approx(6 / ((38 + 138) / 6 / 2) ** 0.5)
    assert trimmed.size / trimmed.error == pytest.approx(
        8 / 3 / ((38 + 14 / 3) / 5 * 7 / 12) ** 0.5
    )


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        pytest.param(runs(STEADY, 4, 4), runs(STEADY, 5, 5), 1, id="a quarter"),
        pytest.param(runs(STEADY, 0.1), runs(STEADY, 0.125), 1, id="of a short job"),
        pytest.param(runs(STEADY, 4, 4), runs(STEADY, 4.3, 4.3), 0, id="within the limit"),
        pytest.param(runs(STEADY, 4, 4), job(5, 5), 1, id="one new run"),
        pytest.param(job(4, 4), runs(STEADY, 5, 5), 1, id="one old run"),
        pytest.param(job(4), runs((0.95, 1.05), 5), 3, id="three runs in all"),
        pytest.param(runs(NOISY, 4, 4), runs(NOISY, 5, 5), 3, id="a wide spread"),
        pytest.param(runs(NOISY * 4, 4, 4), runs(NOISY * 4, 5, 5), 1, id="with more runs"),
        pytest.param(
            runs((0.5, 0.7, 1.3, 2), 4), runs((0.5, 0.7, 1.3, 2), 6), 3, id="over a guess"
        ),
        pytest.param(runs((2, *STEADY[1:]), 4), runs(STEADY, 5), 1, id="a slow first run"),
        pytest.param(runs(STEADY, 4), runs((0.6, *STEADY[1:]), 5), 1, id="one lucky run"),
        pytest.param(runs(STEADY, 4), runs((2, *STEADY[1:]), 4), 0, id="one unlucky run"),
        pytest.param(
            runs((1, 1.01, 1.02, 1.3), 4), runs((1, 1.3, 1.31, 1.32), 4), 3, id="two speeds"
        ),
        pytest.param(
            [traced(0.01 * each, 5) for each in STEADY],
            [traced(0.012 * each, 5 + n) for n, each in enumerate(STEADY)],
            1,
            id="traces",
        ),
    ],
)
def test_the_status(old, new, expected):
    assert status(old, new) == expected


def test_a_wide_scatter_is_noted():
    assert compared(runs(STEADY, 4), runs(STEADY, 4)).notes == []
    (note,) = compared(runs(NOISY, 4), runs(NOISY, 4)).notes
    assert "a standard error of 21 points" in note


def test_noise_that_is_given_is_the_least():
    assert status(runs(STEADY, 4, 4), runs(STEADY, 5, 5), noise_pct=30) == 3


def test_queueing_is_the_jobs_own_where_the_sides_took_turns():
    old = runs(STEADY, 5, 5, workers=2, starts=(1, 3, 5, 7))
    for starts, expected in (((2, 4, 6, 8), 1), ((8, 9, 10, 11), 3)):
        assert status(old, runs(STEADY, 5, 5, core_s=10, workers=2, starts=starts)) == expected


def test_a_line_is_found_against_the_others_on_a_noisy_machine():
    assert changed(compared(runs(NOISY, 50, 30, 20), runs(NOISY, 50, 30, 36))).keys() == {3}


def test_repeats_find_a_smaller_change_of_a_line():
    assert changed(compared(job(50, 30, 20), job(50, 30, 22))) == {}
    comparison = compared(runs(STEADY, 50, 30, 20), runs(STEADY, 50, 30, 22))
    assert changed(comparison) == {3: pytest.approx(2)}


def test_an_erratic_line_is_not_listed():
    old, new = ([job(5, sleep_s=each) for each in side] for side in ((1, 4, 2, 1), (6, 2, 5, 3)))
    assert changed(compared(old[0], new[0]), change.WAIT) == {99: 5}
    assert changed(compared(old, new), change.WAIT) == {}


def test_a_machine_that_drifted_between_the_sides_changes_no_line():
    assert changed(compared(runs(STEADY, 500, 300), runs(STEADY, 560, 336))) == {}


def simulated(chance, factor):
    """Runs scatter by 6%, each line by 3% more and by its sampling, and a wait by a half."""
    speed = factor * chance.lognormvariate(0, 0.06)
    counts = (250 * speed * chance.lognormvariate(0, 0.03) / n for n in range(1, 21))
    cpu_s = [max(1, round(chance.gauss(each, each**0.5))) * SAMPLE_S for each in counts]
    return job(*cpu_s, sleep_s=0.1 * chance.lognormvariate(0, 0.5))


def test_error_rates_of_four_runs_a_side():
    chance, trials = random.Random(0), 150
    failed = settled = listed = 0
    for _ in range(trials):
        old, same, slower = ([simulated(chance, f) for _ in range(4)] for f in (1, 1, 1.25))
        comparison = compared(old, same)
        failed += judge(comparison, 10).fails
        listed += any(changed(comparison, measure) for measure in comparison.lines)
        settled += status(old, slower) == 1
    assert (failed <= 0.05 * trials, listed <= 0.01 * trials) == (True, True)
    assert settled >= 0.95 * trials


def test_lines_are_means_over_runs_from_any_checkout():
    old = [job(4, 1), job(5), job(9, 2)]
    for number, profile in enumerate(old):
        path = f"/build/{number}/train.py"
        profile.sources = {path: "work_1()\nwork_2()"}
        for line in profile.lines:
            line.file = path
    comparison = compared(old, job(6, 1))
    assert [each[:2] for each in comparison.lines[change.CPU]] == [(6, 6), (1, 1)]
    assert comparison.totals[change.CPU].old == 5


def test_a_figure_that_one_run_lacks_is_not_compared():
    old, new = runs(STEADY, 5, peak_memory_bytes=GIB), runs(STEADY, 5, peak_memory_bytes=GIB)
    for profile in old + new:
        profile.lines[0].memory_at_peak_bytes = GIB
    comparison = compared(old, new)
    assert (change.PEAK in comparison.totals, change.AT_PEAK in comparison.lines) == (True, True)
    new[2].peak_memory_bytes = new[2].lines[0].memory_at_peak_bytes = None
    comparison = compared(old, new)
    assert (change.PEAK in comparison.totals, change.AT_PEAK in comparison.lines) == (False, False)


@pytest.mark.parametrize("path", [TRAIN, "/elsewhere/train.py"])
def test_runs_left_over_from_before_the_change_are_refused(path):
    new = [*runs(STEADY, 4, sources={path: "work_1()"}), job(9, sources={TRAIN: "work_1(2)"})]
    with pytest.raises(UsageError, match=r"new/0\.json and new/4\.json ran different versions"):
        status(job(4), new)


@pytest.fixture
def folder(tmp_path):
    def save(name, profiles):
        (tmp_path / name).mkdir(exist_ok=True)
        for number, profile in enumerate(profiles):
            (tmp_path / name / f"{number}.json").write_text(to_json(profile))
        return tmp_path / name

    return save


def test_only_the_profiles_of_a_folder_count_and_each_once(folder):
    path = folder("runs", runs(STEADY, 4))
    (path / "3.JSON.gz").write_bytes(gzip.compress((path / "3.json").read_bytes()))
    (path / "3.json").unlink()
    (path / "copy.json.gz").write_bytes(gzip.compress((path / "0.json").read_bytes()))
    (path / "more.json").mkdir()
    for name, text in {
        "0.html": "<!DOCTYPE html>",
        "0.trace.json": "{",
        "._0.json": "\0\5",
        "diff.json": '{"format": "scaleprof-diff"}',
        "losses.json": "[1, 2]",
    }.items():
        (path / name).write_text(text)
    side, files, notes = read_side(str(path))
    assert [run.profile.cpu_s for run in side.runs] == [4 * each for each in STEADY]
    assert len(files) == 5
    assert notes == [
        f"Passed over what is no profile: {path}/diff.json and 1 more.",
        f"Passed over what repeats another run: {path}/copy.json.gz.",
    ]


@pytest.mark.parametrize("text", ["", '{"format": "scaleprof", "ver', "\0" * 99, "Killed"])
def test_a_damaged_profile_is_not_passed_over(folder, text):
    path = folder("runs", runs(STEADY, 4))
    (path / "2.json").write_text(text)
    with pytest.raises(UsageError, match=r"runs/2\.json"):
        read_side(str(path))


def of_ranks(*exit_codes):
    """Two runs of 4 s and 5 s, with a profile for each rank."""
    return [
        job(
            seconds,
            exit_code=code,
            started_unix_s=100.0 * seconds,
            processes=[Process(pid=10 * seconds + rank, rank=rank)],
        )
        for rank, code in enumerate(exit_codes)
        for seconds in (4, 5)
    ]


def test_the_profiles_of_ranks_are_merged_run_by_run(folder):
    side = read_side(str(folder("good", of_ranks(0, 0, 0)))).side
    assert [(run.profile.elapsed_s, run.profile.cpu_s) for run in side.runs] == [(4, 12), (5, 15)]
    failed = read_side(str(folder("failed", of_ranks(0, 7, 0)))).side
    with pytest.raises(UsageError, match="exit status 7"):
        status(*([run.profile for run in each.runs] for each in (side, failed)))


@pytest.mark.parametrize(
    ("profiles", "cause"),
    [
        ([], "holds no scaleprof profile"),
        ([job(4), job(5, command=["python", "-m", "serve"])], "different programs"),
        (of_ranks(0, 0)[:-1], "2 of rank 0's profiles but 1 of rank 1's"),
        ([*of_ranks(0, 0), job(9)], "different sets of ranks"),
    ],
)
def test_a_folder_that_holds_no_repeats_is_refused(folder, profiles, cause):
    with pytest.raises(UsageError, match=cause):
        read_side(str(folder("runs", profiles)))


def test_repeats_may_differ_in_their_arguments(folder):
    profiles = [
        replace(profile, command=[f"/venv{n}/python", f"/build{n}/train.py", f"--seed={n}"])
        for n, profile in enumerate(runs(STEADY, 4))
    ]
    side, _, (note,) = read_side(str(folder("runs", profiles)))
    assert (len(side.runs), note.endswith("differ in arguments.")) == (4, True)


def test_every_format_gives_the_verdict_and_the_number_of_runs(scaleprof, folder, tmp_path):
    folder("old", runs(STEADY, 4, 4, command=["python", "-c", "work_1()"]))
    folder("new", runs(STEADY[:3], 4, 8))
    outputs = [f"-onew/diff.{ending}" for ending in ("html", "md", "txt", "json")]
    for _ in range(2):  # its own files do not disturb it
        run = scaleprof("diff", "old", "new", "--fail-above", "10", "--no-source", *outputs)
        assert run.returncode == 1, run.stderr
    texts = {path.suffix: path.read_text() for path in tmp_path.glob("new/diff.*")}
    document = json.loads(texts.pop(".json"))
    assert [document[side]["runs"] for side in ("old", "new")] == [4, 3]
    assert document["verdict"].startswith("Failed --fail-above 10. Slower: elapsed time rose")
    for text in (run.stdout, *texts.values()):
        for part in (
            "Failed",
            "rose 49%",
            "4 runs of 7.84 s to 8.16 s",
            "3 runs",
            "train.py:2",
        ):
            assert part in text
        assert "work_" not in text
    run = scaleprof("diff", "old", "new", "-o", "new/0.json")
    assert (run.returncode, "would replace new/0.json" in run.stderr) == (2, True)
