"""What a device offers for products of int8 matrices, which `slices` puts together.

Both operands are seen as *lines* along the inner dimension: the rows of A, and the columns of B.
An entry is cut into signed digits of base 256, the most significant first. A *slice* is the matrix
of one digit of each entry.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from dask_gemm_mp.tile import DenseTile
from dask_gemm_mp.tile.devices import Array, Floats
from dask_gemm_mp.tile.formats import Format

#: ``gemm(a, b, out, add)`` sets the row-major int32 `out` to ``a @ b.T``, or with `add` adds that.
IntegerGemm = Callable[[Array, Array, Array, bool], None]

#: The largest magnitude of an int8.
FULL_RANGE = 128


class Kernel(NamedTuple):
    """An int8 product with int32 sums, which has passed `is_exact` on this device."""

    name: str  #: The library and the instruction set.
    format: Format  #: The format that its flops count under.
    gemm: IntegerGemm
    rate: float  #: Its measured rate over float64's.
    #: It is exact if no entry of `b` is larger than this in magnitude.
    largest: int = FULL_RANGE


class Cut(NamedTuple):
    """The slices of ``rint(tile * factors) - offset``, with the product taken in float64.

    The digits lie in [-128, 127], and the numbers are small enough to have such digits.
    """

    tile: DenseTile
    factors: Floats  #: One for each row of the tile, on the host.
    offset: int
    out: Array  #: int8, indexed by slice, row and column.


class Addition(NamedTuple):
    """``out += (Σₙ sums[n] / 256ⁿ) * row_scales[:, None] * col_scales``.

    It is computed in float64 in that order, with no fused operation, and by Horner's rule from the
    last of `sums`. A float32 `out` is rounded once, at the end.
    """

    out: Array
    sums: Array  #: int32, indexed by level, row and column.
    row_scales: Floats  #: These two are on the host.
    col_scales: Floats


class IntegerUnits(Protocol):
    """A device's side of products in slices. All devices give the same bits."""

    @property
    def PATCH_SIDE(self) -> int:
        """The side of the int32 sums that one call should make."""

    def kernel(self, largest: int = FULL_RANGE) -> Kernel | None:
        """Give the fastest kernel that is exact for a `b` with entries up to `largest`, if any."""

    def reads_in_place(self, lines: Array) -> bool:
        """Say whether the kernels take this int8 matrix as it lies in memory."""

    def new_slices(self, use: str, shape: tuple[int, int, int], column_major: bool) -> Array:
        """Give memory for `Cut.out`, valid until this thread next asks for `use`.

        `column_major` is the order of the tiles, which a device may keep.
        """

    def new_sums(self, shape: tuple[int, int, int]) -> Array:
        """Give memory for `Addition.sums`, valid until this thread's next call."""

    def measure_rows(self, tiles: Sequence[DenseTile]) -> list[tuple[Floats, Floats]]:
        """Find each row's largest magnitude and its sum of squares, for finite `tiles`."""

    def cut(self, cuts: Sequence[Cut]) -> None:
        """Write the slices of some tiles."""

    def add(self, additions: Sequence[Addition]) -> None:
        """Add scaled sums to arrays that do not overlap."""


def is_exact(multiply: Callable[[Array, Array], Array], largest: int = FULL_RANGE) -> bool:
    """Test ``multiply(a, b)``, which is to be ``a @ b.T`` on the host, on input that saturates.

    Without VNNI, x86 adds pairs of products in 16 bits. Some libraries pass sums through float32.
    Either goes wrong silently, so the rows hold the extremes, and give odd sums beyond 2²⁴.
    """
    depth = 2560
    rng = np.random.default_rng(0)
    a = rng.integers(-128, 128, (35, depth))
    b = rng.integers(-largest, min(largest, 127), (50, depth), endpoint=True)
    for lines, bound in ((a, FULL_RANGE), (b, largest)):
        lines[0] = lines[2] = -bound
        lines[1] = lines[3] = min(bound, 127)
        lines[2:4, 0] = 1
    exact = a.astype(np.float64) @ b.T.astype(np.float64)
    # Libraries have other code for a single row or column.
    parts = [(slice(None), slice(None)), (slice(1, 2), slice(None)), (slice(None), slice(0, 1))]
    return all(
        np.array_equal(multiply(a[i].astype(np.int8), b[j].astype(np.int8)), exact[i, j])
        for i, j in parts
    )
