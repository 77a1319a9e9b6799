"""The accuracy contracts."""

import itertools
import warnings

import dask
import numpy as np
import pytest
import scipy.stats
from hypothesis import given, settings
from hypothesis import strategies as st

import dask_gemm_mp as mp
from dask_gemm_mp.backend import cpu, probes
from dask_gemm_mp.product.choice import budget
from dask_gemm_mp.product.choice.knapsack import cheapest
from support import FORMATS, error, normal
from support.spies import uncopied

N = 192
COVARIANCES = [("exponential", 0.03), ("exponential", 0.1), ("squared_exponential", 0.1)]


def hard_pair(kind, n=N, seed=0):
    rng = np.random.default_rng(seed)
    a, b = rng.standard_normal((2, n, n))
    scales = 10.0 ** rng.uniform(-12, 12, n)
    spike = np.full((n, n), 2.4e-4)
    spike[:, 0] = 1
    decay = np.exp(-abs(np.subtract.outer(*[np.arange(n)] * 2)) * 100 / n)
    return {
        "normal": (a, b),
        "uniform": rng.uniform(size=(2, n, n)),
        "constant": (np.full((n, n), 1.37), np.full((n, n), 0.731)),
        "spike": (spike, spike.T.copy()),
        "inverse": (a, np.linalg.inv(a)),
        "outer scales": (scales[:, None] * a, b * scales),
        "inner scales": (a * scales, b / scales[:, None]),
        "sorted scales": (a * np.sort(scales), b / np.sort(scales)[:, None]),
        "decay": (decay, decay * b),
        "offset": (a + 1000, b - b.mean(0)),
        "huge": (a * 1e200, b * 1e100),
        "tiny": (a * 1e-200, b * 1e-80),
        "opposite": (a * 1e305, b * 1e-305),
    }[kind]


KINDS = [
    *("normal", "uniform", "constant", "spike", "inverse", "outer scales", "inner scales"),
    *("sorted scales", "decay", "offset", "huge", "tiny", "opposite"),
]


def exact_product(a, b):
    return a.astype(np.longdouble) @ b.astype(np.longdouble)


@pytest.mark.parametrize("kind", KINDS)
def test_hard_products_meet_every_tolerance(kind):
    a, b = hard_pair(kind)
    exact = exact_product(a, b)
    for tol in (0.3, 1e-2, 1e-4, 3e-6, 1e-6, 1e-8, 1e-10):
        with mp.profile() as profile:
            measured = error(mp.gemm(mp.asarray(a, 32), mp.asarray(b, 32), tol=tol), exact)
        assert measured <= tol
        assert profile.error == pytest.approx(measured, rel=0.8, abs=tol / 100)


