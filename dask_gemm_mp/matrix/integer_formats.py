"""The narrow formats in which tiles of integers are stored without loss."""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

import numpy as np

from dask_gemm_mp.tile.devices import Array
from dask_gemm_mp.tile.formats import FLOAT16, FLOAT32, FLOAT64, INT8, ZERO, Codes, Format
from dask_gemm_mp.tile.maps import Chunks

#: The largest magnitude in int8. Only a negative entry can have it.
LARGEST_INT8 = 128


class Range(NamedTuple):
    """The least and the greatest of some integers and zero."""

    low: int
    high: int

    @classmethod
    def of(cls, values: Array) -> Range:
        if not values.size:
            return cls(0, 0)
        if values.dtype.kind == "b":
            return cls(0, 1)
        low = 0 if values.dtype.kind == "u" else min(int(values.min()), 0)
        return cls(low, max(int(values.max()), 0))

    @property
    def largest(self) -> int:
        return max(-self.low, self.high)

    @property
    def fits_int8(self) -> bool:
        return self.low >= -LARGEST_INT8 and self.high < LARGEST_INT8


class KnownIntegers(NamedTuple):
    """What the client has seen of a matrix of integers."""

    codes: Codes  #: The format that holds each tile.
    largest: int  #: The largest magnitude.


def format_for_bound(largest: int) -> Format:
    """Return the format for all values of an integer dtype, given their largest magnitude."""
    if largest <= LARGEST_INT8:
        return INT8
    if largest < 2**8:
        return FLOAT16
    return FLOAT32 if largest < 2**16 else FLOAT64


def is_int8(codes: Codes) -> bool:
    """Whether every tile is int8 or zero."""
    return bool(np.isin(codes, (ZERO.code, INT8.code)).all())


def measure_array(values: np.ndarray[Any, Any], chunks: Chunks, wide: Format) -> KnownIntegers:
    """Give int8 to the tiles of `values` that fit it, and `wide` to the others."""
    codes = np.full((len(chunks[0]), len(chunks[1])), INT8.code, np.uint8)
    whole = Range.of(values)
    if not whole.fits_int8:
        row_edges, col_edges = ([0, *itertools.accumulate(sizes)] for sizes in chunks)
        for i, j in np.ndindex(codes.shape):
            tile = values[row_edges[i] : row_edges[i + 1], col_edges[j] : col_edges[j + 1]]
            if not Range.of(tile).fits_int8:
                codes[i, j] = wide.code
    return KnownIntegers(codes, whole.largest)
