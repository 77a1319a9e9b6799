"""`tensordot` and `einsum`, and the functions of NumPy and xarray that lead to them."""

import math

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import dask_gemm_mp as mp
from dask_gemm_mp.interop.einsum import _compensated_sum

DTYPES = ["float64", "float32", "float16", "int16", "int64", "complex64", "complex128"]


@pytest.fixture(autouse=True)
def _without_threads(request):
    """These graphs are small, so handing their tasks to threads would take most of the time."""
    with dask.config.set({} if "client" in request.fixturenames else {"scheduler": "sync"}):
        yield


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def error(result, exact):
    return np.linalg.norm(np.asarray(result) - exact) / np.linalg.norm(exact)


def profiled(result):
    """The values of a lazy result, and the flops that our kernels spent on them, by format."""
    with mp.profile() as profile:
        values = np.asarray(result.compute())
    return values, {name: n for name, n in profile.flops.items() if n and name != "skipped"}


@st.composite
def operands(draw, shape):
    """Small integers, whose sums are exact in every dtype, and the same as some kind of array."""
    rng, dtype = np.random.default_rng(draw(st.integers(0, 99))), draw(st.sampled_from(DTYPES))
    real, imaginary = rng.integers(-2, 3, (2, *shape))
    x = np.asarray(real + 1j * imaginary if "complex" in dtype else real).astype(dtype)
    kind = draw(st.sampled_from(["numpy", "dask", "mixed"]))
    if kind == "mixed" and x.ndim == 2 and x.dtype.kind != "c":
        return x, mp.asarray(x, chunks=2)
    return x, x if kind == "numpy" else da.from_array(x, chunks=draw(st.integers(2, 3)))


def assert_equal(result, exact, arrays):
    values = np.asarray(result.compute())
    assert (result.shape, result.dtype) == (values.shape, values.dtype)
    assert values.shape == np.shape(exact)
    np.testing.assert_array_equal(values, exact)
    assert (values.dtype.kind == "c") == any(x.dtype.kind == "c" for x in arrays)


LENGTHS = st.sampled_from([2, 3, 4, 1, 2, 3, 4, 1, 0])
OPTIONS = st.sampled_from(
    [{}, {"precision": "float64"}, {"alpha": 2}, {"tol": 1e-12, "atol": 1e-9}]
)


@settings(max_examples=60)
@given(st.data())
def test_einsum_agrees_with_numpy(data):
    sizes = {s: data.draw(LENGTHS) for s in "ijkl"}
    terms = data.draw(st.lists(st.text("ijkl", max_size=3), min_size=1, max_size=3))
    order = data.draw(st.permutations(sorted(set("".join(terms)))))
    output = "->" + "".join(order[: data.draw(st.integers(0, 4))])
    equation = ",".join(terms) + data.draw(st.sampled_from([output, output, ""]))
    arrays = []
    for term in terms:
        broadcast = data.draw(st.sampled_from("ijkl........"))
        arrays.append(data.draw(operands([1 if s == broadcast else sizes[s] for s in term])))
    plain, ours = zip(*arrays, strict=True)
    options = data.draw(OPTIONS.filter(lambda o: len(terms) < 3 or "tol" not in o))
    exact = options.get("alpha", 1) * np.einsum(equation, *(x.astype(complex) for x in plain))
    assert_equal(mp.einsum(equation, *ours, **options), exact, plain)


@settings(max_examples=40)
@given(st.data())
def test_tensordot_agrees_with_numpy(data):
    inner, *outer = (data.draw(st.lists(LENGTHS, max_size=2)) for _ in range(3))
    arrays, axes = [], []
    for own in outer:
        order = data.draw(st.permutations(range(len(inner + own))))
        arrays.append(data.draw(operands([(inner + own)[n] for n in order])))
        axes.append([order.index(n) - len(order) for n in range(len(inner))])
    plain, ours = zip(*arrays, strict=True)
    options = data.draw(OPTIONS)
    exact = options.get("alpha", 1) * np.tensordot(*(x.astype(complex) for x in plain), axes)
    assert_equal(mp.tensordot(*ours, axes, **options), exact, plain)


