"""Float64 tiles times int8 tiles that are mostly zero, such as masks. This module needs Numba."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from dask_gemm_mp.tile.compiled import compile_loop
from dask_gemm_mp.tile.devices import Array, Floats

#: This many rows of A are turned at a time. For tiles of 1024 they then stay in the second cache.
_STRIP = 32
#: The loop adds this many entries of a line at a time, so each line is padded with zeros to them.
_UNROLLED = 8


class SparseLines(NamedTuple):
    """The entries of a tile's lines that are not zero, as in the CSR format."""

    starts: Array
    indices: Array
    values: Floats


@compile_loop
def _compress(lines: Array, starts: Array, indices: Array, values: Floats) -> None:
    count = 0
    for j in range(len(lines)):
        for k in range(lines.shape[1]):
            # The next entry overwrites a zero, so there is no branch to mispredict.
            indices[count] = k
            values[count] = lines[j, k]
            count += lines[j, k] != 0
        while count % _UNROLLED:
            indices[count] = 0
            values[count] = 0
            count += 1
        starts[j + 1] = count


def compress(lines: Array) -> SparseLines:
    size = np.count_nonzero(lines) + _UNROLLED * len(lines) + 1
    found = SparseLines(np.zeros(len(lines) + 1, int), np.empty(size, np.uint32), np.empty(size))
    _compress(np.array(lines, order="C"), *found)
    return found


@compile_loop
def _add(out: Array, a: Array, starts: Array, indices: Array, values: Floats) -> None:
    height, depth = a.shape
    turned = np.zeros((depth, _STRIP))
    sums = np.empty((len(starts) - 1, _STRIP))
    for first in range(0, height, _STRIP):
        rows = min(_STRIP, height - first)
        for k in range(depth):
            for i in range(rows):
                turned[k, i] = a[first + i, k]
        for j in range(len(sums)):
            for i in range(_STRIP):
                sums[j, i] = 0
            for n in range(starts[j], starts[j + 1], _UNROLLED):
                k0, k1, k2, k3 = indices[n], indices[n + 1], indices[n + 2], indices[n + 3]
                k4, k5, k6, k7 = indices[n + 4], indices[n + 5], indices[n + 6], indices[n + 7]
                v0, v1, v2, v3 = values[n], values[n + 1], values[n + 2], values[n + 3]
                v4, v5, v6, v7 = values[n + 4], values[n + 5], values[n + 6], values[n + 7]
                for i in range(turned.shape[1]):
                    sums[j, i] += (
                        (v0 * turned[k0, i] + v1 * turned[k1, i])
                        + (v2 * turned[k2, i] + v3 * turned[k3, i])
                        + (v4 * turned[k4, i] + v5 * turned[k5, i])
                        + (v6 * turned[k6, i] + v7 * turned[k7, i])
                    )
        for start in range(0, len(sums), _STRIP):
            for i in range(rows):
                for j in range(start, min(start + _STRIP, len(sums))):
                    out[first + i, j] += sums[j, i]


def add_product(out: Array, a: Array, b: SparseLines) -> None:
    """Add ``a @ b.T`` to `out`, for a finite `a`."""
    _add(out, a, *b)
