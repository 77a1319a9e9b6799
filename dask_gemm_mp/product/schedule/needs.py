"""Which tiles of the operands each task reads, and in which formats they may travel."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from dask_gemm_mp.backend.methods import METHODS, SKIP
from dask_gemm_mp.matrix.description import Matrix
from dask_gemm_mp.product.problem import A, B, Problem
from dask_gemm_mp.product.schedule.records import Need, Part
from dask_gemm_mp.product.schedule.strategy import Strategy
from dask_gemm_mp.tile.formats import FLOAT64, WIDER, ZERO, Codes, widest
from dask_gemm_mp.tile.placement import BlockId, Layout
from dask_gemm_mp.tile.table import TileTable

#: For each method code, the code of the narrowest format that a sender may give its operands.
_READS: Codes = np.array([ZERO.code if m is SKIP else m.reads.code for m in METHODS], np.uint8)


def find_need(problem: Problem, strategy: Strategy, parts: Sequence[Part], side: int) -> Need:
    """Find the tiles of A or B that the products of `parts` read."""
    operand = problem.a if side == A else problem.b
    axis = strategy.layout.rows if side == A else strategy.layout.cols
    # Scales apply after the tiles have travelled, and must see them whole.
    narrows = problem.sender and not problem.is_probed and not operand.has_scales
    groups = sorted({part.output.block[side] for part in parts})
    by_group = {g: np.zeros((len(axis.groups[g]), problem.shape[1]), np.uint8) for g in groups}
    for part in parts:
        methods = part.chain.methods if side == A else part.chain.methods.T
        in_steps = np.zeros(len(strategy.inner.groups), bool)
        in_steps[list(part.steps)] = True
        in_part = in_steps[strategy.inner.group_of]
        group = part.output.block[side]
        if narrows:
            by_group[group] = WIDER[by_group[group], widest(_READS[methods], 2) * in_part]
        else:
            np.copyto(by_group[group], FLOAT64.code, where=(methods != SKIP.code).any(2) & in_part)
    rows = tuple(tile for group in groups for tile in axis.groups[group])
    return Need(rows, np.concatenate(list(by_group.values())))


def need_of_addend(layout: Layout, block: BlockId) -> Need:
    """Give the tiles of C that a block of the result reads."""
    rows = layout.rows.groups[block[0]]
    formats = np.zeros((len(rows), len(layout.cols.chunks)), np.uint8)
    formats[:, layout.cols.groups[block[1]]] = FLOAT64.code
    return Need(rows, formats)


def turned(operand: Matrix, side: int) -> tuple[TileTable, Layout]:
    """Give an operand's table and layout as a `Need` sees them."""
    return (operand.table.T, operand.layout.T) if side == B else (operand.table, operand.layout)
