"""Device figures through the whole product, against the stand-in driver."""

import re
import time

import pytest
import standin_loop
import standin_neuron
import standin_nvml
import standin_sysfs
from standin_nvml.fixtures import gpus_fixture  # noqa: F401

GIB = 1 << 30
PRELUDE = "import os, time\nfrom standin_nvml import set_gpu\nset_gpu(held_by=os.getpid())\n"


@pytest.fixture
def profile_on(profile_source, gpus):
    """Profiles the lines as a script that holds the first of the given GPUs."""

    def profile(settings, *lines):
        run = profile_source(PRELUDE + "\n".join(lines), env=gpus(*settings))
        assert run.returncode == 0, run.stderr
        return run

    return profile


def on_gpu(run, marker):
    return run.line(marker)["devices"]["nvidia:0"]


def over_lines(run, key):
    figures = (row["devices"].get("nvidia:0", {}) for row in run.profile["lines"])
    return sum(figure.get(key) or 0 for figure in figures)


@pytest.mark.timing
@pytest.mark.parametrize(
    ("driver", "busy_s", "idle_s"),
    [({}, 0.6, 1.5), ({"sliding": True}, 0.6, 1.5), ({"window_s": 1}, 3, 2.6)],
    ids=["held", "sliding", "held for 1 s"],
)
def test_a_sleeping_line_gets_the_load_of_its_own_time(profile_on, driver, busy_s, idle_s):
    run = profile_on(
        [driver],
        f"time.sleep({idle_s})  # before",
        f"set_gpu(utilization=90, memory_bytes={3 * GIB})",
        f"time.sleep({busy_s})  # busy",
        "set_gpu(utilization=0, memory_bytes=0)",
        f"time.sleep({idle_s})  # after",
    )
    before, busy, after = (on_gpu(run, f"# {name}") for name in ("before", "busy", "after"))
    assert [line["resolved"] for line in (before, busy, after)] == [True] * 3
    percents = [line["utilization_pct"] for line in (before, busy, after)]
    assert percents == pytest.approx([0, 90, 0], abs=4)
    assert busy["busy_s"] == pytest.approx(0.9 * busy_s, abs=0.2)
    assert busy["energy_j"] == pytest.approx(230 * busy_s, rel=0.25)
    assert busy["peak_memory_bytes"] == 3 * GIB
    assert over_lines(run, "memory_growth_bytes") == pytest.approx(0, abs=1000)

    [device] = run.profile["devices"]
    assert (device["used_by_job"], run.profile["warnings"]) == (True, [])
    assert over_lines(run, "busy_s") == pytest.approx(device["busy_s"], abs=0.05)
    # Start-up and shutdown have no line, and the GPU idles through them at 50 W.
    lineless_s = device["idle_s"] - over_lines(run, "idle_s")
    assert -1e-3 < lineless_s < run.profile["elapsed_s"] - 2 * idle_s - busy_s + 0.2
    unshared_j = device["energy_j"] - over_lines(run, "energy_j")
    assert unshared_j == pytest.approx(50 * lineless_s, abs=10)

    page = (run.folder / "scaleprof.html").read_text()
    rows = [row for row in re.findall(r"<tr.*?</tr>", page, re.DOTALL) if "# busy" in row]
    pies = [float(pct) for row in rows for pct in re.findall(r'data-pct="([\d.]+)"', row)]
    assert pies
    assert pies == pytest.approx([90] * len(pies), abs=4)


