"""The Cholesky factorization and its solves, against SciPy."""

import importlib
from concurrent.futures import ThreadPoolExecutor

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
from distributed import get_task_stream, wait
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

import dask_gemm_mp as mp
from dask_gemm_mp.backend.probes import COUNT
from dask_gemm_mp.cholesky import audit, graph, tasks
from support import bytes_sent, error, fake_cupy, normal, stock_cluster, without_gram_matrices
from support.midway import kill, stalling, until

cholesky = mp.linalg.cholesky


def covariance(n, nugget=0.01, length=0.1, power=1, dimensions=2):
    x = np.random.default_rng(n).random((n, dimensions))
    x = x[mp.spatial_order(x)]
    return np.exp(-((cdist(x, x) / length) ** power)) + nugget * np.eye(n)


def residual(factor, k):
    lower = factor.L.compute().astype(np.float64)
    assert not np.triu(lower, 1).any()
    return error(lower @ lower.T, k)


@pytest.fixture
def attempts(monkeypatch):
    """What each attempt at a factorization gave."""
    found, factor = [], graph.factor
    monkeypatch.setattr(graph, "factor", lambda *a: found.append(factor(*a)) or found[-1])
    return found


K = covariance(641)


@settings(max_examples=25)
@given(st.data(), st.integers(1, 40), st.sampled_from([np.float32, np.float64]))
def test_any_size_and_chunks_are_as_accurate_as_lapack(data, n, dtype):
    k = covariance(n, 0.1).astype(dtype)
    chunks = tuple(data.draw(st.integers(max(n // 6, 1), n)) for _ in range(2))
    make = data.draw(st.sampled_from([da.from_array, mp.asarray, lambda x, chunks: x]))
    grid = data.draw(st.sampled_from([None, (1, 3), (2, 2)]))
    factor, eps = cholesky(make(k, chunks), grid=grid), float(np.finfo(dtype).eps)
    assert factor.L.dtype == dtype
    assert error(factor.L, scipy.linalg.cholesky(k, lower=True)) < 20 * eps
    assert factor.error < 5 * eps
    assert factor.logdet() == pytest.approx(np.linalg.slogdet(k)[1], abs=10 * n * eps)


@pytest.mark.parametrize("tol", [1e-2, 1e-5, 1e-8, 1e-12])
@pytest.mark.parametrize("scale", [1, 1e-200, 1e30, 1e250])
def test_tol_bounds_the_residual(tol, scale, attempts):
    k = K * scale
    factor = cholesky(mp.asarray(k, 160), tol=tol)
    assert (found := residual(factor, k)) <= tol
    assert factor.error == pytest.approx(found, rel=0.6, abs=1e-15)
    assert len(attempts) == 1
    if scale in (1, 1e30):
        assert (factor.L.ranks > 0).any()
        assert factor.L.nbytes < 8 * 641 * (641 + 160) / 2 * 0.9


@pytest.mark.parametrize(("chunks", "tol"), [(1031, None), ((200, 300), 1e-8)])
def test_large_and_uneven_tiles_are_cut(chunks, tol):
    k = K if tol else covariance(1031)
    factor = cholesky(mp.asarray(k, chunks, tol=tol))
    assert factor.L.numblocks[0] > 3
    assert residual(factor, k) < 2 * (tol or 1e-15)


def test_tol_is_that_of_the_matrix_by_default():
    k = mp.asarray(K, 256, tol=1e-6)
    factor = cholesky(k)
    assert factor.L.tol == 1e-6
    lower = np.tril(k.compute())
    assert 1e-10 < residual(factor, lower + np.tril(lower, -1).T) <= 1e-6


def test_a_tol_below_float64_warns():
    with pytest.warns(mp.AccuracyWarning, match="float64 can do no better"):
        assert residual(cholesky(mp.asarray(K, 256), tol=1e-17), K) < 1e-15


def test_only_the_lower_triangle_is_read():
    k = covariance(90)
    dirty = np.where(np.tri(90, dtype=bool), k, np.nan)
    for tol in (None, 1e-8):
        assert residual(cholesky(mp.asarray(dirty, 25), tol=tol), k) < (tol or 1e-15)
    assert error(np.linalg.cholesky(mp.asarray(dirty, (25, 40))), np.linalg.cholesky(k)) < 1e-14
    upper = np.linalg.cholesky(mp.asarray(dirty.T, 25), upper=True)
    assert error(upper, np.linalg.cholesky(k, upper=True)) < 1e-14


@pytest.mark.arm
def test_numpys_cholesky_runs_on_ours(attempts):
    assert isinstance(np.linalg.cholesky(mp.asarray(covariance(30), 7)), da.Array)
    assert len(attempts) == 1


def test_definiteness_that_compression_costs_is_recovered(attempts):
    k = covariance(600, nugget=1e-8, length=0.3, power=2)
    assert residual(cholesky(mp.asarray(k, 150), tol=1e-3), k) <= 1e-3
    assert isinstance(attempts[0], tasks.Breakdown)


def test_a_pivot_that_two_attempts_share_may_still_be_ours(attempts):
    k = np.ones((600, 600)) + 1e-6 * np.eye(600)
    assert residual(cholesky(k, tol=1e-3), k) <= 1e-3
    assert attempts[0] == pytest.approx(attempts[1], rel=1e-3)


def test_a_low_rank_matrix_keeps_its_factors_in_many_tile_rows(monkeypatch):
    monkeypatch.setattr("dask_gemm_mp.cholesky.square_tiles._MOST_TILES", 4)
    k = covariance(500, dimensions=1)
    factor = cholesky(mp.asarray(k, 100, tol=1e-9), tol=1e-8)
    assert factor.L.numblocks == (5, 5)
    assert factor.L.ranks[1, 0] == 1
    assert residual(factor, k) <= 1e-8
    assert cholesky(mp.asarray(k, 100), tol=1e-8).L.numblocks == (2, 2)


def test_the_table_of_a_factor_is_exact():
    lower = cholesky(mp.asarray(K, 200), tol=1e-5).L
    blocks = dask.get(dict(lower._matrix.graph), list(lower._matrix.keys.values()))
    assert lower._matrix.table.structure == "lower"
    assert lower.nbytes == sum(block.nbytes for block in blocks)


def test_definiteness_that_float32_costs_is_recovered(attempts):
    k = np.array([[3, 1], [1, np.nextafter(np.float32(1 / 3), np.float32(0))]], np.float32)
    with pytest.raises(np.linalg.LinAlgError):
        cholesky(k)
    k[1, 1] = 1 / 3  # In float32 this is rounded up, so the exact pivot is positive.
    assert residual(cholesky(k), k) < 1e-7


@pytest.mark.parametrize("tol", [None, 1e-6])
@pytest.mark.parametrize("row", [0, 99, 100, 299])
def test_an_indefinite_matrix_names_the_row_and_a_remedy(row, tol):
    k = covariance(300)
    k[row, row] = -1
    with pytest.raises(np.linalg.LinAlgError, match=rf"row {row} .* nugget"):
        cholesky(mp.asarray(k, 100), tol=tol)


@pytest.mark.parametrize("tol", [None, 1e-6])
@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("at", [(0, 0), (150, 120), (280, 3), (299, 299)])
def test_nan_and_inf_name_their_row(at, value, tol):
    k = covariance(300)
    k[at] = value
    with pytest.raises(np.linalg.LinAlgError, match=f"NaN or inf in row {at[0]},"):
        cholesky(mp.asarray(k, 100), tol=tol)


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("column", [3, 250])
def test_nan_and_inf_far_from_the_diagonal_name_their_row(column, value):
    k = covariance(600, length=0.3, power=2)
    k[500, column] = value
    with pytest.raises(np.linalg.LinAlgError, match="NaN or inf in row 500,"):
        cholesky(k, tol=1e-8)


@pytest.mark.parametrize("tol", [None, 1e-6])
def test_zero_and_empty_matrices(tol):
    with pytest.raises(np.linalg.LinAlgError, match="row 0 "):
        cholesky(np.zeros((3, 3)), tol=tol)
    factor = cholesky(np.zeros((0, 0)), tol=tol)
    assert (factor.logdet(), factor.error, factor.solve(np.zeros(0)).shape) == (0, 0, (0,))


@pytest.mark.parametrize("shape", [(3, 4), (3,), (2, 3, 3)])
def test_other_shapes_are_refused(shape):
    with pytest.raises(ValueError, match="square"):
        cholesky(np.ones(shape))


@pytest.mark.parametrize("width", [(), (1,), (600,), (0,)])
@pytest.mark.parametrize(
    "kind", [np.asarray, lambda b: da.from_array(b, (70, 150)[: b.ndim]), mp.asarray]
)
def test_solves_give_the_kind_of_their_right_hand_sides(width, kind):
    k, b = covariance(101), normal(101, *width)
    if kind is mp.asarray and not width:
        b = b[:, None]
    factor, lower = cholesky(mp.asarray(k, 40)), np.linalg.cholesky(k)
    for x, matrix in [
        (factor.solve(kind(b)), k),
        (factor.solve(kind(b), rtol=1e-13), k),
        (factor.solve_triangular(kind(b)), lower),
        (factor.solve_triangular(kind(b), trans=True), lower.T),
    ]:
        assert type(x) is type(kind(b))
        assert error(x, np.linalg.solve(matrix, b)) < 1e-13
    with pytest.raises(ValueError, match="b cannot have shape"):
        factor.solve(b[1:])


def test_a_cheap_factor_refines_to_full_accuracy():
    factor = cholesky(mp.asarray(K, 256), tol=1e-2)
    b = normal(641, 4) * [1, 1e-200, 1e200, 0]
    assert error(K @ factor.solve(b[:, 0]), b[:, 0]) > 1e-4
    for x, column in zip(factor.solve(b, rtol=1e-12).T, b.T, strict=True):
        assert error(K @ x, column) <= 1e-12
    with pytest.warns(mp.AccuracyWarning, match="misses rtol"):
        assert error(K @ factor.solve(b[:, 0], rtol=1e-18), b[:, 0]) < 1e-13


def test_the_factor_is_a_matrix_like_any_other(tmp_path):
    lower = cholesky(mp.asarray(K, 200), tol=1e-8).L
    mp.save(tmp_path / "L", lower)
    loaded = mp.load(tmp_path / "L")
    np.testing.assert_array_equal(loaded.compute(), lower.compute())
    np.testing.assert_array_equal(loaded.ranks, lower.ranks)
    assert error(mp.gemm(lower, loaded.T, tol=1e-9), K) < 1e-8
    assert (
        error(lower[300:, :500].matvec(K[0, :500]), lower.compute()[300:, :500] @ K[0, :500])
        < 1e-14
    )


def test_a_saved_factor_solves(client, tmp_path):
    factor = cholesky(mp.asarray(K, 200), tol=1e-8)
    mp.save(tmp_path / "L", factor.L)
    loaded = mp.linalg.CholeskyFactor.from_lower(mp.load(tmp_path / "L"))
    assert (loaded.logdet(), loaded.L.nbytes) == (factor.logdet(), factor.L.nbytes)
    assert error(loaded.solve(K[:, :3]), factor.solve(K[:, :3])) < 1e-13
    assert np.isnan(loaded.error)
    with pytest.raises(ValueError, match="from_lower does not know"):
        loaded.solve(K[0], rtol=1e-8)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "kind",
    [
        np.asarray,
        scipy.sparse.csr_array,
        lambda x: da.from_array(x, (30, 45)),
        lambda x: mp.asarray(x.T, (25, 40)).T,
        lambda x: mp.asarray(x / 2, 40) * np.full(100, 2, x.dtype),
    ],
)
def test_any_lower_triangular_matrix_is_a_factor(kind, dtype):
    lower = (np.linalg.cholesky(covariance(100)) * (-1) ** np.arange(100)).astype(dtype)
    factor, b = mp.linalg.CholeskyFactor.from_lower(kind(lower)), normal(100)
    lower = lower.astype(float)
    assert factor.logdet() == pytest.approx(np.linalg.slogdet(lower @ lower.T)[1], abs=1e-9)
    assert error(factor.solve(b), np.linalg.solve(lower @ lower.T, b)) < 1e-12
    assert error(factor.solve_triangular(b), np.linalg.solve(lower, b)) < 1e-12
    assert factor.L.dtype == dtype


@pytest.mark.parametrize(
    ("at", "value", "message"),
    [
        ((0, 1), 1e-300, "lower triangular"),
        ((3, 5), np.nan, "lower triangular"),
        ((5, 0), np.inf, "NaN or inf in rows 4:6"),
        ((3, 3), 0, "singular: its diagonal is 0 in row 3"),
    ],
)
def test_other_matrices_are_no_factor(at, value, message):
    lower = np.tri(6)
    lower[at] = value
    with pytest.raises(ValueError, match=message):
        mp.linalg.CholeskyFactor.from_lower(mp.asarray(lower, 2))
    with pytest.raises(ValueError, match="square"):
        mp.linalg.CholeskyFactor.from_lower(lower[1:])


def flops_of_a_factor(coupling, tol, device):
    """By format, for a matrix of full rank whose tiles off the diagonal are of size `coupling`."""
    x = normal(400, 400)
    k = np.eye(400) + coupling * (x + x.T) / 100
    with mp.profile() as profile:
        factor = cholesky(mp.asarray(k, 100), tol=tol, device=device)
    assert residual(factor, k) <= tol
    return profile.flops


def test_products_run_as_narrowly_as_tol_allows_or_not_at_all(attempts):
    exact, narrow = (flops_of_a_factor(1, tol, "cpu") for tol in (1e-12, 1e-5))
    assert set(exact) == {"float64"}
    assert narrow["float32"] == 10 * 2 * 100**3 == exact["float64"] - narrow["float64"]
    assert flops_of_a_factor(1e-5, 1e-8, "cpu") == {"float64": narrow["float64"]}
    assert len(attempts) == 3


def test_products_follow_the_rates_of_the_device(free_launches):
    with fake_cupy.installed("h100"), dask.config.set(scheduler="sync"):
        assert "float32" not in flops_of_a_factor(1, 1e-5, "gpu")  # It is no faster there.
        assert flops_of_a_factor(1, 1e-2, "gpu")["float16"] > 0


@pytest.fixture(params=["h100", "mi250"])
def gpu(request, free_launches):
    with fake_cupy.installed(request.param) as gpu, dask.config.set(scheduler="sync"):
        yield gpu


@pytest.mark.parametrize("tol", [None, 1e-6])
def test_on_the_gpu_double(gpu, tol):
    check_on_a_gpu(tol)
    assert "float64" in gpu.products


@pytest.mark.parametrize(
    ("dtype", "stored", "tol"),
    [(float, None, None), (np.float32, None, None), (float, None, 1e-6), (float, 1e-9, 1e-8)],
)
def test_no_tile_leaves_the_gpu(gpu, monkeypatch, dtype, stored, tol):
    def probe(*arguments, run=audit.probe_error):
        before, found = len(gpu.downloads), run(*arguments)
        assert max(gpu.downloads[before:]) <= 8 * 600 * COUNT  # Products with the probe vectors.
        del gpu.downloads[before:]
        return found

    monkeypatch.setattr(audit, "probe_error", probe)
    k = covariance(600).astype(dtype)
    matrix = mp.asarray(importlib.import_module("cupy").asarray(k), 200, tol=stored).persist()
    gpu.downloads.clear()
    factor = cholesky(matrix, tol=tol)
    downloads = without_gram_matrices(gpu.downloads, 200)
    assert max(downloads) == 8 * 200  # A tile's diagonal.
    assert sum(downloads) < factor.L.nbytes / 50
    gpu.downloads.clear()
    x = factor.solve(k[0])
    assert max(gpu.downloads) == 8 * 200
    assert error(k @ x, k[0]) < 1e-4
    assert (factor.L.ranks > 0).any() == bool(tol)
    assert residual(factor, k) < (tol or 5 * np.finfo(dtype).eps)


@pytest.mark.parametrize(
    ("value", "message"), [(-1, "pivot of row 130 is -1.[0-9]"), (np.nan, "NaN or inf in row 130")]
)
def test_a_gpu_names_the_row_that_fails(gpu, value, message):
    k = covariance(300)
    k[130, 130] = value
    with pytest.raises(np.linalg.LinAlgError, match=message):
        cholesky(mp.asarray(k, 100), device="gpu")


@pytest.mark.gpu
@pytest.mark.parametrize("tol", [None, 1e-6])
def test_on_a_gpu(tol, free_launches):
    check_on_a_gpu(tol)


def check_on_a_gpu(tol):
    k = covariance(450)
    factor = cholesky(mp.asarray(k, 150), tol=tol, device="gpu")
    assert residual(factor, k) < (tol or 1e-15)
    assert error(k @ factor.solve(k[0], rtol=1e-12), k[0]) <= 1e-12


@pytest.mark.parametrize("tol", [None, 1e-8])
def test_on_workers_the_factor_stays_where_it_is(client, tol):
    with mp.profile() as profile, get_task_stream(client) as stream:
        factor = cholesky(mp.asarray(K, 80), tol=tol)
    assert residual(factor, K) < (tol or 1e-15)
    assert len({t["worker"] for t in stream.data if "cholesky_column" in str(t["key"])}) == 2
    assert profile.errors == ([factor.error] if tol else [])
    if tol is None:
        assert sum(profile.flops.values()) == pytest.approx(641**3 / 3, rel=0.25)
    before = bytes_sent(client)
    assert error(K @ factor.solve(K[0], rtol=1e-7), K[0]) <= 1e-7
    assert bytes_sent(client) - before < factor.L.nbytes / 10


def test_the_meter_counts_what_travels(client):
    k = mp.asarray(K, 128, tol=1e-8).persist()
    wait(k)
    with mp.profile() as profile:
        cholesky(k)
    counted = sum(n for (quantity, _), n in profile._totals.items() if quantity == "bytes")
    assert 0.7 * profile.bytes_moved < counted <= profile.bytes_moved


def test_tiles_that_two_owners_share_are_cut_before_they_are_sent(client):
    k = (mp.standard_normal((2048, 2048), 1024) + 200 * mp.eye(2048, chunks=1024)).persist()
    wait(k)
    before = bytes_sent(client)
    assert cholesky(k).L.numblocks == (8, 8)
    # About half of K's 36 lower tiles of 256 travel, and the 28 in L's first seven rows.
    assert bytes_sent(client) - before < (20 + 28) * 8 * 256**2


@pytest.mark.slow
def test_a_lost_worker_is_survived_during_and_after():
    with stock_cluster(3, silence_logs=50) as client, ThreadPoolExecutor(1) as thread:
        with stalling(client, "cholesky_column", 3) as stalled:
            running = thread.submit(cholesky, mp.asarray(K, 40), tol=1e-8)
            until(stalled)
            kill(client, stalled()[0])
            assert not running.done()
        factor = running.result()
        assert residual(factor, K) <= 1e-8
        kill(client, max(has := client.has_what(), key=lambda address: len(has[address])))
        assert error(K @ factor.solve(K[0], rtol=1e-12), K[0]) <= 1e-12


@pytest.mark.parametrize(("n", "shape"), [(0, (0,)), (0, (0, 3)), (2, (2, 0))])
def test_a_lazy_solve_without_entries(n, shape):
    assert mp.linalg.cholesky(np.eye(n)).solve(da.zeros(shape, chunks=-1)).compute().shape == shape


def test_refining_against_a_singular_matrix_warns_and_stays_finite():
    # Rounding leaves this matrix of rank one a small positive pivot.
    factor = mp.linalg.cholesky(mp.asarray(np.full((2, 2), 983040.0), 1))
    b = np.array(
        [[0.9997909538992271, -1.000488833722273], [0.9995447739910965, -1.0004608827216324]]
    )
    with pytest.warns(mp.AccuracyWarning, match="misses rtol"):
        assert np.isfinite(factor.solve(b, rtol=0.1)).all()
