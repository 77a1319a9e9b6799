"""The inputs that users bring, and the right result for each."""

import importlib
import sys
import threading

import dask
import dask.array as da
import ml_dtypes
import numpy as np
import pytest
import scipy.sparse

import dask_gemm_mp as mp
from support import ALL_SIX, FORMATS, error, normal


def test_mismatched_shapes_are_named_at_the_call(no_compute):
    with pytest.raises(ValueError, match=r"\(2, 1\) and \(3, 2\)"):
        da.ones((2, 1), chunks=1).mp_matmul(da.ones((3, 2), chunks=1))
    with pytest.raises(ValueError, match=r"\(2, 2\) and \(\)"):
        mp.asarray(np.eye(2)) @ 3.0
    with pytest.raises(ValueError, match=r"\(\) and \(2, 2\)"):
        3.0 @ mp.asarray(np.eye(2))
    with pytest.raises(ValueError, match=r"C has shape \(3, 2\).*\(2, 2\)"):
        mp.gemm(np.eye(2), np.eye(2), np.ones((3, 2)))


@pytest.mark.parametrize("wrap", [da.from_array, mp.asarray])
@pytest.mark.parametrize(
    ("left", "right"),
    [(20, 21), ((7, 20), (21, 9)), (((20, 0, 25), (30, 0, 33)), ((0, 63), (10, 0, 40)))],
)
def test_tiles_need_not_match(wrap, left, right):
    a, b, c = normal(45, 63), normal(63, 50, seed=1), normal(45, 50, seed=2)
    assert error(wrap(a, left).mp_matmul(wrap(b, right)), a @ b) < 1e-14
    assert error(mp.gemm(wrap(a, left), wrap(b, right), wrap(c, 11)), a @ b + c) < 1e-14


def test_retiling_an_operand_never_narrows_it():
    a = mp.asarray(normal(40, 60), 20, ALL_SIX)
    b = mp.asarray(normal(60, 40) * np.logspace(-20, 20, 60)[:, None], 21, ALL_SIX)
    assert error(mp.gemm(a, b, compute="float64"), a.compute() @ b.compute()) < 1e-14


@pytest.mark.parametrize("options", [{}, {"tol": 1e-6}, {"grid": (2, 2)}, {"precision": "H"}])
@pytest.mark.parametrize(("m", "k", "n"), [(3, 0, 2), (0, 3, 2), (3, 2, 0), (0, 0, 0)])
def test_empty_axes(m, k, n, options):
    result = da.ones((m, k), chunks=2).mp_matmul(da.ones((k, n), chunks=2), **options)
    np.testing.assert_array_equal(result.compute(), np.zeros((m, n)), strict=True)
    assert result.to_dask().compute().shape == (m, n)


@pytest.mark.parametrize("wrap", [np.asarray, np.ndarray.tolist, lambda x: da.from_array(x, 2)])
def test_vectors_and_plain_arrays_on_either_side(wrap):
    a, v, w = normal(5, 3), normal(3, seed=1), normal(5, seed=2)
    matrix = mp.asarray(a, 2)
    for result, exact in [
        (matrix @ wrap(v), a @ v),
        (wrap(w) @ matrix, w @ a),
        (mp.gemm(wrap(v), wrap(v)), v @ v),
        (mp.gemm(matrix, wrap(v), wrap(w), beta=2, tol=1e-12), a @ v + 2 * w),
        (mp.gemm(wrap(v), wrap(v), 1.5), v @ v + 1.5),
    ]:
        assert isinstance(result, da.Array)
        assert error(result.compute(), exact) < 1e-12
    for result, exact in [(matrix @ wrap(a.T), a @ a.T), (wrap(a.T) @ matrix, a.T @ a)]:
        assert isinstance(result, mp.MixedArray)
        assert error(result, exact) < 1e-14


def test_unknown_chunk_sizes():
    x = normal(50, 6)
    lazy = da.from_array(x, (8, 4))
    kept, exact = lazy[lazy[:, 0] > 0], x[x[:, 0] > 0]
    assert error(kept.T.mp_matmul(kept), exact.T @ exact) < 1e-14
    assert error(mp.asarray(kept).T @ mp.asarray(kept), exact.T @ exact) < 1e-14
    assert np.isnan(kept.shape[0])


