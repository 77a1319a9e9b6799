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
from dask_gemm_mp.tile.factored import LEAST_FACTORED_SIDE
from dask_gemm_mp.tile.formats import (
    FLOAT32,
    FLOAT64,
    FORMATS,
    ITEMSIZES,
    STORED,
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
#: By the result's dtype, log2 of the largest norm, and of the inverse of the smallest, at which its
#: tiles are compressed. Products of their weights then stay in range, and so do their values.
_LOG_NORM_LIMITS = {"float64": 240, "float32": 60}


def stays_float32(problem: Problem, tol: float, log_norm: float) -> bool:
    """Whether the operands are float32, and so can be a result of this norm within `tol`."""
    fits = _FITS_FLOAT32[0] < log_norm < _FITS_FLOAT32[1] or log_norm == -np.inf
    return problem.dtype == np.float32 and tol >= FLOAT32_TOL and fits


def float32_error(model: ErrorModel, weights: Weights | None) -> float:
    """A bound on the relative error of storing all of the result in float32.

    Rounding is relative to each entry, and so the same in any units. Only underflow is not.
    """
    error = float(storage_error(FLOAT32, model.facts.areas.max()))
    if weights is None:
        return error
    return min(error + weights.flushed, error * _largest(weights))


def _largest(weights: Weights | None) -> float:
    return 2.0 ** min(weights.log_largest, 300) if weights else 1.0


def choose_result(
    model: ErrorModel, methods: Codes, budget: float, weights: Weights | None, single: bool
) -> tuple[Codes, float]:
    """The smallest map for the result, and a bound on the error of storing it so.

    With e the bound on a tile's relative error, and any e₀, that error is at most
    √(e₀² + Σ max(e² − e₀², 0)·‖tile‖²). Bounds on the tiles' norms can be loose, so it pays to try
    each format as e₀: only tiles that are narrower then need theirs. If the result is to be
    `single`, no tile is wider than float32.
    """
    problem, budget = model.problem, max(budget, 0.0)
    bounds = NORM_MARGIN * ((model.facts.bounds * (methods != SKIP.code)).sum(1) + model.addend)
    errors = np.stack([storage_error(f, model.facts.areas.ravel()) for f in FORMATS], axis=1)
    costs = model.facts.areas.reshape(-1, 1) * ITEMSIZES
    options = []
    if single:
        budget = max(budget, float32_error(model, weights))
    for fmt in (f for f in STORED if not (single and f is FLOAT64)):
        own = errors[:, fmt.code].max()
        base = float32_error(model, weights) if fmt is FLOAT32 else own * _largest(weights)
        if base <= budget:
            extra = np.maximum(errors**2 - own**2, 0) * bounds.reshape(-1, 1) ** 2
            extra[:, TF32.code] = np.inf
            choice = cheapest(costs, extra, budget**2 - base**2)
            picked = np.arange(len(choice)), choice
            options.append((costs[picked].sum(), base**2 + extra[picked].sum(), choice))
    least, squared, choice = min(options, key=lambda option: option[:2])
    if not single and costs[:, FLOAT64.code].sum() * (1 - _LEAST_SAVING) < least:
        squared, choice = 0.0, np.full_like(choice, FLOAT64.code)
    result = choice.reshape(bounds.shape).astype(np.uint8)
    if problem.c is not None:
        result = WIDER[result, problem.c.table.codes]
    fits = _FITS_FLOAT32[0] < model.log_exact < _FITS_FLOAT32[1]
    if problem.dtype == np.float32 and bounds.any() and not fits:
        result.flat[bounds.argmax()] = FLOAT64.code  # One such tile makes the dtype float64.
    return result, math.sqrt(squared)


def compressible_entries(model: ErrorModel, result: Codes) -> float:
    """The entries that share the error of compressing the result; 0 if it stays as planned."""
    problem, sizes = model.problem, model.problem.sizes
    logs = np.array([0, math.log2(abs(problem.alpha) or 1)]) - model.log_exact
    if abs(logs).max() > _LOG_NORM_LIMITS[problem.dtype.name]:
        return 0.0
    large = min(sizes[0].max(), sizes[2].max()) >= LEAST_FACTORED_SIDE
    return float(model.facts.areas[result != ZERO.code].sum()) if large else 0.0
