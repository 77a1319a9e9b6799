"""Zarr arrays, h5py datasets and memmaps as inputs, which workers read a tile at a time.

The reading is done in `storage.readers`. That package lies above this one, so it adds its
functions to `OPENERS` when it is imported, which ``import dask_gemm_mp`` always does.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from dask_gemm_mp.matrix.loading import TileFunction


@dataclass(frozen=True)
class OnDisk:
    """A matrix that is read later. A read raises `ValueError` if its files have changed."""

    shape: tuple[int, int]
    dtype: np.dtype[Any]
    read: TileFunction

    def __call__(self, rows: slice, cols: slice) -> Any:
        return self.read(rows, cols)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        height, width = self.shape
        return np.asarray(self.read(slice(0, height), slice(0, width)), dtype)


#: The function that finds the files of an array, by the package that defines the array's type.
OPENERS: dict[str, Callable[[Any], OnDisk | None]] = {}


def on_disk(x: Any) -> OnDisk | None:
    """The 2-D array `x` by its files, or None if another process could not read it from there."""
    # A subclass of ndarray from any package may be a view of a memmap.
    package = "numpy" if isinstance(x, np.ndarray) else type(x).__module__.partition(".")[0]
    if package not in OPENERS:
        return None
    return OPENERS[package](x)
