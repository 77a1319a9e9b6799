"""The format int8 in tiles and blocks, on NumPy, the CuPy double and real CuPy."""

import math
import pickle

import numpy as np
import pytest

import dask_gemm_mp as mp
from dask_gemm_mp import PrecisionMap
from dask_gemm_mp.tile import DenseTile, compiled, frames
from dask_gemm_mp.tile.formats import (
    FLOAT32,
    FLOAT64,
    FLOATS,
    INT8,
    NEGATED,
    STORED,
    WIDER,
    ZERO,
    holds,
    parse_format,
)
from dask_gemm_mp.tile.scaling import convert, scale_by_power, storage_error
from support import error, normal
from support.blocks import block_of, dense, host, span, tile_of

EVERY_VALUE = np.arange(-128, 128).astype(np.int8).reshape(16, 16)


def integers(*shape, seed=0):
    return np.random.default_rng(seed).integers(-128, 128, shape, np.int8)


def test_int8_is_named_as_other_formats_are():
    assert {parse_format(spec) for spec in ("int8", "I", np.int8, np.dtype("i1"))} == {INT8}
    shares = PrecisionMap.random((2, 2), "50I:50D").shares
    assert list(shares.items()) == [("float64", 0.5), ("int8", 0.5)]


@pytest.mark.parametrize("fmt", STORED, ids=repr)
def test_a_format_holds_int8_only_if_it_has_every_value(fmt):
    has_all = (EVERY_VALUE.astype(fmt.dtype).astype(float) == EVERY_VALUE).all()
    assert holds(fmt, INT8) == has_all
    assert (WIDER[fmt.code, INT8.code] == fmt.code) == has_all


@pytest.mark.parametrize("fmt", [f for f in STORED if holds(f, INT8)], ids=repr)
def test_every_value_comes_back_from_a_wider_format_without_a_scale(backend, fmt):
    for x in (EVERY_VALUE, EVERY_VALUE.T, EVERY_VALUE % 3, 0 * EVERY_VALUE):
        wide = convert(tile_of(x), fmt)
        for dtype in (np.float32, np.float64):
            np.testing.assert_array_equal(host(wide.values(dtype)), x)
        back = convert(wide, INT8)
        assert back.exponent == 0
        np.testing.assert_array_equal(host(back.data), x, strict=True)


@pytest.mark.parametrize(
    ("values", "exponent", "data"),
    [
        ([1, -1, 0.3], -6, [64, -64, 19]),
        ([0.99, 0.3], -7, [127, 38]),
        ([0.999, 0.3], -6, [64, 19]),
        ([128, 3, 5], 1, [64, 2, 2]),
        ([-129, 4], 1, [-64, 2]),
        ([100, 0.5, 1.5, -2.5], 0, [100, 0, 2, -2]),
        ([100, 2.5 + 2.0**-40], 0, [100, 3]),
        ([3, 1 + 2.0**-40], -5, [96, 32]),
    ],
)
def test_floats_round_once_to_the_finest_step_that_fits(backend, values, exponent, data):
    tile = convert(tile_of(np.array([values], float)), INT8)
    assert (tile.exponent, host(tile.data).tolist()) == (exponent, [data])


@pytest.mark.parametrize("source", FLOATS, ids=repr)
def test_rounding_is_to_nearest_and_within_the_bound(backend, source):
    rng = np.random.default_rng(source.code)
    for _ in range(25):
        shape = rng.integers(1, 12, 2)
        x = rng.standard_normal(shape) * 2.0 ** rng.uniform(0, rng.choice([0, 30]), shape)
        tile = convert(tile_of(x * 2.0 ** rng.uniform(-900, 900)), source)
        x = host(tile.values())
        narrow = convert(tile, INT8)
        data = host(narrow.data)
        np.testing.assert_array_equal(data, np.rint(np.ldexp(x, -narrow.exponent)))
        assert abs(data).max() >= 64
        assert error(host(narrow.values()), x) <= storage_error(INT8, x.size)
        np.testing.assert_array_equal(
            host(convert(narrow.T, FLOAT64).data), host(narrow.values()).T
        )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_ends_of_a_dtypes_range_stay_finite(backend, dtype):
    info = np.finfo(dtype)
    for peak in (info.max, 100 * info.smallest_subnormal):
        x = np.array([[peak, -peak, 0]], dtype)
        stored = host(convert(tile_of(x), INT8).values(dtype))
        assert (abs(stored - x) <= peak / 127).all()


