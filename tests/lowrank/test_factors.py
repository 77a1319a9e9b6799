"""Tiles that tol holds as low-rank factors: storage, algebra and products."""

import pickle
from collections import Counter

import dask
import numpy as np
import pytest
from distributed import wait

import dask_gemm_mp as mp
from dask_gemm_mp.fitting import product_operands, survey_tasks
from dask_gemm_mp.matrix.loading import KernelTiles
from dask_gemm_mp.product.choice import budget
from support import error, fake_cupy, normal

N, TILE = 512, 128


def covariance(length, n=N):
    return mp.testing.covariance(n, "exponential", length).compute()


K1, K2 = covariance(0.03), covariance(0.1)


@pytest.fixture(scope="module")
def pair():
    return [mp.asarray(x, TILE, tol=1e-6) for x in (K1, K2)]


def held_bytes(array):
    return sum(block.nbytes for block in dict(array.persist().expr.hlg).values())


@pytest.mark.parametrize("tol", [1e-2, 1e-5, 1e-8, 1e-11])
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_storage_meets_tol_in_the_bytes_that_it_says(tol, dtype):
    x = K2.astype(dtype)
    k = mp.asarray(x, TILE, tol=tol)
    values = k.compute()
    assert error(values, x) <= tol
    assert (k.dtype, held_bytes(k)) == (dtype, k.nbytes)
    assert (k.ranks >= 0).any() or tol < np.finfo(dtype).eps
    np.testing.assert_array_equal(values, values.T)
    np.testing.assert_array_equal(k.ranks, k.ranks.T)


@pytest.mark.arm
def test_an_exact_rank_is_found_and_trailing_directions_are_narrow():
    u, v = (np.linalg.qr(normal(200, 40, seed=s))[0] for s in (0, 1))
    flat, graded = (mp.asarray(u * s @ v.T, 200, tol=1e-12) for s in (1, np.logspace(0, -11, 40)))
    assert flat.ranks.tolist() == graded.ranks.tolist() == [[40]]
    assert flat.precision == graded.precision == mp.PrecisionMap([["D"]])
    assert graded.nbytes < 0.7 * flat.nbytes
    assert (mp.asarray(normal(200, 200), 100, tol=1e-3).ranks == -1).all()


def test_each_tile_is_compressed_once(monkeypatch):
    calls, compress = Counter(), survey_tasks.compress
    monkeypatch.setattr(
        survey_tasks,
        "compress",
        lambda x, *a: (calls.update([x.values().tobytes()]), compress(x, *a))[1],
    )
    k = mp.asarray(K1 * np.linspace(1, 2, N), TILE, tol=1e-6)
    for result in (k, k.T @ k, mp.gemm(k, k, tol=1e-5)):
        result.compute()
    assert list(calls.values()) == [1] * 16


def test_no_tile_of_a_kernel_is_evaluated_twice(monkeypatch):
    calls, evaluate = Counter(), KernelTiles.__call__

    def counting(self, rows, cols):
        calls[rows.start, cols.start] += 1
        return evaluate(self, rows, cols)

    monkeypatch.setattr(KernelTiles, "__call__", counting)
    x = np.linspace(0, 1, N)
    k = mp.from_kernel(lambda a, b: 1 / (1 + 9 * abs(a[:, None] - b)), x, chunks=TILE, tol=1e-9)
    assert error(k, 1 / (1 + 9 * abs(x[:, None] - x))) <= 1e-9
    assert (k.ranks < 0).sum() == N // TILE
    assert list(calls.values()) == [1] * 10


def test_a_source_may_write_each_tile_to_the_same_array():
    out = np.empty((TILE, TILE))

    def tile(rows, cols):
        out[...] = K1[rows, cols]
        return out

    with dask.config.set(scheduler="sync"):
        k = mp.from_function(tile, (N, N), TILE, tol=1e-9)
        assert 0 < (k.ranks < 0).sum() < k.ranks.size
        assert error(k, K1) <= 1e-9


