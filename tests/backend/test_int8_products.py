"""The int8 kernels, and the methods that run on them, without Dask."""

import os
import platform
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dask_gemm_mp.backend import interface, meter, slices
from dask_gemm_mp.backend.cpu import int8, int8_kernels
from dask_gemm_mp.backend.integer_units import Kernel
from dask_gemm_mp.backend.methods import in_format, integers, sliced
from dask_gemm_mp.backend.sums import Finish
from dask_gemm_mp.product.update import Work
from dask_gemm_mp.tile import Region, Span
from dask_gemm_mp.tile.formats import FLOAT16, FLOAT32, FLOAT64, INT8
from support import error, normal
from support.blocks import block_of, dense, span, update

ON_X86 = sys.platform == "linux" and platform.machine() == "x86_64"
LIBRARIES = {
    "float32": lambda: ("float32 BLAS", int8_kernels.gemm_in_float32),
    "numkong": int8_kernels.load_numkong,
    **({"onednn": int8_kernels.load_onednn} if ON_X86 else {}),
}
EXACT = integers.INTEGERS[INT8]


@pytest.fixture(params=LIBRARIES)
def library(request, monkeypatch):
    """Each library in turn as the only one, at a rate at which slices always pay."""
    name, gemm = LIBRARIES[request.param]()
    largest = int8_kernels.find_exact_range(gemm)
    kernels = (
        Kernel(name, INT8, gemm, 100.0, largest),
        Kernel("float32 BLAS", INT8, int8_kernels.gemm_in_float32, 100.0),
    )
    monkeypatch.setattr(int8_kernels, "_find_kernels", lambda: kernels)
    return kernels[0]


def whole_numbers(low, high, *shape, seed=0):
    return np.random.default_rng(seed).integers(low, high, shape, endpoint=True)


def multiply(method, a, b, *, formats=(FLOAT64,), tiles=None, mask=True, symmetric=False):
    """Give a @ b by `method`, with a step for each two inner tiles, and the flops by format."""
    rows, inner, cols = (span(*sizes) for sizes in tiles or ([len(a)], [len(b)], [b.shape[1]]))
    left = block_of(a.astype(float), rows, inner, formats)
    right = left.T if symmetric else block_of(b.astype(float), inner, cols, formats)
    count = len(inner.tiles)
    steps = Span.of(inner.sizes, [range(n, min(n + 2, count)) for n in range(0, count, 2)])
    region = Region(rows, cols)
    shape = len(rows.tiles), count, len(cols.tiles)
    methods = np.broadcast_to(mask, shape) * np.uint8(method.code)
    codes = np.full(region.numblocks, FLOAT64.code, np.uint8)
    spec = Finish(region, codes, FLOAT64.dtype, 1.0, 0.0, symmetric=symmetric)
    token = meter.current.set(reading := meter.Reading())
    try:
        work = Work(region, steps, methods, symmetric)
        result = update(work, [left], [right], None, spec)
    finally:
        meter.current.reset(token)
    return dense(result), {label for kind, label in reading.totals if kind == "flops"}


@pytest.mark.arm
@pytest.mark.parametrize("name", ["float32", "numkong"])
def test_these_libraries_are_exact_on_every_cpu(name):
    _, gemm = LIBRARIES[name]()
    assert int8_kernels.find_exact_range(gemm) == 128


@pytest.mark.parametrize(
    ("spoil", "largest"),
    [
        (lambda terms: terms.reshape(*terms.shape[:2], -1, 2).sum(3).clip(-32767, 32767), 64),
        (lambda terms: terms.sum(2, keepdims=True).astype(np.float32).astype(np.int64), None),
    ],
    ids=["pairs in 16 bits", "sums in float32"],
)
def test_a_library_that_saturates_or_rounds_is_found_out(spoil, largest):
    def gemm(a, b, out, add):
        out[...] = add * out + spoil(a.astype(np.int32)[:, None] * b).sum(2)

    assert int8_kernels.find_exact_range(gemm) == largest


