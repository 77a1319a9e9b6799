"""The number formats, one table row each.

Maps and plans hold formats as ``uint8`` codes, which index `FORMATS` and the tables below it.
"""

from __future__ import annotations

import abc
import functools
import math
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from dask_gemm_mp.tile import bits
from dask_gemm_mp.tile.devices import Array
from dask_gemm_mp.tile.memory import temporary

Codes = NDArray[np.uint8]


@dataclass(frozen=True, eq=False)
class Format(abc.ABC):
    """A format that tiles are stored or multiplied in. Its methods take arrays on the host."""

    code: int
    name: str
    letter: str  #: Its letter in a mix such as "80D:20S".
    short: str  #: Its name in task names.
    dtype: np.dtype[Any]
    digits: int  #: Bits of the significand, the hidden one included and the sign not.
    colour: str  #: From the Okabe-Ito palette, which colour-blind readers can tell apart.
    aliases: tuple[str, ...] = ()

    @functools.cached_property
    def itemsize(self) -> int:
        return self.dtype.itemsize if self.digits else 0

    @property
    def roundoff(self) -> float:
        """The largest relative error of rounding to this format."""
        return 2.0**-self.digits

    @functools.cached_property
    def carrier(self) -> np.dtype[Any]:
        """The dtype of a tile's data. Narrow formats are bits: Dask and CuPy lack most of them."""
        if self.dtype.itemsize >= 4 or self.dtype.kind == "i":
            return self.dtype
        return np.dtype(f"u{self.dtype.itemsize}")

    @functools.cached_property
    def is_native(self) -> bool:
        """Whether a tile's data has this format's own dtype, so that NumPy computes with it."""
        return self.carrier == self.dtype

    @property
    @abc.abstractmethod
    def largest(self) -> float:
        """The largest finite value."""

    @functools.cached_property
    def max_exponent(self) -> int:
        """The least e for which `largest` is below 2**e."""
        return math.frexp(self.largest)[1]

    @property
    @abc.abstractmethod
    def largest_magnitude(self) -> int:
        """The most that `write_magnitudes` gives for a finite value."""

    @abc.abstractmethod
    def write_magnitudes(self, data: Array, out: Array) -> None:
        """Write the bits of ``abs(data)`` to unsigned `out`. They order as the magnitudes do."""

    @abc.abstractmethod
    def encode(self, values: Array, out: Array, finite: bool = False) -> None:
        """Round `values` to nearest, ties to even, and write them to `out` as a tile's data.

        Their finite entries must be in range. A float of 8 or 16 bits takes only float32 values,
        and is faster if they are known to be `finite`.
        """

    def decode(self, data: Array, out: Array, shift: int = 0, finite: bool = False) -> None:
        """Write the values of a tile's `data`, times 2**shift, to float32 or float64 `out`."""
        if self.is_native:
            bits.scale_into(out, data, shift)
        elif out.dtype == np.float32 and abs(shift) <= 120:
            bits.decode(data, self, out, shift, finite)
        else:
            single = temporary("decode", data, np.float32)
            bits.decode(data, self, single, 0, finite)
            bits.scale_into(out, single, shift)

    @abc.abstractmethod
    def error_bound(self, entries: Any, flushed: float) -> Any:
        """Bound ‖rounded − tile‖ / ‖tile‖ for a tile of so many `entries`, at its best scale.

        Entries below `flushed` times the largest may have become zero.
        """

    def __reduce__(self) -> tuple[Any, ...]:
        return _by_code, (self.code,)

    def __repr__(self) -> str:
        return self.name