@pytest.mark.parametrize("source", [FLOAT64, FLOAT32, FLOATS[2]], ids=repr)
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_nan_and_inf_are_refused(backend, source, value):
    with pytest.raises(ValueError, match="int8 cannot hold NaN or inf"):
        convert(tile_of(np.array([[1, value]], source.dtype)), INT8)


def test_extent_norm_mirror_and_negation_count_minus_128(backend):
    tile = tile_of(EVERY_VALUE)
    x = EVERY_VALUE.astype(float)
    assert tile.extent == (128, 1, True)
    assert tile_of(np.int8([[0, -128]])).extent == (128, 128, True)
    assert tile_of(np.int8([[0, 0]])).extent == (0, math.inf, True)
    assert tile.log2_norm() == pytest.approx(math.log2(np.linalg.norm(x)), abs=1e-13)
    np.testing.assert_array_equal(host(tile.mirrored().data), np.triu(x) + np.triu(x, 1).T)
    for negate, code in ((False, INT8.code), (True, NEGATED[INT8.code])):
        scaled = scale_by_power(tile, 300, negate)
        assert scaled.format.code == code
        np.testing.assert_array_equal(host(scaled.values()), np.ldexp(-x if negate else x, 300))


@pytest.mark.parametrize("shape", [(71, 135), (701, 530)], ids=["whole", "strips"])
@pytest.mark.parametrize("bulk", [False, True])
@pytest.mark.parametrize("count", [1, 6, 16, 17])
def test_every_path_multiplies_integer_vectors_exactly(shape, bulk, count):
    data = integers(*shape)
    for view in (data, data.T, data[1:, 2:131], data[:, ::2]):
        x = integers(view.shape[1], count, seed=1).astype(float)
        got = DenseTile(view, INT8, 5).apply(x, 3, bulk=bulk)
        np.testing.assert_array_equal(got, 4 * (view @ x))


def test_the_compiled_loops_read_every_value():
    for data in (EVERY_VALUE.reshape(-1, 1), EVERY_VALUE.reshape(1, -1).T):
        got = compiled.multiply(data, INT8, -7, np.ones((1, 1)))
        np.testing.assert_array_equal(got, data / 128)


@pytest.mark.parametrize("formats", [[INT8], [INT8, FLOAT64, ZERO]], ids=repr)
@pytest.mark.parametrize("scale", [1, 0.3])
def test_blocks_travel_and_multiply(backend, formats, scale):
    x = integers(9, 12) * scale
    block = block_of(x, span(4, 5), span(7, 5), formats)
    values = dense(block)
    if scale == 1 and ZERO not in formats:
        np.testing.assert_array_equal(values, x)
    for copy in (frames.unpack(*frames.pack(block)), pickle.loads(pickle.dumps(block.T)).T):
        np.testing.assert_array_equal(copy.dense_codes, block.dense_codes)
        np.testing.assert_array_equal(dense(copy), values)
    for count in (1, 17):
        vectors = normal(12, count)
        assert error(block.apply(vectors), values @ vectors) < 1e-14


@pytest.mark.parametrize("persisted", [False, True])
def test_tiles_merged_from_different_scales_multiply_with_all_their_digits(persisted):
    x = np.float32([[1.0, 1.5], [1 / 256, 3 / 256]])
    merged = mp.asarray(x, (1, 2), precision="int8").rechunk((2, 2))
    merged = merged.persist() if persisted else merged
    other = mp.asarray(np.eye(2, dtype=np.float32), precision="int8")
    np.testing.assert_array_equal((merged @ merged.T).compute(), x @ x.T)
    np.testing.assert_array_equal((other @ merged).compute(), x)
