"""Finding a node's GPUs, and dealing them to its workers."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import TYPE_CHECKING

from dask_gemm_mp.launch import gpu_probe, mpi_transport
from dask_gemm_mp.tile import devices

if TYPE_CHECKING:
    from dask_gemm_mp.launch.ranks import Job, Node

INSTALL_HINT = "install dask-gemm-mp[cuda12] or dask-gemm-mp[cuda13], to match the CUDA driver"
#: Plans keep their tiles within this share of a GPU, and leave the rest to the running task.
_TILE_SHARE = 0.6


@dataclass(frozen=True)
class Gpus:
    """The GPUs that CuPy can use in one process, or the reason why there are none."""

    count: int
    amd: bool = False
    memory: int = 0  #: The bytes of the smallest GPU.
    #: The PCI bus id of each ordinal. Unlike ordinals, these are the same in all of a node's ranks.
    bus_ids: tuple[str, ...] = ()
    reason: str = "CuPy finds no device"
    broken: bool = False  #: Whether CuPy failed, and not for lack of a GPU or its driver.

    def require(self) -> None:
        """Raise RuntimeError if there are none."""
        if not self.count:
            raise RuntimeError(
                f"device='gpu' needs a usable GPU, but {self.reason}; use device='cpu' or 'auto'"
            )

    def check(self) -> None:
        """Raise RuntimeError if it is not known whether there are any."""
        if self.broken:
            raise RuntimeError(f"{self.reason}; mend that, or use device='cpu'")

    @property
    def spill_limit(self) -> int:
        """The bytes of tiles past which a worker that has one of them to itself must spill."""
        return int(_TILE_SHARE * self.memory)


_NO_CUPY = Gpus(0, reason=f"CuPy is missing ({INSTALL_HINT}, or CuPy's ROCm build for AMD)")


def find_gpus() -> Gpus:
    """Ask CuPy in a child process, which leaves this one without a runtime. Raise if it is broken.

    This waits for as long as it takes, as an import from a shared file system can take minutes.
    """
    if find_spec("cupy") is None:
        return _NO_CUPY
    probe = subprocess.run(
        [sys.executable, "-P", gpu_probe.__file__],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    if probe.returncode:
        last_line = probe.stderr.strip().rpartition("\n")[2] or f"status {probe.returncode}"
        gpus = Gpus(0, reason=f"CuPy failed ({last_line})", broken=True)
    else:
        gpus = Gpus(**json.loads(probe.stdout.splitlines()[-1]))
    gpus.check()
    return gpus


def _find_own_gpus() -> Gpus:
    """Ask CuPy in this process, where MPI may have started the runtime already."""
    if find_spec("cupy") is None:
        return _NO_CUPY
    gpus = Gpus(**gpu_probe.probe())
    bus_ids = []
    for ordinal in range(gpus.count):
        bus_ids.append(devices.library("gpu").cuda.runtime.deviceGetPCIBusId(ordinal))
    return replace(gpus, bus_ids=tuple(bus_ids))


def gather_gpus(job: Job, node: Node, device: str) -> dict[int, Gpus]:
    """Find the GPUs that each worker of a job can see, by its rank. All ranks must call this."""
    own = None
    if job.rank in node.workers and device in ("gpu", "auto"):
        own = _find_own_gpus()
    return {rank: gpus for rank, gpus in enumerate(job.comm.allgather(own)) if gpus}


def take_gpu(job: Job, node: Node, device: str, seen: Mapping[int, Gpus]) -> int | None:
    """Give this rank one of the GPUs `seen`, and return its share of the memory in bytes.

    It returns None if the rank gets no GPU.
    """
    own = seen.get(job.rank)
    if own is None:
        return None
    own.check()
    if device == "gpu":
        own.require()
    if not own.count:
        if any(gpus.count for gpus in seen.values()):
            raise RuntimeError(
                f"other workers have a GPU, but here {own.reason}; "
                "give each worker one, or use device='cpu'"
            )
        return None
    dealt = deal_gpus({rank: seen[rank] for rank in node.workers if rank in seen})
    bus_id = dealt[job.rank]
    devices.assign_gpu(own.bus_ids.index(bus_id))
    if job.link is not None:
        job.link.gpu_aware = mpi_transport.is_gpu_aware(job.mpi, own.amd)
    workers_on_gpu = list(dealt.values()).count(bus_id)
    return own.memory // workers_on_gpu


def deal_gpus(seen: Mapping[int, Gpus]) -> dict[int, str]:
    """Give each of a node's workers the bus id of the least used GPU that it can see."""
    dealt: dict[int, str] = {}
    # Ranks with the least choice go first.
    for rank in sorted(seen, key=lambda rank: (seen[rank].count, rank)):
        if seen[rank].count:
            users = Counter(dealt.values())
            dealt[rank] = min(seen[rank].bus_ids, key=users.__getitem__)
    return dealt
