"""Products of blocks on the integer units: cutting operands into int8 slices, and multiplying them.

This is Ozaki's first scheme. Each line of an operand is Σₚ scale·slice[p]/256ᵖ, so a product is a
sum of products of slices (p, q). Those of one *level* p + q share an int32 sum. Integer sums are
exact, so the bits depend neither on the device nor on its library.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeGuard

import numpy as np

from dask_gemm_mp.backend import interface, meter
from dask_gemm_mp.backend.boxes import cover
from dask_gemm_mp.backend.integer_units import Addition, Cut, Kernel
from dask_gemm_mp.backend.method import Step
from dask_gemm_mp.backend.sums import Sums
from dask_gemm_mp.tile import Block, DenseTile, Span, parallel
from dask_gemm_mp.tile.devices import Array, Floats, Mask, is_column_major
from dask_gemm_mp.tile.formats import INT8, Format

#: Steps are joined up to this inner size. They then share their scales, and one pass over the sums.
_JOINED_DEPTH = 8192
#: An int32 sum takes this many terms from each of up to 6 pairs of slices: 6·2¹⁴·128² < 2³¹.
MOST_DEPTH = 2**14
#: A patch is no smaller than this for the sake of more threads, or of the diagonal.
_LEAST_PATCH_SIDE = 256


class Sliced(NamedTuple):
    """An operand whose entries are ``scales[line] * Σₚ slices[p] / 256ᵖ + offset``."""

    #: For each step, an int8 array indexed by slice, line and inner index.
    steps: list[Array]
    scales: Floats
    #: It is 0 unless both operands have one slice, and all scales are 1.
    offset: int = 0


class Lines:
    """The tiles that some steps use of one operand, turned so that its lines are rows."""

    def __init__(self, side: str, blocks: Sequence[Block], used: Sequence[Mask]) -> None:
        self.side = side
        self.blocks = blocks
        self.used = used
        self.span = blocks[0].region.rows
        #: The tiles, by their step and their position in its block.
        self.tiles: dict[tuple[int, int, int], DenseTile] = {
            (step, r, c): block.dense_tile((r, c))
            for step, (block, mask) in enumerate(zip(blocks, used, strict=True))
            for r, c in np.argwhere(mask).tolist()
        }

    def int8_scales(self) -> Floats | None:
        """Give each line's scale, if its tiles are int8 and share it. They are then a slice."""
        exponents: dict[int, int] = {}
        for (_, r, _), tile in self.tiles.items():
            if tile.format is not INT8 or exponents.setdefault(r, tile.exponent) != tile.exponent:
                return None
        by_tile = [exponents.get(r, 0) for r in range(len(self.span.tiles))]
        scales: Floats = np.ldexp(1.0, np.repeat(by_tile, self.span.sizes))
        return scales

    def measure(self) -> tuple[Floats, float]:
        """Give each line's largest magnitude, and the operand's *crest*: Σ peak² over Σ entry²."""
        peaks = np.zeros(self.span.length)
        lengths = np.zeros(self.span.length)
        squares = 0.0
        with meter.timed("convert", INT8.name):
            found = interface.current().int8.measure_rows(list(self.tiles.values()))
        for ((_, r, _), tile), (own_peaks, own_squares) in zip(
            self.tiles.items(), found, strict=True
        ):
            rows = self.span.packed(r)
            np.maximum(peaks[rows], own_peaks, out=peaks[rows])
            lengths[rows] += tile.shape[1]
            squares += own_squares.sum()
        return peaks, float(peaks**2 @ lengths / squares) if squares else 0.0

    def cut(self, count: int, scales: Floats, offset: int = 0) -> Sliced:
        """Cut the entries into `count` slices, the first of which counts `scales` times."""
        units = interface.current().int8
        factors = 256.0 ** (count - 1) / scales
        own = self.int8_scales()
        is_slice = count == 1 and not offset and own is not None and np.array_equal(scales, own)
        column_major = any(
            min(t.shape) > 1 and is_column_major(t.data) for t in self.tiles.values()
        )
        steps = []
        copied = set()
        for step, block in enumerate(self.blocks):
            whole = block.packed
            if is_slice and _is_int8(whole) and units.reads_in_place(whole):
                steps.append(whole[None])
            else:
                shape = (count, *block.region.shape)
                steps.append(units.new_slices(f"{self.side} slices {step}", shape, column_major))
                copied.add(step)
        cuts = []
        for (step, r, c), tile in self.tiles.items():
            if step in copied:
                rows, cols = self.blocks[step].region.packed((r, c))
                cuts.append(Cut(tile, factors[rows], offset, steps[step][:, rows, cols]))
        with meter.timed("convert", INT8.name):
            units.cut(cuts)
        return Sliced(steps, scales, offset)