class _Float(Format):
    """Floating-point numbers, with a sign bit and with NaN."""

    @functools.cached_property
    def largest(self) -> float:
        return float(ml_dtypes.finfo(self.dtype).max)

    @functools.cached_property
    def largest_magnitude(self) -> int:
        return int(np.array(self.largest, self.dtype).view(f"u{self.dtype.itemsize}"))

    def write_magnitudes(self, data: Array, out: Array) -> None:
        all_but_sign = 2 ** (8 * self.itemsize - 1) - 1
        np.bitwise_and(data.view(out.dtype), all_but_sign, out=out)

    def encode(self, values: Array, out: Array, finite: bool = False) -> None:
        if self.is_native:
            out[...] = values
        else:
            bits.encode(values, self, out, finite)

    def error_bound(self, entries: Any, flushed: float) -> Any:
        # It is √(u² + entries·s²), with u the roundoff (and float32's, on the way) and s the
        # largest error of an entry that underflows, relative to the tile's largest.
        if self is FLOAT64:
            return np.zeros(np.shape(entries))
        if self is ZERO:
            return np.ones(np.shape(entries))  # The whole tile is dropped.
        smallest = float(ml_dtypes.finfo(self.dtype).smallest_subnormal)
        underflow = max(flushed, smallest * 2.0 ** (1 - self.max_exponent))
        roundoff = self.roundoff + (FLOAT32.roundoff if self is not FLOAT32 else 0)
        return np.sqrt(roundoff**2 + entries * underflow**2)


class _Integer(Format):
    """Whole numbers in two's complement. The most negative one has no opposite."""

    @property
    def largest(self) -> float:
        return 2.0**self.digits - 1

    @property
    def largest_magnitude(self) -> int:
        return 1 << self.digits

    def write_magnitudes(self, data: Array, out: Array) -> None:
        np.abs(data, out=out.view(self.dtype))  # -128 keeps its bits, which are those of 128.

    def encode(self, values: Array, out: Array, finite: bool = False) -> None:
        np.rint(values, out=out, casting="unsafe")

    def error_bound(self, entries: Any, flushed: float) -> Any:
        # An entry is off by at most the tile's largest over `largest`, and by no more than itself.
        return np.minimum(np.sqrt(entries) / self.largest, 1.0)


#: A tile that takes no memory, or a tile product that is skipped.
ZERO: Format = _Float(0, "zero", "Z", "zero", np.dtype(np.float32), digits=0, colour="#BBBBBB")
E5M2: Format = _Float(
    1, "float8_e5m2", "E", "e5m2", np.dtype(ml_dtypes.float8_e5m2), digits=3, colour="#CC79A7"
)
E4M3: Format = _Float(
    2,
    "float8_e4m3fn",
    "Q",
    "e4m3",
    np.dtype(ml_dtypes.float8_e4m3fn),
    digits=4,
    colour="#D55E00",
    aliases=("fp8",),
)
BFLOAT16: Format = _Float(
    3, "bfloat16", "B", "bf16", np.dtype(ml_dtypes.bfloat16), digits=8, colour="#F0E442"
)
FLOAT16: Format = _Float(
    4, "float16", "H", "fp16", np.dtype(np.float16), digits=11, colour="#009E73", aliases=("half",)
)
TF32: Format = _Float(5, "tf32", "", "tf32", np.dtype(np.float32), digits=11, colour="#56B4E9")
FLOAT32: Format = _Float(
    6,
    "float32",
    "S",
    "fp32",
    np.dtype(np.float32),
    digits=24,
    colour="#E69F00",
    aliases=("single",),
)
FLOAT64: Format = _Float(
    7,
    "float64",
    "D",
    "fp64",
    np.dtype(np.float64),
    digits=53,
    colour="#0072B2",
    aliases=("double",),
)

#: Whole numbers from -128 to 127, times the tile's scale.
INT8: Format = _Integer(8, "int8", "I", "int8", np.dtype(np.int8), digits=7, colour="#882255")

FORMATS = (ZERO, E5M2, E4M3, BFLOAT16, FLOAT16, TF32, FLOAT32, FLOAT64, INT8)
#: The formats that ``tol`` chooses among, widest first.
FLOATS = (FLOAT64, FLOAT32, FLOAT16, BFLOAT16, E4M3, E5M2)
#: Every format that a tile can have.
STORED = (*FLOATS, INT8)

NAMES = np.array([f.name for f in FORMATS])
ITEMSIZES = np.array([f.itemsize for f in FORMATS])
DIGITS = np.array([f.digits for f in FORMATS])


