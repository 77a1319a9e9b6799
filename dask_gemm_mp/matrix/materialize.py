"""`materialize`: computing a matrix on its workers, and reading how its tiles turned out.

A held matrix has the same values at every use, and a chain of lazy products that starts from it
does not compute its links again. Where tasks choose the ranks, holding also gives an exact table.
The bound that it replaces may be many times too high, and a plan made from that as much too slow.
"""

from __future__ import annotations

import uuid
import weakref
from dataclasses import replace
from typing import Any, Literal

import numpy as np
from dask.task_spec import TaskRef

from dask_gemm_mp.matrix.integer_formats import LARGEST_INT8, is_int8
from dask_gemm_mp.matrix.lazy import LazyMatrix, scale_table
from dask_gemm_mp.matrix.reductions import formats_and_ranks
from dask_gemm_mp.runtime.collection import fetch
from dask_gemm_mp.runtime.task import URGENT, Layer
from dask_gemm_mp.runtime.workers import live_client
from dask_gemm_mp.tile import Block
from dask_gemm_mp.tile.factored import FACTOR_FORMATS

When = Literal["finished", "held", "settled", "inexact", "fits", "no_recipe", "costly", "always"]

#: The layers of the costly operands that lazy products still hold, by their ids and their bytes.
_costly_layers: weakref.WeakValueDictionary[tuple[int, int], Any] = weakref.WeakValueDictionary()


def materialize(matrix: LazyMatrix, when: When) -> LazyMatrix:
    """Return `matrix` held by its workers and with an exact table, if `when` applies to it.

    Otherwise return it as it is. The call waits for the blocks only if the table is not yet exact.
    Which tiles of integers fit int8 is read only once the blocks have finished.

    - ``"finished"``: its blocks have been computed. This never waits for them, or raises their
      errors, so it suits a repr.
    - ``"held"``: it has been persisted. This and ``"finished"`` never compute a block.
    - ``"settled"``: as ``"held"``, but it also waits to see which tiles fit int8.
    - ``"no_recipe"``: it has no recipe, by which each use could make its tiles again.
    - ``"fits"``: it has no recipe, and is sure to fit in memory.
    - ``"inexact"``: it has no recipe, its table is only a bound, and it fits or Dask can spill it.
    - ``"costly"``: it has no recipe, or has a costly one and there is memory to spare.
    - ``"always"``: it is computed even if it has a recipe.
    """
    match when:
        case "finished":
            return _read_table(matrix) if _has_finished(matrix) else matrix
        case "held":
            return _read_table(matrix)
        case "settled":
            return _read_table(matrix, wait=True)
        case "fits" if not fits_in_memory(matrix):
            return matrix
        case "inexact" if matrix.table.exact or not _is_safe_to_hold(matrix):
            return matrix
        case "costly" if _is_worth_holding(matrix):
            return _read_table(_persist_costly(matrix))
        case "always":
            return _read_table(_persist(matrix))
    if not matrix.has_recipe and not matrix.is_held:
        matrix = _persist(matrix)
    return _read_table(matrix)


def fits_in_memory(matrix: LazyMatrix) -> bool:
    """Whether its workers are sure to be able to hold `matrix`. This may wait for held blocks."""
    return matrix.workers.machine.holds(_read_table(matrix).table.bytes.sum())


def _has_finished(matrix: LazyMatrix) -> bool:
    if matrix.table.is_settled or matrix.found_tiles:
        return True
    return all(future.status == "finished" for future in matrix.futures)


def _is_safe_to_hold(matrix: LazyMatrix) -> bool:
    can_spill = bool(matrix.workers.names)
    return matrix.is_held or can_spill or fits_in_memory(matrix)


def _is_worth_holding(matrix: LazyMatrix) -> bool:
    """Whether `matrix` has a costly recipe, and memory is known to allow running it only once.

    A program may build many products before it computes any, so all that they hold must fit. Such
    operands may take half of the memory, which leaves the rest to the products.
    """
    machine = matrix.workers.machine
    if matrix.recipe is None or not matrix.recipe.costly or machine.memory is None:
        return False
    held_already = sum(nbytes for _, nbytes in _costly_layers)
    return machine.holds(2 * (int(matrix.table.bytes.sum()) + held_already))


def _persist(matrix: LazyMatrix) -> LazyMatrix:
    """Compute the blocks, and leave them on their owners. On a cluster, this does not wait."""
    keys = list(matrix.keys.values())
    options = {"sync": False} if live_client() else {}
    blocks = fetch(matrix.graph, keys, **options)
    return matrix.with_graph(dict(zip(keys, blocks, strict=True)))


def _persist_costly(matrix: LazyMatrix) -> LazyMatrix:
    """Persist `matrix`, and count its bytes for as long as any graph refers to it."""
    result = _persist(matrix)
    layer = result.graph.layers[result.name]
    _costly_layers[id(layer), int(matrix.table.bytes.sum())] = layer
    return result


def _read_table(matrix: LazyMatrix, wait: bool = False) -> LazyMatrix:
    """Give a held matrix its exact table. The first call waits for its blocks.

    A table that only overstates tiles of integers is worth that just with `wait`.
    """
    if matrix.table.is_settled or not matrix.is_held:
        return matrix
    if matrix.table.exact and not wait and not _has_finished(matrix):
        return matrix
    if matrix.transposed:
        return _read_table(matrix.T, wait).T
    if not matrix.found_tiles:
        if {future.client for future in matrix.futures} - {live_client()}:
            return matrix  # Its cluster has closed, or takes no blocking calls from us.
        matrix.found_tiles.update(zip(matrix.keys.values(), _inspect_blocks(matrix), strict=True))

    # Each tile has its format's code, and then its number of columns in each format of factors.
    found = np.empty((*matrix.table.codes.shape, 1 + len(FACTOR_FORMATS)), np.int32)
    for block, key in matrix.keys.items():
        found[matrix.layout.tiles_of(block)] = matrix.found_tiles[key]
    table = matrix.table.as_found(found[..., 0].astype(np.uint8), found[..., 1:])
    if matrix.table.may_be_narrower and table.largest_integer and is_int8(table.codes):
        table = replace(table, largest_integer=min(table.largest_integer, LARGEST_INT8))
    if matrix.scales is not None:
        table = replace(scale_table(table, matrix.dtype), norms=table.norms, error=table.error)
    return replace(matrix, table=table)


def _inspect_blocks(matrix: LazyMatrix) -> list[Any]:
    """Return `formats_and_ranks` of each held block, in the order of the matrix's keys."""
    stored = [matrix.graph[key] for key in matrix.keys.values()]
    if all(isinstance(block, Block) for block in stored):
        return list(map(formats_and_ranks, stored))
    layer = Layer(uuid.uuid4().hex, matrix.workers)
    layer.needs(matrix.graph)
    keys = []
    for block, block_key in matrix.keys.items():
        key = layer.key("facts", *block)
        owner = int(matrix.layout.owners[block])
        layer.add(key, owner, formats_and_ranks, TaskRef(block_key), round=URGENT)
        keys.append(key)
    return fetch(layer.graph(f"facts-{layer.token}"), keys, fuse=False)
