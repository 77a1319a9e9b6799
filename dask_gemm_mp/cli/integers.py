"""The operands of ``bench``'s exact product, and its error."""

from __future__ import annotations

from functools import partial

import numpy as np
from numpy.typing import NDArray

from dask_gemm_mp.array.creation import from_function
from dask_gemm_mp.array.mixed import MixedArray

_PROBES = 16


def draw(shape: tuple[int, int], chunks: int, seed: int) -> MixedArray:
    """A matrix of integers from -128 to 127, drawn on the workers."""
    return from_function(partial(_draw_tile, seed), shape, chunks, dtype=np.int8)


def _draw_tile(seed: int, rows: slice, cols: slice) -> NDArray[np.int8]:
    generator = np.random.default_rng((seed, rows.start, cols.start))
    shape = rows.stop - rows.start, cols.stop - cols.start
    return generator.integers(-128, 128, shape, np.int8)


def measure_error(
    result: MixedArray, a: MixedArray, b: MixedArray, c: MixedArray | None = None
) -> float:
    """Estimate the relative error of `result` against AB + C, for matrices of integers.

    The probes hold only 1 and -1, so their products in float64 are not rounded. An exact result
    gives 0, and a result with one wrong entry does not.
    """
    probes = np.random.default_rng(0).choice([-1.0, 1.0], (result.shape[1], _PROBES))
    exact = a.matvec(b.matvec(probes))
    if c is not None:
        exact += c.matvec(probes)
    difference = np.linalg.norm(result.matvec(probes) - exact)
    return float(difference / np.linalg.norm(exact)) if difference else 0.0
