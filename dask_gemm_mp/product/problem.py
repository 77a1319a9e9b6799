"""The values that planning starts from: the problem, and the choice of methods for it.

None of them is ever changed. A step that refines one returns a new one: probing gives a `Problem`
whose operands are held or compressed, and the `Schedule` has the final `Problem` and `Choice`.

The tile product (i, l, j) is A(i,l)·B(l,j). An array with a value for each is called a cube.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from dask_gemm_mp.backend.cubes import without_repeats
from dask_gemm_mp.backend.integers import keeps_integers
from dask_gemm_mp.backend.machine import Machine
from dask_gemm_mp.backend.method import Facts
from dask_gemm_mp.backend.methods import SUM_FORMAT_OF, methods_in
from dask_gemm_mp.matrix.description import Matrix
from dask_gemm_mp.tile.devices import Floats
from dask_gemm_mp.tile.factored import largest_rank
from dask_gemm_mp.tile.formats import FLOAT64, ZERO, Codes, Format
from dask_gemm_mp.tile.placement import BlockSize, Grid, Ints
from dask_gemm_mp.tile.table import Summand, log2_times, smallest_tol, tol_of_sum

#: The operands of αAB + βC, as positions in `Problem.operands`.
A, B, C = range(3)
#: An inner dimension is tiny if it is this many times below the largest rank of a result's tile.
_THINNER = 2


@dataclass(frozen=True, eq=False)
class Problem:
    """αAB + βC with operands whose tiles match, and the workers and options to plan it for."""

    a: Matrix
    b: Matrix
    c: Matrix | None = None
    alpha: float = 1.0
    beta: float = 1.0
    precision: Codes | None = None  #: The map that the caller wants for the result.
    compute: Format | str | None = None
    tol: float | None = None
    atol: float | None = None
    sender: bool = False  #: Whether tiles are narrowed before they travel.
    grid: Grid | None = None  #: The process grid, if the caller chose it.
    machine: Machine = Machine()  # noqa: RUF009  It is frozen.
    block_size: BlockSize = BlockSize()  # noqa: RUF009
    look_ahead: int = 2  #: The rounds of panels that an update may hold.
    find_symmetry: bool = True

    @cached_property
    def sizes(self) -> tuple[Ints, Ints, Ints]:
        """The tile sizes along i, l and j."""
        rows, inner = self.a.table.chunks
        cols = self.b.table.chunks[1]
        return np.array(rows, np.int64), np.array(inner, np.int64), np.array(cols, np.int64)

    @property
    def shape(self) -> tuple[int, int, int]:
        """The numbers of tiles along i, l and j."""
        return *self.a.table.codes.shape, self.b.table.codes.shape[1]

    @property
    def result_shape(self) -> tuple[int, int]:
        """The numbers of tiles along i and j."""
        rows, _, cols = self.shape
        return rows, cols

    @property
    def added(self) -> Matrix | None:
        """C, if it is read."""
        return self.c if self.beta else None

    @property
    def operands(self) -> tuple[Matrix, Matrix, Matrix | None]:
        return self.a, self.b, self.added

    @cached_property
    def facts(self) -> Facts:
        """What the methods need to know of the tile products: sizes, formats and ranks."""
        a, b = self.a.table, self.b.table
        dense = a.factors is None and b.factors is None
        ranks = None if dense else (a.ranks, b.ranks)
        if dense and self._is_one_thin_term:
            inner = self.sizes[1]
            ranks = (
                np.broadcast_to(inner, a.codes.shape),
                np.broadcast_to(inner[:, None], b.codes.shape),
            )
        integers = a.largest_integer, b.largest_integer
        return Facts(self.sizes, (a.codes, b.codes), ranks, largest_integers=integers)

    @property
    def _is_one_thin_term(self) -> bool:
        """Whether the inner dimension is so tiny that A and B are the factors of the result."""
        rows, inner, cols = self.sizes
        is_tiny = 0 < _THINNER * inner.sum() <= largest_rank(rows.max(), cols.max())
        return bool(is_tiny) and self.is_probed and self.machine.device.kind == "cpu"

    def with_operands(self, a: Matrix | None, b: Matrix | None, c: Matrix | None) -> Problem:
        """Return a copy with these operands. Where one is None, the present one stays."""
        return replace(self, a=a or self.a, b=b or self.b, c=c or self.c)

    @property
    def dtype(self) -> np.dtype[Any]:
        """The dtype that NumPy would give the result."""
        return np.result_type(*(x.dtype for x in (self.a, self.b, self.c) if x is not None))

    @property
    def is_probed(self) -> bool:
        """Whether the caller gave a tolerance, so that the operands are measured first."""
        return self.tol is not None or self.atol is not None

    @property
    def remembered_tol(self) -> float | None:
        """The ``tol`` that the operands remember, if the caller named no formats."""
        if self.precision is not None or self.compute is not None:
            return None
        terms = []
        if self.alpha:
            a, b = self.a.table, self.b.table
            bound = None if a.log_norm is None or b.log_norm is None else a.log_norm + b.log_norm
            dtype = np.result_type(self.a.dtype, self.b.dtype)
            terms.append(Summand(smallest_tol(a, b), log2_times(bound, self.alpha), dtype))
        if (c := self.added) is not None:
            terms.append(Summand(c.table.tol, log2_times(c.table.log_norm, self.beta), c.dtype))
        return tol_of_sum(terms)

    @property
    def integer_bound(self) -> int | None:
        """If this is a product of integers that must be exact, a bound on its sums."""
        if self.is_probed or self.precision is not None:
            return None
        if isinstance(self.compute, Format) and self.compute is not FLOAT64:
            return None
        a, b = self.a.table.largest_integer, self.b.table.largest_integer
        c = 0 if self.added is None else self.added.table.largest_integer
        if a is None or b is None or c is None:
            return None
        if not keeps_integers(self.alpha, self.beta):
            return None
        return abs(int(self.alpha)) * a * b * self.a.table.shape[1] + abs(int(self.beta)) * c

    @property
    def b_is_a_transposed(self) -> bool:
        return self.a.name == self.b.name and self.a.transposed != self.b.transposed

    @property
    def is_gram(self) -> bool:
        """Whether AB is a matrix times its transpose, and not just a symmetric one squared."""
        return self.b_is_a_transposed and not self.a.table.is_symmetric

    @property
    def symmetric(self) -> bool:
        """Whether the form of the product alone makes its result symmetric."""
        return self.b_is_a_transposed and self.added is None


@dataclass(frozen=True, eq=False)
class Tolerance:
    """What the tasks of a product need to hold it to ``tol``."""

    asked: str  #: The tolerance as the caller gave it, for messages.
    #: A, B and the result are divided by 2 to these powers, so that their probes stay in range.
    scales: tuple[int, int, int]
    exact: Floats  #: The exact result times the probe vectors.
    #: The audit warns if log2 of the error, in the result's scale, is above this.
    log_alarm: float = math.inf
    #: Whether only the audit can vouch for the result, so that every block must wait for it.
    needs_audit: bool = False
    #: The rounding error that the checks of all updates together may find. Like the products that
    #: they see, it is without α, and divided by the scales of A and B.
    budget: float = 0.0
    #: The model expects a product (i, l, j) to have a squared rounding error in proportion to
    #: ``expected[0][i, l] * expected[1][l, j] * expected[2][method]``.
    expected: tuple[Floats, Floats, Floats] | None = None
    #: The share of the expected squared error that is due to products of factors.
    factors_share: float = 0.0
    #: log2 of the error that each product of factors may have, without α or any scale.
    log_cutoff: float = -math.inf
    #: The error that compressing a finished tile may add, in root mean square over its entries.
    #: It is 0 if all tiles stay dense.
    per_entry: float = 0.0
    #: For a Gram matrix with an uneven diagonal, log2 of a weight for each variable.
    #: The checks multiply the error of an entry by the weights of its row and of its column.
    log_weights: Floats | None = None


@dataclass(frozen=True, eq=False)
class Choice:
    """How each tile product runs, and how the result is stored."""

    methods: Codes  #: The code of a method for each product (i, l, j).
    result: Codes  #: The format of each tile of the result.
    #: Whether only one triangle is computed, and the other is copied from it.
    symmetric: bool = False
    notes: tuple[str, ...] = ()  #: Remarks for the plan.
    tolerance: Tolerance | None = None  #: None if the tasks check nothing.
    warning: str | None = None  #: Why ``tol`` cannot be met, if it cannot.
    tol: float | None = None  #: The ``tol`` that the result remembers.
    log_size: float | None = None  #: log2 of the estimate of ‖exact‖, if it was probed.

    @property
    def compresses(self) -> bool:
        """Whether tasks may hold a tile of the result as factors, or drop it."""
        return self.tolerance is not None and self.tolerance.per_entry > 0

    @cached_property
    def sums_in_place(self) -> bool:
        """Whether each product is summed in the tile of the result that it belongs to."""
        if self.tolerance is not None:
            return False
        cube = without_repeats(self.methods)
        for method in methods_in(cube):
            wanted = SUM_FORMAT_OF[method.code]
            differs = (cube == method.code).any(1) & (self.result != wanted)
            if wanted != ZERO.code and differs.any():
                return False
        return True
