"""Data with its scale: tiles, and the blocks of tiles that Dask stores and moves."""

from dask_gemm_mp.lowrank.tile import AnyTile, LowRankTile
from dask_gemm_mp.tile.block import Block, Region, Span
from dask_gemm_mp.tile.dense import Tile
from dask_gemm_mp.tile.memory import allocate

__all__ = ["AnyTile", "Block", "LowRankTile", "Region", "Span", "Tile", "allocate"]
