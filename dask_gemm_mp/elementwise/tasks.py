"""Elementwise arithmetic on blocks, which keeps zero tiles and factors where it can."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from dask_gemm_mp.lowrank.sum_tasks import Allowance, add_tiles
from dask_gemm_mp.lowrank.tile import LowRankTile
from dask_gemm_mp.tile import Block, DenseTile, Region, Tile, is_factored, scaling
from dask_gemm_mp.tile.block import Index
from dask_gemm_mp.tile.devices import Floats, Mask, library, move
from dask_gemm_mp.tile.formats import (
    FLOAT64,
    FORMATS,
    INT8,
    NEGATED,
    WIDER,
    ZERO,
    Codes,
    exact_format,
)
from dask_gemm_mp.tile.placement import Ints


def read_diagonal(block: Block) -> dict[int, Floats] | None:
    """The block's parts of the main diagonal, by their first rows; None if it has other entries."""
    region = block.region
    parts = {}
    for at, index in region:
        if index not in block.tiles:
            continue
        first_row = region.rows.starts[at[0]]
        first_col = region.cols.starts[at[1]]
        values = move(block.tiles[index].values(), "cpu")
        diagonal = values.diagonal(first_row - first_col)
        if np.count_nonzero(values) > np.count_nonzero(diagonal):
            return None
        if diagonal.size:
            parts[max(first_row, first_col)] = diagonal.copy()
    return parts


def keeps_zeros(name: str, scalar: float) -> bool:
    """Whether zero times `scalar`, or divided by it, is zero and not NaN."""
    return math.isfinite(scalar) and (scalar != 0 or name == "mul")


def elementwise(
    region: Region,
    codes: Codes,
    max_bytes: Ints,
    dtype: np.dtype[Any],
    name: str,
    left: Sequence[Block] | float,
    right: Sequence[Block] | float,
    recompress: tuple[Mask, Allowance] | None = None,
) -> Block:
    """The operator `name` on two blocks, or on a block and a scalar.

    It makes the tiles that are not ZERO in `codes`. Each is factors of at most `max_bytes`, or else
    is rounded to `codes`. `recompress` says where two factored tiles may add up to one.
    """
    operands = [x if isinstance(x, float) else Block.gather(region, x) for x in (left, right)]
    blocks = [x for x in operands if isinstance(x, Block)]
    scalar = next((x for x in operands if isinstance(x, float)), None)
    operation = _Operation(name, operands, blocks, scalar, dtype, codes, max_bytes, recompress)

    dense_codes = codes
    for block in blocks:
        # A merged tile may be wider than its map says.
        dense_codes = WIDER[dense_codes, block.dense_codes]
    dense_codes[codes == ZERO.code] = ZERO.code

    factored: dict[Index, LowRankTile] = {}
    if scalar is None or keeps_zeros(name, scalar):
        for at, index in region:
            if dense_codes[at] == ZERO.code:
                continue
            found = operation.make_factors(at, index)
            if found is not None and all(tile.nbytes <= max_bytes[at] for tile in found):
                dense_codes[at] = ZERO.code
                factored.update((index, tile) for tile in found)
    dense = Block.build(region, dense_codes, operation.make_dense)
    return dense.with_extents().including(factored)


