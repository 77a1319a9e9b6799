"""The scaling rule and the formats' bits, on NumPy, the CuPy double and real CuPy."""

import weakref

import ml_dtypes
import numpy as np
import pytest

from dask_gemm_mp.tile import kernels, memory
from dask_gemm_mp.tile.devices import move
from dask_gemm_mp.tile.formats import BFLOAT16, E4M3, E5M2, FLOAT16, FLOAT32, FLOAT64, FLOATS, holds
from dask_gemm_mp.tile.host_kernels import thin_product
from dask_gemm_mp.tile.scaling import convert, storage_error
from support import error, normal
from support.blocks import block_of, host, span, tile_of

NARROW = (FLOAT16, BFLOAT16, E4M3, E5M2)
LARGEST_64 = np.finfo(np.float64).max
LARGEST_32 = np.finfo(np.float32).max


@pytest.mark.parametrize("fmt", FLOATS, ids=repr)
@pytest.mark.parametrize("peak", [1, 1e300, 1e-300, 1e-310, 1e40, LARGEST_64, float(LARGEST_32)])
@pytest.mark.parametrize("decades", [0, 30])
def test_narrowing_stays_finite_and_within_its_bound(backend, fmt, peak, decades):
    x = normal(9, 11) * np.logspace(0, -decades, 11)
    x = x / np.abs(x).max() * peak
    stored = host(convert(tile_of(x), fmt).values())
    assert np.isfinite(stored).all()
    # Below float64's normal range, reading the values back rounds once more.
    reading_error = 0 if fmt is FLOAT64 else 1e-323 / peak
    assert error(stored, x) <= storage_error(fmt, x.size) + reading_error


@pytest.mark.parametrize("fmt", NARROW, ids=repr)
@pytest.mark.parametrize("peak", [LARGEST_32, 1e-30, 1e-40])
def test_narrowed_float32_reads_back_as_finite_float32(backend, fmt, peak):
    x = (np.linspace(-1, 1, 12).reshape(3, 4) * peak).astype(np.float32)
    stored = host(convert(tile_of(x), fmt).values(np.float32))
    assert error(stored, x) <= storage_error(fmt, x.size) + 2.0**-149 / float(peak)


@pytest.mark.parametrize("fmt", FLOATS, ids=repr)
@pytest.mark.parametrize("scale", [1, 1e300, 0])
@pytest.mark.arm
def test_nan_and_inf_stay_and_do_not_spoil_the_scale(backend, fmt, scale):
    x = normal(4, 5) * scale
    x[0, :3] = np.nan, np.inf, -np.inf
    finite = np.isfinite(x)
    tile = convert(tile_of(x), fmt)
    stored = host(tile.values())
    assert not tile.extent.finite
    np.testing.assert_array_equal(np.isfinite(stored), finite)
    assert error(stored[finite], x[finite]) <= storage_error(fmt, x.size)


def every_value(fmt):
    """All bit patterns of a narrow format; of float32, those of bfloat16 and their successors."""
    if fmt is FLOAT32:
        return (every_value(BFLOAT16).view(np.uint16).astype(np.uint32) << 16 | 1).view(np.float32)
    return np.arange(256**fmt.itemsize).astype(fmt.carrier).view(fmt.dtype).reshape(16, -1)


@pytest.mark.parametrize("fmt", [FLOAT32, *NARROW], ids=repr)
def test_input_is_kept_as_it_is_and_widens_exactly(backend, fmt):
    x = every_value(fmt)
    tile = block_of(x, span(16), span(x.shape[1]), [fmt]).tiles[0, 0]
    assert (tile.exponent, host(tile.data).tobytes()) == (0, x.tobytes())
    for wider in (f for f in FLOATS if holds(f, fmt)):
        for dtype in (np.float64, np.float32):
            np.testing.assert_array_equal(host(convert(tile, wider).values(dtype)), x.astype(dtype))


@pytest.mark.parametrize("fmt", NARROW, ids=repr)
@pytest.mark.arm
def test_encoders_agree_with_ml_dtypes_on_every_value_and_tie(backend, fmt):
    values = every_value(fmt).astype(np.float32).ravel()
    finite = np.unique(values[np.isfinite(values)]).astype(np.float64)
    ties = ((finite[:-1] + finite[1:]) / 2).astype(np.float32)
    beside = [np.nextafter(ties, np.float32(end)) for end in (-np.inf, np.inf)]
    x = np.concatenate([values, ties, *beside, np.float32([np.inf, -np.inf])])[None]
    out = move(np.empty(x.shape, fmt.carrier))
    kernels.of(out).write(tile_of(x), out, fmt, 0)
    found = host(out)
    wanted = x.astype(fmt.dtype)
    nan = np.isnan(wanted)
    np.testing.assert_array_equal(np.isnan(found.view(fmt.dtype)), nan)
    np.testing.assert_array_equal(found[~nan], wanted.view(fmt.carrier)[~nan])

    x = np.append(x[np.isfinite(x)], np.float32([1e-45, -1e-45, 1e-38, -0.0]))
    for layout in (x[None], np.stack([x, x[::-1]]).T):
        out = move(np.empty_like(layout, fmt.carrier))
        kernels.of(out).write(tile_of(layout), out, fmt, 0)
        np.testing.assert_array_equal(host(out), layout.astype(fmt.dtype).view(fmt.carrier))


@pytest.mark.parametrize("fmt", FLOATS, ids=repr)
def test_the_extent_of_a_tile(backend, fmt):
    least = float(ml_dtypes.finfo(fmt.dtype).smallest_subnormal)
    assert tile_of(np.array([[0, -3, least, np.nan]], fmt.dtype)).extent == (3, least, False)
    assert tile_of(np.zeros((2, 2), fmt.dtype)).extent == (0, np.inf, True)


@pytest.mark.parametrize("shape", [(0, 9), (9, 0), (1, 1), (256, 256), (1001, 300), (20, 9000)])
@pytest.mark.parametrize("count", [1, 16])
def test_a_thin_product_is_the_product_in_any_layout(shape, count):
    rows, inner = shape
    padded = normal(2 * rows, inner + 3)
    vectors = normal(inner, count, seed=1)
    view = padded[:rows, 3:]
    for matrix in (view, view.copy(), np.asfortranarray(view), padded[::-2, :inner]):
        expected = np.einsum("il,lj", matrix, vectors)
        np.testing.assert_allclose(thin_product(matrix, vectors), expected, rtol=0, atol=1e-11)


def test_a_thread_reuses_its_buffers_and_frees_them_once_idle(monkeypatch):
    monkeypatch.setattr(memory, "_IDLE_SECONDS", 60)
    with memory.keep_buffers():
        buffer = weakref.ref(memory.scratch("test", (600, 600), np.float64).base)
    waiting = memory._pool.release
    monkeypatch.setattr(memory, "_IDLE_SECONDS", 0)
    with memory.keep_buffers():
        assert waiting.finished.is_set()
        assert np.shares_memory(memory.scratch("test", (9, 9), np.float32), buffer())
        assert not np.shares_memory(memory.scratch("other", (9, 9), np.float32), buffer())
    memory._pool.release.join()
    assert buffer() is None
