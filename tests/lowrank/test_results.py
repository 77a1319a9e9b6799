"""Results that stay compressed: factors under tol, and zero tiles with or without it."""

import functools

import dask
import numpy as np
import pytest
import scipy.sparse
from sklearn.gaussian_process.kernels import Matern

import dask_gemm_mp as mp
from dask_gemm_mp.backend.methods.dense import Dense
from dask_gemm_mp.lowrank import products, recompress
from dask_gemm_mp.lowrank.implicit import Implicit
from dask_gemm_mp.lowrank.tile import LowRankTile
from support import error, fake_cupy, normal

N, TILE = 512, 128
OFF_DIAGONAL = ~np.eye(N // TILE, dtype=bool)


@pytest.fixture(scope="module")
def pair():
    distances = abs(np.subtract.outer(*2 * [np.sort(normal(N, 1)[:, 0])]))
    return [mp.asarray(1 / (1 + distances / r), TILE, tol=1e-9) for r in (0.01, 0.1)]


@pytest.fixture(scope="module")
def values(pair):
    return [k.compute() for k in pair]


@pytest.mark.parametrize("tol", [1e-3, 1e-6, 1e-8])
@pytest.mark.parametrize("grid", [None, (2, 2)])
def test_factors_give_factors_nearly_as_small_as_compressing_afterwards(pair, values, tol, grid):
    exact, lazy = values[0] @ values[1], mp.gemm(*pair, tol=tol, grid=grid)
    held = lazy.persist()
    assert error(held, exact) <= tol
    assert (held.ranks[OFF_DIAGONAL] > 0).all()
    assert held.nbytes < lazy.nbytes
    afterwards = mp.asarray(exact, TILE, tol=tol / 10).ranks
    assert (held.ranks <= afterwards + 2)[afterwards >= 0].all()


def test_a_tile_of_low_rank_is_never_formed(pair, monkeypatch):
    formed, add_to = [], Implicit.add_to
    monkeypatch.setattr(Implicit, "add_to", lambda *x: formed.append(add_to(*x)))
    monkeypatch.setattr(LowRankTile, "dense", None)
    ranks = mp.gemm(*pair, tol=1e-6).persist().ranks
    # A dense tile is formed once from its thin terms, and once more to add its dense products.
    assert len(formed) / 2 == (ranks < 0).sum() == N // TILE


@pytest.mark.parametrize(("alpha", "beta"), [(1, 30), (-1e-30, 1e-29), (0, 2)])
def test_c_keeps_its_factors(pair, values, alpha, beta):
    held = mp.gemm(*pair, pair[1], alpha=alpha, beta=beta, tol=1e-7).persist()
    assert error(held, alpha * values[0] @ values[1] + beta * values[1]) <= 1e-7
    assert (held.ranks[OFF_DIAGONAL] > 0).all()


def test_a_symmetric_result_stays_so_bit_for_bit(pair, values):
    for grid in (None, (2, 2)):
        held = mp.gemm(pair[1], 3 * pair[1], tol=1e-7, grid=grid).persist()
        np.testing.assert_array_equal(held.compute(), held.compute().T)
        assert (held.ranks[OFF_DIAGONAL] > 0).all()
        assert error(held, 3 * values[1] @ values[1]) <= 1e-7


def test_ranks_do_not_pile_up_over_rounds_or_products(pair, values):
    once = mp.gemm(*pair, tol=1e-6).persist()
    with dask.config.set({"gemm-mp.block-side": TILE, "gemm-mp.look-ahead": 1}):
        small = [mp.asarray(x, TILE, tol=1e-9) for x in values]
        in_rounds = mp.gemm(*small, tol=1e-6, grid=(2, 2)).persist()
    assert error(in_rounds, values[0] @ values[1]) <= 1e-6
    assert in_rounds.nbytes <= 1.1 * once.nbytes
    again = mp.gemm(mp.gemm(*pair, tol=1e-7), pair[0], tol=1e-6).persist()
    assert error(again, values[0] @ values[1] @ values[0]) <= 1.1e-6
    assert again.nbytes <= 1.1 * once.nbytes


def test_dense_operands_give_factors_only_where_the_result_has_low_rank(values):
    smooth = mp.gemm(*(mp.asarray(x, TILE) for x in values), tol=1e-4).persist()
    assert (smooth.ranks[OFF_DIAGONAL] > 0).all()
    assert error(smooth, values[0] @ values[1]) <= 1e-4
    x, y = normal(N, 7), normal(7, N, seed=1)
    thin = mp.gemm(mp.asarray(x, TILE), mp.asarray(y, TILE), tol=1e-12).persist()
    assert (thin.ranks == 7).all()
    assert error(thin, x @ y) <= 1e-12
    noise = mp.asarray(normal(N, N), TILE)
    assert (mp.gemm(noise, noise, tol=1e-6).persist().ranks < 0).all()


@pytest.mark.parametrize("with_c", [False, True])
def test_probes_catch_a_tile_that_is_compressed_too_far(pair, values, monkeypatch, with_c):
    monkeypatch.setattr(products, "_RECOMPRESSION", 1e3)
    monkeypatch.setattr(recompress, "_DROPPED_SHARE", 1e3)
    monkeypatch.setattr(recompress, "_RANGE_SHARE", 1e3)
    found = mp.gemm(*pair, pair[0] if with_c else None, tol=1e-8)
    assert error(found, values[0] @ values[1] + with_c * values[0]) <= 1e-8


@pytest.mark.parametrize("power", [-500, -200, 200, 500])
def test_results_far_from_one(pair, values, power):
    found = mp.gemm(pair[0] * 2.0**power, pair[1], tol=1e-6).compute()
    assert error(np.ldexp(found, -power), values[0] @ values[1]) <= 1e-6


def test_a_float32_result_has_no_wider_directions(values):
    a, b = (mp.asarray(x.astype(np.float32), TILE, tol=1e-6) for x in values)
    held = mp.gemm(a, b, tol=1e-4).persist()
    assert (held.ranks > 0).any()
    assert held.dtype == np.float32
    assert "float64" not in held.precision.shares
    assert error(held, a.compute().astype(float) @ b.compute()) <= 1e-4


@pytest.fixture(scope="module", params=[(False, 0.5), (True, 1.5)], ids=["dense", "stored"])
def matern_matrices(request):
    """Two square matrices and a rectangular one, whose products round in float32 at tol=1e-7."""
    is_stored, nu = request.param
    x, y = (np.random.default_rng(n).random((n, 2)) for n in (1536, 1024))
    x, y = x[mp.spatial_order(x)], y[mp.spatial_order(y)]
    tol = 1e-7 if is_stored else None
    cases = [(0.1, [x]), (0.2, [x]), (0.1, [x, y])]
    return [mp.from_kernel(Matern(r, nu=nu), *p, chunks=256, tol=tol).persist() for r, p in cases]


@pytest.mark.parametrize("order", [(0, 2), (0, 0), (0, 1, 2)], ids=["rectangle", "square", "chain"])
def test_results_take_little_more_than_compressing_them_afterwards(matern_matrices, order):
    operands = [matern_matrices[n] for n in order]
    found = functools.reduce(functools.partial(mp.gemm, tol=1e-7), operands).persist()
    exact = functools.reduce(np.matmul, [x.compute() for x in operands])
    if order == (0, 0):
        exact = (exact + exact.T) / 2
    assert error(found, exact) <= 1e-7
    assert found.nbytes <= 1.3 * mp.asarray(exact, 256, tol=1e-7 / 4).nbytes


@pytest.mark.parametrize(("inner", "chunk"), [(1, 1), (16, 16), (30, 7)])
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_a_tiny_inner_dimension_goes_straight_to_factors(monkeypatch, inner, chunk, dtype):
    x, y = normal(N, inner).astype(dtype), normal(inner, N, seed=1).astype(dtype)
    a, b = mp.asarray(x, (TILE, chunk)), mp.asarray(y, (chunk, TILE))
    with monkeypatch.context() as patch:
        patch.setattr(Implicit, "add_to", None)
        patch.setattr(Dense, "run", None)
        held = mp.gemm(a, b, alpha=-3, tol=1e-5).persist()
    assert (held.ranks == inner).all()
    assert held.dtype == dtype
    assert error(held, -3 * x.astype(float) @ y) <= 1e-5
    gram = mp.gemm(a, a.T, tol=1e-5).compute()
    np.testing.assert_array_equal(gram, gram.T)
    assert error(gram, x.astype(float) @ x.T) <= 1e-5


def test_a_gpu_keeps_factors(values, free_launches):
    with fake_cupy.installed():
        a, b = (mp.asarray(x, TILE, tol=1e-9) for x in values)
        held = mp.gemm(a, b, b, tol=1e-5, device="gpu").persist()
        assert (held.ranks > 0).any()
        assert error(held, values[0] @ values[1] + values[1]) <= 1e-5


def test_tiles_that_no_product_reaches_are_zero_unless_a_format_is_named():
    one = mp.eye(64, 16)
    assert (one @ one).nbytes == mp.gemm(one, one, tol=1e-9).nbytes == one.nbytes
    assert mp.gemm(one, one, precision="float64").nbytes == 8 * 64 * 64
    assert mp.gemm(one, one, one, beta=2).nbytes == one.nbytes
    nothing = mp.gemm(one.astype(np.float32), one.astype(np.float32), alpha=0, compute="float64")
    assert (nothing.nbytes, nothing.dtype) == (0, np.float32)  # No tile is float64.


@pytest.mark.parametrize("bad", [1.0, np.nan, np.inf])
@pytest.mark.parametrize("grid", [None, (2, 2)])
def test_a_band_stays_a_band_unless_nan_or_inf_spread(bad, grid):
    x = np.triu(np.tril(normal(96, 96), 3), -3)
    x[40, 41] *= bad
    band = mp.asarray(scipy.sparse.csr_array(x), 8)
    cube = mp.gemm(mp.gemm(band, band, grid=grid), band, grid=grid).persist()
    with np.errstate(invalid="ignore"):
        expected = x @ x @ x
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(np.isfinite(cube.compute()), finite)
    np.testing.assert_allclose(cube.compute()[finite], expected[finite], atol=1e-12)
    if bad == 1:
        assert cube.nbytes == 8 * 64 * (abs(np.subtract.outer(range(12), range(12))) <= 3).sum()
