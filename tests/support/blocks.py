"""Small tiles and blocks on the running task's device, for tests without Dask."""

import numpy as np

from dask_gemm_mp.product.update import BlockSum, StepTiles
from dask_gemm_mp.tile import Block, DenseTile, Region, Span, devices
from dask_gemm_mp.tile.devices import move
from dask_gemm_mp.tile.memory import keep_buffers


def host(array):
    return move(array, "cpu")


def tile_of(values):
    return DenseTile.of(values).on(devices.current.get())


def span(*sizes):
    return Span.of(sizes, [range(len(sizes))])[0]


def block_of(x, rows, cols, formats):
    """`x` in tiles that take `formats` in turn."""
    region = Region(rows, cols)
    codes = np.resize(np.array([f.code for f in formats], np.uint8), region.numblocks)
    return Block.build(region, codes, lambda at, _: tile_of(x[region.placed(at)]))


def update(work, a, b, earlier=None, spec=None, c=()):
    """Run all steps of `work` on the blocks `a` and `b`, as an update of one round does."""
    rows, cols = work.region.rows, work.region.cols
    tiles = [
        StepTiles(n, Block.gather(Region(rows, step), a), Block.gather(Region(step, cols), b))
        for n, step in enumerate(work.steps)
    ]
    with keep_buffers():
        total = BlockSum(work, earlier, spec, c)
        total.add(tiles)
        if total.needs_second_pass():
            total.add_again(tiles)
        return total.result()


def dense(block, transform=lambda values, fmt: values):
    out = np.zeros(block.region.shape)
    for at, index in block.region:
        if index in block.tiles:
            values = block.values(at, np.float64)
            out[block.region.packed(at)] = transform(values, block.tiles[index].format)
    return out
