"""Making sure that a matrix has the same values when it is used as when ``tol`` measured it.

A matrix that is not held is made again for each use, by code or from files that may have changed.
Its tasks therefore compare each tile with the fingerprint that was taken when it was measured.
"""

from __future__ import annotations

from dataclasses import replace

from dask_gemm_mp.matrix.lazy import Blueprint, LazyMatrix, dtype_for
from dask_gemm_mp.matrix.recipes import Call
from dask_gemm_mp.matrix.tile_fingerprints import convert_unchanged
from dask_gemm_mp.tile import Region
from dask_gemm_mp.tile.devices import Floats
from dask_gemm_mp.tile.table import TileTable

#: A tile may change by this share of ``tol``, relative to its norm, without raising an error.
_UNNOTICED_SHARE = 1e-3


def may_change(matrix: LazyMatrix) -> bool:
    """Whether making `matrix` again might give other values without any task noticing.

    If its norms are known, ``tol`` has measured it, and its tasks already compare each tile.
    """
    return matrix.table.norms is None and not matrix.is_held


def unchanged(
    matrix: LazyMatrix, fingerprints: Floats, tol: float, formats: TileTable | None = None
) -> LazyMatrix:
    """Return `matrix`, made by tasks that fail unless it still has `fingerprints`.

    Without new `formats` no tile is converted, as a merged one may be wider than its table says.
    """
    if matrix.transposed:
        stored_formats = None if formats is None else formats.T
        return unchanged(matrix.T, fingerprints.swapaxes(0, 1), tol, stored_formats).T
    table = replace(matrix.table, norms=fingerprints[..., 0]) if formats is None else formats

    def head(region: Region) -> Call:
        codes = None if formats is None else region.select(formats.codes)
        return convert_unchanged, region, codes, region.select(fingerprints), _UNNOTICED_SHARE * tol

    dtype = dtype_for(table.codes, matrix.dtype)
    blueprint = Blueprint(table, dtype, matrix.layout, matrix.workers)
    prefix = matrix.prefix if matrix.has_recipe else "unchanged"
    token = (matrix.name, fingerprints.tobytes(), tol, formats is None)
    return blueprint.derive(prefix, token, [matrix], head, fuse=True)
