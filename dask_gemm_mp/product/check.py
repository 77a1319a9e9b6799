"""Checking the rounding error of an update against its budget, with probes, in float64."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from dask_gemm_mp.backend import interface, meter, probes
from dask_gemm_mp.backend.method import Step
from dask_gemm_mp.backend.sums import Sums
from dask_gemm_mp.product.choice.budget import ERROR_MARGIN, NORM_MARGIN
from dask_gemm_mp.tile import Block, Region, Tile
from dask_gemm_mp.tile.block import Index
from dask_gemm_mp.tile.devices import Floats, Mask, library, move


class Budget(NamedTuple):
    """The error that a chain of updates may have reached by the end of this one."""

    #: A bound on the Frobenius norm, divided by 2**sum(scales).
    error: float
    #: A and B are divided by 2 to these powers, so that the check neither overflows nor underflows.
    scales: tuple[int, int]
    #: log2 of the error that a product of factors may have, without any scale.
    log_cutoff: float = -np.inf
    #: The weights by which the errors in the block's rows and columns count, each as a column.
    weights: tuple[Floats | float, Floats | float] = (1.0, 1.0)


class Check:
    """The residual of one update: (computed sum − exact sum)·Ω."""

    def __init__(self, budget: Budget, region: Region) -> None:
        self._budget = budget
        self._region = region
        omega = probes.vectors(region.cols, probes.CHECK_SEED)
        self._omega = move(omega * budget.weights[1])
        self._error = library().zeros((region.shape[0], probes.COUNT))

    def subtract_exact(self, step: Step) -> None:
        """Subtract Σ A(i,l) (B(l,j) Ω(j)) over the products of `step`."""
        _, _, mask = step
        if mask.any():
            backend = interface.current()
            self._error -= backend.probe_products(step, self._omega, self._budget.scales)

    def _add_tiles(self, sign: int, tiles: Mapping[Index, Tile]) -> None:
        """Add ``sign * tiles @ Ω`` to the residual."""
        if not tiles:
            return
        with meter.timed("check", "updates"):
            block = Block(self._region, tiles)
            probed = block.apply(move(self._omega, "cpu"), sum(self._budget.scales))
            self._error += sign * move(probed)

    def verdict(self, sums: Sums, before: Floats | None) -> tuple[Floats, Mask]:
        """Give the chain's residual after this update, and the tile rows to redo to reach it.

        `before` is the residual of the chain's earlier updates. A row that is redone in float64
        adds nothing to it.
        """
        budget = self._budget
        self._error += interface.current().probe_sums(sums, self._omega, sum(budget.scales))
        # To a compressed sum, this update has added the new tile minus the one that it replaced.
        new = {k: tile for k, tile in sums.held.items() if tile is not sums.carried.get(k)}
        replaced = {k: tile for k, tile in sums.carried.items() if tile is not sums.held.get(k)}
        self._add_tiles(1, new)
        self._add_tiles(-1, replaced)

        if before is None:
            before = np.zeros(self._error.shape)
        after = before + move(self._error, "cpu") * budget.weights[0]
        redo = _pick_rows_to_redo(self._shares_of_budget(before), self._shares_of_budget(after))
        is_redone = np.repeat(redo, self._region.rows.sizes)[:, None]
        return np.where(is_redone, before, after), redo

    def log2_unspent(self, residual: Floats) -> float:
        """Give log2 of an error, without any scale, that fits in the budget beside `residual`.

        The error must be measured in full, and so needs a smaller margin than probes do.
        """
        budget = self._budget
        share = 1 - math.sqrt(self._shares_of_budget(residual).sum())
        largest_weight = np.max(budget.weights[0]) * np.max(budget.weights[1])
        unspent = ERROR_MARGIN / NORM_MARGIN * share * budget.error / largest_weight
        return math.log2(unspent) + sum(budget.scales) if unspent > 0 else -math.inf

    def _shares_of_budget(self, residual: Floats) -> Floats:
        """For each tile row, give the squared norm of `residual` over the squared budget."""
        rows = self._region.rows
        by_row = np.square(residual / self._budget.error).sum(1)
        return np.array([by_row[rows.packed(r)].sum() for r in range(len(rows.tiles))])


def _pick_rows_to_redo(before: Floats, after: Floats) -> Mask:
    """Pick the fewest rows whose return to `before` brings the sum of the shares down to 1."""
    redo = ~np.isfinite(after)
    for row in np.argsort(before - after):
        if np.where(redo, before, after).sum() <= 1:
            break
        redo[row] = True
    return redo
