"""Cutting a panel: the tiles that one worker asks of another's blocks for one step."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dask_gemm_mp.tile import Block, Region
from dask_gemm_mp.tile.devices import is_column_major
from dask_gemm_mp.tile.formats import FLOAT32, FLOAT64, ITEMSIZES, ZERO, Codes

#: A worker holds at most this many panels for others at a time. Further requests wait their turn.
MOST_SERVED = 2


class Panel(NamedTuple):
    """What is asked for, in the orientation in which the blocks are stored."""

    region: Region
    #: For each tile, the narrowest format in which it gives its products the same bits. That is
    #: float64 to have it as it is stored, and ZERO if it is not wanted.
    formats: Codes


def formats_sent(wanted: Codes, stored: Codes) -> Codes:
    """Give the format in which each dense tile travels, from `Panel.formats` and its own."""
    # A float32 tile that was stored as it came may need float64. Only its receiver can tell.
    is_half = ITEMSIZES[wanted] == 2
    wanted = np.where(is_half & (stored != FLOAT64.code), np.uint8(FLOAT32.code), wanted)
    sent: Codes = np.where(ITEMSIZES[wanted] < ITEMSIZES[stored], wanted, stored)
    return sent


def cut(panel: Panel, blocks: Sequence[Block]) -> Block:
    """Make a block of the tiles of `panel` that are among `blocks`. Factors are not copied."""
    found = Block.gather(panel.region, blocks)
    stored = found.dense_codes
    codes = formats_sent(panel.formats, stored)
    held = found.factored
    factored = {
        k: held[k] for at, k in panel.region if k in held and panel.formats[at] != ZERO.code
    }
    if found in blocks and len(factored) == len(held) and np.array_equal(codes, stored):
        return found
    # A copy is fastest in the tiles' own memory order.
    if any(min(tile.shape) > 1 and is_column_major(tile.data) for tile in found.dense.values()):
        return _copy_dense(found.T, codes.T).T.including(factored)
    return _copy_dense(found, codes).including(factored)


def _copy_dense(block: Block, codes: Codes) -> Block:
    return Block.build(block.region, codes, lambda at, _: block.dense_tile(at))
