"""A process's rank, from the variables of its starters."""

import pytest

from scaleprof._ranks import Rank, rank_in

SRUN = "SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=8 SLURM_PROCID=5 SLURM_LOCALID=1"


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (f"PMI_RANK=5 PMI_SIZE=8 {SRUN}", Rank(5, 1, 8)),
        (f"RANK=5 WORLD_SIZE=8 {SRUN}", Rank(5, 1, 8)),
        (f"RANK=5 LOCAL_RANK=3 {SRUN}", Rank(5, 3, None)),
        (f"PMI_RANK=4 PMI_SIZE=8 {SRUN}", Rank(4, None, 8)),
        (f"PMI_RANK=5 PMI_SIZE=32 {SRUN}", Rank(5, None, 32)),
        ("PMI_RANK=5 PMI_LOCAL_RANK=0 PMI_SIZE=8", Rank(5, 0, 8)),
        ("PMI_RANK=5 PALS_RANKID=5 PALS_LOCAL_RANKID=1", Rank(5, 1, None)),
        ("JSM_NAMESPACE_RANK=7 JSM_NAMESPACE_LOCAL_RANK=1 JSM_NAMESPACE_SIZE=12", Rank(7, 1, 12)),
    ],
)
def test_the_local_rank_comes_from_any_starter_that_agrees_on_the_rank(variables, expected):
    assert rank_in(dict(word.split("=") for word in variables.split())) == expected
