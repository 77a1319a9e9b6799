"""The passes of this folder as compiled loops. This module needs Numba.

Each loop has a reference in NumPy, in the module that calls it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from dask_gemm_mp.backend.cpu.int8_loops import flatten
from dask_gemm_mp.pairs.dots import LANES
from dask_gemm_mp.tile.compiled import compile_loop
from dask_gemm_mp.tile.devices import Array, Floats

#: The scales, shifts, errors and norms of some rows. See `estimates.Terms`.
_Terms = tuple[Floats, Floats, Floats, Floats]

_LARGEST_KEY = 2**63 - 1

_exact_loop = functools.partial(compile_loop, fastmath=False)
_fused_loop = functools.partial(compile_loop, fastmath={"contract"})
_intrinsic: Callable[[Callable[..., Any]], Callable[..., Any]] = intrinsic


def _read_only(array: Array) -> Array:
    """Numba would compile a loop twice, for arrays that can be written and for those that can't."""
    view = array.view()
    view.flags.writeable = False
    return view


@_intrinsic
def _sum_lanes(_: Any, x: Any, y: Any, count: Any) -> Any:
    """Add up the products of the first ``count * LANES`` entries, in the order of `dots`."""
    lanes = ir.VectorType(ir.DoubleType(), LANES)

    def generate(context: Any, build: Any, signature: Any, values: Any) -> Any:
        def load(position: int, index: Any) -> Any:
            kind = signature.args[position]
            data = context.make_array(kind)(context, build, values[position]).data
            vector = ir.VectorType(context.get_data_type(kind.dtype), LANES)
            entries = build.gep(build.bitcast(data, vector.as_pointer()), [index])
            widen = build.sitofp if isinstance(kind.dtype, numba.types.Integer) else build.fpext
            return widen(build.load(entries, align=1), lanes)

        def pick(vector: Any, start: int, length: int) -> Any:
            positions = list(range(start, start + length))
            mask = ir.Constant(ir.VectorType(ir.IntType(32), length), positions)
            return build.shuffle_vector(vector, vector, mask)

        helpers: Any = cgutils
        total = helpers.alloca_once_value(build, ir.Constant(lanes, [0.0] * LANES))
        with helpers.for_range(build, values[2]) as loop:
            products = build.fmul(load(0, loop.index), load(1, loop.index))
            build.store(build.fadd(build.load(total), products), total)
        sums = build.load(total)
        while half := sums.type.count // 2:
            sums = build.fadd(pick(sums, 0, half), pick(sums, half, half))
        return build.extract_element(sums, ir.IntType(32)(0))

    return numba.float64(x, y, numba.intp), generate


