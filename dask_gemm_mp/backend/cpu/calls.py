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
from dask_gemm_mp.backend.cpu.sums import HostSums
from dask_gemm_mp.backend.packing import Operand
from dask_gemm_mp.backend.sums import Sums, product_scale
from dask_gemm_mp.tile import Region, Span, parallel
from dask_gemm_mp.tile.block import OutputBuffers
from dask_gemm_mp.tile.devices import Array, Mask
from dask_gemm_mp.tile.formats import Format

#: Where calls differ in size, each thread gets about this many patches, so that all end together.
_PATCHES_A_THREAD = 16
#: On smaller patches, BLAS spends too much of its time copying operands.
_LEAST_SIDE = 512
#: No check sees what a call in float64 drops, so it may drop only 2 to this power of the cutoff.
#: All calls of a product with 512 tiles a side then drop at most 1/64 of one cutoff.
_LOG_UNCHECKED = -24


class Call(NamedTuple):
    """``out += x @ y``, where `out` begins at this row and column of its block."""

    x: Array
    y: Array
    out: Array
    row: int
    col: int


def multiply(
    a: Operand,
    b: Operand,
    mask: Mask,
    exponents: tuple[int, int],
    sums: Sums,
    gemm: interface.Gemm | None = None,
) -> None:
    """See `Backend.multiply`. Neighbouring products whose sums are one array take one call."""
    assert isinstance(a, Packed)
    assert isinstance(b, Packed)
    assert isinstance(sums, HostSums)
    fmt, exponent, alpha = product_scale(a.format, exponents)
    region, output_buffers, tiles = sums.region, sums.output_buffers, mask.any(1)
    home = tiles & sums.can_be_home(fmt, exponent)
    halved = sums.symmetric and exponents[0] == exponents[1] and (mask | mask.T).all()
    if halved and (output_buffers.packed is None or (home != tiles).any()):
        home[:] = False
    sums.take_homes(home)
    spare = sums.spare(fmt, exponent, away) if (away := tiles & ~home).any() else None
    if halved:
        _run_symmetric(a.whole(), output_buffers.packed if spare is None else spare, a.format)
        return
    boxes, calls = [], []
    for own, whole in (home, output_buffers.packed), (away, spare):
        if own.any():
            down = _continuing(output_buffers) if whole is None else None
            boxes += [(box, whole) for box in cover(mask & own[:, None, :], down)]
    xs, ys = a.views([box[:4] for box, _ in boxes]), b.views([box[2:] for box, _ in boxes])
    for ((i0, i1, _, _, j0, j1), whole), x, y in zip(boxes, xs, ys, strict=True):
        rows, cols = region.rows.packed(i0, i1), region.cols.packed(j0, j1)
        if whole is not None:
            out = whole[rows, cols]
        else:
            out = output_buffers.places[i0, j0]
            out = out if i1 - i0 == 1 else as_strided(out, (len(x), y.shape[1]))
        calls.append(Call(x, y, out, rows.start, cols.start))
    log_most = a.log_cutoff + _LOG_UNCHECKED - sum(exponents)
    _run(_trimmed(calls, 2.0 ** min(log_most, 1000), a.format), region, a.format, alpha)


def _trimmed(calls: list[Call], most: float, fmt: Format) -> list[Call]:
    """`calls` without their zero parts, and without parts whose norm in each is at most `most`."""

    def trim(call: Call) -> list[Call]:
        x, y, out, row, col = call
        with meter.timed("kernel", fmt.name):
            parts = envelope.parts(x, y, most / (len(y) * math.sqrt(out.size)))
        return [
            Call(x[i, k], y[k, j], out[i, j], row + i.start, col + j.start) for i, k, j in parts
        ]

    hollow = [n for n, call in enumerate(calls) if envelope.has_zero_corner(call.x, call.y)]
    found = dict(zip(hollow, parallel.each(lambda n: trim(calls[n]), hollow), strict=True))
    return [part for n, call in enumerate(calls) for part in found.get(n, [call])]


