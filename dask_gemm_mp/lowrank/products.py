"""Running tile products in which a tile is held as factors, and adding them to an update's sums."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from dask_gemm_mp.backend.method import Step
from dask_gemm_mp.backend.probes import tile_norms
from dask_gemm_mp.backend.sums import Sums
from dask_gemm_mp.lowrank.cores import InnerTile
from dask_gemm_mp.lowrank.recompress import recompress
from dask_gemm_mp.lowrank.stacks import Stack
from dask_gemm_mp.lowrank.thin_terms import ThinTerms
from dask_gemm_mp.tile import Block, parallel
from dask_gemm_mp.tile.block import Index
from dask_gemm_mp.tile.devices import Mask
from dask_gemm_mp.tile.formats import FORMATS, ZERO

#: Compressing the sum of N products may cost this many times √N cutoffs.
_RECOMPRESSION = 1.5


def multiply(steps: Sequence[Step], sums: Sums, log_cutoff: float) -> None:
    """Add the products of `steps` to `sums`. Each may drop terms of 2**log_cutoff.

    The thin terms of all steps are joined, so that each tile is summed in one go.
    """
    region = sums.region
    counts = np.sum([mask.sum(1) for _, _, mask in steps], 0)
    allowed = _RECOMPRESSION * np.exp2(log_cutoff) * np.sqrt(counts)
    stays_dense = (sums.dense_formats == ZERO.code) | (allowed == 0)
    accumulators = sums.places((counts > 0) & stays_dense)
    needs_norms = log_cutoff > -math.inf
    inner_tiles = [inner for step in steps for inner in _split_step(step, needs_norms)]
    terms = ThinTerms(inner_tiles, log_cutoff)

    def add(at: Index) -> None:
        total = terms.take(at, region.tile_shape(at))
        if at in accumulators:
            total.add_to(accumulators[at])
            return
        if not total.width:
            return
        index = region.index(at)
        if index in sums.held:
            total.add_tile(1.0, sums.held.pop(index))
        dense_bytes = FORMATS[sums.dense_formats[at]].itemsize * math.prod(total.shape)
        # The update's own check covers this error.
        tile = recompress(
            total, allowed[at], max_bytes=dense_bytes, verify=False, narrow=sums.narrow
        )
        if tile is not None:
            sums.held[index] = tile

    for rows in terms.batches(len(counts)):
        positions = [(r, c) for r in rows for c in np.flatnonzero(counts[r]).tolist()]
        parallel.each(add, positions, math.prod(region.shape))


def _split_step(step: Step, needs_norms: bool) -> list[InnerTile]:
    a, b, mask = step
    left = _stack_columns(a, np.logical_or.reduce(mask, 2), needs_norms)
    right = _stack_columns(b.T, np.logical_or.reduce(mask, 0).T, needs_norms)
    used = np.flatnonzero(mask.any((0, 2))).tolist()
    return [InnerTile(left[k], right[k], mask[:, k]) for k in used]


def _stack_columns(block: Block, used: Mask, needs_norms: bool) -> list[Stack]:
    """Make a stack of the `used` tiles in each tile column of `block`."""
    dense = block.dense
    measured = {k: dense[k] for at, k in block.region if needs_norms and used[at] and k in dense}
    norms = tile_norms(Block(block.region, measured))
    return [
        Stack({r: block.tile((r, c)) for r in np.flatnonzero(column).tolist()}, norms[:, c])
        for c, column in enumerate(used.T)
    ]
