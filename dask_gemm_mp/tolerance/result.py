"""Spending an error budget on the formats of a product's result."""

from __future__ import annotations

import math

import numpy as np

from dask_gemm_mp.formats import FLOAT64, FORMATS, ITEMSIZES, STORED, TF32, WIDER, ZERO, Codes
from dask_gemm_mp.kernels.compress import LEAST_SIDE
from dask_gemm_mp.kernels.methods import SKIP
from dask_gemm_mp.tile.scaling import storage_error
from dask_gemm_mp.tolerance.budget import NORM_MARGIN
from dask_gemm_mp.tolerance.error_model import ErrorModel
from dask_gemm_mp.tolerance.knapsack import cheapest

#: A result whose norm has log2 outside this range may overflow or underflow in float32.
_FITS_FLOAT32 = (-80, 120)
#: Narrowing some tiles of a result copies all of them, so it must save this share of its bytes.
_LEAST_SAVING = 0.1
#: By the result's dtype, log2 of the largest norm, and of the inverse of the smallest, at which its
#: tiles are compressed. Products of their weights then stay in range, and so do their values.
_LOG_NORM_LIMITS = {"float64": 240, "float32": 60}


def choose_result(model: ErrorModel, methods: Codes, budget: float) -> tuple[Codes, float]:
    """The smallest map for the result, and a bound on the error of storing it so.

    With e the bound on a tile's relative error, and any e₀, that error is at most
    √(e₀² + Σ max(e² − e₀², 0)·‖tile‖²). Bounds on the tiles' norms can be loose, so it pays to try
    each format as e₀: only tiles that are narrower then need theirs.
    """
    problem, budget = model.problem, max(budget, 0.0)
    bounds = NORM_MARGIN * ((model.facts.bounds * (methods != SKIP.code)).sum(1) + model.addend)
    errors = np.stack([storage_error(f, model.facts.areas.ravel()) for f in FORMATS], axis=1)
    costs = model.facts.areas.reshape(-1, 1) * ITEMSIZES
    options = []
    for base in (errors[:, f.code].max() for f in STORED):
        if base <= budget:
            extra = np.maximum(errors**2 - base**2, 0) * bounds.reshape(-1, 1) ** 2
            extra[:, TF32.code] = np.inf
            choice = cheapest(costs, extra, budget**2 - base**2)
            picked = np.arange(len(choice)), choice
            options.append((costs[picked].sum(), base**2 + extra[picked].sum(), choice))
    least, squared, choice = min(options, key=lambda option: option[:2])
    if costs[:, FLOAT64.code].sum() * (1 - _LEAST_SAVING) < least:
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
    large = min(sizes[0].max(), sizes[2].max()) >= LEAST_SIDE
    return float(model.facts.areas[result != ZERO.code].sum()) if large else 0.0
