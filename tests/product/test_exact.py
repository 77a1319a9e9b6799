"""With no options, a product is as accurate as its operands, and one of integers is exact."""

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal

import dask_gemm_mp as mp
from support import error, normal

X, Y, Z = (normal(24, 24, seed=seed) for seed in range(3))


@pytest.mark.parametrize("beta", [1, 0])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(
    "wrap",
    [
        np.asarray,
        da.from_array,
        mp.asarray,
        lambda c: mp.asarray(c, chunks=7).persist().T.T[:, :] * 1,
        lambda c: mp.from_function(lambda i, j: c[i, j], c.shape, dtype=c.dtype),
        lambda c: scipy.sparse.csr_array(c.astype("float32")),
    ],
)
def test_the_dtype_of_c_does_not_narrow_a_product(wrap, dtype, beta):
    c = Z.astype(dtype)
    assert error(mp.gemm(X, Y, wrap(c), beta=beta), X @ Y + beta * c.astype(float)) < 1e-15


def test_nor_does_it_through_files_stacks_vectors_or_complex_numbers(tmp_path):
    c = Z.astype("float16")
    np.save(tmp_path / "c.npy", c)
    mp.save(tmp_path / "c.zarr", c)
    for name in ("c.npy", "c.zarr"):
        assert error(mp.gemm(X, Y, mp.load(tmp_path / name)), X @ Y + c) < 1e-15
    assert error(mp.gemm(X[None], Y, c[None]), X[None] @ Y + c) < 1e-15
    assert error(mp.gemm(X, Y[0], c[0]), X @ Y[0] + c[0]) < 1e-15
    assert error(mp.gemm(X + 0j, Y, c.astype("complex64")).real, X @ Y + c) < 1e-15


def test_a_map_that_was_named_for_c_sets_the_formats(tmp_path):
    c = mp.asarray(Z, chunks=12, precision="50S:50H")
    mp.save(tmp_path / "c.zarr", c)
    for same in (c, c.persist(), c.T.T, 2 * c, mp.gemm(X, Y, c), mp.load(tmp_path / "c.zarr")):
        assert mp.gemm(X, Y, same).precision == c.precision


@pytest.mark.parametrize(
    "wrap", [np.asarray, list, da.from_array, mp.asarray, pd.DataFrame, scipy.sparse.csr_array]
)
def test_a_product_of_integers_is_exact_or_an_error(wrap):
    fits, too_large = np.array([[94906265]]), np.array([[10**8 + 1]])
    assert mp.gemm(wrap(fits), wrap(fits)).compute().item() == 94906265**2
    with pytest.raises(OverflowError, match="convert an operand to float"):
        mp.gemm(wrap(too_large), wrap(too_large)).compute()


def test_so_are_the_products_of_such_products():
    power, exact = mp.asarray(np.ones((3, 3), bool), chunks=2), 1
    for _ in range(5):
        power, exact = (power @ power).persist(), 3 * exact**2
    assert_array_equal(power.compute(), np.full((3, 3), exact))
    with pytest.raises(OverflowError):
        (power.T[:, :] @ power.rechunk(3)).compute()
    assert error((1.0 * power) @ power, np.full((3, 3), 3.0 * exact**2)) < 1e-15


BIG = np.array([[10**8 + 1, 10**8]])


@pytest.mark.parametrize(
    "overflows",
    [
        lambda a: a @ (BIG.T * [[1], [-1]]),  # The sum cancels, but its terms are rounded.
        lambda a: a @ BIG[0],
        lambda a: a.matvec(BIG[0]),
        lambda a: a * a,
        lambda a: (10**8 + 1) * a,
        lambda a: 5 * 10**7 * a + 5 * 10**7 * a,
        lambda a: mp.gemm([[3]], a, alpha=10**8 + 1),
        lambda a: mp.gemm([[1]], a, [[2**53 - 1, 0]]),
        lambda a: mp.gemm(np.stack([BIG, BIG]), np.stack([BIG.T, BIG.T])),
        lambda a: mp.gemm(np.stack([BIG, BIG]), BIG.T),
        lambda a: mp.einsum("ij,kj", a, a),
    ],
)
def test_other_arithmetic_on_integers_does_not_round_either(overflows):
    with pytest.raises(OverflowError):
        dask.compute(overflows(mp.asarray(BIG, chunks=1)))


