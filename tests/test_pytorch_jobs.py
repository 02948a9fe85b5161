"""Real DataLoaders and gloo ranks, healthy and faulty. Nothing listens beyond loopback."""

import importlib.util
import sys

import pytest
from helpers import SPIN, script

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")

# Steps and faults are sleeps where they can be, so that a busy machine changes little.
TRAINING = script(
    SPIN,
    """
    import os, sys
    import torch  # the import
    import torch.distributed as dist

    options = dict(word.split("=") for word in sys.argv[1:])

    class Samples(torch.utils.data.Dataset):
        def __len__(self): return 20
        def __getitem__(self, index):
            if "slow_data" in options: time.sleep(0.2)  # decoding
            return torch.ones(8)

    def train(rank):
        model = torch.nn.Linear(8, 1)
        if rank is not None:
            store = "file://" + os.path.abspath("store")
            dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
            model = torch.nn.parallel.DistributedDataParallel(model)
        loader = torch.utils.data.DataLoader(
            Samples(),
            num_workers=int(options.get("workers", 2)),
            multiprocessing_context=options.get("start"),
            persistent_workers="persistent" in options,
        )
        for epoch in range(int(options.get("epochs", 2))):
            for batch in loader:  # loading
                loss = model(batch).sum()
                time.sleep(float(options.get("step", 0.02)))
                if rank == 1 and "slow_rank" in options: time.sleep(0.1)  # lagging
                loss.backward()  # backward
            if rank == 1 and "slow_rank" in options: spin(1.5)
            if rank is not None: dist.barrier()  # barrier
        if rank is not None: dist.destroy_process_group()

    if __name__ == "__main__":
        if "spawn_ranks" in options: torch.multiprocessing.spawn(train, nprocs=2)
        else: train(int(os.environ["RANK"]) if "RANK" in os.environ else None)
    """,
)
ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",  # a TCP store listens on every interface
}


@pytest.fixture
def train(scaleprof, write_script, tmp_path):
    write_script(TRAINING)
    torchrun = [
        *("--", sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"),
        *("--rdzv-backend=c10d", "--rdzv-conf=store_type=file", "--local-addr=127.0.0.1"),
        f"--rdzv-endpoint={tmp_path / 'rendezvous'}",
    ]

    def run(*options, has_ranks=False):
        done = scaleprof(*(torchrun if has_ranks else []), "script.py", *options, env=ENVIRONMENT)
        assert done.returncode == 0, done.stderr
        return done

    return run


def findings(run):
    """With each line as the comment that marks it."""

    def marker(place):
        return place and TRAINING.split("\n")[place["line"] - 1].partition("# ")[2]

    return [(each["kind"], marker(each), marker(each["cause"])) for each in run.profile["findings"]]


@pytest.mark.parametrize(
    "options", [["epochs=2"], ["epochs=1", "workers=0"], ["start=spawn", "persistent=1"]]
)
def test_slow_data_is_joined_to_the_loop_that_waits(train, options):
    run = train("slow_data=1", *options)
    assert findings(run) == [("loader_wait", "loading", "decoding")]
    assert "% of the loop" in run.stderr.split("Hottest")[0]
    assert "# the import" not in run.stderr.split("Imports")[0]


def test_workers_that_are_spawned_once_are_no_fault(train):
    assert findings(train("start=spawn", "persistent=1", "workers=1", "step=0.1")) == []


def test_a_healthy_job_under_torchrun(train):
    run = train("step=0.1", has_ranks=True)
    assert findings(run) == []
    processes = run.profile["processes"]
    assert processes[0]["role"] == "torchrun agent"
    assert sorted(each["rank"] for each in processes if each["rank"] is not None) == [0, 1]
    owners = [each["owner_rank"] for each in processes if each["role"] == "DataLoader worker"]
    assert sorted(owners) == [0] * 4 + [1] * 4
    assert "torchrun agent" not in run.stderr.split("Longest waits")[1].split("\n\n")[0]


@pytest.mark.timing
@pytest.mark.parametrize("starter", ["torchrun", "spawn"])
def test_a_rank_that_sleeps_and_computes_holds_up_the_other(train, starter):
    options = ["spawn_ranks=1", "workers=0"] if starter == "spawn" else []
    run = train("slow_rank=1", *options, has_ranks=starter == "torchrun")
    assert sorted(findings(run)) == [
        ("straggler", "backward", "lagging"),
        ("straggler", "barrier", "spinning"),
    ]
    for finding in run.profile["findings"]:
        assert finding["text"].startswith("rank 0 waits at script.py:")
        assert " for rank 1, " in finding["text"]
    assert run.line("# backward")["waits_s"]["collective"] > 2
