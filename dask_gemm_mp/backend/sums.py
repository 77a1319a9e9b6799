"""The sums of an update: the arrays that products are added to, and how they end up."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from dask_gemm_mp.tile import DenseTile, Region, Tile, scaling
from dask_gemm_mp.tile.block import Index, OutputBuffers
from dask_gemm_mp.tile.devices import Array, Mask
from dask_gemm_mp.tile.formats import FLOAT32, FLOAT64, Codes, Format

#: A weight and the tile that it multiplies.
Term = tuple[float, DenseTile]
#: For each position in a block, the weights and tiles whose sum is its total.
Totals = Mapping[Index, list[tuple[float, Tile]]]


class Allocator(NamedTuple):
    """How a device provides the memory of `Sums`."""

    #: ``allocate(use, shape, dtype)`` is a scratch array, valid until the next one for `use`.
    allocate: Callable[[str, tuple[int, int], DTypeLike], Array]
    #: Whether a new scratch array is zero throughout.
    is_zeroed: bool
    #: This fills the data of some tiles with zeros.
    clear: Callable[[list[DenseTile]], None]
    #: This marks the tiles whose output buffers the device's BLAS should add to.
    find_writable: Callable[[OutputBuffers], Mask]


class Sums:
    """The accumulators of one update: output buffers where they suit, and else scratch arrays.

    Products of different formats or scales cannot share an array, so a tile may have several.
    A tile that only gets products of factors needs none if it may be compressed. The low-rank
    kernel then keeps its sum in `held`.
    """

    def __init__(
        self, output_buffers: OutputBuffers, name: str, symmetric: bool, allocator: Allocator
    ) -> None:
        """Sums that are alive together have different names, and may share their buffers."""
        self.output_buffers = output_buffers
        self.region = output_buffers.region
        self.name = name
        #: Whether B is Aᵀ and the block lies on the diagonal, so only its upper triangle counts.
        self.symmetric = symmetric
        #: For each tile that may be compressed, the format whose bytes it must beat; else ZERO.
        self.dense_formats = np.zeros_like(output_buffers.codes)
        #: Whether the result is float32, so that no direction of a compressed sum may be wider.
        self.narrow = False
        #: The compressed sums that earlier updates left, by their index in the matrix.
        self.carried: Mapping[Index, Tile] = {}
        #: The sums that are now whole tiles and have no accumulator, by their index in the matrix.
        self.held: dict[Index, Tile] = {}
        self._allocator = allocator
        #: The tiles whose output buffers hold one of these sums.
        self._in_place = np.zeros(self.region.numblocks, bool)
        #: For each format and exponent, a scratch array and which of its tiles are in use.
        self._scratch_arrays: dict[tuple[Format, int], tuple[Array, Mask]] = {}

    def allow_compression(
        self, dense_formats: Codes, narrow: bool, carried: Mapping[Index, Tile]
    ) -> None:
        """Start from the tiles `carried`, and let products of factors be summed as factors."""
        self.dense_formats = dense_formats
        self.narrow = narrow
        self.carried = carried
        self.held = dict(carried)

    def forget(self, rows: Mask) -> None:
        """Drop what was added to these tile rows, and leave their output buffers zero and free."""
        stale = self._in_place & rows[:, None]
        sums = [
            DenseTile.of(self.output_buffers.places[r, c]) for r, c in np.argwhere(stale).tolist()
        ]
        self.output_buffers.free |= stale
        self._in_place[rows] = False
        for key, (_, used) in self._scratch_arrays.items():
            if self._allocator.is_zeroed:  # Otherwise `scratch` clears a tile when it is next used.
                sums += self._scratch_tiles(*key, used & rows[:, None])
            used[rows] = False
        self._allocator.clear(sums)

        forgotten = {self.region.rows.tiles[r] for r in np.flatnonzero(rows)}
        self.held = {(i, j): tile for (i, j), tile in self.held.items() if i not in forgotten}
        for (i, j), tile in self.carried.items():
            if i in forgotten:
                self.held[i, j] = tile

    def can_sum_in_place(self, fmt: Format, exponent: int) -> Mask:
        """Mark the tiles whose output buffers can take sums of this format and exponent."""
        if exponent:
            return np.zeros(self.region.numblocks, bool)
        available = self.output_buffers.free | self._in_place
        has_format: Mask = self.output_buffers.codes == fmt.code
        return has_format & available & self._writable

    def claim_buffers(self, tiles: Mask) -> None:
        """Take the output buffers of `tiles`, so that no other `Sums` adds to them."""
        self._in_place |= tiles
        self.output_buffers.free &= ~tiles

    @cached_property
    def _writable(self) -> Mask:
        return self._allocator.find_writable(self.output_buffers)

    def scratch(self, fmt: Format, exponent: int, tiles: Mask) -> Array:
        """Return the scratch array for a format and exponent. Any of `tiles` new to it are zero."""
        if (fmt, exponent) not in self._scratch_arrays:
            use = f"{self.name} {len(self._scratch_arrays)}"
            array = self._allocator.allocate(use, self.region.shape, fmt.dtype)
            self._scratch_arrays[fmt, exponent] = array, np.zeros(self.region.numblocks, bool)
        array, used = self._scratch_arrays[fmt, exponent]
        if not self._allocator.is_zeroed:
            self._allocator.clear(self._scratch_tiles(fmt, exponent, tiles & ~used))
        used |= tiles
        return array

    def _scratch_tiles(self, fmt: Format, exponent: int, tiles: Mask) -> list[DenseTile]:
        array, _ = self._scratch_arrays[fmt, exponent]
        positions = np.argwhere(tiles).tolist()
        return [DenseTile(array[self.region.packed((r, c))], fmt, exponent) for r, c in positions]

    def matrix(self, fmt: Format, exponent: int, tiles: Mask) -> Array:
        """Return an array with all tile positions, in which to add such sums to `tiles`."""
        packed = self.output_buffers.packed
        if packed is None or (tiles & ~self.can_sum_in_place(fmt, exponent)).any():
            return self.scratch(fmt, exponent, tiles)
        self.claim_buffers(tiles)
        return packed

    def places(self, tiles: Mask, fmt: Format = FLOAT64, exponent: int = 0) -> dict[Index, Array]:
        """Give a row-major array for each of `tiles` by position, to add products to.

        It is in `fmt`, which is float64 or float32, and its values count 2**exponent times.
        """
        in_place = tiles & self.can_sum_in_place(fmt, exponent)
        self.claim_buffers(in_place)
        in_scratch = tiles & ~in_place
        scratch = self.scratch(fmt, exponent, in_scratch) if in_scratch.any() else None
        places = {}
        for r, c in np.argwhere(tiles).tolist():
            if scratch is None or in_place[r, c]:
                places[r, c] = self.output_buffers.places[r, c]
            else:
                places[r, c] = scratch[self.region.packed((r, c))]
        return places

    def terms(self, at: Index) -> list[DenseTile]:
        """List the tiles whose sum is the total at a position, leaving out one that is `held`."""
        tiles = []
        if self._in_place[at]:
            tiles.append(DenseTile.of(self.output_buffers.places[at]))
        for (fmt, exponent), (array, used) in self._scratch_arrays.items():
            if used[at]:
                tiles.append(DenseTile(array[self.region.packed(at)], fmt, exponent))
        return tiles


@dataclass(frozen=True)
class Finish:
    """How a block of the result is made from its sums: their weights, and each tile's format."""

    region: Region
    codes: Codes
    #: The dtype of the result. If it is float32, values are rounded to that before narrowing.
    dtype: np.dtype[Any]
    alpha: float
    beta: float
    #: Whether this is a diagonal block of a symmetric result, with only its upper tiles summed.
    symmetric: bool = False
    #: Whether each tile must have its format. If not, one that has no terms is zero.
    exact: bool = True
    #: The error that compressing a tile may add, in root mean square over its entries; 0 for none.
    per_entry: float = 0.0
    #: A further error, in the Frobenius norm, that the tiles which are compressed may share.
    unspent: float = 0.0
    #: Whether it sums integers that might pass 2⁵³, which is then an error.
    may_overflow: bool = False


def sum_format(terms: Sequence[Term]) -> Format:
    """Choose float32 to add `terms` in if all are float32 and stay in its range, else float64."""
    _, first = terms[0]
    for weight, tile in terms:
        if tile.format is not FLOAT32 or tile.exponent != first.exponent:
            return FLOAT64
        if not 2**-20 <= abs(weight) <= 2**20:
            return FLOAT64
    return FLOAT32


def product_scale(fmt: Format, exponents: tuple[int, int]) -> tuple[Format, int, float]:
    """Give the sum's format and exponent, and BLAS's α, for operands with these `exponents`."""
    accumulator = FLOAT64 if fmt is FLOAT64 else FLOAT32
    exponent = scaling.sum_exponent(fmt, exponents)
    alpha = 2.0 ** (sum(exponents) - exponent)
    return accumulator, exponent, alpha
