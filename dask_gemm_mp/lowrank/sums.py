"""The graph of A + B or A − B where tiles of both may be factors, which it recompresses.

It stays lazy, so no norm is known on the client. Tasks measure the tiles along the diagonal, which
bounds ‖A‖ + ‖B‖ from below at the price of waiting for only a few blocks.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from dask.task_spec import TaskRef
from dask.tokenize import tokenize

from dask_gemm_mp.elementwise import tasks as arithmetic
from dask_gemm_mp.matrix.convert import mirrored
from dask_gemm_mp.matrix.lazy import Blueprint, LazyMatrix, spans_of
from dask_gemm_mp.matrix.tokens import token_of
from dask_gemm_mp.product.choice.budget import LARGEST_TOL, SPENDABLE
from dask_gemm_mp.runtime.task import URGENT, Layer, listed
from dask_gemm_mp.tile import Region
from dask_gemm_mp.tile.devices import Mask
from dask_gemm_mp.tile.factored import FACTOR_FORMATS
from dask_gemm_mp.tile.formats import FLOAT64, ZERO
from dask_gemm_mp.tile.placement import Ints
from dask_gemm_mp.tile.table import TileTable, diagonal_entries, factor_bytes, smallest_tol

#: The shares of ``tol`` for dense tiles and for factors. These are different tiles, so the squares
#: of their shares add up to 1.
DENSE_SHARE, _THIN_SHARE = 0.6, 0.8


def candidates(a: TileTable, b: TileTable) -> Mask | None:
    """The tiles that may be factors in both matrices; None if there are none, or no ``tol``."""
    first, second = (x.ranks >= 0 if x.exact else x.codes != ZERO.code for x in (a, b))
    return first & second if smallest_tol(a, b) and (first & second).any() else None


def added(dense: Blueprint, name: str, terms: Sequence[LazyMatrix], summed: Mask) -> LazyMatrix:
    """The sum that `dense` describes, with factors at the tiles `summed` if that is smaller."""
    table, layout, workers = dense.table, dense.layout, dense.workers
    if table.structure != "general":  # Recompression would blur zeros and symmetry within a tile.
        summed = summed & (diagonal_entries(table.chunks) == 0)
    table = replace(table, exact=False)
    if dense.dtype == np.float64 and all(x.table.exact for x in terms):
        table = _with_joined_factors(table, summed, terms[0].table.ranks + terms[1].table.ranks)
    # Two workers need not round alike, so tiles of a symmetric sum are copied across the diagonal.
    copied = np.tril(summed, -1) & (table.structure == "symmetric")
    codes, tokens = table.codes * ~copied, [x.token for x in terms]
    facts = token_of((codes, table.bytes, summed)), table.tol, dense.dtype.name
    layer = Layer(tokenize(name, tokens, facts, workers.device, repr(layout)), workers)
    allowance, (rows, cols), keys = _allowance(layer, terms, table), spans_of(layout), {}
    for i, j in layout.blocks():
        region, owner = Region(rows[i], cols[j]), int(layout.owners[i, j])
        head = region, region.select(codes), region.select(table.bytes), dense.dtype, name
        inputs = (listed(x.covering(region, owner, layer)) for x in terms)
        keys[i, j] = layer.key(name, i, j)
        tail = listed([region.select(summed), allowance])
        layer.add(keys[i, j], owner, arithmetic.elementwise, *head, *inputs, tail)
    upper = replace(dense, table=table).holding(f"{name}-{layer.token}", layer, keys)
    return mirrored(upper, table, copied)


def _with_joined_factors(table: TileTable, summed: Mask, ranks: Ints) -> TileTable:
    """`table` with a tighter bound where all directions of both terms are smaller than the tile."""
    counts = np.zeros((*ranks.shape, len(FACTOR_FORMATS)), np.int32)
    counts[..., 0] = ranks
    smaller = summed & (factor_bytes(counts, np.add.outer(*table.chunks)) < table.bytes)
    if not smaller.any():
        return table
    factors = np.where(smaller[..., None], counts, 0 if table.factors is None else table.factors)
    codes = np.where(smaller, np.uint8(FLOAT64.code), table.codes)
    return replace(table, codes=codes, factors=factors)


def _allowance(layer: Layer, terms: Sequence[LazyMatrix], table: TileTable) -> TaskRef:
    """Add the tasks that find the error that the tiles may have."""
    assert table.tol is not None
    shape, norms = table.codes.shape, []
    wanted = np.zeros(shape, bool)
    wanted[tuple(np.arange(min(shape)) * n // min(shape) for n in shape)] = True
    for n, x in enumerate(terms):
        for block in x.layout.blocks():
            if (own := x.region(block).select(wanted)).any():
                key, owner = layer.key("norm", n, *block), int(x.layout.owners[block])
                call = arithmetic.tile_norms, x.ref(block, layer), own, x.dtype
                norms.append(layer.add(key, owner, *call, round=URGENT, workers=x.workers))
    tol, entries = _THIN_SHARE * SPENDABLE * min(table.tol, LARGEST_TOL), math.prod(table.shape)
    key = layer.key("allowance", 0)
    return layer.add(key, 0, arithmetic.allowance, tol, entries, listed(norms), round=URGENT)
