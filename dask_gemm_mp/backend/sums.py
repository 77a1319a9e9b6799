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
    A tile that only gets thin terms needs none, if it may be compressed.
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

    def keep_compressed(
        self, dense_formats: Codes, narrow: bool, carried: Mapping[Index, AnyTile]
    ) -> None:
        """Start from the tiles `carried`, and recompress each with the thin terms that it gets."""
        self.dense_formats = dense_formats
        self.narrow = narrow
        self.carried = carried
        self.held = dict(carried)

    def forget(self, rows: Mask) -> None:
        """Drop what was added to these tile rows, and leave their homes zero and free."""
        self.forget_dense(rows)
        gone = {self.region.rows.tiles[r] for r in np.flatnonzero(rows)}
        self.held = {k: tile for k, tile in self.held.items() if k[0] not in gone}
        self.held.update((k, tile) for k, tile in self.carried.items() if k[0] in gone)

    @abc.abstractmethod
    def places(self, tiles: Mask) -> dict[Index, Array]:
        """For each of `tiles`, by its position, a row-major float64 array to add products to."""

    @abc.abstractmethod
    def terms(self, at: Index) -> list[Tile]:
        """The tiles whose sum is the total at a position, but for any that is `held`."""

    @abc.abstractmethod
    def forget_dense(self, rows: Mask) -> None:
        """`forget`, for the `terms`."""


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
    """The format to add `terms` in: float32 if all are, and stay in its range; else float64."""
    exponent = terms[0][1].exponent
    single = all(
        tile.format is FLOAT32 and tile.exponent == exponent and 2**-20 <= abs(weight) <= 2**20
        for weight, tile in terms
    )
    return FLOAT32 if single else FLOAT64


def product_scale(fmt: Format, exponents: tuple[int, int]) -> tuple[Format, int, float]:
    """The format and exponent of the sum for operands with these `exponents`, and BLAS's α."""
    exponent = scaling.sum_exponent(fmt, exponents)
    return FLOAT64 if fmt is FLOAT64 else FLOAT32, exponent, 2.0 ** (sum(exponents) - exponent)
