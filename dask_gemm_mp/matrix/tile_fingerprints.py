"""Noticing that a lazy input gives other values than it gave when ``tol`` measured it.

A tile's mark is log2 of its norm, and uᵀTv over that norm for two fixed random vectors. Unlike a
checksum, it lets pass the last-bit differences between one BLAS or device and another.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from dask_gemm_mp.backend import meter
from dask_gemm_mp.backend.probes import MARK_SEED, tile_norms
from dask_gemm_mp.matrix.block_tasks import convert
from dask_gemm_mp.tile import Block, Region
from dask_gemm_mp.tile.devices import Floats, library, move
from dask_gemm_mp.tile.formats import Codes

#: Marks may differ by this much through rounding alone.
LEAST_SLACK = 2.0**-40


def fingerprint_tiles(block: Block, transposed: bool = False) -> Floats:
    """The mark of each tile. If `block` is a `transposed` view, they are those of the original."""
    if transposed:
        return fingerprint_tiles(block.T).swapaxes(0, 1)
    region, norms = block.region, tile_norms(block)
    fingerprints = np.stack([norms, np.zeros(norms.shape)], axis=-1)
    longest = max(*region.rows.sizes, *region.cols.sizes)
    left, right = np.random.default_rng(MARK_SEED).standard_normal((longest, 2)).T
    with meter.timed("check", "marks"):
        right, columns = move(right[:, None].copy(), block.device or "cpu"), {}
        for at, index in region:
            if math.isfinite(norms[at]):
                scale = 256 * round(norms[at] / 256)
                column = block.tiles[index].apply(right[: region.tile_shape(at)[1]], scale)
                columns[at] = column[:, 0], 2.0 ** (scale - norms[at])
        if columns:  # One copy to the host takes them all.
            joined = move(
                library(block.device).concatenate([c for c, _ in columns.values()]), "cpu"
            )
            for at, (column, factor) in columns.items():
                own, joined = joined[: len(column)], joined[len(column) :]
                fingerprints[at][1] = left[: len(own)] @ own * factor
    return fingerprints


def convert_unchanged(
    region: Region, codes: Codes | None, fingerprints: Floats, slack: float, blocks: Sequence[Block]
) -> Block:
    """The tiles of `region`, in any `codes` that are given, if they still have `fingerprints`."""
    block = Block.gather(region, blocks)
    same = np.isclose(
        fingerprint_tiles(block), fingerprints, 0, max(slack, LEAST_SLACK), equal_nan=True
    )
    for at, index in region:
        if (codes is None or codes[at]) and not same[at].all():
            raise ValueError(
                f"the input changed after tol measured it: tile {index} has other values now. "
                "Persist the input first, or make it give the same values every time"
            )
    if codes is None or (not block.factored and np.array_equal(codes, block.dense_codes)):
        return block
    return convert(region, codes, [block])
