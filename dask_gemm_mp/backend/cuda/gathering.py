"""Multiplying scattered tiles in few large calls, by copying them next to each other.

A set of tile products is cut into selections, each of which is all products of some tile rows,
inner tiles and tile columns. One launch gathers for several selections, and one adds their sums.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from dask_gemm_mp.backend import interface, meter
from dask_gemm_mp.backend.cuda.packing import DeviceOperand, allocate_gathered, view_of
from dask_gemm_mp.tile import Region, Span, gpu
from dask_gemm_mp.tile.block import Index
from dask_gemm_mp.tile.devices import Array, Mask
from dask_gemm_mp.tile.formats import FLOAT32, FLOAT64

#: Three masks: of the tile rows, of the inner tiles and of the tile columns.
Selection = tuple[Mask, ...]


def selections(mask: Mask) -> list[Selection]:
    """Return few disjoint selections that hold exactly the products (i, l, j) in `mask`."""
    if mask.all():
        return [tuple(np.ones(length, bool) for length in mask.shape)]
    # Among equals, those that leave the inner tiles together come first: they copy fewer sums.
    return min((_select_by_planes(mask, axis) for axis in (0, 2, 1)), key=len)


def _select_by_planes(mask: Mask, axis: int) -> list[Selection]:
    """Cut `mask` into planes across `axis`, and those into rectangles. Equal ones are joined."""
    found: dict[bytes, list[Mask]] = {}
    for number, plane in enumerate(np.moveaxis(mask, axis, 0)):
        by_rows = _find_rectangles(plane)
        by_columns = [(rows, cols) for cols, rows in _find_rectangles(plane.T)]
        for sides in min(by_rows, by_columns, key=len):
            key = np.concatenate(sides).tobytes()
            if key not in found:
                found[key] = [*sides[:axis], np.zeros(mask.shape[axis], bool), *sides[axis:]]
            found[key][axis][number] = True
    return [tuple(sides) for sides in found.values()]


def _find_rectangles(plane: Mask) -> list[tuple[Mask, Mask]]:
    """For each distinct row of `plane` but the empty one, return the rows that equal it, and it."""
    distinct = {row.tobytes(): row for row in plane[plane.any(1)]}
    return [(np.logical_and.reduce(plane == row, 1), row) for row in distinct.values()]


def run(a: DeviceOperand, b: DeviceOperand, mask: Mask, out: Array, alpha: float) -> None:
    """Add the products in `mask` to `out`, with a call of `gemm` for each selection."""
    spans = a.block.region.rows, a.block.region.cols, b.block.region.cols
    for group in _group_by_memory(selections(mask), spans):
        _run_group(a, b, group, out, alpha)


def _run_group(
    a: DeviceOperand, b: DeviceOperand, group: Sequence[Selection], out: Array, alpha: float
) -> None:
    """Gather for all selections in one launch, multiply each, and add their sums in one launch."""
    region = Region(a.block.region.rows, b.block.region.cols)
    fmt = a.format
    sum_format = FLOAT64 if fmt is FLOAT64 else FLOAT32
    copies: list[gpu.Target] = []
    partial_sums: dict[Index, list[gpu.Term]] = defaultdict(list)
    calls = []
    for rows, inner, cols in group:
        sums = view_of(out, region, rows, cols)
        if sums is None:
            # These sums are no aligned view of `out`, so they start from zero in a new matrix.
            sums, places = allocate_gathered(region, rows, cols, sum_format)
            for at, place in places:
                copies.append(gpu.Target(place, sum_format, terms=[]))
                partial_sums[at].append(gpu.Term(place, sum_format))
        x = a.matrix(rows, inner, copies)
        y = b.matrix(inner, cols, copies)
        calls.append((x, y, sums))
    with meter.timed("convert", fmt.name):
        gpu.write(copies)
    with meter.timed("kernel", fmt.name):
        for x, y, sums in calls:
            interface.current().gemm(x, y, sums, fmt, alpha)
    additions = []
    for at, terms in partial_sums.items():
        place = out[region.packed(at)]
        additions.append(gpu.Target(place, sum_format, [gpu.Term(place, sum_format), *terms]))
    with meter.timed("convert", fmt.name):
        gpu.write(additions)


def _group_by_memory(
    chosen: Sequence[Selection], spans: Sequence[Span]
) -> Iterator[list[Selection]]:
    """Yield runs of selections whose copies are together no larger than the operands and sums."""

    def count_entries(m: int, k: int, n: int) -> int:
        return m * k + k * n + m * n

    limit = count_entries(*(span.length for span in spans))
    group: list[Selection] = []
    group_entries = 0
    for selection in chosen:
        m, k, n = (int(tiles @ span.sizes) for tiles, span in zip(selection, spans, strict=True))
        entries = count_entries(m, k, n)
        if group_entries + entries > limit:
            yield group
            group = []
            group_entries = 0
        group.append(selection)
        group_entries += entries
    yield group