@pytest.mark.parametrize(
    ("arguments", "flops"),
    [
        (("tij,tk->ijk", normal(6, 3, 4), normal(6, 5)), 2 * 6 * 12 * 5),
        (("...ij,...jk", normal(2, 1, 3, 4), normal(3, 4, 5)), 2 * 6 * 3 * 4 * 5),
        ((normal(3, 4), [0, 1], normal(5, 4), [2, 1], [2, 0]), 2 * 3 * 4 * 5),
        # From left to right, this would take 1600 flops.
        (("ij,jk,kl", normal(10, 2), normal(2, 20), normal(20, 3)), 2 * (2 * 20 * 3 + 10 * 2 * 3)),
    ],
)
def test_our_product_runs_in_the_cheapest_order(arguments, flops):
    values, spent = profiled(mp.einsum(*arguments, compute="float32"))
    assert spent == {"float32": flops}
    assert 1e-9 < error(values, np.einsum(*arguments)) < 1e-6


@pytest.mark.parametrize("optimize", [False, "greedy", [(1, 2), (0, 1)]])
def test_partial_results_are_not_scaled_or_rounded(optimize):
    arrays = [normal(8, 8, seed=seed).astype("float32") for seed in range(3)]
    result = mp.einsum("ij,jk,lk->li", *arrays, optimize=optimize, alpha=3, precision="float64")
    assert error(result, 3 * np.einsum("ij,jk,lk->li", *arrays, dtype=float)) < 1e-14


@pytest.mark.parametrize("tol", [1e-3, 1e-6, 1e-12])
@pytest.mark.parametrize("equation", ["tij,tk->kji", "tij,tk->ik", "tii,tk->k", "tij,ti->tj"])
def test_tol_holds_for_float32_input(equation, tol):
    a, b = normal(40, 9, 9).astype("float32"), normal(40, 9, seed=1).astype("float32")
    result = mp.einsum(equation, da.from_array(a, (20, 5, 5)), b, tol=tol)
    assert error(result, np.einsum(equation, a, b, dtype=float)) <= tol


@pytest.mark.parametrize("wrap", [np.asarray, mp.asarray])
def test_tol_holds_when_a_sum_within_one_operand_cancels(wrap):
    large, b = 1e11 * normal(30, 6), normal(6, 5, seed=1)
    a = np.concatenate([large, normal(3, 6, seed=2), -large])
    exact = np.array([math.fsum(column) for column in a.T]) @ b
    assert error(a.sum(0) @ b, exact) > 1e-6
    assert error(mp.einsum("ij,jk->k", wrap(a), b, tol=1e-12), exact) <= 1e-12


def test_a_sum_under_tol_keeps_infinities_and_huge_entries():
    a = np.array([[np.inf, 1e307, 0], [1, 1e307, 0]])
    assert _compensated_sum(a, (0,)).tolist() == [np.inf, 2e307, 0]


@pytest.mark.parametrize("equation", ["ij,jk", "ji,jk", "ij,kj", "jk,ij->ik"])
def test_a_matrix_keeps_its_formats_and_factors(equation):
    K = mp.testing.covariance(256, "squared_exponential", 0.5, chunks=64, tol=1e-6).persist()
    assert (K.ranks >= 0).any()
    M = mp.asarray(normal(256, 256), chunks=64, precision="50D:50S")
    left, right = (K.T if "ji" in equation else K), (M.T if "kj" in equation else M)
    result = mp.einsum(equation, *((M, K) if equation[:2] == "jk" else (K, M)))
    assert isinstance(result, mp.MixedArray)
    (values, flops), (expected, planned) = profiled(result), profiled(left @ right)
    np.testing.assert_array_equal(values, expected)
    assert flops == planned