def _read_only(x):
    x.flags.writeable = False
    return x


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: da.from_array(x, 4), mp.asarray])
@pytest.mark.parametrize(
    "form",
    [
        _read_only,
        np.asfortranarray,
        lambda x: np.repeat(x, 2, 1)[::-1, ::2],
        lambda x: x.astype(">f8"),
        lambda x: x.astype(">f4"),
        lambda x: x.astype(">f2"),
        lambda x: np.frombuffer(b"x" + x.tobytes(), offset=1).reshape(x.shape),
        lambda x: np.broadcast_to(x[0], x.shape),
    ],
)
def test_one_array_in_any_memory_form_as_all_operands(form, wrap):
    x = form(normal(9, 9))
    before, operand = x.astype(np.float64), wrap(x)
    result = mp.gemm(operand, operand, operand, compute="float64")
    assert error(result, before @ before + before) < 1e-14
    np.testing.assert_array_equal(x, before)


def test_later_writes_to_the_input_or_the_result_change_nothing():
    x = np.ones((4, 4))
    lazy = mp.asarray(x, 2)
    x[:] = 7
    held = lazy.persist()
    held.compute()[:] = 9
    held.to_dask().blocks[0, 0].compute()[:] = 9
    np.testing.assert_array_equal(held.compute(), np.ones((4, 4)))


def test_narrow_sums_run_in_float32():
    halves = [da.from_array(np.array(v, np.float16), 1) for v in ([300, 300], [300, -300])]
    assert halves[0].mp_matmul(halves[1]).compute() == 0
    for dtype in (ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, ml_dtypes.bfloat16):
        ones = np.ones(300, dtype)
        result = mp.gemm(ones, da.from_array(ones, 7))
        assert (result.compute(), result.dtype) == (300, np.float32)


def test_float8_inputs_with_equal_bits_are_not_confused():
    bits = np.full((2, 2), 0x40, np.uint8)
    dtypes = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e4m3fnuz
    first, second = dask.compute(*(mp.asarray(bits.view(d)) for d in dtypes))
    assert (first[0, 0], second[0, 0]) == (2, 1)


def test_integers_and_bools_are_exact():
    assert mp.asarray(np.ones((2, 2), bool)).dtype == np.float64
    assert (mp.asarray(np.ones((1, 3), bool)) @ np.ones((3, 1), bool)).compute() == 3
    for value, dtype in [(2**24 + 1, np.int32), (-(2**53), np.int64), (2**32 - 1, np.uint32)]:
        assert int(mp.asarray(np.array([[value]], dtype)).compute()[0, 0]) == value


@pytest.mark.parametrize(
    "x",
    [
        np.array([[2**53 + 1]]),
        np.array([[-(2**63)]]),
        np.array([[2**64 - 1]], np.uint64),
        da.from_array(np.array([[1, 2**53 + 1]]), 1),
        [[2**53 + 1, 0.5]],
        [[2**80]],
    ],
)
def test_integers_that_float64_would_round_are_refused(x):
    with pytest.raises(ValueError, match=r"past 2\*\*53"):
        mp.asarray(x).compute()


@pytest.mark.parametrize("fmt", FORMATS[1:])
@pytest.mark.parametrize("scale", [1e300, 1e-300, np.finfo(float).max])
def test_extreme_values_in_narrow_tiles(scale, fmt):
    x = np.random.default_rng(0).uniform(0.5, 1, (8, 8)) * scale
    x[0, 0] = scale
    stored = mp.asarray(x, 4, fmt)
    roundoff = float(ml_dtypes.finfo(np.dtype(fmt)).eps) / 2
    assert np.abs(stored.compute() / scale - x / scale).max() <= 1.01 * roundoff
    other = mp.asarray(normal(8, 8) * (1e-10 / scale if scale < 1 else 1e-290), 4, fmt)
    exact = stored.compute().astype(np.longdouble) @ other.compute()
    assert error(stored @ other, exact) < 1e-6


def test_float32_of_wide_range_is_stored_and_multiplied_as_it_is():
    for first, second in [
        ([1e30, 1e-30], [1e-30, 1e30]),
        ([1, 1e-30], [1e30, 1e20]),
        ([1e-30, 1e-35], [1e30, 1e35]),
    ]:
        a, b = (np.diag(v).astype(np.float32) for v in (first, second))
        np.testing.assert_allclose((mp.asarray(a) @ mp.asarray(b)).compute(), a @ b, rtol=2e-7)


def test_float32_products_do_not_overflow_a_float64_result():
    for value in (1e30, 1e-30):
        a = np.full((3, 3), value, np.float32)
        result = mp.gemm(a, a, precision="float64", compute="operands")
        assert error(result, a.astype(float) @ a.astype(float)) < 1e-6


