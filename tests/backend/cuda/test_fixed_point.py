"""cuBLAS's fixed-point products as a method of ``tol``, on a double that really drops bits."""

import sys
from contextlib import ExitStack

import dask
import numpy as np
import pytest

import dask_gemm_mp as mp
from dask_gemm_mp.backend.method import Facts
from dask_gemm_mp.backend.methods import fixed_point
from dask_gemm_mp.tile import devices
from dask_gemm_mp.tile.formats import FLOAT64
from support import fake_cupy
from support.fake_cupy import emulation, routines
from support.fake_cupy.arrays import ndarray
from support.fake_cupy.hardware import Modes

SPEEDUPS = {23: 4.0, 31: 2.5, 39: 1.7, 47: 1.3}
FIXED = {method.digits: method for method in fixed_point.METHODS}
N, TILE = 128, 32


@pytest.fixture
def card(monkeypatch):
    """Installs a card with cuBLAS 13.1, on which even these small products count as large."""
    monkeypatch.setattr(fixed_point, "_TIMED_SIDE", TILE)
    # Filling each workspace with NaN would take most of these tests' time.
    dirty = routines._dirty
    monkeypatch.setattr(routines, "_dirty", lambda x: (ndarray if x.size > 2**27 else dirty)(x))
    with ExitStack() as stack:
        stack.enter_context(dask.config.set(scheduler="sync"))

        def install(model="h100", speedups=SPEEDUPS):
            gpu = stack.enter_context(fake_cupy.installed(model))
            emulation.upgrade(gpu, speedups)
            return gpu

        yield install


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape or (2, N, N))


def error_of(found, exact):
    return np.linalg.norm(found - exact) / np.linalg.norm(exact)


def product(gpu, a, b, **options):
    """The product on `gpu`, and the arithmetic of its calls, without those of the timing."""
    FIXED[39].timed_rate()
    gpu.products.clear()
    C = mp.gemm(mp.asarray(a, TILE), mp.asarray(b, TILE), device="gpu", **options)
    return np.asarray(C), set(gpu.products)


def call(method, a, b, out, alpha=1.0):
    out = devices.move(out, "gpu")
    method.gemm(devices.move(a, "gpu"), devices.move(b, "gpu"), out, FLOAT64, alpha)
    return out.get()


@pytest.mark.parametrize(("tol", "bits"), [(2e-4, 23), (1e-6, 31), (1e-8, 39), (2e-11, 47)])
def test_the_bits_follow_the_tolerance(card, tol, bits):
    a, b = normal()
    c, ran = product(card(), a, b, tol=tol)
    assert ran == {f"fixed{bits}"}
    assert 2.0**-bits < error_of(c, a @ b) < tol


@pytest.mark.parametrize("tol", np.logspace(-12, -3, 19))
def test_a_product_is_never_cut_into_calls_too_small_to_gain(card, monkeypatch, tol):
    monkeypatch.setattr(fixed_point, "_TIMED_SIDE", N)
    gpu = card()
    a, b = normal()
    c, ran = product(gpu, a, b, tol=tol)
    assert error_of(c, a @ b) < tol
    if 2e-11 < tol < 5e-4:
        assert len(gpu.products) == 1
        assert ran < {f"fixed{method.digits}" for method in fixed_point.METHODS}


def test_a_small_product_is_planned_in_float64(card, monkeypatch):
    monkeypatch.setattr(fixed_point, "_TIMED_SIDE", N + 1)
    card()
    A, B = (mp.asarray(x, TILE) for x in normal())
    assert "fixed-point" not in repr(mp.plan(A, B, tol=1e-8, device="gpu"))


def test_tighter_and_looser_tolerances_keep_their_formats(card):
    gpu = card()
    a, b = normal()
    assert product(gpu, a, b, tol=1e-13)[1] == {"float64"}
    assert product(gpu, a, b, tol=1e-2)[1] == {"float16"}
    assert product(gpu, a, b)[1] == {"float64"}


def test_the_plan_says_so(card):
    card()
    A, B = (mp.asarray(x, TILE) for x in normal())
    assert "fixed-point" in repr(mp.plan(A, B, tol=1e-8, device="gpu"))
    assert "fixed-point" not in repr(mp.plan(A, B, tol=1e-8, device="cpu"))


