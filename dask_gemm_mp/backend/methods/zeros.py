"""Tile products that are left out, as they are zero or too small to matter."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from dask_gemm_mp.backend.method import Method, Step
from dask_gemm_mp.backend.methods.dense import multiply
from dask_gemm_mp.backend.sums import Sums
from dask_gemm_mp.tile import Block
from dask_gemm_mp.tile.devices import Mask
from dask_gemm_mp.tile.formats import FLOAT64, ZERO


class Skip(Method):
    """The product is left out."""

    name = "skip"
    format = ZERO
    sum_format = ZERO
    digits = 0
    checked = False


class NanCheck(Method):
    """One tile is zero. The product runs only if the other turns out to hold NaN or inf."""

    name = "nan_check"
    format = ZERO
    sum_format = ZERO
    digits = 0
    checked = False

    def run(self, steps: Sequence[Step], sums: Sums, log_cutoff: float) -> None:
        for a, b, mask in steps:
            spreads_nan = _mark_not_finite(a)[:, :, None] | _mark_not_finite(b)
            multiply((a, b, mask & spreads_nan), FLOAT64, sums)


def _mark_not_finite(block: Block) -> Mask:
    """Mark the tiles that hold NaN or inf."""
    tiles = block.with_extents().tiles
    flags = np.zeros(block.region.numblocks, bool)
    for at, index in block.region:
        flags[at] = index in tiles and not tiles[index].extent.finite
    return flags


SKIP = Skip()
NAN_CHECK = NanCheck()
METHODS = (SKIP, NAN_CHECK)
