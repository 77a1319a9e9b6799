"""Integers are stored narrowly and lose nothing, and floats can be rounded to int8."""

import tracemalloc

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from distributed import Client, Event
from numpy.testing import assert_array_equal

import dask_gemm_mp as mp

SOURCES = {
    "numpy": lambda x, **options: mp.asarray(x, 4, **options),
    "pandas": lambda x, **options: mp.asarray(pd.DataFrame(x), 4, **options),
    "sparse": lambda x, **options: mp.asarray(scipy.sparse.csr_array(x), 4, **options),
    "dask": lambda x, **options: mp.asarray(da.from_array(x, 4), **options),
    "function": lambda x, **options: mp.from_function(
        lambda r, c: x[r, c], x.shape, 4, dtype=x.dtype, **options
    ),
}
AT_HAND = ("numpy", "pandas", "sparse")


@pytest.fixture(autouse=True)
def in_this_thread():
    with dask.config.set(scheduler="sync"):
        yield


def full_range(dtype, shape=(8, 8)):
    limits = np.iinfo(dtype)
    x = np.random.default_rng(0).integers(limits.min, limits.max, shape, dtype, endpoint=True)
    x[0, :2] = limits.min, limits.max
    return x


def stored_tiles(array):
    matrix = array.persist()._tiles
    return [tile for key in matrix.keys.values() for tile in matrix.graph[key].tiles.values()]


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("dtype", [bool, np.int8])
def test_bool_and_int8_take_one_byte_an_entry(source, dtype):
    x = full_range(np.int8).astype(dtype)
    a = SOURCES[source](x)
    assert (a.nbytes, a.precision.shares) == (x.size, {"int8": 1.0})
    assert {(tile.data.dtype.name, tile.exponent) for tile in stored_tiles(a)} == {("int8", 0)}
    assert_array_equal(a.compute(), x.astype(float), strict=True)


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize(
    ("dtype", "wide"), [("uint8", "float16"), ("int16", "float32"), ("int64", "float64")]
)
def test_tiles_of_wider_integers_take_int8_where_they_fit(source, dtype, wide):
    x = np.full((8, 8), 127, dtype)
    x[0, 0] = 128
    a = SOURCES[source](x)
    expected = [[wide, "int8"], ["int8", "int8"]]
    if source in AT_HAND:
        assert a.precision.names.tolist() == expected
    else:
        assert "at most" in repr(a)
    for held in a.persist(), a[:, :7].persist():
        assert held.precision.names.tolist() == expected
        assert held.nbytes == sum(tile.nbytes for tile in stored_tiles(held))
        assert "at most" not in repr(held)
    assert_array_equal(a.compute(), x.astype(float), strict=True)
    assert {tile.format.name for tile in stored_tiles(a.with_precision(wide))} == {wide}


def test_repeated_sparse_entries_count_as_their_sum():
    x = scipy.sparse.coo_array(([100, 100], ([0, 0], [1, 1])), (2, 2))
    assert_array_equal(mp.asarray(x).compute(), [[0, 200], [0, 0]])
    assert x.nnz == 2


@pytest.mark.parametrize(
    ("declared", "value"), [("int8", 128), ("int8", 0.5), ("int64", np.nan), ("bool", 2)]
)
def test_values_that_the_declared_dtype_lacks_are_refused(declared, value):
    a = mp.from_function(lambda r, c: np.full((2, 2), value), (2, 2), dtype=declared)
    with pytest.raises(TypeError, match=r"real dtype \(in tile \(0, 0\)"):
        a.compute()


def test_the_bound_of_an_array_at_hand_is_its_largest_magnitude():
    for dtype in "int8", "uint8", "int16", "int64":
        assert mp.asarray(np.full((2, 2), 2, dtype))._tiles.table.largest_integer == 2


OPERATIONS = {
    "times one": lambda a, f: (1.0 * a) @ f,
    "halved": lambda a, f: (0.5 * a) @ (a / 4).T,
    "negated": lambda a, f: -a,
    "tripled": lambda a, f: 3 * a,
    "third": lambda a, f: a / 3,
    "scaled rows": lambda a, f: (a * f[:, :1]) @ f,
    "integer rows": lambda a, f: a * np.arange(8)[:, None] * 4097,
    "lazy rows": lambda a, f: a * da.arange(4097, 4105),
    "sum": lambda a, f: a + a - a.T * a,
    "sum with zeros": lambda a, f: (mp.eye(8, 4, dtype="float32") - a) @ f,
    "product with floats": lambda a, f: a @ f,
    "as C": lambda a, f: mp.gemm(f, f, a),
    "merged": lambda a, f: a.rechunk(8)[1:, ::-1] @ f,
    "vector": lambda a, f: a @ f[0],
    "integer vector": lambda a, f: a @ np.arange(2**30, 2**30 + 8),
    "matvec": lambda a, f: a.matvec(f),
    "reductions": lambda a, f: a.sum(0) + a.trace() + a.diagonal(),
    "ufunc": lambda a, f: np.sqrt(abs(a)),
    "einsum": lambda a, f: mp.einsum("ij,jk,kl->il", a, f, a),
    "stack": lambda a, f: mp.gemm(np.stack([f, f]), a),
}


@pytest.mark.parametrize("operation", OPERATIONS)
def test_narrow_storage_never_makes_arithmetic_narrow(operation):
    f = np.random.default_rng(1).standard_normal((8, 8)).astype(np.float32)
    operate = OPERATIONS[operation]
    for source, dtype in ("numpy", np.int8), ("dask", np.uint8), ("numpy", np.int16):
        x = full_range(dtype)
        x[4:, 4:] %= 3
        expected = np.asarray(operate(mp.asarray(x.astype(float), 4), f))
        assert_array_equal(np.asarray(operate(SOURCES[source](x), f)), expected, strict=True)


