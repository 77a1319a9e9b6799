"""The GPU's integer units against NumPy and the CPU's. Under the gpu marker they run on a card."""

import importlib
import itertools
from contextlib import nullcontext

import dask
import numpy as np
import pytest

import dask_gemm_mp as mp
from dask_gemm_mp.backend import cpu, cuda, interface
from dask_gemm_mp.backend.integer_units import Addition, Cut
from dask_gemm_mp.backend.methods import sliced
from dask_gemm_mp.tile import DenseTile, Region, devices, gpu_blas, scaling
from dask_gemm_mp.tile.block import OutputBuffers
from dask_gemm_mp.tile.formats import FLOAT16, FLOAT32, FLOAT64, FLOATS, INT8
from support import error, fake_cupy, normal
from support.blocks import block_of, host, span
from support.fake_cupy import blas


@pytest.fixture(params=["double", pytest.param("real", marks=pytest.mark.gpu)])
def card(request):
    """A GPU that has int8 products."""
    with fake_cupy.installed() if request.param == "double" else nullcontext():
        if not gpu_blas.has_int8():
            pytest.skip("this GPU has no int8 products that CuPy can call")
        yield


@pytest.fixture
def cupy(card):
    return importlib.import_module("cupy")


def random_int8(*shape, seed=0):
    return np.random.default_rng(seed).integers(-128, 128, shape, np.int8)


def laid_out(cupy, matrix, layout):
    """Put `matrix` on the GPU by rows, by columns, or as an unaligned part of a larger one."""
    if layout == "shifted":
        return cupy.asarray(np.pad(matrix, ((0, 0), (1, 15)), constant_values=77))[:, 1:-15]
    return cupy.asarray(matrix.copy("C" if layout == "rows" else "F"))


@pytest.mark.parametrize(
    "sides", [(32, 48, 16), (1, 1, 1), (5, 131, 18), (7, 515, 530), (3, 0, 2), (0, 4, 4)]
)
@pytest.mark.parametrize("layout", ["rows", "columns", "shifted"])
@pytest.mark.parametrize("add", [False, True])
def test_int8_products_are_exact_in_any_shape_and_layout(cupy, sides, layout, add):
    m, k, n = sides
    a = random_int8(m, k)
    b = random_int8(n, k, seed=1)
    before = np.full((m, n), 2**30 + 1, np.int32)
    left, right, out = (laid_out(cupy, x, layout) for x in (a, b, before))
    gpu_blas.gemm_int8(left, right, out, add)
    np.testing.assert_array_equal(host(out), a.astype(int) @ b.T + add * before)


def test_only_the_ragged_edge_of_a_large_product_is_copied():
    with fake_cupy.installed() as device:
        a, b = (cuda.int8.new_slices("", (1, 1001, 1001), False)[0] for _ in "ab")
        out = cuda.int8.new_sums((1, 1001, 1001))[0]
        held = device.used[0]
        gpu_blas.gemm_int8(a, b, out)
    assert device.peak[0] - held < a.size / 8
    assert (device.products, device.misaligned) == (["int8"] * 4, 0)


def hard_tiles(fmt):
    """Ragged, transposed, strided, empty and scaled tiles, with ties and a row of zeros."""
    values = normal(37, 70) * np.logspace(0, 1, 37)[:, None]
    values[3] = 0
    values[4] = np.arange(70) - 34.5
    data = scaling.convert(DenseTile.of(values), fmt).data
    parts = data, data.T, data[1::2, 3::5], data[:1, :1], data[:0], data[:, :0]
    return [DenseTile(part, fmt, exponent) for part in parts for exponent in (0, -140)]


FORMATS = [*FLOATS, INT8]


@pytest.mark.usefixtures("card")
@pytest.mark.parametrize("fmt", FORMATS, ids=repr)
def test_rows_measure_as_on_the_cpu(fmt):
    tiles = hard_tiles(fmt)
    found = cuda.int8.measure_rows([tile.on("gpu") for tile in tiles])
    for (peaks, squares), wanted in zip(found, cpu.int8.measure_rows(tiles), strict=True):
        np.testing.assert_array_equal(peaks, wanted[0])
        np.testing.assert_allclose(squares, wanted[1], rtol=1e-14)


