"""RayEnv on a real cluster of two nodes."""

import contextlib
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import ray_cluster
from helpers import SPIN, cpu, script, wait_until
from sockets import family_of, listening_addresses
from standin_nvml.fixtures import gpus_fixture  # noqa: F401

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs ray")

TESTS = os.path.dirname(__file__)
PRELUDE = script(
    SPIN,
    """
    import os, signal, subprocess, sys
    import ray, scaleprof

    def on(node, work, **options):
        return ray.remote(work).options(resources={node: 1}, num_cpus=0, **options)
    """,
)


@contextlib.contextmanager
def offline():
    # A short path, since Ray keeps its sockets in it.
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as home:
        yield ray_cluster.offline_environment(home)


@pytest.fixture(scope="module")
def cluster():
    """The environment in which a driver finds it."""
    with offline() as environment:
        command = [sys.executable, ray_cluster.__file__]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, env={**os.environ, **environment}, **pipes) as host:
            _, address, mode = next(line for line in host.stdout if "READY" in line).split()
            addresses = listening_addresses(family_of(host.pid))
            assert addresses
            assert all(each.is_loopback for each in addresses), addresses
            yield {**environment, "RAY_ADDRESS": address, "RAY_AUTH_MODE": mode}


@pytest.fixture
def drive(cluster, write_script, run_in_folder):
    def run(source):
        write_script(script(PRELUDE, source))
        return run_in_folder(sys.executable, "script.py", env={**cluster, "TESTS": TESTS})

    return run


def collectors(environment):
    """The pids of those that serve the cluster with this environment."""
    pids = []
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            is_collector = b"scaleprof._ray.collector" in (folder / "cmdline").read_bytes()
            if is_collector and environment["HOME"].encode() in (folder / "environ").read_bytes():
                pids.append(int(folder.name))
    return pids


@pytest.mark.timing
def test_tasks_and_actors_of_both_nodes_reach_the_driver(drive, cluster):
    run = drive(
        """
        def own_hook():
            os.environ["HOOKED"] = "yes"

        def task():
            end = time.thread_time() + 0.4
            while time.thread_time() < end: sum(range(3000))  # in a task
            ours = {"rich", "jinja2", "pynvml", "scaleprof._model"} & set(sys.modules)
            return os.environ["MINE"], os.environ["HOOKED"], ours

        class Trainer:
            def step(self):
                end = time.thread_time() + 0.6
                while time.thread_time() < end: sum(range(3000))  # in an actor
                time.sleep(0.5)  # resting

        class Server:
            async def serve(self):
                pass

        mine = {"env_vars": {"MINE": "kept"}, "worker_process_setup_hook": own_hook}
        ray.init(runtime_env=scaleprof.RayEnv(mine))
        source = open(__file__).read()
        os.remove(__file__)  # as on a node that does not share the driver's files
        print(ray.get([on(node, task).remote() for node in ("left", "right")]))
        trainers = [on(node, Trainer).remote() for node in ("left", "right")]
        server = on("left", Server).remote()
        ray.get([server.serve.remote(), *(trainer.step.remote() for trainer in trainers)])
        time.sleep(2)
        ray.shutdown()
        open(__file__, "w").write(source)
        """
    )
    assert (run.returncode, run.stdout) == (0, f"{[('kept', 'yes', set())] * 2}\n"), run.stderr
    assert "wrote scaleprof.json and scaleprof.html" in run.stderr
    assert cpu(run.line("# in a task")) == pytest.approx(0.8, rel=0.15)
    assert cpu(run.line("# in an actor")) == pytest.approx(1.2, rel=0.15)
    assert run.line("# resting")["wait_s"] >= 0.8
    assert run.line("# resting")["source"].strip() == "time.sleep(0.5)  # resting"
    profile = run.profile
    assert (profile["complete"], profile["command"][-1]) == (True, "script.py")
    roles = {process["role"] for process in profile["processes"]}
    assert sorted(role.partition(" on node ")[0] for role in roles) == [
        *["Ray worker"] * 2,
        "Server actor",
        *["Trainer actor"] * 2,
    ]
    others = [line for line in profile["lines"] if not line["is_user_code"]]
    parked_s = sum(line["parked_s"] for line in others)
    assert parked_s > 5
    assert sum(line["wait_s"] for line in others) - parked_s < 0.1 * parked_s
    wait_until(lambda: not collectors(cluster))


