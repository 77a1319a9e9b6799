"""Whole products that run on the integer units."""

import dask
import dask.array as da
import numpy as np
import pytest

import dask_gemm_mp as mp
from dask_gemm_mp.backend.cpu import int8_kernels
from dask_gemm_mp.backend.methods import integers, sliced
from support import error, normal


def whole_numbers(dtype, *shape, seed=0):
    low, high = (0, 1) if dtype is bool else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.random.default_rng(seed).integers(low, high, shape, dtype, endpoint=True)


def run(*operands, **options):
    """Give a product's values, and the formats that its flops ran in."""
    with mp.profile() as profile:
        values = mp.gemm(*operands, **options).compute()
    return values, {name for name, flops in profile.flops.items() if flops}


@pytest.fixture
def slices_pay(monkeypatch):
    """Small products are planned as large ones on a CPU with VNNI would be."""
    monkeypatch.setattr(sliced, "PASS_FLOPS", 0.0)
    with dask.config.set({"gemm-mp.int8-rate": 10}):
        yield


@pytest.mark.arm
@pytest.mark.parametrize("dtype", [bool, np.int8, np.uint8])
def test_small_integers_are_exact_with_no_option(dtype):
    a, b = whole_numbers(dtype, 40, 1100), whole_numbers(dtype, 1100, 30, seed=1)
    values, formats = run(mp.asarray(a, chunks=(32, 600)), b)
    np.testing.assert_array_equal(values, a.astype(np.int64) @ b, strict=False)
    assert values.dtype == np.float64
    assert formats == {int8_kernels.kernel().format.name}


def test_without_a_library_they_are_exact_in_float32(monkeypatch):
    only_blas = [x for x in int8_kernels._find_kernels() if x.name == "float32 BLAS"]
    monkeypatch.setattr(int8_kernels, "_find_kernels", lambda: only_blas)
    a = np.full((5, 5000), 127, np.int8)
    a[:, 0] = 2
    assert mp.plan(a, a[:4].T).flops["float32"] == 2 * 5 * 5000 * 4
    values, formats = run(a, a[:4].T)
    assert (values == 127**2 * 4999 + 4).all()
    assert formats == {"float32"}


def test_lazy_wide_integers_go_by_the_values_that_tasks_find():
    a = whole_numbers(np.int8, 50, 60).astype(np.int64) // 50
    lazy = da.from_array(a, chunks=25)
    values, formats = run(lazy, lazy.T)
    np.testing.assert_array_equal(values, a @ a.T)
    assert "float64" not in formats


def test_alpha_and_a_float_c_join_the_exact_product():
    a, c = whole_numbers(np.int8, 30, 30), normal(30, 30)
    values, _ = run(a, a, c, alpha=0.25, beta=3.0)
    np.testing.assert_array_equal(values, 0.25 * (a.astype(np.int64) @ a) + 3 * c)


def test_integers_times_floats_keep_float64():
    a, b = whole_numbers(np.int8, 30, 300), normal(300, 20).astype(np.float32)
    values, _ = run(a, b)
    assert error(values, a.astype(float) @ b.astype(float)) < 1e-15


def test_workers_multiply_and_time_their_own_units(client):
    g = whole_numbers(np.uint8, 300, 500) % 3
    stored = mp.asarray(g, chunks=64)
    np.testing.assert_array_equal((stored @ stored.T).compute(), g.astype(np.int64) @ g.T)
    assert mp.plan(stored, stored.T).flops["int8"] > 0


def test_compute_int8_rounds_each_tile_of_floats():
    a = mp.asarray(normal(64, 64) * np.repeat([1, 1e6], 32), chunks=32)
    rounded = a.with_precision("int8").compute()
    with dask.config.set({"gemm-mp.int8-rate": 10}):
        values, _ = run(a, a, compute="int8")
    assert error(values, rounded @ rounded) < 1e-15


@pytest.mark.parametrize(
    ("tol", "note"),
    [(0.1, "1 int8 slice"), (1e-3, "2 int8 slices"), (1e-5, None), (1e-10, None)],
)
@pytest.mark.parametrize("venue", ["threads", "client"])
def test_tol_takes_the_fewest_slices_that_beat_float32(slices_pay, request, venue, tol, note):
    if venue == "client":
        request.getfixturevalue("client")
    a, b = normal(200, 700), normal(700, 150, seed=1)
    left = mp.asarray(a, chunks=100)
    notes = [x for x in mp.plan(left, b, tol=tol).notes if "slice" in x]
    assert notes == ([f"floats are multiplied in {note}"] if note else [])
    values, formats = run(left, b, tol=tol)
    assert error(values, a @ b) < tol / 4
    assert ("float64" in formats) == (tol == 1e-10)


@pytest.mark.parametrize("rate", [0, 3])
def test_slow_integer_units_get_no_floats(slices_pay, rate):
    with dask.config.set({"gemm-mp.int8-rate": rate}):
        assert mp.plan(normal(99, 99), normal(99, 99, seed=1), tol=1e-3).flops["int8"] == 0


def test_small_products_get_no_slices():
    with dask.config.set({"gemm-mp.int8-rate": 60}):
        assert mp.plan(normal(300, 300), normal(300, 300, seed=1), tol=0.1).flops["int8"] == 0


def test_a_gram_matrix_in_slices_is_symmetric_and_right_in_any_units(slices_pay):
    x = normal(3000, 120) * 10.0 ** np.linspace(-4, 4, 120)
    stored = mp.asarray(x, chunks=(500, 40))
    values, _ = run(stored.T, stored, tol=1e-2)
    np.testing.assert_array_equal(values, values.T)
    sizes = np.outer(*[np.linalg.norm(x, axis=0)] * 2)
    assert error(values / sizes, x.T @ x / sizes) < 1e-2


def test_errors_that_line_up_are_caught_and_redone(slices_pay):
    # Every entry but the largest of its row rounds up by nearly half a step.
    a = np.full((64, 512), 30.51)
    a[:, 0] = 127
    b = np.ones((512, 64)) + normal(512, 64) / 100
    assert mp.plan(a, b, tol=0.01).flops["int8"] > 0
    values, formats = run(a, b, tol=0.01)
    assert "float64" in formats
    assert error(values, a @ b) < 0.01


def test_integers_under_tol_use_their_exact_product(slices_pay):
    a = whole_numbers(np.int8, 100, 100)
    values, formats = run(a, a, tol=1e-12)
    assert error(values, a.astype(np.int64) @ a) < 1e-12
    assert "float64" not in formats


def test_a_bad_rate_is_named():
    with (
        dask.config.set({"gemm-mp.int8-rate": "fast"}),
        pytest.raises(ValueError, match="int8-rate"),
    ):
        mp.gemm(np.ones((2, 2), bool), np.ones((2, 2), bool))


@pytest.mark.parametrize("transposed", [False, True])
def test_wide_integers_skip_the_zeros_of_a_sparse_int8_operand(monkeypatch, transposed):
    monkeypatch.setattr(integers, "_LEAST_SPARSE_PRODUCTS", 0)
    a = whole_numbers(np.int64, 70, 150) >> 26
    b = whole_numbers(np.int8, 150, 45) * (normal(150, 45) > 1.7)
    right = mp.asarray(b.T.copy(), (20, 64)).T if transposed else mp.asarray(b, (64, 20))
    with mp.profile() as profile:
        values = mp.gemm(mp.asarray(a, (40, 64)), right).compute()
    np.testing.assert_array_equal(values, a @ b)
    assert 0 < profile.flops["float64"] < 0.4 * 2 * 70 * 150 * 45
