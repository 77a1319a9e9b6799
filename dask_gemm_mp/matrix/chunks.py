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

#: The side of a tile when none is given.
_DEFAULT_SIDE = 1024
#: The same under ``tol``, which follows the data more closely in smaller tiles.
_DEFAULT_SIDE_FOR_TOL = 256
#: From each of these sides of a matrix up, ``tol`` doubles its tiles. Dense tiles on the diagonal
#: cost more as tiles grow, and factors less, which balances at a side that grows as √n.
_DOUBLING_LENGTHS = (4096, 24576)
#: From this side up to the last of those, `chunks_to_factor` joins the default tiles in pairs.
_PAIRING_LENGTH = 12288
#: Default tiles grow rather than outnumber this along an axis, which keeps plans small.
_MOST_DEFAULT_TILES = 128
#: The client keeps tables with an entry for each tile, which limits their number.
_TILE_LIMIT = 2**22
#: The client counts bytes in 64 bits, which limits the number of entries.
_ENTRY_LIMIT = 2**60


def check_count(rows: int, cols: int) -> None:
    """Refuse a matrix of `rows` by `cols` tiles if they are too many."""
    if rows * cols > _TILE_LIMIT:
        raise ValueError(
            f"these chunks make {rows * cols:,} tiles, and a matrix can have at most "
            f"{_TILE_LIMIT:,}; give larger chunks, or rechunk the operands alike"
        )


def resolve_chunks(
    chunks: Any, shape: Sequence[int], for_tol: bool = False, previous: Any = None
) -> Chunks:
    """Turn any of Dask's forms of `chunks` into the size of every tile.

    None and "auto" mean a size that runs fast. An axis that a dict omits keeps its `previous`
    tiles.
    """
    shape = _check_shape(shape)
    chunks = _fill_in_defaults(chunks, _choose_defaults(shape, for_tol), previous)
    _check_count_early(chunks, shape)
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
    """Choose the default tiles under ``tol`` of a square matrix that will be Cholesky-factored.

    At n = 16,384, tiles of 1024 go from points to a factor about a tenth faster than those of 512,
    which suit products. The default tiles are joined in pairs, so that one order of the points
    suits both tilings.
    """
    axis = resolve_chunks(None, (length, length), for_tol=True)[0]
    if _PAIRING_LENGTH <= length < _DOUBLING_LENGTHS[-1]:
        axis = tuple(sum(axis[n : n + 2]) for n in range(0, len(axis), 2))
    return axis, axis


def common_cuts(*axes: Sequence[int]) -> tuple[int, ...]:
    """Find tiles that lie within those of all `axes`. Cutting a tile changes no value or format."""
    if all(axis == axes[0] for axis in axes):
        return tuple(axes[0])
    edges = sorted({0, *(end for axis in axes for end in itertools.accumulate(axis))})
    if len(edges) == 1:
        return (0,)
    return tuple(stop - start for start, stop in itertools.pairwise(edges))


def _check_shape(shape: Sequence[int]) -> tuple[int, ...]:
    """Return `shape` as Python integers, or raise an error if no matrix can have it."""
    if len(shape) != 2 or not all(isinstance(n, int | np.integer) and n >= 0 for n in shape):
        raise ValueError(f"shape must be two integers of at least 0, not {shape!r}")
    shape = tuple(map(int, shape))
    if max(shape[0], 1) * max(shape[1], 1) >= _ENTRY_LIMIT:
        raise ValueError(f"no chunks can tile the shape {shape}: a matrix has under 2**60 entries")
    return shape


def _choose_defaults(shape: Sequence[int], for_tol: bool) -> list[tuple[int, ...]]:
    side = _DEFAULT_SIDE
    if for_tol:
        doublings = sum(min(shape) >= length for length in _DOUBLING_LENGTHS)
        side = _DEFAULT_SIDE_FOR_TOL * 2**doublings
    return [_cut_axis(length, side) for length in shape]


def _cut_axis(length: int, side: int) -> tuple[int, ...]:
    """Cut an axis into tiles of nearly equal size, in an even number so that they deal out well."""
    count = min(math.ceil(length / side), _MOST_DEFAULT_TILES)
    if count <= 1:
        return (length,)
    even_count = count + count % 2
    size = 16 * math.ceil(length / even_count / 16)
    return normalize_chunks(size, (length,))[0]  # type: ignore[no-any-return]


def _fill_in_defaults(chunks: Any, defaults: Sequence[tuple[int, ...]], previous: Any) -> Any:
    """Return `chunks` in a form that leaves Dask no size to choose but by bytes."""
    if chunks is None or _is_auto(chunks):
        return tuple(defaults)
    if isinstance(chunks, np.ndarray):
        return chunks.tolist()
    if isinstance(chunks, dict):
        given = {axis % 2: size for axis, size in chunks.items()}
        omitted = previous if previous else defaults
        chunks = tuple(given.get(axis, omitted[axis]) for axis in (0, 1))
    if _is_pair(chunks):
        return tuple(defaults[axis] if _is_auto(size) else size for axis, size in enumerate(chunks))
    return chunks


def _is_auto(chunks: Any) -> bool:
    return isinstance(chunks, str) and chunks == "auto"


def _is_pair(chunks: Any) -> bool:
    return isinstance(chunks, tuple | list) and len(chunks) == 2


def _check_count_early(chunks: Any, shape: Sequence[int]) -> None:
    """Refuse too many tiles before Dask lists them, which might exhaust the memory."""
    sides = chunks if _is_pair(chunks) else (chunks, chunks)
    check_count(*map(_count_tiles, sides, shape))
    for size in sides:
        if isinstance(size, str) and size[:1].isdigit():  # It is a tile's bytes, as in "8 MiB".
            entries_per_tile = max(parse_bytes(size) // 8, 1)
            check_count(1, shape[0] * shape[1] // entries_per_tile)


def _count_tiles(chunks: Any, length: int) -> int:
    """Count the tiles that `chunks` makes on an axis, without listing them. It is 1 if unknown."""
    if isinstance(chunks, tuple | list):
        return len(chunks)
    if isinstance(chunks, numbers.Real) and float(chunks) >= 1:
        return max(1, math.ceil(length / float(chunks)))
    return 1
