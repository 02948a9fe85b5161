"""A process's place in a distributed job, as its starter's variables tell it."""

from collections.abc import Mapping
from typing import NamedTuple


class Rank(NamedTuple):
    number: int
    on_host: int | None
    world_size: int | None


# The innermost starter comes first: torchrun may itself be one task of Slurm or MPI.
_VARIABLES = (
    ("RANK", "LOCAL_RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_LOCAL_RANK", "MV2_COMM_WORLD_SIZE"),
    ("PMI_RANK", "MPI_LOCALRANKID", "PMI_SIZE"),
    ("PALS_RANKID", "PALS_LOCAL_RANKID", ""),
    ("JSM_NAMESPACE_RANK", "JSM_NAMESPACE_LOCAL_RANK", "JSM_NAMESPACE_SIZE"),
    ("SLURM_PROCID", "SLURM_LOCALID", "SLURM_STEP_NUM_TASKS"),
    ("PMIX_RANK", "", ""),
)


def rank_in(environment: Mapping[str, str]) -> Rank | None:
    ranks = ranks_in(environment)
    if not ranks:
        return None
    # Starters describe one process side by side: `srun --mpi=pmi2` sets no local rank of PMI's.
    first = ranks[0]
    for rank in ranks:
        sizes = {first.world_size, rank.world_size} - {None}
        if rank.number == first.number and rank.on_host is not None and len(sizes) < 2:
            return first._replace(on_host=rank.on_host)
    return first


def ranks_in(environment: Mapping[str, str]) -> list[Rank]:
    """What each starter says, innermost first."""
    ranks = []
    for names in _VARIABLES:
        number, on_host, size = (whole_number(environment.get(name, "")) for name in names)
        if number is None:
            continue
        if names[0] == "PMI_RANK" and on_host is None:
            on_host = whole_number(environment.get("PMI_LOCAL_RANK", ""))  # Cray's
        if names[0] == "SLURM_PROCID":
            if number == 0 and not _is_started_by_srun(environment):
                continue
            size = size or whole_number(environment.get("SLURM_NTASKS", ""))
        ranks.append(Rank(number, on_host, size))
    return ranks


def _is_started_by_srun(environment: Mapping[str, str]) -> bool:
    """The script of sbatch and the shell of salloc are task 0 too, of no step or a reserved one."""
    step = environment.get("SLURM_STEP_ID") or environment.get("SLURM_STEPID")
    if step is None:
        return "SLURM_STEP_NUM_TASKS" in environment
    return whole_number(step) is not None  # the reserved ones are just under 2**32


def whole_number(text: str) -> int | None:
    text = text.strip()
    return int(text) if text.isascii() and text.isdigit() and len(text) < 10 else None
