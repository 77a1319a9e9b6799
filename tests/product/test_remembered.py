"""Arrays remember their tol; atol; and the ways in which a miss could go unnoticed."""

import tracemalloc

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse

import dask_gemm_mp as mp
from dask_gemm_mp.product.choice import coarse
from support import error, normal
from support.spies import uncopied


def test_tol_is_kept_by_everything_but_named_formats(tmp_path):
    a, b = (mp.asarray(normal(8, 8), 4, tol=tol) for tol in (1e-3, 1e-9))
    mp.save(tmp_path / "a", a)
    plain = mp.asarray(normal(8, 8), 4)
    kept = [a, a.T, a[1:], a.rechunk(3), -a, a / 3, a + mp.eye(8, 4), a @ plain, a.persist()]
    assert {x.tol for x in [*kept, mp.load(tmp_path / "a"), mp.gemm(b, b, tol=1e-3)]} == {1e-3}
    assert {x.tol for x in [a * b, a - b, b @ a, mp.gemm(a, a, b)]} == {1e-9}
    named = [plain, a.with_precision(a.precision), mp.gemm(a, a, precision="S")]
    assert {x.tol for x in [*named, mp.gemm(a, a, compute="S")]} == {None}


@pytest.fixture(scope="module")
def exact_and_tiny():
    """An exact, positive definite matrix, and a tiny product whose own tol is 0.5."""
    k = mp.testing.covariance(128, "exponential", 0.1, chunks=32).persist()
    tiny = mp.gemm(k, k, alpha=1e-12, atol=1e-6)
    assert tiny.tol == 0.5
    return k, tiny


SUMS = {
    "sum": lambda k, tiny: k + tiny,
    "difference": lambda k, tiny: -(tiny - k),
    "slice": lambda k, tiny: (k + tiny)[:64, :64],
    "of slices": lambda k, tiny: k[:64, :64] + tiny[:64, :64],
    "scaled": lambda k, tiny: 3 * (k + 0.1 * tiny.T),
    "banded": lambda k, tiny: mp.asarray(0.7 * scipy.sparse.eye_array(128), 32) + tiny[::-1, ::-1],
    "product": lambda k, tiny: (k + tiny) @ mp.eye(128, 32),
    "as C": lambda k, tiny: mp.gemm(k, mp.eye(128, 32), tiny),
    "as A": lambda k, tiny: mp.gemm(tiny, k, k),
    "unread C": lambda k, tiny: mp.gemm(k, mp.eye(128, 32), tiny, beta=0),
    "unread A": lambda k, tiny: mp.gemm(tiny, tiny, k, alpha=0),
}


@pytest.mark.parametrize("form", SUMS)
def test_a_tiny_terms_tol_does_not_spread(exact_and_tiny, form):
    total = SUMS[form](*exact_and_tiny)
    assert (total.tol or 0) < 1e-9
    values, b = total.compute(), normal(total.shape[0])
    symmetric = np.tril(values) + np.tril(values, -1).T
    factor = mp.linalg.cholesky(total)
    assert error(factor.solve(b), np.linalg.solve(symmetric, b)) < 1e-9
    assert error(total * 0.3, values * 0.3) < 1e-9


def test_a_tiny_term_does_not_spoil_a_likelihood(exact_and_tiny):
    k, tiny = exact_and_tiny
    assert (k + tiny).tol is None
    expected = np.linalg.slogdet(k.compute())[1]
    assert mp.linalg.cholesky(k + tiny).logdet() == pytest.approx(expected, abs=1e-4)


