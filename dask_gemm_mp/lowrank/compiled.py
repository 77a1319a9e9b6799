"""Loops that encode or decode a factored tile, or that multiply it by a few vectors.

BLAS would spend most of its time copying such thin operands. Like `tile.compiled`, this module
needs Numba and is imported on first use.

`data` is that of a `LowRankTile`, and `doubles`, `singles` and `halves` count its directions in
float64, float32 and float16. The rest are in float8. These are separate arguments because Numba is
slow to dispatch on tuples.
"""

from __future__ import annotations

import numpy as np

from dask_gemm_mp.tile.compiled import (
    NO_FIELDS,
    Fields,
    add_rows,
    compile_loop,
    dot_rows,
    dot_rows_by_fours,
    fields_of,
    read_entry,
)
from dask_gemm_mp.tile.devices import Array, Floats
from dask_gemm_mp.tile.factored import LIFTS
from dask_gemm_mp.tile.formats import E4M3, FLOAT16

_HALF_FIELDS, _HALF_BIAS = fields_of(FLOAT16)
_QUARTER_FIELDS, _QUARTER_BIAS = fields_of(E4M3)
_HALF_LIFT = LIFTS[FLOAT16]
_QUARTER_LIFT = LIFTS[E4M3]
#: `read_entry` must be multiplied by these to give an entry of a direction in float16 or float8.
_HALF_SCALE = 2.0**_HALF_BIAS / _HALF_LIFT
_QUARTER_SCALE = 2.0**_QUARTER_BIAS / _QUARTER_LIFT


@compile_loop
def _split_by_format(
    data: Array, width: int, doubles: int, singles: int, halves: int
) -> tuple[Array, Array, Array, Array]:
    """View `data` as the entries in each format, for directions of `width` entries."""
    start32 = 8 * width * doubles
    start16 = start32 + 4 * width * singles
    start8 = start16 + 2 * width * halves
    return (
        data[:start32].view(np.float64),
        data[start32:start16].view(np.float32),
        data[start16:start8].view(np.uint16),
        data[start8:],
    )


@compile_loop
def _decode(entries: Array, fields: Fields, scale: float, out: Array) -> None:
    """Write as many of the 1-D `entries` as `out` has room for."""
    row = entries.reshape(1, len(entries))
    for n in range(min(len(entries), len(out))):
        out[n] = read_entry(row, fields, 0, n) * scale


@compile_loop
def decode_directions(data: Array, doubles: int, singles: int, halves: int, out: Array) -> None:
    """Write the leading directions of a `LowRankTile` to the rows of a contiguous `out`."""
    in64, in32, in16, in8 = _split_by_format(data, out.shape[1], doubles, singles, halves)
    flat = out.reshape(-1)
    start32 = len(in64)
    start16 = start32 + len(in32)
    start8 = start16 + len(in16)
    _decode(in64, NO_FIELDS, 1.0, flat)
    _decode(in32, NO_FIELDS, 1.0, flat[start32:])
    _decode(in16, _HALF_FIELDS, _HALF_SCALE, flat[start16:])
    _decode(in8, _QUARTER_FIELDS, _QUARTER_SCALE, flat[start8:])


@compile_loop
def _round_to_bits(values: Array, lift: float, digits: int, least: int, out: Array) -> None:
    """Round ``values * lift`` to float32, and then as `bits.encode` does, to the bits in `out`.

    The format has `digits` bits of fraction, and `least` is float32's field for its least exponent.
    """
    dropped = np.uint32(23 - digits)
    sign_shift = np.uint32(8 * out.itemsize - 1)
    floor = np.uint32(least << 23)
    for n in range(len(out)):
        value = np.float32(values[n] * lift)
        pattern = value.view(np.uint32)
        power = np.uint32(max(np.uint32(pattern & np.uint32(0x7F80_0000)), floor))
        magic = np.uint32(power + (dropped << np.uint32(23)))
        total = np.float32(abs(value) + magic.view(np.float32))
        significand = np.uint32(total.view(np.uint32) - magic)
        exponent = np.uint32(np.uint32(power - floor) >> dropped)
        sign = np.uint32(np.uint32(pattern >> np.uint32(31)) << sign_shift)
        out[n] = np.uint32(significand + exponent) | sign


@compile_loop
def encode_directions(rows: Array, doubles: int, singles: int, halves: int, data: Array) -> None:
    """Write as many of the contiguous float64 `rows` as it has room for to a tile's `data`."""
    in64, in32, in16, in8 = _split_by_format(data, rows.shape[1], doubles, singles, halves)
    flat = rows.reshape(-1)
    start32 = len(in64)
    start16 = start32 + len(in32)
    start8 = start16 + len(in16)
    _copy(flat, in64)
    _copy(flat[start32:], in32)
    _round_to_bits(flat[start16:], _HALF_LIFT, 10, 127 - 14, in16)
    _round_to_bits(flat[start8:], _QUARTER_LIFT, 3, 127 - 6, in8)