@pytest.mark.timing
def test_lines_shorter_than_the_window_are_told_apart_and_blamed(profile_source, gpus):
    run = profile_source(standin_loop.source("nvidia", 0.25, 12), env=gpus({}))
    for name, pct in standin_loop.TRUE_PCT.items():
        line = on_gpu(run, f"# {name}")
        assert (line["resolved"], line["utilization_pct"]) == (True, pytest.approx(pct, abs=10))
    assert run.profile["warnings"] == []  # the observer's own CPU time is not missing
    [device] = run.profile["devices"]
    assert device["window_s"] == pytest.approx(1 / 6, rel=0.05)
    for key in ("busy_s", "idle_s", "energy_j"):
        assert over_lines(run, key) == pytest.approx(device[key], rel=0.05)
    first = run.profile["findings"][0]
    assert (first["kind"], first["line"]) == ("device_idle", run.line("# load")["line"])
    opening = "nvidia:0 is idle"
    assert run.stderr.index(opening) < run.stderr.index("# train")
    assert opening in (run.folder / "scaleprof.html").read_text()


@pytest.mark.timing
@pytest.mark.parametrize("way", ["waits", "runs"])
def test_a_loop_far_faster_than_the_window_is_unresolved(profile_source, gpus, way):
    run = profile_source(standin_loop.source("nvidia", 0.004, 3, [way] * 3), env=gpus({}))
    for name in standin_loop.TRUE_PCT:
        line = on_gpu(run, f"# {name}")
        assert (line["resolved"], line["utilization_pct"]) == (False, pytest.approx(45, abs=12))
    assert "device_idle" not in [finding["kind"] for finding in run.profile["findings"]]


RANKS = """
    import os, subprocess, sys, time
    from standin_nvml import set_gpu
    if "LOCAL_RANK" not in os.environ:
        names = ("RANK", "LOCAL_RANK")
        starts = [os.environ | dict.fromkeys(names, rank) for rank in "01"]
        for rank in [subprocess.Popen([sys.executable, __file__], env=env) for env in starts]:
            rank.wait()
        sys.exit()
    rank = int(os.environ["LOCAL_RANK"])
    set_gpu(0, held_by=os.getpid(), process_memory_bytes=300 << 20 if rank else 8 << 30)
    if rank:
        set_gpu(1, held_by=os.getpid(), process_memory_bytes=8 << 30)
        time.sleep(2)  # second rank
    else:
        time.sleep(2)  # first rank
"""


@pytest.mark.timing
@pytest.mark.parametrize("no_processes", [0, 1], ids=["by the driver's list", "by LOCAL_RANK"])
def test_each_rank_answers_for_its_own_gpu(profile_source, gpus, no_processes):
    settings = {"utilization": 50, "window_s": 0.01, "no_processes": no_processes}
    run = profile_source(RANKS, env=gpus(settings, settings))
    for marker, expected in (("# first rank", [1, 0]), ("# second rank", [0, 1])):
        busy_s = [figures["busy_s"] for figures in run.line(marker)["devices"].values()]
        assert busy_s == pytest.approx(expected, abs=0.15)


@pytest.mark.timing
def test_the_child_that_holds_the_gpu_gets_its_time(profile_source, gpus):
    source = """
        import os, time
        from standin_nvml import set_gpu
        if os.fork() == 0:
            set_gpu(held_by=os.getpid(), utilization=80)
            time.sleep(1.5)  # child
            os._exit(0)
        os.wait()  # parent
    """
    run = profile_source(source, env=gpus({}))
    assert on_gpu(run, "# child")["busy_s"] == pytest.approx(1.1, abs=0.25)
    assert on_gpu(run, "# parent")["busy_s"] < 0.2


@pytest.mark.timing
def test_another_tenants_gpu_is_listed_but_blames_no_line(profile_on):
    run = profile_on([{}, {"held_by": 1, "utilization": 70, "window_s": 0.01}], "time.sleep(0.8)")
    ours, theirs = run.profile["devices"]
    assert ours["used_by_job"] is True
    assert theirs["utilization_pct"] == pytest.approx(70)
    assert (theirs["used_by_job"], list(run.line("sleep")["devices"])) == (False, ["nvidia:0"])
    assert run.profile["energy_j"] == ours["energy_j"]
    assert [finding["devices"] for finding in run.profile["findings"]] == [["nvidia:0"]]


