"""The CUDA kernels against the NumPy code that defines their bits.

The double compiles their source for the host. Under the gpu marker they run on a real GPU.
"""

import importlib
import itertools
import math
from contextlib import nullcontext

import numpy as np
import pytest

from dask_gemm_mp.tile import DenseTile, devices, frames, gpu, scaling
from dask_gemm_mp.tile.dense import find_gpu_extents
from dask_gemm_mp.tile.formats import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, FLOATS, INT8, ZERO
from support import error, fake_cupy, normal
from support.blocks import block_of, dense, host, span


@pytest.fixture(params=["double", pytest.param("real", marks=pytest.mark.gpu)])
def cupy(request):
    device = fake_cupy.installed() if request.param == "double" else nullcontext()
    with device, np.errstate(all="ignore"):
        yield importlib.import_module("cupy")


@pytest.fixture
def counts():
    """The double's record, inside a task on its GPU."""
    with fake_cupy.installed() as device:
        previous = devices.current.set("gpu")
        yield device
        devices.current.reset(previous)


def hard_tiles(fmt):
    """Tiles of random bits, which hold subnormals, NaN and inf, and tiles at many scales."""
    rng = np.random.default_rng(fmt.code)
    noise = rng.integers(256, size=(40, 37 * fmt.itemsize), dtype=np.uint8).view(fmt.dtype)
    tiles = [
        DenseTile.of(x) for x in (noise, noise.T, noise[3:30:2, ::-1], noise[:0], noise[:1, :1])
    ]
    exponents = (-1000, -150, -125, -20, 97, 700) if fmt is not FLOAT64 else ()
    tiles += [DenseTile(tiles[0].data, fmt, exponent) for exponent in exponents]
    plain = np.rint(normal(9, 11) * 2.0 ** rng.integers(1, 26, (9, 11)))
    plain *= np.logspace(0, -200, 11, base=2)
    plain[0, :4] = np.nan, -np.inf, -0.0, 0.0
    plain /= np.abs(plain[np.isfinite(plain)]).max()
    peaks = 0, 1, 3e-41, 1e-310, 1e40, float(np.finfo(np.float32).max), np.finfo(np.float64).max
    return tiles + [scaling.convert(DenseTile.of(plain * peak), fmt) for peak in peaks]


def upload(tile):
    """Put `tile` on the GPU with the same strides, and with nothing known of its extent."""
    data = tile.data
    if min(data.strides) < 0:
        return DenseTile(
            devices.move(data[:, ::-1].copy(), "gpu")[:, ::-1], tile.format, tile.exponent
        )
    return DenseTile(devices.move(data, "gpu"), tile.format, tile.exponent)


def assert_same_bits(found, wanted, fmt):
    """Only the payloads and signs of NaNs may differ."""
    found, wanted = (x.view(fmt.dtype) for x in (host(found), wanted))
    nan = np.isnan(wanted)
    unsigned = f"u{fmt.itemsize}"
    np.testing.assert_array_equal(np.isnan(found), nan)
    np.testing.assert_array_equal(found.view(unsigned)[~nan], wanted.view(unsigned)[~nan])


@pytest.mark.parametrize("source", FLOATS, ids=repr)
def test_conversions_have_the_bits_of_numpy(cupy, source):
    cases = list(itertools.product(hard_tiles(source), FLOATS))
    jobs = [(upload(tile), fmt, cupy.empty(tile.shape, fmt.carrier)) for tile, fmt in cases]
    for (tile, fmt), found in zip(cases, scaling.convert_all(jobs), strict=True):
        wanted = scaling.convert(tile, fmt)
        assert found.exponent == wanted.exponent
        assert_same_bits(found.data, wanted.data, fmt)


@pytest.mark.parametrize("source", FLOATS, ids=repr)
def test_operands_have_the_bits_of_numpy(cupy, source):
    cases = list(itertools.product(hard_tiles(source), (FLOAT64, FLOAT32, FLOAT16, BFLOAT16)))
    jobs = [(upload(t), fmt, cupy.empty(t.shape[::-1], fmt.carrier).T) for t, fmt in cases]
    gpu.write([scaling.operand_target(*job) for job in jobs])
    for (tile, fmt), (_, _, found) in zip(cases, jobs, strict=True):
        scaling.write_operand(tile, fmt, wanted := np.empty(tile.shape, fmt.carrier))
        assert_same_bits(found, wanted, fmt)


@pytest.mark.parametrize("source", FLOATS, ids=repr)
def test_values_have_the_bits_of_numpy_at_any_scale(cupy, source):
    exponents = 0, 1, -121, 128, 250, 1010, -2100
    for tile, fmt, exponent in itertools.product(hard_tiles(source), FLOATS[:2], exponents):
        found = upload(tile).values(fmt.dtype, exponent)
        assert_same_bits(found, tile.values(fmt.dtype, exponent), fmt)


