"""The number formats, one table row each.

Maps and plans hold formats as ``uint8`` codes, which index `FORMATS` and the tables below it.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Codes = NDArray[np.uint8]


@dataclass(frozen=True, eq=False)
class Format:
    """A format that tiles are stored or multiplied in."""

    code: int
    name: str
    letter: str  #: Its letter in a mix such as "80D:20S".
    short: str  #: Its name in task names.
    dtype: np.dtype[Any]
    digits: int  #: Bits of the significand, the hidden one included.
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

    def __reduce__(self) -> tuple[Any, ...]:
        return _by_code, (self.code,)

    def __repr__(self) -> str:
        return self.name


#: A tile that takes no memory, or a tile product that is skipped.
ZERO = Format(0, "zero", "Z", "zero", np.dtype(np.float32), digits=0, colour="#BBBBBB")
E5M2 = Format(
    1, "float8_e5m2", "E", "e5m2", np.dtype(ml_dtypes.float8_e5m2), digits=3, colour="#CC79A7"
)
E4M3 = Format(
    2,
    "float8_e4m3fn",
    "Q",
    "e4m3",
    np.dtype(ml_dtypes.float8_e4m3fn),
    digits=4,
    colour="#D55E00",
    aliases=("fp8",),
)
BFLOAT16 = Format(
    3, "bfloat16", "B", "bf16", np.dtype(ml_dtypes.bfloat16), digits=8, colour="#F0E442"
)
FLOAT16 = Format(
    4, "float16", "H", "fp16", np.dtype(np.float16), digits=11, colour="#009E73", aliases=("half",)
)
TF32 = Format(5, "tf32", "", "tf32", np.dtype(np.float32), digits=11, colour="#56B4E9")
FLOAT32 = Format(
    6,
    "float32",
    "S",
    "fp32",
    np.dtype(np.float32),
    digits=24,
    colour="#E69F00",
    aliases=("single",),
)
FLOAT64 = Format(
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
INT8 = Format(8, "int8", "I", "int8", np.dtype(np.int8), digits=7, colour="#882255")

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
    if narrow is INT8:
        return wide.digits >= INT8.digits
    has_range = ml_dtypes.finfo(wide.dtype).maxexp >= ml_dtypes.finfo(narrow.dtype).maxexp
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
