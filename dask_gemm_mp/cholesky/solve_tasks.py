"""The tasks that solve with a Cholesky factor L, one tile row at a time.

Right-hand sides and solutions are on the host, and the tiles of L stay on their device.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from dask_gemm_mp.backend import interface, meter
from dask_gemm_mp.tile import Block, Tile, is_factored
from dask_gemm_mp.tile.devices import Floats, move
from dask_gemm_mp.tile.formats import FLOAT64


def solve_forward(row: Block, b: Floats, used: Sequence[int], earlier: Sequence[Floats]) -> Floats:
    """x(k) = L(k,k)⁻¹·(b(k) − Σ L(k,j)·x(j)), where `earlier` has x(j) for each j in `used`."""
    k = row.region.rows.tiles[0]
    total = _sum_products([row.tiles[k, j] for j in used], earlier)
    return _solve_diagonal(row, np.asarray(b, np.float64) - total, trans=False)


def sum_column(k: int, rows: Sequence[Block], later: Sequence[Floats]) -> Floats | float:
    """Σ L(i,k)ᵀ·x(i) over some `rows` i of L, where `later` has x(i) for each."""
    tiles = [row.tiles[row.region.rows.tiles[0], k].T for row in rows]
    return _sum_products(tiles, later)


def solve_backward(row: Block, b: Floats, sums: Sequence[Floats | float]) -> Floats:
    """x(k) = L(k,k)⁻ᵀ·(b(k) − Σ sums), where each of `sums` comes from `sum_column`."""
    return _solve_diagonal(row, np.asarray(b, np.float64) - sum(sums), trans=True)


def _sum_products(tiles: Sequence[Tile], parts: Sequence[Floats]) -> Floats | float:
    """Σ tile·part, on the host. It is 0 if there are no tiles."""
    pairs = list(zip(tiles, parts, strict=True))
    with meter.timed("kernel", FLOAT64.name):
        total: Any = sum(tile.apply(move(x)) for tile, x in pairs)
    for tile, x in pairs:
        sides = tile.shape
        entries = tile.rank * sum(sides) if is_factored(tile) else math.prod(sides)
        meter.count("flops", FLOAT64.name, 2 * entries * x.shape[1])
    if not pairs:
        return 0.0
    on_host: Floats = move(total, "cpu")
    return on_host


def _solve_diagonal(row: Block, b: Floats, trans: bool) -> Floats:
    """L(k,k)⁻¹·b, or with `trans`, L(k,k)⁻ᵀ·b."""
    k = row.region.rows.tiles[0]
    diagonal = row.tiles[k, k].values()
    # The backend's trsm solves from the right and in place, so it gets a copy of bᵀ.
    x = move(b.T.copy())
    meter.count("flops", FLOAT64.name, diagonal.size * len(x))
    with meter.timed("kernel", FLOAT64.name):
        interface.current().trsm(diagonal.T if trans else diagonal, x, FLOAT64, upper=trans)
    return np.ascontiguousarray(move(x, "cpu").T)
