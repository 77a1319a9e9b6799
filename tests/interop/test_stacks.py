"""Stacks of matrices and complex operands, against `np.matmul`."""

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import dask_gemm_mp as mp

#: The shapes that Dask tests its own matmul with.
SHAPES = [
    ((), ()), ((), (7,)), ((), (7, 11)), ((), (7, 11, 15)), ((), (7, 11, 15, 19)),
    ((7,), ()), ((7,), (7,)), ((11,), (11, 7)), ((15,), (7, 15, 11)), ((19,), (7, 11, 19, 15)),
    ((7, 11), ()), ((7, 11), (11,)), ((7, 11), (11, 7)), ((11, 15), (7, 15, 11)),
    ((15, 19), (7, 11, 19, 15)), ((7, 11, 15), ()), ((7, 11, 15), (15,)), ((7, 11, 15), (15, 7)),
    ((7, 11, 15), (7, 15, 11)), ((11, 15, 19), (7, 11, 19, 15)), ((7, 11, 15, 19), ()),
    ((7, 11, 15, 19), (19,)), ((7, 11, 15, 19), (19, 7)), ((7, 11, 15, 19), (11, 19, 13)),
    ((7, 11, 15, 19), (7, 11, 19, 15)), ((1, 11, 15), (7, 15, 11)), ((7, 11, 15), (1, 15, 11)),
    ((7, 1, 15, 19), (11, 19, 4)), ((7, 1, 3, 5), (1, 11, 5, 3)), ((1, 1, 3, 5), (5, 3)),
    ((3, 5), (1, 1, 5, 3)), ((1, 3, 5), (1, 1, 5, 3)),
]  # fmt: skip


@pytest.fixture(autouse=True)
def _without_threads(request):
    """These graphs are small, so handing their tasks to threads would take most of the time."""
    with dask.config.set({} if "client" in request.fixturenames else {"scheduler": "sync"}):
        yield


def normal(shape, dtype="f8", seed=0):
    x = np.random.default_rng(seed).standard_normal((2, *shape))
    return np.asarray(x[0] + 1j * x[1] if np.dtype(dtype).kind == "c" else x[0], dtype)


def error(result, exact):
    return np.linalg.norm((result.compute() - exact).ravel()) / np.linalg.norm(exact.ravel())


