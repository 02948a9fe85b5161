"""Real processes get their roles, and real waits their kinds."""

import json
import sys

import pytest
from helpers import SPIN, assert_refused, cpu, script

from scaleprof._record.frames import Function, StackNode
from scaleprof._record.groups import Group
from scaleprof._record.thinning import Thinner
from scaleprof._record.wait_kinds import Setting, kind_of_line


def identities(run):
    processes = json.loads(run.stdout)["processes"] if run.stdout else run.profile["processes"]
    return [(each["role"], each["rank"], each["owner_rank"]) for each in processes]


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_pool_with_one_long_task(profile_source, method):
    run = profile_source(
        script(
            SPIN,
            f"""
            import concurrent.futures, multiprocessing
            if __name__ == "__main__":
                context = multiprocessing.get_context("{method}")
                with context.Pool(4) as pool:
                    pool.map(spin, [1.5, 0, 0, 0])  # waiting
            """,
        )
    )
    helpers = {"fork": [], "spawn": ["resource tracker"]}.get(
        method, ["resource tracker", "fork server"]
    )
    roles = sorted(role for role, _, _ in identities(run))
    assert roles == sorted(["main", *helpers, *["pool worker"] * 4])
    (finding,) = run.profile["findings"]
    assert (finding["kind"], finding["line"]) == ("pool_wait", run.line("# waiting")["line"])
    assert finding["cause"]["line"] == run.line("# spinning")["line"]


RANKS = """
    import os, subprocess, sys, time
    if "RANK" not in os.environ:
        command = ["sh", "-c", f"{sys.executable} script.py; true"]
        ranks = [subprocess.Popen(command, env={**os.environ, "RANK": n}) for n in "01"]
        [rank.wait() for rank in ranks]
    elif len(sys.argv) == 1:
        subprocess.run([sys.executable, "script.py", "helper"])
    time.sleep(0.3)
"""


@pytest.mark.parametrize("outer", [{}, {"SLURM_PROCID": "5", "SLURM_NTASKS": "8"}])
def test_neither_a_ranks_starter_nor_its_children_are_ranks(profile_source, outer):
    assert sorted(identities(profile_source(RANKS, "--json", env=outer)), key=str) == [
        ("main", None, None),
        ("rank", 0, None),
        ("rank", 1, None),
        ("script.py", None, 0),
        ("script.py", None, 1),
        ("sh", None, None),
        ("sh", None, None),
    ]


@pytest.mark.parametrize(("size", "identity"), [("1", ("main", None)), ("4", ("rank", 0))])
def test_the_first_process_is_a_rank_only_among_several(profile_source, size, identity):
    run = profile_source(
        "import time; time.sleep(0.2)", "--json", env={"RANK": "0", "WORLD_SIZE": size}
    )
    assert identities(run) == [(*identity, None)]


@pytest.mark.timing
def test_short_lives_share_an_entry_and_long_ones_keep_theirs(profile_source):
    run = profile_source(
        script(
            SPIN,
            """
            import multiprocessing
            context = multiprocessing.get_context("fork")
            done = context.Event()
            lasting = [context.Process(target=done.wait) for _ in range(10)]
            [each.start() for each in lasting]
            for _ in range(100):
                brief = context.Process(target=spin, args=[0.03]); brief.start(); brief.join()
            done.set()
            [each.join() for each in lasting]
            print(*(each.pid for each in lasting))
            """,
        )
    )
    children = run.profile["processes"][1:]
    (merged,) = [each for each in children if each["count"] > 1]
    assert {each["pid"] for each in children} - {merged["pid"]} == set(map(int, run.stdout.split()))
    assert merged["count"] == 100
    assert 2.2 < cpu(run.line("# spinning")) < 3.5
    assert cpu(run.line("# spinning")) <= merged["cpu_s"] * 1.05 < run.profile["cpu_s"] * 1.05
    assert len(run.profile["threads"]) == 12
    assert "processes 111" in run.stderr


@pytest.mark.timing
def test_short_lives_under_short_lived_shells_are_merged_too(profile_source):
    run = profile_source("""
        import subprocess, sys
        for _ in range(24):
            subprocess.run(f"{sys.executable} -c 'import time; time.sleep(0.02)'; true", shell=True)
    """)
    processes = run.profile["processes"]
    pythons = [each for each in processes if each["role"] == "python -c" and each["profiled"]]
    assert sum(each["count"] for each in pythons) == 24
    merged = max(pythons, key=lambda each: each["count"])
    assert merged["count"] > 12
    assert [each["role"] for each in processes if each["pid"] == merged["parent_pid"]] == ["sh"]


