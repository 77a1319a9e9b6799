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

    name, format, digits, checked = "skip", ZERO, 0, False


class NanCheck(Method):
    """One tile is zero. The product runs only if the other turns out to hold NaN or inf."""

    name, format, digits, checked = "nan_check", ZERO, 0, False

    def run(self, steps: Sequence[Step], sums: Sums, log_cutoff: float) -> None:
        for a, b, mask in steps:
            multiply((a, b, mask & (_not_finite(a)[:, :, None] | _not_finite(b))), FLOAT64, sums)


def _not_finite(block: Block) -> Mask:
    flags, tiles = np.zeros(block.region.numblocks, bool), block.with_extents().tiles
    for at, index in block.region:
        flags[at] = index in tiles and not tiles[index].extent.finite
    return flags


METHODS = SKIP, NAN_CHECK = Skip(), NanCheck()
