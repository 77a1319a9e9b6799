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
    """Cut a broadcast array to length 1 along the axes on which it only repeats itself."""
    return array[tuple(slice(None) if stride else slice(1) for stride in array.strides)]


def part(cube: np.ndarray, *tiles: Sequence[int] | None) -> np.ndarray:
    """Take the entries for these tiles along each axis, or all for None. Length 1 stays so."""
    for axis, chosen in enumerate(tiles):
        if chosen is not None and cube.shape[axis] > 1:
            cube = cube.take(chosen, axis)
    return cube


def volumes(methods: Codes, facts: Facts, keep: str) -> Floats:
    """Count the multiplications of each method's products, summed over all axes but `keep`.

    `keep` names axes among "ilj". The first axis of the result is the method's code.
    """
    weights = []
    for axis, length, sizes in zip("ilj", methods.shape, facts.sizes, strict=True):
        if axis in keep:
            weights.append(np.ones(length))  # Its sizes come in at the end.
        elif length > 1:
            weights.append(sizes.astype(float))
        else:
            weights.append(sizes.sum(keepdims=True).astype(float))  # One entry stands for all.

    kept_sizes = [facts.sizes["ilj".index(axis)] for axis in keep]
    found = np.zeros((len(METHODS), *map(len, kept_sizes)))
    for method in methods_in(methods):
        shares = methods == method.code
        work = method.work(facts)
        if np.any(work != 1):
            shares = shares * work
        found[method.code] = np.einsum(f"ilj,i,l,j->{keep}", shares, *weights)
    for sizes in np.ix_(*kept_sizes):
        found *= sizes
    return found
