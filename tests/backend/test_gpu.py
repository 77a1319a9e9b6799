"""The public API on a GPU: on the double everywhere, and on real CuPy under the gpu marker."""

import importlib

import dask
import dask.array as da
import numpy as np
import pytest
from dask.callbacks import Callback

import dask_gemm_mp as mp
from dask_gemm_mp.backend import cuda
from dask_gemm_mp.backend.cuda import gathering
from dask_gemm_mp.runtime.workers import find_workers
from dask_gemm_mp.tile.formats import FLOAT32, FLOAT64, parse_format
from support import ALL_SIX, error, fake_cupy, normal

X = normal(50, 70)
Y = normal(70, 41, seed=1)
Z = normal(50, 41, seed=2)
ROUNDOFFS = {
    "float64": 2**-53,
    "float32": 2**-24,
    "tf32": 2**-11,
    "float16": 2**-11,
    "bfloat16": 2**-8,
    "float8_e4m3fn": 2**-4,
    "float8_e5m2": 2**-3,
}


@pytest.fixture(autouse=True)
def _small_blocks():
    """Several blocks a matrix, on one thread."""
    with dask.config.set({"scheduler": "sync", "gemm-mp.block-side": 8}):
        yield


@pytest.fixture
def gpu(request):
    """The double's record of transfers and products."""
    with fake_cupy.installed(getattr(request, "param", "h100")) as device:
        yield device


def on_gpu(x, precision=None, chunks=16, **options):
    return mp.asarray(importlib.import_module("cupy").asarray(x), chunks, precision, **options)


def devices_of(matrix):
    return {block.device for block in dict(matrix.persist().expr.hlg).values()} - {None}


@pytest.mark.parametrize("compute", ROUNDOFFS)
def test_products_in_every_compute_format(cupy, compute):
    A = on_gpu(X, ALL_SIX)
    B = on_gpu(Y, ALL_SIX, seed=1)
    C = on_gpu(Z)
    exact = 0.7 * A.compute() @ B.compute() - 1.3 * Z
    options = {"alpha": 0.7, "beta": -1.3, "compute": compute}
    with mp.profile() as profile:
        result = mp.gemm(A, B, C, **options).persist()
    ran = cuda.runs_as(parse_format(compute, arithmetic=True)).name
    assert devices_of(result) == {"gpu"}
    assert set(profile.flops) == set(mp.plan(A, B, C, **options).flops) - {"skipped"} == {ran}
    assert error(result.compute(), exact) < 8 * ROUNDOFFS[ran]


@pytest.mark.parametrize(
    ("gpu", "ran"),
    [
        ("a100", ["float64", "float32", "tf32", "float16", "bfloat16", "float16", "float16"]),
        *(
            (model, ["float64", "float32", "float32", "float16", "float32", "float16", "float16"])
            for model in ("v100", "t4", "mi250")
        ),
    ],
    indirect=["gpu"],
)
def test_the_plan_names_what_cublas_runs(gpu, ran):
    for compute, expected in zip(ROUNDOFFS, ran, strict=True):
        gpu.products.clear()
        mp.gemm(X, Y, compute=compute, device="gpu").compute()
        planned = set(mp.plan(X, Y, compute=compute, device="gpu").flops) - {"skipped"}
        assert set(gpu.products) == planned == {expected}


@pytest.mark.parametrize(
    ("variable", "math"),
    [
        ("CUPY_TF32", 0),
        ("NVIDIA_TF32_OVERRIDE", 0),
        ("CUBLAS_EMULATE_SINGLE_PRECISION", 0),
        ("CUBLAS_EMULATE_DOUBLE_PRECISION", 0),
        ("CUPY_TF32", 3),
        ("CUPY_TF32", 12),
    ],
)
def test_no_setting_changes_what_a_format_means(gpu, monkeypatch, variable, math):
    monkeypatch.setenv(variable, "1")
    modes = gpu.modes[gpu.handle()]
    modes.math = math
    modes.pointer = 1
    for compute in ("float64", "float32"):
        gpu.products.clear()
        mp.gemm(X, Y, compute=compute, device="gpu").compute()
        assert set(gpu.products) == {compute}
    assert (modes.math, modes.pointer) == (math, 1)


def test_tf32_that_is_switched_off_is_planned_as_float32(gpu, monkeypatch):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    assert set(mp.plan(X, Y, compute="tf32", device="gpu").flops) == {"float32", "skipped"}


def test_a_failed_call_restores_the_handle(gpu):
    modes = gpu.modes[gpu.handle()]
    modes.math = 3
    modes.pointer = 1
    cupy = importlib.import_module("cupy")
    misaligned = cupy.zeros(17, np.uint8)[1:].view(np.float32).reshape(2, 2)
    with pytest.raises(RuntimeError, match="EXECUTION_FAILED"):
        cuda.gemm(misaligned, misaligned, cupy.zeros((2, 2), np.float32), FLOAT32)
    assert (modes.math, modes.pointer) == (3, 1)