@_exact_loop
def _dot_pairs(x: Array, y: Array, rows: Array, cols: Array, out: Floats) -> None:
    depth = x.shape[1]
    for n in range(len(out)):
        a, b = x[rows[n]], y[cols[n]]
        total = _sum_lanes(a, b, depth // LANES)
        for k in range(depth - depth % LANES, depth):
            total += np.float64(a[k]) * np.float64(b[k])
        out[n] = total


def dot_pairs(x: Array, y: Array, rows: Array, cols: Array, out: Floats) -> None:
    """See `dots.dot_pairs`."""
    _dot_pairs(_read_only(x), _read_only(y), rows, cols, out)


@compile_loop
def _round_rows(values: Array, scales: Floats, digits: Array, squares: Floats) -> None:
    for i in range(len(values)):
        row, out = values[i], digits[i]
        scale = scales[i]
        factor = 1 / scale
        total = 0.0
        for j in range(len(row)):
            digit = np.rint(row[j] * factor)
            out[j] = np.int32(digit)
            error = row[j] - digit * scale
            total += error * error
        squares[i] = total


def round_rows(values: Array, scales: Floats, digits: Array, squares: Floats) -> None:
    """See `rows._round_rows`."""
    _round_rows(_read_only(values), scales, digits, squares)


@_fused_loop
def _scan(
    sums: Array,
    pitch: int,
    left: _Terms,
    right: _Terms,
    floors: tuple[Floats, Floats],
    absolute: bool,
    diagonal: bool,
    out: tuple[Array, Array, Floats, Floats],
) -> int:
    scales, shifts, errors, norms = right
    row_floors, col_floors = floors
    rows, cols, lowers, uppers = out
    width = len(scales)
    # A first loop, which is vectorised, flags the survivors. A second skips 8 flags at a time.
    words = np.zeros(width // 8 + 1, np.uint64)
    flags = words.view(np.uint8)
    busy = np.empty(len(words), np.uint32)
    found = np.empty(width + 8, np.uint32)
    count = 0
    for i in range(len(row_floors)):
        row = sums[i * pitch : i * pitch + width]
        scale, shift, error, norm = left[0][i], left[1][i], left[2][i], left[3][i]
        floor = row_floors[i]
        for j in range(width):
            estimate = row[j] * scales[j] * scale - shift * shifts[j]
            score = abs(estimate) if absolute else estimate
            least = floor if floor < col_floors[j] else col_floors[j]
            flags[j] = not score + error * norms[j] + norm * errors[j] < least
        if diagonal:
            flags[: i + 1] = 0
        # Survivors fall at random, so these two loops have no branch to mispredict.
        busy_count = found_count = np.uint64(0)
        for w in range(len(words)):
            busy[busy_count] = w
            busy_count += np.uint64(words[w] != 0)
        for b in range(busy_count):
            for k in range(8):
                at = np.uint32(8 * busy[b] + k)
                found[found_count] = at
                found_count += flags[at]
        if count + np.int64(found_count) > len(rows):
            return -1
        for n in range(found_count):
            at = found[n]
            estimate = row[at] * scales[at] * scale - shift * shifts[at]
            score = abs(estimate) if absolute else estimate
            bound = error * norms[at] + norm * errors[at]
            rows[count] = i
            cols[count] = at
            lowers[count] = score - bound
            uppers[count] = score + bound
            count += 1
    return count


def scan(sums: Array, left: _Terms, right: _Terms, *others: Any) -> int:
    """See `screen.find_survivors`. It gives their number, or -1 if they do not fit."""
    flat, (pitch, _) = flatten(sums)
    count: int = _scan(flat, pitch, tuple(left), tuple(right), *others)
    return count


@_fused_loop
def _fold(
    sums: Array,
    pitch: int,
    left: _Terms,
    right: _Terms,
    absolute: bool,
    diagonal: bool,
    across: Floats,
    down: Floats,
) -> None:
    scales, shifts, errors, norms = right
    width = len(scales)
    groups = len(down)
    lowers = np.empty(width)
    for i in range(len(across)):
        row = sums[i * pitch : i * pitch + width]
        scale, shift, error, norm = left[0][i], left[1][i], left[2][i], left[3][i]
        for j in range(width):
            estimate = row[j] * scales[j] * scale - shift * shifts[j]
            score = abs(estimate) if absolute else estimate
            lowers[j] = score - error * norms[j] - norm * errors[j]
        if diagonal:
            lowers[i] = -np.inf
        best = down[i % groups]
        for j in range(width):
            best[j] = lowers[j] if lowers[j] > best[j] else best[j]
        best = across[i]
        for start in range(0, width, groups):
            part = lowers[start : start + groups]
            for j in range(len(part)):
                best[j] = part[j] if part[j] > best[j] else best[j]


def fold(sums: Array, left: _Terms, right: _Terms, *others: Any) -> None:
    """See `screen.fold_lower_bounds`."""
    flat, (pitch, _) = flatten(sums)
    _fold(flat, pitch, tuple(left), tuple(right), *others)


@_exact_loop
def _flip_negative(bits: int) -> int:
    """Map the bits of floats to integers of the same order, or those back to the bits."""
    return bits ^ ((bits >> 63) & _LARGEST_KEY)


@_exact_loop
def offer(
    floors: Floats, best: Floats, top: int, rows: Array, cols: Array, first: int, scores: Floats
) -> None:
    """See `floors.Floors.offer`."""
    groups = best.shape[1]
    bits, floor_bits = best.view(np.int64), floors.view(np.int64)
    for n in range(len(rows)):
        floor = floors[rows[n]]
        if not scores[n] > floor:
            continue
        row = rows[n]
        group = (first + cols[n]) % groups
        before = best[row, group]
        best[row, group] = max(before, scores[n])
        if before > floor:
            continue
        # Fewer than `top` groups were above the floor, so at most `top` are now. A minimum is
        # vectorised only for integers, so the scores are turned into integers of the same order.
        count = 0
        least = _LARGEST_KEY
        for g in range(groups):
            is_above = best[row, g] > floor
            count += is_above
            least = min(least, _flip_negative(bits[row, g]) if is_above else _LARGEST_KEY)
        if count >= top:
            floor_bits[row] = _flip_negative(least)
