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
    ("PMI_RANK", "MPI_LOCALRANKID", "PMI_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_LOCAL_RANK", "MV2_COMM_WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_LOCALID", "SLURM_NTASKS"),
    ("PMIX_RANK", "", ""),
)


def rank_in(environment: Mapping[str, str]) -> Rank | None:
    for names in _VARIABLES:
        number, on_host, size = (_whole_number(environment.get(name, "")) for name in names)
        if number is not None:
            return Rank(number, on_host, size)
    return None


def _whole_number(text: str) -> int | None:
    text = text.strip()
    return int(text) if text.isascii() and text.isdigit() and len(text) < 10 else None