def test_a_map_is_that_of_the_result_as_it_is_returned():
    a, b = mp.asarray(normal(4, 2), chunks=2), mp.asarray(normal(2, 6), chunks=2)
    names = mp.PrecisionMap([["float64", "float32"]] * 3)
    assert mp.einsum("ij,jk->ki", a, b, precision=names).precision == names


def test_an_array_contracted_with_itself_computes_one_triangle():
    x = da.from_array(normal(64, 4, 4), (16, 4, 4))
    values, flops = profiled(mp.einsum("tij,sij->ts", x, x))
    assert flops["float64"] < 2 * 64 * 64 * 16
    assert error(values, np.einsum("tij,sij->ts", x.compute(), x.compute())) < 1e-14


def test_other_kinds_of_operand():
    x = normal(3, 3)
    for a in (x.tolist(), scipy.sparse.csr_array(x), pd.DataFrame(x), xr.DataArray(x).chunk(2)):
        assert (
            error(mp.einsum("ij,ijk", a, normal(3, 3, 2)), np.tensordot(x, normal(3, 3, 2))) < 1e-14
        )
    with pytest.raises(ValueError, match="different orders"):
        mp.tensordot(pd.DataFrame(x), pd.DataFrame(x)[::-1], 1)


@pytest.mark.parametrize(
    ("call", "kind", "cause"),
    [
        (lambda x: mp.einsum("ij,jk,kl", x, x, x, tol=1e-6), ValueError, "may magnify"),
        (lambda x: mp.einsum("ij,jk,kl", x, x, x, atol=1e-6), ValueError, "may magnify"),
        (lambda x: mp.einsum("ij,jk", x, x, beta=2), TypeError, "no option 'beta'"),
        (lambda x: mp.einsum("ij,jk", x, x[:2]), ValueError, "label 'j'"),
        (lambda x: mp.einsum("ij,jk", x, x, dtype="f4"), TypeError, "'safe'"),
        (lambda x: mp.einsum("ij,jk", x, x, order="Z"), ValueError, "order"),
        (lambda x: mp.einsum("ij,jk", x, x, dtype="f8", tol=1e-3), ValueError, "go with tol"),
        (
            lambda x: mp.einsum("i,i->i", x[0], da.ma.masked_less(x[0], 0)).compute(),
            ValueError,
            "masked",
        ),
        (lambda x: mp.einsum("ii", x[:1]), ValueError, "axes of 1 and 3"),
        (lambda x: mp.einsum("ij->i", x, tol=-1), ValueError, "tol"),
        (lambda x: mp.einsum("i,j->j", np.array([2**53 + 1]), x[0]), ValueError, "2\\*\\*53"),
        (lambda x: mp.tensordot(x, x[:1], 1), ValueError, "do not match"),
        (lambda x: mp.tensordot(x, x, 3), ValueError, "cannot sum over 3 axes"),
        (lambda x: mp.tensordot(x, x, ([0, 0], [0, 1])), ValueError, "repeated axis"),
    ],
)
def test_bad_input(call, kind, cause):
    with pytest.raises(kind, match=cause):
        call(normal(3, 3))


@pytest.mark.parametrize("precision", ["50D:50S", "float16"])
@pytest.mark.parametrize(
    "call",
    [
        lambda a, x: np.tensordot(a, a, (0, 0)),
        lambda a, x: np.linalg.tensordot(x, a, axes=1),
        lambda a, x: np.einsum("ij,kj,kl", a, a, a, optimize=True),
        lambda a, x: np.einsum("ij,tkj->tik", a, x.astype("complex64")),
        lambda a, x: np.einsum("ij,j", a, np.arange(8) + 2**60),
        lambda a, x: np.inner(x, a),
        lambda a, x: np.cov(a),
        lambda a, x: np.cov(a, x[0, 0], False, ddof=2),
        lambda a, x: np.cov(a, 1j * x[0], bias=True),
        lambda a, x: np.linalg.matmul(a, a),
        lambda a, x: np.linalg.matmul(x, a),
    ],
)
def test_numpys_functions_run_on_our_product(call, precision):
    a, x = mp.asarray(normal(8, 8), chunks=4, precision=precision), normal(2, 3, 8).astype("f4")
    result, expected = call(a, x), call(a.compute(), x)
    assert isinstance(result, da.Array)
    values, flops = profiled(result)
    assert values.dtype == result.dtype == expected.dtype
    assert set(flops) == {values.real.dtype.name}
    assert error(values, expected) < 10 * np.finfo(values.dtype).eps


