"""`cov` and `corrcoef` against NumPy, pandas and exact arithmetic."""

import math
import warnings
from fractions import Fraction

import dask.array as da
import numpy as np
import pandas as pd
import pytest

import dask_gemm_mp as mp

MODES = ("propagate", "pairwise", "mean")
KINDS = ("normal", "float32", "genotypes", "bytes", "counts", "far", "far whole", "scales", "steps")


def draw(kind, seed, share_missing=0.2, shape=(7, 23)):
    """Draw variables in rows. Some rows are complete, so that "propagate" leaves values."""
    rng = np.random.default_rng(seed)
    normal = rng.normal(size=shape) + rng.normal(size=shape[1])
    column = (shape[0], 1)
    x = {
        "normal": lambda: normal,
        "float32": lambda: (normal + 100).astype(np.float32),
        "genotypes": lambda: rng.binomial(2, rng.random(column) ** 3, shape) * 1.0,
        "bytes": lambda: np.where(rng.random(shape) < 0.1, -128.0, 127 - rng.integers(0, 2, shape)),
        "counts": lambda: np.rint(normal * 10.0 ** rng.integers(1, 7, column)),
        "far": lambda: normal + 10.0 ** rng.integers(6, 15, column),
        "far whole": lambda: np.rint(normal) + 2.0**52,
        "scales": lambda: normal * 10.0 ** rng.integers(-140, 140, column),
        # The mean over some shared observations is far from the overall one.
        "steps": lambda: normal + 1e9 * (np.arange(shape[1]) < 9) * rng.integers(0, 2, column),
    }[kind]()
    x[2:][rng.random(x[2:].shape) < share_missing] = np.nan
    if kind == "steps":
        x[-1, :9] = x[-2, 9:] = np.nan
    return x


def exact(x, missing, ddof=None):
    """Return the covariances, or without `ddof` the correlations, and the scale of each."""
    rows = [[None if math.isnan(v) else Fraction(v) for v in row] for row in x.tolist()]
    if missing == "mean":
        for row in rows:
            present = [v for v in row if v is not None]
            row[:] = [sum(present) / len(present) if present and v is None else v for v in row]
    values = np.full((len(x), len(x)), np.nan)
    scales = np.zeros_like(values)
    for i, j in np.ndindex(values.shape):
        shared = [(a, b) for a, b in zip(rows[i], rows[j], strict=True) if None not in (a, b)]
        n = len(shared)
        if n <= (ddof or 0) or (missing != "pairwise" and n < x.shape[1]):
            continue
        mean_a, mean_b = (sum(side) / n for side in zip(*shared, strict=True))
        ab = sum((a - mean_a) * (b - mean_b) for a, b in shared)
        aa = sum((a - mean_a) ** 2 for a, _ in shared)
        bb = sum((b - mean_b) ** 2 for _, b in shared)
        if ddof is not None:
            values[i, j] = ab / (n - ddof)
            scales[i, j] = math.sqrt(aa) * math.sqrt(bb) / (n - ddof)
        elif aa and bb:
            values[i, j] = math.sqrt(ab**2 / (aa * bb)) * (1 if ab > 0 else -1)
            scales[i, j] = 1
    return values, scales


def assert_exact(result, reference, within):
    values, scales = reference
    assert np.array_equal(result, result.T, equal_nan=True)
    assert np.array_equal(np.isnan(result), np.isnan(values))
    assert not (abs(result - values) > within * scales).any()


@pytest.mark.parametrize("missing", MODES)
@pytest.mark.parametrize("kind", KINDS)
def test_no_digits_are_lost(kind, missing):
    within = 1e-12 if missing == "pairwise" else 4e-15
    for seed, share_missing in enumerate([0.1, 0.6]):
        x = draw(kind, seed, share_missing)
        tiled = mp.asarray(x, chunks=(3, 8))
        covariances = mp.cov(tiled, missing=missing, ddof=seed).compute()
        assert_exact(covariances, exact(x, missing, seed), within)
        correlations = mp.corrcoef(tiled.T, rowvar=False, missing=missing).compute()
        assert_exact(correlations, exact(x, missing), within)
        assert not (abs(correlations) > 1).any()
        assert all(value == 1 or np.isnan(value) for value in correlations.diagonal())