def test_unsupported_readings_are_null(profile_on):
    settings = {"no_utilization": 1, "no_power": 1, "no_energy": 1, "memory_bytes": GIB}
    run = profile_on([settings], "time.sleep(0.8)")
    [device] = run.profile["devices"]
    for figures in (device, on_gpu(run, "sleep")):
        assert [figures[key] for key in ("utilization_pct", "busy_s", "idle_s")] == [None] * 3
        assert (figures["energy_j"], figures["peak_memory_bytes"]) == (None, GIB)
    assert set(device["timeline"]["power_w"]) == {None}


@pytest.mark.timing
@pytest.mark.parametrize(
    "fault",
    [f"error={standin_nvml.GPU_IS_LOST}", f"error={standin_nvml.UNKNOWN_ERROR}", "hung=True"],
)
def test_a_lost_or_hung_gpu_gives_one_warning_and_a_gap(profile_on, fault):
    started_s = time.monotonic()
    run = profile_on(
        [{"utilization": 60, "window_s": 0.01}],
        "time.sleep(1)  # healthy",
        f"set_gpu({fault})",
        "time.sleep(0.6)",
    )
    assert time.monotonic() - started_s < 15
    [warning] = run.profile["warnings"]
    assert warning.startswith("nvidia:0 ")
    [device] = run.profile["devices"]
    assert device["utilization_pct"] == pytest.approx(60)
    assert device["timeline"]["utilization_pct"][-4:] == [None] * 4
    assert on_gpu(run, "# healthy")["utilization_pct"] == pytest.approx(60)


def test_a_short_job_is_seen_to_hold_its_gpu(profile_source, gpus):
    """It begins after the first list, since on a crowded machine NVML can take longer to load."""
    source = """
        import os, time
        from standin_nvml import set_gpu
        while not os.path.exists(os.environ["STANDIN_NVML_LOG"] + ".calls"): time.sleep(0.01)
        set_gpu(held_by=os.getpid()); time.sleep(0.35)
    """
    run = profile_source(source, env=gpus({"held_by": 1, "list_delay_s": 1e-4}))
    assert run.profile["devices"][0]["used_by_job"] is True


def test_a_job_that_holds_a_gpu_between_two_regular_lists_is_seen(profile_on):
    """The tenant's allocation brings on a list, and the job leaves within the next 0.5 s."""
    run = profile_on(
        [{}, {"held_by": 1}],
        f"time.sleep(1.5); set_gpu(1, memory_bytes={GIB}); time.sleep(0.15)",
        f"set_gpu(1, held_by=os.getpid(), memory_bytes={2 * GIB}); time.sleep(0.3)",
        f"set_gpu(1, released_by=os.getpid(), memory_bytes={GIB}); time.sleep(0.1)",
    )
    assert [device["used_by_job"] for device in run.profile["devices"]] == [True, True]


def test_a_suspended_launcher_is_not_taken_for_a_silent_device(profile_on):
    run = profile_on(
        [{}],
        "import signal; time.sleep(1)",
        "os.kill(os.getppid(), signal.SIGSTOP); time.sleep(1.3)",
        "os.kill(os.getppid(), signal.SIGCONT); time.sleep(0.4)",
    )
    [warning] = [warning for warning in run.profile["warnings"] if "nvidia:0" in warning]
    assert "while scaleprof was suspended" in warning


def test_a_driver_that_starts_late_gives_a_warning(profile_on):
    run = profile_on([{"init_delay_s": 2.1}], "time.sleep(2.8)")
    [warning] = run.profile["warnings"]
    assert re.match(r"nvidia:0 first answered at \d\.\d s; device figures leave out", warning)


def test_a_program_that_ends_at_once_still_lists_the_gpus(profile_source, gpus):
    run = profile_source("pass", env=gpus({}, {}))
    names = [(device["id"], device["name"]) for device in run.profile["devices"]]
    assert names == [("nvidia:0", "Stand-in GPU"), ("nvidia:1", "Stand-in GPU")]