@pytest.mark.parametrize("options", [{}, {"tol": 1e-9}])
def test_unread_operands_cannot_spoil_the_result(options):
    def unreadable(rows, cols):
        raise AssertionError("this operand was read")

    a = normal(4, 4)
    for bad in (np.full((4, 4), np.nan), mp.from_function(unreadable, (4, 4), 2)):
        assert error(mp.gemm(a, a, bad, beta=0, **options), a @ a) < 1e-9
        assert error(mp.gemm(bad, bad, a, alpha=0, beta=2, **options), 2 * a) < 1e-9


@pytest.mark.parametrize("options", [{}, {"tol": 1e-3}, {"grid": (2, 2), "conversion": "sender"}])
@pytest.mark.parametrize("fmt", FORMATS)
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_nan_and_inf_meet_zero_tiles(bad, fmt, options):
    a, b = normal(8, 8), np.kron(np.diag([0.0, 1.0]), np.ones((4, 4)))
    a[1, 2] = bad
    left, right = mp.asarray(a, 4, fmt), mp.asarray(b, 4, tol=1e-9)
    assert right.precision.shares["zero"] == 0.75
    with np.errstate(invalid="ignore"):
        expected = np.isfinite(a @ b)
    np.testing.assert_array_equal(np.isfinite(mp.gemm(left, right, **options).compute()), expected)
    flipped = mp.gemm(right.T, left.T, **options).compute()
    np.testing.assert_array_equal(np.isfinite(flipped), expected.T)


def test_masked_entries_must_be_filled():
    masked = np.ma.masked_equal(np.eye(3), 0)
    for x in (masked, da.from_array(masked, 2), list(masked)):
        with pytest.raises(ValueError, match=r"masked entries; fill"):
            mp.gemm(x, np.eye(3)).compute()
    np.testing.assert_array_equal(mp.asarray(np.ma.array(np.eye(3))).compute(), np.eye(3))


@pytest.mark.parametrize("kind", ["csr_matrix", "coo_array", "dia_matrix", "lil_array"])
def test_sparse_matrices_and_chunks(kind):
    dense = np.triu(normal(7, 7))
    sparse = getattr(scipy.sparse, kind)(dense)
    chunks = da.from_array(dense, 3).map_blocks(scipy.sparse.csr_matrix)
    assert error(mp.gemm(sparse, chunks), dense @ dense) < 1e-14
    assert error(mp.asarray(dense, 3) @ sparse, dense @ dense) < 1e-14


def test_a_huge_sparse_matrix_is_never_dense_as_a_whole():
    huge = mp.asarray(scipy.sparse.eye_array(200_000), 2000)
    np.testing.assert_array_equal(huge[:3, :3].compute(), np.eye(3))


@pytest.mark.parametrize(
    ("x", "kind", "cause"),
    [
        (np.ones((2, 2), object), TypeError, "object"),
        ([["a", "b"], ["c", "d"]], TypeError, "string"),
        (np.zeros((2, 2), "M8[s]"), TypeError, "datetime64"),
    ],
)
def test_unsupported_input_names_the_cause(x, kind, cause, no_compute):
    with pytest.raises(kind, match=cause):
        mp.asarray(x)
    with pytest.raises(kind, match=cause):
        mp.gemm(np.eye(2), x)


@pytest.mark.parametrize(
    ("x", "kind", "cause"),
    [
        (np.ones((2, 2), complex), TypeError, "complex"),
        (da.ones((2, 2), dtype="c8"), TypeError, "complex"),
        (np.ones((2, 2, 2)), ValueError, "3"),
    ],
)
def test_a_mixed_array_is_a_real_matrix(x, kind, cause, no_compute):
    with pytest.raises(kind, match=cause):
        mp.asarray(x)


@pytest.mark.parametrize(
    ("make", "kind", "cause"),
    [
        (lambda r, c: np.ones((1, 1)), ValueError, r"shape \(2, 2\).*tile \(\d, \d\)"),
        (lambda r, c: np.ones((2, 2), complex), TypeError, "complex"),
        (lambda r, c: {}["missing"], KeyError, r"tile \(\d, \d\)"),
    ],
)
def test_a_bad_tile_function_is_reported_with_the_tile(make, kind, cause):
    with pytest.raises(kind, match=cause):
        mp.from_function(make, (4, 4), 2).compute()


