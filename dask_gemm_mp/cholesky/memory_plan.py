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
from dask_gemm_mp.tile.placement import Axis, Ints
from dask_gemm_mp.tile.table import TileTable

#: The dense tiles that a thread has in hand while it sums, compresses or factors one.
_TILES_IN_HAND = 6
#: Under ``tol``, a row of L is expected to take at most this many times the bytes of K's.
_GROWTH = 3
#: Under ``tol``, Numba and the buffers of compression take about these bytes of a worker.
_COMPRESSOR = 10**8


class Bands(NamedTuple):
    """The bands of tile rows, and the memory that the plan leaves for them."""

    rows: Axis  #: Its groups are the bands, and its lines their owners.
    room: float  #: The bytes of L that one task may read.
    holds_dense: bool  #: Whether a dense float64 factor stays within that.


def plan_bands(
    half: TileTable, itemsize: int | None, owners: int, machine: Machine, spills: bool
) -> Bands:
    """Deal out the rows of L for K's lower `half`, or raise `MemoryError` if they cannot fit.

    `itemsize` is that of a dense L, or None under ``tol``. `spills` says whether there are workers
    that can move rows to disk.
    """
    spare = _find_spare_memory(machine, compresses=itemsize is None)

    # These are bytes for each tile row: of H, of a dense float64 L, and of its diagonal tile.
    tiles = np.array(half.chunks[0])
    input_bytes = half.bytes.sum(1)
    dense_bytes = 8 * tiles * np.cumsum(tiles)
    diagonal_bytes = 8 * tiles**2
    if itemsize is None:
        least_bytes = diagonal_bytes
        expected_bytes = np.minimum(dense_bytes, _GROWTH * input_bytes)
    else:
        least_bytes = dense_bytes * itemsize // 8
        expected_bytes = least_bytes

    scratch = _TILES_IN_HAND * min(machine.threads, 4) * diagonal_bytes.max()
    if spills:
        needed = scratch + 4 * least_bytes.max()
        # Half of the memory is for the rows that are fetched, sent and read back meanwhile.
        room = (spare - scratch) / 2
        # A band may pass its share by one row, and a task reads another beside it.
        band_bytes = max(room - 2 * expected_bytes.max(), 1)
    else:
        needed = scratch + input_bytes.sum() + least_bytes.sum()
        room = spare - scratch - input_bytes.sum() - diagonal_bytes.sum() + least_bytes.max()
        band_bytes = math.inf
    if needed > spare:
        raise _explain_shortage(tiles, needed, spare, machine, spills)

    owner_of = _choose_owners(len(tiles), owners, compressed=half.factors is not None)
    rows = _cut_bands(half.chunks[0], owner_of, expected_bytes, band_bytes)
    holds_dense = rows.total(dense_bytes).max() + dense_bytes.max() <= room
    return Bands(rows, room, holds_dense)


def _find_spare_memory(machine: Machine, compresses: bool) -> float:
    """The bytes that the plan may use on a worker, which are infinite if it has no limit."""
    if machine.memory:
        reserved = _COMPRESSOR if compresses else 0
        machine = replace(machine, memory=max(machine.memory - reserved, 10**6))
    return machine.spare_memory or math.inf


def _choose_owners(count: int, owners: int, compressed: bool) -> Ints:
    """Give each of `count` tile rows an owner."""
    order = list(range(owners))
    # Later rows are more work, so the order of the owners turns at each end. With compressed tiles
    # the chain of row tasks counts for more, and an owner of two neighbours would hold it up.
    if not compressed:
        order += order[::-1]
    return np.resize(order, count)[::-1]


def _cut_bands(tiles: tuple[int, ...], owner_of: Ints, row_bytes: Ints, band_bytes: float) -> Axis:
    """Cut each owner's rows into bands of about `band_bytes`."""
    bands = []
    band_owners = []
    for owner in np.unique(owner_of).tolist():
        rows = np.flatnonzero(owner_of == owner)
        bytes_before = np.cumsum(row_bytes[rows]) - row_bytes[rows]
        band_of = bytes_before // band_bytes
        for band in np.unique(band_of):
            bands.append(tuple(rows[band_of == band].tolist()))
            band_owners.append(owner)
    return Axis(tiles, tuple(bands), tuple(band_owners))


def _explain_shortage(
    tiles: Ints, needed: int, spare: float, machine: Machine, spills: bool
) -> MemoryError:
    side = 2 ** int(math.log2(max(tiles.max() * spare / needed, 1)))
    remedy = f"smaller tiles, such as chunks={side}" if spills else "a cluster, which can spill"
    return MemoryError(
        f"a Cholesky factorization of order {tiles.sum():,} in tiles of {tiles.max()} needs "
        f"{size(needed)} of memory at once, but a worker can spare {size(int(spare))} of its "
        f"{size(machine.memory or 0)}; use {remedy}, a K stored with tol, or more memory"
    )
