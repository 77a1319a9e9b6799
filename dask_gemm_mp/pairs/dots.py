"""Dot products of chosen pairs of rows, with the same bits on every machine.

BLAS adds in an order that depends on where an entry lies in its matrix. Equal rows would then not
tie, and (i, j) would differ from (j, i). So the values of pairs come from here.

Products and sums are in float64, and never fused. Entry k goes to the running sum k mod `LANES`.
Those sums are added by halves, and then the last entries, which fill no whole round, one by one.
"""

from __future__ import annotations

import importlib
import sys
from typing import Any

import numpy as np

from dask_gemm_mp.tile import parallel
from dask_gemm_mp.tile.dense import compiled_loops
from dask_gemm_mp.tile.devices import Array, Floats

LANES = 32
#: NumPy works on about this many entries at a time, which stay in the cache.
CACHED_ENTRIES = 2**16
#: From this many entries on, a pass over them is worth the import of Numba.
_LEAST_COMPILED = 2**18


def find_loops(entries: int) -> Any:
    """Give the compiled loops, or None without Numba or if few `entries` would load them."""
    name = "dask_gemm_mp.pairs.compiled"
    if name in sys.modules or (entries >= _LEAST_COMPILED and compiled_loops() is not None):
        return importlib.import_module(name)
    return None


def cut(length: int, step: int) -> list[slice]:
    """Cut a range into parts of `step`, or of 1 if that is less."""
    step = max(step, 1)
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]


def cut_for_pass(shape: tuple[int, ...], compiled: bool) -> list[slice]:
    """Cut the rows of a matrix for the task's threads, or for the cache if NumPy makes the pass."""
    count, depth = shape
    if compiled:
        return cut(count, -(-count // parallel.current.get().number))
    return cut(count, CACHED_ENTRIES // max(depth, 1))


def dot_pairs(x: Array, y: Array, rows: Array, cols: Array) -> Floats:
    """Give each ``x[rows[n]] @ y[cols[n]]``, for contiguous rows on the host."""
    out = np.empty(len(rows))
    entries = len(rows) * x.shape[1]
    loops = find_loops(entries)
    dot = loops.dot_pairs if loops else _dot_pairs
    with parallel.on_host_cores(entries):
        parts = cut_for_pass((len(rows), x.shape[1]), compiled=bool(loops))
        parallel.each(lambda part: dot(x, y, rows[part], cols[part], out[part]), parts, entries)
    return out


def _dot_pairs(x: Array, y: Array, rows: Array, cols: Array, out: Floats) -> None:
    rounds = x.shape[1] // LANES
    with np.errstate(all="ignore"):
        products = np.multiply(x[rows], y[cols], dtype=np.float64)
        # NumPy adds in order along any axis but the last.
        sums = products[:, : rounds * LANES].reshape(len(rows), rounds, LANES).sum(1)
        while half := sums.shape[1] // 2:
            sums = sums[:, :half] + sums[:, half:]
        out[:] = sums[:, 0]
        for column in products[:, rounds * LANES :].T:
            out += column
