"""Formats for work on matrices that remember a ``tol``, when the work has no options of its own.

A matrix may be stored narrowly because its own values allowed that. It does not follow that a sum
or product of it may be computed so. Such work stays lazy, so nothing is measured: formats are
widened until worst-case bounds keep the error within tol times the size of the terms.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from dask_gemm_mp.backend.cubes import without_repeats
from dask_gemm_mp.backend.methods import IS_CHECKED, in_format
from dask_gemm_mp.product.choice.budget import LARGEST_TOL, SPENDABLE
from dask_gemm_mp.product.choice.error_model import FINAL_ROUNDINGS, from_logs
from dask_gemm_mp.product.choice.knapsack import cheapest
from dask_gemm_mp.product.problem import Choice, Problem
from dask_gemm_mp.tile.devices import Floats, Mask
from dask_gemm_mp.tile.formats import (
    FLOAT32,
    FLOAT64,
    FLOATS,
    FORMATS,
    ITEMSIZES,
    ZERO,
    Codes,
    holds,
)
from dask_gemm_mp.tile.scaling import storage_error
from dask_gemm_mp.tile.table import TileTable, log2_total

#: ``_HOLDS[a, b]`` is whether b is a stored format that has all values of the format a.
_HOLDS = np.array([[b in FLOATS and holds(b, a) for b in FORMATS] for a in FORMATS])


def widened_map(table: TileTable, rounded: Mask, tol: float, log_bounds: Floats | None) -> Codes:
    """Widen the codes of `table` until rounding the tiles `rounded` stays within `tol`.

    With e the bound on a tile's relative error, and b log2 of a bound on its norm, that is
    Σ (e·2ᵇ)² ≤ tol²·Σ (2ᵇ)². Without `log_bounds`, every tile needs e ≤ tol.
    """
    areas = np.outer(*table.chunks)[rounded]
    codes = table.codes.copy()
    if not areas.size:
        return codes
    errors = np.stack([storage_error(fmt, areas) for fmt in FORMATS], axis=1)
    allowed = SPENDABLE * min(tol, LARGEST_TOL)
    # Errors are now shares of what is allowed. A tile may only get wider.
    errors = np.where(_HOLDS[codes[rounded]], errors / allowed, np.inf)
    if log_bounds is None or np.isnan(log_bounds).any():
        codes[rounded] = np.where(errors <= 1, ITEMSIZES, np.inf).argmin(1)
    else:
        total = max(log2_total(log_bounds), -1e6)
        weights = np.maximum(from_logs(log_bounds[rounded] - total), 1e-300)[:, None]
        with np.errstate(over="ignore"):
            codes[rounded] = cheapest(areas[:, None] * ITEMSIZES, np.square(errors * weights), 1.0)
    return codes


def widened_choice(problem: Problem, choice: Choice, tol: float) -> Choice:
    """Return a choice with float64 wherever less could miss tol·(|α|‖A‖‖B‖ + |β|‖C‖).

    Half of that is for the products, and half for adding C and rounding the result.
    """
    in_float64 = np.uint8(in_format(FLOAT64).code)
    methods = without_repeats(choice.methods)
    too_narrow = IS_CHECKED[methods] & ~_safe_in_float32(problem, tol / 2)
    methods = np.where(too_narrow, in_float64, methods)
    result = choice.result
    if FINAL_ROUNDINGS * FLOAT32.roundoff > tol / 2:
        needed = np.broadcast_to((methods == in_float64).any(1), result.shape)
        if problem.added is not None:
            needed = needed | (problem.added.table.codes != ZERO.code)
        result = np.where(needed, np.uint8(FLOAT64.code), result)
    symmetric = problem.symmetric and np.array_equal(result, result.T)
    methods = np.broadcast_to(methods, problem.shape)
    return replace(choice, methods=methods, result=result, symmetric=symmetric, tol=tol)


def _safe_in_float32(problem: Problem, tol: float) -> Mask:
    """Find the tile products that may be summed in float32, all together within tol·‖A‖‖B‖.

    A product's error is at most γ‖A(i,l)‖‖B(l,j)‖ with γ = 2u(k + 4), as matrix units may truncate.
    With I×L×J products, each may take the share 1/(L·√(IJ)).
    """
    gamma = 2 * FLOAT32.roundoff * (int(problem.sizes[1].sum()) + FINAL_ROUNDINGS)
    a, b = problem.a.table.norms, problem.b.table.norms
    if gamma <= tol or a is None or b is None:
        return np.full((1, 1, 1), gamma <= tol)
    rows, inner, cols = problem.shape
    log_share = math.log2(tol) - math.log2(gamma * inner * math.sqrt(rows * cols))
    with np.errstate(invalid="ignore"):
        return a[:, :, None] <= log2_total(a) + log2_total(b) + log_share - b
