"""Arithmetic on blocks of tiles, on NumPy and CuPy alike. Nothing here imports Dask."""
