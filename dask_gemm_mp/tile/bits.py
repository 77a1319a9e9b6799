"""The NumPy code behind the formats' `encode` and `decode`: narrow floats, and exact scaling."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

import ml_dtypes
import numpy as np

from dask_gemm_mp.tile.devices import Array, device_of, is_column_major, library_of
from dask_gemm_mp.tile.memory import temporary

if TYPE_CHECKING:  # That module imports this one.
    from dask_gemm_mp.tile.formats import Format

#: The temporaries for this many entries stay in a CPU's cache.
_STRIP_ENTRIES = 65536

# A float32 is a sign bit, 8 bits of exponent with a bias of 127, and 23 bits of fraction.
_BIAS = 127
_EXPONENT_BITS = 8
_FRACTION_BITS = 23
_EXPONENT_FIELD = 0x7F80_0000


def strips(array: Array) -> Iterator[slice]:
    """Yield runs of rows whose temporaries stay in a CPU's cache. A GPU takes all rows at once."""
    height, width = array.shape
    rows = _STRIP_ENTRIES // max(width, 1) if device_of(array) == "cpu" else height
    step = max(1, rows)
    return (slice(start, start + step) for start in range(0, height, step))


def scale_into(out: Array, values: Array, exponent: int) -> None:
    """Write ``values * 2**exponent`` to `out`, for any exponent. ldexp is several times slower."""
    xp = library_of(out)
    if not exponent:
        if out is not values:
            xp.copyto(out, values, casting="same_kind")
        return
    wide = np.promote_types(out.dtype, values.dtype)
    limit = 1000 if wide == np.float64 else 120
    while abs(exponent) > limit:
        # The largest step comes last, so that only it can round to a subnormal number.
        step = int(math.copysign(abs(exponent) % limit or limit, exponent))
        values = xp.multiply(values, wide.type(2.0**step), dtype=wide)
        exponent -= step
    xp.multiply(values, wide.type(2.0**exponent), out=out, dtype=wide, casting="same_kind")


@functools.cache
def value_table(fmt: Format) -> Array:
    """Return the float32 value of every bit pattern of `fmt`."""
    patterns = np.arange(256**fmt.itemsize).astype(fmt.carrier)
    with np.errstate(invalid="ignore"):
        table: Array = patterns.view(fmt.dtype).astype(np.float32)
    return table


def decode(bits: Array, fmt: Format, out: Array, shift: int = 0, finite: bool = False) -> None:
    """Write the values of `bits`, times 2**shift, to the float32 array `out` on the host.

    Shifting bits is several times faster than the casts of NumPy and ml_dtypes. It serves bfloat16
    always, and the other formats if the values are known to be `finite`; the rest use a table.
    """
    if is_column_major(bits):
        bits, out = bits.T, out.T
    info = ml_dtypes.finfo(fmt.dtype)
    # With its bits moved to float32's fields, a value is off by the difference of the biases.
    bias_difference = _BIAS - 1 + int(info.minexp)
    is_bfloat = info.nexp == _EXPONENT_BITS
    by_fields = is_bfloat or (finite and bias_difference + shift <= _BIAS)
    factor = np.float32(2.0 ** (shift + bias_difference if by_fields else shift))
    for rows in strips(bits):
        if by_fields:
            fields = temporary("strip", bits[rows], np.int32)
            fields[...] = bits[rows].view(f"i{fmt.itemsize}")
            fields <<= _FRACTION_BITS - int(info.nmant)
            if not is_bfloat:
                # Widening has copied the sign into the upper bits. Keep only the first copy.
                fields &= -(2**31) | (2 ** (_FRACTION_BITS + int(info.nexp)) - 1)
            values = fields.view(np.float32)
        else:
            values = value_table(fmt).take(bits[rows])
        np.multiply(values, factor, out=out[rows])


def encode(values: Array, fmt: Format, out: Array, finite: bool = False) -> None:
    """Round float32 `values`, whose finite entries are in range, to `fmt` on the host.

    If they are known to be `finite`, this rounds by adding, several times faster than a cast.
    """
    if finite and ml_dtypes.finfo(fmt.dtype).nexp < _EXPONENT_BITS:
        if is_column_major(values):
            values, out = values.T, out.T
        for rows in strips(values):
            out[rows] = _encode_by_adding(values[rows], fmt)
    else:
        np.copyto(out.view(fmt.dtype), values, casting="unsafe")


def rounded(values: Array, fmt: Format, scale: float = 1.0) -> Array:
    """Round finite float32 `values` as storing ``values * scale`` in `fmt` would round them.

    `scale` is a power of two. This is several times faster than encoding and decoding.
    """
    if fmt.is_native:
        return values
    info = ml_dtypes.finfo(fmt.dtype)
    dropped_bits = _FRACTION_BITS - int(info.nmant)
    least_exponent = _BIAS + int(info.minexp) - round(math.log2(scale))
    exponents = values.view(np.uint32) & np.uint32(_EXPONENT_FIELD)
    power = np.maximum(exponents, np.uint32(least_exponent << _FRACTION_BITS))
    # One and a half times the power keeps the sum between the same powers, for either sign.
    power += np.uint32((dropped_bits << _FRACTION_BITS) + (1 << (_FRACTION_BITS - 1)))
    sums: Array = values + power.view(np.float32)
    sums -= power.view(np.float32)
    return sums


def _encode_by_adding(values: Array, fmt: Format) -> Array:
    """Return the bits of finite float32 `values` in `fmt`, as uint32.

    Adding a power of two whose last bit is worth that of `fmt` rounds a value to it, ties to even.
    """
    info = ml_dtypes.finfo(fmt.dtype)
    patterns = values.view(np.uint32)
    least_exponent = _BIAS + int(info.minexp)
    dropped_bits = _FRACTION_BITS - int(info.nmant)

    # Find each value's power of two. Subnormal numbers share that of the smallest normal one.
    power = np.bitwise_and(patterns, _EXPONENT_FIELD, out=temporary("power", values, np.uint32))
    np.maximum(power, least_exponent << _FRACTION_BITS, out=power)
    power += dropped_bits << _FRACTION_BITS

    # Add it as a float and subtract it as an integer, which leaves the rounded significand.
    sums = np.abs(values, out=temporary("strip", values, np.float32))
    sums += power.view(np.float32)
    result: Array = sums.view(np.uint32)
    result -= power

    # Add the exponent's field, which the significand's leading one, or a carry, then raises.
    power -= (least_exponent + dropped_bits) << _FRACTION_BITS
    power >>= dropped_bits
    result += power

    signs = np.right_shift(patterns, 31, out=power)
    signs <<= 8 * fmt.itemsize - 1
    result |= signs
    return result
