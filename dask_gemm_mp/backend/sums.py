"""The sums of an update: where they end up, and what each backend's accumulators must offer."""

from __future__ import annotations

import abc
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dask_gemm_mp.tile import AnyTile, Region, Tile, scaling
from dask_gemm_mp.tile.block import Index, OutputBuffers
from dask_gemm_mp.tile.devices import Array, Mask
from dask_gemm_mp.tile.formats import FLOAT32, FLOAT64, Codes, Format

#: A weight and the tile that it multiplies.
Term = tuple[float, Tile]
#: For each position in a block, the weights and tiles whose sum is its total.
Totals = Mapping[Index, list[tuple[float, AnyTile]]]


class Sums(abc.ABC):
    """The accumulators of one update. Each backend lays them out as suits its BLAS.

    Products of different formats or scales cannot share an array, so a tile may have several.
    A tile that only gets products of factors needs none if it may be compressed. The low-rank
    kernel then keeps its sum in `held`.
    """

    def __init__(self, output_buffers: OutputBuffers, name: str, symmetric: bool) -> None:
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
        self.carried: Mapping[Index, AnyTile] = {}
        #: The sums that are now whole tiles and have no accumulator, by their index in the matrix.
        self.held: dict[Index, AnyTile] = {}

    def allow_compression(
        self, dense_formats: Codes, narrow: bool, carried: Mapping[Index, AnyTile]
    ) -> None:
        """Start from the tiles `carried`, and let products of factors be summed as factors."""
        self.dense_formats = dense_formats
        self.narrow = narrow
        self.carried = carried
        self.held = dict(carried)

    def forget(self, rows: Mask) -> None:
        """Drop what was added to these tile rows, and leave their output buffers zero and free."""
        self.forget_dense(rows)
        forgotten = {self.region.rows.tiles[r] for r in np.flatnonzero(rows)}
        self.held = {(i, j): tile for (i, j), tile in self.held.items() if i not in forgotten}
        for (i, j), tile in self.carried.items():
            if i in forgotten:
                self.held[i, j] = tile

    @abc.abstractmethod
    def places(self, tiles: Mask) -> dict[Index, Array]:
        """Give a row-major float64 array to add products to, for each of `tiles` by position."""

    @abc.abstractmethod
    def terms(self, at: Index) -> list[Tile]:
        """List the tiles whose sum is the total at a position, leaving out one that is `held`."""

    @abc.abstractmethod
    def forget_dense(self, rows: Mask) -> None:
        """Do the part of `forget` that concerns the accumulators."""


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