def hard(kind):
    a, b = normal()
    scales = np.random.default_rng(1).permutation(np.logspace(-6, 6, N))
    by_tile = np.repeat([1, 1e-2, 1e-2, 1e-2], TILE)
    return {
        "rows and columns": (a * scales[:, None], b * scales),
        "inner": (a * scales, b / scales[:, None]),
        "graded tiles": (a * by_tile, b),
        "spikes": (a + 1e6 * np.eye(N), b + 1e6 * np.eye(N)[::-1]),
        "positive": (abs(a), abs(b)),
        "huge and tiny": (a * 1e250, b * 1e-280),
        "transposed": (a.T, b.T),
    }[kind]


@pytest.mark.parametrize("tol", [1e-5, 1e-9])
@pytest.mark.parametrize(
    "kind",
    [
        "rows and columns",
        "inner",
        "graded tiles",
        "spikes",
        "positive",
        "huge and tiny",
        "transposed",
    ],
)
def test_tol_is_met_on_badly_scaled_data(card, kind, tol):
    a, b = hard(kind)
    c, ran = product(card(), a, b, tol=tol)
    assert error_of(c, a @ b) < tol
    # Those two need too many bits, or are faster in a mix of formats.
    if kind not in ("inner", "spikes"):
        assert ran < {f"fixed{method.digits}" for method in fixed_point.METHODS}


def test_products_that_fail_their_check_are_redone_natively(card):
    """Each row of A and column of B has one entry far above the rest, which meets a zero."""
    a, b = normal()
    a[:, 0], b[0] = 3000, 0
    b[-1], a[:, -1] = 3000, 0
    gpu = card()
    c, ran = product(gpu, a, b, tol=1e-6)
    bits = min(int(name.removeprefix("fixed")) for name in ran - {"float64"})
    assert "float64" in ran
    assert error_of(c, a @ b) < 1e-6 < error_of(call(FIXED[bits], a, b, 0 * c), a @ b)


@pytest.mark.parametrize("special", [np.nan, np.inf])
def test_nan_and_inf_spread_as_in_numpy(card, special):
    gpu = card()
    a, b = normal()
    a[3, 5] = special
    with np.errstate(invalid="ignore"):
        exact = a @ b
    np.testing.assert_allclose(product(gpu, a, b, tol=1e-8)[0], exact, atol=1e-7)
    np.testing.assert_allclose(call(FIXED[39], a, b, np.zeros((N, N))), exact, atol=1e-7)
    assert gpu.products[-1] == "fixed39"


def test_cupys_own_handle_is_left_as_it_was(card):
    gpu = card()
    a, b = normal()
    gpu.modes[gpu.handle()] = Modes(math=3, pointer=1)
    assert product(gpu, a, b, tol=1e-8)[1] == {"fixed39"}
    assert gpu.modes == {gpu.handle(): Modes(math=3, pointer=1)}
    assert len(gpu.own_handles) == 1
    assert error_of(product(gpu, a, b)[0], a @ b) < 1e-15


def test_the_card_is_timed_once(card):
    gpu = card()
    assert {bits: FIXED[bits].timed_rate() for bits in FIXED} == pytest.approx(SPEEDUPS)
    assert gpu.products == ["float64", *(f"fixed{bits}" for bits in SPEEDUPS)] * 3


def test_only_the_bits_that_beat_float64_are_chosen(card):
    gpu = card(speedups={23: 2.0, 31: 1.5, 39: 1.05, 47: 0.7})
    a, b = normal()
    assert product(gpu, a, b, tol=1e-6)[1] == {"fixed31"}
    assert product(gpu, a, b, tol=1e-8)[1] == {"float64"}


def refuse(error):
    def raising(*arguments):
        raise error

    return raising


