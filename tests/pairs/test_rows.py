"""Preparing panels, and the values and bounds that follow from them."""

import pickle

import ml_dtypes
import numpy as np
import pytest
from dask.sizeof import sizeof

from dask_gemm_mp.pairs.estimates import list_estimators
from dask_gemm_mp.pairs.redo import redo
from dask_gemm_mp.pairs.rows import METRICS, common_dtype, prepare
from support.panels import INTEGER_KINDS, KINDS, comparing, full_product


def all_values(x, y):
    rows, cols = (v.ravel().astype(np.int32) for v in np.indices((len(x), len(y))))
    return redo(x, y, rows, cols).reshape(len(x), len(y))


def each_kind(shape):
    rng = np.random.default_rng(0)
    for make in KINDS.values():
        yield make(rng, shape).astype(np.float32)
        yield make(rng, shape)
    for make in INTEGER_KINDS.values():
        yield make(rng, shape)


@pytest.mark.parametrize(
    ("dtypes", "expected"),
    [
        ((bool, np.uint64), np.int64),
        ((np.int8, np.float32), np.float32),
        ((np.float16, ml_dtypes.bfloat16), np.float32),
        ((np.int32, np.float32), np.float64),
        ((np.float32, np.float64), np.float64),
    ],
)
def test_common_dtype(dtypes, expected):
    assert common_dtype(*dtypes) == expected


@pytest.mark.parametrize("metric", METRICS)
def test_values_are_those_of_the_full_product(metric):
    for x in each_kind((20, 75)):
        panel = prepare(x, 0, metric)
        values = all_values(panel, panel)
        exact, sizes = full_product(x, x, metric)
        info = np.finfo(values.dtype)
        assert values.dtype == (np.float32 if x.dtype == np.float32 else np.float64)
        assert (abs(values - exact) <= 8 * info.eps * sizes + info.smallest_subnormal).all()
        assert (values == values.T).all()
        if metric != "dot":
            assert (values.diagonal() == 1).all()
        elif x.dtype.kind != "f":
            assert (values == exact).all()


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("depth", [20, 64, 331])
def test_a_value_depends_on_its_two_rows_alone(metric, depth):
    for x in each_kind((50, depth)):
        with comparing("no numba"):
            expected = all_values(*[prepare(x, 0, metric)] * 2)[:7, 3:]
        with comparing("threads"):
            first, last = prepare(x[:7], 0, metric), prepare(np.asfortranarray(x[3:]), 3, metric)
            np.testing.assert_array_equal(all_values(first, last), expected)


def assert_bounded(x, y):
    values = all_values(x, y)
    for estimator in list_estimators(x, y):
        sums = estimator.multiply(*estimator.operands(x, y))
        left, right = estimator.terms(x, y)
        with np.errstate(all="ignore"):
            estimates = sums * right.scales * left.scales[:, None]
            estimates -= np.outer(left.shifts, right.shifts)
            bounds = np.outer(left.errors, right.norms) + np.outer(left.norms, right.errors)
            assert not (estimates + bounds < values).any()
            assert not (estimates - bounds > values).any()


@pytest.mark.parametrize("way", ["half range", "no numba"])
@pytest.mark.parametrize("metric", METRICS)
def test_every_estimate_is_within_its_bound(metric, way):
    with comparing(way):
        for x in each_kind((40, 50)):
            assert_bounded(prepare(x[:20], 0, metric), prepare(x[20:], 0, metric))


