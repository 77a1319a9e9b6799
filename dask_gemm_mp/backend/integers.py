"""Checking that arithmetic on integers stays exact in float64, or raising `OverflowError`.

Float64 holds every integer up to 2⁵³. So a sum of integers is exact, in whatever order BLAS takes
it, if the magnitudes of its terms add up to less than that.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from dask_gemm_mp.tile import Block, Region
from dask_gemm_mp.tile.devices import Floats

LARGEST_EXACT = 2**53

#: A weight, and the blocks whose product it multiplies: two of them, or one alone.
Summand = tuple[float, Sequence[Block]]


def largest_integer(dtype: np.dtype[Any], values: Any = None) -> int | None:
    """A bound on the magnitudes in an array of `dtype`, or None if they are not integers.

    If its `values` are at hand, they give a tighter bound for wide integers.
    """
    if dtype.kind == "b":
        return 1
    if dtype.kind not in "iu":
        return None
    if dtype.itemsize > 2 and isinstance(values, np.ndarray):
        return max(int(values.max(initial=0)), -int(values.min(initial=0)))
    limits = np.iinfo(dtype)
    return min(max(limits.max, -limits.min), LARGEST_EXACT)


def keeps_integers(*scalars: float) -> bool:
    """Whether a product of integers with this α and β must be exact."""
    return all(abs(x) <= LARGEST_EXACT and x == int(x) for x in scalars)


def check_magnitudes(magnitudes: Any) -> None:
    """Refuse magnitudes that float64 may not hold exactly."""
    # 2⁵³ + 1 rounds to 2⁵³, so that value itself may already be wrong.
    if np.max(magnitudes, initial=0) >= LARGEST_EXACT:
        raise OverflowError(
            "sums or products of these integers reach 2**53, past which float64 cannot hold them "
            "exactly; to accept rounding, convert an operand to float, as with 1.0 * A"
        )


class OverflowCheck:
    """The check of a sum whose terms come one by one. Their largest entries settle most sums.

    If they do not, the terms must come again, and their magnitudes are added up entry by entry.
    """

    def __init__(self) -> None:
        self._bound = 0.0
        self._magnitudes: Floats | float = 0.0

    def add_bound(self, summand: Summand) -> None:
        self._bound += _bound(summand)

    def is_settled_with(self, last: Sequence[Summand]) -> bool:
        """Add the `last` terms, which do not come again. Say whether the sum must be exact."""
        if self._bound + sum(map(_bound, last)) < LARGEST_EXACT:
            return True
        for summand in last:
            self.add_magnitudes(summand)
        return False

    def add_magnitudes(self, summand: Summand) -> None:
        """Refuse the sum as soon as it may not be exact."""
        self._magnitudes = self._magnitudes + _magnitudes(summand)
        check_magnitudes(self._magnitudes)


def check_stack(alpha: float, a: Floats, b: Floats, beta: float, c: Floats) -> None:
    """Refuse αAB + βC on stacks of matrices, if it may not be exact."""
    if not keeps_integers(alpha, beta):
        return
    left = abs(alpha) * np.abs(a)
    right = np.abs(b)
    addend = abs(beta) * np.abs(c)
    bound = left.max(initial=0) * right.max(initial=0) * a.shape[-1] + addend.max(initial=0)
    if bound >= LARGEST_EXACT:
        check_magnitudes(left @ right + addend)


def check_block(region: Region, blocks: Sequence[Block]) -> Block:
    """Gather the tiles of `region`, which one operation made, unless it may have rounded them."""
    block = Block.gather(region, blocks)
    check_magnitudes(_peak(block))
    return block


def _peak(block: Block) -> float:
    """Find the largest magnitude in `block`."""
    tiles = (tile.dense() for tile in block.tiles.values())
    return max((tile.extent.peak * 2.0**tile.exponent for tile in tiles), default=0.0)


def _bound(summand: Summand) -> float:
    """Bound all of a summand's `_magnitudes` by the largest entries of its blocks."""
    weight, (first, *others) = summand
    bound = abs(weight) * _peak(first)
    for block in others:
        bound *= block.region.rows.length * _peak(block)
    return bound


def _magnitudes(summand: Summand) -> Floats:
    """Compute |weight|·|A|·|B|, entry by entry."""
    weight, (first, *others) = summand
    total = abs(weight) * _absolute_values(first)
    for block in others:
        total = total @ _absolute_values(block)
    return total


def _absolute_values(block: Block) -> Floats:
    block = block.on("cpu")
    values = np.zeros(block.region.shape)
    for at, index in block.region:
        if index in block.tiles:
            block.tiles[index].write(values[block.region.packed(at)])
    return np.abs(values)
