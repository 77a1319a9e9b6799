"""The memory plan of a Cholesky factorization: which tile rows of L are made together.

A task reads all that exists of one *band* of a worker's rows, and one further row. A factor that
fits has one band on each worker. In a larger one, bands are finished in turn, and Dask spills them.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dask_gemm_mp.backend.machine import Machine
from dask_gemm_mp.display.text import size
from dask_gemm_mp.tile.placement import Axis
from dask_gemm_mp.tile.table import TileTable

#: The dense tiles that a thread has in hand while it sums, compresses or factors one.
_TILES_IN_HAND = 6
#: Under ``tol``, a row of L is expected to take at most this many times the bytes of K's.
_GROWTH = 3
#: Under ``tol``, Numba and the buffers of compression take about these bytes of a worker.
_COMPRESSOR = 10**8


class Bands(NamedTuple):
    rows: Axis  #: Its groups are the bands, and its lines their owners.
    room: float  #: The bytes of L that one task may read.
    holds_dense: bool  #: Whether a dense float64 factor stays within that.


def plan_bands(
    half: TileTable, itemsize: int | None, owners: int, machine: Machine, spills: bool
) -> Bands:
    """Deal out the rows of L for K's lower `half`. L is dense if it has an `itemsize`."""
    memory = machine.memory and max(machine.memory - (0 if itemsize else _COMPRESSOR), 10**6)
    spare = replace(machine, memory=memory).spare_memory or math.inf
    tiles = np.array(half.chunks[0])
    dense, diagonal, own = 8 * tiles * np.cumsum(tiles), 8 * tiles**2, half.bytes.sum(1)
    least = dense * itemsize // 8 if itemsize else diagonal
    expected = least if itemsize else np.minimum(dense, _GROWTH * own)
    scratch = _TILES_IN_HAND * min(machine.threads, 4) * diagonal.max()
    if spills:
        # Half of the memory is for the rows that are fetched, sent and read back meanwhile.
        needed, room = scratch + 4 * least.max(), (spare - scratch) / 2
    else:
        needed = scratch + own.sum() + least.sum()
        room = spare - scratch - own.sum() - diagonal.sum() + least.max()
    if needed > spare:
        side = 2 ** int(math.log2(max(tiles.max() * spare / needed, 1)))
        remedy = f"smaller tiles, such as chunks={side}" if spills else "a cluster, which can spill"
        raise MemoryError(
            f"a Cholesky factorization of order {tiles.sum():,} in tiles of {tiles.max()} needs "
            f"{size(needed)} of memory at once, but a worker can spare {size(int(spare))} of its "
            f"{size(machine.memory or 0)}; use {remedy}, a K stored with tol, or more memory"
        )
    # A band may pass its share by one row, and a task reads another beside it.
    share = max(room - 2 * expected.max(), 1) if spills else math.inf
    # Later rows are more work, so the order of the owners turns at each end.
    owner_of = np.resize(np.r_[:owners, owners - 1 : -1 : -1], len(tiles))[::-1]
    bands: dict[tuple[int, ...], int] = {}
    for owner in np.unique(owner_of).tolist():
        rows = np.flatnonzero(owner_of == owner)
        numbers = (np.cumsum(expected[rows]) - expected[rows]) // share
        bands |= {tuple(rows[numbers == n].tolist()): owner for n in np.unique(numbers)}
    axis = Axis(half.chunks[0], tuple(bands), tuple(bands.values()))
    return Bands(axis, room, axis.total(dense).max() + dense.max() <= room)
