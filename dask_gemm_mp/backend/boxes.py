"""Covering a set of tile products with few boxes, each of which is one BLAS call."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from dask_gemm_mp.tile.devices import Mask

#: The columns of a box that hold its first tile row, its first inner tile and its first tile
#: column. The column after each holds the end of that range.
_ROW, _INNER, _COL = 0, 2, 4


def cover(mask: Mask, joins_below: Mask | None = None) -> list[list[int]]:
    """Return disjoint boxes [i0, i1, l0, l1, j0, j1] of exactly the products (i, l, j) in `mask`.

    With `joins_below`, each box is one tile wide, and goes on below the tile (i, j) only if
    ``joins_below[i, j]`` is set.
    """
    if joins_below is None and mask.all():
        return [[0, mask.shape[0], 0, mask.shape[1], 0, mask.shape[2]]]
    # Each run of inner tiles that add to one tile (i, j) starts as a box of its own.
    edges = np.diff(mask.astype(np.int8).swapaxes(1, 2), axis=2, prepend=0, append=0)
    i, j, first = np.nonzero(edges > 0)
    _, _, stop = np.nonzero(edges < 0)
    boxes = np.stack([i, i + 1, first, stop, j, j + 1], axis=1)
    if joins_below is None:
        boxes = _join(boxes, _COL)
    boxes = _join(boxes, _ROW, joins_below)
    # In this order consecutive calls reuse their operands while these are in cache.
    order = np.lexsort((boxes[:, _COL], boxes[:, _ROW], boxes[:, _INNER]))
    ordered: list[list[int]] = boxes[order].tolist()
    return ordered


def _join(
    boxes: NDArray[np.int64], start: int, joins_below: Mask | None = None
) -> NDArray[np.int64]:
    """Join boxes that touch along one axis, given by its column `start`, and agree on the rest."""
    if not len(boxes):
        return boxes
    others = [c for c in range(6) if c not in (start, start + 1)]
    boxes = boxes[np.lexsort((boxes[:, start], *boxes[:, others].T))]
    continues = (boxes[1:, others] == boxes[:-1, others]).all(1)
    continues &= boxes[1:, start] == boxes[:-1, start + 1]
    if joins_below is not None:
        continues &= joins_below[boxes[:-1, _ROW], boxes[:-1, _COL]]
    # A run of boxes becomes its first box, with the end of its last one.
    joined = boxes[np.r_[True, ~continues]]
    joined[:, start + 1] = boxes[np.r_[~continues, True], start + 1]
    return joined
