"""Choosing how to hold each tile, so that the bytes are fewest within one error budget.

A tile's options are numbered: first the dense formats, by code, and then its truncations.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from dask_gemm_mp.fitting.symmetry import ROUNDED_SKEW, has_symmetric_norms
from dask_gemm_mp.lowrank.truncation import OPTIONS, TruncationOptions
from dask_gemm_mp.product.choice.knapsack import cheapest
from dask_gemm_mp.tile.block import Index
from dask_gemm_mp.tile.devices import Floats, Mask
from dask_gemm_mp.tile.factored import FACTOR_FORMATS
from dask_gemm_mp.tile.formats import FORMATS, ITEMSIZES, ZERO
from dask_gemm_mp.tile.maps import Chunks
from dask_gemm_mp.tile.placement import Ints
from dask_gemm_mp.tile.table import TileTable, factor_bytes, log2_total

#: The squared errors may add up to this. The rest is for the rounding of the norms themselves.
_BUDGET = 1 - 1e-9
_FIRST_TRUNCATION = len(FORMATS)


class Fit(NamedTuple):
    """How a matrix is held."""

    table: TileTable
    mirrored: Mask  #: The tiles that are held as the transposes of their mirror images.
    log_error: float  #: log2 of a bound on the error of the whole matrix.


def choose_smallest_table(
    chunks: Chunks,
    dense: Floats,
    truncations: Mapping[Index, TruncationOptions],
    mirrored: Mask,
    tol: float,
    shares: Floats | float = 0.0,
) -> Fit:
    """Choose the options with the fewest bytes whose total error is within tol·‖x‖.

    `dense` holds log2 of the error and of the norm, by tile and format code. `truncations` has the
    options of the tiles that compress. The tiles `mirrored` take the options of their mirror
    images. A tile's error is divided by 2**shares before it counts.

    Tiles that are not finite have a NaN norm. They are kept exactly, and do not count towards ‖x‖.
    """
    options, costs = _list_options(chunks, dense, truncations, mirrored)
    log_errors = options[..., 0]
    log_norms = options[..., 1]
    exact_norms = log_errors[..., ZERO.code]  # Dropping a tile loses its whole norm.
    errors = _square_relative_errors(log_errors, log2_total(exact_norms), tol, shares)

    if _can_choose_in_pairs(chunks, exact_norms, errors):
        choice = _choose_in_pairs(costs, errors)
    elif mirrored.any():
        # A tile can only be a copy if it has the same option as its mirror image.
        no_copies = np.zeros_like(mirrored)
        return choose_smallest_table(chunks, dense, truncations, no_copies, tol, shares)
    else:
        count = costs.shape[-1]
        flat = cheapest(costs.reshape(-1, count), errors.reshape(-1, count), _BUDGET)
        choice = flat.reshape(exact_norms.shape)

    codes = choice.astype(np.uint8)
    factors = np.zeros((*choice.shape, len(FACTOR_FORMATS)), np.int32)
    for i, j in np.argwhere(choice >= _FIRST_TRUNCATION).tolist():
        compressed = (j, i) if mirrored[i, j] else (i, j)
        factors[i, j] = truncations[compressed].counts[choice[i, j] - _FIRST_TRUNCATION]
        widest = np.flatnonzero(factors[i, j])[0]
        codes[i, j] = FACTOR_FORMATS[widest].code
    chosen_norms = np.take_along_axis(log_norms, choice[..., None], axis=2)[..., 0]
    chosen_errors = np.take_along_axis(log_errors, choice[..., None], axis=2)
    table = TileTable(
        chunks, codes, norms=chosen_norms, tol=tol, factors=factors if factors.any() else None
    )
    return Fit(table, mirrored, log2_total(chosen_errors))


def _list_options(
    chunks: Chunks, dense: Floats, truncations: Mapping[Index, TruncationOptions], mirrored: Mask
) -> tuple[Floats, Floats]:
    """Extend `dense` by the truncations, and give the bytes of each option too.

    An option that a tile lacks has an infinite error.
    """
    extra = OPTIONS if truncations else 0
    options = np.pad(dense, ((0, 0), (0, 0), (0, extra), (0, 0)), constant_values=np.inf)
    costs = np.outer(*chunks)[..., None] * np.pad(ITEMSIZES, (0, extra)).astype(np.float64)
    for (i, j), truncation in truncations.items():
        own = slice(_FIRST_TRUNCATION, _FIRST_TRUNCATION + len(truncation.errors))
        options[i, j, own] = np.stack([truncation.errors, truncation.norms], axis=1)
        costs[i, j, own] = factor_bytes(truncation.counts, chunks[0][i] + chunks[1][j])
    rows, cols = np.nonzero(mirrored)
    options[rows, cols] = options[cols, rows]
    costs[rows, cols] = costs[cols, rows]
    return options, costs


def _square_relative_errors(
    log_errors: Floats, log_norm: float, tol: float, shares: Floats | float
) -> Floats:
    """Compute (error / (tol·norm·2**shares))² for each option."""
    if not log_norm > -np.inf:
        log_norm = 0.0
    relative = np.where(np.isnan(log_errors), np.inf, log_errors) - log_norm - math.log2(tol)
    relative -= np.expand_dims(shares, -1)
    # Only an exact tile is free, however small the error of another is against the budget.
    return np.where(relative == -np.inf, 0, np.exp2(np.clip(2 * relative, -900, 9)))


def _can_choose_in_pairs(chunks: Chunks, norms: Floats, errors: Floats) -> bool:
    """Say whether each tile should get the same option as its mirror image.

    A wrong yes can cost bytes, but never accuracy.
    """
    if chunks[0] != chunks[1] or not has_symmetric_norms(norms, ROUNDED_SKEW):
        return False
    # Tiles that come in different formats may have no exact option in common.
    is_exact_for_both = errors + errors.swapaxes(0, 1) == 0
    return bool(is_exact_for_both.any(axis=-1).all())


def _choose_in_pairs(costs: Floats, errors: Floats) -> Ints:
    rows, cols = np.triu_indices(len(costs))
    off_diagonal = (rows != cols)[:, None]
    pair_costs = costs[rows, cols] + np.where(off_diagonal, costs[cols, rows], 0)
    pair_errors = errors[rows, cols] + np.where(off_diagonal, errors[cols, rows], 0)
    choice = np.zeros(costs.shape[:2], np.int64)
    choice[rows, cols] = choice[cols, rows] = cheapest(pair_costs, pair_errors, _BUDGET)
    return choice