@pytest.mark.parametrize("compute", ["output", "float32", "tf32", "float16", "bfloat16"])
def test_the_sender_gives_the_same_bits(cupy, compute):
    A = on_gpu(X * 1e60, "60D:20S:20B")
    B = on_gpu(Y, ALL_SIX)
    options = {"precision": "float32", "compute": compute, "grid": (2, 2)}
    results = [mp.gemm(A, B, conversion=c, **options).compute() for c in ("receiver", "sender")]
    np.testing.assert_array_equal(*results)
    assert error(results[0], A.compute() @ B.compute()) < 0.02


@pytest.mark.parametrize("tol", [3e-2, 3e-3, 1e-6, 1e-12])
@pytest.mark.parametrize("scale", [1, 1e150])
def test_tol_is_met(cupy, tol, scale):
    result = mp.gemm(on_gpu(X * scale), on_gpu(Y * scale), on_gpu(Z), tol=tol)
    assert error(result.compute(), (X * scale) @ (Y * scale) + Z) <= tol


def test_a_loose_tol_multiplies_in_float16(gpu):
    mp.gemm(on_gpu(X), on_gpu(Y), tol=5e-3).compute()
    assert set(gpu.products) == {"float16"}


def test_float16_products_that_miss_tol_are_redone(gpu):
    # Every entry rounds the same way, so the errors add up where the model has them cancel.
    x = np.full((32, 512), 1 + 2**-11 - 2**-20)
    A = on_gpu(x, chunks=32)
    B = on_gpu(x.T.copy(), chunks=32)
    redone = []
    for tol in (4e-3, 3e-3, 2e-3, 9e-4, 5e-4, 2e-4):
        planned = mp.plan(A, B, tol=tol).flops
        with mp.profile() as profile:
            assert error(mp.gemm(A, B, tol=tol).compute(), x @ x.T) <= tol
        redone.append(
            "float16" in planned and profile.flops.get("float64", 0) > planned.get("float64", 0)
        )
    assert any(redone)


@pytest.mark.parametrize("compute", ["float64", "float32", "float16", "bfloat16"])
def test_symmetric_products(cupy, compute):
    A = on_gpu(X)
    gram = mp.gemm(A.T, A, compute=compute).compute()
    np.testing.assert_array_equal(gram, gram.T)
    assert error(gram, X.T @ X) < 8 * ROUNDOFFS[compute]


def test_nan_and_inf_end_up_where_numpy_has_them(cupy):
    x = X.copy()
    y = Y.copy()
    x[3, 5], x[20, 40], y[:16] = np.nan, np.inf, 0
    with np.errstate(invalid="ignore"):
        expected = np.isfinite(x @ y)
    for options in ({"tol": 1e-2}, {"compute": "float16"}, {"compute": "bfloat16"}):
        result = mp.gemm(on_gpu(x), on_gpu(y), **options).compute()
        np.testing.assert_array_equal(np.isfinite(result), expected)


def test_subnormal_float32_operands_are_not_flushed(cupy):
    tiny = (X * 1e-40).astype(np.float32)
    huge = (Y * 1e30).astype(np.float32)
    exact = tiny.astype(np.float64) @ huge
    assert error((on_gpu(tiny) @ on_gpu(huge)).compute(), exact) < 1e-6
    same = mp.gemm(on_gpu(0 * tiny), on_gpu(np.eye(70, dtype=np.float32)), on_gpu(tiny), beta=2)
    np.testing.assert_array_equal(same.compute(), 2 * tiny)


def test_float32_arithmetic_keeps_subnormals(cupy):
    x = (X * 1e-39).astype(np.float32)
    y = X[::-1].astype(np.float32)
    A = on_gpu(x)
    B = on_gpu(y)
    for found, expected in [(A + A, x + x), (A * B, x * y), (A - A * B, x - x * y), (A * 3, x * 3)]:
        np.testing.assert_array_equal(found.compute(), expected)


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16, np.int64])
def test_cupy_backed_dask_arrays_never_visit_the_host(gpu, dtype):
    cupy = importlib.import_module("cupy")
    x = (9 * X).astype(dtype)
    y = (9 * Y).astype(dtype)
    a, b = (da.from_array(cupy.asarray(v), 16, name=False, asarray=False) for v in (x, y))
    cuda.int8.kernel()  # The first call tests the card, on matrices of its own.
    for record in (gpu.uploads, gpu.downloads, gpu.products):
        record.clear()
    result = a.mp_matmul(b).persist()
    assert gpu.products
    assert sum(gpu.downloads) <= 24 * (20 + 15)  # The three numbers of each tile's extent.
    assert sum(gpu.uploads) <= 4 * 2**16  # The tables of tiles.
    assert error(result.compute(), x.astype(np.float64) @ y) < 1e-6