@pytest.mark.usefixtures("card")
@pytest.mark.parametrize("fmt", FORMATS, ids=repr)
@pytest.mark.parametrize(("count", "offset"), [(1, 0), (2, 128), (3, 0), (6, 0)])
def test_slices_have_the_bits_of_the_cpu(fmt, count, offset):
    on_cpu, on_gpu = [], []
    for tile in hard_tiles(fmt):
        peaks = np.abs(tile.values()).max(1, initial=0)
        factors = 127 * 256.0 ** (count - 1) / np.where(peaks, peaks, 1)
        factors[4:5] = 2.0**-tile.exponent / 4
        shape = count, *tile.shape
        on_cpu.append(Cut(tile, factors, offset, np.empty(shape, np.int8)))
        on_gpu.append(Cut(tile.on("gpu"), factors, offset, cuda.int8.new_slices("", shape, True)))
    cpu.int8.cut(on_cpu)
    cuda.int8.cut(on_gpu)
    for found, wanted in zip(on_gpu, on_cpu, strict=True):
        np.testing.assert_array_equal(found.out.get(), wanted.out)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("levels", [1, 2, 6])
@pytest.mark.parametrize("scale", [1e-9, 1e-50])
def test_scaled_sums_have_the_bits_of_the_cpu(cupy, dtype, levels, scale):
    sums = np.random.default_rng(0).integers(-(2**31), 2**31, (levels, 21, 45), np.int32)
    row_scales, col_scales = normal(21) * scale, normal(45, seed=1)
    wanted = (normal(21, 45) * 1e9 * scale).astype(dtype)
    found = cupy.asarray(wanted)
    parts = list(itertools.product([slice(0, 20), slice(20, 21)], [slice(0, 3), slice(3, 44)]))
    for units, out, own in (cuda.int8, found, cupy.asarray(sums)), (cpu.int8, wanted, sums):
        units.add(
            [Addition(out[i, j], own[:, i, j], row_scales[i], col_scales[j]) for i, j in parts]
        )
    assert host(found).tobytes() == wanted.tobytes()


@pytest.mark.usefixtures("card")
def test_a_card_with_int8_passes_the_test_of_exactness():
    assert cuda.int8.kernel().format is INT8


def test_each_card_is_timed_once():
    with fake_cupy.installed(count=2, int8_rate=12.5) as device:
        assert cuda.int8.kernel().rate == pytest.approx(12.5)
        calls = len(device.products)
        cuda.int8.kernel(2)
        assert len(device.products) == calls
        device.use(1)
        device.int8_rate = 4
        assert cuda.int8.kernel().rate == pytest.approx(4)


def test_a_full_card_is_timed_once_it_has_room():
    with fake_cupy.installed(memory=1000) as device:
        assert cuda.int8.kernel() is None
        device.memory = 2**30
        assert cuda.int8.kernel() is not None


def round_through_float32(a, b, c, alpha, beta):
    MULTIPLY(a, b, c, alpha, beta)
    c[...] = c.astype(np.float32)


def fail_on_squares(a, b, c, alpha, beta):
    """Only the timed product is square."""
    MULTIPLY(a, b, c, alpha, beta)
    c[-1, -1] += a.shape == b.shape


def refuse(*arguments):
    raise blas.CUBLASError("CUBLAS_STATUS_NOT_SUPPORTED")


MULTIPLY = blas._multiply_integers


@pytest.mark.parametrize(
    ("model", "multiply"),
    [
        ("mi250", MULTIPLY),
        ("p100", MULTIPLY),
        ("h100", round_through_float32),
        ("h100", fail_on_squares),
        ("h100", refuse),
    ],
)
def test_a_card_without_exact_int8_products_still_multiplies_exactly(model, multiply, monkeypatch):
    monkeypatch.setattr(blas, "_multiply_integers", multiply)
    a = random_int8(8, 2100) // 16 + 119
    with fake_cupy.installed(model):
        assert cuda.int8.kernel() is None
        found = mp.gemm(mp.asarray(a, 1050), mp.asarray(a.T + 0, 1050), device="gpu").compute()
    np.testing.assert_array_equal(found, a.astype(int) @ a.T)


