"""Noticing that a lazy input gives other values than it gave when ``tol`` measured it.

The fingerprint of a tile T is the pair (log2 ‖T‖, uᵀTv / ‖T‖), for fixed standard normal vectors u
and v. Unlike a checksum, it tolerates the last-bit differences between one BLAS or device and
another.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from dask_gemm_mp.backend import meter
from dask_gemm_mp.backend.probes import FINGERPRINT_SEED, copy_to_host, draw_vectors, tile_norms
from dask_gemm_mp.matrix.block_tasks import convert
from dask_gemm_mp.tile import Block, Region
from dask_gemm_mp.tile.devices import Floats, move
from dask_gemm_mp.tile.formats import Codes

#: Fingerprints may differ by this much through rounding alone.
LEAST_SLACK = 2.0**-40


def fingerprint_tiles(
    block: Block, transposed: bool = False, norms: Floats | None = None
) -> Floats:
    """Take each tile's fingerprint. A `transposed` view gives those of the original tiles.

    `norms` are the block's `tile_norms`, if they are known.
    """
    if norms is None:
        norms = tile_norms(block)
    if transposed:
        return fingerprint_tiles(block.T, norms=norms.T).swapaxes(0, 1)
    region = block.region
    fingerprints = np.stack([norms, np.zeros(norms.shape)], axis=-1)
    longest = max(*region.rows.sizes, *region.cols.sizes)
    vectors = draw_vectors(FINGERPRINT_SEED, count=2, piece=0, length=longest) * math.sqrt(2)
    u = vectors[:, 0]
    with meter.timed("check", "marks"):
        v = move(vectors[:, 1:].copy(), block.device or "cpu")
        scales = {}
        products = []
        for at, index in region:
            if math.isfinite(norms[at]):
                # Only a tile far from 1 is scaled, to keep its product in range.
                scales[at] = 256 * round(norms[at] / 256)
                width = region.tile_shape(at)[1]
                products.append(block.tiles[index].apply(v[:width], scales[at]))
        for (at, scale), product in zip(scales.items(), copy_to_host(products), strict=True):
            fingerprints[at][1] = u[: len(product)] @ product[:, 0] * 2.0 ** (scale - norms[at])
    return fingerprints


def convert_unchanged(
    region: Region, codes: Codes | None, fingerprints: Floats, slack: float, blocks: Sequence[Block]
) -> Block:
    """Check that the tiles of `region` still have `fingerprints`, and convert them to `codes`.

    Without `codes` they keep their formats. Tiles that `codes` drops are not checked.
    """
    block = Block.gather(region, blocks)
    same = np.isclose(
        fingerprint_tiles(block), fingerprints, rtol=0, atol=max(slack, LEAST_SLACK), equal_nan=True
    )
    for at, index in region:
        is_kept = codes is None or codes[at]
        if is_kept and not same[at].all():
            raise ValueError(
                f"the input changed after tol measured it: tile {index} has other values now. "
                "Persist the input first, or make it give the same values every time"
            )
    if codes is None or (not block.factored and np.array_equal(codes, block.dense_codes)):
        return block
    return convert(region, codes, [block])
