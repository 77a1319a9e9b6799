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
    """Give each tile's format code, and then its directions in each of `FACTOR_FORMATS`."""
    facts = np.zeros((*block.region.numblocks, 1 + len(FACTOR_FORMATS)), np.int32)
    for at, index in block.region:
        tile = block.tiles.get(index)
        if tile is None:
            continue
        facts[at] = tile.format.code, *tile.counts
    return facts


def row_sums(block: Block) -> Rows:
    """The sum of each row of `block`, as one column."""
    return block.region.rows, block.apply(np.ones((block.region.shape[1], 1)))


def total_norm(parts: Sequence[Floats]) -> np.float64:
    """Compute the Frobenius norm from the `norm_parts` of all blocks."""
    not_finite = sum(part[-1] for part in parts)
    if not_finite:
        return np.float64(not_finite)
    log_norms = np.concatenate([part[:-1] for part in parts])
    log_squared_norm = np.logaddexp2.reduce(2 * log_norms, initial=-np.inf)
    return np.float64(np.exp2(log_squared_norm / 2))


def norm_parts(block: Block) -> Floats:
    """List log2 of the finite tiles' norms, and last the others' total: NaN, inf, or 0 for none."""
    norms = tile_norms(block)
    positions = np.argwhere(np.isnan(norms)).tolist()
    not_finite = sum(float(abs(block.dense_tile((r, c)).values()).sum()) for r, c in positions)
    return np.append(norms[~np.isnan(norms)], not_finite)
