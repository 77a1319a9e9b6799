"""Sums of tiles times a few vectors, with the compiled loops and without, against NumPy."""

import numpy as np
import pytest

from dask_gemm_mp.lowrank import compiled
from dask_gemm_mp.lowrank.tile import LowRankTile
from dask_gemm_mp.tile import DenseTile
from dask_gemm_mp.tile.host_kernels import add_products


@pytest.mark.parametrize("counts", [(2, 5, 6, 9), (0, 0, 0, 1), (8, 0, 0, 0), (0, 1, 2, 0)])
@pytest.mark.parametrize(("power", "size"), [(0, 1), (900, 1e-300), (-1010, 1e300), (0, 1e300)])
@pytest.mark.parametrize("order", "CF")
def test_factors_and_dense_tiles_add_up_to_the_product(counts, power, size, order):
    rng = np.random.default_rng(2)
    tiles = [
        LowRankTile.of(rng.uniform(-1, 1, (22, 131)), 0.9 ** np.arange(22), height, counts, power)
        for height in (60, 71)
    ]
    tiles = [tiles[0], DenseTile.of(rng.standard_normal((60, 9)) * 2.0**power), tiles[1].T]
    for count, bulk in [(1, True), (4, True), (6, True), (16, True), (16, False)]:
        xs = [np.array(size * rng.standard_normal((t.shape[1], count)), order=order) for t in tiles]
        expected = sum(tile.values(exponent=3) @ x for tile, x in zip(tiles, xs, strict=True))
        out = np.array(expected, order=order)
        add_products(out, zip(tiles, xs, strict=True), 3, bulk)
        np.testing.assert_allclose(out, 2 * expected, rtol=0, atol=1e-14 * abs(expected).max())
    assert abs(power) > 1000 or compiled.multiply_vectors.signatures
