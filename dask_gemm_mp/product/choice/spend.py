"""Spending a product's error budget: on methods, on the result's formats, and on the checks."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from dask_gemm_mp.backend.method_choice import choose
from dask_gemm_mp.backend.methods import SKIP
from dask_gemm_mp.product.choice import budget as constants
from dask_gemm_mp.product.choice.budget import ERROR_MARGIN, HEADROOM
from dask_gemm_mp.product.choice.error_model import ErrorModel
from dask_gemm_mp.product.choice.gram import Weights
from dask_gemm_mp.product.choice.result import choose_result, compressible_entries, float32_error
from dask_gemm_mp.product.problem import Choice, Tolerance
from dask_gemm_mp.tile.formats import WIDER, ZERO


def spend(
    model: ErrorModel,
    budget: float,
    tolerance: Tolerance,
    *,
    symmetric: bool,
    factored: int,
    weights: Weights | None,
    in_float32: bool,
) -> Choice:
    """Spend `budget` on methods, then on the result's formats, and leave the rest to the checks.

    `factored` is the number of tile products that multiply factors. The choice gets a copy of
    `tolerance` that says what the tasks may spend.
    """
    problem = model.problem

    # 1. Set aside what rounding the result to float32 and working with factors will need.
    for_float32 = min(float32_error(model, weights) * (1 + budget), budget) if in_float32 else 0.0
    free = budget - for_float32
    c = problem.added
    adds_factors = c is not None and (factored or c.table.factors is not None)
    for_compression = constants.RESULT_SHARE * free if adds_factors else 0.0
    for_factors = constants.FACTORS_SHARE * free - for_compression if factored else 0.0
    if factored and not in_float32 and free >= 2 * constants.DENSE_TILES_IN_FLOAT32:
        for_compression += constants.DENSE_TILES_IN_FLOAT32
        for_factors *= 1 - constants.DENSE_TILES_IN_FLOAT32 / free
    left = budget - for_factors - for_compression

    # 2. Choose the methods.
    for_methods = max(min(left * (1 - constants.STORAGE_SHARE), left - for_float32), 0.0)
    margins = constants.NORM_MARGIN, ERROR_MARGIN * HEADROOM
    methods = choose(model.facts, dict(problem.machine.device.rates), for_methods, margins)
    if symmetric:
        methods = np.maximum(methods, methods.T)  # Methods are in order of accuracy.
    left -= model.skip_error(methods)
    left -= ERROR_MARGIN * HEADROOM * model.rounding(methods)

    # 3. Choose the result's formats.
    for_formats = left * constants.STORAGE_LIMIT / (1 + budget)
    result, narrowing = choose_result(model, methods, for_formats, weights, in_float32)
    left = max(left - narrowing * (1 + budget), 0.0)
    if symmetric:
        result = WIDER[result, result.T]
    # The products of a tile that the result drops are skipped. `narrowing` has paid for that.
    methods = np.where((result == ZERO.code)[:, None, :], np.uint8(SKIP.code), methods)

    # 4. If the result's tiles may be compressed, give that half of what is left.
    # Compression allows all tiles the same error, which must suit those that count most.
    log_norm = model.log_exact - (weights.log_largest if weights else 0.0)
    if entries := compressible_entries(model, result):
        left /= 2
        for_compression += left
        per_entry = for_compression / constants.NORM_MARGIN * 2.0**log_norm / math.sqrt(entries)
        tolerance = replace(tolerance, per_entry=per_entry)
    else:
        left += for_compression

    # 5. The checks get the rest, and the errors that they measure: of rounding, and of factors.
    # They only estimate those, so they allow 1/ERROR_MARGIN of what was set aside.
    for_rounding = HEADROOM * model.rounding(methods)
    for_factors /= ERROR_MARGIN
    for_checks = left / ERROR_MARGIN + for_rounding + for_factors
    if problem.alpha:
        # The tasks see AB before α applies, and the checks see it in the scales of A and B.
        log_alpha = math.log2(abs(problem.alpha))
        log_unit = model.log_exact - log_alpha - sum(tolerance.scales[:2])
        for_checks *= 2.0 ** min(log_unit, 1000)
        if for_factors:
            for_each = constants.CUTOFF * for_factors / math.sqrt(factored)
            tolerance = replace(
                tolerance,
                factors_share=1 / (1 + (for_rounding / for_factors) ** 2),
                log_cutoff=math.log2(for_each) + log_norm - log_alpha,
            )
    log_weights = weights.variables if weights else None
    tolerance = replace(tolerance, budget=for_checks, log_weights=log_weights)
    return Choice(methods, result, symmetric, tolerance=tolerance)
