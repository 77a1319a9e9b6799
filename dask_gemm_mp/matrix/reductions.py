"""Each block's part of the sums, norms and ranks that users ask of a matrix."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from dask_gemm_mp.backend.probes import Rows, tile_norms
from dask_gemm_mp.tile import Block
from dask_gemm_mp.tile.devices import Floats
from dask_gemm_mp.tile.factored import FACTOR_FORMATS


def formats_and_ranks(block: Block) -> NDArray[np.int32]:
    """For each tile, its format's code and then its directions in each of `FACTOR_FORMATS`."""
    facts = np.zeros((*block.region.numblocks, 1 + len(FACTOR_FORMATS)), np.int32)
    for at, index in block.region:
        if tile := block.tiles.get(index):
            facts[at][0], facts[at][1:] = tile.format.code, getattr(tile, "counts", 0)
    return facts


def row_sums(block: Block) -> Rows:
    """The sum of each row of `block`, as one column."""
    return block.region.rows, block.apply(np.ones((block.region.shape[1], 1)))


def total_norm(parts: Sequence[Floats]) -> np.float64:
    """The Frobenius norm from the `norm_parts` of all blocks."""
    logs, special = np.concatenate([p[:-1] for p in parts]), sum(p[-1] for p in parts)
    return np.float64(special or np.exp2(np.logaddexp2.reduce(2 * logs, initial=-np.inf) / 2))


def norm_parts(block: Block) -> Floats:
    """log2 of the norms of the finite tiles, then the sum of the others' magnitudes."""
    norms = tile_norms(block)
    broken = np.argwhere(np.isnan(norms)).tolist()
    special = sum(float(abs(block.dense_tile((r, c)).values()).sum()) for r, c in broken)
    return np.append(norms[~np.isnan(norms)], special)
