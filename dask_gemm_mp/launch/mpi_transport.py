"""Whether a job's tiles can go over MPI, and whether its MPI takes device memory."""

from __future__ import annotations

import ctypes
import logging
import os
import re
import uuid
from collections.abc import Mapping
from functools import partial
from typing import Any

import dask

from dask_gemm_mp.launch.ranks import FIRST_WORKER_RANK, Job
from dask_gemm_mp.transport import mpi_comm
from dask_gemm_mp.transport.mpi_link import Link

logger = logging.getLogger(__name__)

#: With this at 1, Cray's MPI takes device memory.
CRAY_GPU_SUPPORT = "MPICH_GPU_SUPPORT_ENABLED"
# Extensions of MPICH and Open MPI, which mpi4py does not bind. Each has its own name for AMD's.
_AMD_QUERIES = ("MPIX_Query_hip_support", "MPIX_Query_rocm_support")
_NVIDIA_QUERIES = ("MPIX_Query_cuda_support",)


def choose_protocols(job: Job, extra: Mapping[str, Any]) -> tuple[str | None, str | None]:
    """Choose the protocols of the scheduler and of the workers. All ranks must call this.

    None stands for the default. If the workers are to use MPI, this also sets up `job.link`.
    """
    asked = extra.get("protocol")
    wants_mpi = asked in (None, mpi_comm.SCHEME, f"{mpi_comm.SCHEME}://")
    answers = job.comm.allgather((wants_mpi, _find_obstacle(job.mpi, extra), uuid.uuid4().hex))
    wishes, obstacles, random_names = zip(*answers, strict=True)
    if not wants_mpi:
        return asked, asked
    if not all(wishes):
        return None, None
    if obstacle := next(filter(None, obstacles), None):
        if job.rank == job.client_rank:
            logger.warning("dask-gemm-mp: tiles go over TCP and not MPI, because %s", obstacle)
        return None, None
    comm = job.comm.Dup()
    job_name = random_names[0]
    if job.rank >= FIRST_WORKER_RANK:
        job.link = Link(comm, job_name, partial(job.abort_on_error, "move tiles over MPI"))
    mpi_comm.register(job.link)
    return None, mpi_comm.SCHEME


def _find_obstacle(mpi: Any, extra: Mapping[str, Any]) -> str | None:
    """Say why this rank cannot send tiles over MPI, or return None if it can."""
    level = mpi.Query_thread()
    if level < mpi.THREAD_FUNNELED:
        return "this MPI allows no threads beside its own (MPI_THREAD_SINGLE)"
    if level == mpi.THREAD_FUNNELED and not mpi.Is_thread_main():
        return "this MPI serves only the thread that initialised it (MPI_THREAD_FUNNELED)"
    if extra.get("security") or dask.config.get("distributed.comm.require-encryption"):
        return "MPI would not encrypt them"
    return None


def is_gpu_aware(mpi: Any, amd: bool) -> bool:
    """Return whether this MPI takes device memory: AMD's if `amd`, and otherwise NVIDIA's."""
    if (setting := dask.config.get("gemm-mp.gpu-aware-mpi", None)) is not None:
        return bool(setting)
    if CRAY_GPU_SUPPORT in os.environ:
        return os.environ[CRAY_GPU_SUPPORT] == "1"
    # Before version 5, Open MPI tells how it was compiled, even if its support is switched off.
    if re.match(r"Open MPI v[1-4]\.", mpi.Get_library_version()):
        return False
    library = ctypes.CDLL(mpi.__file__)  # A look-up also searches the MPI that it is linked to.
    queries = _AMD_QUERIES if amd else _NVIDIA_QUERIES
    return any(getattr(library, name)() for name in queries if hasattr(library, name))
