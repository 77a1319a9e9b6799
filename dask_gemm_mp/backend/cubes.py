"""Arrays with an entry for each tile product (i, l, j), kept short where they only repeat.

Without ``tol`` a method seldom depends on all three indices, so most cubes have length 1 along an
axis. That keeps planning in proportion to the tiles, and not to their products.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from dask_gemm_mp.backend.method import Facts
from dask_gemm_mp.backend.methods import METHODS, methods_in
from dask_gemm_mp.tile.devices import Floats
from dask_gemm_mp.tile.formats import Codes


def without_repeats(array: np.ndarray) -> np.ndarray:
    """A broadcast array with length 1 along the axes on which it only repeats itself."""
    return array[tuple(slice(None if stride else 1) for stride in array.strides)]


def part(cube: np.ndarray, *tiles: Sequence[int] | None) -> np.ndarray:
    """The entries for these tiles along each axis, or all for None. Short axes stay short."""
    for axis, chosen in enumerate(tiles):
        if chosen is not None and cube.shape[axis] > 1:
            cube = cube.take(chosen, axis)
    return cube


def volumes(methods: Codes, facts: Facts, keep: str) -> Floats:
    """By method code, the multiplications of its products, summed over all axes but `keep`.

    `keep` names axes among "ilj".
    """
    sizes = facts.sizes
    kept = [sizes["ilj".index(axis)] for axis in keep]
    found = np.zeros((len(METHODS), *map(len, kept)))
    weights = [
        np.ones(n) if axis in keep else (own if n > 1 else own.sum(keepdims=True)).astype(float)
        for axis, n, own in zip("ilj", methods.shape, sizes, strict=True)
    ]
    for method in methods_in(methods):
        mask, work = methods == method.code, method.work(facts)
        mask = mask * work if np.any(work != 1) else mask
        found[method.code] = np.einsum(f"ilj,i,l,j->{keep}", mask, *weights)
    for axis, own in enumerate(kept):
        found *= own.reshape(-1, *[1] * (len(kept) - axis - 1))
    return found