def _by_code(code: int) -> Format:
    return FORMATS[code]


def holds(wide: Format, narrow: Format) -> bool:
    """Whether every value of `narrow` is a value of `wide`."""
    if narrow is ZERO:
        return True
    if wide is INT8:
        return narrow is INT8
    has_range = wide.max_exponent >= narrow.max_exponent
    return bool(wide.digits >= narrow.digits and has_range)


def _wider(a: Format, b: Format) -> Format:
    candidates = (ZERO, INT8, E5M2, E4M3, FLOAT16, BFLOAT16, FLOAT32, FLOAT64)
    return next(f for f in candidates if holds(f, a) and holds(f, b))


#: ``WIDER[a, b]`` is the code of the narrowest stored format that holds codes a and b.
WIDER: Codes = np.array([[_wider(a, b).code for b in FORMATS] for a in FORMATS], np.uint8)
#: ``NEGATED[a]`` is the code of a negated tile of code a. int8 holds -128, but not 128.
NEGATED: Codes = np.array([(FLOAT16 if f is INT8 else f).code for f in FORMATS], np.uint8)


def widest(codes: Codes, axis: int) -> Codes:
    """Return the narrowest format that holds all of `codes` along `axis`."""
    result = np.zeros(codes.shape[:axis] + codes.shape[axis + 1 :], np.uint8)
    for code in np.unique(codes):
        result = np.where((codes == code).any(axis), WIDER[result, code], result)
    return result


def widest_in_runs(codes: Codes, starts: NDArray[np.int64], axis: int) -> Codes:
    """Return the `widest` of each of the runs along `axis` that begin at `starts`."""
    result = np.zeros_like(codes.take(starts, axis))
    for code in np.unique(codes):
        found = np.logical_or.reduceat(codes == code, starts, axis)
        result = np.where(found, WIDER[result, code], result)
    return result


_BY_WORD = {
    word.lower(): f for f in FORMATS for word in (f.name, f.letter, f.short, *f.aliases) if word
}
_BY_DTYPE = {f.dtype: f for f in STORED}


def of_dtype(dtype: np.dtype[Any]) -> Format | None:
    """Return the format whose values have `dtype`, in either byte order."""
    return _BY_DTYPE.get(dtype if dtype.isnative else dtype.newbyteorder("="))


def parse_format(spec: object, *, arithmetic: bool = False) -> Format:
    """Return the format for a name, an alias or a dtype. With `arithmetic`, TF32 is allowed."""
    found = None
    if isinstance(spec, str):
        found = _BY_WORD.get(spec.strip().lower().replace("-", "_"))
    elif isinstance(spec, np.dtype | type):
        found = of_dtype(np.dtype(spec))
    if found is TF32 and not arithmetic:
        raise ValueError("tf32 is a format to compute in, not to store; pass compute='tf32'")
    if found is None or (found is ZERO and arithmetic):
        known = ", ".join(f"{f.name} ({f.letter})" for f in STORED)
        raise ValueError(f"unknown format {spec!r}; the formats are {known}")
    return found


def exact_format(dtype: np.dtype[Any], *, narrow: bool = False) -> Format:
    """Return the format that keeps input of `dtype` exactly, or raise an error if none does.

    Float32 holds small integers, but not their sums and products. So they get it only with
    `narrow`, which is for callers who were given a precision.
    """
    if dtype.kind != "i" and (found := of_dtype(dtype)):
        return found
    if dtype.kind == "c":
        raise TypeError(
            f"complex input ({dtype}) cannot be held in tiles; give it to gemm as a NumPy or dask "
            "array, or take its real and imaginary parts"
        )
    if dtype.kind in "biu":
        return FLOAT32 if narrow and dtype.itemsize <= 2 else FLOAT64
    if dtype.names is None and dtype.kind in "fV" and np.can_cast(dtype, np.float32):
        return FLOAT32
    kind = {"O": "object", "U": "string", "S": "string", "T": "string"}.get(dtype.kind, "this")
    raise TypeError(
        f"cannot hold {kind} input of dtype {dtype} exactly; convert it to float64 or float32 first"
    )