def test_credentials_and_private_files_stay_private(drive, write_script, tmp_path):
    write_script(
        script(SPIN, "def work(password='in-a-module'): spin(0.1)"), "private/module.py"
    ).parent.chmod(0o700)
    run = drive(
        """
        def task():
            sys.path.append(folder)
            __import__("module").work(password="in-the-script")

        os.umask(0o022)
        folder = os.path.abspath("private")
        sys.orig_argv.append("--token=" + "in-the-command")
        ray.init(runtime_env=scaleprof.RayEnv())
        ray.get(on("left", task).remote())
        ray.shutdown()
        """
    )
    assert run.profile["command"][-1] == "--token=***"
    sources = "".join(run.profile["sources"].values())
    assert ("work(password='***')" in sources, 'work(password="***")' in sources) == (True, True)
    assert (tmp_path / "scaleprof.json").stat().st_mode & 0o777 == 0o600


@pytest.mark.timing
def test_killed_workers_and_their_children_lose_nothing(drive):
    run = drive(
        """
        def doomed():
            end = time.thread_time() + 0.5
            while time.thread_time() < end: sum(range(3000))  # before SIGKILL
            signal.raise_signal(signal.SIGKILL)

        class Victim:
            def work(self, child):
                subprocess.run([sys.executable, child], check=True)
                end = time.thread_time() + 0.5
                while time.thread_time() < end: sum(range(3000))  # before ray.kill

        open("child.py", "w").write(open(__file__).read().partition("import os")[0] + "spin(0.3)")
        env = scaleprof.RayEnv(quiet=True)
        ray.init(runtime_env=env)
        ray.wait([on("right", doomed, max_retries=0).remote()])
        env.save("early.json")
        victim = on("right", Victim, runtime_env={"env_vars": {"OWN": "1"}}).remote()
        ray.get(victim.work.remote(os.path.abspath("child.py")))
        ray.kill(victim)
        sys.exit(7)
        """
    )
    assert run.returncode == 7, run.stderr
    assert "scaleprof:" not in run.stderr
    assert cpu(run.line("# before SIGKILL")) == pytest.approx(0.5, rel=0.2)
    assert cpu(run.line("# before ray.kill")) == pytest.approx(0.5, rel=0.2)
    assert cpu(run.line("# spinning", "child.py")) == pytest.approx(0.3, rel=0.2)
    early = json.loads((run.folder / "early.json").read_text())
    sources = [line["source"] for line in early["lines"] if line["is_user_code"]]
    assert not early["complete"]
    assert any("# before SIGKILL" in source for source in sources)
    assert not any("# before ray.kill" in source for source in sources)


def test_a_worker_without_scaleprof_runs_on_and_is_named_in_a_warning(drive, write_script):
    write_script("raise ModuleNotFoundError('no scaleprof here')", "absent/scaleprof.py")
    run = drive(
        """
        from ray.experimental.internal_kv import _internal_kv_list

        def task():
            spin(0.1)
            return "ran"

        ray.init(runtime_env=scaleprof.RayEnv(output="scaleprof.json"))
        lacking = {"env_vars": {"PYTHONPATH": os.path.abspath("absent")}}
        print(ray.get(on("right", task, runtime_env=lacking).remote()))
        print(ray.get(on("left", task).remote()))
        ray.shutdown()
        ray.init()
        print([key for key in _internal_kv_list("", namespace="scaleprof") if b"/out/" in key])
        """
    )
    assert (run.returncode, run.stdout) == (0, "ran\nran\n[]\n"), run.stderr
    assert "were not profiled: no scaleprof here." in run.profile["warnings"][0]
    assert run.stderr.count("scaleprof: wrote") == 1


@pytest.mark.timing
def test_workers_take_the_rate_and_sample_their_memory(drive):
    run = drive(
        """
        class Hoarder:
            def hoard(self):
                self.kept = [bytes(100_000) for _ in range(500)]  # hoarding
                spin(1.0)

        ray.init(runtime_env=scaleprof.RayEnv(memory=True, rate=50))
        ray.get(on("left", Hoarder).remote().hoard.remote())
        """
    )
    assert run.line("# hoarding")["memory_at_peak_bytes"] == pytest.approx(50e6, rel=0.25)
    assert run.line("# spinning")["samples"] == pytest.approx(50, rel=0.3)