def test_a_terms_tol_counts_by_its_norm():
    x = normal(64, 64)
    a, eye = mp.asarray(x, 16, tol=1e-4), mp.eye(64, 16)
    share = np.linalg.norm(x) / np.linalg.norm(1e6 * np.eye(64))
    with dask.config.set(scheduler=lambda *_, **__: pytest.fail("something was computed")):
        assert (3 * a + 0.1 * eye).tol == mp.gemm(a, a, eye).tol == 1e-4
        assert (a + 1e6 * eye).tol == pytest.approx(1e-4 * share, rel=1e-3)
        assert mp.gemm(eye, eye, a, alpha=1e6 / 8).tol == pytest.approx(1e-4 * share, rel=1e-3)
    assert (a[::-1] + 0.1 * eye).tol == 1e-4
    assert (a[::-1] + 1e6 * eye).tol == pytest.approx(1e-4 * share, rel=1e-3)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_formats_that_tol_chose_are_only_storage(dtype):
    x = np.random.default_rng(0).integers(0, 3, (40, 30)).astype(float)
    q = mp.asarray(x.astype(dtype), 8, tol=1e-12)
    assert q.nbytes == x.size
    for result, exact in [
        (q * 9, x * 9),
        (q / 3, x / 3),
        (q * 9 + q, x * 10),
        (q[3:] / 7 * q[3:], x[3:] ** 2 / 7),
        ((q / 3).T @ (q / 3), x.T @ x / 9),
        (mp.gemm(q.T, q, q[:30], alpha=0.1, beta=0.7), 0.1 * x.T @ x + 0.7 * x[:30]),
        (mp.gemm(q.T, q, q[:30], alpha=0.1, compute="float64"), 0.1 * x.T @ x + x[:30]),
        (q + 0.1, x + 0.1),
        (np.exp(q), np.exp(x)),
        (q.matvec(np.full(30, 0.1, dtype)), x @ np.full(30, 0.1, dtype)),
    ]:
        assert error(result, exact) < 1e-12


def test_a_product_of_data_that_fits_float32_is_accurate_and_lazy():
    x = normal(64, 64).astype(np.float32).astype(float)
    a = mp.asarray(x, 16, tol=1e-12)
    assert a.precision.shares == {"float32": 1.0}
    with dask.config.set(scheduler=lambda *_, **__: pytest.fail("something was computed")):
        product = a @ a
    assert error(product, x @ x) < 1e-15


def test_work_stays_as_narrow_as_the_remembered_tol_allows():
    k = mp.testing.covariance(512, "exponential", 0.03, chunks=32, tol=1e-8).persist()
    dense = k.compute()
    for exact, factor in [(-k, -1), (k * 4, 4), (k / -2, -0.5)]:
        assert exact.precision == k.precision
        np.testing.assert_array_equal(exact.compute(), factor * dense)
    assert error(k * 3, 3 * dense) < 1e-8
    assert max((k * 3).nbytes, (k + 0.1 * mp.eye(512, 32)).nbytes) < 0.6 * dense.nbytes
    assert mp.plan(k, k).flops["float32"] > 0
    assert np.linalg.norm((k @ k).compute() - dense @ dense) < 1e-8 * np.linalg.norm(dense) ** 2
    loose = mp.asarray(normal(64, 64), 16, tol=1e-3)
    assert set(mp.plan(loose, loose).flops) == {"float32", "skipped"}


@pytest.mark.parametrize("tol", [None, 1e-8])
@pytest.mark.parametrize("atol", [1e-12, 1e-6, 1e-2, 1e3])
def test_atol_covers_a_result_that_cancels(tol, atol):
    basis = np.linalg.qr(normal(64, 32))[0]
    for size in (0, 1e-9, 1):
        p = basis @ basis.T + size * normal(64, 64, seed=1)
        exact = p.astype(np.longdouble) @ p - p
        a = mp.asarray(p, 16)
        if size == 1 and atol < 1e-10 and tol is None:
            continue  # That is beyond float64.
        result = mp.gemm(a, a, a, beta=-1, tol=tol, atol=atol)
        allowed = max(atol, (tol or 0) * np.linalg.norm(exact))
        assert np.linalg.norm(result.compute() - exact) <= allowed
        assert result.tol > 0


def test_atol_buys_speed_and_is_checked():
    a = normal(64, 64)
    assert set(mp.plan(a, a + 1, atol=1).flops) == {"float32", "skipped"}
    with pytest.warns(mp.AccuracyWarning, match="cannot meet atol=1e-20"):
        mp.gemm(a, a, atol=1e-20)
    for options in ({"atol": -1}, {"atol": 0}, {"atol": np.nan}, {"atol": 1, "compute": "S"}):
        with pytest.raises(ValueError, match="atol"):
            mp.gemm(a, a, **options)


@pytest.mark.parametrize("part", [lambda c: c[:2], lambda c: c[2:], lambda c: c.to_dask()[3, 3]])
def test_every_part_of_a_result_gets_the_audits_warning(part):
    x = np.full((4, 200_000), 0.1)
    product = mp.gemm(
        mp.asarray(x, (2, -1)), mp.asarray(x.T.copy(), (-1, 2)), tol=1e-14, grid=(2, 2)
    )
    with pytest.warns(mp.AccuracyWarning, match="may miss"):
        part(product).compute()