def test_algebra_keeps_factors(pair):
    k, _ = pair
    x, factored = k.compute(), k.ranks >= 0
    for result, exact, ranks in [
        (k.T, x.T, k.ranks.T),
        (-k * 3 / 7, -3 * x / 7, k.ranks),
        (1e200 * k, 1e200 * x, k.ranks),
        (k + 0.01 * mp.eye(N), x + 0.01 * np.eye(N), np.where(np.eye(4), -1, k.ranks)),
        (mp.eye(N, 100) - k, np.eye(N) - x, np.where(np.eye(4), -1, k.ranks)),
        (k[5:300:3, ::-1], x[5:300:3, ::-1], k.ranks[:3, ::-1]),
        (k.T[130:, :7], x.T[130:, :7], k.ranks.T[1:, :1]),
        (k.rechunk(64), x, k.ranks.repeat(2, 0).repeat(2, 1)),
        (pickle.loads(pickle.dumps(k)), x, k.ranks),
    ]:
        assert error(result, exact) < 1e-6
        np.testing.assert_array_equal(result.ranks, ranks)
        assert held_bytes(result) == result.nbytes
    assert factored.sum() >= 8
    for dense, exact in [
        (k.rechunk(N), x),
        (k.with_precision("D"), x),
        (k * k, x * x),
        (k + x, 2 * x),
    ]:
        assert (dense.ranks == -1).all()
        assert error(dense, exact) < (1e-15 if exact is x else 1e-6)
    assert np.isnan((k * np.nan).compute()).all()
    assert not (k * 0).compute().any()


def test_reductions_and_vectors_never_make_factors_dense(pair, monkeypatch):
    k, v = pair[0][:, 1:], normal(N - 1, 2)
    x = k.compute()
    monkeypatch.setattr(
        "dask_gemm_mp.lowrank.tile.LowRankTile.dense", lambda _: pytest.fail("made dense")
    )
    assert error(k.matvec(v), x @ v) < 1e-14
    assert error((k @ v[:, 0]).compute(), x @ v[:, 0]) < 1e-14
    assert error(k.sum(0).compute(), x.sum(0)) < 1e-14
    assert k.norm().compute() == pytest.approx(np.linalg.norm(x), rel=1e-14)
    assert error(mp.gemm(k, k.T, compute="float64"), x @ x.T) < 1e-14
    assert np.linalg.norm((k.T @ k).compute() - x.T @ x) < 1e-6 * np.linalg.norm(x) ** 2


@pytest.mark.parametrize("tol", [1e-3, 1e-6, 1e-9, 1e-12])
@pytest.mark.parametrize("grid", [None, (2, 3)])
def test_products_meet_tol(pair, tol, grid):
    a, b = pair
    x, y, z = a.compute(), b.compute(), normal(N, 150)
    for operands, options, exact in [
        ((a, b), {}, x @ y),
        ((a, a), {}, x @ x),
        ((a.T, b, a), {"alpha": -1e-30, "beta": 1e-29}, 1e-30 * (10 * x - x.T @ y)),
        ((a * 2.0**400, z), {}, 2.0**400 * x @ z),
        ((z.T, b), {}, z.T @ y),
    ]:
        assert error(mp.gemm(*operands, tol=tol, grid=grid, **options), exact) <= tol


def test_looser_tolerances_drop_and_narrow_more_directions(pair, monkeypatch):
    # A plan counts the flops of a dense result.
    monkeypatch.setattr("dask_gemm_mp.product.choice.result.LEAST_FACTORED_SIDE", N)
    flops = []
    for tol in (1e-12, 1e-6, 1e-3):
        with mp.profile() as profile:
            mp.gemm(*pair, tol=tol).compute()
        flops.append(profile.flops)
    planned = mp.plan(*pair, tol=1e-12).flops
    assert sum(flops[2].values()) < sum(flops[1].values()) < sum(flops[0].values())
    assert flops[1]["float32"] > 0
    assert planned["float64"] == pytest.approx(flops[0]["float64"], rel=0.3)
    assert planned["skipped"] > 0.4 * 2 * N**3


def test_dropping_too_much_is_caught_and_redone(pair, monkeypatch):
    monkeypatch.setattr(budget, "CUTOFF", 1e4)
    assert error(mp.gemm(*pair, tol=1e-8), pair[0].compute() @ pair[1].compute()) <= 1e-8


def test_nan_and_inf_spread_through_factors_as_in_numpy(pair):
    z = normal(N, 4)
    z[300, 1], z[7, 2] = np.nan, np.inf
    with np.errstate(invalid="ignore"):
        expected = np.isfinite(pair[0].compute() @ z)
    for options in ({}, {"tol": 1e-6}):
        np.testing.assert_array_equal(
            np.isfinite(mp.gemm(pair[0], z, **options).compute()), expected
        )