@pytest.mark.parametrize("tol", [None, 1e-10])
def test_an_int8_matrix_is_factored_as_its_float64_copy_is(tol):
    x = np.random.default_rng(0).integers(-3, 4, (8, 8), np.int8)
    k = x + x.T + np.diag(np.full(8, 101, np.int8))
    got, expected = (mp.linalg.cholesky(mp.asarray(y, 4), tol=tol) for y in (k, k.astype(float)))
    assert_array_equal(got.L.compute(), expected.L.compute(), strict=True)
    assert_array_equal(got.solve(x), expected.solve(x.astype(float)), strict=True)


@pytest.mark.parametrize("source", ["numpy", "dask"])
@pytest.mark.parametrize("dtype", ["int8", "int64"])
def test_integers_that_fit_multiply_exactly_when_int8_is_named(source, dtype):
    x = np.full((2, 2049), 127, dtype)
    given = x if source == "numpy" else da.from_array(x)
    for a in mp.asarray(given, precision="int8"), mp.asarray(given).with_precision("I"):
        assert a.nbytes == x.size
        assert_array_equal((a @ a.T).compute(), np.full((2, 2), 127.0**2 * 2049), strict=True)


def test_floats_round_to_the_scale_of_their_tile():
    x = np.array([[1.0, 0.3, 1000.0, 3.0], [-1.5, 0.01, 13.0, -500.0]])
    rounded = np.array([[1, 19 / 64, 1000, 0], [-1.5, 1 / 64, 16, -496]])
    for a in mp.asarray(x, 2, "int8"), mp.asarray(x, 2).with_precision("I"):
        assert a.nbytes == x.size
        assert_array_equal(a.compute(), rounded)
        assert_array_equal(a.rechunk(4).compute(), rounded)
        assert_array_equal((0.25 * a).compute(), 0.25 * rounded)
        assert_array_equal((a + a * a).compute(), rounded + rounded * rounded)


def test_the_least_int8_can_be_negated():
    x = full_range(np.int8).astype(np.float32)
    a = mp.asarray(x, 4, "int8")
    for result, expected in (-a, -x), (mp.eye(8, 4) - a, np.eye(8) - x):
        assert result.nbytes >= sum(tile.nbytes for tile in stored_tiles(result))
        assert_array_equal(result.compute(), expected)


def test_scaled_int8_underflows_as_its_dtype_does_and_refuses_to_overflow():
    x = full_range(np.int8).astype(np.float32)
    a = mp.asarray(x, 4, "int8")
    tiny = (x.astype(float) * 2.0**-151).astype(np.float32)
    assert_array_equal((a * 2.0**-151 * 2.0**100).compute(), tiny * np.float32(2.0**100))
    with pytest.raises(OverflowError, match="int8 cannot hold inf"):
        (a * 2.0**125).compute()


@pytest.mark.parametrize("source", ["numpy", "function"])
def test_tol_leaves_int8_as_it_is_unless_it_finds_something_smaller(source):
    x = np.random.default_rng(0).integers(0, 3, (8, 8), np.int8)
    a = SOURCES[source](x, tol=1e-3)
    for same in a, a.with_precision(tol=1e-3):
        assert (same.precision.shares, same.tol) == ({"int8": 1.0}, None)
    x = full_range(np.int8)
    x[4:] = 0
    smaller = SOURCES[source](x, tol=1e-9)
    assert smaller.precision.shares == {"int8": 0.5, "zero": 0.5}
    assert_array_equal(smaller.compute(), x)


def test_tol_compresses_int8_of_low_rank():
    x = np.ones((256, 256), np.int8)
    a = mp.asarray(x, 128, tol=1e-6)
    assert a.nbytes < 0.6 * x.size
    np.testing.assert_allclose(a.compute(), x, rtol=1e-5)


@pytest.mark.parametrize("wrap", [np.asarray, lambda x: da.from_array(x, 4)])
def test_a_gram_matrix_of_int8_is_symmetric(wrap):
    x = full_range(np.int8)
    g = wrap(x)
    gram = mp.gemm(g, g.T)
    assert gram._tiles.table.structure == "symmetric"
    assert_array_equal(gram.compute(), x.astype(float) @ x.T.astype(float), strict=True)


@pytest.mark.parametrize("dtype", [bool, np.int8, np.int64])
@pytest.mark.parametrize("lazy", [False, True])
def test_loading_makes_no_wide_copy(dtype, lazy):
    x = np.ones((1024, 1024), dtype)  # It is one tile, so a float32 copy would take 4 MiB.
    given = da.from_array(x, -1, name=False) if lazy else x
    mp.asarray(x[:2, :2]).persist()
    tracemalloc.start()
    try:
        held = mp.asarray(given, -1).persist()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held.nbytes == x.size
    assert peak < 3.5 * x.size


def test_a_product_does_not_wait_to_see_which_tiles_fit_int8():
    def ones_when_released(rows, cols):
        assert Event("release").wait(30)
        return np.ones((4, 4), np.int64)

    options = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": "127.0.0.1:0"}
    with Client(processes=False, n_workers=1, threads_per_worker=4, **options):
        a = mp.from_function(ones_when_released, (4, 4), dtype=np.int64).persist()
        product = a @ a.T
        assert "at most" in repr(a)
        Event("release").set()
        assert a.nbytes == 16
        assert_array_equal(product.compute(), np.full((4, 4), 4.0))