@pytest.mark.parametrize(
    "call",
    [
        lambda a: np.einsum("ij,jk", a, a, dtype=complex),
        lambda a: np.einsum("ij,ij->ij", a, a),
        lambda a: np.inner(a, 2),
        lambda a: np.cov(a, fweights=[1, 2, 3, 4]),
        lambda a: np.tensordot(a, np.ones((4, 2), np.longdouble), 1),
    ],
)
def test_what_our_product_cannot_serve_is_left_to_dask(call):
    result, expected = call(mp.asarray(normal(4, 4), chunks=2)), call(normal(4, 4))
    values, flops = profiled(result)
    assert (flops, values.dtype) == ({}, expected.dtype)
    assert error(values, expected) < 1e-14


@pytest.mark.parametrize("use_opt_einsum", [True, False])
@pytest.mark.parametrize("mixed_first", [True, False])
@pytest.mark.parametrize("wrap", [np.asarray, da.from_array, mp.asarray])
def test_xarrays_dot_runs_on_our_product(wrap, mixed_first, use_opt_einsum):
    a, b = mp.asarray(normal(6, 8), chunks=2, precision="50D:50S"), normal(4, 8, seed=1)
    x = xr.DataArray(a, {"time": np.arange(6) * 10}, ("time", "place"))
    y = xr.DataArray(wrap(b), {"mode": list("abcd")}, ("mode", "place"))
    with xr.set_options(use_opt_einsum=use_opt_einsum):
        result = xr.dot(x, y) if mixed_first else xr.dot(y, x).T
    assert isinstance(result.data, da.Array)
    assert (result.time[1], result.mode[1]) == (10, "b")
    values, flops = profiled(result)
    assert flops == {"float64": 2 * 6 * 8 * 4}
    assert error(values, a.compute() @ b.T) < 1e-15


def test_dask_backed_dataarrays_reach_our_product_only_when_asked():
    x = xr.DataArray(normal(6, 3, 4), dims=("time", "lat", "lon")).chunk(time=3)
    y = xr.DataArray(normal(6, 5), dims=("time", "mode")).chunk(time=3)
    exact, flops = profiled(xr.dot(x, y))
    assert flops == {}
    assert profiled(xr.dot(x, y, backend="dask_gemm_mp"))[1] == {"float64": 2 * 6 * 12 * 5}
    for blas in (True, False):
        values, flops = profiled(xr.dot(x, y, backend="dask_gemm_mp", use_blas=blas, tol=1e-4))
        assert flops == {"float32": 2 * 6 * 12 * 5}
        assert error(values, exact) <= 1e-4


def chain_of_dataarrays(wrap=da.from_array):
    shapes = {"ij": (6, 7), "jk": (7, 8), "kl": (8, 2)}
    values = [normal(*shape, seed=len(shapes) + shape[0]) for shape in shapes.values()]
    arrays = [xr.DataArray(wrap(x), dims=tuple(s)) for x, s in zip(values, shapes, strict=True)]
    return arrays, np.linalg.multi_dot(values)


@pytest.mark.parametrize("name", ["tol", "atol"])
@pytest.mark.parametrize("how", [{}, {"use_blas": False}])
def test_xarray_refuses_a_tolerance_for_three_arrays(name, how):
    with pytest.raises(ValueError, match="cannot be promised for 3 operands"):
        xr.dot(*chain_of_dataarrays()[0], backend="dask_gemm_mp", **{name: 1e-4}, **how)
    with pytest.raises(ValueError, match="cannot be promised for 3 operands"):
        xr.dot(*chain_of_dataarrays(mp.asarray)[0], **{name: 1e-4}, **how)


