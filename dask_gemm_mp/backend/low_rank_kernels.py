"""The two kernels that the core asks of low rank, and the slot where they plug in.

The core never imports `lowrank`. It handles factored tiles as `FactoredTile`, and calls the kernels
here for work that makes new factors. ``dask_gemm_mp/__init__.py`` fills the slot. Python runs that
file before any module of the package, so every process that runs a task has them.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from dask_gemm_mp.backend.method import Step
from dask_gemm_mp.backend.sums import Finish, Sums, Totals
from dask_gemm_mp.tile import Tile
from dask_gemm_mp.tile.block import Index


class LowRankKernels(NamedTuple):
    #: This is `Method.run` for products in which a tile is held as factors.
    multiply: Callable[[Sequence[Step], Sums, float], None]
    #: ``compress_result(spec, totals, with_addend)`` gives a smaller tile, or None for zero, at
    #: each position that has one. `with_addend` has the positions whose total includes βC.
    compress_result: Callable[[Finish, Totals, set[Index]], Mapping[Index, Tile | None]]


_kernels: LowRankKernels


def register(kernels: LowRankKernels) -> None:
    """Fill the slot."""
    global _kernels
    _kernels = kernels


def get() -> LowRankKernels:
    """Give the kernels that were registered."""
    return _kernels