@pytest.mark.parametrize(
    ("dtype", "exponents"),
    [
        (np.float32, [(-145, 100), (-145, -145), (-75, -75), (-130, 0), (60, 60), (124, -20)]),
        (np.float64, [(-1070, 900), (-540, -540), (-410, -390), (399, 399), (1020, -500)]),
    ],
)
@pytest.mark.parametrize("way", ["half range", "no numba"])
@pytest.mark.parametrize("metric", METRICS)
def test_huge_and_subnormal_magnitudes(metric, way, dtype, exponents):
    rng = np.random.default_rng(1)
    with comparing(way):
        for pair in exponents:
            x, y = (np.ldexp(rng.uniform(-1, 1, (10, 40)), e).astype(dtype) for e in pair)
            panels = prepare(x, 0, metric), prepare(y, 0, metric)
            assert_bounded(*panels)
            if metric != "dot":
                scaled = (np.ldexp(v, -e) for v, e in zip((x, y), pair, strict=True))
                exact, _ = full_product(*scaled, metric)
                assert abs(all_values(*panels) - exact).max() < 4 * np.finfo(dtype).eps


def test_the_bound_is_nearly_reached():
    # All that int8 loses of x points along y, which loses nothing.
    x = np.array([[127] + [0.49] * 99])
    y = np.array([[0.0] + [1.0] * 99])
    with comparing("half range"):
        panels = prepare(x, 0, "dot"), prepare(y, 0, "dot")
        left, right = list_estimators(*panels)[0].terms(*panels)
    bound = left.errors[0] * right.norms[0] + left.norms[0] * right.errors[0]
    assert 0.49 * 99 <= bound < 0.49 * 99 * (1 + 1e-9)


def test_integers_keep_their_correlation_under_any_mean():
    x = np.random.default_rng(2).integers(0, 200, (6, 30), np.uint64)
    expected = all_values(*[prepare(x, 0, "correlation")] * 2)
    for shifted in (x + np.uint64(2**63 - 100), x.astype(np.int64) - 2**62):
        panel = prepare(shifted, 0, "correlation")
        assert panel.values.dtype == np.int8
        np.testing.assert_array_equal(all_values(panel, panel), expected)


@pytest.mark.parametrize(
    ("row", "metric", "fault"),
    [
        ([1, np.nan, 2], "dot", "NaN"),
        ([1, -np.inf, 2], "cosine", "infinity"),
        ([0.0, 0, 0], "cosine", "no norm"),
        ([0, 0, 0], "cosine", "no norm"),
        ([0.1, 0.1, 0.1], "correlation", "no variance"),
        ([7, 7, 7], "correlation", "no variance"),
    ],
)
def test_a_bad_row_is_named(row, metric, fault):
    with pytest.raises(ValueError, match=f"Row 101 of Y .*{fault}"):
        prepare(np.array([[1, 2, 3], row]), 100, metric, name="Y")


def test_wide_integers_are_exact_or_refused():
    big = 2**40 + 1
    x = prepare(np.array([[big, big, 3]]), 0, "dot")
    assert all_values(x, prepare(np.array([[big, -big, 5]]), 0, "dot")) == 15
    with pytest.raises(OverflowError, match="rows 0 and 4 passes 2"):
        all_values(x, prepare(np.array([[2**13, 0, 0]]), 4, "dot"))
    with pytest.raises(OverflowError, match="Row 1 of X"):
        prepare(np.array([[1], [2**53 + 1]]), 0, "dot")


def test_a_value_beyond_the_dtype_is_refused():
    x = prepare(np.full((1, 3), 1e30, np.float32), 0, "dot")
    with pytest.raises(OverflowError, match="too large for float32"):
        all_values(x, x)


def test_a_panel_is_sized_and_pickled_and_leaves_its_input_alone():
    x = np.random.default_rng(3).normal(size=(50, 400)).astype(np.float32)
    x.flags.writeable = False
    with comparing("threads"):
        panel = prepare(x, 7, "correlation")
        small = prepare(x.astype(np.int8), 0, "cosine")
    assert 5 * x.size < sizeof(panel) < 5.2 * x.size
    assert x.size < sizeof(small) < 1.2 * x.size
    copy = pickle.loads(pickle.dumps(panel))
    assert (copy.start, len(copy)) == (7, 50)
    np.testing.assert_array_equal(all_values(copy, copy), all_values(panel, panel))
