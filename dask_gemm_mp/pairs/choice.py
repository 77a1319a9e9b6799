"""Choosing the estimator for two panels, from the bounds and the values of a small sample."""

from __future__ import annotations

import math

import numpy as np

from dask_gemm_mp.pairs.dots import find_loops
from dask_gemm_mp.pairs.estimates import Estimator
from dask_gemm_mp.pairs.redo import finish
from dask_gemm_mp.pairs.rows import Rows, value_dtype
from dask_gemm_mp.tile import devices
from dask_gemm_mp.tile.devices import Array, Floats

#: The sample has at most this many rows and columns.
_SAMPLE_SHAPE = 32, 512
#: Redoing a pair takes as long as this many pairs of a product in float64: in a compiled loop, in
#: NumPy, and on the host of a GPU. The last is a guess from the makers' rates.
_COMPILED_COST = 16
_NUMPY_COST = 150
_GPU_COST = 1000


def redo_cost(x: Rows, y: Rows) -> float:
    if devices.current.get() == "gpu":
        return _GPU_COST
    return _COMPILED_COST if find_loops(len(x) * len(y)) else _NUMPY_COST


def multiply_rows(x: Rows, y: Rows, rows: slice, cols: slice) -> Array:
    """Give the values of all pairs of some rows, as BLAS on the host rounds them."""
    a, b = (v.astype(value_dtype(x.dtype), copy=False) for v in (x.values[rows], y.values[cols]))
    with np.errstate(all="ignore"):
        return finish(x, y, np.arange(len(x))[rows, None], np.arange(len(y))[cols], a @ b.T)


def choose(
    estimators: list[Estimator],
    x: Rows,
    y: Rows,
    floors: Floats,
    share: float | None,
    absolute: bool,
) -> Estimator:
    """Give the estimator that takes least time, with that for redoing its survivors.

    The rows of `x` have these `floors`. With `top`, they will keep about `share` of their pairs.
    """
    rows, cols = (
        slice(0, len(panel), math.ceil(len(panel) / most))
        for panel, most in zip((x, y), _SAMPLE_SHAPE, strict=True)
    )
    values = multiply_rows(x, y, rows, cols).astype(np.float64)
    scores = abs(values) if absolute else values
    if x is y:
        scores[np.arange(len(x))[rows, None] == np.arange(len(y))[cols]] = -np.inf
    needed = floors[rows]
    if share is not None:
        kept = math.ceil(min(share, 1) * scores.shape[1])
        needed = np.maximum(needed, np.partition(scores, -kept, axis=1)[:, -kept])

    def cost(estimator: Estimator) -> float:
        if estimator.is_exact:
            return 1 / estimator.rate
        left, right = estimator.terms(x, y)
        with np.errstate(all="ignore"):
            uppers = scores + np.outer(left.errors[rows], right.norms[cols])
            uppers += np.outer(left.norms[rows], right.errors[cols])
        return 1 / estimator.rate + redo_cost(x, y) * float(np.mean(~(uppers < needed[:, None])))

    return min(estimators, key=cost)