def test_xarray_applies_alpha_and_precision_once():
    arrays, exact = chain_of_dataarrays()
    assert error(xr.dot(*arrays, backend="dask_gemm_mp", alpha=3).values, 3 * exact) < 1e-14
    rounded = xr.dot(*arrays, backend="dask_gemm_mp", precision="float16").values
    once = mp.einsum("ij,jk,kl", *(x.data for x in arrays), precision="float16").compute()
    np.testing.assert_array_equal(rounded, once)


@pytest.mark.parametrize("dim", ["time", "place"])
def test_sums_along_one_axis_of_equal_arrays_move_no_chunks(dim):
    x = xr.DataArray(normal(40, 6), dims=("time", "place")).chunk(time=10, place=3)
    ours, theirs = xr.dot(x, x + 1, dim=dim, backend="dask_gemm_mp"), xr.dot(x, x + 1, dim=dim)
    tasks = [len(dask.optimize(result.data)[0].dask) for result in (ours, theirs)]
    assert tasks[0] <= tasks[1]
    assert error(ours, theirs.values) < 1e-15


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("f4", {"dtype": "f8"}),
        ("f4", {"dtype": "c8", "order": "F"}),
        ("f8", {"dtype": "f4", "casting": "same_kind"}),
        ("f8", {"split_every": 2, "casting": "no", "dtype": None}),
        ("i1", {"dtype": "i8", "split_every": 2}),
    ],
)
def test_einsum_takes_the_options_of_dasks(kind, options):
    x = da.from_array((9 * normal(6, 6)).astype(kind), 3)
    ours, theirs = (module.einsum("ij,kj", x, x, **options) for module in (mp, da))
    assert ours.dtype == ours.compute().dtype == theirs.dtype
    assert error(ours, theirs.compute()) < (1e-6 if ours.dtype.char in "fF" else 1e-15)


def test_many_small_sums_take_few_tasks():
    a = mp.asarray(normal(500, 8), chunks=(250, 4), precision="50D:50S")
    result = np.einsum("ij,ij->i", a, a)
    assert len(result.dask) < 100
    assert error(result, (a.compute() ** 2).sum(1)) < 1e-15


def test_a_scaled_matrix_is_an_operand():
    a, v = mp.asarray(normal(6, 8), chunks=2, precision="50D:50S"), normal(8)
    x, exact = xr.DataArray(a * v, dims=("i", "j")), (a.compute() * v) @ v
    for result in (mp.einsum("ij,j", a * v, v), xr.dot(x, xr.DataArray(v, dims="j"))):
        assert error(result, exact) < 1e-14


def test_on_workers(client):
    a, b = normal(12, 5, 6), normal(12, 7, seed=1)
    result = mp.einsum("tij,tk->ik", da.from_array(a, 4), mp.asarray(b, chunks=4), tol=1e-10)
    assert error(result, np.einsum("tij,tk->ik", a, b)) <= 1e-10


@pytest.mark.parametrize(
    "equation", ["i,i", "i,i->i", "i,j", "ij,j->", "ij,ij->i", "i,ij,jk,l->kl"]
)
@pytest.mark.parametrize("wrap", [np.asarray, da.from_array])
def test_contractions_of_integers_are_exact_or_refused(equation, wrap):
    def operands(value):
        inputs = equation.split("->")[0].split(",")
        return [np.full((2,) * len(s), value if n < 2 else 1) for n, s in enumerate(inputs)]

    small = operands(10**7 + 1)
    exact = mp.einsum(equation, *map(wrap, small)).compute()
    np.testing.assert_array_equal(exact.astype(np.int64), np.einsum(equation, *small))
    with pytest.raises(OverflowError, match=r"2\*\*53"):
        mp.einsum(equation, *map(wrap, operands(10**8 + 1))).compute()
