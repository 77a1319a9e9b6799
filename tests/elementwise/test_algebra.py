"""Whole jobs with a MixedArray: arithmetic, slicing, reductions and NumPy's protocols."""

import operator
import pickle

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse.linalg
from hypothesis import given
from hypothesis import strategies as st

import dask_gemm_mp as mp
from support import ALL_SIX, FORMATS, error, normal


@pytest.fixture
def x():
    return mp.asarray(normal(23, 17) * np.logspace(-4, 4, 17), (5, 4), ALL_SIX)


def test_kriging():
    n, nugget = 400, 0.01
    y = np.sin(6 * mp.testing.points(n)).sum(1)
    K = mp.testing.covariance(n, "exponential", 0.1, chunks=100, tol=1e-10)
    system = (K + nugget * mp.eye(n, chunks=100)).persist()
    weights, failed = scipy.sparse.linalg.cg(
        scipy.sparse.linalg.aslinearoperator(system), y, rtol=1e-9
    )
    assert not failed
    dense = mp.testing.covariance(n, "exponential", 0.1).compute() + nugget * np.eye(n)
    assert error(weights, np.linalg.solve(dense, y)) < 1e-6


@pytest.mark.parametrize("tol", [None, 1e-10])
def test_mcweeny_purification(tol):
    n = 128
    h = np.diag(np.resize([1.0, -1.0], n)) + 0.2 * (np.eye(n, k=1) + np.eye(n, k=-1))
    P = mp.asarray(np.eye(n) / 2 - h / 3, chunks=16, tol=tol)
    for _ in range(20):
        P2 = P.mp_matmul(P, tol=tol).persist()
        if (P2 - P).norm().compute() < 1e-7:
            break
        P = (
            3 * P2 - 2 * P2 @ P if tol is None else mp.gemm(P2, P, P2, alpha=-2, beta=3, tol=tol)
        ).persist()
    occupied = np.linalg.eigh(h)[1][:, : n // 2]
    assert error(P, occupied @ occupied.T) < 1e-7
    assert P.trace().compute() == pytest.approx(n / 2)


def test_gram_matrix_of_tall_float32_in_float64():
    tall = (1000 + normal(20_000, 12)).astype(np.float32)
    X = da.from_array(tall, (1000, 12))
    gram = X.T.mp_matmul(X, compute="float64")
    assert gram.dtype == np.float64
    assert error(gram, tall.astype(np.longdouble).T @ tall) < 1e-15


@pytest.mark.parametrize("op", [operator.add, operator.sub, operator.mul])
@pytest.mark.parametrize(("dtype", "full"), [(np.float64, "D"), (np.float32, "S")])
def test_without_tol_nothing_is_rounded_below_the_dtype(op, dtype, full):
    a = mp.asarray(normal(4, 6).astype(dtype), 2, [[full, "S", "H"], ["H", "Q", "Z"]])
    b = mp.asarray(normal(4, 6, seed=1).astype(dtype), 2, [["Q", "H", "Z"], ["B", "E", "Z"]])
    result = op(a, b)
    assert result.precision == mp.PrecisionMap([[full, full, "H"], [full, full, "Z"]])
    np.testing.assert_array_equal(result.compute(), op(a.compute(), b.compute()), strict=True)


def test_other_scalars_than_powers_of_two_round_only_to_the_dtype(x):
    np.testing.assert_array_equal((0.3 * x).compute(), 0.3 * x.compute())
    np.testing.assert_array_equal((x / 7).compute(), x.compute() / 7)


@pytest.mark.parametrize("letter", "SHBE")
@pytest.mark.parametrize(
    ("dtype", "power"), [("f8", 1015), ("f8", -1074), ("f4", 120), ("f4", -149), ("f4", -163)]
)
def test_powers_of_two_overflow_and_underflow_as_the_dtype_does(letter, dtype, power):
    values = np.array([[65504, -3, 2.0**-10, 0], [1.75, 1000, -0.4, 96]], np.float16)
    a = (
        mp.asarray(values, 2, letter)
        if dtype == "f4"
        else mp.asarray(values.astype(dtype), 2, letter)
    )
    result = a * 2.0**power
    with np.errstate(over="ignore"):
        exact = np.ldexp(a.compute(), power)
        assert result.precision == a.precision
        np.testing.assert_array_equal(result.compute(), exact, strict=True)
        np.testing.assert_array_equal((result / 2.0**power).compute(), np.ldexp(exact, -power))


def test_arithmetic_with_other_tilings_and_plain_arrays(x):
    values, other = x.compute(), normal(23, 17, seed=1)
    for wrapped in (other, other.tolist(), da.from_array(other, 7), mp.asarray(other, 7)):
        for result, exact in [(x + wrapped, values + other), (wrapped - x, other - values)]:
            assert isinstance(result, mp.MixedArray)
            np.testing.assert_array_equal(result.compute(), exact)
    for result, exact in [
        (x + 1, values + 1),
        (x * other[0], values * other[0]),
        (x**2, values**2),
    ]:
        assert isinstance(result, da.Array)
        np.testing.assert_array_equal(result.compute(), exact)
    with pytest.raises(ValueError, match=r"\(23, 17\).*\(17, 23\)"):
        x + x.T


@pytest.mark.parametrize("scalar", [4, 4.0, np.float64(4), np.int8(4), np.array(4.0)])
def test_scaling_keeps_map_and_dtype(scalar):
    a = mp.asarray(normal(6, 6).astype(np.float32), 2, "25S:25H:25B:25Q")
    for result, factor in [(scalar * a, 4), (a * scalar, 4), (a / scalar, 0.25), (-a, -1)]:
        assert (result.precision, result.dtype) == (a.precision, np.float32)
        np.testing.assert_array_equal(result.compute(), factor * a.compute())


def test_narrow_tiles_do_not_overflow_and_zeros_pass_on_nan():
    big = mp.asarray(np.full((2, 2), 60000, np.float16))
    assert (big + big).compute()[0, 0] == 120000
    assert np.isnan((mp.eye(4, 2) * np.nan).compute()).all()
    assert np.isnan((mp.eye(4, 2) * np.full((4, 4), np.inf)).compute()[0, 3])
    assert (big * 1j).compute()[0, 0] == 60000j


ranges = st.builds(
    slice, *[st.none() | st.integers(-30, 30)] * 2, st.sampled_from([None, 1, 2, 7, -1, -3])
)


@given(ranges, ranges, st.booleans())
def test_slices_keep_values_and_formats(rows, cols, persisted):
    with dask.config.set({"gemm-mp.block-side": 8}):
        x = mp.asarray(normal(23, 17), ((5, 0, 11, 7), 4), ALL_SIX)
        part = (x.persist() if persisted else x)[rows, cols]
    np.testing.assert_array_equal(part.compute(), x.compute()[rows, cols], strict=True)

    def by_entry(a):
        return a.precision.names.repeat(a.chunks[0], 0).repeat(a.chunks[1], 1)

    np.testing.assert_array_equal(by_entry(part), by_entry(x)[rows, cols])


def test_other_indices_give_dask_arrays(x):
    assert x[..., 2:5].shape == (23, 3)
    for index in (3, (3, 4), ([1, 5], slice(None)), (..., 2), (None, ...)):
        np.testing.assert_array_equal(x[index].compute(), x.compute()[index])


@pytest.mark.parametrize("precision", [*FORMATS, ALL_SIX])
@pytest.mark.parametrize("chunks", [3, 10, -1, {0: 8}, ((0, 23), (16, 0, 1))])
def test_rechunk_never_changes_a_value(chunks, precision):
    a = mp.asarray(normal(23, 17) * np.logspace(-60, 60, 17), (5, 4), precision)
    retiled = a.rechunk(chunks)
    assert retiled.chunks == a.to_dask().rechunk(chunks).chunks
    np.testing.assert_array_equal(retiled.compute(), a.compute())
    if precision in FORMATS:
        assert retiled.precision.shares == {precision: 1.0}


def test_eye():
    for chunks in (3, (2, 5), -1):
        np.testing.assert_array_equal(mp.eye(7, chunks).compute(), np.eye(7))
    assert mp.eye(8, 2, "float16").nbytes == 32
    assert error(mp.gemm(mp.eye(7, (2, 5)), normal(7, 3), tol=1e-12), normal(7, 3)) == 0


@pytest.mark.parametrize("flip", [False, True])
def test_reductions(x, flip):
    with dask.config.set({"gemm-mp.block-side": 8}):
        x = x.rechunk((4, 3)).T if flip else x
    values = x.compute()
    for result, exact in [
        (x.norm(), np.linalg.norm(values)),
        (x.trace(), values.trace()),
        (x.diagonal(), values.diagonal()),
        *((x.sum(axis), values.sum(axis)) for axis in (None, 0, 1, -1, (0, 1))),
    ]:
        assert isinstance(result, da.Array)
        assert result.shape == exact.shape
        assert error(result.compute(), exact) < 1e-14
    with pytest.raises(np.exceptions.AxisError):
        x.sum(2)


def test_reductions_are_wide_and_scaled():
    tenths = mp.asarray(np.full((3000, 2), 0.1, np.float32), 1000)
    assert tenths.sum(0).compute() == pytest.approx(3000 * float(np.float32(0.1)), rel=1e-13)
    for value in (1e300, 1e-300, 0, np.inf):
        assert mp.asarray(np.full((4, 4), value), 2).norm().compute() == pytest.approx(
            4 * value, abs=0, rel=1e-12
        )
    assert np.isnan(mp.asarray([[np.nan, np.inf]], 1).norm().compute())
    assert mp.asarray(np.ones((0, 3))).trace().compute() == 0


def test_matvec_and_rmatvec(x):
    linear, values = scipy.sparse.linalg.aslinearoperator(x), x.compute()
    for v, w in [(normal(17), normal(23)), (normal(17, 3), normal(23, 3))]:
        assert error(linear @ v, values @ v) < 1e-14
        assert error(linear.T @ w, values.T @ w) < 1e-14
    assert np.isnan(mp.eye(4, 2).matvec([np.nan, 0, 0, 0])).all()
    with pytest.raises(ValueError, match=r"\(23, 17\) and \(23,\)"):
        x.matvec(np.ones(23))
    with pytest.raises(TypeError, match="complex"):
        x.matvec(np.ones(17, complex))


def test_numpy_functions(x):
    values = x.compute()
    for product in (np.matmul(x, x.T), np.dot(x, values.T), np.dot(values, x.T)):
        assert isinstance(product, mp.MixedArray)
        assert error(product, values @ values.T) < 1e-6
    assert np.asarray(x, np.float32).dtype == np.float32
    for call in (
        np.tanh,
        np.transpose,
        lambda a: np.mean(a, axis=0),
        lambda a: np.concatenate([a, a]),
        lambda a: np.where(a > 0, a, 0),
        lambda a: np.maximum(0, a),
        np.linalg.norm,
    ):
        assert isinstance(call(x), da.Array)
        assert error(call(x).compute(), call(values)) < 1e-14


def test_nothing_is_computed_until_asked(x, no_compute):
    y = (2 * x - x)[1:, ::2].rechunk(3).with_precision("S")
    assert (y.T @ y).norm().shape == np.exp(y).sum().shape == ()
    assert "MixedArray<shape=(22, 9)" in repr(y)


def test_it_is_a_dask_collection(x):
    values, ones = x.compute(), da.ones(2)
    assert dask.is_dask_collection(x)
    first, second, third, fourth = dask.compute(ones, x, 2 * ones, x.T)
    assert (first.tolist(), third.tolist()) == ([1, 1], [2, 2])
    np.testing.assert_array_equal(second, fourth.T)
    first, second, third = dask.persist(x, ones, x.T)
    assert (first.shape, second.shape, third.shape) == ((23, 17), (2,), (17, 23))
    product = mp.gemm(x, x.T, grid=(2, 2))
    for same in (dask.optimize(product)[0], pickle.loads(pickle.dumps(product))):
        np.testing.assert_array_equal(same.compute(), product.compute())
    np.testing.assert_array_equal(dask.delayed(np.copy)(x).compute(), values)
    product.dask.validate()
    assert dask.tokenize.tokenize(x @ x.T) == dask.tokenize.tokenize(x @ x.T)


def test_to_dask_has_one_dtype():
    chunks = mp.asarray(normal(4, 4).astype("f4"), 2, [["H", "D"], ["S", "Q"]]).to_dask()
    assert {b.compute().dtype for b in chunks.blocks.ravel()} == {chunks.dtype} == {np.dtype("f8")}


def test_products_that_differ_in_any_option_do_not_share_keys():
    a = mp.asarray(normal(16, 16), 4)
    options = [
        {},
        {"alpha": 2},
        {"compute": "S"},
        {"precision": "H"},
        {"C": a},
        {"C": a, "beta": 2},
        {"tol": 1e-3},
        {"tol": 1.1e-3},
        {"precision": "S"},
        {"precision": "S", "grid": (2, 2)},
        {"precision": "S", "grid": (2, 2), "conversion": "sender"},
    ]
    products = [mp.gemm(a, a, **o) for o in options] + [
        a @ a.T,
        a.T @ a,
        mp.gemm(a, a, grid=(2, 2)),
    ]
    assert len({product.expr.output_keys[0] for product in products}) == len(products)
    for together, alone in zip(dask.compute(*products), products, strict=True):
        np.testing.assert_array_equal(together, alone.compute())


def test_a_long_lazy_chain_stays_linear():
    a = mp.standard_normal((4, 4), 2)
    start = a.compute()
    for _ in range(40):
        a = a + a
    assert error(mp.gemm(a, np.eye(4), grid=(2, 2)), 2.0**40 * start) == 0