@pytest.mark.parametrize("fmt", FLOATS, ids=repr)
def test_measures_are_those_of_numpy(cupy, fmt):
    tiles = hard_tiles(fmt)
    tiles += [
        DenseTile(np.where(np.isfinite(t.values(exponent=t.exponent)), t.data, 0), fmt)
        for t in tiles
    ]
    tiles.append(
        scaling.convert(DenseTile.of(normal(2100, 300)), fmt)
    )  # Threads take several entries.
    copies = [upload(tile) for tile in tiles]
    find_gpu_extents(copies)
    assert [copy.known_extent for copy in copies] == [[tile.extent] for tile in tiles]
    found = gpu.log2_norms([[copy.term(copy.exponent)] for copy in copies])
    wanted = [tile.log2_norm() - tile.exponent for tile in tiles]
    np.testing.assert_allclose(found, wanted, rtol=0, atol=1e-12)


@pytest.mark.parametrize("fmt", [FLOAT64, FLOAT32], ids=repr)
def test_weighted_sums_have_the_bits_of_numpy(cupy, fmt):
    tiles = [scaling.convert(DenseTile.of(normal(35, 35, seed=f.code) * 1e-30), f) for f in FLOATS]
    weights = [0.7, 1.0, -1.3, 1e-7, 3.0, 1.0]
    wanted = np.zeros((35, 35))
    for weight, tile in zip(weights, tiles, strict=True):
        wanted += weight * tile.values()
    outs = [cupy.empty((35, 35), fmt.dtype), cupy.empty((35, 35), fmt.dtype).T]
    copies = [upload(tile) for tile in tiles]
    for mirrored in (False, True):
        terms = [t.term(0, weight, mirrored) for weight, t in zip(weights, copies, strict=True)]
        gpu.write([gpu.Target(out, fmt, terms) for out in outs])
        full = np.triu(wanted) + np.triu(wanted, 1).T if mirrored else wanted
        for out in outs:
            assert_same_bits(out, full.astype(fmt.dtype), fmt)


@pytest.mark.parametrize("fmt", [INT8, FLOAT64, FLOAT32, FLOAT16, BFLOAT16], ids=repr)
def test_every_int8_is_read_exactly(cupy, fmt):
    values = np.arange(-128, 128, dtype=np.int8).reshape(8, 32).T
    term = gpu.Term(cupy.asarray(values), INT8)
    out = cupy.empty(values.shape, fmt.carrier)
    gpu.write([gpu.Target(out, fmt, [term])])
    assert_same_bits(out, values.astype(fmt.dtype), fmt)
    assert gpu.extents([term._replace(shift=3)]) == [(1024, 8, True)]


def test_a_sum_is_rounded_to_int8_once_and_clipped(cupy):
    halves = np.arange(-260, 260) / 2
    # By way of float32, the neighbours of a tie would become the tie.
    values = np.array([halves, np.nextafter(halves, 999), np.nextafter(halves, -999)])
    values[:, :2] = [[np.inf, -np.inf], [1e300, -1e300], [np.nan, 5e-324]]
    out = cupy.empty(values.shape, np.int8)
    gpu.write([gpu.Target(out, INT8, [gpu.Term(cupy.asarray(values), FLOAT64)])])
    wanted = np.clip(np.rint(np.nan_to_num(values)), -128, 127)
    np.testing.assert_array_equal(host(out), wanted)
    gpu.write([gpu.Target(out, INT8, [gpu.Term(out, INT8, shift=-1)])])
    np.testing.assert_array_equal(host(out), np.rint(wanted / 2))


def test_a_weight_and_a_scale_meet_before_either_overflows(cupy):
    big = upload(DenseTile(np.float32([[3e38]]), FLOAT32, -900))
    out = cupy.empty((1, 1))
    gpu.write([gpu.Target(out, FLOAT64, [big.term(0, 2.0**1000)])])
    assert host(out).item() == float(np.float32(3e38)) * 2.0**100


def test_a_target_leaves_its_surroundings_and_may_be_its_own_term(cupy):
    x = normal(40, 70)
    whole = cupy.asarray(x)
    inner = whole[1:34, 2:37]
    emptied = whole[35:38, 5:69]
    tripled = [gpu.Term(inner, FLOAT64, shift=1), gpu.Term(inner, FLOAT64)]
    gpu.write([gpu.Target(inner, FLOAT64, tripled), gpu.Target(emptied, FLOAT64, terms=[])])
    x[1:34, 2:37] *= 3
    x[35:38, 5:69] = 0
    np.testing.assert_array_equal(host(whole), x)


