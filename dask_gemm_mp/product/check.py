"""Checking the rounding error of an update against its budget, with probes, in float64."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from dask_gemm_mp.backend import interface, meter, probes
from dask_gemm_mp.backend.method import Step
from dask_gemm_mp.backend.sums import Sums
from dask_gemm_mp.tile import AnyTile, Block, Region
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
        self._budget, self._region = budget, region
        omega = probes.vectors(region.cols, probes.CHECK_SEED)
        self._omega = move(omega * budget.weights[1])
        self._error = library().zeros((region.shape[0], probes.COUNT))

    def subtract_exact(self, step: Step) -> None:
        """Subtract Σ A(i,l) (B(l,j) Ω(j)) over the products of `step`."""
        if step[2].any():
            self._error -= interface.current().probe_products(
                step, self._omega, self._budget.scales
            )

    def _add_held(self, sign: int, tiles: Mapping[Index, AnyTile]) -> None:
        if tiles:
            with meter.timed("check", "updates"):
                block, scale = Block(self._region, tiles), sum(self._budget.scales)
                self._error += sign * move(block.apply(move(self._omega, "cpu"), scale))

    def verdict(self, sums: Sums, before: Floats | None) -> tuple[Floats, Mask]:
        """The chain's residual after this update, and the tile rows to redo in float64 to reach it.

        `before` is the residual of the chain's earlier updates.
        """
        region, budget = self._region, self._budget
        self._error += interface.current().probe_sums(sums, self._omega, sum(budget.scales))
        self._add_held(1, {k: t for k, t in sums.held.items() if t is not sums.carried.get(k)})
        self._add_held(-1, {k: t for k, t in sums.carried.items() if t is not sums.held.get(k)})
        before = np.zeros(self._error.shape) if before is None else before
        after = before + move(self._error, "cpu") * budget.weights[0]

        def squares(residual: Floats) -> Floats:
            by_row = np.square(residual / budget.error).sum(1)
            return np.array(
                [by_row[region.rows.packed(r)].sum() for r in range(region.numblocks[0])]
            )

        redo = _worst_rows(squares(before), squares(after))
        return np.where(np.repeat(redo, region.rows.sizes)[:, None], before, after), redo


def _worst_rows(before: Floats, after: Floats) -> Mask:
    """The fewest rows whose return to `before` brings the sum of squares down to 1."""
    redo = ~np.isfinite(after)
    for row in np.argsort(before - after):
        if np.where(redo, before, after).sum() <= 1:
            break
        redo[row] = True
    return redo
