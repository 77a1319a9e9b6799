"""A matrix times a vector, against NumPy and against the general product."""

import pickle
from dataclasses import replace

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest

import dask_gemm_mp as mp
from dask_gemm_mp.matrix import matvec

X = np.random.default_rng(0).standard_normal((50, 37))


def parts(array):
    return [key for key in array.dask if key[0].startswith("matvec_part")]


@pytest.mark.parametrize("precision", [None, "float32", "40D:30H:30Q"])
@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16, np.int8, np.int64, bool])
def test_it_has_the_form_of_the_general_product(precision, dtype):
    k = mp.asarray(X.astype(np.float32) if precision == "float32" else X, 16, precision)
    v, w, x = (9 * X[0]).astype(dtype), (9 * X[:, 0]).astype(dtype), k.compute().astype(float)
    for a, b, exact in ((k, v, x @ v), (w, k, w @ x), (k.T, w, w @ x)):
        ours, general = mp.gemm(a, b), mp.gemm(a, b, conversion="sender")
        assert parts(ours)
        assert (ours.dtype, ours.chunks) == (general.dtype, general.chunks)
        for got in (ours.compute(), *dask.compute(ours), pickle.loads(pickle.dumps(ours))):
            got = np.asarray(got)
            assert got.dtype == ours.dtype
            np.testing.assert_allclose(got, exact, rtol=np.finfo(got.dtype).eps, atol=1e-12)


def test_the_vector_may_be_lazy_and_is_read_at_the_call():
    k, v = mp.asarray(X, 16), X[0].copy()
    result, expected = k.T @ (k @ v), X.T @ (X @ v)
    v[:] = 0
    np.testing.assert_allclose(result.compute(), expected, atol=1e-11)
    np.testing.assert_allclose((k @ da.ones(37, chunks=5)).compute(), X.sum(1), atol=1e-13)


def test_an_assignment_to_the_result_is_kept():
    result = mp.eye(4, 2) @ np.arange(4.0)
    result[0] = 7
    assert result.compute().tolist() == [7, 1, 2, 3]


def test_bad_vectors_are_refused():
    k = mp.asarray(pd.DataFrame(np.eye(2), columns=["a", "b"]))
    with pytest.raises(ValueError, match="inner dimensions 2 and 3"):
        k @ np.ones(3)
    with pytest.raises(TypeError, match="object"):
        k @ np.ones(2, object)
    with pytest.raises(ValueError, match=r"2\*\*53"):
        (k @ np.array([2**53 + 1, 0])).compute()
    with pytest.raises(ValueError, match="A's columns and B's rows"):
        k @ pd.Series([1.0, 2.0], ["b", "c"])


def test_a_profile_counts_it():
    with mp.profile() as profile:
        (mp.asarray(X, 16) @ X[0]).compute()
    assert profile.flops == {"float64": 2 * X.size}


def test_held_blocks_share_a_task_as_far_as_memory_allows():
    with dask.config.set({"gemm-mp.block-side": 16}):
        k = mp.asarray(X, 16)
        held = k.persist()
        assert (len(parts(k @ X[0])), len(parts(held @ X[0]))) == (len(k._matrix.keys), 1)
    for matrix in (held._matrix, k._matrix):
        machine = replace(matrix.workers.machine, memory=k.nbytes)
        small = replace(matrix, workers=replace(matrix.workers, machine=machine))
        result = matvec.product(small, X[0], np.dtype(np.float64))
        assert len(parts(result)) > 2
        np.testing.assert_allclose(result.compute(), X @ X[0], atol=1e-13)
