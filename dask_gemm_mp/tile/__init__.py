"""Data with its scale: tiles, and the blocks of tiles that Dask stores and moves."""

from dask_gemm_mp.tile.block import Block, Region, Span
from dask_gemm_mp.tile.dense import DenseTile
from dask_gemm_mp.tile.factored import FactoredTile, is_factored
from dask_gemm_mp.tile.memory import allocate
from dask_gemm_mp.tile.protocol import Tile

__all__ = [
    "Block",
    "DenseTile",
    "FactoredTile",
    "Region",
    "Span",
    "Tile",
    "allocate",
    "is_factored",
]