@pytest.mark.parametrize("count", [1, 3, 16])
def test_probes_have_the_bits_of_numpy(cupy, count):
    tiles = [scaling.convert(DenseTile.of(normal(7, 300, seed=f.code)), f).T for f in FLOATS]
    vectors = normal(7, count)
    wanted = normal(300, count, seed=1)
    out = cupy.asarray(wanted)
    right = cupy.asarray(vectors)
    copies = [upload(tile) for tile in tiles]
    gpu.add_products([(out, [(copy.term(5), right) for copy in copies])])
    for tile in tiles:
        wanted += sum(map(np.outer, tile.values(exponent=5).T, vectors))
    assert_same_bits(out, wanted, FLOAT64)


@pytest.mark.parametrize("count", [1, 3, 16])
@pytest.mark.parametrize("scale", [0, 300, -1040, 1020])
def test_large_float64_tiles_are_probed_at_any_scale(cupy, count, scale):
    x = np.ldexp(normal(258, 258), scale)
    vectors = normal(258, count, seed=1)
    whole = cupy.asarray(x)
    right = cupy.asarray(vectors)
    for matrix, values in ((whole, x), (whole.T, x.T)):
        out = cupy.zeros((258, count))
        cuts = (slice(0, 128), slice(128, 257), slice(257, 258))
        probes = []
        for rows in cuts:
            terms = [gpu.Term(matrix[rows, k], FLOAT64, shift=-scale, weight=3.0) for k in cuts]
            probes.append((out[rows], [(t, right[k]) for t, k in zip(terms, cuts, strict=True)]))
        gpu.add_products(probes)
        wanted = 3 * np.ldexp(values, -scale) @ vectors
        assert error(host(out), wanted) < (1e-14 if scale > -1000 else 1e-9)


@pytest.mark.parametrize(("fmt", "calls", "threads"), [(FLOAT64, 1, []), (FLOAT16, 0, [4 * 128])])
def test_wide_tiles_go_to_cublas_and_each_narrow_row_to_one_thread(counts, fmt, calls, threads):
    x = normal(256, 256)
    tiles = span(128, 128)
    block = block_of(x, tiles, tiles, [fmt])
    found = block.apply(x[:, :16])
    assert counts.products == ["float64"] * calls
    assert counts.threads["multiply_vectors"] == threads
    assert error(found, dense(block) @ x[:, :16]) < 1e-14


def test_a_table_may_be_longer_than_a_grid(counts, monkeypatch):
    monkeypatch.setattr(gpu, "_MOST_ROWS", 5)
    x = normal(8, 8)
    tiles = span(2, 2, 2, 2)
    block = block_of(x, tiles, tiles, [FLOAT32]).with_extents()
    np.testing.assert_array_equal(dense(block), x.astype(np.float32))
    peaks = np.abs(x.astype(np.float32)).reshape(4, 2, 4, 2).max((1, 3))
    assert {k: tile.extent.peak for k, tile in block.tiles.items()} == dict(np.ndenumerate(peaks))


@pytest.mark.parametrize("side", [3, 12])
def test_the_launches_for_a_block_do_not_grow_with_its_tiles(counts, side):
    tiles = span(*[3] * side)
    x = normal(3 * side, 3 * side)
    block = block_of(x, tiles, tiles, [*FLOATS, INT8, ZERO])
    assert (counts.kernels, counts.waits) == (3, 1)  # Padding, extents and conversion.
    block.with_extents()
    product = block.apply(x[:, :2])
    frames.pack(type(block)(block.region, block.tiles))
    assert (counts.kernels, counts.waits) == (3 + 1 + 4 + 2, 3)
    np.testing.assert_allclose(product, dense(block) @ x[:, :2], rtol=0, atol=1e-12)


def test_zero_tiles_spread_nan_to_a_product_with_vectors(counts):
    block = block_of(np.ones((4, 4)), span(2, 2), span(2, 2), [FLOAT16, ZERO])
    found = block.apply(np.array([[1, 1], [1, 1], [math.inf, 1], [1, 1]]))
    np.testing.assert_array_equal(found, [[math.nan, 2]] * 4)


def test_the_double_counts_every_routine_that_would_launch(counts):
    cupy = importlib.import_module("cupy")
    x = cupy.asarray(normal(4, 4))
    x.reshape(-1)
    x.get()
    cupy.empty_like(x)
    cupy.ascontiguousarray(x)
    assert counts.kernels == 0
    cupy.stack([x, x])
    np.concatenate([x, x])
    cupy.tri(3)
    cupy.clip(x, 0, 1)
    cupy.zeros(3)
    x.T.reshape(-1)
    x[:, :2].get()
    assert counts.kernels == 7
