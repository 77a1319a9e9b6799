"""Factors on a GPU: the calls that they take, and dense tiles where those are faster."""

import importlib

import dask
import numpy as np
import pytest

import dask_gemm_mp as mp
from dask_gemm_mp.backend.methods import FACTORS
from support import error, fake_cupy

TILE, COUNT = 64, 8
N = TILE * COUNT


@pytest.fixture(scope="module")
def pair():
    return [
        mp.testing.covariance(N, "exponential", r, chunks=TILE, tol=1e-4).persist()
        for r in (0.1, 0.2)
    ]


@pytest.fixture
def gpu():
    with fake_cupy.installed() as device, dask.config.set(scheduler="sync"):
        yield device


def count_launches(gpu):
    return gpu.kernels + len(gpu.products) + len(gpu.uploads)


def test_the_stand_in_counts_copies_of_strided_operands(gpu):
    x = importlib.import_module("cupy").asarray(np.ones((8, 8)))
    counts = []
    for left, right in [(x, x), (x[:4], x.T), (x[:, :4], x[:4]), (x[:, :4], x[:4, :4])]:
        before = gpu.kernels
        left @ right
        counts.append(gpu.kernels - before)
    assert counts == [1, 1, 2, 3]


@pytest.mark.parametrize("tol", [None, 1e-3])
def test_the_calls_of_a_product_are_those_that_plans_assume(pair, gpu, free_launches, tol):
    mp.gemm(*pair, tol=tol, device="gpu").persist()
    calls = FACTORS.count_calls(COUNT**3, COUNT**2, compresses=bool(tol))
    assert count_launches(gpu) == pytest.approx(calls.launches, rel=0.4)
    assert gpu.waits == pytest.approx(calls.waits, rel=0.4, abs=15)


@pytest.mark.parametrize("tol", [None, 1e-3])
@pytest.mark.parametrize("is_square", [False, True])
def test_factors_are_expanded_where_launches_would_take_longer(pair, gpu, tol, is_square):
    a, b = pair[0], pair[0] if is_square else pair[1]
    found = mp.gemm(a, b, tol=tol, device="gpu").persist()
    assert count_launches(gpu) < 0.5 * FACTORS.count_calls(COUNT**3, COUNT**2, bool(tol)).launches
    assert (found.ranks < 0).all()
    values = found.compute()
    assert error(values, a.compute() @ b.compute()) <= (tol or 1e-4)
    assert np.array_equal(values, values.T) == is_square


def test_a_float32_matrix_is_expanded_to_float32(pair, gpu):
    k = mp.asarray(pair[0].compute().astype(np.float32), TILE, tol=1e-4)
    found = mp.gemm(k, k.T, tol=1e-5, device="gpu").persist()
    assert (k.ranks > 0).any()
    assert found.dtype == np.float32
    assert error(found, k.compute().astype(float) @ k.compute().T) <= 1e-5


def test_factors_stay_where_dense_tiles_do_not_fit(pair):
    with fake_cupy.installed(memory=5 * 8 * N**2):
        assert "from factors" in repr(mp.plan(*pair, device="gpu"))
    with fake_cupy.installed():
        assert "from factors" not in repr(mp.plan(*pair, device="gpu"))


def test_factors_stay_on_a_card_that_is_slow_in_float64(pair, gpu):
    with dask.config.set({"gemm-mp.gpu-model": {"float64": 1, "float32": 10**6}}):
        assert "from factors" in repr(mp.plan(*pair, tol=1e-3, device="gpu"))


def test_cholesky_is_dense_where_launches_would_take_longer(pair, gpu):
    k = pair[0] + mp.eye(N, TILE)
    factor = mp.linalg.cholesky(k, device="gpu")
    calls = FACTORS.count_calls(COUNT**3 / 6, COUNT**2 / 2, compresses=True)
    assert count_launches(gpu) < 0.5 * calls.launches
    assert (factor.L.ranks < 0).all()
    lower = factor.L.compute()
    assert error(lower @ lower.T, k.compute()) < 1e-14