@pytest.mark.parametrize(
    "lack", ["v100", "mi250", "cuBLAS 13.0", "nvmath", "library", "support", "memory"]
)
def test_a_worker_without_it_runs_natively(card, monkeypatch, lack):
    gpu = card(lack if lack in ("v100", "mi250") else "h100")
    a, b = normal()
    cublas = sys.modules[emulation.NAME]
    if lack == "cuBLAS 13.0":
        gpu.cublas_version = (13, 0)
    elif lack == "nvmath":
        sys.modules[emulation.NAME] = None
    elif lack == "library":
        cublas.get_property = refuse(RuntimeError("Failure finding libcublas"))
    elif lack == "support":
        cublas.gemm_ex = refuse(cublas.cuBLASError("NOT_SUPPORTED (15)"))
    elif lack == "memory":
        monkeypatch.setattr(fixed_point, "_workspace_bytes", lambda *sizes: 2**60)
    assert product(gpu, a, b, tol=1e-8)[1] == {"float64"}
    # Such a worker may join after the plan was made.
    assert error_of(call(FIXED[23], a, b, np.zeros((N, N))), a @ b) < 1e-15


def test_a_call_without_room_for_its_workspace_runs_natively(card, monkeypatch):
    gpu = card()
    a, b = normal()
    assert FIXED[39].timed_rate()
    monkeypatch.setattr(fixed_point, "_workspace_bytes", lambda *sizes: 2**60)
    c, ran = product(gpu, a, b, tol=1e-8)
    assert ran == {"float64"}
    assert error_of(c, a @ b) < 1e-8


@pytest.mark.parametrize(
    ("m", "k", "n", "arithmetic"),
    [
        (32, 32, 32, "fixed39"),
        (64, 16, 64, "fixed39"),
        (32, 31, 32, "float64"),
        (500, 8, 500, "float64"),
    ],
)
def test_calls_smaller_than_the_timed_one_run_natively(card, m, k, n, arithmetic):
    gpu = card()
    call(FIXED[39], normal(m, k), normal(k, n), np.zeros((m, n)))
    assert gpu.products[-1] == arithmetic


@pytest.mark.parametrize("orders", ["CC", "CF", "FC", "FF"])
def test_long_sides_are_cut_and_added_in_place(card, monkeypatch, orders):
    monkeypatch.setattr(fixed_point, "_LONGEST_SIDE", 48)
    gpu = card()
    a, b, c = (normal(*shape) for shape in ((70, 54), (54, 46), (70, 46)))
    found = call(FIXED[47], a.copy(orders[0]), b.copy(orders[1]), c, -0.5)
    assert 1e-15 < error_of(found, c - 0.5 * a @ b) < 1e-12
    assert gpu.products[-5:] == ["fixed47"] * 5  # The first of these ends the timing.
    assert len(gpu.products) == 3 * (1 + len(FIXED)) + 4
    assert not gpu.misaligned


@pytest.mark.parametrize("bits", FIXED)
@pytest.mark.parametrize("graded", [1, 1e-2])
def test_the_expected_error_is_near_the_doubles(bits, graded):
    rng = np.random.default_rng(0)
    sizes = np.full(8, 1024)
    a = rng.standard_normal((24, 8, 1024)) * np.array([1, *[graded] * 7])[:, None]
    b = rng.standard_normal((8, 1024, 24))
    bounds = (np.linalg.norm(a, axis=(0, 2)) * np.linalg.norm(b, axis=(1, 2)))[None, :, None]
    facts = Facts((np.array([24]), sizes, np.array([24])), None, None, bounds, bounds / 32)
    a = a.reshape(24, -1)
    b = b.reshape(-1, 24)
    error = np.linalg.norm(emulation.sliced_product(a, b, FIXED[bits].slices) - a @ b)
    assert 1 < np.sqrt(FIXED[bits].squared_error(facts).sum()) / error < 2.5


@pytest.mark.gpu
@pytest.mark.parametrize("bits", FIXED)
def test_cublas_itself_has_about_the_expected_error(bits):
    if fixed_point._bindings() is None:
        pytest.skip("needs cuBLAS 13.1, nvmath-python and an Ampere card or a later one")
    a, b = normal(2, 4096, 4096)
    x, y, out = (devices.move(m, "gpu") for m in (a, b, np.zeros_like(a)))
    FIXED[bits].emulate(x, y, out)
    bounds = np.full((1, 1, 1), np.linalg.norm(a) * np.linalg.norm(b))
    facts = Facts((np.array([4096]),) * 3, None, None, bounds, bounds / 64)
    expected = np.sqrt(FIXED[bits].squared_error(facts).sum())
    assert expected / 20 < np.linalg.norm(out.get() - a @ b) < 2 * expected