@pytest.mark.parametrize("size", [10, 1e3, 1e12])
def test_outliers_in_the_gaps_of_another_variable_cost_no_digits(size, monkeypatch):
    monkeypatch.setattr("dask_gemm_mp.backend.methods.integers._LEAST_SPARSE_PRODUCTS", 0)
    x = draw("normal", 0, 0.03, shape=(7, 100))
    x[0, :2] = size, -size
    x[1, :2] = np.nan
    assert_exact(mp.cov(x, missing="pairwise").compute(), exact(x, "pairwise", 1), 1e-12)
    assert_exact(mp.corrcoef(x, missing="pairwise").compute(), exact(x, "pairwise"), 1e-12)


@pytest.mark.parametrize("dtype", [bool, "i1", "u1", "i2", "i8", "f2", "f4", "f8"])
def test_every_dtype_gives_numpys_values_in_float64(dtype):
    x = np.random.default_rng(0).integers(0, 2 if dtype is bool else 256, (5, 40)).astype(dtype)
    for ours, theirs in [(mp.cov(x), np.cov(x)), (mp.corrcoef(x), np.corrcoef(x))]:
        assert isinstance(ours, mp.MixedArray)
        assert ours.dtype == np.float64
        np.testing.assert_allclose(ours.compute(), theirs, rtol=1e-12, atol=1e-15)


def awkward(whole):
    x = draw("genotypes" if whole else "normal", 3, shape=(10, 12))
    x[0] = np.arange(12)
    x[2] = 3
    x[3] = np.nan
    x[4, 1:] = np.nan
    x[5, :2] = np.inf, -np.inf
    # The first is constant over the observations that it shares with the second.
    x[6, :6] = 2 if whole else 0.1
    x[7, 6:] = np.nan
    return x


@pytest.mark.parametrize("whole", [False, True])
def test_pairwise_gives_pandas_values(whole):
    frame = pd.DataFrame(awkward(whole).T)
    for ours, theirs in [(mp.corrcoef, frame.corr()), (mp.cov, frame.cov())]:
        result = ours(frame, rowvar=False, missing="pairwise").compute()
        np.testing.assert_allclose(result, theirs, rtol=0, atol=1e-13)


@pytest.mark.parametrize("missing", ["propagate", "mean"])
@pytest.mark.parametrize("whole", [False, True])
def test_nan_inf_and_constants_give_numpys_values(whole, missing):
    x = awkward(whole)
    x[4, 0] = 1
    with warnings.catch_warnings(action="ignore"):
        means = np.nanmean(x, 1, keepdims=True)
        filled = np.where(np.isnan(x), means, x) if missing == "mean" else x
        expected = np.cov(filled), np.corrcoef(filled)
    for ours, theirs in zip((mp.cov, mp.corrcoef), expected, strict=True):
        np.testing.assert_allclose(ours(x, missing=missing).compute(), theirs, rtol=0, atol=1e-13)


@pytest.mark.parametrize("dtype", ["i1", "f8"])
@pytest.mark.parametrize("shape", [(3, 1), (3, 0), (0, 3), (3, 2), (4,)])
def test_too_few_observations_give_what_numpy_and_pandas_give(shape, dtype):
    x = (np.arange(math.prod(shape)) ** 2).reshape(shape).astype(dtype)
    with warnings.catch_warnings(action="ignore"):
        for ddof in (0, 1, 3):
            expected = np.atleast_2d(np.cov(x, ddof=ddof))
            np.testing.assert_allclose(mp.cov(x, ddof=ddof).compute(), expected, strict=True)
        np.testing.assert_allclose(mp.corrcoef(x).compute(), np.atleast_2d(np.corrcoef(x)))
        expected = pd.DataFrame(x.T).corr()
    np.testing.assert_allclose(mp.corrcoef(x, missing="pairwise").compute(), expected)


def test_a_fill_value_that_is_not_shared_costs_no_digits():
    x = draw("normal", 0)
    x[0, :2] = 1e36, -1e36
    x[1, 0] = 1e36
    x[2:, :2] = np.nan
    assert_exact(mp.cov(x, missing="pairwise").compute(), exact(x, "pairwise", 1), 1e-12)