@pytest.mark.timing
def test_waits_have_a_kind_or_none(profile_source):
    run = profile_source("""
        import ctypes, os, queue, subprocess, threading, time
        def soon(action, *arguments): threading.Timer(0.3, action, arguments).start()
        time.sleep(0.3)  # sleep
        lock = threading.Lock(); lock.acquire(); soon(lock.release)
        with lock: pass  # lock
        inlet, outlet = os.pipe(); soon(os.write, outlet, b"x")
        os.read(inlet, 1)  # io
        items = queue.Queue(); soon(items.put, 1)
        items.get()  # queue
        subprocess.run(["sleep", "0.3"])  # workers
        ctypes.CDLL(None).poll(None, 0, 300)  # mystery: sleep(1)
    """)
    for kind in ("sleep", "lock", "io", "queue", "workers"):
        assert run.line(f"# {kind}")["waits_s"][kind] > 0.15
    mystery = run.line("# mystery")
    assert mystery["wait_s"] > 0.2
    assert set(mystery["waits_s"]) <= {"core"}
    main = run.profile["threads"][0]
    assert 1.7 < main["wall_s"] <= run.profile["elapsed_s"]


@pytest.mark.timing
@pytest.mark.skipif(not getattr(sys, "_is_gil_enabled", lambda: True)(), reason="there is no GIL")
def test_threads_that_take_turns_wait_for_the_gil(profile_source):
    run = profile_source(
        script(
            SPIN,
            """
            import threading
            threads = [threading.Thread(target=spin, args=[0.5]) for _ in range(3)]
            [thread.start() for thread in threads]; [thread.join() for thread in threads]
            """,
        )
    )
    line = run.line("# spinning")
    assert line["waits_s"]["lock"] > 0.6 * (line["wait_s"] - line["waits_s"].get("core", 0)) > 0.5


@pytest.mark.parametrize(
    ("source", "alone", "as_rank_with_device"),
    [
        ("total += loss.item()", None, "device"),
        ("print(f'{loss.item()}')", "io", "device"),
        ("stream.synchronize()", "device", "device"),
        ("work.wait()", None, "collective"),
        ("os.wait()", "workers", "workers"),
        ("comm.Barrier()", "collective", "collective"),
        ("total = MPI.COMM_WORLD.allreduce(part)", "collective", "collective"),
        ("gate = threading.Barrier(2)", None, None),
        ("total = functools.reduce(add, parts)", None, None),
        ("with self._write_lock:", "lock", "lock"),
        ("with block, clock:", None, None),
        ("run('sleep(3)')", None, None),
        ("sleep(float(file.read()))", None, None),
    ],
)
def test_kinds_by_source_line(source, alone, as_rank_with_device):
    assert kind_of_line(source, Setting(is_rank=False, has_device=False)) == alone
    assert kind_of_line(source, Setting(is_rank=True, has_device=True)) == as_rank_with_device


@pytest.mark.timing
def test_importing_a_library_is_apart_from_the_users_own_top_level(profile_source, write_script):
    write_script(SPIN + "spin(0.6)", "site-packages/heavy.py")
    write_script(SPIN + "spin(0.2)", "own.py")
    run = profile_source("import sys; sys.path.append('site-packages')\nimport heavy\nimport own")
    assert run.line("import heavy")["import_cpu_s"] == pytest.approx(0.6, abs=0.1)
    assert run.line("# spinning", "own.py")["import_cpu_s"] == 0
    hottest, imports = run.stderr.split("Imports")
    assert hottest.split("Hottest")[1].splitlines()[2].startswith("own.py")
    assert "import heavy" in imports


@pytest.mark.timing
def test_rare_library_calls_are_folded_and_their_time_is_kept(profile_source, write_script):
    calls = "\n".join(f"def f{n}(): [n for n in range(50_000)]" for n in range(1000))
    write_script(
        f"{SPIN}\n{calls}\nALL = [globals()[f'f{{n}}'] for n in range(1000)]",
        "site-packages/wide.py",
    )
    run = profile_source("""
        import sys, time; sys.path.append('site-packages')
        import wide
        start = time.thread_time()
        for each in [*wide.ALL, lambda: wide.spin(1.0)]: each()  # calling
        print(time.thread_time() - start)
    """)
    functions = [frame["function"] for frame in run.profile["frames"]]
    assert {"spin", "<brief library calls>"} <= set(functions)
    assert len(functions) < 100
    assert cpu(run.line("# calling")) == pytest.approx(float(run.stdout), rel=0.1)