def _is_int8(array: Array | None) -> TypeGuard[Array]:
    return array is not None and array.dtype == np.int8


def join_steps(steps: Sequence[Step]) -> Iterator[list[Step]]:
    """Yield runs of the steps that have products, each of about `_JOINED_DEPTH`."""
    run: list[Step] = []
    depth = 0
    for step in steps:
        a, _, mask = step
        if not mask.any():
            continue
        if run and depth + a.region.cols.length > _JOINED_DEPTH:
            yield run
            run = []
            depth = 0
        run.append(step)
        depth += a.region.cols.length
    if run:
        yield run


def lines_of(steps: Sequence[Step], symmetric: bool) -> tuple[Lines, Lines]:
    """Give the lines of A and of B. They are one object where B is Aᵀ, and is used alike."""
    left = Lines("a", [a for a, _, _ in steps], [np.asarray(mask.any(2)) for *_, mask in steps])
    used = [np.asarray(mask.any(0)).T for *_, mask in steps]
    if symmetric and all(map(np.array_equal, left.used, used)):
        return left, left
    return left, Lines("b", [b.T for _, b, _ in steps], used)


class _Run(NamedTuple):
    """Some inner indices that lie side by side in one step."""

    step: int
    start: int
    stop: int

    def of(self, operand: Sliced) -> Array:
        return operand.steps[self.step][:, :, self.start : self.stop]


class _Patch(NamedTuple):
    """A part of the result whose entries all take the same inner indices."""

    rows: slice
    cols: slice
    runs: tuple[_Run, ...]