@pytest.mark.timing
def test_a_gpu_that_both_nodes_of_one_host_watch_counts_once(drive, gpus, write_script):
    write_script(SPIN, "code/shipped.py")
    run = drive(
        f"""
        class Holder:
            def work(self):
                import shipped, standin_nvml
                standin_nvml.set_gpu(held_by=os.getpid())
                shipped.spin(0.3)
                time.sleep(2)  # on the GPU

        mine = {{"env_vars": {gpus({"utilization": 100})}, "working_dir": "code"}}
        ray.init(runtime_env=scaleprof.RayEnv(mine))
        holder = on("right", Holder, max_concurrency=2).remote()
        ray.get([on("left", spin).remote(0.01), holder.work.remote()])
        """
    )
    assert run.returncode == 0, run.stderr
    (device,) = run.profile["devices"]
    assert (device["id"], device["used_by_job"]) == ("nvidia:0", True)
    assert 250 * 2 < run.profile["energy_j"] < 250 * 1.05 * run.profile["elapsed_s"]
    assert run.line("# on the GPU")["devices"]["nvidia:0"]["utilization_pct"] > 95
    (shipped,) = [
        line
        for line in run.profile["lines"]
        if line["file"].endswith("shipped.py") and "# spinning" in line["source"]
    ]
    assert cpu(shipped) == pytest.approx(0.3, rel=0.2)


@pytest.mark.timing
def test_a_node_that_falls_silent_leaves_its_last_profile_and_harms_no_worker(drive, cluster):
    run = drive(
        """
        import scaleprof._ray.gather
        sys.path.append(os.environ["TESTS"])
        from test_ray import collectors

        env = scaleprof.RayEnv()
        ray.init(runtime_env=env)
        ray.get(on("left", spin).remote(0.3))
        env.save("early.json")
        for pid in collectors(os.environ):
            os.kill(pid, signal.SIGKILL)
        print(ray.get(on("left", lambda: spin(0.1) or "ran").remote()))
        scaleprof._ray.gather._LONGEST_WAIT_S = 2
        """
    )
    assert (run.returncode, run.stdout) == (0, "ran\n"), run.stderr
    assert not run.profile["complete"]
    assert "so its last part is missing" in run.profile["warnings"][0]
    assert cpu(run.line("# spinning")) > 0.24


def test_a_killed_driver_leaves_no_collector(drive, cluster):
    run = drive(
        """
        ray.init(runtime_env=scaleprof.RayEnv())
        print(ray.get(on("left", lambda: "SCALEPROF_LAUNCHER" in os.environ).remote()), flush=True)
        signal.raise_signal(signal.SIGKILL)
        """
    )
    assert run.stdout == "True\n"
    assert collectors(cluster)
    wait_until(lambda: not collectors(cluster), timeout_s=90)


@pytest.mark.timing
def test_a_cluster_that_the_driver_starts_is_read_before_it_ends(write_script, run_in_folder):
    source = """
        import ray_cluster
        ray.init(
            "local",
            runtime_env=scaleprof.RayEnv(),
            num_cpus=1,
            num_gpus=0,
            resources=ray_cluster.no_accelerators(),
            object_store_memory=ray_cluster.TINY_STORE,
            include_dashboard=False,
            _node_ip_address="127.0.0.1",
        )
        ray.get(ray.remote(spin).remote(0.3))
        raise KeyError("the driver's own")
        """
    write_script(script(PRELUDE, source))
    with offline() as environment:
        path = {"PYTHONPATH": TESTS}
        run = run_in_folder(sys.executable, "script.py", env=environment | path)
        wait_until(lambda: not collectors(environment))
    assert run.returncode == 1
    assert "the driver's own" in run.stderr
    assert cpu(run.line("# spinning")) == pytest.approx(0.3, rel=0.2)
    assert {process["role"] for process in run.profile["processes"]} == {"Ray worker"}


def test_mistakes_show_before_the_job_starts(write_script, run_in_folder):
    source = """
        for mistake in (
            lambda: scaleprof.RayEnv(output="no/out.json"),
            lambda: scaleprof.RayEnv(rate=0),
            scaleprof.RayEnv().save,
        ):
            try:
                mistake()
            except (ValueError, RuntimeError) as error:
                print(error)
        """
    run = run_in_folder(sys.executable, write_script(script(PRELUDE, source)))
    assert "cannot write no/out.json" in run.stdout
    assert "the rate 0 is not" in run.stdout
    assert "give this to ray.init" in run.stdout
    assert (run.stderr, sorted(os.listdir(run.folder))) == ("", ["script.py"])
