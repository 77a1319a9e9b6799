"""Tiles that are held as low-rank factors: finding them, multiplying them and adding them.

The core imports nothing from here. It sees a `tile.LowRankTile` as a `FactoredTile`, and calls
`kernels` through `backend.low_rank_kernels`.
"""