def test_a_float64_product_waits_for_tasks_and_not_for_tiles(gpu):
    waits = []
    for chunks in (32, 4):
        with dask.config.set({"gemm-mp.block-side": 64}):
            A = on_gpu(normal(64, 64), chunks=chunks).persist()
            before = gpu.waits
            (A @ A).persist()
        waits.append(gpu.waits - before)
    assert waits[1] <= waits[0] <= 8


@pytest.fixture
def _as_at_16384():
    """With tiles of 8, the blocks and steps that tiles of 1024 get from the default settings."""
    with dask.config.set({"gemm-mp.block-side": 32}):
        yield


@pytest.mark.parametrize("density", [0.1, 0.5, 0.9])
def test_selections_hold_each_product_once(density):
    mask = np.random.default_rng(0).random((5, 6, 7)) < density
    held = sum(np.einsum("i,l,j->ilj", *sides, dtype=int) for sides in gathering.selections(mask))
    np.testing.assert_array_equal(held, mask)


@pytest.mark.usefixtures("_as_at_16384")
@pytest.mark.parametrize("gpu", ["h100", "mi250"], indirect=True)
@pytest.mark.parametrize(
    "program",
    [
        lambda A: mp.gemm(A, A, A, tol=5e-3),
        lambda A: mp.gemm(A, A, tol=1e-7) @ A,
        lambda A: A.with_precision(tol=1e-3),
        lambda A: mp.gemm(A.with_precision(ALL_SIX), A.T, A, alpha=3, precision=ALL_SIX),
    ],
)
def test_no_task_waits_for_each_tile(gpu, program):
    waits = []
    with Callback(
        pretask=lambda *_: waits.append(-gpu.waits),
        posttask=lambda *_: waits.append(waits.pop() + gpu.waits),
    ):
        program(on_gpu(normal(64, 64) * np.logspace(0, -6, 64), chunks=8)).compute()
    assert 0 < max(waits) <= 8


@pytest.mark.parametrize("gpu", ["mi250"], indirect=True)
@pytest.mark.parametrize(("peak", "ran"), [(0, {"float16"}), (6e4, {"float16", "float32"})])
@pytest.mark.parametrize("stored", ["float16", "float8_e5m2"])
def test_float16_subnormals_survive_an_mi250x(gpu, peak, ran, stored):
    x = (X * 1e-5).astype(np.float16)
    y = Y.astype(np.float16)
    x[0, 0] = peak
    A = on_gpu(x, stored)
    B = on_gpu(y)
    found = mp.gemm(A, B, compute="float16", precision="float32").compute()
    assert set(gpu.products) == ran or stored != "float16"
    assert error(found[1:], A.compute()[1:].astype(np.float64) @ y) < 1e-6


@pytest.mark.parametrize("gpu", ["mi250"], indirect=True)
def test_the_double_flushes_as_an_mi250x_does(gpu):
    cupy = importlib.import_module("cupy")
    x = cupy.asarray(np.float16([[1e-5], [1]]).view(np.uint16))
    out = cupy.zeros((2, 2), np.float32)
    cuda.gemm(x, x.T, out, parse_format("float16"))
    assert out.get().tolist() == [[0, 0], [0, 1]]


@pytest.mark.parametrize("precision", ["float64", "float32", "float16", "50D:50S", ALL_SIX])
def test_odd_sizes_keep_cublas_aligned(gpu, precision):
    x = normal(83, 83)
    for A in on_gpu(x, precision), mp.asarray(x, 16, precision).persist():
        C = mp.gemm(A, A.T.with_precision(precision), device="gpu").compute()
        assert error(C, x @ x.T) < 0.2
    assert gpu.products
    assert not gpu.misaligned


def test_cupy_scalars_are_numbers(cupy):
    weight = cupy.asarray(X).max()
    A = on_gpu(X)
    assert (
        error(mp.gemm(A, Y, Z, alpha=weight, beta=weight).compute(), X.max() * (X @ Y + Z)) < 1e-14
    )
    np.testing.assert_array_equal((A * weight).compute(), X * X.max())


@pytest.mark.parametrize(
    ("gpu", "single"), [("l40s", 64), ("a1000", 64), ("t4", 32), ("a100", 1)], indirect=["gpu"]
)
def test_an_unknown_card_is_asked_for_its_rates(gpu, single):
    assert dict(find_workers("gpu").machine.device.rates)["float32"] == single
    assert bool(mp.plan(on_gpu(X), on_gpu(Y), tol=1e-5).flops.get("float32")) == (single > 1)