@pytest.mark.parametrize(("left", "right"), SHAPES)
def test_the_shapes_of_matmul(left, right):
    x, y = normal(left), normal(right, seed=1)
    a, b = (da.from_array(v, tuple(n // 2 + 1 for n in v.shape)) for v in (x, y))
    if not left or not right:
        with pytest.raises(ValueError, match="scalar"):
            a.mp_matmul(b)
        return
    result = a.mp_matmul(b)
    assert result.shape == (x @ y).shape
    assert error(result, x @ y) < 1e-14


DTYPES = st.sampled_from(["f4", "f8", "c8", "c16", "i8"])
SCALARS = st.sampled_from([1, 1, 0, -2, 2j, -1j])


@pytest.mark.parametrize(("min_dims", "min_side"), [(0, 0), (0, 1), (1, 2)])
@settings(max_examples=40, deadline=None, derandomize=True)
@given(data=st.data())
def test_drawn_shapes_and_dtypes(min_dims, min_side, data):
    sizes = {"min_dims": min_dims, "max_dims": 2, "min_side": min_side, "max_side": 4}
    shapes = data.draw(hnp.mutually_broadcastable_shapes(signature=np.matmul.signature, **sizes))
    rng, operands, values = np.random.default_rng(0), [], []
    for shape in (*shapes.input_shapes, shapes.result_shape)[: data.draw(st.integers(2, 3))]:
        dtype, parts = np.dtype(data.draw(DTYPES)), rng.integers(-4, 5, (2, *shape))
        x = np.asarray(parts[0] + 1j * parts[1] if dtype.kind == "c" else parts[0], dtype)
        chunks = data.draw(st.sampled_from([None, 2, 3]))
        values.append(x)
        operands.append(da.from_array(x, chunks) if chunks else x)
    alpha, beta = data.draw(SCALARS), data.draw(SCALARS) if values[2:] else 1
    exact = alpha * (values[0] @ values[1]) + (beta * values[2] if values[2:] else 0)
    result = mp.gemm(*operands, alpha=alpha, beta=beta)
    computed = result.compute(scheduler="sync")
    assert result.shape == computed.shape == exact.shape
    assert result.dtype == computed.dtype == np.result_type(exact.dtype, np.float32)
    np.testing.assert_array_equal(computed, exact)


def test_operators_and_numpy_reach_stacks_and_complex_numbers():
    x, stack, z = normal((6, 6)), normal((3, 6, 6), seed=1), normal((6, 6), "c16")
    a = mp.asarray(x, 4)
    for other in (stack, z, z[0], stack * 1j, z.tolist()):
        for result, exact in ((a @ other, x @ other), (np.matmul(other, a), other @ x)):
            assert isinstance(result, da.Array)
            assert error(result, exact) < 1e-15


def test_sparse_and_stored_operands(tmp_path):
    z = normal((600, 500), "c16")
    np.save(tmp_path / "z.npy", z)
    y = normal((500, 2), "c16", 1)
    for a in (scipy.sparse.coo_array(z), np.load(tmp_path / "z.npy", mmap_mode="r")):
        assert error(mp.gemm(a, y), z @ y) < 1e-14


@pytest.mark.parametrize("dtype", ["f8", "c16", "c8"])
@pytest.mark.parametrize("batches", [((), ()), ((3,), ()), ((), (3,)), ((3,), (3,))])
@pytest.mark.parametrize("tol", [1e-3, 1e-10])
def test_tol_holds_for_the_whole_result(dtype, batches, tol):
    x, y = (normal((*batch, 48, 48), dtype, seed) for seed, batch in enumerate(batches))
    alpha = 1 + 2j if dtype == "c8" else 3
    exact = alpha * (x.astype("c16") @ y)
    assert error(mp.gemm(da.from_array(x, 24), y, alpha=alpha, tol=tol), exact) <= tol


def test_tol_narrows_a_complex_product():
    z = normal((256, 256), "c16")
    assert 1e-9 < error(mp.gemm(z, z, tol=1e-4), z @ z) <= 1e-4


@pytest.mark.parametrize("options", [{"precision": "float32"}, {"compute": "float32"}])
@pytest.mark.parametrize("dtype", ["f8", "c16"])
def test_formats_are_not_ignored_for_small_members(options, dtype):
    x = normal((2, 8, 8), dtype)
    assert 1e-9 < error(mp.gemm(x, x, **options), x @ x) < 1e-6


def test_large_members_share_atol(monkeypatch):
    monkeypatch.setattr("dask_gemm_mp.interop.stacks._SMALL", 16)
    x, y = normal((2, 1, 32, 32)), normal((2, 32, 32), seed=1)
    atol = 1e-5 * np.linalg.norm((x @ y).ravel())
    for options in ({"atol": atol}, {"atol": atol, "tol": 1e-5}):
        assert 1e-9 < error(mp.gemm(x, y, **options), x @ y) <= 1e-5


def test_small_members_make_few_tasks():
    x = normal((200, 16, 16))
    assert len(mp.gemm(x, x).dask) < 10
    assert mp.gemm(da.from_array(x, (1, 16, 16)), x[0]).npartitions < 10


def test_inf_and_nan_stay_in_their_parts():
    z = np.array([[complex(np.inf, 1), 0], [complex(2, np.nan), 0], [1j, 1]])
    result = mp.gemm(z, np.array([[1 + 1j], [1]])).compute()
    np.testing.assert_array_equal(result.real, [[np.inf], [np.nan], [0]])
    np.testing.assert_array_equal(result.imag, [[np.inf], [np.nan], [1]])


def test_a_zero_scalar_keeps_its_operands_unread():
    x, nan = normal((2, 3, 3), "c16"), np.full((2, 3, 3), np.nan)
    assert error(mp.gemm(nan, nan, x, alpha=0, beta=1j), 1j * x) < 1e-15
    assert error(mp.gemm(x, x, nan, alpha=1j, beta=0), 1j * x @ x) < 1e-15


def test_bad_input():
    x = np.ones((2, 3, 3))
    with pytest.raises(ValueError, match=r"leading axes \(2,\) and \(3,\)"):
        mp.gemm(x, np.ones((3, 3, 3)))
    with pytest.raises(ValueError, match="C has shape"):
        mp.gemm(x, x, x[0])
    with pytest.raises(ValueError, match="device must be"):
        mp.gemm(x, x, device="tpu")
    with pytest.raises(ValueError, match="must be finite"):
        mp.gemm(x, x, alpha=complex(1, np.inf))
    with pytest.raises(ValueError, match=r"2\*\*53"):
        mp.gemm(np.full(x.shape, 2**53 + 1), x).compute()
    with pytest.raises(ValueError, match="masked"):
        mp.gemm(da.ma.masked_equal(da.from_array(x), 1), x).compute()
    for a in (x, 1j * x[0]):
        with pytest.raises(TypeError, match="no stacks and no complex"):
            mp.plan(a, a)


def test_on_a_cluster(client):
    x, y = normal((4, 40, 40), "c16"), normal((40, 40), seed=1)
    a = da.from_array(x, (1, 20, 20))
    assert error(a.mp_matmul(a), x @ x) < 1e-14
    assert error(mp.asarray(y, 16).persist() @ a, y @ x) < 1e-14
    assert error(a[0].mp_matmul(a[1], tol=1e-4), x[0] @ x[1]) <= 1e-4


def test_small_members_that_cancel_warn():
    a, b = np.full((4, 3, 2), 0.1), np.ones((4, 2, 3)) * [[0.7], [1e-12 - 0.7]]
    with pytest.warns(mp.AccuracyWarning, match="may miss tol"):
        mp.gemm(a, b, tol=1e-8).compute()
    np.testing.assert_allclose(mp.gemm(a, b, tol=1e-8, atol=1e-10).compute(), a @ b, atol=1e-15)


def test_small_members_are_audited_where_rounding_errors_do_not_cancel():
    a = np.full((2, 1, 200_000), 0.1)[..., ::2]
    b = np.full((2, 100_000, 1), 0.7)
    exact = a.astype(np.longdouble) @ b
    missed = error(mp.gemm(a, b, tol=1e-10), exact)
    assert missed > 4e-16
    with pytest.warns(mp.AccuracyWarning, match="may miss tol"):
        mp.gemm(a, b, tol=missed / 2).compute()


@pytest.mark.parametrize("value", [1e200, 1e-200, np.float32(1e30), np.float32(1e-30)])
def test_small_members_that_leave_the_range_warn(value):
    a = np.full((2, 3, 3), value)
    with pytest.warns(mp.AccuracyWarning, match="may miss tol"):
        mp.gemm(a, a, tol=1e-4).compute()


def test_small_members_that_are_exact_or_hold_nan_do_not_warn():
    a, b = np.ones((4, 3, 2)), np.ones((4, 2, 3)) * [[1], [-1]]
    assert not mp.gemm(a, b, tol=1e-8).compute().any()
    a[0, 0, 0] = np.nan
    np.testing.assert_array_equal(mp.gemm(a, abs(b), tol=1e-8).compute(), a @ abs(b))


@pytest.mark.parametrize(("tol", "dtype"), [(1e-4, "f4"), (1e-7, "f4"), (1e-10, "f8")])
def test_small_float32_members_run_in_float64_and_keep_their_dtype(tol, dtype):
    a = normal((3, 8, 2), "f4")
    a[..., 1] = a[..., 0]
    b = (np.ones((3, 2, 8)) * [[0.7], [1e-5 - 0.7]]).astype("f4")
    result = mp.gemm(a, b, tol=tol)
    assert result.dtype == result.compute().dtype == dtype
    assert error(result, a.astype(np.longdouble) @ b) <= tol
