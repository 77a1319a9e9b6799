"""What a way to multiply tiles must tell the planner, and how a task runs it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dask_gemm_mp.backend.sums import Sums
from dask_gemm_mp.tile import Block
from dask_gemm_mp.tile.devices import Floats, Mask
from dask_gemm_mp.tile.formats import FLOAT64, Codes, Format
from dask_gemm_mp.tile.placement import Ints

#: Some tiles of A, some of B, and which of their products (i, l, j) to run.
Step = tuple[Block, Block, Mask]
#: A device's rates relative to float64, by the name of a format.
Rates = Mapping[str, float]

#: A sum of k terms is expected to be off by √(SUM_BASE + k/SUM_TERMS) roundoffs of its size. BLAS
#: adds in runs of a few hundred terms: one run gives the constant, and adding the runs up gives the
#: part that grows. Both numbers are empirical, and the checks catch data for which they are low.
SUM_BASE = 25
SUM_TERMS = 1500


@dataclass(frozen=True, eq=False)
class Facts:
    """What is known of the products A(i,l)·B(l,j) before they run."""

    sizes: tuple[Ints, Ints, Ints]  #: The tile sizes along i, l and j.
    codes: tuple[Codes, Codes]  #: The format of each tile of A, and of B.
    #: The rank of each tile of A, and of B, with -1 for a dense one; None if all are dense.
    ranks: tuple[Ints, Ints] | None = None
    #: If norms are known, ‖A(i,l)‖‖B(l,j)‖ for each product, in the unit of the error budget.
    bounds: Any = None
    #: If norms are known, the norm that each product is expected to have, in the same unit.
    typical: Any = None
    #: For A and for B, a bound on the magnitude of its entries if they are integers.
    largest_integers: tuple[int | None, int | None] = (None, None)

    @property
    def growth(self) -> float:
        """The roundoffs by which a sum over the inner dimension is expected to be off."""
        return math.sqrt(SUM_BASE + self.sizes[1].sum() / SUM_TERMS)

    @property
    def areas(self) -> Floats:
        """The entries of each tile of the result."""
        return np.outer(self.sizes[0], self.sizes[2]).astype(np.float64)

    def part(self, rows: Ints, cols: Ints) -> Facts:
        """Take the sizes, formats and ranks for some tile rows of A and some tile columns of B."""
        ranks = None
        if self.ranks is not None:
            ranks = self.ranks[0][rows], self.ranks[1][:, cols]
        return replace(
            self,
            sizes=(self.sizes[0][rows], self.sizes[1], self.sizes[2][cols]),
            codes=(self.codes[0][rows], self.codes[1][:, cols]),
            ranks=ranks,
        )


class Method:
    """One way to run tile products. Each kind is a file of `backend.methods`.

    Arrays with an entry for each product may have length 1 along axes that they do not depend on.
    """

    code: int  #: Its place in `methods.METHODS`, by which plans hold it.
    #: Tasks are named after the part of this before any colon.
    name: str
    format: Format  #: The format that its flops count under; ZERO if it expects to do none.
    sum_format: Format = FLOAT64  #: The format that its sums are expected to have.
    digits: int  #: The bits of each operand's entries that it keeps.
    #: Whether ``tol`` measures its error, as it may be less accurate than float64.
    checked = True
    #: The narrowest format that a sender may give its operands without changing the result.
    reads: Format = FLOAT64
    #: Whether its error is set by the cutoff that `run` gets, and not by rounding.
    uses_cutoff = False
    #: Whether it gains only in large calls, so that it gets all products or none.
    all_or_nothing = False
    #: Its expected error needs this many times less headroom than that of rounding.
    certainty = 1.0
    #: What the plan tells the user if it uses this method.
    note: str | None = None

    @property
    def task_prefix(self) -> str:
        return f"gemm_{self.name.partition(':')[0]}"

    def cost(self, rates: Rates) -> float:
        """Give the time of one of its flops relative to float64, or inf if it cannot be chosen."""
        return math.inf

    def time(self, facts: Facts, rates: Rates) -> float:
        """Like `cost`, for an all-or-nothing method on these products, with all of its passes."""
        return math.inf

    def work(self, facts: Facts) -> Floats | float:
        """Give the flops of each product, as a share of those of dense tiles."""
        return 1.0

    def required_for(self, facts: Facts) -> Mask | None:
        """Mark the products that must run this way, if any, whatever was chosen for them."""
        return None

    def squared_error(self, facts: Facts) -> Floats | float:
        """Give the expected square of each product's error, beyond that of float64."""
        return 0.0

    def run(self, steps: Sequence[Step], sums: Sums, log_cutoff: float) -> None:
        """Add the products of `steps` to `sums`. Each may drop terms of 2**log_cutoff."""
        raise NotImplementedError

    def run_exactly(self, steps: Sequence[Step], sums: Sums) -> None:
        """Like `run`, as accurately as float64. Products that fail their check are redone so."""
        self.run(steps, sums, -math.inf)

    def __repr__(self) -> str:
        return self.name