@pytest.mark.parametrize("missing", MODES)
@pytest.mark.parametrize("kind", ["far", "genotypes", "counts"])
def test_tol_is_met_on_a_unit_diagonal(kind, missing):
    x = draw(kind, 1, 0 if missing == "propagate" else 0.1, (40, 600))
    if kind == "far":
        x *= 10.0 ** np.linspace(-6, 6, len(x))[:, None]
    for function in (mp.cov, mp.corrcoef):
        expected = np.nan_to_num(function(x, missing=missing).compute())
        unit = np.sqrt(np.where(expected.diagonal() > 0, expected.diagonal(), 1))
        with mp.profile() as profile:
            result = function(mp.asarray(x, chunks=(20, 300)), missing=missing, tol=1e-4).compute()
        assert np.array_equal(result, result.T, equal_nan=True)
        for scale in (np.outer(unit, unit), 1):
            error = np.linalg.norm((np.nan_to_num(result) - expected) / scale)
            assert error <= 1e-4 * np.linalg.norm(expected / scale)
        if missing != "pairwise":
            assert not profile.flops.get("float64")


def test_a_tol_that_float64_may_miss_warns():
    with pytest.warns(mp.AccuracyWarning, match="may be missed"):
        mp.corrcoef(draw("normal", 0), missing="pairwise", tol=1e-15)


@pytest.mark.parametrize(
    ("x", "options", "error", "message"),
    [
        (np.ones((2, 2)), {"missing": "drop"}, ValueError, "missing must be"),
        (np.ones((2, 2)), {"ddof": 0.5}, ValueError, "ddof must be an integer"),
        (np.ones((2, 2)), {"tol": -1}, ValueError, "tol"),
        (np.ones((2, 2, 2)), {}, ValueError, "1 or 2 axes"),
        (np.ones((2, 2), complex), {}, TypeError, "complex"),
    ],
)
def test_bad_arguments_are_refused(x, options, error, message):
    with pytest.raises(error, match=message):
        mp.cov(x, **options)


@pytest.mark.parametrize("seed", range(12))
def test_any_tiles_give_the_same_values(seed):
    """Tiles may be empty, or so large that they are read in strips, and in either order."""
    rng = np.random.default_rng(seed)
    shape = (70, 1100) if seed < 3 else tuple(rng.integers(2, 20, 2))
    x = draw(("steps", "genotypes", "counts")[seed % 3], seed, shape=shape)
    x[:, -1] = x[:, 0]
    frame = pd.DataFrame(x.T)
    cuts = [np.diff([0, *sorted(rng.integers(0, n + 1, seed // 3)), n]).tolist() for n in x.T.shape]
    tiled = mp.from_function(lambda rows, cols: x.T[rows, cols], x.T.shape, tuple(map(tuple, cuts)))
    for missing, table in [("pairwise", frame), ("mean", frame.fillna(frame.mean()))]:
        result = mp.corrcoef(tiled, rowvar=False, missing=missing).compute()
        # pandas keeps 7 digits beside the steps.
        within = 1e-5 if seed % 3 == 0 else 1e-12
        np.testing.assert_allclose(result, table.corr(), rtol=0, atol=within)


@pytest.mark.parametrize("missing", MODES)
def test_long_int8_series_lose_no_digits(missing):
    """The mean is as far from the shift as int8 allows, and n·Σz² is past 2⁵³."""
    n = 1_000_003
    x = np.full((2, n), 127, np.int8)
    x[0, 0] = x[1, 1] = -128
    data = da.from_array(x if missing == "propagate" else np.ma.masked_array(x), (2, 2**18))
    result = mp.cov(data, missing=missing).compute()
    expected = 255**2 / n * np.array([[1, -1 / (n - 1)], [-1 / (n - 1), 1]])
    np.testing.assert_allclose(result, expected, rtol=0, atol=1e-13 * expected.max())


@pytest.mark.parametrize("shape", [(3, 0), (3, 1), (0, 3), (3, 4)])
@pytest.mark.parametrize("value", [0.1, np.nan])
def test_tol_takes_data_without_variance(shape, value):
    x = np.full(shape, value)
    np.testing.assert_array_equal(mp.cov(x, tol=1e-6).compute(), mp.cov(x).compute())
    assert np.isnan(mp.corrcoef(x, tol=1e-6).compute()).all()