@settings(max_examples=100)
@given(
    kind=st.sampled_from(KINDS[:-3]),
    n=st.integers(2, 90),
    tile=st.integers(3, 40),
    log_tol=st.floats(-16, 0),
    cancel=st.sampled_from([None, 1, 1e-3, 1e-7, 1e-13]),
    precision=st.sampled_from([None, None, "50D:50S", "25S:25H:25B:25Q"]),
    grid=st.sampled_from([None, (2, 2), (1, 3)]),
    alpha=st.sampled_from([1, -0.7, 1e-40, 1e40]),
    seed=st.integers(0, 999),
)
def test_a_miss_is_never_silent(kind, n, tile, log_tol, cancel, precision, grid, alpha, seed):
    tile = max(tile, n // 8)
    a, b = (mp.asarray(x, tile, precision, seed=seed) for x in hard_pair(kind, n, seed))
    exact, c = alpha * exact_product(a.compute(), b.compute()), None
    if cancel:
        c = (exact * (1 + cancel * normal(n, n, seed=seed))).astype(float)
        exact = exact - c
    with (
        warnings.catch_warnings(record=True) as caught,
        dask.config.set({"gemm-mp.block-side": 16}),
    ):
        warnings.simplefilter("always")
        result = mp.gemm(a, b, c, alpha=alpha, beta=-1, tol=10**log_tol, grid=grid).compute()
    assert {w.category for w in caught} <= {mp.AccuracyWarning}
    if not caught:
        assert error(result, exact) <= 10**log_tol
    elif cancel in (None, 1) and precision is None and kind not in ("inverse", "offset"):
        assert log_tol < -13


@pytest.mark.parametrize("n", [64, 1024])
def test_normal_data_at_1e_5_runs_in_float32(n):
    a, b = (mp.standard_normal((n, n), n // 4, seed=s) for s in (0, 1))
    with mp.profile() as profile:
        product = mp.gemm(a, b, tol=1e-5).persist()
    assert profile.flops == {"float32": 2 * n**3}
    assert product.nbytes == 4 * n**2
    assert product.dtype == np.float64
    assert min(profile.kernel_time, profile.conversion_time, profile.check_time) > 0
    assert profile.error == pytest.approx(error(product, a.compute() @ b.compute()), rel=0.2)


def test_float64_at_1e_14_needs_no_warning():
    a, b = normal(512, 512), normal(512, 512, seed=1)
    assert mp.plan(a, b, tol=1e-14).flops == {"float64": 2 * 512**3, "skipped": 0}
    assert error(mp.gemm(a, b, tol=1e-14), a @ b) < 1e-14


@pytest.mark.parametrize("grid", [None, (2, 2)])
def test_what_the_model_gets_wrong_is_redone_in_float64(grid, monkeypatch):
    gemm = cpu.gemm

    def sloppy(a, b, out, fmt, alpha):
        gemm(a, b, out, fmt, alpha * (1.001 if out.dtype == np.float32 else 1))

    monkeypatch.setattr(cpu, "gemm", sloppy)
    a, b = hard_pair("normal")
    left = mp.asarray(a, 32)
    assert mp.plan(left, b, tol=1e-5, grid=grid).flops["float32"] == 2 * N**3
    with mp.profile() as profile:
        assert error(mp.gemm(left, b, tol=1e-5, grid=grid), a @ b) < 1e-5
    assert profile.flops == {"float64": 2 * N**3, "float32": 2 * N**3}


def test_rounding_that_all_goes_one_way_is_caught():
    a = np.full((64, 4096), 2.4e-4)
    a[:, ::256] = 1
    left, right, exact = mp.asarray(a, (32, 256)), mp.asarray(a.T.copy(), (256, 32)), a @ a.T
    assert error(mp.gemm(left, right, compute="float32"), exact) > 5e-6
    with mp.profile() as profile:
        assert error(mp.gemm(left, right, tol=5e-6), exact) <= 5e-6
    assert set(profile.flops) == {"float32", "float64"}


def test_where_float64_cannot_meet_tol_it_runs_with_a_warning():
    a, b = hard_pair("normal")
    for c, tol in [(None, 1e-18), (-(a @ b), 1e-6)]:
        with pytest.warns(mp.AccuracyWarning, match="float64 cannot meet"):
            product = mp.gemm(a, b, c, tol=tol)
        with mp.profile() as profile:
            product.compute()
        assert profile.flops == {"float64": 2 * N**3}


def test_the_audit_warns_of_a_miss_in_float64_that_no_model_foresaw():
    a = np.full((8, 4096), 1e-8)
    a[:, ::256] = 1
    product = mp.gemm(a, a.T.copy(), tol=3e-15)
    with pytest.warns(mp.AccuracyWarning, match="may miss tol=3e-15"):
        values = product.compute()
    assert error(values, exact_product(a, a.T)) > 3e-15


@pytest.mark.parametrize("scale", [1.0, 2.0**400])
def test_a_lazy_operand_keeps_merged_tiles_that_no_one_scale_holds(scale):
    x = np.random.default_rng(0).standard_normal((8, 8)) * scale
    x[4:] *= 2.0**-14
    merged = mp.asarray(x, 4, "float8_e4m3fn").rechunk(8)
    values = merged.compute() / scale
    for a, b, exact in (merged, merged, values @ values), (merged.T, merged, values.T @ values):
        missed = mp.gemm(a, b, tol=1e-12).compute() / scale**2 - exact
        assert np.linalg.norm(missed) <= 1e-12 * np.linalg.norm(exact)


def test_zero_products_need_no_warning_and_no_memory():
    product = mp.gemm(np.zeros((8, 8)), normal(8, 8), tol=1e-9)
    assert product.nbytes == 0
    assert not product.compute().any()


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_a_result_beyond_float32_becomes_float64(scale):
    a = (normal(16, 16) * scale).astype(np.float32)
    assert error(mp.gemm(a, a, tol=1e-4), exact_product(a, a)) < 1e-4


def test_the_result_is_as_narrow_as_tol_allows():
    a = mp.asarray(normal(64, 64).astype(np.float32), 16)
    for tol, name in [(0.1, FORMATS[4]), (1e-3, "float16"), (1e-5, "float32"), (1e-10, "float64")]:
        assert mp.gemm(a, a, tol=tol).precision.shares == {name: 1.0}
    assert mp.gemm(a, a, a, tol=0.1).precision == a.precision


@pytest.mark.parametrize(("kernel", "length"), COVARIANCES)
def test_covariance_products_skip_and_balance(kernel, length):
    k = mp.testing.covariance(1024, kernel, length, chunks=32).persist()
    dense = k.compute()
    for tol in (1e-4, 1e-8, 1e-12):
        product = mp.gemm(k, k, tol=tol, grid=(2, 2))
        assert error(product, dense @ dense) <= tol
        for grid, symmetry in itertools.product([(1, 2), (2, 2), (4, 4)], (True, False)):
            with dask.config.set({"gemm-mp.find-symmetry": symmetry, "gemm-mp.block-side": 256}):
                assert mp.plan(k, k, tol=tol, grid=grid).imbalance <= 1.1
    if length == 0.03:
        flops = mp.plan(k, k, tol=1e-8).flops
        assert flops["skipped"] > flops["float32"] > flops["float64"] > 0
        assert mp.gemm(k, k, tol=1e-8).nbytes < 0.7 * dense.nbytes


@pytest.mark.parametrize("grid", [None, (2, 3)])
def test_a_result_that_is_symmetric_takes_half_the_work(grid):
    x = normal(96, 96)
    k = mp.asarray(x + x.T, 8)
    square, dense = mp.gemm(k, k, compute="float64").persist(), k.compute()
    with dask.config.set({"gemm-mp.block-side": 16}):
        for operands, exact in [
            ((k, k), dense @ dense),
            ((square, k, k), dense @ dense @ dense + dense),
        ]:
            with mp.profile() as profile:
                result = mp.gemm(*operands, tol=1e-5, grid=grid).compute()
            assert error(result, exact) < 1e-5
            assert sum(profile.flops.values()) < 0.55 * 2 * 96**3
            np.testing.assert_array_equal(result, result.T)
    with dask.config.set({"gemm-mp.find-symmetry": False}):
        assert mp.plan(k, k, tol=1e-5).flops["skipped"] == 0


@pytest.mark.parametrize("skew", [1e-3, 1e-5, 1e-6, 1e-7, 1e-8, 1e-9])
def test_a_result_that_is_only_nearly_symmetric_is_not_mistaken(skew):
    x = normal(64, 64)
    k = x + x.T
    k[3, 40] += skew * np.linalg.norm(k)
    assert error(mp.gemm(mp.asarray(k, 8), np.eye(64), tol=1e-6), k) <= 1e-6


def test_points_in_random_order_leave_nothing_to_gain():
    k = mp.testing.covariance(1024, "exponential", 0.03, order="random", chunks=128)
    with dask.config.set({"gemm-mp.find-symmetry": False}):
        assert mp.plan(k, k, tol=1e-8).flops["float64"] > 0.95 * 2 * 1024**3


def test_norms_that_are_known_are_not_measured_again():
    def norms_time(*operands):
        with mp.profile() as profile:
            mp.plan(*operands, tol=1e-6)
        return profile._totals["check", "norms"]

    a, fitted = mp.standard_normal((32, 32), 8), mp.asarray(normal(32, 32), 8, tol=1e-3)
    assert norms_time(a, a) > 0
    assert norms_time(fitted.T, fitted.persist(), mp.eye(32, 8)) == 0
    tiles = fitted.compute().reshape(4, 8, 4, 8)
    np.testing.assert_allclose(2**fitted._matrix.table.norms, np.linalg.norm(tiles, axis=(1, 3)))


def test_products_repeat_bit_for_bit():
    k = mp.testing.covariance(256, "exponential", 0.03, chunks=32)
    first, second = (mp.gemm(k, k, tol=1e-8).compute(scheduler=s) for s in ("threads", "sync"))
    np.testing.assert_array_equal(first, second)


def test_the_stated_chances_of_a_miss():
    p = probes.COUNT
    assert scipy.stats.chi2.sf(p * budget.NORM_MARGIN**2, p) < 1.1e-7
    # The estimate for a skew matrix of rank 2 is √(χ²ₚ·χ²ₚ₋₁)/p times its norm.
    low = (p / budget.SKEW_MARGIN) ** 2
    assert scipy.stats.chi2(p).expect(lambda x: scipy.stats.chi2.cdf(low / x, p - 1)) < 1e-9
    assert scipy.stats.f.cdf(budget.ERROR_MARGIN**-2, p, p) < 6.4e-7


@pytest.mark.parametrize("kind", KINDS)
def test_storage_meets_tol(kind):
    x = hard_pair(kind)[1]
    sizes = []
    for tol in (0.5, 1e-2, 1e-4, 1e-8, 1e-12, 1e-300):
        stored = mp.asarray(x, 40, tol=tol)
        assert error(stored, x) <= tol
        assert stored.precision == mp.asarray(x, 40).with_precision(tol=tol).precision
        sizes.append(stored.nbytes)
    assert sizes == sorted(sizes)


def test_storage_spends_the_whole_budget():
    x = normal(160, 160)
    stored = mp.asarray(x, 16, tol=1e-4)
    assert set(stored.precision.shares) == {"float32", "float16"}
    assert 0.95e-4 < error(stored, x) <= 1e-4


def test_a_symmetric_matrix_gets_a_symmetric_map():
    x = normal(160, 160)
    for tol in (1e-2, 1e-4, 1e-8):
        precision = mp.asarray(x + x.T, 16, tol=tol).precision
        assert len(precision.shares) > 1
        assert precision == precision.T


def test_covariance_is_stored_in_under_045_of_its_bytes():
    k = mp.testing.covariance(1024, "exponential", 0.03, chunks=32, tol=1e-8)
    assert k.nbytes <= 0.45 * 8 * 1024**2
    assert k.precision == k.precision.T
    assert error(k, mp.testing.covariance(1024, "exponential", 0.03).compute()) <= 1e-8


def test_storage_keeps_tiles_that_are_not_finite():
    x = normal(8, 8)
    x[0, 0], x[7, 7] = np.nan, -np.inf
    stored = mp.asarray(x, 4, tol=1e-2).compute()
    np.testing.assert_array_equal(stored[:4, :4], x[:4, :4])
    assert error(np.nan_to_num(stored, neginf=0), np.nan_to_num(x, neginf=0)) < 1e-2


def test_dropped_tiles_are_never_made_again():
    calls = []

    @uncopied
    def diagonal(rows, cols):
        calls.append(rows == cols)
        return np.full((4, 4), float(rows == cols))

    matrix = mp.from_function(diagonal, (16, 16), 4, tol=1e-9)
    calls.clear()
    assert matrix.compute().sum() == 64
    assert calls == [True] * 4
    assert mp.plan(matrix, matrix, grid=(2, 2)).flops["skipped"] == 2 * (16**3 - 4 * 4**3)


def test_the_knapsack_is_feasible_and_near_the_best():
    costs, items = np.tile([0.0, 1, 2, 4], (5, 1)), np.arange(5)
    choices = np.array(list(itertools.product(range(4), repeat=5)))
    excess = []
    for seed in range(1000):
        errors = np.random.default_rng(seed).uniform(size=(5, 4)) ** 4
        errors = np.sort(errors)[:, ::-1] * [1, 1, 1, 0]
        choice = cheapest(costs, errors, 0.3)
        assert errors[items, choice].sum() <= 0.3
        feasible = choices[errors[items, choices].sum(1) <= 0.3]
        excess.append(costs[items, choice].sum() - costs[items, feasible].sum(1).min())
    # The search is greedy, so it may miss the best by one step between two options.
    assert max(excess) <= 2
    assert np.mean(np.array(excess) <= 1) > 0.99
    assert np.mean(excess) < 0.1


def test_covariance_matrices_follow_their_formulas():
    xy = mp.testing.points(64, seed=2)
    assert abs(xy * 8 % 1 - 0.5).max() <= 0.4
    assert (xy[:16] < 0.5).all()  # Morton order fills one quadrant first.
    r = np.linalg.norm(xy[:, None] - xy, axis=2)
    for kernel, exact in [("exponential", -r / 0.1), ("squared_exponential", -(r**2) / 0.02)]:
        k = mp.testing.covariance(64, kernel, 0.1, chunks=20, seed=2)
        np.testing.assert_allclose(k.compute(), np.exp(exact), rtol=1e-12)


def test_relative_error_finds_a_known_error():
    a, b, c = normal(3, 128, 128)
    exact = 2 * a @ b - c
    wrong = exact + 1e-5 * normal(128, 128, seed=1)
    estimate = mp.testing.relative_error(wrong, a, b, c, alpha=2, beta=-1)
    assert estimate == pytest.approx(error(wrong, exact), rel=0.15)
