"""Launchers that run at once keep their files apart."""

import json
import os
import platform
import subprocess
import sys

import pytest
from conftest import SCALEPROF
from helpers import assert_refused, wait_until

from scaleprof._output_names import filled_in, kept_apart
from scaleprof._outputs import Output

HOST = platform.node()
SBATCH = "SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NTASKS=8"
SRUN = "SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=4 SLURM_NTASKS=8"


def variables(text):
    return dict(word.split("=") for word in text.split())


@pytest.mark.parametrize(
    ("name", "environment", "command", "expected"),
    [
        ("out.json", "", "train.py", "out.json"),
        ("out.json", "RANK=3 WORLD_SIZE=4", "", "out.rank3.json"),
        ("out.json", "RANK=0 WORLD_SIZE=4", "", "out.rank0.json"),
        ("out.json", "RANK=0 WORLD_SIZE=1 GROUP_RANK=0 GROUP_WORLD_SIZE=1", "", "out.json"),
        ("out.speedscope.json", "RANK=3 WORLD_SIZE=4", "", "out.rank3.speedscope.json"),
        ("a.b.PB.GZ", "RANK=3 WORLD_SIZE=4", "", "a.b.rank3.PB.GZ"),
        ("out.trace.json.gz", "RANK=3 WORLD_SIZE=4", "", "out.rank3.trace.json.gz"),
        ("trace.json", "RANK=3 WORLD_SIZE=4", "", "trace.rank3.json"),
        ("scaleprof.json.gz", "SLURM_ARRAY_TASK_ID=7", "", "scaleprof.task7.json.gz"),
        ("out.json", "RANK=gold", "", "out.json"),
        ("out.json", "OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=4", "", "out.rank2.json"),
        ("out.json", f"PMI_RANK=5 PMI_SIZE=8 {SRUN} SLURM_PROCID=1", "", "out.rank5.json"),
        ("out.json", "PMIX_RANK=0", "", "out.rank0.json"),
        ("out.json", SBATCH, "", "out.json"),
        ("out.json", f"{SBATCH} SLURM_STEP_ID=4294967290", "", "out.json"),
        ("out.json", f"{SBATCH} {SRUN}", "", "out.rank0.json"),
        ("out.json", f"{SBATCH} {SRUN} SLURM_STEP_NUM_TASKS=1 PMIX_RANK=0", "", "out.json"),
        ("out.json", f"{SRUN} SLURM_PROCID=2 RANK=0 WORLD_SIZE=1", "", "out.rank2.json"),
        ("out.json", f"{SRUN} SLURM_PROCID=1", "-- torchrun --nnodes 4", "out.rank1.json"),
        ("out.json", "", "-- torchrun --nnodes 2 --node-rank 0", "out.node0.json"),
        ("out.json", "", "-- torchrun --nnodes=2 --node_rank=1", "out.node1.json"),
        ("out.json", "", "-- torchrun --nnodes 1 --node-rank 0", "out.json"),
        ("out.json", "", "-- torchrun --nnodes 1:4", f"out.{HOST}.json"),
        ("out.json", "PET_NODE_RANK=2", "-- torchrun", "out.node2.json"),
        ("{host}.json", "GROUP_RANK=1", "", f"{HOST}.json"),
        ("{host}.json", "RANK=3 WORLD_SIZE=4", "", f"{HOST}.rank3.json"),
        ("{rank}.json", "RANK=3 WORLD_SIZE=4", "", "3.json"),
        ("{rank}.json", "", "", "0.json"),
        ("{rank}.json", "", "--nnodes 2", f"0.{HOST}.json"),
        pytest.param("{pid}.json", "RANK=3 WORLD_SIZE=4", "", f"{os.getpid()}.json", id="pid"),
        ("a{}b{.json", "", "", "a{}b{.json"),
        ("scaleprof.html", "SLURM_ARRAY_TASK_ID=7", "", "scaleprof.task7.html"),
        ("out7.html", "SLURM_ARRAY_TASK_ID=7", "", "out7.html"),
        ("a.json", "RANK=1 TORCHELASTIC_RESTART_COUNT=2", "", "a.rank1.restart2.json"),
    ],
)
def test_a_launcher_is_named_by_its_place(name, environment, command, expected):
    place = variables(environment), command.split()
    assert filled_in(kept_apart(name, *place), *place) == expected


def test_a_rank_adds_its_number_to_the_default_names(profile_source, tmp_path):
    run = profile_source("", env=variables("RANK=3 WORLD_SIZE=4"))
    assert "wrote scaleprof.rank3.json and scaleprof.rank3.html" in run.stderr
    assert not (tmp_path / "scaleprof.json").exists()


def test_a_folder_with_a_placeholder_is_made(profile_source, tmp_path):
    profile_source("", "-o", "runs/{host}/{rank}.json", env=variables("RANK=3 WORLD_SIZE=4"))
    assert (tmp_path / "runs" / HOST / "3.json").exists()


def test_an_unknown_placeholder_is_refused(profile_source):
    assert_refused(profile_source("print('ran')", "-o", "{node}.json"), "{node}", "{host}")


def test_runs_that_know_nothing_of_each_other_lose_no_profile(write_script, tmp_path):
    write_script("import sys; open(sys.argv[1], 'w').close(); sys.stdin.read()")
    (tmp_path / "out.json").write_text("from yesterday")
    reader, writer = os.pipe()
    command = [*SCALEPROF, "-o", "out.json", "script.py"]
    launchers = [
        subprocess.Popen([*command, name], cwd=tmp_path, stdin=reader, stderr=subprocess.PIPE)
        for name in "abc"
    ]
    os.close(reader)
    try:
        wait_until(lambda: all((tmp_path / name).exists() for name in "abc"), timeout_s=60)
    finally:
        os.close(writer)  # they all end at once
    told = [each.communicate()[1].decode().rpartition("wrote ")[2].strip() for each in launchers]
    assert [json.loads((tmp_path / name).read_text())["command"][-1] for name in told] == [*"abc"]
    assert "out.json" in told
    assert not list(tmp_path.glob(".scaleprof*"))


def test_a_writer_replaces_its_own_file_but_not_a_newer_one(tmp_path):
    path = tmp_path / "out.json"
    first = Output(str(path))
    first.replace_with(b"checkpoint 1")
    first.replace_with(b"checkpoint 2")
    Output(str(path)).replace_with(b"a later run")
    first.replace_with(b"final")
    assert {each.name: each.read_text() for each in tmp_path.iterdir()} == {
        "out.json": "a later run",
        f"out.{HOST}-{os.getpid()}.json": "final",
    }


@pytest.mark.skipif(sys.platform == "win32", reason="needs flock")
def test_a_log_that_is_still_growing_is_not_replaced(tmp_path):
    first = Output(str(tmp_path / "log.csv"), (".csv",))
    first.replace_with(b"first", will_grow=True)
    second = Output(str(tmp_path / "log.csv"), (".csv",))
    second.replace_with(b"second", will_grow=True)
    assert sorted(each.read_text() for each in tmp_path.iterdir()) == ["first", "second"]
