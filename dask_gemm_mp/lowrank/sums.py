"""The graph of A + B or A − B where tiles of both may be factors, which it recompresses.

It stays lazy, so no norm is known on the client. Tasks measure the tiles along the diagonal, which
bounds ‖A‖ + ‖B‖ from below at the price of waiting for only a few blocks.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from dask.task_spec import TaskRef
from dask.tokenize import tokenize

from dask_gemm_mp.lowrank import sum_tasks
from dask_gemm_mp.matrix.convert import mirrored
from dask_gemm_mp.matrix.lazy import Blueprint, LazyMatrix, spans_of
from dask_gemm_mp.matrix.tokens import token_of
from dask_gemm_mp.product.choice.budget import LARGEST_TOL, SPENDABLE
from dask_gemm_mp.runtime.task import URGENT, Layer, make_task_list
from dask_gemm_mp.tile import Block, Region
from dask_gemm_mp.tile.devices import Mask
from dask_gemm_mp.tile.factored import FACTOR_FORMATS
from dask_gemm_mp.tile.formats import FLOAT64, ZERO
from dask_gemm_mp.tile.placement import Ints
from dask_gemm_mp.tile.table import TileTable, diagonal_entries, factor_bytes, smallest_tol

#: The shares of ``tol`` for dense tiles and for factors. These are different tiles, so the squares
#: of their shares add up to 1.
DENSE_SHARE = 0.6
_FACTORS_SHARE = 0.8


def candidates(a: TileTable, b: TileTable) -> Mask | None:
    """The tiles that may be factors in both matrices; None if there are none, or no ``tol``."""
    if not smallest_tol(a, b):
        return None
    both = _may_be_factors(a) & _may_be_factors(b)
    return both if both.any() else None


def _may_be_factors(table: TileTable) -> Mask:
    found: Mask = table.ranks >= 0 if table.exact else table.codes != ZERO.code
    return found


def add(
    dense: Blueprint,
    name: str,
    terms: Sequence[LazyMatrix],
    summed: Mask,
    task: Callable[..., Block],
) -> LazyMatrix:
    """The sum that `dense` describes, with factors at the tiles `summed` if that is smaller.

    Each block is made by ``task(region, codes, max_bytes, dtype, name, left, right, recompress)``,
    where the last is the block's part of `summed` and the `Allowance`.
    """
    result = _build(dense, name, terms, summed, task)
    if all(term.rebuild is None for term in terms):
        return result

    def add_again(place: Blueprint, moved: Sequence[LazyMatrix]) -> LazyMatrix:
        return add(place, name, moved, summed, task)

    return replace(result, rebuild=dense.rebuild_from(terms, add_again))


def _build(
    dense: Blueprint,
    name: str,
    terms: Sequence[LazyMatrix],
    summed: Mask,
    task: Callable[..., Block],
) -> LazyMatrix:
    table = replace(dense.table, exact=False)
    if table.structure != "general":  # Recompression would blur zeros and symmetry within a tile.
        summed = summed & (diagonal_entries(table.chunks) == 0)
    if dense.dtype == np.float64 and all(x.table.exact for x in terms):
        table = _with_joined_factors(table, summed, terms[0].table.ranks + terms[1].table.ranks)
    # Two workers need not round alike, so tiles of a symmetric sum are copied across the diagonal.
    copied = np.tril(summed, -1) if table.structure == "symmetric" else np.zeros_like(summed)
    codes = np.where(copied, np.uint8(ZERO.code), table.codes)

    layout = dense.layout
    tokens = [x.token for x in terms]
    facts = token_of((codes, table.bytes, summed)), table.tol, dense.dtype.name
    layer = Layer(tokenize(name, tokens, facts, dense.workers.device, repr(layout)), dense.workers)
    allowance = _add_allowance(layer, terms, table)
    rows, cols = spans_of(layout)
    keys = {}
    for i, j in layout.blocks():
        region = Region(rows[i], cols[j])
        owner = int(layout.owners[i, j])
        left, right = (make_task_list(x.covering(region, owner, layer)) for x in terms)
        keys[i, j] = layer.key(name, i, j)
        layer.add(
            keys[i, j],
            owner,
            task,
            region,
            region.select(codes),
            region.select(table.bytes),
            dense.dtype,
            name,
            left,
            right,
            make_task_list([region.select(summed), allowance]),
        )
    upper = replace(dense, table=table).holding(f"{name}-{layer.token}", layer, keys)
    return mirrored(upper, table, copied)


def _with_joined_factors(table: TileTable, summed: Mask, ranks: Ints) -> TileTable:
    """`table` with a tighter bound where the factors of both terms are smaller than the tile."""
    counts = np.zeros((*ranks.shape, len(FACTOR_FORMATS)), np.int32)
    counts[..., 0] = ranks
    smaller = summed & (factor_bytes(counts, np.add.outer(*table.chunks)) < table.bytes)
    if not smaller.any():
        return table
    factors = np.where(smaller[..., None], counts, 0 if table.factors is None else table.factors)
    codes = np.where(smaller, np.uint8(FLOAT64.code), table.codes)
    return replace(table, codes=codes, factors=factors)


def _add_allowance(layer: Layer, terms: Sequence[LazyMatrix], table: TileTable) -> TaskRef:
    """Add the tasks that find the error that the tiles may have."""
    assert table.tol is not None
    height, width = table.codes.shape
    steps = np.arange(min(height, width))
    diagonal = np.zeros((height, width), bool)
    diagonal[steps * height // len(steps), steps * width // len(steps)] = True
    norms = []
    for number, term in enumerate(terms):
        for block in term.layout.blocks():
            wanted = term.region(block).select(diagonal)
            if wanted.any():
                key = layer.key("norm", number, *block)
                owner = int(term.layout.owners[block])
                call = sum_tasks.tile_norms, term.ref(block, layer), wanted, term.dtype
                norms.append(layer.add(key, owner, *call, round=URGENT, workers=term.workers))
    tol = _FACTORS_SHARE * SPENDABLE * min(table.tol, LARGEST_TOL)
    entries = math.prod(table.shape)
    key = layer.key("allowance", 0)
    return layer.add(
        key, 0, sum_tasks.find_allowance, tol, entries, make_task_list(norms), round=URGENT
    )