@pytest.mark.parametrize("tol", [1e-4, 1e-8])
def test_dense_operands_are_compressed_only_where_they_have_low_rank(monkeypatch, tol):
    monkeypatch.setattr(product_operands, "_LEAST_SIDE_TO_COMPRESS", 0)
    monkeypatch.setattr(product_operands, "_LEAST_VOLUME_TO_COMPRESS", 0)
    x, y = covariance(0.03, 1024), covariance(0.1, 1024)
    a, b, noise = (mp.asarray(v, TILE) for v in (x, y, normal(1024, 1024)))
    for left, right in [(a, b), (a.T, a), (noise, b)]:
        product = mp.gemm(left, right, tol=tol)
        assert any(key[0].startswith(("gemm_mixed", "gemm_factors")) for key in product.dask)
        assert error(product, left.compute() @ right.compute()) <= tol
        assert mp.plan(left, right, tol=tol).flops["skipped"] > 0.2 * 2 * 1024**3
    with mp.profile() as profile:
        mp.plan(noise, noise, tol=tol)
    assert profile.conversion_time == 0


@pytest.mark.parametrize("change", [0, 1e-15, 1e-3])
def test_an_operands_tile_shares_factors_only_with_its_exact_mirror_image(monkeypatch, change):
    monkeypatch.setattr(product_operands, "_LEAST_SIDE_TO_COMPRESS", 0)
    monkeypatch.setattr(product_operands, "_LEAST_VOLUME_TO_COMPRESS", 0)
    calls, compress = [], survey_tasks.compress
    monkeypatch.setattr(survey_tasks, "compress", lambda *a: (calls.append(1), compress(*a))[1])
    x = covariance(0.1, 1024)
    # Swapping two entries leaves the norms of the tiles symmetric.
    x[1000, 1] = x[1, 1000] = x[1000, 0] * (1 + change)
    x[1000, [0, 1]] = x[1000, [1, 0]]
    a = mp.asarray(x, TILE)
    assert error(mp.gemm(a.T, a, tol=1e-8), x.T @ x) <= 1e-8
    assert len(calls) == 8 * 9 // 2 + (change > 0)


def test_factors_merged_with_dense_tiles_of_a_float32_matrix_are_its_float32_values():
    merged = mp.asarray(K2.astype(np.float32), TILE, tol=1e-5).rechunk((TILE, N))
    assert held_bytes(merged) == merged.nbytes
    assert error(merged.matvec(K1[0]), merged.compute() @ K1[0]) < 1e-14


@pytest.mark.parametrize("columns", [(), (2,)])
def test_factors_times_an_infinite_entry_give_numpys_infinities(pair, columns):
    v = np.ones((N, *columns))
    v[3] = -np.inf
    np.testing.assert_array_equal(pair[1].matvec(v), np.full(v.shape, -np.inf))


def test_factors_travel_as_factors(client):
    a, b = (mp.asarray(x, TILE, tol=1e-6) for x in (K1, K2))
    x, y = a.compute(), b.compute()
    assert error(x, K1) <= 1e-6
    with mp.profile() as profile:
        product = mp.gemm(a, b, tol=1e-8).persist()
        wait(product)
    assert error(product, x @ y) <= 1e-8
    assert profile.bytes_moved < 0.6 * x.nbytes


@pytest.mark.parametrize("tol", [None, 1e-6])
def test_factors_run_on_a_gpu(tol, free_launches):
    with fake_cupy.installed() as gpu, dask.config.set(scheduler="sync"):
        import cupy

        a, b = (mp.asarray(cupy.asarray(x), TILE, tol=1e-6) for x in (K1, K2))
        assert {
            t.device for block in dict(a.expr.hlg).values() for t in block.factored.values()
        } == {"gpu"}
        x, y = a.compute(), b.compute()
        assert error(x, K1) <= 1e-6
        options = {"tol": tol} if tol else {"compute": "float64"}
        assert error(mp.gemm(2 * a[3:], b.T, **options), 2 * x[3:] @ y.T) <= (tol or 1e-14)
        assert error(a.matvec(y[0]), x @ y[0]) < 1e-14
        assert a.norm().compute() == pytest.approx(np.linalg.norm(x))
        assert "float64" in gpu.products
