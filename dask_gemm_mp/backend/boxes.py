"""Covering a set of tile products with few boxes, each of which is one BLAS call."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from dask_gemm_mp.tile.devices import Mask


def cover(mask: Mask, down: Mask | None = None) -> list[list[int]]:
    """Disjoint boxes [i0, i1, l0, l1, j0, j1] that hold just the products (i, l, j) in `mask`.

    With `down`, boxes are one tile wide, and run on below a tile (i, j) only where it is set.
    """
    if down is None and mask.all():
        return [[0, mask.shape[0], 0, mask.shape[1], 0, mask.shape[2]]]
    edges = np.diff(mask.astype(np.int8).swapaxes(1, 2), axis=2, prepend=0, append=0)
    i, j, first = np.nonzero(edges > 0)
    boxes = np.stack([i, i + 1, first, np.nonzero(edges < 0)[2], j, j + 1], axis=1)
    boxes = _join(_join(boxes, 4), 0) if down is None else _join(boxes, 0, down)
    # In this order consecutive calls reuse their operands while these are in cache.
    return boxes[np.lexsort((boxes[:, 4], boxes[:, 0], boxes[:, 2]))].tolist()  # type: ignore[no-any-return]


def _join(boxes: NDArray[np.int64], start: int, down: Mask | None = None) -> NDArray[np.int64]:
    """Join boxes that touch along the axis in columns `start` and `start` + 1 and else agree."""
    if not len(boxes):
        return boxes
    others = [c for c in range(6) if c not in (start, start + 1)]
    boxes = boxes[np.lexsort((boxes[:, start], *boxes[:, others].T))]
    continues = (boxes[1:, others] == boxes[:-1, others]).all(1)
    continues &= boxes[1:, start] == boxes[:-1, start + 1]
    if down is not None:
        continues &= down[boxes[:-1, 0], boxes[:-1, 4]]
    joined = boxes[np.r_[True, ~continues]]
    joined[:, start + 1] = boxes[np.r_[~continues, True], start + 1]
    return joined