@pytest.mark.parametrize("precision", [ALL_SIX, None])
def test_storage_and_algebra_have_the_bits_of_the_cpu(cupy, precision):
    def results(A, B):
        derived = [
            A,
            A.T,
            A + B,
            A - B,
            A * B,
            -2.5 * A,
            A / 3,
            A.rechunk((21, 9)),
            A[3:40:2, ::-1],
            A.with_precision("50H:50E"),
            A.with_precision(tol=1e-3),
        ]
        return [x.compute() for x in (*derived, A.to_dask(), A.diagonal())]

    x = X * np.logspace(0, -60, 70)
    y = X[::-1]
    A = on_gpu(x, precision)
    assert devices_of(A + A) == {"gpu"}
    found = results(A, on_gpu(y, "50S:50B"))
    expected = results(mp.asarray(x, 16, precision), mp.asarray(y, 16, "50S:50B"))
    for ours, theirs in zip(found, expected, strict=True):
        assert type(ours) is np.ndarray
        np.testing.assert_array_equal(ours, theirs)


def test_vectors_and_reductions(cupy):
    A = on_gpu(X, ALL_SIX).persist()
    x = A.compute()
    v = Y[:, 0]
    w = Z[:, :3]
    for found, expected in [
        (A.matvec(v), x @ v),
        (A.rmatvec(w), x.T @ w),
        (on_gpu(X).matvec(v), X @ v),
        (mp.gemm(A, cupy.asarray(v)).compute(), x @ v),
        (A.norm().compute(), np.linalg.norm(x)),
        (A.sum(0).compute(), x.sum(0)),
        (A.sum().compute(), x.sum()),
        (A.trace().compute(), x.trace()),
    ]:
        assert error(found, expected) < 1e-12


def test_zero_tiles_and_empty_shapes(cupy):
    np.testing.assert_array_equal(mp.gemm(mp.eye(50, 16), on_gpu(X)).compute(), X)
    empty = mp.gemm(on_gpu(np.ones((3, 0))), on_gpu(np.ones((0, 2))))
    np.testing.assert_array_equal(empty.compute(), np.zeros((3, 2)))


def test_device_cpu_takes_operands_off_the_gpu(gpu):
    result = mp.gemm(on_gpu(X).persist(), on_gpu(Y), device="cpu").persist()
    assert devices_of(result) == {"cpu"}
    assert not gpu.products
    assert error(result.compute(), X @ Y) < 1e-14


def test_without_a_gpu_gemm_refuses_and_plan_does_not(monkeypatch):
    monkeypatch.setattr("dask_gemm_mp.tile.devices.gpu_available", lambda: False)
    with pytest.raises(RuntimeError, match="no GPU or no CuPy"):
        mp.gemm(X, Y, device="gpu")
    assert mp.plan(X, Y, device="gpu", compute="tf32").flops["tf32"] == 2 * 50 * 70 * 41


@pytest.mark.parametrize(
    ("model", "uses_float32"),
    [("a100", False), ("h100", False), ("v100", True), ({"fp64": 1, "fp32": 32}, True)],
)
def test_float32_is_chosen_only_where_it_is_faster(monkeypatch, model, uses_float32):
    monkeypatch.setattr("dask_gemm_mp.tile.devices.gpu_available", lambda: False)
    A = mp.asarray(normal(64, 64) * np.logspace(0, -8, 64), 16).persist()
    with dask.config.set({"gemm-mp.gpu-model": model}):
        plans = [mp.plan(A, A, tol=tol, device="gpu") for tol in (1e-2, 1e-5, 1e-8)]
    assert any(plan.flops.get("float32") for plan in plans) == uses_float32


def test_an_unknown_gpu_model_is_refused():
    with dask.config.set({"gemm-mp.gpu-model": "z9"}), pytest.raises(ValueError, match="'z9'"):
        mp.plan(X, Y, device="gpu")


def test_the_double_is_strict(gpu):
    cupy = importlib.import_module("cupy")
    x = cupy.asarray(X)
    for mixing in (
        lambda: np.asarray(x),
        lambda: x + X,
        lambda: X @ x.T,
        lambda: x.__setitem__(..., X),
    ):
        with pytest.raises(TypeError):
            mixing()
    with pytest.raises(ValueError, match="Unsupported dtype"):
        x.astype(parse_format("bfloat16").dtype)
    with pytest.raises(ValueError, match="cannot take"):
        cuda.gemm(x[::2, ::2], x.T[:35], cupy.zeros((25, 50)), FLOAT64)
