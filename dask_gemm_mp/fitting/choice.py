"""Choosing how to hold each tile, so that the bytes are fewest within one error budget."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from dask_gemm_mp.lowrank.truncation import OPTIONS, TruncationOptions
from dask_gemm_mp.product.choice.knapsack import cheapest
from dask_gemm_mp.tile.devices import Floats, Mask
from dask_gemm_mp.tile.factored import FACTOR_FORMATS
from dask_gemm_mp.tile.formats import FORMATS, ITEMSIZES, ZERO
from dask_gemm_mp.tile.maps import Chunks
from dask_gemm_mp.tile.placement import Ints
from dask_gemm_mp.tile.table import TileTable, factor_bytes, log2_total

#: The squared errors may add up to this. The rest is for the rounding of the norms themselves.
_BUDGET = 1 - 1e-9


class Fit(NamedTuple):
    """How a matrix is held."""

    table: TileTable
    mirrored: Mask  #: The tiles that are held as the transposes of their mirror images.
    log_error: float  #: log2 of a bound on the error of the whole.


def smallest_table(
    chunks: Chunks,
    dense: Floats,
    menus: Mapping[tuple[int, int], TruncationOptions],
    mirrored: Mask,
    tol: float,
    shares: Floats | float = 0.0,
) -> Fit:
    """The cheapest option for each tile with a total error within tol·‖x‖.

    The error of a tile counts as that over 2**shares.

    `dense` holds log2 of the error and of the norm by tile and format code, and `menus` the options
    of the tiles that compress. Tiles that are not finite have a NaN norm; they are kept exactly and
    do not count towards the matrix's norm.
    """
    count, extra = len(FORMATS), OPTIONS if menus else 0
    options = np.pad(dense, ((0, 0), (0, 0), (0, extra), (0, 0)), constant_values=np.inf)
    costs = np.outer(*chunks)[..., None] * np.pad(ITEMSIZES, (0, extra)).astype(np.float64)
    for (i, j), menu in menus.items():
        own = slice(count, count + len(menu.errors))
        options[i, j, own] = np.stack([menu.errors, menu.norms], axis=1)
        costs[i, j, own] = factor_bytes(menu.counts, chunks[0][i] + chunks[1][j])
    copies = np.nonzero(mirrored)
    options[copies], costs[copies] = options[copies[::-1]], costs[copies[::-1]]

    logs, norms = options[..., 0], options[..., ZERO.code, 0]
    total = total if (total := log2_total(norms)) > -np.inf else 0.0
    relative = np.where(np.isnan(logs), np.inf, logs) - total - math.log2(tol)
    relative -= np.expand_dims(shares, -1)
    # Only an exact tile is free, however small the error of another is against the budget.
    errors = np.where(relative == -np.inf, 0, np.exp2(np.clip(2 * relative, -900, 9)))
    alike = chunks[0] == chunks[1] and np.allclose(norms, norms.T, 0, 1e-6, equal_nan=True)
    # Tiles that come in different formats may have no exact option in common.
    if alike and (errors + errors.swapaxes(0, 1) == 0).any(-1).all():
        # Mirrored tiles share an option. A false yes can cost bytes, but never accuracy.
        choice = _cheapest_in_pairs(costs, errors)
    else:
        flat = cheapest(
            costs.reshape(-1, count + extra), errors.reshape(-1, count + extra), _BUDGET
        )
        choice, mirrored = flat.reshape(norms.shape), np.zeros_like(mirrored)
        if len(copies[0]):
            return smallest_table(chunks, dense, menus, mirrored, tol, shares)

    codes = choice.astype(np.uint8)
    factors = np.zeros((*choice.shape, len(FACTOR_FORMATS)), np.int32)
    for i, j in np.argwhere(choice >= count).tolist():
        factors[i, j] = menus[(j, i) if mirrored[i, j] else (i, j)].counts[choice[i, j] - count]
        codes[i, j] = FACTOR_FORMATS[np.flatnonzero(factors[i, j])[0]].code
    held = np.take_along_axis(options[..., 1], choice[..., None], 2)[..., 0]
    table = TileTable(chunks, codes, held, tol, factors if factors.any() else None)
    return Fit(table, mirrored, log2_total(np.take_along_axis(logs, choice[..., None], 2)))


def _cheapest_in_pairs(costs: Floats, errors: Floats) -> Ints:
    upper = np.triu_indices(len(costs))
    off_diagonal = (upper[0] != upper[1])[:, None]
    both = [x[upper] + np.where(off_diagonal, x[upper[::-1]], 0) for x in (costs, errors)]
    choice = np.zeros(costs.shape[:2], np.int64)
    choice[upper] = choice[upper[::-1]] = cheapest(both[0], both[1], _BUDGET)
    return choice
