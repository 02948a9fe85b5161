"""scaleprof.profile and scaleprof.load, in programs that are not under the launcher."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import SPIN, cpu, script
from standin_nvml.fixtures import gpus_fixture  # noqa: F401

import scaleprof
from scaleprof._model import Line

PRELUDE = script(SPIN, "import os, signal, sys, threading, scaleprof")


@pytest.fixture
def run_program(run_in_folder, write_script):
    def run(source, env=None):
        write_script(script(PRELUDE, source))
        done = run_in_folder(sys.executable, "script.py", env=env)
        assert done.returncode == 0, done.stderr
        return done

    return run


@pytest.mark.timing
def test_only_the_block_is_recorded(run_program):
    run = run_program("""
        def before(): spin(0.3)
        before()
        with scaleprof.profile() as run:
            spin(0.4)
            time.sleep(0.3)  # nap
        spin(0.3)
        run.save("scaleprof.json")
        run.save("page.html")
    """)
    assert (run.stdout, run.stderr) == ("", "")
    assert cpu(run.line("# spinning")) == pytest.approx(0.4, abs=0.06)
    assert run.line("# nap")["wait_s"] >= 0.25
    assert 0.35 < run.profile["cpu_s"] < 0.68  # 0.7 with what comes before or after
    assert (run.profile["warnings"], run.profile["complete"]) == ([], True)
    assert [thread["name"] for thread in run.profile["threads"]] == ["MainThread"]
    assert "# spinning" in (run.folder / "page.html").read_text()


@pytest.mark.timing
def test_each_block_has_its_own_rate(run_program):
    run = run_program("""
        for rate in (40, None):
            with scaleprof.profile(rate=rate) as run:
                spin(1.0)
            print(run.profile.sample_rate_hz)
    """)
    slow_hz, usual_hz = map(float, run.stdout.split())
    assert slow_hz == pytest.approx(40, rel=0.3)
    assert usual_hz > 2 * slow_hz


@pytest.mark.parametrize("rate", [0, 10_001, 99.5, "fast", True])
def test_a_bad_rate_is_refused_at_once(rate):
    with pytest.raises(scaleprof.UsageError, match="whole number from 10 to 10000"):
        scaleprof.profile(rate=rate)


def test_show_names_its_own_way_to_more_rows(capsys):
    lines = [Line(file="a.py", line=n, function="f", python_s=1.0) for n in range(1, 61)]
    profile = scaleprof.Profile(command=["python"], elapsed_s=60.0, cpu_s=60.0, lines=lines)
    profile.show()
    assert "left out; Profile.show(top=N) shows more." in capsys.readouterr().err
    profile.show(top=60)
    assert "a.py:60" in capsys.readouterr().err
    with pytest.raises(scaleprof.UsageError, match="top=0"):
        profile.show(top=0)


def test_the_first_lines_memory_counts_in_each_block(run_program):
    run = run_program("""
        older = []
        for memory in (True, False, True):
            with scaleprof.profile(memory=memory, output=None) as run:
                kept = b"x" * (100 << 20)
                spin(0.1)
            if "t" in sys.abiflags: older.append(kept)  # or its allocator would reuse the pages
            del kept
            for key in ("memory_growth_bytes", "memory_at_peak_bytes"):
                print(sum(getattr(line, key) or 0 for line in run.profile.lines) >> 20)
    """)
    sizes = list(map(int, run.stdout.split()))
    assert sizes == pytest.approx([100, 100, 100, 0, 100, 100], abs=15)


def test_static_and_class_methods_stay_so(run_program):
    run = run_program("""
        class Model:
            @scaleprof.profile(output="static.json")
            @staticmethod
            def double(number): return 2 * number
            @scaleprof.profile
            @classmethod
            def name(cls): return cls.__name__
        print(Model().double(4), Model.name())
    """)
    assert run.stdout == "8 Model\n"
    assert run.stderr.count("elapsed") == 1
    assert (run.folder / "static.json").exists()


def test_many_blocks_leave_no_thread_timer_handler_descriptor_or_variable(run_program):
    run = run_program("""
        def state():
            status = open("/proc/self/status").read().split()
            timers = open("/proc/self/timers").read() if os.path.exists("/proc/self/timers") else ""
            # The C library installs a handler for its own signal 33 with the first thread.
            masks = [int(status[status.index(f"Sig{key}:") + 1], 16) & ~(1 << 32)
                     for key in ("Cgt", "Blk", "Ign")]
            return (threading.enumerate(), timers, masks, os.listdir("/proc/self/fd"),
                    dict(os.environ), open("/proc/self/maps").read().count("memfd:scaleprof") > 1)
        before = state()
        cpus_s = []
        for turn in range(25):
            with scaleprof.profile() as run:
                spin(0.03)
            assert state() == before, (state(), before)
            cpus_s.append(sum(line.cpu_s for line in run.profile.lines))
        assert 0.02 < sorted(cpus_s)[12] < 0.055, cpus_s
        for _ in range(500):  # a joined thread takes a moment to leave the kernel's list
            time.sleep(0.01 * (len(os.listdir("/proc/self/task")) > 1))
        print(len(os.listdir("/proc/self/task")))
    """)
    assert run.stdout == "1\n"


@pytest.mark.timing
def test_threads_from_before_the_block_are_sampled_by_name_and_outlive_it(run_program):
    run = run_program("""
        go, done, leave = threading.Event(), threading.Event(), threading.Event()
        def work():
            go.wait(); spin(0.3); done.set(); leave.wait(); spin(0.05)
        thread = threading.Thread(target=work, name="early bird")
        thread.start()
        with scaleprof.profile() as run:
            late = threading.Thread(target=leave.wait, name="late")
            late.start(); go.set(); done.wait()
        with scaleprof.profile():
            leave.set(); thread.join(); late.join()
        run.save("scaleprof.json")
    """)
    assert cpu(run.line("# spinning")) == pytest.approx(0.3, abs=0.06)
    assert {each["name"] for each in run.profile["threads"]} == {"MainThread", "early bird", "late"}


@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.timing
def test_children_that_start_in_the_block_are_recorded(run_program, method):
    run = run_program(f"""
        import multiprocessing
        if __name__ == "__main__":
            with scaleprof.profile() as run:
                child = multiprocessing.get_context("{method}").Process(target=spin, args=[0.3])
                child.start(); child.join()
                spin(0.2)
            run.save("scaleprof.json")
    """)
    assert cpu(run.line("# spinning")) == pytest.approx(0.5, abs=0.08)


def test_a_forked_child_that_leaves_the_block_harms_nothing(run_program):
    run = run_program("""
        with scaleprof.profile(output="scaleprof.json"):
            if child := os.fork():
                assert os.waitpid(child, 0)[1] == 0
                spin(0.3)
    """)
    assert cpu(run.line("# spinning")) == pytest.approx(0.3, abs=0.06)
    assert len(run.profile["processes"]) == 2


def test_an_exception_passes_through_and_the_profile_is_kept(run_program):
    run = run_program("""
        try:
            with scaleprof.profile(output=["scaleprof.json", "lines.csv"]):
                spin(0.2)
                raise KeyboardInterrupt
        except KeyboardInterrupt:
            print("passed through")
    """)
    assert run.stdout == "passed through\n"
    assert cpu(run.line("# spinning")) > 0.1
    assert "script.py" in (run.folder / "lines.csv").read_text()


def test_only_a_block_that_fails_has_an_exit_code(run_program):
    run = run_program("""
        import contextlib
        run = scaleprof.profile(device="none")
        def fail(error): raise error
        for error in (ValueError(), SystemExit(3), SystemExit(-1), SystemExit("no"), SystemExit()):
            with contextlib.suppress(BaseException), run:
                fail(error)
            print(run.profile.exit_code)
        try:
            run(fail)(KeyError())
        except KeyError:
            print(run.profile.exit_code)
            with run: pass
            print(run.profile.exit_code)
    """)
    assert run.stdout.split() == ["1", "3", "255", "1", "None", "1", "None"]


@pytest.mark.parametrize("step", ["start_sampler", "_restore_variables"])
def test_ctrl_c_while_it_starts_or_stops_leaves_nothing_running(run_program, step):
    run = run_program(f"""
        def interrupt(frame, event, _):
            if event == "return" and frame.f_code.co_name == "{step}":
                raise KeyboardInterrupt  # which also removes this hook
        sys.setprofile(interrupt)
        try:
            with scaleprof.profile(output="scaleprof.json"):
                spin(0.2)
        except KeyboardInterrupt:
            print(threading.active_count(), "SCALEPROF_LAUNCHER" in os.environ)
        with scaleprof.profile():
            print("again")
    """)
    assert run.stdout == "1 False\nagain\n"
    if step == "_restore_variables":
        assert cpu(run.line("# spinning")) > 0.1


@pytest.mark.parametrize("start", ["with run:", "@run\n            def work():"])
def test_ctrl_c_in_the_blocks_last_operation_still_ends_it(run_program, start):
    run = run_program(f"""
        import _thread, collections
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
        pressing = collections.defaultdict(_thread.interrupt_main)  # as `a @ b`, it is no call
        run = scaleprof.profile(output="scaleprof.json")
        try:
            {start}
                spin(0.2)
                pressing[0]
            work()
        except KeyboardInterrupt:
            print(threading.active_count(), run.profile.complete)
    """)
    assert run.stdout == "1 True\n"
    assert cpu(run.line("# spinning")) > 0.1


def test_an_exit_that_is_never_called_ends_nothing(run_program):
    run = run_program("""
        import contextlib
        with contextlib.ExitStack() as stack:
            run = stack.enter_context(scaleprof.profile(output="scaleprof.json"))
            assert hasattr(run, "__exit__")
            spin(0.2)
    """)
    assert cpu(run.line("# spinning")) > 0.1


def test_a_file_that_cannot_be_written_at_the_end_costs_neither_result_nor_profile(
    run_program, tmp_path
):
    source = """
        os.mkdir("out")
        @scaleprof.profile(output="out/p.json")
        def work():
            os.rmdir("out")
            return 7
        print(work())
    """
    run = run_program(source, env={"TMPDIR": str(tmp_path)})
    assert run.stdout == "7\n"
    assert scaleprof.load(run.stderr.split("the profile is in ")[1].strip()[:-1]).complete


def test_the_decorator_keeps_the_function_and_prints_once_for_a_recursion(run_program):
    run = run_program("""
        @scaleprof.profile
        def descend(depth):
            "Goes down."
            spin(0.05)
            return descend(depth - 1) + 1 if depth else 0
        print(descend(3), descend.__name__, descend.__doc__)
    """)
    assert run.stdout == "3 descend Goes down.\n"
    assert run.stderr.count("elapsed") == 1
    assert "script.py:6" in run.stderr


def test_coroutines_and_generators_are_profiled_while_they_run(run_program):
    run = run_program("""
        import asyncio
        run = scaleprof.profile(output="scaleprof.json")
        @run
        async def fetch():
            await asyncio.sleep(0); spin(0.2)
            return "fetched"
        @run
        def produce():
            yield 1; spin(0.2); yield 2
        for result in (lambda: asyncio.run(fetch()), lambda: list(produce())):
            print(result(), sum(line.cpu_s for line in run.profile.lines) > 0.15)
    """)
    assert (run.stdout, run.stderr) == ("fetched True\n[1, 2] True\n", "")


NESTED = """
    try:
        with scaleprof.profile():
            print("entered")
    except scaleprof.UsageError as error:
        print(error)
    spin(0.2)
