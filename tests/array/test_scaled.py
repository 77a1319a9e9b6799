"""Scaling by vectors and lazy scalars keeps the formats, and gives a true dask array."""

import pickle
from dataclasses import replace

import cloudpickle
import dask.array as da
import numpy as np
import pytest

import dask_gemm_mp as mp
from support import ALL_SIX, error, normal

N = 600
V, W = 10 ** normal(N), normal(N, seed=1)
STEPS = {
    "columns": lambda a, lazy: a * lazy(V),
    "rows": lambda a, lazy: lazy(W)[:, None] * a,
    "both": lambda a, lazy: 3 * (a / lazy(V)[:, None] / lazy(V)),
    "transposed": lambda a, lazy: (a * lazy(W)).T / lazy(V),
    "zeros": lambda a, lazy: a * lazy(np.arange(N) > 400),
    "norm": lambda a, lazy: a / (a.norm() if hasattr(a, "norm") else np.linalg.norm(a)),
}


@pytest.fixture(scope="module", params=["factors", "formats"])
def matrix(request):
    if request.param == "formats":
        return mp.standard_normal((N, N), 150, ALL_SIX).persist()
    k = mp.testing.covariance(N, "exponential", 0.03, chunks=150, tol=1e-6).persist()
    assert (k.ranks > 0).any()
    return k


@pytest.mark.parametrize("lazy", [np.asarray, lambda v: da.from_array(v, 150)])
@pytest.mark.parametrize("step", STEPS)
def test_values_are_exact_and_formats_stay(matrix, step, lazy):
    exact, result = STEPS[step](matrix.compute(), np.asarray), STEPS[step](matrix, lazy)
    held = result.persist()
    assert isinstance(result, da.Array)
    assert held.nbytes == matrix.nbytes < exact.nbytes / 2
    assert held.precision.shares == matrix.precision.shares
    tiles = mp.asarray(result)
    assert (tiles.ranks > 0).sum() == (matrix.ranks > 0).sum()
    for values in (result, held, tiles):
        assert error(values, exact) < 1e-14
    assert error(held.matvec(W), exact @ W) < 1e-13


def test_products_and_stores_see_the_same_values(matrix, tmp_path):
    result, exact = matrix / V[:, None] / V, matrix.compute() / V[:, None] / V
    assert error(result.mp_matmul(result, tol=1e-10), exact @ exact) < 1e-10
    assert error(result @ result, exact @ exact) < 1e-6
    mp.save(tmp_path / "a", result)
    assert error(mp.load(tmp_path / "a"), exact) < 1e-14


def test_scaling_is_lazy(no_compute):
    a = mp.standard_normal((8, 8), 4, "float16")
    assert (a / a.norm() * a.sum(0)).T.nbytes == 128


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("scale", [0, np.nan, np.inf, 1e-310])
def test_zero_tiles_meet_any_scale_as_in_numpy(scale):
    v = np.array([1, scale, 2, 3])
    a = mp.asarray(np.eye(4), 2, tol=1e-3)
    for result, exact in ((a * v, np.eye(4) * v), (a / v, np.eye(4) / v)):
        np.testing.assert_array_equal(mp.asarray(result).compute(), exact)


def test_it_serves_wherever_a_dask_array_does():
    a, v = mp.standard_normal((8, 8), 4, "float16"), V[:8].copy()
    result, exact, plain = a * v, a.compute() * v, da.ones((8, 8), chunks=4)
    v[0] = 0
    for use in (
        lambda x: plain + x, lambda x: x - plain, lambda x: plain @ x, lambda x: x @ x,
        lambda x: np.ones(8) / x, lambda x: da.cumsum(da.asarray(x), 0), lambda x: x * x,
        lambda x: np.concatenate([plain, x]), lambda x: np.add(plain, x), lambda x: x * 1j,
        lambda x: pickle.loads(cloudpickle.dumps(x)),
    ):  # fmt: skip
        np.testing.assert_allclose(use(result), use(exact), rtol=1e-12)
    result[0, 0] = exact[0, 0] = 7
    for values in (result, mp.asarray(result), result.T.T * 1, result.persist()):
        assert error(values, exact) == 0


@pytest.mark.parametrize("options", [{}, {"tol": 1e-9}, {"grid": (2, 2)}])
def test_a_product_scales_the_tiles_that_it_reads_and_holds_no_wide_copy(matrix, options):
    left, exact = matrix * V, matrix.compute() * V
    product = mp.gemm(left.T, left, matrix / V[:, None], **options)
    assert error(product, exact.T @ exact + matrix.compute() / V[:, None]) < 1e-6
    assert not any(key[0].startswith("mul-") for key in product._matrix.graph)


def test_a_scaled_matrix_that_is_lazy_can_be_made_on_any_grid():
    a = mp.standard_normal((N, N), 150, "float16")
    exact = a.compute() * W[:, None] * V
    assert (
        error(mp.gemm(a.T * W * V[:, None], a * V, grid=(1, 3)), exact.T @ (a.compute() * V)) < 1e-6
    )
    assert error(mp.asarray(a * W[:, None] * V).T[:200], exact.T[:200]) < 1e-14


def test_scaled_factors_of_unknown_rank_stay_within_the_stated_bytes():
    k = mp.testing.covariance(400, "exponential", 0.3, chunks=100, tol=1e-5)
    # The bound names the fewest float64 directions that take as many bytes as the narrow ones.
    bound = ((k._matrix.table.bytes // (8 * 201) + 1) * (k.ranks > 0))[..., None]
    table = replace(k._matrix.table, factors=bound * [1, 0, 0, 0], exact=False)
    inexact = replace(k._matrix, table=table)
    found = mp.MixedArray(inexact.scaled(*np.full((2, 400), 3.0), k.dtype, "by three"))
    room = found._matrix.table.bytes
    for block in dict(found.persist().expr.hlg).values():
        assert all(tile.nbytes <= room[index] for index, tile in block.tiles.items())
    assert (k.ranks > table.ranks).any()
    np.testing.assert_allclose(found.compute(), 9 * k.compute(), rtol=0, atol=1e-13)
