"""Blocks as bytes, on NumPy, the CuPy double and real CuPy."""

import pickle

import numpy as np
import pytest

from dask_gemm_mp.lowrank.tile import LowRankTile
from dask_gemm_mp.tile import Block, frames
from dask_gemm_mp.tile.devices import is_column_major, move
from dask_gemm_mp.tile.formats import E4M3, E5M2, FLOAT32, FLOAT64, ZERO
from support import normal
from support.blocks import block_of, dense, host, span


def shifted(frame, offset):
    """A copy of `frame` that starts `offset` bytes past an aligned address."""
    return move(np.concatenate([np.zeros(offset, np.uint8), host(frame)]))[offset:]


@pytest.mark.parametrize("formats", [[FLOAT64], [E5M2], [E4M3, FLOAT64, ZERO], [ZERO]], ids=repr)
@pytest.mark.parametrize(
    ("rows", "cols"),
    [((3, 0, 2), (1, 4)), ((0,), (3,)), ((3,), (0,)), ((1,), (512,)), ((99, 99), (256, 256))],
)
@pytest.mark.parametrize("offset", [0, 1])
@pytest.mark.parametrize("transposed", [False, True])
def test_frames_round_trip(backend, formats, rows, cols, offset, transposed):
    x = 1e100 * normal(sum(rows), sum(cols))
    block = block_of(x, span(*rows), span(*cols), formats).with_extents()
    block = block.T if transposed else block
    header, parts = frames.pack(block)
    assert all((p.ndim, p.dtype, p.flags.c_contiguous) == (1, np.uint8, True) for p in parts)
    back = frames.unpack(header, [shifted(part, offset) for part in parts])
    assert (back.device, back.packed is None) == (block.device, block.packed is None)
    for copy in (back, pickle.loads(pickle.dumps(block))):
        assert (copy.region, copy.tiles.keys()) == (block.region, block.tiles.keys())
        np.testing.assert_array_equal(dense(copy), dense(block))
        for index, tile in copy.tiles.items():
            assert tile.known_extent == block.tiles[index].known_extent
            data = tile.data
            address = data.ctypes.data if isinstance(data, np.ndarray) else data.data.ptr
            assert not data.size or address % data.itemsize == 0


@pytest.mark.parametrize("formats", [[FLOAT64], [E4M3, FLOAT64, FLOAT32, ZERO]], ids=repr)
def test_a_transposed_block_travels_without_a_copy(formats):
    block = block_of(normal(7, 512), span(3, 4), span(256, 200, 56), formats).T
    back = frames.unpack(*frames.pack(block))
    for index, tile in block.tiles.items():
        assert np.shares_memory(back.tiles[index].data, tile.data)
        assert back.tiles[index].data.strides == tile.data.strides
    np.testing.assert_array_equal(dense(back), dense(block))


@pytest.mark.parametrize("formats", [[FLOAT64], [E4M3, FLOAT64]], ids=repr)
@pytest.mark.parametrize("whole", [True, False])
def test_a_transposed_block_or_its_panel_stays_column_major(backend, formats, whole):
    block = block_of(normal(7, 11), span(3, 4), span(5, 6), formats).T
    if not whole:
        block = Block(block.region, {k: t for k, t in block.tiles.items() if k != (0, 1)})
    for copy in (frames.unpack(*frames.pack(block)), pickle.loads(pickle.dumps(block))):
        assert all(is_column_major(tile.data) for tile in copy.tiles.values())
        np.testing.assert_array_equal(dense(copy), dense(block))


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("joined", [False, True])
def test_factors_are_copied_only_to_join_them(count, joined):
    factored = {
        (0, j): LowRankTile.of(normal(2, 7, seed=j), np.ones(2), 3, (1, 0, 0, 1))
        for j in range(count)
    }
    rest = block_of(normal(6, 12), span(3, 3), span(4, 4, 4), [ZERO] * 5 + [FLOAT64])
    block = rest.including(factored)
    header, parts = frames.pack(block, joined=joined)
    assert len(parts) == 1 + (1 if joined else count)
    back = frames.unpack(header, parts)
    shared = [np.shares_memory(back.tiles[k].data, tile.data) for k, tile in factored.items()]
    assert shared == [not joined] * count
    for copy in (back, frames.unpack(header, [shifted(part, 1) for part in parts])):
        np.testing.assert_array_equal(dense(copy), dense(block))
