"""Real PyTorch with two gloo ranks, around torchrun and inside it."""

import importlib.util
import json
import os
import signal
import subprocess
import sys

import pytest
from conftest import SCALEPROF, Run
from helpers import SPIN, cpu, script, wait_until
from sockets import family_of, listening_addresses

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs torch")

TRAIN = script(
    SPIN,
    """
    import os, sys
    import torch
    import torch.distributed as dist

    dist.init_process_group(
        "gloo", f"file://{os.getcwd()}/group", rank=int(os.environ["RANK"]), world_size=2
    )
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
    open(f"ready{dist.get_rank()}", "w").close()
    while not os.path.exists("go"):
        time.sleep(0.01)
    for step in range(3):
        spin(0.5 if dist.get_rank() == 1 else 0.1)
        model(torch.ones(4, 8)).sum().backward()  # stepping
    if "fail" in sys.argv:
        os._exit(3) if dist.get_rank() == 1 else time.sleep(100)
    os.write(1, f"rank {dist.get_rank()} of {dist.get_world_size()}\\n".encode())
    dist.destroy_process_group()
    """,
)

# PyTorch's TCP store listens on all addresses whatever it is told, so the ranks meet in files.
ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
TORCHRUN = [
    *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"),
    *("--master-addr=127.0.0.1", "--local-addr=127.0.0.1"),
    *("--rdzv-backend=c10d", "--rdzv-conf=store_type=file", "--rdzv-endpoint=rendezvous"),
]


@pytest.fixture
def train(write_script, tmp_path):
    def run(*command):
        write_script(TRAIN)
        environment = {**os.environ, **ON_LOOPBACK, "TMPDIR": str(tmp_path)}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, cwd=tmp_path, env=environment, **pipes) as job:
            try:
                wait_until(lambda: len([*tmp_path.glob("ready?")]) == 2 or job.poll(), 120)
                addresses = listening_addresses(family_of(job.pid))
                (tmp_path / "go").touch()
                output = job.communicate(timeout=120)
            finally:
                job.terminate()
        assert addresses, output
        assert all(address.is_loopback for address in addresses)
        return Run(job.returncode, *output, tmp_path)

    return run


def assert_both_ranks_are_there(run):
    profile = run.profile
    spun_s = {0: 0.0, 1: 0.0}
    for cost in profile["stack_costs"]:
        frame = profile["frames"][profile["stacks"][cost["stack"]]["frame"]]
        if (frame["file"], frame["line"]) == (str(run.folder / "script.py"), 6):
            spun_s[profile["processes"][profile["threads"][cost["thread"]]["process"]]["rank"]] += (
                cpu(cost)
            )
    assert spun_s == pytest.approx({0: 0.3, 1: 1.5}, rel=0.25)
    assert cpu(run.line("# spinning")) == pytest.approx(1.8, rel=0.15)
    assert run.line("# stepping")["wait_s"] > 0.4  # rank 0 waits for rank 1


@pytest.mark.timing
def test_one_launcher_around_torchrun(train, tmp_path):
    run = train(*SCALEPROF, "--", *TORCHRUN, "script.py")
    assert run.returncode == 0, run.stderr
    assert sorted(run.stdout.splitlines()) == ["rank 0 of 2", "rank 1 of 2"]
    assert [path.name for path in tmp_path.glob("scaleprof*.json")] == ["scaleprof.json"]
    assert_both_ranks_are_there(run)


@pytest.mark.timing
def test_a_launcher_for_each_rank_and_then_merge(train, scaleprof):
    run = train(*TORCHRUN, "-m", "scaleprof", "script.py")
    assert run.returncode == 0, run.stderr
    assert sorted(run.stdout.splitlines()) == ["rank 0 of 2", "rank 1 of 2"]
    merge = scaleprof(
        "merge", "scaleprof.rank0.json", "scaleprof.rank1.json", "-o", "scaleprof.json"
    )
    assert (merge.returncode, run.profile["exit_code"]) == (0, 0)
    assert_both_ranks_are_there(run)


@pytest.mark.timing
def test_when_a_rank_fails_every_rank_leaves_its_profile(train, scaleprof, tmp_path):
    run = train(*TORCHRUN, "-m", "scaleprof", "-o", "out.json", "script.py", "fail")
    assert run.returncode == 1
    names = ["out.rank0.json", "out.rank1.json"]
    parts = [json.loads((tmp_path / name).read_text()) for name in names]
    assert [part["exit_code"] for part in parts] == [-signal.SIGTERM, 3]
    scaleprof("merge", *names, "-o", "scaleprof.json")
    assert (run.profile["exit_code"], run.profile["complete"]) == (3, True)
    assert_both_ranks_are_there(run)
