"""Spending an error budget on the formats of a product's result."""

from __future__ import annotations

import math

import numpy as np

from dask_gemm_mp.backend.methods import SKIP
from dask_gemm_mp.product.choice.budget import NORM_MARGIN
from dask_gemm_mp.product.choice.error_model import ErrorModel
from dask_gemm_mp.product.choice.gram import Weights
from dask_gemm_mp.product.choice.knapsack import cheapest
from dask_gemm_mp.product.problem import Problem
from dask_gemm_mp.tile.devices import Floats
from dask_gemm_mp.tile.factored import LEAST_FACTORED_SIDE
from dask_gemm_mp.tile.formats import (
    FLOAT32,
    FLOAT64,
    FLOATS,
    FORMATS,
    INT8,
    ITEMSIZES,
    TF32,
    WIDER,
    ZERO,
    Codes,
)
from dask_gemm_mp.tile.scaling import storage_error

#: A result whose norm has log2 outside this range may overflow or underflow in float32.
_FITS_FLOAT32 = (-80, 120)
#: From this ``tol`` up, float32 operands give a float32 result, whose rounding fits within it.
FLOAT32_TOL = 1e-7
#: Narrowing some tiles of a result copies all of them, so it must save this share of its bytes.
_LEAST_SAVING = 0.1
#: A result is compressed only if log2 of its norm is within ± this limit for its dtype. Its values,
#: and the products of its factors' weights, then stay in range.
_LOG_NORM_LIMITS = {"float64": 240, "float32": 60}


def stays_float32(problem: Problem, tol: float, log_norm: float) -> bool:
    """Whether the operands are float32, and float32 can hold a result of this norm within `tol`."""
    fits = _fits_float32(log_norm) or log_norm == -np.inf
    return problem.dtype == np.float32 and tol >= FLOAT32_TOL and fits


def _fits_float32(log_norm: float) -> bool:
    low, high = _FITS_FLOAT32
    return low < log_norm < high


def float32_error(model: ErrorModel, weights: Weights | None) -> float:
    """Bound the relative error of storing all of the result in float32.

    Rounding is relative to each entry, and so the same in any units. Only underflow is not.
    """
    error = float(storage_error(FLOAT32, model.facts.areas.max()))
    if weights is None:
        return error
    return min(error + weights.flushed, error * _largest_weight(weights))


def _largest_weight(weights: Weights | None) -> float:
    return 2.0 ** min(weights.log_largest, 300) if weights else 1.0


def choose_result(
    model: ErrorModel, methods: Codes, budget: float, weights: Weights | None, in_float32: bool
) -> tuple[Codes, float]:
    """Return the smallest map for the result, and a bound on the error of storing it so.

    If the result is `in_float32`, no tile is wider than that, unless C or its range demands it.
    """
    problem = model.problem
    budget = max(budget, 0.0)
    if in_float32:
        budget = max(budget, float32_error(model, weights))
    products = np.where(methods != SKIP.code, model.facts.bounds, 0)
    tile_bounds = NORM_MARGIN * (products.sum(1) + model.addend)
    result, error = _smallest_map(model, tile_bounds, budget, weights, in_float32)
    if problem.c is not None:
        result = WIDER[result, problem.c.table.working_codes]
    if problem.dtype == np.float32 and tile_bounds.any() and not _fits_float32(model.log_exact):
        result.flat[tile_bounds.argmax()] = FLOAT64.code  # One such tile makes the dtype float64.
    return result, error


def _smallest_map(
    model: ErrorModel, tile_bounds: Floats, budget: float, weights: Weights | None, in_float32: bool
) -> tuple[Codes, float]:
    """Return the map of fewest bytes for tiles with these bounds on their norms, and its error.

    With e the bound on a tile's relative error, and any e₀, the error of the map is at most
    √(e₀² + Σ max(e² − e₀², 0)·‖tile‖²). Bounds on the tiles' norms can be loose, so it pays to try
    each format as the base e₀: only tiles that are narrower than it then need their bounds.
    """
    areas = model.facts.areas.ravel()
    tiles = np.arange(len(areas))
    # These two have a row for each tile, and a column for each format.
    errors = np.stack([storage_error(fmt, areas) for fmt in FORMATS], axis=1)
    nbytes = areas[:, None] * ITEMSIZES
    options = []
    for base in FLOATS:
        if in_float32 and base is FLOAT64:
            continue
        unweighted = errors[:, base.code].max()
        if base is FLOAT32:
            base_error = float32_error(model, weights)
        else:
            base_error = unweighted * _largest_weight(weights)
        if base_error <= budget:
            extra = np.maximum(errors**2 - unweighted**2, 0) * tile_bounds.reshape(-1, 1) ** 2
            # Nothing is stored in tf32, and int8 has no useful bound that norms alone give.
            extra[:, [TF32.code, INT8.code]] = np.inf
            codes = cheapest(nbytes, extra, budget**2 - base_error**2)
            squared_error = base_error**2 + extra[tiles, codes].sum()
            options.append((nbytes[tiles, codes].sum(), squared_error, codes))
    fewest_bytes, squared_error, codes = min(options, key=lambda option: option[:2])
    saves_little = fewest_bytes > nbytes[:, FLOAT64.code].sum() * (1 - _LEAST_SAVING)
    if saves_little and not in_float32:
        return np.full(tile_bounds.shape, FLOAT64.code, np.uint8), 0.0
    return codes.reshape(tile_bounds.shape).astype(np.uint8), math.sqrt(squared_error)


def compressible_entries(model: ErrorModel, result: Codes) -> float:
    """Count the entries that share the error of compressing the result, or 0 if it stays dense."""
    problem = model.problem
    # The sums must be in range both before and after α is applied.
    log_alpha = math.log2(abs(problem.alpha) or 1)
    farthest = max(abs(model.log_exact), abs(model.log_exact - log_alpha))
    if farthest > _LOG_NORM_LIMITS[problem.dtype.name]:
        return 0.0
    rows, _, cols = problem.sizes
    if min(rows.max(), cols.max()) < LEAST_FACTORED_SIDE:
        return 0.0
    return float(model.facts.areas[result != ZERO.code].sum())
