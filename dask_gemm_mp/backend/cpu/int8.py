"""`IntegerUnits` on the CPU. The NumPy code here defines the bits that all devices give."""

from __future__ import annotations

import importlib
import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from dask_gemm_mp.backend.cpu.int8_kernels import kernel
from dask_gemm_mp.backend.integer_units import Addition, Cut
from dask_gemm_mp.tile import DenseTile, parallel
from dask_gemm_mp.tile.dense import compiled_loops
from dask_gemm_mp.tile.devices import Array, Floats, is_column_major
from dask_gemm_mp.tile.formats import INT8
from dask_gemm_mp.tile.memory import pitch, scratch

#: Sums of this side stay in the last cache, and the libraries reach their rates on them.
PATCH_SIDE = 1024
#: From this many entries on, a pass over them is worth the import of Numba.
_LEAST_COMPILED = 2**18


def describe() -> str:
    """Name the library and the instruction set that multiply int8 matrices in this process."""
    found = kernel(), kernel(1)
    full, small = (x.name if x else "float64 BLAS" for x in found)
    return full if full == small else f"{full} ({small} for small entries)"


def _loops(entries: int) -> Any:
    """Give the compiled loops, or None without Numba or if few `entries` would load them."""
    name = "dask_gemm_mp.backend.cpu.int8_loops"
    if (entries < _LEAST_COMPILED and name not in sys.modules) or compiled_loops() is None:
        return None
    return importlib.import_module(name)


def _needs_rows() -> bool:
    """Whether the library in use would have to transpose a column-major operand in every call."""
    found = kernel()
    return found is not None and found.name.startswith("NumKong")


def reads_in_place(lines: Array) -> bool:
    return not (is_column_major(lines) and _needs_rows())


def new_slices(use: str, shape: tuple[int, int, int], column_major: bool) -> Array:
    count, height, width = shape
    if column_major and not _needs_rows():
        return _new_stack(use, (count, width, height), np.int8).swapaxes(1, 2)
    return _new_stack(use, shape, np.int8)


def new_sums(shape: tuple[int, int, int]) -> Array:
    return _new_stack("int32 sums", shape, np.int32)


def _new_stack(use: str, shape: tuple[int, int, int], dtype: type) -> Array:
    """Give matrices that follow each other in one scratch buffer, with rows at a fast pitch."""
    count, height, width = shape
    padded = count, height, pitch(width, np.dtype(dtype).itemsize)
    size = math.prod(padded)
    return scratch(use, (1, size), dtype).reshape(padded)[:, :, :width]


def _as_floats(tile: DenseTile) -> Array:
    """Give a tile's values, with no copy if they are float32 or float64 as they lie."""
    if tile.format.itemsize >= 4 and not tile.exponent and tile.data.itemsize in tile.data.strides:
        return tile.data
    values = tile.temporary("wide", np.float64)
    tile.write(values)
    return values


def measure_rows(tiles: Sequence[DenseTile]) -> list[tuple[Floats, Floats]]:
    entries = sum(tile.data.size for tile in tiles)
    loops = _loops(entries)

    def measure(tile: DenseTile) -> tuple[Floats, Floats]:
        values = _as_floats(tile)
        if loops is not None and values.size:
            found: tuple[Floats, Floats] = loops.measure_rows(values)
            return found
        peaks = np.maximum(values.max(1, initial=0), -values.min(1, initial=0))
        return peaks.astype(np.float64), np.einsum("ij,ij->i", values, values, dtype=np.float64)

    return parallel.each(measure, tiles, entries)


def cut(cuts: Sequence[Cut]) -> None:
    entries = sum(one.tile.data.size for one in cuts)
    loops = _loops(entries)

    def cut_one(one: Cut) -> None:
        tile, factors, offset, out = one
        is_slice = tile.format is INT8 and len(out) == 1 and not offset
        if is_slice and (np.ldexp(factors, tile.exponent) == 1).all():
            out[0] = tile.data
        elif loops is not None and out.size:
            loops.cut(_as_floats(tile), factors, offset, out)
        else:
            numbers = np.rint(_as_floats(tile) * factors[:, None]).astype(np.int64) - offset
            for digits in out[::-1]:
                digits[...] = numbers  # This keeps the last 8 bits, as a signed number.
                numbers -= digits
                numbers >>= 8

    parallel.each(cut_one, cuts, entries)


def add(additions: Sequence[Addition]) -> None:
    loops = _loops(sum(one.out.size for one in additions))
    for out, sums, row_scales, col_scales in additions:
        if loops is not None:
            loops.add(out, sums, row_scales, col_scales)
            continue
        total = sums[-1].astype(np.float64)
        for level in sums[-2::-1]:
            total /= 256
            total += level
        total *= row_scales[:, None]
        total *= col_scales
        np.add(out, total, out=out, casting="same_kind")
