"""What a device must offer to multiply blocks, and the choice of the running task's device."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from dask_gemm_mp.tile import Block, DenseTile, devices
from dask_gemm_mp.tile.block import Index, OutputBuffers
from dask_gemm_mp.tile.devices import Array, Mask
from dask_gemm_mp.tile.formats import Format
from dask_gemm_mp.tile.kernels import BatchKernels

if TYPE_CHECKING:  # Only annotations need these.
    from dask_gemm_mp.backend.integer_units import IntegerUnits
    from dask_gemm_mp.backend.method import Step
    from dask_gemm_mp.backend.packing import Operand
    from dask_gemm_mp.backend.sums import Finish, Sums, Term

#: A tile at its position in a block, and a format to round it to.
Trial = tuple[Index, DenseTile, Format]


class Backend(BatchKernels, Protocol):
    """A device. It gets whole blocks, and batches their tiles in its own way.

    `cpu` and `cuda` implement it. Its arrays are strided views in either memory order.
    """

    @property
    def FLOAT32_IS_FASTER(self) -> bool:
        """Whether it is worth running part of a float64 product in float32."""

    @property
    def int8(self) -> IntegerUnits:
        """Its integer units."""

    def runs_as(self, fmt: Format) -> Format:
        """The format in which this device runs a product planned in `fmt`."""

    @property
    def pack(self) -> Callable[[Block, Mask, Format, str], Operand]:
        """``pack(block, used, fmt, side)`` is an operand, valid until the next one for `side`."""

    @property
    def new_sums(self) -> Callable[[OutputBuffers, str, bool], Sums]:
        """This device's kind of `Sums`."""

    def multiply(
        self, a: Operand, b: Operand, mask: Mask, exponents: tuple[int, int], sums: Sums
    ) -> None:
        """Add the products (i, l, j) in `mask`, whose tiles have these `exponents`, to `sums`."""

    def try_formats(
        self, trials: list[Trial], dtype: np.dtype[Any]
    ) -> Iterator[tuple[Trial, list[float]]]:
        """Round each trial's tile, and yield log2 of the norms of its error and of its values.

        The values are those in `dtype`, and both norms are divided by ``2**tile.top``.
        """

    def probe_products(self, step: Step, omega: Array, scales: tuple[int, int]) -> Array:
        """Compute Σ A(i,l)·(B(l,j)·Ω(j)) over a step's products, in float64.

        A and B are divided by 2 to the powers `scales`.
        """

    def probe_sums(self, sums: Sums, omega: Array, scale: int) -> Array:
        """Compute ``sums @ omega / 2**scale`` in float64.

        A diagonal tile of a symmetric block counts as its upper triangle, mirrored.
        """

    def finish(
        self,
        spec: Finish,
        terms: Mapping[Index, Sequence[Term]],
        wide: Mask,
        output_buffers: OutputBuffers,
    ) -> dict[Index, DenseTile]:
        """Add up each position's terms in its output buffer, where one of them may lie already.

        Terms add in float64 where `wide` says so, and else in their `sum_format`. In a symmetric
        block only the upper tiles have terms, and the lower triangle is copied from theirs.
        """

    def gemm(self, a: Array, b: Array, out: Array, fmt: Format, alpha: float = 1.0) -> None:
        """``out += alpha * a @ b``, for arrays in `fmt` and a row-major `out`."""

    def trsm(self, a: Array, x: Array, fmt: Format, upper: bool = False) -> None:
        """``x ← x @ inv(a).T`` in place, for a row-major `x` and a lower or `upper` triangle."""

    def potrf(self, a: Array) -> int:
        """Overwrite the upper triangle of a contiguous `a` with U, where a = UᵀU.

        It gives LAPACK's info: 0, or the order of the first minor that is not positive definite.
        The diagonal then holds U's up to that minor's last entry, which is its pivot.
        """


def current() -> Backend:
    """The backend of the running task."""
    from dask_gemm_mp.backend import cpu, cuda  # They import this module in their turn.

    return cuda if devices.current.get() == "gpu" else cpu