def test_long_waits_do_not_hide_a_packages_hot_lines(scaleprof, write_script):
    program = """
        import threading
        threads = [threading.Thread(target=lambda: time.sleep(3)) for _ in range(200)]
        threads.append(threading.Thread(target=spin, args=[0.2]))
        [each.start() for each in threads]; [each.join() for each in threads]
    """
    write_script(script(SPIN, program), "site-packages/server.py")
    run = scaleprof("-m", "server", env={"PYTHONPATH": "site-packages"})
    assert "# spinning" in run.stderr.split("Hottest")[1].split("\n\n")[0]
    lines, costs = run.profile["lines"], run.profile["stack_costs"]
    assert not any(line["is_user_code"] for line in lines)
    assert sum(map(cpu, lines)) == pytest.approx(sum(map(cpu, costs)), abs=1e-3)
    explained_s = run.profile["cpu_s"] - run.profile["unattributed_cpu_s"]
    assert sum(map(cpu, lines)) == pytest.approx(explained_s, abs=1e-3)


@pytest.mark.parametrize("in_user_file", [False, True])
def test_stray_samples_along_a_hot_stack_share_one_entry(in_user_file):
    group = Group("MainThread", is_main=True)
    node = StackNode(None, Function("main", "/job.py", in_user_file), 1)
    for line in range(30):
        node = StackNode(node, Function("call", "/library.py", in_user_file=False), line)
        group.costs[node].python_s = 0.004
    group.costs[node].python_s = 100.0
    stacks = Thinner([group], []).thinned(group, [group], is_merged=True)
    assert stacks[node] is node
    assert len({stacks[leaf] for leaf in group.costs}) == 2


def test_process_narrows_a_view_and_never_its_json(profile_source, scaleprof, tmp_path):
    run = profile_source(
        script(
            SPIN,
            """
            import multiprocessing
            with multiprocessing.get_context("fork").Pool(1) as pool:
                pool.map(spin, [0.3])
            time.sleep(0.3)  # in the parent
            """,
        )
    )
    for choice in ("pool workers", "Pool", str(run.profile["processes"][1]["pid"])):
        view = scaleprof(
            "view", "scaleprof.json", "--process", choice, "-o", "a.json", "-o", "a.html"
        )
        page = (tmp_path / "a.html").read_text()
        for text in (view.stdout, page.split('<section id="lines"')[1].split("</section>")[0]):
            assert ("# spinning" in text, "# in the parent" in text) == (True, False)
        assert json.loads((tmp_path / "a.json").read_text())["lines"] == run.profile["lines"]
    both = scaleprof("view", "a.json", "--process", "main", "--process", "pool")
    assert ("# spinning" in both.stdout, "# in the parent" in both.stdout) == (True, True)
    refused = scaleprof("view", "a.json", "--process", "rank 3", "-o", "b.html")
    assert_refused(refused, "'rank 3'", "'main', 'pool worker'")
    assert not (tmp_path / "b.html").exists()


@pytest.mark.timing
def test_idle_threads_and_processes_of_libraries_are_parked(profile_source, write_script):
    """Each file stands in for the library's, with the function in which that idles."""
    for file, function in (
        ("grpc/_server.py", "_serve"),
        ("gevent/_threading.py", "acquire_with_timeout"),
        ("joblib/externals/loky/backend/resource_tracker.py", "main"),
    ):
        write_script(f"import time\ndef {function}(): time.sleep(0.5)", f"site-packages/{file}")
    source = """
        import os, runpy, threading
        serve = runpy.run_path("site-packages/grpc/_server.py")["_serve"]
        acquire = runpy.run_path("site-packages/gevent/_threading.py")["acquire_with_timeout"]
        track = runpy.run_path("site-packages/joblib/externals/loky/backend/resource_tracker.py")
        if os.fork() == 0: track["main"](); os._exit(0)
        for idle in (serve, acquire): threading.Thread(target=idle).start()
        os.wait()
    """
    lines = profile_source(source).profile["lines"]
    idlers = [line for line in lines if "site-packages" in line["file"] and line["line"] == 2]
    assert [line["parked_s"] for line in idlers] == pytest.approx([0.5] * 3, abs=0.15)
