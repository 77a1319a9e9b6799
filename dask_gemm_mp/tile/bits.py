"""The 16- and 8-bit formats as unsigned integers, to and from float32."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator

import ml_dtypes
import numpy as np

from dask_gemm_mp.tile import gpu
from dask_gemm_mp.tile.devices import Array, device_of, is_column_major, move
from dask_gemm_mp.tile.formats import BFLOAT16, FLOAT32, Format
from dask_gemm_mp.tile.memory import temporary

_STRIP_ENTRIES = 65536


def strips(array: Array) -> Iterator[slice]:
    """Runs of rows whose temporaries stay in a CPU's cache. A GPU takes all rows at once."""
    height, width = array.shape
    step = max(1, _STRIP_ENTRIES // max(width, 1) if device_of(array) == "cpu" else height)
    return (slice(start, start + step) for start in range(0, height, step))


@functools.cache
def value_table(fmt: Format, device: str = "cpu") -> Array:
    """The float32 value of every bit pattern of `fmt`."""
    patterns = np.arange(256**fmt.itemsize).astype(fmt.carrier)
    with np.errstate(invalid="ignore"):
        return move(patterns.view(fmt.dtype).astype(np.float32), device)


def decode(bits: Array, fmt: Format, out: Array, shift: int = 0, finite: bool = False) -> None:
    """Write the values of `bits`, times 2**shift, to the float32 array `out` on the host.

    Shifting bits is several times faster than the casts of NumPy and ml_dtypes. It serves bfloat16
    always, and the other formats if the values are known to be `finite`; the rest use a table.
    """
    if is_column_major(bits):
        bits, out = bits.T, out.T
    info = ml_dtypes.finfo(fmt.dtype)
    rebias = 126 + int(info.minexp)
    # Moved to float32's fields, a value is off by the difference of the biases.
    by_fields = fmt is BFLOAT16 or (finite and rebias + shift <= 127)
    factor = np.float32(2.0 ** (shift + rebias if by_fields else shift))
    for rows in strips(bits):
        if by_fields:
            fields = temporary("strip", bits[rows], np.int32)
            fields[...] = bits[rows].view(f"i{fmt.itemsize}")
            fields <<= 23 - int(info.nmant)
            if fmt is not BFLOAT16:  # Of the copies of the sign bit, keep the first.
                fields &= -(2**31) | (2 ** (23 + int(info.nexp)) - 1)
            values = fields.view(np.float32)
        else:
            values = value_table(fmt).take(bits[rows])
        np.multiply(values, factor, out=out[rows])


def encode(values: Array, fmt: Format, out: Array, finite: bool = False) -> None:
    """Round float32 `values`, whose finite entries are in range, to the bits of `fmt`.

    If they are known to be `finite`, a way is taken that is several times faster than a cast.
    """
    if device_of(values) == "gpu":
        gpu.write([gpu.Target(out, fmt, [gpu.Term(values, FLOAT32)])])
    elif finite and fmt is not BFLOAT16:
        values, out = (values.T, out.T) if is_column_major(values) else (values, out)
        for rows in strips(values):
            out[rows] = _encode_by_adding(values[rows], fmt)
    else:
        np.copyto(out.view(fmt.dtype), values, casting="unsafe")


def rounded(values: Array, fmt: Format, scale: float = 1.0) -> Array:
    """What is left of finite float32 `values` if `encode` gets them times `scale`, a power of two.

    It is several times faster than encoding and decoding them.
    """
    if fmt is FLOAT32:
        return values
    info = ml_dtypes.finfo(fmt.dtype)
    least = 127 + int(info.minexp) - round(math.log2(scale))
    power = np.maximum(values.view(np.uint32) & np.uint32(0x7F80_0000), np.uint32(least << 23))
    # One and a half times the power keeps the sum between the same powers, for either sign.
    power += np.uint32((23 - int(info.nmant) << 23) + (1 << 22))
    sums = values + power.view(np.float32)
    sums -= power.view(np.float32)
    return sums


def _encode_by_adding(values: Array, fmt: Format) -> Array:
    """Adding a power of two whose last bit is that of `fmt` rounds a value to it, ties to even."""
    info, patterns = ml_dtypes.finfo(fmt.dtype), values.view(np.uint32)
    least, dropped = 127 + int(info.minexp), 23 - int(info.nmant)
    power = np.bitwise_and(patterns, 0x7F80_0000, out=temporary("power", values, np.uint32))
    np.maximum(power, least << 23, out=power)
    power += dropped << 23
    sums = np.abs(values, out=temporary("strip", values, np.float32))
    sums += power.view(np.float32)
    # What is left is the significand. Its leading one, or a carry, adds to the exponent's field.
    result = sums.view(np.uint32)
    result -= power
    power -= (least + dropped) << 23
    power >>= dropped
    result += power
    np.right_shift(patterns, 31, out=power)
    power <<= 8 * fmt.itemsize - 1
    result |= power
    return result