@compile_loop
def _copy(values: Array, out: Array) -> None:
    for n in range(len(out)):
        out[n] = values[n]


@compile_loop
def _add_directions(
    rows: Array, fields: Fields, weights: Floats, scale: float, flip: bool, x: Floats, out: Floats
) -> None:
    """``out += scale²·Σₚ weights[p]·uₚ·(vₚ·x)`` for `rows` [uₚ, vₚ], or [vₚ, uₚ] if `flip`."""
    rows = rows.reshape(len(weights), len(out) + len(x))
    u = rows[:, len(x) :] if flip else rows[:, : len(out)]
    v = rows[:, : len(x)] if flip else rows[:, len(out) :]
    inner = np.zeros(len(weights))
    dot_rows(v, fields, x, inner)
    for p in range(len(weights)):
        inner[p] = inner[p] * scale * weights[p] * scale
    add_rows(u, fields, inner, out)


@compile_loop
def multiply_vector(
    data: Array,
    weights: Floats,
    doubles: int,
    singles: int,
    halves: int,
    exponent: int,
    flip: bool,
    x: Floats,
    out: Floats,
) -> bool:
    """Add 2**exponent times the factors times `x` to `out`, and say whether their scales allow it.

    Narrow entries are read too small by up to 2**120, so `x` and the weights must be far from both
    ends of float64's range.
    """
    weights = weights * 2.0 ** float(exponent)
    size = 0.0
    for n in range(len(x)):
        size += abs(x[n])
    if not (size == 0 or 2.0**-300 < size < 2.0**300):
        return False
    if not 2.0**-400 < abs(weights[0]) < 2.0**400:
        return False
    in64, in32, in16, in8 = _split_by_format(data, len(out) + len(x), doubles, singles, halves)
    start32 = doubles
    start16 = start32 + singles
    start8 = start16 + halves
    _add_directions(in64, NO_FIELDS, weights[:start32], 1.0, flip, x, out)
    _add_directions(in32, NO_FIELDS, weights[start32:start16], 1.0, flip, x, out)
    _add_directions(in16, _HALF_FIELDS, weights[start16:start8], _HALF_SCALE, flip, x, out)
    _add_directions(in8, _QUARTER_FIELDS, weights[start8:], _QUARTER_SCALE, flip, x, out)
    return True


@compile_loop
def _add_rows_by_fours(u: Floats, x: Floats, out: Floats) -> None:
    """``out += x.T @ u``, where 4 divides the rows of `u` and 2 those of `out`."""
    for p in range(0, len(u), 4):
        for c in range(0, len(out), 2):
            a0, a1, a2, a3 = x[p, c], x[p + 1, c], x[p + 2, c], x[p + 3, c]
            b0, b1, b2, b3 = x[p, c + 1], x[p + 1, c + 1], x[p + 2, c + 1], x[p + 3, c + 1]
            first, second = out[c], out[c + 1]
            for j in range(len(first)):
                e0, e1 = read_entry(u, NO_FIELDS, p, j), read_entry(u, NO_FIELDS, p + 1, j)
                e2, e3 = read_entry(u, NO_FIELDS, p + 2, j), read_entry(u, NO_FIELDS, p + 3, j)
                first[j] += e0 * a0 + e1 * a1 + e2 * a2 + e3 * a3
                second[j] += e0 * b0 + e1 * b1 + e2 * b2 + e3 * b3


@compile_loop
def multiply_vectors(
    data: Array,
    weights: Floats,
    doubles: int,
    singles: int,
    halves: int,
    scale: float,
    flip: bool,
    x: Floats,
    out: Floats,
    rows: Floats,
) -> None:
    """``out += scale · x @ tile.T`` for a `LowRankTile`, where 4 divides the rows of `x`.

    `rows` has room for the directions, and for up to three more that make their number divide by 4.
    """
    rank = len(weights)
    height = out.shape[1]
    width = x.shape[1]
    decode_directions(data, doubles, singles, halves, rows[:rank])
    for p in range(rank, len(rows)):
        for j in range(height + width):
            rows[p, j] = 0.0
    u = rows[:, width:] if flip else rows[:, :height]
    v = rows[:, :width] if flip else rows[:, height:]
    inner = np.empty((len(rows), len(x)))
    dot_rows_by_fours(v, NO_FIELDS, x, inner)
    for p in range(rank):
        for c in range(len(x)):
            inner[p, c] = inner[p, c] * weights[p] * scale
    _add_rows_by_fours(u, inner, out)
