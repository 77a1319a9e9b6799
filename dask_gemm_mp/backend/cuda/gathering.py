"""Multiplying scattered tiles in few large calls, by copying them next to each other.

A set of tile products is cut into selections, each of which is all products of some tile rows,
inner tiles and tile columns. One launch gathers for several selections, and one adds their sums.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from dask_gemm_mp.backend import interface, meter
from dask_gemm_mp.backend.cuda.packing import DeviceOperand, compact, view_of
from dask_gemm_mp.tile import Region, Span, gpu
from dask_gemm_mp.tile.block import Index
from dask_gemm_mp.tile.devices import Array, Mask
from dask_gemm_mp.tile.formats import FLOAT32, FLOAT64

#: Which tile rows, which inner tiles and which tile columns.
Selection = tuple[Mask, ...]


def selections(mask: Mask) -> list[Selection]:
    """Few disjoint selections that hold just the products (i, l, j) in `mask`."""
    if mask.all():
        return [tuple(np.ones(length, bool) for length in mask.shape)]
    # Among equals, those that leave the inner tiles together come first: they copy fewer sums.
    return min((_sliced(mask, axis) for axis in (0, 2, 1)), key=len)


def _sliced(mask: Mask, axis: int) -> list[Selection]:
    """Cut `mask` into planes across `axis`, and those into rectangles. Equal ones are joined."""
    found: dict[bytes, list[Mask]] = {}
    for number, plane in enumerate(np.moveaxis(mask, axis, 0)):
        by_columns = [(rows, cols) for cols, rows in _rectangles(plane.T)]
        for sides in min(_rectangles(plane), by_columns, key=len):
            new = [*sides[:axis], np.zeros(mask.shape[axis], bool), *sides[axis:]]
            found.setdefault(np.concatenate(sides).tobytes(), new)[axis][number] = True
    return [tuple(sides) for sides in found.values()]


def _rectangles(plane: Mask) -> list[tuple[Mask, Mask]]:
    """For each distinct row of `plane` that is not empty, the rows that equal it, and that row."""
    distinct = {row.tobytes(): row for row in plane[plane.any(1)]}
    return [(np.logical_and.reduce(plane == row, 1), row) for row in distinct.values()]


def run(
    a: DeviceOperand, b: DeviceOperand, mask: Mask, out: Array, alpha: float, gemm: interface.Gemm
) -> None:
    """Add the products in `mask` to `out`, with a call of `gemm` for each selection."""
    region, fmt = Region(a.block.region.rows, b.block.region.cols), a.format
    total = FLOAT64 if fmt is FLOAT64 else FLOAT32

    def run_group(group: Sequence[Selection]) -> None:
        copies: list[gpu.Target] = []
        parts: dict[Index, list[gpu.Term]] = defaultdict(list)
        calls = []
        for rows, inner, cols in group:
            if (part := view_of(out, region, rows, cols)) is None:
                part, places = compact(region, rows, cols, total)
                for at, place in places:
                    copies.append(gpu.Target(place, total, []))
                    parts[at].append(gpu.Term(place, total))
            calls.append((a.matrix(rows, inner, copies), b.matrix(inner, cols, copies), part))
        with meter.timed("convert", fmt.name):
            gpu.write(copies)
        with meter.timed("kernel", fmt.name):
            for x, y, part in calls:
                gemm(x, y, part, fmt, alpha)
        sums = [[gpu.Term(out[region.packed(at)], total), *terms] for at, terms in parts.items()]
        with meter.timed("convert", fmt.name):
            gpu.write([gpu.Target(terms[0].data, total, terms) for terms in sums])

    for group in _groups(selections(mask), (region.rows, a.block.region.cols, region.cols)):
        run_group(group)


def _groups(chosen: Sequence[Selection], spans: Sequence[Span]) -> Iterator[list[Selection]]:
    """Runs of selections whose copies are together no larger than both operands and the sums."""

    def entries(lengths: Sequence[int]) -> int:
        return sum(map(math.prod, itertools.combinations(lengths, 2)))

    limit, size, first = entries([span.length for span in spans]), 0, 0
    for n, selection in enumerate(chosen):
        own = entries([int(t @ span.sizes) for t, span in zip(selection, spans, strict=True)])
        if size + own > limit:
            yield list(chosen[first:n])
            size, first = 0, n
        size += own
    yield list(chosen[first:])
