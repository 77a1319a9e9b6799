"""The BLAS calls of an update on the CPU, on all threads of its worker."""

from __future__ import annotations

import bisect
import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from dask_gemm_mp.backend import interface, meter
from dask_gemm_mp.backend.boxes import cover
from dask_gemm_mp.backend.cpu import envelope
from dask_gemm_mp.backend.cpu.blas import syrk
from dask_gemm_mp.backend.cpu.packing import Packed
from dask_gemm_mp.backend.packing import Operand
from dask_gemm_mp.backend.sums import Sums, product_scale
from dask_gemm_mp.tile import Region, Span, parallel
from dask_gemm_mp.tile.block import OutputBuffers
from dask_gemm_mp.tile.devices import Array, Mask
from dask_gemm_mp.tile.formats import Format

#: Where calls differ in size, each thread gets about this many patches, so that all end together.
_PATCHES_PER_THREAD = 16
#: On smaller patches, BLAS spends too much of its time copying operands.
_LEAST_PATCH_SIDE = 512
#: No check measures what a float64 call leaves out, so that is at most 2**this of the cutoff.
#: All calls of a product with 512 tiles a side then drop at most 1/64 of one cutoff.
_LOG_UNCHECKED = -24


class Call(NamedTuple):
    """``out += x @ y``, where `out` begins at this row and column of its block."""

    x: Array
    y: Array
    out: Array
    row: int
    col: int


def multiply(a: Operand, b: Operand, mask: Mask, exponents: tuple[int, int], sums: Sums) -> None:
    """See `Backend.multiply`. Neighbouring products whose sums are one array take one call."""
    assert isinstance(a, Packed)
    assert isinstance(b, Packed)
    fmt, exponent, alpha = product_scale(a.format, exponents)
    buffers = sums.output_buffers
    tiles = mask.any(1)
    in_place = tiles & sums.can_sum_in_place(fmt, exponent)
    use_syrk = sums.symmetric and exponents[0] == exponents[1] and (mask | mask.T).all()
    if use_syrk and (buffers.packed is None or (in_place != tiles).any()):
        in_place[:] = False  # syrk needs all of its sums in one array.
    sums.claim_buffers(in_place)
    in_scratch = tiles & ~in_place
    scratch = sums.scratch(fmt, exponent, in_scratch) if in_scratch.any() else None
    if use_syrk:
        out = buffers.packed if scratch is None else scratch
        assert out is not None
        _run_symmetric(a.whole(), out, a.format)
        return
    destinations = [(in_place, buffers.packed), (in_scratch, scratch)]
    calls = _list_calls(a, b, mask, buffers, destinations)
    log_droppable = a.log_cutoff + _LOG_UNCHECKED - sum(exponents)
    calls = _trim_calls(calls, 2.0 ** min(log_droppable, 1000), a.format)
    _run(calls, sums.region, a.format, alpha)


def _list_calls(
    a: Packed,
    b: Packed,
    mask: Mask,
    buffers: OutputBuffers,
    destinations: Sequence[tuple[Mask, Array | None]],
) -> list[Call]:
    """Cover the products in `mask` with few calls, and convert the operands that these read.

    A destination is a set of tiles and the matrix that holds their sums. None in place of a matrix
    stands for output buffers that lie one after another in a slab.
    """
    boxes = []
    for tiles, matrix in destinations:
        if tiles.any():
            joins_below = _joins_below(buffers.region) if matrix is None else None
            boxes += [(box, matrix) for box in cover(mask & tiles[:, None, :], joins_below)]
    lefts = a.views([box[:4] for box, _ in boxes])
    rights = b.views([box[2:] for box, _ in boxes])
    calls = []
    for (box, matrix), x, y in zip(boxes, lefts, rights, strict=True):
        i0, i1, _, _, j0, j1 = box
        rows = buffers.region.rows.packed(i0, i1)
        cols = buffers.region.cols.packed(j0, j1)
        if matrix is not None:
            out = matrix[rows, cols]
        elif i1 - i0 == 1:
            out = buffers.places[i0, j0]
        else:
            # The buffers of the tiles below follow in memory, so one view spans them all.
            out = as_strided(buffers.places[i0, j0], (len(x), y.shape[1]))
        calls.append(Call(x, y, out, rows.start, cols.start))
    return calls


def _trim_calls(calls: list[Call], droppable: float, fmt: Format) -> list[Call]:
    """Cut from each call its zero parts, and parts whose norm is at most `droppable` in all."""

    def trim(number: int) -> list[Call]:
        x, y, out, row, col = calls[number]
        negligible = droppable / (len(y) * math.sqrt(out.size))
        with meter.timed("kernel", fmt.name):
            parts = envelope.find_parts(x, y, negligible)
        return [
            Call(x[i, k], y[k, j], out[i, j], row + i.start, col + j.start) for i, k, j in parts
        ]

    candidates = [n for n, call in enumerate(calls) if envelope.has_zero_corner(call.x, call.y)]
    trimmed = dict(zip(candidates, parallel.each(trim, candidates), strict=True))
    return [part for n, call in enumerate(calls) for part in trimmed.get(n, [call])]


