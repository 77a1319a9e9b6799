"""Choosing the sizes of tiles, and the limits on their number."""

from __future__ import annotations

import itertools
import math
import numbers
import reprlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from dask.array.core import normalize_chunks
from dask.utils import parse_bytes

from dask_gemm_mp.tile.maps import Chunks

#: Tile sizes when none is given. Smaller tiles let ``tol`` follow the data more closely.
_SIDE, _SIDE_FOR_TOL = 1024, 256
#: From each of these sides of a matrix up, ``tol`` doubles its tiles. Dense tiles on the diagonal
#: cost more as tiles grow, and factors less, which balances at a side that grows as √n.
_LARGE = (4096, 24576)
#: From this side up to the last of those, a matrix is factored faster with its tiles in pairs.
_PAIRED = 12288
#: Default tiles grow rather than outnumber this along an axis, which keeps plans small.
_MOST_TILES = 128
#: The client keeps tables with an entry for each tile, and counts bytes in 64 bits.
_TILE_LIMIT, _ENTRY_LIMIT = 2**22, 2**60


def check_count(rows: int, cols: int) -> None:
    """Refuse a matrix of `rows` by `cols` tiles if they are too many."""
    if rows * cols > _TILE_LIMIT:
        raise ValueError(
            f"these chunks make {rows * cols:,} tiles, and a matrix can have at most "
            f"{_TILE_LIMIT:,}; give larger chunks, or rechunk the operands alike"
        )


def _count(chunks: Any, length: int) -> int:
    """The number of tiles that `chunks` makes on an axis, without listing them; 1 if unknown."""
    if isinstance(chunks, tuple | list):
        return len(chunks)
    if isinstance(chunks, numbers.Real) and float(chunks) >= 1:
        return max(1, math.ceil(length / float(chunks)))
    return 1


def resolve_chunks(
    chunks: Any, shape: Sequence[int], for_tol: bool = False, previous: Any = None
) -> Chunks:
    """Dask's forms of `chunks`; None and "auto" mean a size that runs fast."""
    if len(shape) != 2 or not all(isinstance(n, int | np.integer) and n >= 0 for n in shape):
        raise ValueError(f"shape must be two integers of at least 0, not {shape!r}")
    shape = tuple(map(int, shape))
    if max(shape[0], 1) * max(shape[1], 1) >= _ENTRY_LIMIT:
        raise ValueError(f"no chunks can tile the shape {shape}: a matrix has under 2**60 entries")
    side = _SIDE_FOR_TOL << sum(min(shape) >= n for n in _LARGE) if for_tol else _SIDE
    default = [_default_axis(n, side) for n in shape]
    if isinstance(chunks, dict):
        given = {axis % 2: size for axis, size in chunks.items()}
        chunks = tuple(given.get(axis, (previous or default)[axis]) for axis in (0, 1))
    elif chunks is None or (isinstance(chunks, str) and chunks == "auto"):
        chunks = "auto", "auto"
    if isinstance(chunks, tuple | list) and len(chunks) == 2:
        chunks = tuple(
            d if isinstance(c, str) and c == "auto" else c
            for c, d in zip(chunks, default, strict=True)
        )
    if isinstance(chunks, np.ndarray):
        chunks = chunks.tolist()
    sides = chunks if isinstance(chunks, tuple | list) and len(chunks) == 2 else (chunks, chunks)
    check_count(*map(_count, sides, shape))
    for size in sides:
        if isinstance(size, str) and size[:1].isdigit():  # Bytes in a tile, such as "8 MiB".
            check_count(1, shape[0] * shape[1] // max(parse_bytes(size) // 8, 1))
    try:
        rows, cols = normalize_chunks(chunks, shape, dtype=np.float64)
        valid = all(size >= 0 for size in (*rows, *cols)) and (sum(rows), sum(cols)) == shape
    except (ValueError, TypeError, ZeroDivisionError):
        valid = False
    if not valid:
        raise ValueError(
            f"chunks={reprlib.repr(chunks)} does not tile the shape {shape}; give a positive tile "
            "size, one for each axis, or the size of every tile"
        )
    check_count(len(rows), len(cols))
    return tuple(map(int, rows)), tuple(map(int, cols))


def chunks_to_factor(length: int) -> Chunks:
    """The default tiles under ``tol`` of a square matrix that is made for its Cholesky factor."""
    axis = resolve_chunks(None, (length, length), True)[0]
    if _PAIRED <= length < _LARGE[-1]:
        axis = tuple(sum(axis[n : n + 2]) for n in range(0, len(axis), 2))
    return axis, axis


def _default_axis(length: int, side: int) -> tuple[int, ...]:
    """Tiles of nearly equal size, in an even number so that they deal out evenly."""
    count = min(math.ceil(length / side), _MOST_TILES)
    if count <= 1:
        return (length,)
    size = 16 * math.ceil(length / (count + count % 2) / 16)
    return normalize_chunks(size, (length,))[0]  # type: ignore[no-any-return]


def common_cuts(*axes: Sequence[int]) -> tuple[int, ...]:
    """Tiles that lie within those of each of `axes`. Cutting a tile changes no value or format."""
    if all(axis == axes[0] for axis in axes):
        return tuple(axes[0])
    ends = sorted({0, *(end for axis in axes for end in itertools.accumulate(axis))})
    return tuple(b - a for a, b in itertools.pairwise(ends)) or (0,)