def test_chunks_wider_than_their_declared_dtype_are_not_rounded():
    lying = da.ones((2, 2), dtype="f4").map_blocks(lambda x: x / np.float64(3), dtype="f4")
    with pytest.raises(TypeError, match="expected float32 values but got float64"):
        mp.asarray(lying).compute()


@pytest.mark.parametrize(
    ("options", "kind", "cause"),
    [
        *(({"tol": t}, ValueError, "tol must be") for t in (0, -1, np.nan, np.inf, "1e-8")),
        ({"tol": 1e-3, "precision": "S"}, ValueError, "precision="),
        ({"tol": 1e-3, "compute": "S"}, ValueError, "compute="),
        ({"compute": "int4"}, ValueError, "compute must be"),
        ({"precision": "tf32"}, ValueError, "compute in"),
        ({"precision": [["D", "S"]]}, ValueError, r"shape \(1, 2\)"),
        ({"conversion": "both"}, ValueError, "conversion must be"),
        ({"device": "tpu"}, ValueError, "device must be"),
        *(({"grid": g}, ValueError, "grid must be") for g in (4, (0, 2), (1.5, 2), (1, 2, 3))),
        ({"alpha": "2"}, TypeError, "alpha must be a number"),
    ],
)
def test_bad_options(options, kind, cause, no_compute):
    for function in (mp.gemm, mp.plan):
        with pytest.raises(kind, match=cause):
            function(np.eye(2), np.eye(2), **options)


@pytest.mark.parametrize("chunks", [0, -2, (1, 2, 3), ((1, 1), (1, 2)), "large", 1.5])
def test_bad_chunks(chunks):
    with pytest.raises(ValueError, match="does not tile"):
        mp.standard_normal((4, 4), chunks)


def test_a_function_is_copied_with_what_it_reads():
    made = [mp.from_function(lambda i, j: np.full((2, 2), v), (2, 2)) for v in (1.0, 2.0, 3.0)]  # noqa: B023
    values, state = np.ones((2, 2)), {"factor": 4.0}
    made.append(mp.from_function(lambda i, j: state["factor"] * values[i, j], (2, 2)))
    values[:], state["factor"] = 5, 1.0
    made.append(mp.from_function(lambda i, j: state["factor"] * values[i, j], (2, 2)))
    assert [x[0, 0] for x in dask.compute(*made)] == [1, 2, 3, 4, 5]


def test_a_function_that_cannot_be_copied_is_refused():
    lock = threading.Lock()
    with pytest.raises(TypeError, match=r"f cannot be copied.*lock"):
        mp.from_function(lambda i, j: np.full((1, 1), lock.locked()), (1, 1))


OWN_MODULE = """
import contextlib
import threading
import numpy as np

LOCK = {lock}
level = 0.0

def tile(rows, cols):
    with LOCK:
        return np.full((1, 1), level)

class Model:
    factor = 1.0

    def __call__(self, rows, cols):
        return self.factor * tile(rows, cols)
"""


@pytest.mark.parametrize("venue", [None, "client"])
def test_the_variables_of_the_users_own_modules_are_copied(venue, request, tmp_path, monkeypatch):
    if venue:
        request.getfixturevalue(venue)
    # A lock is taken from the module itself, which these workers cannot import.
    lock = "contextlib.nullcontext()" if venue else "threading.Lock()"
    (tmp_path / "own_model.py").write_text(OWN_MODULE.format(lock=lock))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "own_model", raising=False)
    own, made = importlib.import_module("own_model"), []
    for own.level, own.Model.factor in (1.0, 10.0), (2.0, 100.0):
        functions = own.tile, own.Model(), lambda i, j: np.full((1, 1), -own.level)
        made += [mp.from_function(f, (1, 1)) for f in functions]
    own.level = 7.0
    assert [x.item() for x in dask.compute(*made)] == [1, 10, -1, 2, 200, -2]
    assert (own.level, own.Model.factor) == (7, 100)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: np.lib.stride_tricks.as_strided(x, writeable=False),
        lambda x: np.frombuffer(memoryview(x).toreadonly()).reshape(x.shape),
        lambda x: _read_only(x.base),
    ],
)
def test_a_read_only_array_is_copied_as_others_may_write_to_it(view):
    x = np.ones((3, 3))[:]
    given = view(x)
    lazy = mp.asarray(given), mp.gemm(given, given), da.eye(3).mp_matmul(given[None])
    x[:] = 0
    assert [result.sum() for result in dask.compute(*lazy)] == [9, 27, 9]