def _joins_below(region: Region) -> Mask:
    """Mark the tiles whose buffer in a slab is followed by the one below it, with no padding.

    A slab pads each buffer to a multiple of 8 bytes, which an even number of entries fills.
    """
    sizes = np.outer(region.rows.sizes, region.cols.sizes)
    unpadded: Mask = (sizes > 0) & (sizes % 2 == 0)
    return unpadded


def _run(calls: Sequence[Call], region: Region, fmt: Format, alpha: float) -> None:
    """Run `calls`. Each thread takes patches of the block, so that no two write the same entry."""
    gemm = interface.current().gemm
    threads = parallel.current.get().number

    def run_all(patch: Sequence[Call]) -> None:
        with meter.timed("kernel", fmt.name):
            for x, y, out, _, _ in patch:
                gemm(x, y, out, fmt, alpha)

    calls = [call for call in calls if call.x.size and call.y.size]
    if threads == 1 or not calls:
        run_all(calls)
        return
    if all(call.out.shape == region.shape for call in calls):
        row_cuts, col_cuts = _cut_evenly(region.shape, threads)
    else:
        row_cuts, col_cuts = _cut_along_tiles(region, threads)
    patches = _split_into_patches(calls, row_cuts, col_cuts)
    parallel.each(run_all, sorted(patches, key=_count_multiplications, reverse=True))


def _split_into_patches(
    calls: Sequence[Call], row_cuts: list[int], col_cuts: list[int]
) -> list[list[Call]]:
    """Return, for each patch between the cuts, the parts of `calls` that write to it."""
    patches = defaultdict(list)
    for x, y, out, row, col in calls:
        row_parts = _split_range(row_cuts, row, row + len(x))
        col_parts = _split_range(col_cuts, col, col + y.shape[1])
        for (i, top, bottom), (j, left, right) in itertools.product(row_parts, col_parts):
            rows = slice(top - row, bottom - row)
            cols = slice(left - col, right - col)
            patches[i, j].append(Call(x[rows], y[:, cols], out[rows, cols], top, left))
    return list(patches.values())


def _count_multiplications(calls: Sequence[Call]) -> int:
    return sum(call.x.size * call.y.shape[1] for call in calls)


def _run_symmetric(x: Array, out: Array, fmt: Format) -> None:
    """Add ``x @ x.T`` to the upper triangle of `out`, in strips of rows with equal work."""
    if not x.size:
        return
    gemm = interface.current().gemm
    threads = parallel.current.get().number
    n = len(x)
    # The rows from r on hold the share ((n - r) / n)² of the triangle.
    cuts = {n - round(n * math.sqrt(1 - t / threads)) for t in range(threads + 1)}

    def run_strip(ends: tuple[int, int]) -> None:
        start, stop = ends
        strip = slice(start, stop)
        with meter.timed("kernel", fmt.name):
            syrk(x[strip], out[strip, strip])
            if stop < n:
                gemm(x[strip], x[stop:].T, out[strip, stop:], fmt, 1.0)

    parallel.each(run_strip, itertools.pairwise(sorted(cuts)))


def _cut_evenly(shape: tuple[int, int], threads: int) -> tuple[list[int], list[int]]:
    """Return row and column cuts that give each thread one patch, as square as can be."""
    height, width = shape
    grids = [(p, threads // p) for p in range(threads, 0, -1) if threads % p == 0]
    down, across = min(grids, key=lambda grid: height / grid[0] + width / grid[1])
    row_cuts = [height * t // down for t in range(down + 1)]
    col_cuts = [width * t // across for t in range(across + 1)]
    return row_cuts, col_cuts


def _cut_along_tiles(region: Region, threads: int) -> tuple[list[int], list[int]]:
    """Return row and column cuts that give each thread many patches.

    The cuts follow the edges of tiles, and go through a tile only if it is too large.
    """
    patch_entries = math.prod(region.shape) // (_PATCHES_PER_THREAD * threads)
    side = max(math.isqrt(patch_entries), _LEAST_PATCH_SIDE)

    def cut(span: Span) -> list[int]:
        cuts = [0]
        for start, stop in itertools.pairwise(span.offsets):
            parts = (stop - start) // side
            cuts += [start + (stop - start) * t // parts for t in range(1, parts)]
            if stop - cuts[-1] >= 3 * side // 4:
                cuts.append(stop)
        return sorted({*cuts, span.length})

    return cut(region.rows), cut(region.cols)


def _split_range(cuts: list[int], start: int, stop: int) -> list[tuple[int, int, int]]:
    """Split a range at `cuts`. Return each part as (the number of its interval, start, stop)."""
    first = bisect.bisect_right(cuts, start) - 1
    end = bisect.bisect_left(cuts, stop)
    parts = ((n, max(start, cuts[n]), min(stop, cuts[n + 1])) for n in range(first, end))
    return [(n, low, high) for n, low, high in parts if low < high]
