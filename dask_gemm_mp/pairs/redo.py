"""The values of chosen pairs. They depend on the two rows alone, and not on their order."""

from __future__ import annotations

import numpy as np

from dask_gemm_mp.pairs.dots import dot_pairs
from dask_gemm_mp.pairs.rows import LARGEST_EXACT, Rows, value_dtype
from dask_gemm_mp.tile.devices import Array, Floats


def redo(x: Rows, y: Rows, rows: Array, cols: Array) -> Array:
    """Give the value of each pair ``x[rows[n]]``, ``y[cols[n]]``."""
    sums = dot_pairs(x.values, y.values, rows, cols)
    if x.is_integer and x.metric == "dot":
        # No partial sum is larger than ‖x‖‖y‖. The 2 allows for the rounding of the norms.
        for n in np.flatnonzero(x.norms[rows] * y.norms[cols] > LARGEST_EXACT / 2).tolist():
            sums[n] = _dot_wide_integers(x, y, int(rows[n]), int(cols[n]))
    values = finish(x, y, rows, cols, sums)
    overflowed = ~np.isfinite(values)
    if overflowed.any():
        n = int(overflowed.argmax())
        raise OverflowError(
            f"The product of rows {x.start + int(rows[n])} and {y.start + int(cols[n])} is too "
            f"large for {values.dtype}. Scale an operand down."
        )
    return values


def _dot_wide_integers(x: Rows, y: Rows, row: int, col: int) -> int:
    a, b = (line.astype(np.int64).astype(object) for line in (x.values[row], y.values[col]))
    total: int = a @ b
    if abs(total) > LARGEST_EXACT:
        raise OverflowError(
            f"The product of rows {x.start + row} and {y.start + col} passes 2**53, so float64 "
            "cannot hold it exactly. Convert an operand to float to accept rounding."
        )
    return total


def finish(x: Rows, y: Rows, rows: Array, cols: Array, sums: Floats) -> Array:
    """Turn the dot products of pairs into their values, as `Rows` defines them."""
    with np.errstate(over="ignore", under="ignore"):
        if x.totals is not None and y.totals is not None:
            sums = x.depth * sums - x.totals[rows] * y.totals[cols]
        if x.metric != "dot":
            # √(a·a) is a in floating point, so equal rows give exactly 1.
            sums = np.clip(sums / np.sqrt(x.squares[rows] * y.squares[cols]), -1, 1)
        return sums.astype(value_dtype(x.dtype), copy=False)
