"""The tasks that solve with a Cholesky factor L, one tile row at a time.

Right-hand sides and solutions are on the host, and the tiles of L stay on their device.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from dask_gemm_mp.backend import interface, meter
from dask_gemm_mp.lowrank.tile import LowRankTile
from dask_gemm_mp.tile import AnyTile, Block
from dask_gemm_mp.tile.devices import Floats, move
from dask_gemm_mp.tile.formats import FLOAT64


def forward(row: Block, b: Any, used: Sequence[int], earlier: Sequence[Floats]) -> Floats:
    """Tile row k of L⁻¹b, from that of b and the `earlier` ones `used` of the solution."""
    k = row.region.rows.tiles[0]
    known = _applied([(row.tiles[k, j], x) for j, x in zip(used, earlier, strict=True)])
    return _substitute(row, np.asarray(b, np.float64) - known, trans=False)


def backward_sum(k: int, rows: Sequence[Block], later: Sequence[Floats]) -> Any:
    """Σ L(i,k)ᵀ·x(i) over some `rows` i of L, with the `later` parts x(i) of the solution."""
    tiles = (row.tiles[row.region.rows.tiles[0], k].T for row in rows)
    return _applied(list(zip(tiles, later, strict=True)))


def backward(row: Block, b: Any, sums: Sequence[Floats | float]) -> Floats:
    """Tile row k of L⁻ᵀb, from that of b and from each worker's `backward_sum`."""
    return _substitute(row, np.asarray(b, np.float64) - sum(sums), trans=True)


def _applied(pairs: Sequence[tuple[AnyTile, Floats]]) -> Any:
    with meter.timed("kernel", FLOAT64.name):
        total = sum(tile.apply(move(x)) for tile, x in pairs)
    for tile, x in pairs:
        sides = tile.shape
        entries = tile.rank * sum(sides) if isinstance(tile, LowRankTile) else math.prod(sides)
        meter.count("flops", FLOAT64.name, 2 * entries * x.shape[1])
    return move(total, "cpu") if pairs else 0.0


def _substitute(row: Block, b: Floats, trans: bool) -> Floats:
    """L(k,k)⁻¹·b, or with `trans`, L(k,k)⁻ᵀ·b."""
    k = row.region.rows.tiles[0]
    diagonal, x = row.tiles[k, k].values(), move(b.T.copy())
    meter.count("flops", FLOAT64.name, diagonal.size * len(x))
    with meter.timed("kernel", FLOAT64.name):
        interface.current().trsm(diagonal.T if trans else diagonal, x, FLOAT64, upper=trans)
    return np.ascontiguousarray(move(x, "cpu").T)
