"""Scaling by numbers, vectors and lazy scalars keeps the formats, and gives a true dask array."""

import pickle
from dataclasses import replace

import cloudpickle
import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
from dask.array.utils import assert_eq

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


def small(precision="50S:50H", seed=0):
    return mp.asarray(normal(8, 8, seed=seed), 4, precision, seed=seed)


def test_a_number_keeps_the_named_map_and_the_bytes_with_exact_values():
    a = small()
    for scaled in (0.1 * a, (0.1 * a).persist()):
        assert scaled.precision == a.precision
        assert scaled.nbytes == a.nbytes == 192
        np.testing.assert_array_equal(scaled.compute(), 0.1 * a.compute())
        np.testing.assert_array_equal(scaled.to_dask().compute(), 0.1 * a.compute())


def test_products_of_a_matrix_times_a_number_run_in_its_map():
    a, b, c = small(), small("float16", 1), small("50D:50S", 2)
    x, y, z = dask.compute(a, b, c)
    assert mp.plan(0.1 * a, b).flops == mp.plan(a, b).flops
    assert mp.plan(0.1 * a, b).flops["float64"] == 0
    assert ((0.1 * a) @ b).precision == (a @ b).precision
    assert error((0.1 * a) @ b, 0.1 * x @ y) < 1e-6
    assert mp.plan(a, b, 0.1 * c).flops == mp.plan(a, b, c).flops
    assert mp.gemm(a, b, 0.1 * c).precision == c.precision
    assert error(mp.gemm(a, b, 0.1 * c), x @ y + 0.1 * z) < 1e-6


SCALINGS = {
    "number": lambda a, lazy: 0.1 * a,
    "sides": lambda a, lazy: a * V[:8] / W[:8, None],
    "lazy": lambda a, lazy: a * lazy(V[:8]) / lazy(W[:8]).sum(),
}


@pytest.mark.parametrize("scaling", SCALINGS)
def test_a_scaled_matrix_can_be_sliced_transposed_persisted_and_summed(scaling):
    a = small()
    scaled = SCALINGS[scaling](a, lambda v: da.from_array(v, 3))
    exact = SCALINGS[scaling](a.compute(), np.asarray)
    for held in (scaled.persist(), dask.persist(scaled)[0]):
        assert held.precision == a.precision
        assert_eq(held, exact, rtol=1e-14, atol=0)
    for use in (
        lambda x: x,
        lambda x: x.T,
        lambda x: x[1:7, 3::2],
        lambda x: x.T[2:3, ::-1],
        lambda x: x[:0],
        lambda x: x[5],
        lambda x: x + x.T,
        lambda x: x.sum(),
        lambda x: x.sum(0),
        lambda x: x.sum(1),
    ):
        result = use(scaled)
        for values in (result.compute(), result.astype(np.complex128).compute().real):
            np.testing.assert_allclose(values, use(exact), rtol=1e-12, strict=True)


def test_a_scaled_matrix_keeps_its_labels():
    names = list("abcdefgh")
    a = mp.asarray(pd.DataFrame(normal(8, 8), names, names), 4, "float16")
    exact = 0.1 * a.compute() * V[:8]
    scaled = 0.1 * a * V[:8]
    backwards = pd.Series(W[:8], names)[::-1]
    assert error(scaled @ backwards, exact @ W[:8]) < 1e-14
    assert error(scaled.persist().T @ backwards, exact.T @ W[:8]) < 1e-14
    with pytest.raises(ValueError, match="labels"):
        scaled + pd.DataFrame(exact, names[::-1], names)


def test_lazy_scales_stay_right_on_a_cluster_and_in_an_optimized_graph():
    exact = small().compute() * V[:8] / np.linalg.norm(small().compute())
    with mp.cluster(1, processes=False, dashboard_address=None):
        a = small()
        scaled = a * da.from_array(V[:8], 3) / a.norm()
        for x in (scaled, scaled.persist(), dask.optimize(scaled)[0]):
            assert error(x.to_dask().compute(), exact) < 1e-14
            assert error(x.compute(), exact) < 1e-14


def test_a_number_outside_the_range_of_float32_scales_a_float32_matrix():
    a = mp.asarray(np.full((4, 4), 2.0**-100, np.float32), 2, "float16")
    scaled, exact = a * 3e50, np.full((4, 4), 2.0**-100 * 3e50, np.float32)
    for values in (scaled, scaled.to_dask(), scaled + 0 * a):
        np.testing.assert_array_equal(values.compute(), exact, strict=True)


@pytest.mark.parametrize(("dtype", "options"), [("f4", {}), ("f8", {"tol": 1e-3})])
def test_a_lazy_scalar_gives_the_same_values_at_every_use(dtype, options):
    a = mp.asarray(normal(8, 8).astype(dtype), 4, **options)
    scaled = a / a.norm()
    exact = scaled.compute()
    for _ in range(2):
        np.testing.assert_allclose(mp.asarray(scaled).compute(), exact, rtol=1e-14, strict=True)


def test_a_scaled_matrix_can_be_sliced_to_no_columns():
    empty = (small() * V[:8])[:, :0]
    np.testing.assert_array_equal(empty.sum(1), np.zeros(8))
    np.testing.assert_array_equal(empty @ empty.T, np.zeros((8, 8)))


def test_scales_whose_product_underflows_are_applied_in_turn():
    ones = np.ones(4)
    scaled = mp.asarray(np.full((4, 4), 1e300), 2) * (1e-25 * ones) * (1e-305 * ones)
    np.testing.assert_allclose(scaled @ ones, 4e-30, rtol=1e-14)