@pytest.mark.parametrize(
    ("value", "alpha", "length"),
    [(1e155, 1, 1), (1.2e154, 1, 2), (1e200, 1e-200, 1), (1e-200, 1e300, 1)],
)
def test_leaving_float64s_range_is_never_silent(value, alpha, length):
    x = np.full((1, length), value)
    with pytest.warns(mp.AccuracyWarning):
        mp.gemm(x, x.T, alpha=alpha, tol=1e-10).compute()


SOURCES = {
    "function": lambda x, **options: mp.from_function(
        uncopied(lambda r, c: x[r, c]), x.shape, 4, **options
    ),
    "dask": lambda x, **options: mp.asarray(
        da.zeros(x.shape, chunks=4).map_blocks(
            lambda _, block_id: x[4 * block_id[0] :, 4 * block_id[1] :][:4, :4].copy(), dtype=float
        ),
        **options,
    ),
}
USES = {
    "stored": lambda make: make(tol=1e-3),
    "converted": lambda make: (2 * make()).T.with_precision(tol=1e-3),
    "product": lambda make: mp.gemm(make().T, make(), tol=1e-3, grid=(2, 2))[:4, :4],
    "addend": lambda make: mp.gemm(np.eye(8), np.eye(8), make(), tol=1e-3),
}


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("change", [lambda t: 1.001 * t, np.negative, np.transpose])
def test_an_input_that_changes_after_tol_measured_it_is_an_error(source, use, change, monkeypatch):
    # An operand is only made again if it does not fit.
    monkeypatch.setattr("dask_gemm_mp.backend.machine.Machine.holds", lambda *_: False)
    x = normal(8, 8)
    result = USES[use](lambda **options: SOURCES[source](x, **options))
    result.compute()
    x[:4, :4] = change(x[:4, :4].copy())
    with pytest.raises(ValueError, match="input changed after tol measured it"):
        result.compute()


def test_norms_are_those_of_the_values_held(tmp_path):
    x = normal(8, 8) * np.repeat([1, 1e-12], 4)
    a = SOURCES["function"](x)
    mp.gemm(a, a, tol=1e-6)
    x[...] = normal(8, 8, seed=1)
    mp.save(tmp_path / "a", a)
    for b in (a.persist(), mp.load(tmp_path / "a")):
        assert error(mp.gemm(b, b, tol=1e-6), x @ x) < 1e-6


def test_a_chain_of_lazy_products_computes_each_link_once():
    q = mp.asarray(np.linalg.qr(normal(8, 8))[0], 4).persist()
    p = q
    with mp.profile() as profile:
        for _ in range(30):
            p = mp.gemm(p, q, tol=1e-10)
        values = p.compute()
    assert sum(profile.flops.values()) == 30 * 2 * 8**3
    assert error(values, np.linalg.matrix_power(q.compute(), 31)) < 30 * 1e-10


@pytest.mark.parametrize("tol", [1e-3, 1e-8])
def test_groups_of_tiles_keep_the_contract(monkeypatch, tol):
    monkeypatch.setattr(coarse, "MOST_PRODUCTS", 7**3)
    k = mp.testing.covariance(256, "exponential", 0.01, chunks=16, tol=1e-12).persist()
    other, dense = mp.testing.covariance(256, "exponential", 0.02, chunks=16), k.compute()
    assert error(mp.gemm(k, k, tol=tol), dense @ dense) < tol
    assert error(mp.gemm(k, other, k, tol=tol), dense @ other.compute() + dense) < tol
    assert mp.plan(k, other, tol=tol).flops["skipped"] > 0


@pytest.mark.slow
def test_400_cubed_tile_products_plan_in_under_a_gigabyte():
    a = mp.asarray(np.exp(-abs(np.subtract.outer(*[np.arange(400.0)] * 2)) / 20), 1).persist()
    tracemalloc.start()
    plan = mp.plan(a, a, tol=1e-6)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert plan.flops["float32"] > 0
    assert peak < 1e9


def test_too_many_tile_products_are_refused_at_once(no_compute):
    a = mp.standard_normal((1100, 1100), 1)
    with pytest.raises(ValueError, match=r"1100 x 1100 x 1100 tile products.*larger chunks"):
        mp.gemm(a, a, tol=1e-6)
    million = mp.standard_normal((10**6, 10**6))
    assert mp.plan(million, million, grid=(8, 8)).flops["float64"] == 2 * 10**18