def test_a_hung_gpu_spares_its_neighbour(profile_on):
    steady = {"utilization": 60, "window_s": 0.01}
    run = profile_on([steady, steady], "time.sleep(0.5)", "set_gpu(hung=1)", "time.sleep(2)")
    [warning] = run.profile["warnings"]
    assert warning.startswith("nvidia:0 stopped answering at ")
    hung, neighbour = (device["timeline"]["utilization_pct"] for device in run.profile["devices"])
    assert (hung[-15:], neighbour[-15:]) == ([None] * 15, [60] * 15)


@pytest.mark.timing
def test_three_vendors_in_one_run(profile_source, gpus, tmp_path):
    machine = standin_sysfs.Machine(tmp_path / "machine")
    radeon = machine.add_amd("0000:03:00.0")
    variables = machine.environment | standin_neuron.environment(tmp_path / "neuron")
    variables |= gpus({"utilization": 70, "window_s": 0.01})
    source = f"""
        import os, pathlib, time, standin_neuron, standin_nvml, standin_sysfs
        kfd = pathlib.Path({str(machine.kfd)!r}, "proc", str(os.getpid()))
        standin_sysfs.write_files(kfd, vram_{radeon.gpu_id}={GIB})
        standin_nvml.set_gpu(held_by=os.getpid(), process_memory_bytes={GIB})
        standin_neuron.set_core(1, utilization=90, memory_bytes={3 * GIB})
        time.sleep(5)  # work
    """
    run = profile_source(source, env=variables)
    assert (run.returncode, run.profile["warnings"]) == (0, [])
    ids = [device["id"] for device in run.profile["devices"]]
    assert ids == ["nvidia:0", "amd:0", "neuron:0", "neuron:1"]
    nvidia, amd, _, neuron = run.profile["devices"]
    assert (nvidia["mean_power_w"], nvidia["job_peak_memory_bytes"]) == (pytest.approx(190), GIB)
    assert (amd["mean_power_w"], amd["mean_voltage_v"]) == pytest.approx((120, 0.9))
    assert amd["energy_j"] == pytest.approx(120 * run.profile["elapsed_s"], rel=0.1)
    assert set(amd["timeline"]["temperature_c"][10:]) == {55}
    assert (neuron["energy_j"], neuron["job_peak_memory_bytes"]) == (None, 3 * GIB)
    assert set(neuron["timeline"]["utilization_pct"][-15:]) == {90}
    line = run.line("# work")["devices"]
    percents = [line[device_id]["utilization_pct"] for device_id in (*ids[:2], "neuron:1")]
    assert percents == pytest.approx([70, 40, 90], abs=10)


def test_a_rise_of_device_memory_is_on_its_own_line_or_on_none(profile_on):
    run = profile_on(
        [{}],
        "time.sleep(1.5)  # the driver opens",
        "time.sleep(0.5)  # before",
        f"time.sleep(0.5); set_gpu(memory_bytes={GIB}); time.sleep(0.5)  # midway",
        "time.sleep(0.5)  # between",
        f"set_gpu(memory_bytes={8 * GIB}); time.sleep(0.5)  # at once",
    )
    lines = [on_gpu(run, f"# {name}") for name in ("before", "midway", "between", "at once")]
    assert [line["memory_growth_bytes"] for line in lines] == [0, GIB, None, None]
    assert [line["peak_memory_bytes"] for line in lines] == [0, GIB, GIB, 8 * GIB]


@pytest.mark.timing
def test_a_holder_that_idles_in_its_event_loop_leaves_no_blame_to_its_child(profile_on):
    run = profile_on(
        [{}],
        "import asyncio",
        "if not os.fork(): time.sleep(1.5); os._exit(0)  # child",
        "asyncio.run(asyncio.sleep(1.5))  # loop",
    )
    assert on_gpu(run, "# loop")["idle_s"] > 1.2
    assert on_gpu(run, "# child")["idle_s"] < 0.3