def test_large_integers_that_meet_small_ones_are_exact():
    a = da.from_array(np.array([[10**15, 0], [1, -1]]))
    b = da.from_array(np.array([[7, -1], [10**15, 3]]))
    assert_array_equal(mp.gemm(a, b).compute(), (a @ b).compute())


@pytest.mark.parametrize("options", [{"tol": 1e-10}, {"precision": "float64"}, {"alpha": 0.5}])
def test_integers_may_be_rounded_where_the_options_say_so(options):
    exact = options.get("alpha", 1) * (BIG.astype(float) @ BIG.T)
    assert error(mp.gemm(BIG, BIG.T, **options), exact) < 1e-10


@pytest.mark.parametrize("grid", [None, (2, 2)])
@pytest.mark.parametrize("shape", [(8, 64), (2, 4096), (64, 64)])
def test_sums_are_checked_across_rounds_and_workers(shape, grid):
    side = int(np.sqrt(2**53 / shape[1]))
    with dask.config.set({"gemm-mp.block-side": 4}):
        fits, too_large = (
            da.full(shape, n, chunks=(2, shape[1] // 16)) for n in (side - 1, side + 1)
        )
        result = mp.gemm(fits, fits.T, grid=grid).compute()
        assert (result == shape[1] * (side - 1) ** 2).all()
        with pytest.raises(OverflowError):
            mp.gemm(too_large, too_large.T, grid=grid).compute()


def test_a_store_remembers_that_it_holds_integers(tmp_path):
    mp.save(tmp_path / "a.zarr", BIG)
    np.save(tmp_path / "a.npy", BIG)
    for name in ("a.zarr", "a.npy"):
        a = mp.load(tmp_path / name)
        with pytest.raises(OverflowError):
            (a @ a.T).compute()


@pytest.mark.parametrize("wrap", [np.asarray, da.from_array, list])
def test_integer_vectors_scale_integers_exactly(wrap):
    x = np.diag(np.full(4, 2**27 + 1))
    a = mp.asarray(scipy.sparse.csr_array(x), 2)
    scaled = a * wrap(np.arange(4))
    assert_array_equal(scaled, x * np.arange(4))
    assert scaled.nbytes == a.nbytes == 64
    for too_large in (a * wrap(x.diagonal()), scaled @ a, (a * wrap(np.ones(4, bool))) @ a):
        with pytest.raises(OverflowError):
            too_large.compute()
    assert error(1.0 * a * wrap(x.diagonal()), x * x) < 1e-15


def test_sums_and_traces_of_integers_are_exact_or_refused():
    x = np.full((3, 3), 2**52 + 1)
    a = mp.asarray(x, 2)
    for total in (a.sum(), a.sum(0), a.sum(1, keepdims=True), a.trace(), a.trace(1)):
        with pytest.raises(OverflowError):
            total.compute()
    x = np.arange(9).reshape(3, 3)
    lazy = mp.asarray(da.from_array(x, 2))
    for axis in (None, 0, 1, ()):
        assert_array_equal(lazy.sum(axis), 1.0 * x.sum(axis), strict=True)
    assert_array_equal(lazy.sum(1, keepdims=True), x.sum(1, keepdims=True))
    assert lazy.trace().compute() == x.trace()


def test_assigned_integers_stay_exact():
    a = mp.asarray(np.ones((4, 4), int), 2)
    a[0, 0] = 2**27 + 1
    with pytest.raises(OverflowError):
        (a @ a).compute()
    rounded = a.copy()
    rounded[1, 1] = 0.5
    assert error(rounded @ rounded, rounded.compute() @ rounded.compute()) < 1e-15
    a[1, 1] = 2**53 + 1
    with pytest.raises(OverflowError):
        a.compute()


def test_the_tol_of_a_c_that_is_not_read_leaves_the_products_in_the_formats_of_the_result():
    a = mp.asarray(X, chunks=12, precision=[["D", "S"], ["D", "S"]])
    c = mp.asarray(Z, chunks=12, tol=1e-3)
    values = a.compute()
    assert error(mp.gemm(a, a.T, c, beta=0), values @ values.T) < 1e-15
