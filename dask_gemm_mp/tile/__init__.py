"""Data with its scale: tiles, and the blocks of tiles that Dask stores and moves."""

from dask_gemm_mp.tile.block import Block, Region, Span
from dask_gemm_mp.tile.dense import Tile
from dask_gemm_mp.tile.factored import AnyTile, FactoredTile
from dask_gemm_mp.tile.memory import allocate

__all__ = ["AnyTile", "Block", "FactoredTile", "Region", "Span", "Tile", "allocate"]
