"""Dask graphs whose keys are blocks, written with Dask's public API alone."""