def multiply(
    steps: Sequence[Step],
    left: Sliced,
    right: Sliced,
    levels: int,
    kernel: Kernel,
    sums: Sums,
    fmt: Format,
) -> None:
    """Add the products of `steps` to sums in `fmt`, from the slices with p + q < `levels`."""
    units = interface.current().int8
    region = sums.region
    mask = np.concatenate([mask for *_, mask in steps], axis=1)
    inner = [a.region.cols for a, _, _ in steps]
    places = sums.places(np.asarray(mask.any(1)), fmt, 0)
    slices = itertools.product(range(len(left.steps[0])), range(len(right.steps[0])))
    pairs = [(p, q) for p, q in slices if p + q < levels]

    @functools.cache
    def sum_lines(of_left: bool, run: _Run) -> Array:
        sums: Array = run.of(left if of_left else right)[0].sum(1, dtype=np.int64)
        return sums

    def add_offsets(out: Array, rows: slice, cols: slice, runs: Sequence[_Run]) -> None:
        """Add the last three terms of (a + s)·(b + t) = a·b + t·Σa + s·Σb + s·t·depth."""
        depth = sum(run.stop - run.start for run in runs)
        by_row = functools.reduce(operator.add, (sum_lines(True, run)[rows] for run in runs))
        by_col = functools.reduce(operator.add, (sum_lines(False, run)[cols] for run in runs))
        out += (by_row[:, None] + left.offset * depth) * right.offset
        out += by_col * left.offset

    def multiply_patch(patch: _Patch) -> None:
        rows, cols, all_runs = patch
        totals = units.new_sums((levels, rows.stop - rows.start, cols.stop - cols.start))
        for runs in _within_int32(all_runs):
            started = set()
            with meter.timed("kernel", kernel.format.name):
                for run, (p, q) in itertools.product(runs, pairs):
                    a, b = run.of(left)[p, rows], run.of(right)[q, cols]
                    kernel.gemm(a, b, totals[p + q], p + q in started)
                    started.add(p + q)
            with meter.timed("convert", "result"):
                if left.offset or right.offset:
                    add_offsets(totals[0], rows, cols, runs)
                additions = [
                    Addition(
                        places[r, c][i.in_tile, j.in_tile],
                        totals[:, i.in_patch, j.in_patch],
                        left.scales[rows][i.in_patch],
                        right.scales[cols][j.in_patch],
                    )
                    for r, i in _overlaps(region.rows, rows)
                    for c, j in _overlaps(region.cols, cols)
                ]
                units.add(additions)

    threads = parallel.current.get().number
    side = units.PATCH_SIDE
    if threads > 1:
        side = min(
            side, max(math.isqrt(math.prod(region.shape) // (4 * threads)), _LEAST_PATCH_SIDE)
        )
    volume = int(
        np.einsum(
            "ilj,i,l,j",
            mask,
            region.rows.sizes,
            [size for span in inner for size in span.sizes],
            region.cols.sizes,
        )
    )
    parallel.each(multiply_patch, _list_patches(mask, inner, sums, side), entries=volume / 64)
    meter.count("flops", kernel.format.name, 2 * volume)


def _list_patches(mask: Mask, inner: Sequence[Span], sums: Sums, side: int) -> list[_Patch]:
    """Cut the tiles that get products into patches of at most `side`, which share no entry."""
    by_pattern: dict[bytes, Mask] = defaultdict(lambda: np.zeros(sums.region.numblocks, bool))
    for r, c in np.argwhere(mask.any(1)).tolist():
        by_pattern[mask[r, :, c].tobytes()][r, c] = True
    patches: list[_Patch] = []
    for pattern, tiles in by_pattern.items():
        runs = tuple(_find_runs(np.frombuffer(pattern, bool), inner))
        for r0, r1, _, _, c0, c1 in cover(tiles[:, None, :]):
            all_rows = sums.region.rows.packed(r0, r1)
            all_cols = sums.region.cols.packed(c0, c1)
            for rows, cols in itertools.product(_split(all_rows, side), _split(all_cols, side)):
                if sums.symmetric and cols.start < rows.stop:
                    patches += _keep_upper_triangle(_Patch(rows, cols, runs), side)
                else:
                    patches.append(_Patch(rows, cols, runs))
    return patches


def _keep_upper_triangle(patch: _Patch, side: int) -> Iterator[_Patch]:
    """Cut a patch into strips of rows, each of which begins at the diagonal."""
    for rows in _split(patch.rows, max(side // 4, 1)):
        start = max(patch.cols.start, rows.start)
        if start < patch.cols.stop:
            yield _Patch(rows, slice(start, patch.cols.stop), patch.runs)


def _find_runs(pattern: Mask, inner: Sequence[Span]) -> Iterator[_Run]:
    """Yield the runs of the inner tiles that `pattern` marks, which covers all steps."""
    ends = np.cumsum([len(span.tiles) for span in inner])
    for step, (span, own) in enumerate(zip(inner, np.split(pattern, ends[:-1]), strict=True)):
        edges = np.flatnonzero(np.diff(own, prepend=False, append=False)).tolist()
        for first, stop in zip(edges[::2], edges[1::2], strict=True):
            for part in _split(span.packed(first, stop), MOST_DEPTH):
                yield _Run(step, part.start, part.stop)


def _within_int32(runs: Sequence[_Run]) -> Iterator[list[_Run]]:
    """Group `runs` so that no group is deeper than an int32 sum can take."""
    group: list[_Run] = []
    depth = 0
    for run in runs:
        if depth + run.stop - run.start > MOST_DEPTH:
            yield group
            group = []
            depth = 0
        group.append(run)
        depth += run.stop - run.start
    if group:
        yield group


def _split(whole: slice, most: int) -> list[slice]:
    """Cut a range into nearly equal parts of at most `most`, at multiples of 64 where it can."""
    length = whole.stop - whole.start
    if length <= 0:
        return []
    even = math.ceil(length / math.ceil(length / most))
    step = min(64 * math.ceil(even / 64), most)
    return [slice(at, min(at + step, whole.stop)) for at in range(whole.start, whole.stop, step)]


class _Overlap(NamedTuple):
    in_tile: slice
    in_patch: slice


def _overlaps(span: Span, patch: slice) -> Iterator[tuple[int, _Overlap]]:
    """Yield the position of each tile that meets `patch`, and where their common entries lie."""
    for position, (start, stop) in enumerate(itertools.pairwise(span.offsets)):
        low = max(start, patch.start)
        high = min(stop, patch.stop)
        if low < high:
            in_patch = slice(low - patch.start, high - patch.start)
            yield position, _Overlap(slice(low - start, high - start), in_patch)