@pytest.mark.skipif(not ON_X86, reason="needs oneDNN")
def test_without_vnni_onednn_gets_only_small_entries():
    script = """
import numpy as np, dask_gemm_mp as mp
from dask_gemm_mp.backend.cpu import int8, int8_kernels
assert int8_kernels.find_exact_range(int8_kernels.load_onednn()[1]) == 64
assert "oneDNN" not in int8.kernel().name
for value in -128, 127, -64, 64, 65:
    a, b = np.full((70, 3000), 127, np.int8), np.full((3000, 60), value, np.int8)
    assert (mp.gemm(a, b).compute() == 127 * value * 3000).all()
"""
    environment = {**os.environ, "ONEDNN_MAX_CPU_ISA": "AVX2"}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)


@pytest.mark.arm
@pytest.mark.parametrize(
    ("of_a", "of_b"),
    [((-128, 127),) * 2, ((0, 255),) * 2, ((0, 255), (-128, 127)), ((-32000, 32000), (0, 2))],
)
def test_integers_are_exact(library, of_a, of_b):
    a, b = whole_numbers(*of_a, 21, 45), whole_numbers(*of_b, 45, 18, seed=1)
    result, flops = multiply(EXACT, a, b, tiles=([16, 5], [20, 20, 5], [9, 9]))
    np.testing.assert_array_equal(result, a @ b)
    assert flops == {"int8"}


@pytest.mark.parametrize("value", [-128, 255, 32639])
def test_sums_that_int32_cannot_hold_are_exact(library, value):
    a = np.full((3, 140_000), value)
    result, flops = multiply(EXACT, a, a.T, tiles=([3], [139_000, 1000], [3]))
    assert (result == value**2 * 140_000).all()
    assert flops == {"int8"}


def test_integers_too_wide_to_gain_run_in_float64(library):
    a = whole_numbers(-(10**6), 10**6, 10, 10)
    result, flops = multiply(EXACT, a, a)
    np.testing.assert_array_equal(result, a @ a)
    assert flops == {"float64"}


tile_sizes = st.lists(st.sampled_from([0, 1, 7, 33]), min_size=1, max_size=3)


@settings(max_examples=60)
@given(tile_sizes, tile_sizes, tile_sizes, st.sampled_from([1, 127, 255, 300]), st.integers(0, 99))
def test_any_set_of_tile_products_is_exact(rows, inner, cols, largest, seed):
    rng = np.random.default_rng(seed)
    low = 0 if largest == 255 else -largest
    a = whole_numbers(low, largest, sum(rows), sum(inner), seed=seed)
    b = whole_numbers(low, largest, sum(inner), sum(cols), seed=seed + 1)
    mask = rng.random((len(rows), len(inner), len(cols))) < 0.7
    formats = [INT8, FLOAT16][: 1 + seed % 2] if largest <= 127 else [FLOAT64, FLOAT16]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(int8, "PATCH_SIDE", 16)
        patch.setattr(slices, "MOST_DEPTH", 20)
        result, _ = multiply(EXACT, a, b, formats=formats, tiles=(rows, inner, cols), mask=mask)
    kept = mask.repeat(rows, 0).repeat(inner, 1).repeat(cols, 2)
    np.testing.assert_array_equal(result, np.einsum("il,lj,ilj->ij", a, b, kept))


def test_a_gram_matrix_is_made_from_its_upper_triangle(monkeypatch):
    monkeypatch.setattr(int8, "PATCH_SIDE", 32)
    a = whole_numbers(0, 2, 90, 50)
    tiles = [40, 40, 10], [25, 25], [40, 40, 10]
    upper = np.triu(np.ones((3, 3), bool))[:, None, :]
    result, _ = multiply(EXACT, a, a.T, formats=[INT8], tiles=tiles, mask=upper, symmetric=True)
    np.testing.assert_array_equal(result, a @ a.T)


