"""The loop that multiplies a factored tile by the probe vectors. Like `compiled`, it needs Numba.

BLAS would spend most of its time copying such thin operands.
"""

from __future__ import annotations

import numpy as np

from dask_gemm_mp.tile.compiled import _dot_rows_by_fours, _entry, _loop, decode_directions
from dask_gemm_mp.tile.devices import Array, Floats


@_loop
def _add_rows_by_fours(u: Floats, x: Floats, out: Floats) -> None:
    """``out += x.T @ u``, where 4 divides the rows of `u` and 2 those of `out`."""
    for p in range(0, len(u), 4):
        for c in range(0, len(out), 2):
            a0, a1, a2, a3 = x[p, c], x[p + 1, c], x[p + 2, c], x[p + 3, c]
            b0, b1, b2, b3 = x[p, c + 1], x[p + 1, c + 1], x[p + 2, c + 1], x[p + 3, c + 1]
            first, second = out[c], out[c + 1]
            for j in range(len(first)):
                e0, e1 = _entry(u, (0, 0), p, j), _entry(u, (0, 0), p + 1, j)
                e2, e3 = _entry(u, (0, 0), p + 2, j), _entry(u, (0, 0), p + 3, j)
                first[j] += e0 * a0 + e1 * a1 + e2 * a2 + e3 * a3
                second[j] += e0 * b0 + e1 * b1 + e2 * b2 + e3 * b3


@_loop
def multiply_factors(
    data: Array,
    weights: Floats,
    doubles: int,
    singles: int,
    halves: int,
    scale: float,
    flip: bool,
    x: Floats,
    out: Floats,
    rows: Floats,
) -> None:
    """``out += scale · x @ tile.T`` for a `LowRankTile`, where 4 divides the rows of `x`.

    `rows` has room for the directions, and for up to three more that make their number divide by 4.
    """
    rank, height, width = len(weights), out.shape[1], x.shape[1]
    decode_directions(data, doubles, singles, halves, rows[:rank])
    for p in range(rank, len(rows)):
        for j in range(height + width):
            rows[p, j] = 0.0
    inner = np.empty((len(rows), len(x)))
    _dot_rows_by_fours(rows[:, :width] if flip else rows[:, height:], (0, 0), x, inner)
    for p in range(rank):
        for c in range(len(x)):
            inner[p, c] = inner[p, c] * weights[p] * scale
    _add_rows_by_fours(rows[:, width:] if flip else rows[:, :height], inner, out)
