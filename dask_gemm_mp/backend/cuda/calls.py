"""Running a set of tile products in few calls of cuBLAS, as one on a tile cannot fill a GPU.

Scattered products run as batches, in which cuBLAS is told where each tile lies. Then each tile is
converted once, and each sum is written in its place. What cannot be batched is gathered instead.
"""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import numpy as np

from dask_gemm_mp.backend import interface, meter
from dask_gemm_mp.backend.cuda import gathering
from dask_gemm_mp.backend.cuda.packing import DeviceOperand
from dask_gemm_mp.backend.cuda.sums import DeviceSums
from dask_gemm_mp.backend.packing import Operand
from dask_gemm_mp.backend.sums import Sums, product_scale
from dask_gemm_mp.tile import Span, gpu, gpu_blas
from dask_gemm_mp.tile.block import Index
from dask_gemm_mp.tile.devices import Array, Mask, move
from dask_gemm_mp.tile.memory import GPU_ALIGNMENT


def multiply(
    a: Operand,
    b: Operand,
    mask: Mask,
    exponents: tuple[int, int],
    sums: Sums,
    gemm: interface.Gemm | None = None,
) -> None:
    """See `Backend.multiply`."""
    assert isinstance(a, DeviceOperand)
    assert isinstance(b, DeviceOperand)
    assert isinstance(sums, DeviceSums)
    fmt, exponent, alpha = product_scale(a.format, exponents)
    tiles: Mask = np.logical_or.reduce(mask, 1)
    if gemm is None and _suits_batches(a, b, mask):
        _run_batches(a, b, mask, sums.places(tiles, fmt, exponent), alpha)
    else:
        out = sums.matrix(fmt, exponent, tiles)
        gathering.run(a, b, mask, out, alpha, gemm or interface.current().gemm)


def _suits_batches(a: Operand, b: Operand, mask: Mask) -> bool:
    """Whether one plain call will not do, and the tiles are aligned and of few shapes."""
    spans = a.block.region.rows, a.block.region.cols, b.block.region.cols
    starts = np.concatenate([span.offsets[:-1] for span in spans]) * a.stored.itemsize
    return bool(
        gpu_blas.can_batch(a.format)
        and mask.sum() < mask.any((1, 2)).sum() * mask.any((0, 2)).sum() * mask.any((0, 1)).sum()
        and not (starts % GPU_ALIGNMENT).any()
        and len(set(spans[0].sizes)) * len(set(spans[2].sizes)) <= 4
    )


def _run_batches(
    a: DeviceOperand, b: DeviceOperand, mask: Mask, places: dict[Index, Array], alpha: float
) -> None:
    """A call for each run of inner tiles that add to the same sums, and each shape of those."""
    rows, inner, cols = a.block.region.rows, a.block.region.cols, b.block.region.cols
    copies: list[gpu.Target] = []
    x, y = a.whole(copies), b.whole(copies)
    with meter.timed("convert", a.format.name):
        gpu.write(copies)
    lefts, rights = _addresses(x, rows, inner), _addresses(y, inner, cols)
    outs = np.zeros((len(rows.tiles), len(cols.tiles)), np.int64)
    #: The sums of each height, width and leading dimension.
    shapes: dict[tuple[int, ...], Mask] = defaultdict(lambda: np.zeros(outs.shape, bool))
    for at, out in places.items():
        outs[at], shapes[*out.shape, out.strides[0] // out.itemsize][at] = out.data.ptr, True
    changes = np.flatnonzero((mask[:, 1:] != mask[:, :-1]).any((0, 2))) + 1
    firsts, batches, addresses = [0, *changes.tolist()], [], []
    for first, stop in zip(firsts, [*firsts[1:], len(inner.tiles)], strict=True):
        depth = inner.offsets[stop] - inner.offsets[first]
        for (height, width, pitch), alike in shapes.items():
            i, j = np.nonzero(mask[:, first] & alike)
            if len(i) and height * depth * width:
                batches.append((x[:height, :depth], y[:depth, :width], pitch, len(i)))
                addresses.append([lefts[i, first], rights[first, j], outs[i, j]])
    table: Array = move(np.concatenate(addresses, axis=1)) if batches else None
    with meter.timed("kernel", a.format.name):
        for left, right, pitch, count in batches:
            gpu_blas.gemm_batched(left, right, pitch, table[:, :count], a.format, alpha)
            table = table[:, count:]


def _addresses(matrix: Array, rows: Span, cols: Span) -> Any:
    """Where each tile of `matrix` starts."""
    down, across = (np.array(span.offsets[:-1], np.int64) for span in (rows, cols))
    return matrix.data.ptr + np.add.outer(down * matrix.strides[0], across * matrix.strides[1])
