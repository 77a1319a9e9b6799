"""Running a set of tile products in few calls of cuBLAS, as one on a tile cannot fill a GPU.

Scattered products run as batches, in which cuBLAS is told where each tile lies. Then each tile is
converted once, and each sum is written in its place. What cannot be batched is gathered instead.
"""

from __future__ import annotations

import itertools
from collections import defaultdict

import numpy as np
from numpy.typing import NDArray

from dask_gemm_mp.backend import meter
from dask_gemm_mp.backend.cuda import gathering
from dask_gemm_mp.backend.cuda.packing import DeviceOperand
from dask_gemm_mp.backend.packing import Operand
from dask_gemm_mp.backend.sums import Sums, product_scale
from dask_gemm_mp.tile import Span, gpu, gpu_blas
from dask_gemm_mp.tile.block import Index
from dask_gemm_mp.tile.devices import Array, Mask, address_of, move
from dask_gemm_mp.tile.memory import GPU_ALIGNMENT

#: Each shape of the sums takes calls of its own, so with more shapes the tiles are gathered.
_MOST_SHAPES = 4


def multiply(a: Operand, b: Operand, mask: Mask, exponents: tuple[int, int], sums: Sums) -> None:
    """See `Backend.multiply`."""
    assert isinstance(a, DeviceOperand)
    assert isinstance(b, DeviceOperand)
    fmt, exponent, alpha = product_scale(a.format, exponents)
    tiles: Mask = np.logical_or.reduce(mask, 1)
    if _suits_batches(a, b, mask):
        _run_batches(a, b, mask, sums.places(tiles, fmt, exponent), alpha)
    else:
        out = sums.matrix(fmt, exponent, tiles)
        gathering.run(a, b, mask, out, alpha)


def _suits_batches(a: Operand, b: Operand, mask: Mask) -> bool:
    """Whether one plain call will not do, and the tiles are aligned and of few shapes."""
    if not gpu_blas.can_batch(a.format):
        return False
    used_rows = mask.any((1, 2)).sum()
    used_inner = mask.any((0, 2)).sum()
    used_cols = mask.any((0, 1)).sum()
    if mask.sum() == used_rows * used_inner * used_cols:
        return False  # The products are those of one matrix product.
    rows, inner, cols = a.block.region.rows, a.block.region.cols, b.block.region.cols
    starts = np.concatenate([span.offsets[:-1] for span in (rows, inner, cols)]) * a.stored.itemsize
    if (starts % GPU_ALIGNMENT).any():
        return False
    return len(set(rows.sizes)) * len(set(cols.sizes)) <= _MOST_SHAPES


def _run_batches(
    a: DeviceOperand, b: DeviceOperand, mask: Mask, places: dict[Index, Array], alpha: float
) -> None:
    """Make a call for each run of inner tiles that add to the same sums, and each shape of sum."""
    rows, inner, cols = a.block.region.rows, a.block.region.cols, b.block.region.cols
    copies: list[gpu.Target] = []
    x = a.whole(copies)
    y = b.whole(copies)
    with meter.timed("convert", a.format.name):
        gpu.write(copies)
    left_addresses = _tile_addresses(x, rows, inner)
    right_addresses = _tile_addresses(y, inner, cols)
    sum_addresses, by_shape = _locate_sums(places, (len(rows.tiles), len(cols.tiles)))
    # A run ends where the next inner tile adds to other sums.
    changes = np.flatnonzero((mask[:, 1:] != mask[:, :-1]).any((0, 2))) + 1
    batches = []
    addresses = []
    for first, stop in itertools.pairwise([0, *changes.tolist(), len(inner.tiles)]):
        depth = inner.offsets[stop] - inner.offsets[first]
        for (height, width, ldc), has_shape in by_shape.items():
            i, j = np.nonzero(mask[:, first] & has_shape)
            if len(i) and height and depth and width:
                batches.append((x[:height, :depth], y[:depth, :width], ldc, len(i)))
                addresses.append(
                    [left_addresses[i, first], right_addresses[first, j], sum_addresses[i, j]]
                )
    if not batches:
        return
    # One upload serves all batches, each of which takes the next `count` columns.
    table = move(np.concatenate(addresses, axis=1))
    with meter.timed("kernel", a.format.name):
        for left, right, ldc, count in batches:
            gpu_blas.gemm_batched(left, right, ldc, table[:, :count], a.format, alpha)
            table = table[:, count:]


def _locate_sums(
    places: dict[Index, Array], numblocks: tuple[int, int]
) -> tuple[NDArray[np.int64], dict[tuple[int, int, int], Mask]]:
    """Return each sum's address, and the sums of each height, width and leading dimension."""
    addresses = np.zeros(numblocks, np.int64)
    by_shape: dict[tuple[int, int, int], Mask] = defaultdict(lambda: np.zeros(numblocks, bool))
    for at, out in places.items():
        addresses[at] = address_of(out)
        height, width = out.shape
        ldc = out.strides[0] // out.itemsize
        by_shape[height, width, ldc][at] = True
    return addresses, by_shape


def _tile_addresses(matrix: Array, rows: Span, cols: Span) -> NDArray[np.int64]:
    """Return the address at which each tile of `matrix` starts."""
    down = np.array(rows.offsets[:-1], np.int64) * matrix.strides[0]
    across = np.array(cols.offsets[:-1], np.int64) * matrix.strides[1]
    addresses: NDArray[np.int64] = address_of(matrix) + np.add.outer(down, across)
    return addresses