@dataclass(frozen=True)
class _Operation:
    """One call of `elementwise`. `at` is a tile's place in the block; `index`, in the matrix."""

    name: str
    operands: list[Block | float]
    blocks: list[Block]  #: The operands that are not the scalar.
    scalar: float | None
    dtype: np.dtype[Any]
    codes: Codes
    max_bytes: Ints
    recompress: tuple[Mask, Allowance] | None

    @property
    def is_sum(self) -> bool:
        return self.name in ("add", "sub")

    def signed_terms(self, index: Index) -> list[Any]:
        """The terms of a sum that are not zero tiles, with the second negated in a difference."""
        terms = []
        for block, negate in zip(self.blocks, (False, self.name == "sub"), strict=True):
            if index in block.tiles:
                terms.append(scaling.scale_by_power(block.tiles[index], 0, negate))
        return terms

    def make_dense(self, at: Index, index: Index) -> DenseTile:
        """The result as a dense tile."""
        if self.is_sum and sum(index in block.tiles for block in self.blocks) == 1:
            [term] = self.signed_terms(index)
            return term.dense()  # type: ignore[no-any-return]
        # A scalar need not be a float32 number, nor even in its range, and CuPy flushes float32
        # subnormals. Both cases work in float64. Rounding twice in that way gives the same bits.
        on_cpu = library() is np
        work = self.dtype if on_cpu and self.scalar is None else np.float64
        left, right = (
            x if isinstance(x, float) else x.dense_tile(at).values(work) for x in self.operands
        )
        result = getattr(operator, self.name)(left, right)
        if on_cpu:
            return DenseTile.of(result.astype(self.dtype, copy=False))
        return DenseTile.of(DenseTile.of(result).values(self.dtype))

    def make_factors(self, at: Index, index: Index) -> list[LowRankTile] | None:
        """The result as factors: no tile if it is zero, and None if it must be dense."""
        tiles: list[Any] = [block.tiles[index] for block in self.blocks if index in block.tiles]
        if not all(map(is_factored, tiles)):
            return None
        if not tiles:
            return []
        if self.scalar:
            fraction, power = math.frexp(self.scalar)
            if self.name == "mul":
                return [tiles[0].times(fraction, power)]
            return [tiles[0].times(1 / fraction, -power)]
        if not self.is_sum:
            return None
        terms = self.signed_terms(index)
        if len(terms) == 1:
            return terms
        if self.recompress is None:
            return None
        wanted, allowance = self.recompress
        if not wanted[at]:
            return None
        return add_tiles(
            terms,
            index,
            allowance,
            self.dtype,
            max_bytes=int(self.max_bytes[at]),
            dense_bytes=math.prod(terms[0].shape) * FORMATS[self.codes[at]].itemsize,
        )


def shift(
    region: Region, power: int, negate: bool, dtype: np.dtype[Any], blocks: Sequence[Block]
) -> Block:
    """The tiles of `region` times ±2**power, in the formats that they have.

    This is exact, except that entries overflow and underflow as they do in `dtype`.
    """
    shifted: dict[Index, Tile] = {}
    for index, tile in Block.gather(region, blocks).tiles.items():
        if isinstance(tile, DenseTile) and _leaves_range(tile, power, dtype):
            shifted[index] = _shift_and_round(tile, power, negate, dtype)
        else:
            shifted[index] = scaling.scale_by_power(tile, power, negate)
    return Block.collect(region, shifted)


def _leaves_range(tile: DenseTile, power: int, dtype: np.dtype[Any]) -> bool:
    """Whether a narrow tile times 2**power has entries outside the normal numbers of `dtype`.

    Such a tile has a scale of its own, with which it would hold values that `dtype` cannot.
    """
    if power == 0 or tile.format is FLOAT64 or not all(tile.shape):
        return False
    limits = np.finfo(dtype)
    if power > 0:
        return tile.top + power > limits.maxexp
    return tile.reaches_below(limits.minexp - power)


def _shift_and_round(tile: DenseTile, power: int, negate: bool, dtype: np.dtype[Any]) -> DenseTile:
    """`tile` times ±2**power, rounded to `dtype`. That adds no digits, so its format holds it."""
    fmt = FORMATS[NEGATED[tile.format.code]] if negate else tile.format
    exponent = tile.exponent + power
    values = move(tile.values(), "cpu")
    with np.errstate(all="ignore"):
        rounded = np.ldexp(-values if negate else values, power).astype(dtype)
        if fmt is exact_format(dtype):
            return DenseTile.of(rounded).on(tile.device)
        data = np.ldexp(rounded.astype(np.float64), -exponent)
        if fmt is not INT8:
            largest = np.abs(data[np.isfinite(data)]).max(initial=0)
            is_too_large = largest > float(ml_dtypes.finfo(fmt.dtype).max)
        elif np.isfinite(data).all():
            is_too_large = data.max() > np.iinfo(np.int8).max
        else:
            raise OverflowError(
                f"scaling overflows {dtype}, and int8 cannot hold inf; "
                "give the matrix a float format first, with with_precision"
            )
        if is_too_large:  # It was rounded up to a power of 2.
            data /= 2
            exponent += 1
        return DenseTile(data.astype(fmt.dtype).view(fmt.carrier), fmt, exponent).on(tile.device)
