"""A Gram matrix meets tol on a unit diagonal too, and tol leaves the dtype alone."""

import numpy as np
import pytest

import dask_gemm_mp as mp
from dask_gemm_mp.product.choice import for_tol
from support import error, normal

UNITS = {
    "halves": np.repeat([1, 1e-5], 64),
    "mild": np.repeat([1, 0.2], 64),
    "one small": np.where(np.arange(128) == 70, 1e-7, 1),
    "one large": np.where(np.arange(128) == 70, 1e6, 1),
    "graded": np.logspace(0, -12, 128),
}


def error_in_units(result, exact):
    units = np.sqrt(np.outer(exact.diagonal(), exact.diagonal()))
    return error(np.asarray(result) / units, exact / units)


@pytest.mark.parametrize("units", UNITS)
@pytest.mark.parametrize("tol", [1e-1, 1e-4, 1e-8])
@pytest.mark.parametrize("chunks", [32, 128])
def test_variables_in_small_units_keep_their_variances(units, tol, chunks):
    x = normal(100, 128) * UNITS[units]
    a = mp.asarray(x, chunks)
    gram = mp.gemm(a.T, a, tol=tol).compute()
    assert error(gram, x.T @ x) <= tol
    assert error_in_units(gram, x.T @ x) <= tol


def test_the_other_ways_to_write_a_gram_matrix():
    x, w = normal(500, 512) * np.repeat([1, 1e-5], 256), np.linspace(1, 2, 500)
    ridge = 1e-9 * np.eye(512)
    for result, exact in [
        (mp.gemm(x.T, x, tol=1e-8), x.T @ x),
        (mp.gemm(x.T.copy(), x, tol=1e-8), x.T @ x),
        (mp.gemm(x.T * w, x, tol=1e-8), x.T * w @ x),
        (mp.gemm(x.T, x, ridge, alpha=0.002, tol=1e-8), 0.002 * x.T @ x + ridge),
        (mp.einsum("ti,tj->ij", x, x, tol=1e-8), x.T @ x),
    ]:
        assert error_in_units(result, exact) <= 1e-8


def test_a_gram_matrix_of_factors():
    x = normal(256, 3) @ normal(3, 256, seed=1) * np.repeat([1, 1e-3], 128)
    a = mp.asarray(x, 128, tol=1e-12)
    assert (a.ranks > 0).all()
    stored = a.compute()
    assert error_in_units(mp.gemm(a.T, a, tol=1e-4), stored.T @ stored) <= 1e-4


@pytest.mark.parametrize("units", ["mild", "graded", "one small"])
@pytest.mark.parametrize("tol", [1e-2, 1e-6])
def test_a_gpus_narrow_methods_are_checked_in_units(cupy, units, tol):
    x = normal(100, 128) * UNITS[units]
    a = mp.asarray(x, 64)
    gram = mp.gemm(a.T, a, tol=tol, device="gpu").compute()
    assert error_in_units(gram, x.T @ x) <= tol


def test_a_variable_that_is_zero_asks_for_nothing():
    x = normal(500, 128) * (np.arange(128) != 3)
    assert not mp.plan(x.T, x, tol=1e-4).flops.get("float64")


@pytest.mark.parametrize("units", [UNITS["halves"], np.tile([1, 1e-4, 30, 0.1], 32)])
def test_uneven_units_still_run_in_float32(units):
    x = (normal(100, 128) * units).astype(np.float32)
    a = mp.asarray(x, 32)
    with mp.profile() as profile:
        gram = mp.gemm(a.T, a, tol=1e-4).compute()
    assert not profile.flops.get("float64")
    assert gram.dtype == np.float32
    assert error_in_units(gram, x.T.astype(float) @ x) <= 1e-4


@pytest.mark.parametrize("tol", [1e-2, 5e-6, 1e-10])
def test_an_even_diagonal_changes_no_plan(monkeypatch, tol):
    a = mp.asarray(normal(500, 256), 64)
    weighted = mp.gemm(a.T, a, tol=tol)
    monkeypatch.setattr(for_tol, "_weights", lambda *_: None)
    assert mp.gemm(a.T, a, tol=tol).name == weighted.name


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("options", [{"tol": 1e-4}, {"tol": 1e-7}, {"atol": 1.0}])
def test_nan_keeps_a_float32_product_float32(bad, options):
    x, y = (normal(64, 64, seed=seed).astype(np.float32) for seed in range(2))
    x[3, 5] = bad
    result = mp.gemm(mp.asarray(x, 16), y, **options)
    values = result.compute()
    assert result.dtype == values.dtype == np.float32
    assert not np.isfinite(values[3]).any()
    assert error(values[4:], x[4:].astype(float) @ y) <= 1e-7


@pytest.mark.parametrize("tol", [1e-3, 1e-6, 2e-7, 1e-7])
def test_skipping_and_compressing_keep_float32(tol):
    k = mp.testing.covariance(256, "exponential", 0.01, chunks=32).compute().astype(np.float32)
    exact = k.astype(float) @ k
    result = mp.gemm(mp.asarray(k, 32), k.copy(), k, tol=tol)
    assert result.dtype == np.float32
    assert error(result, exact + k) <= tol


def test_a_result_that_cancels_keeps_float32():
    ones = np.ones((4, 2), np.float32)
    with pytest.warns(mp.AccuracyWarning, match="cancels"):
        result = mp.gemm(ones, np.array([[1], [-1]], np.float32), tol=1e-4)
    np.testing.assert_array_equal(result.compute(), np.zeros((4, 1), np.float32), strict=True)


def test_only_a_tol_that_float32_cannot_hold_gives_float64():
    x = normal(16, 16).astype(np.float32)
    assert mp.gemm(x, x, tol=1e-10).dtype == np.float64
    x[0, 0] = np.nan
    assert mp.gemm(x, x, tol=1e-10).dtype == np.float64