def test_int8_tiles_keep_their_own_scales():
    a = whole_numbers(-100, 100, 8, 8) * 2.0 ** np.repeat([[-9, 3], [0, 40]], 4, 0).repeat(4, 1)
    b = whole_numbers(-100, 100, 8, 8) / 4
    result, _ = multiply(in_format(INT8), a, b, formats=[INT8], tiles=([4, 4],) * 3)
    assert error(result, a @ b) < 1e-15


@pytest.mark.parametrize("method", sliced.METHODS, ids=repr)
def test_slices_have_the_error_that_is_planned(method):
    a, b = normal(40, 8192), normal(8192, 40, seed=1)
    planned = np.sqrt(sum(sliced._squared_errors(method.count, *[sliced._PLANNED_CREST] * 2)))
    result, _ = multiply(method, a, b)
    assert 0.8 * planned < error(result, a.astype(np.longdouble) @ b) < planned


@pytest.mark.arm
def test_every_library_gives_the_same_bits(library):
    a, b = normal(9, 70), normal(70, 11, seed=1)
    scales = [abs(x).max(1) / 127 for x in (a, b.T)]
    first = [np.rint(x * (1 / s)[:, None]) for x, s in zip((a, b.T), scales, strict=True)]
    expected = (first[0] @ first[1].T * scales[0][:, None] * scales[1]).astype(np.float32)
    result, _ = multiply(sliced.METHODS[0], a, b, tiles=([4, 5], [30, 40], [11]))
    np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize("count", [1, 2, 3, 6])
def test_the_compiled_loops_give_the_bits_of_numpy(monkeypatch, count):
    a, b = normal(37, 150), normal(150, 41, seed=1)
    options = {"formats": [FLOAT64, FLOAT32, FLOAT16], "tiles": ([1, 36], [70, 79, 1], [40, 1])}
    with monkeypatch.context() as patch:
        patch.setattr(int8, "compiled_loops", lambda: None)
        by_numpy, _ = multiply(sliced.METHODS[count - 1], a, b, **options)
    monkeypatch.setattr(int8, "_LEAST_COMPILED", 0)
    assert int8._loops(0) is not None
    compiled, _ = multiply(sliced.METHODS[count - 1], a, b, **options)
    np.testing.assert_array_equal(compiled, by_numpy)


@pytest.mark.parametrize("count", [1, 2, 3])
def test_heavy_tails_get_a_better_method_before_they_are_multiplied(count):
    a = np.random.default_rng(0).standard_t(2, (30, 4000))
    planned = np.sqrt(sum(sliced._squared_errors(count, *[sliced._PLANNED_CREST] * 2)))
    result, _ = multiply(sliced.METHODS[count - 1], a, a[::-1].T)
    assert error(result, a @ a[::-1].T) < planned


@pytest.mark.parametrize("scale", [1e-300, 1e-150, 1e-30, 1e30, 1e150, 1e300])
@pytest.mark.parametrize("count", [2, 4])
def test_slices_serve_any_magnitude(count, scale):
    a, b = normal(20, 50) * scale, normal(50, 20, seed=1)
    a[3] = 0
    with np.errstate(all="ignore"):
        result, _ = multiply(sliced.METHODS[count - 1], a, b)
    assert error(result, a @ b) < {2: 1e-4, 4: 1e-8}[count]


def test_an_int8_operand_is_one_slice(monkeypatch, library):
    calls = []
    counting = library._replace(gemm=lambda *args: calls.append(library.gemm(*args)), largest=128)
    monkeypatch.setattr(interface.current().int8, "kernel", lambda: counting)
    a, b = whole_numbers(0, 2, 20, 50), normal(50, 20) / 4
    rows, inner = span(20), span(50)
    left, right = block_of(a * 1.0, rows, inner, [INT8]), block_of(b, inner, rows, [FLOAT64])
    work = Work(Region(rows, rows), [inner], np.full((1, 1, 1), sliced.METHODS[2].code, np.uint8))
    spec = Finish(work.region, np.array([[FLOAT64.code]], np.uint8), FLOAT64.dtype, 1.0, 0.0)
    result = update(work, [left], [right], None, spec)
    assert len(calls) == 3
    assert error(dense(result), a @ b) < 2e-7