"""


def test_a_nested_block_is_refused_and_the_outer_one_goes_on(run_program):
    inner = NESTED.replace("\n", "\n    ")
    run = run_program(f"\n    with scaleprof.profile(output='scaleprof.json'):{inner}")
    assert "being profiled already, by another scaleprof.profile()" in run.stdout
    assert cpu(run.line("# spinning")) > 0.15


def test_a_block_under_the_launcher_is_refused_and_the_launcher_goes_on(profile_source):
    run = profile_source(script(PRELUDE, NESTED))
    assert "being profiled already, by scaleprof" in run.stdout
    assert cpu(run.line("# spinning")) > 0.15


def test_the_programs_own_handler_is_left_alone(run_program):
    run = run_program("""
        got = []
        signal.signal(signal.SIGURG, lambda *_: got.append(1))
        with scaleprof.profile() as run:
            spin(0.2)
        signal.raise_signal(signal.SIGURG)
        print(got, run.profile.warnings)
    """)
    assert run.stdout.startswith("[1] ")
    assert "took SIGURG" in run.stdout


def test_a_program_may_end_inside_a_block(run_program):
    run = run_program("""
        def work():
            with scaleprof.profile():
                ready.set(); spin(30)
        ready = threading.Event()
        threading.Thread(target=work, daemon=True).start()
        ready.wait(); time.sleep(0.2)
    """)
    assert run.stderr == ""


@pytest.mark.timing
def test_a_device_is_watched_and_a_wrong_one_lists_the_right_ones(run_program, gpus):
    source = """
        try:
            scaleprof.profile(device="nvidia:9").__enter__()
        except scaleprof.DeviceError as error:
            print(error)
        from standin_nvml import set_gpu
        set_gpu(1, held_by=os.getpid())
        with scaleprof.profile(device=1) as run:
            time.sleep(1.2)  # nap
        assert threading.active_count() == 1, threading.enumerate()
        run.save("scaleprof.json")
    """
    run = run_program(source, env=gpus({}, {"utilization": 90}))
    assert "0 = nvidia:0" in run.stdout
    assert "1 = nvidia:1" in run.stdout
    assert [device["id"] for device in run.profile["devices"]] == ["nvidia:1"]
    assert run.line("# nap")["devices"]["nvidia:1"]["utilization_pct"] == pytest.approx(90, abs=2)


def test_no_reading_stands_for_the_time_before_the_driver_has_opened(run_program, gpus):
    source = """
        from standin_nvml import noted_pids, set_gpu
        set_gpu(held_by=os.getpid())
        with scaleprof.profile(output="scaleprof.json"):
            while not noted_pids("loads"): time.sleep(0.01)
            set_gpu(utilization=10)
            time.sleep(2)
    """
    run = run_program(source, env=gpus({"utilization": 90, "init_delay_s": 0.5}))
    (device,) = run.profile["devices"]
    assert device["gaps"][0]["start_s"] == 0
    assert device["gap_s"] > 0.4
    assert device["energy_j"] is None
    assert "nvidia:0 first answered" in run.profile["warnings"][0]


def test_bad_arguments_are_refused_before_anything_starts(tmp_path):
    with pytest.raises(scaleprof.UsageError, match="names no format"):
        scaleprof.profile(output=tmp_path / "p.xyz").__enter__()
    with pytest.raises(scaleprof.DeviceError, match="names no device"):
        scaleprof.profile(device=1.5)
    with pytest.raises(TypeError, match="device=0"):
        scaleprof.profile(0)
    with pytest.raises(scaleprof.UsageError, match="no profile yet"):
        scaleprof.profile().save(tmp_path / "p.json")


def test_a_loaded_profile_has_the_jsons_keys_and_saves_again(tmp_path):
    saved = Path(__file__).with_name("saved_profiles") / "version_1.json"
    profile, first = scaleprof.load(saved), json.loads(saved.read_text())["lines"][0]
    assert isinstance(profile, scaleprof.Profile)
    assert (profile.lines[0].line, profile.lines[0].python_s) == (first["line"], first["python_s"])
    profile.save(tmp_path / "again.json")
    assert scaleprof.load(tmp_path / "again.json") == profile
    profile.save(tmp_path / "bare.json", source=False)
    assert first["source"].strip() not in (tmp_path / "bare.json").read_text()
    with pytest.raises(scaleprof.UsageError, match="cannot read"):
        scaleprof.load(tmp_path / "missing.json")


def test_importing_loads_and_starts_nothing():
    code = (
        "import sys, threading, scaleprof; scaleprof.profile(); scaleprof.load;"
        "print(threading.active_count(), {'rich', 'jinja2', 'numpy', 'pynvml'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "1 set()\n"


def test_hooked_functions_are_still_found_in_sets(run_program):
    run = run_program("""
        names = {os.fork: "fork", os._exit: "exit", len: "len"}
        with scaleprof.profile(): pass
        print(names[os.fork], names[os._exit], names[len], os.execve in os.supports_fd)
    """)
    assert run.stdout == "fork exit len True\n"
