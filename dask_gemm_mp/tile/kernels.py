"""What a device does to tiles, and the one place that picks the device.

`host_kernels` and `gpu_kernels` implement it, and each backend includes one of them.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Protocol

from dask_gemm_mp.tile.devices import Array, device_of
from dask_gemm_mp.tile.formats import Format

if TYPE_CHECKING:  # Tiles import this module.
    from dask_gemm_mp.tile.dense import DenseTile
    from dask_gemm_mp.tile.protocol import Tile

#: A tile, a format for it, and the array for its new data.
Conversion = tuple["DenseTile", Format, Array]
#: An array to add to, and the tiles and float64 vectors whose products are added.
Row = tuple[Array, Sequence[tuple["Tile", Array]]]


class BatchKernels(Protocol):
    """The kernels that take many tiles at once, so that a GPU needs only a few launches."""

    def convert(self, jobs: Iterable[Conversion]) -> list[DenseTile]:
        """Do `scaling.convert` for each job. A CPU finishes one before it asks for the next."""

    def extents(self, tiles: Sequence[DenseTile]) -> None:
        """Measure `tiles`, and fill in the `known_extent` of each."""

    def apply(self, rows: Sequence[Row], exponent: int, entries: int = 0) -> None:
        """For each ``(out, products)``, add Σ tile @ vectors / 2**exponent to `out`.

        By the `entries` of all tiles, a CPU decides whether to use threads and compiled loops.
        """

    def log2_norms(self, tiles: Sequence[Tile]) -> list[float]:
        """Compute log2 of each tile's Frobenius norm, which is NaN unless it is finite."""


class Kernels(BatchKernels, Protocol):
    """All that tiles and blocks ask of a device."""

    @property
    def FACTOR_ORDER(self) -> str:
        """The memory order in which factored tiles read vectors fastest, as `astype` takes it."""

    def write(
        self,
        tile: DenseTile,
        out: Array,
        fmt: Format,
        exponent: int,
        flush: float = 0.0,
        limit: float = math.inf,
    ) -> None:
        """Write `tile` to `out` as data in `fmt`, by the fields of a `scaling.Rounding`."""

    def mirror(self, tile: DenseTile) -> Array:
        """Return the data of `DenseTile.mirrored`."""

    def multiply_vectors(self, tile: DenseTile, vectors: Array, exponent: int, bulk: bool) -> Array:
        """Do `DenseTile.apply`."""

    def piece_height(self, packed: Array, count: int) -> int:
        """How many rows of a packed block to multiply by `count` vectors at once; 0 for by tile."""


@functools.cache
def on(device: str) -> Kernels:
    """Return the kernels for "cpu" or "gpu"."""
    from dask_gemm_mp.tile import gpu_kernels, host_kernels  # They import tiles in their turn.

    return gpu_kernels if device == "gpu" else host_kernels


def of(array: Array) -> Kernels:
    """Return the kernels of the device that holds `array`."""
    return on(device_of(array))