def on_both_devices(a, b, chunks, **options):
    """Multiply at one assumed rate on the GPU and on the CPU. Give both products and flops."""
    results = []
    for device in ("gpu", "cpu"):
        A = mp.asarray(a, chunks)
        B = A.T if b is None else mp.asarray(b, chunks)
        with dask.config.set({"gemm-mp.int8-rate": 1000}), mp.profile() as profile:
            results.append((mp.gemm(A, B, device=device, **options).compute(), profile.flops))
    return results


@pytest.mark.usefixtures("card")
@pytest.mark.parametrize("dtype", [bool, np.int8, np.uint8, np.int16])
@pytest.mark.parametrize("chunks", [16, 13])
@pytest.mark.parametrize("right", ["rows", "columns", "transpose"])
def test_integer_products_are_exact(dtype, chunks, right):
    rng = np.random.default_rng(0)
    low, high = (0, 1) if dtype is bool else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    a = rng.integers(max(low, -30000), min(high, 30000), (37, 50), dtype, endpoint=True)
    b = {"rows": a[::-1].T.copy("C"), "columns": a[::-1].copy().T, "transpose": None}[right]
    (found, flops), _ = on_both_devices(a, b, chunks)
    np.testing.assert_array_equal(found, a.astype(int) @ (a.T if b is None else b))
    assert list(flops) == ["int8"]


@pytest.mark.usefixtures("card")
@pytest.mark.parametrize("count", range(1, 7))
@pytest.mark.parametrize("transposed", [False, True])
def test_products_in_slices_have_the_bits_of_the_cpu(count, transposed):
    rows, inner, cols = span(8, 8, 5), span(16, 7, 9, 3), span(13, 13, 1)
    x, y = normal(21, 35), normal(35, 27, seed=1)
    mask = np.random.default_rng(0).random((3, 4, 3)) < 0.8
    formats = [FLOAT64, FLOAT32, FLOAT16, INT8]

    def multiply(device):
        previous = devices.current.set(device)
        a = (
            block_of(x.T, inner, rows, formats).T
            if transposed
            else block_of(x, rows, inner, formats)
        )
        b = block_of(y, inner, cols, formats[::-1])
        buffers = OutputBuffers(Region(rows, cols), np.full((3, 3), FLOAT64.code, np.uint8))
        sums = interface.current().new_sums(buffers, "sums", False)
        sliced.METHODS[count - 1].run([(a, b, mask)] * 2, sums, -np.inf)
        found = {at: host(tile.data).tobytes() for at, _ in sums.region for tile in sums.terms(at)}
        devices.current.reset(previous)
        return found

    found = multiply("gpu")
    assert len(found) == 9
    assert found == multiply("cpu")


@pytest.mark.usefixtures("card")
@pytest.mark.parametrize("tol", [1e-5, 1e-8])
def test_a_tolerance_is_met_in_slices(tol, monkeypatch):
    monkeypatch.setattr(sliced, "PASS_FLOPS", 0.01)  # Small products then pay too.
    a, b = normal(70, 90), normal(90, 50, seed=1)
    (found, flops), (on_cpu, _) = on_both_devices(a, b, 32, tol=tol)
    assert list(flops) == ["int8"]
    assert 1e-13 < error(found, a @ b) < tol  # Float64 would give about 1e-16.
    np.testing.assert_array_equal(found, on_cpu)


def test_the_launches_of_a_product_in_slices_do_not_grow_with_its_tiles():
    def count_calls(tiles):
        side = span(*[16] * tiles)
        with fake_cupy.installed() as device:
            previous = devices.current.set("gpu")
            a = block_of(normal(16 * tiles, 16 * tiles), side, side, [FLOAT64])
            codes = np.full((tiles, tiles), FLOAT64.code, np.uint8)
            sums = cuda.new_sums(OutputBuffers(a.region, codes), "sums", False)
            cuda.int8.kernel()
            kernels, products = device.kernels, len(device.products)
            sliced.METHODS[2].run([(a, a, np.ones((tiles,) * 3, bool))], sums, -np.inf)
            devices.current.reset(previous)
        return device.kernels - kernels, device.products[products:], device.misaligned

    assert count_calls(2) == count_calls(6) == (11, ["int8"] * 6, 0)
