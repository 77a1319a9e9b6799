"""What mpiexec and srun tell a process about its job. Asking MPI itself would start it."""

from __future__ import annotations

import os

import click

_RANK_VARIABLES = ("PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_RANK", "SLURM_PROCID")
#: Slurm sets this only under srun. SLURM_NTASKS would not do: a batch script has it, yet runs once.
_SRUN_SIZE = "SLURM_STEP_NUM_TASKS"
_SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", _SRUN_SIZE)


class SeveralRanks(click.UsageError):
    """Each rank of a job was about to start a cluster of its own."""


def is_first_rank() -> bool:
    """Whether this process is rank 0, or in no job at all."""
    for name in _RANK_VARIABLES:
        if name in os.environ:
            return os.environ[name] == "0"
    return True


def refuse_several_ranks() -> None:
    """Raise if a launcher has started this command more than once."""
    for name in _SIZE_VARIABLES:
        size = os.environ.get(name, "")
        # Only the first task of `srun --pty` runs the user's shell.
        in_shell = name == _SRUN_SIZE and "SLURM_PTY_PORT" in os.environ
        if size.isdecimal() and int(size) > 1 and not in_shell:
            raise SeveralRanks(
                f"each of this job's {size} ranks would start its own cluster; add --mpi to make "
                f"one cluster of them, or unset {name} if they are meant to work apart"
            )
