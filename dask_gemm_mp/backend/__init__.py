"""Multiplying blocks of tiles on one device, CPU or GPU. Nothing here imports Dask."""
