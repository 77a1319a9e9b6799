"""The engine on its own: thin terms from stacks of tiles, and `recompress`."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dask_gemm_mp.backend import meter
from dask_gemm_mp.lowrank import thin_terms
from dask_gemm_mp.lowrank.cores import InnerTile
from dask_gemm_mp.lowrank.implicit import Implicit
from dask_gemm_mp.lowrank.range_finder import seems_low_rank
from dask_gemm_mp.lowrank.recompress import recompress
from dask_gemm_mp.lowrank.stacks import Stack
from dask_gemm_mp.lowrank.tile import LowRankTile
from dask_gemm_mp.tile import DenseTile
from support import normal


def factored(rng, shape, rank, decades=12):
    sides = [np.linalg.qr(rng.standard_normal((n, rank)))[0].T for n in shape]
    weights = np.logspace(0, -decades, rank)
    return LowRankTile.of(np.hstack(sides), weights, shape[0], (rank, 0, 0, 0))


def draw_tile(rng, shape, power):
    if rng.random() < 0.25:
        return DenseTile.of(np.ldexp(rng.standard_normal(shape) / 50, power))
    tile = factored(rng, shape, rng.integers(1, 20))
    return tile.times(rng.choice([-0.7, 0.9]), power - int(rng.integers(30)))


def stack(tiles):
    return Stack(dict(enumerate(tiles)), np.array([tile.log2_norm() for tile in tiles]))


@settings(max_examples=60)
@given(
    seed=st.integers(0, 10**6),
    log_cutoff=st.sampled_from([-math.inf, -45, -30, -10]),
    powers=st.sampled_from([(0, 0), (35, -35), (100, 100), (700, -650)]),
    batch_bytes=st.sampled_from([2**27, 10**4]),
)
def test_thin_terms_add_up_to_the_products(seed, log_cutoff, powers, batch_bytes):
    rng = np.random.default_rng(seed)
    rows, inner, cols = (rng.integers(20, 60, rng.integers(1, 5)).tolist() for _ in range(3))
    a = [[draw_tile(rng, (m, k), powers[0]) for m in rows] for k in inner]
    b = [[draw_tile(rng, (n, k), powers[1]) for n in cols] for k in inner]
    masks = rng.random((len(inner), len(rows), len(cols))) < 0.8
    inner_tiles = [InnerTile(stack(x), stack(y), m) for x, y, m in zip(a, b, masks, strict=True)]
    with pytest.MonkeyPatch.context() as patch, np.errstate(all="ignore"):
        patch.setattr(thin_terms, "_BATCH_BYTES", batch_bytes)
        terms = thin_terms.ThinTerms(inner_tiles, log_cutoff + sum(powers))
        found = {
            (i, j): terms.take((i, j), (rows[i], n)).values()
            for run in terms.batches(len(rows))
            for i in run
            for j, n in enumerate(cols)
        }
    assert len(found) == len(rows) * len(cols)
    for (i, j), values in found.items():
        used = np.flatnonzero(masks[:, i, j])
        exact = sum(a[k][i].values() @ b[k][j].values().T for k in used)
        lost = np.linalg.norm(np.ldexp(values - exact, -sum(powers)))
        assert lost <= len(used) * (2 * 2.0**log_cutoff + 1e-15)


def test_the_cores_of_an_inner_tile_take_one_call_for_each_format(monkeypatch):
    rng = np.random.default_rng(0)
    a, b = (stack([factored(rng, (64, 64), 12) for _ in range(9)]) for _ in range(2))
    counted = []
    monkeypatch.setattr(meter, "count", lambda *what: counted.append(what[:2]))
    terms = thin_terms.ThinTerms([InnerTile(a, b, np.ones((9, 9), bool))], -33)
    assert list(terms.batches(9)) == [range(9)]
    assert [label for quantity, label in counted if quantity == "flops"] == ["float64", "float32"]


@pytest.mark.parametrize("is_dense", [False, True])
@pytest.mark.parametrize("allowed", [10.0, 1e-3, 1e-8, 1e-13])
def test_a_verified_tile_is_certain_to_be_within_its_error(is_dense, allowed):
    rng = np.random.default_rng(1)
    tiles = [factored(rng, (150, 100), 20, decades=15) for _ in range(2)]
    total = Implicit((150, 100))
    for weight, tile in zip((1, -3), tiles, strict=True):
        total.add_tile(weight, tile.dense() if is_dense else tile)
    exact = tiles[0].values() - 3 * tiles[1].values()
    found = recompress(total, allowed, max_bytes=exact.nbytes, verify=True)
    assert (found is None) == (allowed == 10)
    lost = np.linalg.norm(exact if found is None else exact - found.values())
    assert found is None or 0 < found.rank <= 40
    assert lost <= allowed
    assert total.distance_to(found) == pytest.approx(lost, rel=1e-6, abs=1e-14)


def test_a_tile_stays_dense_if_factors_are_not_smaller_or_it_is_not_finite():
    values = normal(100, 10) @ normal(10, 100)
    for max_bytes, rank in [(values.nbytes, 10), (1000, -1)]:
        total = Implicit.of(DenseTile.of(values))
        assert recompress(total, 1e-9, max_bytes=max_bytes, verify=False).rank == rank
    assert seems_low_rank(Implicit.of(DenseTile.of(values)), 1e-9)
    assert not seems_low_rank(Implicit.of(DenseTile.of(values)), 1e-9, rank=9)
    values[0, 0] = np.nan
    total = Implicit.of(DenseTile.of(values))
    assert not seems_low_rank(total, 1e-9)
    found = recompress(total, 1e-9, max_bytes=values.nbytes, verify=False)
    np.testing.assert_array_equal(found.values(), values)