def _continuing(output_buffers: OutputBuffers) -> Mask:
    """The homes in a slab that the home below them continues, without any padding between."""
    sizes = np.outer(output_buffers.region.rows.sizes, output_buffers.region.cols.sizes)
    return (sizes > 0) & (sizes % 2 == 0)  # type: ignore[no-any-return]


def _run(calls: Sequence[Call], region: Region, fmt: Format, alpha: float) -> None:
    """Threads take patches of the block, so that no two write the same entry."""
    gemm, threads = interface.current().gemm, parallel.current.get().number

    def run_all(own: Sequence[Call]) -> None:
        with meter.timed("kernel", fmt.name):
            for x, y, out, _, _ in own:
                gemm(x, y, out, fmt, alpha)

    calls = [call for call in calls if call.x.size and call.y.size]
    if threads == 1 or not calls:
        run_all(calls)
        return
    even = all(call.out.shape == region.shape for call in calls)
    rows, cols = _even_cuts(region.shape, threads) if even else _tile_cuts(region, threads)
    patches = defaultdict(list)
    for x, y, out, row, col in calls:
        for (i, r0, r1), (j, c0, c1) in itertools.product(
            _overlaps(rows, row, row + len(x)), _overlaps(cols, col, col + y.shape[1])
        ):
            down, across = slice(r0 - row, r1 - row), slice(c0 - col, c1 - col)
            patches[i, j].append(Call(x[down], y[:, across], out[down, across], r0, c0))
    largest_first = sorted(
        patches.values(), key=lambda own: -sum(c.x.size * c.y.shape[1] for c in own)
    )
    parallel.each(run_all, largest_first)


def _run_symmetric(x: Array, out: Array, fmt: Format) -> None:
    """Add ``x @ x.T`` to the upper triangle of `out`, in strips of rows with equal work."""
    device, threads, n = interface.current(), parallel.current.get().number, len(x)
    cuts = [n - round(n * math.sqrt(1 - t / threads)) for t in range(threads + 1)]

    def strip(ends: tuple[int, int]) -> None:
        own, rest = slice(*ends), slice(ends[1], n)
        with meter.timed("kernel", fmt.name):
            syrk(x[own], out[own, own])
            if ends[1] < n:
                device.gemm(x[own], x[rest].T, out[own, rest], fmt, 1.0)

    parallel.each(strip, itertools.pairwise(sorted(set(cuts))) if x.size else ())


def _even_cuts(shape: tuple[int, int], threads: int) -> tuple[list[int], list[int]]:
    """One patch for each thread, as square as can be."""
    grids = [(p, threads // p) for p in range(threads, 0, -1) if threads % p == 0]
    grid = min(grids, key=lambda g: shape[0] / g[0] + shape[1] / g[1])
    rows, cols = (
        [n * t // count for t in range(count + 1)] for n, count in zip(shape, grid, strict=True)
    )
    return rows, cols


def _tile_cuts(region: Region, threads: int) -> tuple[list[int], list[int]]:
    """Many patches for each thread, along the edges of tiles unless tiles are too large."""
    side = max(math.isqrt(math.prod(region.shape) // (_PATCHES_A_THREAD * threads)), _LEAST_SIDE)

    def cuts(span: Span) -> list[int]:
        found = [0]
        for start, stop in itertools.pairwise(span.offsets):
            parts = (stop - start) // side
            found += [start + (stop - start) * t // parts for t in range(1, parts)]
            if stop - found[-1] >= 3 * side // 4:
                found.append(stop)
        return sorted({*found, span.length})

    return cuts(region.rows), cuts(region.cols)


def _overlaps(cuts: list[int], start: int, stop: int) -> list[tuple[int, int, int]]:
    """The parts of a range between `cuts`, each with its number."""
    numbers = range(bisect.bisect_right(cuts, start) - 1, bisect.bisect_left(cuts, stop))
    parts = ((n, max(start, cuts[n]), min(stop, cuts[n + 1])) for n in numbers)
    return [part for part in parts if part[1] < part[2]]
