"""Making sure that a matrix has the same values when it is used as when ``tol`` measured it.

A matrix that has a recipe is made again for each use, and checked. Any other is computed once and
held, if it fits, which also keeps a chain of lazy products from recomputing all of its links. So is
an operand of a product whose recipe is costly.
"""

from __future__ import annotations

import weakref
from dataclasses import replace
from typing import Any

from dask_gemm_mp.matrix.lazy import Blueprint, LazyMatrix, dtype_for
from dask_gemm_mp.matrix.tile_fingerprints import convert_unchanged
from dask_gemm_mp.runtime.collection import fetch
from dask_gemm_mp.runtime.workers import live_client
from dask_gemm_mp.tile.devices import Floats
from dask_gemm_mp.tile.table import TileTable

#: A change to a tile of less than this share of tol, relative to its norm, is let pass.
UNNOTICED_SHARE = 1e-3
#: The layers of the costly operands that lazy products still hold, by their ids and their bytes.
_kept: weakref.WeakValueDictionary[tuple[int, int], Any] = weakref.WeakValueDictionary()


def held(matrix: LazyMatrix) -> LazyMatrix:
    """`matrix` computed and left on its owners, with an exact table, unless it has a recipe."""
    return (matrix if matrix.has_recipe or matrix.is_held else persisted(matrix)).known


def held_operand(matrix: LazyMatrix) -> LazyMatrix:
    """`held`, but a costly recipe is also run only once, if memory is known to allow that.

    A program may build many products before it computes any, so all that they hold must fit.
    """
    machine, size = matrix.workers.machine, int(matrix.table.bytes.sum())
    if matrix.recipe is None or not matrix.recipe.costly or machine.memory is None:
        return held(matrix)
    # They take half of the room, and leave the rest to the products.
    if not machine.holds(2 * (size + sum(nbytes for _, nbytes in _kept))):
        return held(matrix)
    result = persisted(matrix)
    layer = result.graph.layers[result.name]
    _kept[id(layer), size] = layer
    return result.known


def persisted(matrix: LazyMatrix) -> LazyMatrix:
    """`matrix` computed and left on its owners."""
    keys = list(matrix.keys.values())
    values = fetch(matrix.graph, keys, **({"sync": False} if live_client() else {}))
    return matrix.persisted(dict(zip(keys, values, strict=True)))


def measured(matrix: LazyMatrix) -> LazyMatrix:
    """`matrix` with an exact table, if holding it for that is safe: it fits, or Dask can spill it.

    A bound on its bytes may be many times too high, and a plan made from that as much too slow.
    """
    if matrix.table.exact or not (matrix.is_held or matrix.workers.names or matrix.fits):
        return matrix
    return held(matrix)


def may_change(matrix: LazyMatrix) -> bool:
    """Whether making `matrix` again might give other values without any task noticing.

    If its norms are known, ``tol`` has measured it, and its tasks already compare each tile.
    """
    return matrix.table.norms is None and not matrix.is_held


def unchanged(
    matrix: LazyMatrix, fingerprints: Floats, tol: float, formats: TileTable | None = None
) -> LazyMatrix:
    """`matrix`, made by tasks that fail unless it still has `fingerprints`.

    Without new `formats` no tile is converted, as a merged one may be wider than its table says.
    """
    if matrix.transposed:
        return unchanged(matrix.T, fingerprints.swapaxes(0, 1), tol, formats and formats.T).T
    table = formats or replace(matrix.table, norms=fingerprints[..., 0])
    blueprint = Blueprint(
        table, dtype_for(table.codes, matrix.dtype), matrix.layout, matrix.workers
    )
    return blueprint.derive(
        matrix.prefix if matrix.has_recipe else "unchanged",
        (matrix.name, fingerprints.tobytes(), tol, formats is None),
        [matrix],
        lambda region: (
            convert_unchanged,
            *(
                region,
                region.select(table.codes) if formats else None,
                region.select(fingerprints),
                UNNOTICED_SHARE * tol,
            ),
        ),
        fuse=True,
    )
