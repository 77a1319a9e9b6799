"""How far a matrix is from the exact values that it had before any ``tol`` stored them.

`TileTable.error` is a bound on that, which every operation updates. A symmetric matrix also keeps
an `ExactSketch` for as long as it can, from which `cholesky` measures the loss, as the bound is
often several times too high.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import dask.array as da
import numpy as np

from dask_gemm_mp.matrix import sketch
from dask_gemm_mp.tile.devices import Floats
from dask_gemm_mp.tile.table import StorageError

if TYPE_CHECKING:
    from dask_gemm_mp.matrix.lazy import LazyMatrix

#: The name under which a layer of a dask array notes a ``tol``.
_NOTE = "stored with tol"
#: The largest power of 2 in float64 has this exponent.
_LARGEST_POWER = 1023


class ExactSketch(NamedTuple):
    """The exact matrix is diag(rows)·C·diag(cols) for a symmetric C, and `product` is C·Ω.

    Ω is `sketch.vectors`. Entries may overflow, and the bound is then used in place of the sketch.
    """

    rows: Floats
    cols: Floats
    product: Floats

    @property
    def T(self) -> ExactSketch:
        return ExactSketch(self.cols, self.rows, self.product)

    def times(self, number: float) -> ExactSketch:
        with np.errstate(all="ignore"):
            return self._replace(product=number * self.product)

    def scale_sides(self, rows: Floats, cols: Floats) -> ExactSketch:
        with np.errstate(all="ignore"):
            return ExactSketch(self.rows * rows, self.cols * cols, self.product)

    def add(self, other: ExactSketch) -> ExactSketch | None:
        """Return the sketch of the sum, or None if the two have different scales."""
        if not (np.array_equal(self.rows, other.rows) and np.array_equal(self.cols, other.cols)):
            return None
        with np.errstate(all="ignore"):
            return self._replace(product=self.product + other.product)

    def add_diagonal(self, diagonal: Floats) -> ExactSketch:
        omega = sketch.vectors(0, len(diagonal))
        with np.errstate(all="ignore"):
            unscaled = diagonal / self.rows / self.cols
            return self._replace(product=self.product + unscaled[:, None] * omega)


class NuggetFacts(NamedTuple):
    """What `cholesky` needs to know of a matrix that `from_kernel` made with a nugget."""

    asked_tol: float  #: The ``tol`` that the user gave, before the nugget tightened it.
    least_variance: float


def error_of(matrix: LazyMatrix) -> StorageError | None:
    """Return the bound on what `matrix` has lost, or None if no ``tol`` has touched it.

    An old store, or a dask array made from stored tiles, has only a ``tol``. It is taken to have
    spent that twice: on its operands, and on itself.
    """
    error = matrix.table.error
    if error is None:
        tol = _find_largest_tol(matrix)
        if not tol:
            return None
        error = StorageError(relative=2 * tol)
    if not error.relative or (log_norm := matrix.table.log_norm) is None:
        return error
    # The norm is known, so the relative part can join the absolute one.
    norm = 2.0 ** min(log_norm, _LARGEST_POWER)
    return StorageError(error.absolute + error.relative * norm)


def _find_largest_tol(matrix: LazyMatrix) -> float:
    """Find the largest ``tol`` that its table or a layer of its graph has noted, or else 0."""
    tols = [matrix.table.tol or 0.0]
    for layer in matrix.graph.layers.values():
        if layer.collection_annotations:
            tols.append(layer.collection_annotations.get(_NOTE, 0.0))
    return max(tols)


def error_of_sum(left: LazyMatrix, right: LazyMatrix, tol: float | None) -> StorageError | None:
    """Return the bound for a sum or a difference that is rounded within `tol`."""
    errors = [error for error in map(error_of, (left, right)) if error is not None]
    if not errors:
        return None
    total = StorageError(relative=tol or 0.0)
    for error in errors:
        total = total.plus(*error)
    return total


def error_of_product(left: LazyMatrix, right: LazyMatrix, tol: float | None) -> StorageError | None:
    """Estimate the error of a matrix product or an entrywise one that is rounded within `tol`.

    The relative errors of the operands are taken to add. A strict bound, by ‖A‖·‖B‖, would be up
    to √n times higher.
    """
    inherited = _relative_error(left) + _relative_error(right)
    relative = max(inherited, 2 * (tol or 0.0))
    return StorageError(relative=relative) if relative else None


def _relative_error(matrix: LazyMatrix) -> float:
    error = error_of(matrix)
    if error is None:
        return 0.0
    log_norm = matrix.table.log_norm
    if log_norm is None or not abs(log_norm) < _LARGEST_POWER:
        return max(error.relative, matrix.table.tol or 0.0)
    return float(error.absolute / 2.0**log_norm)


def note_tol(array: da.Array, tol: float | None) -> da.Array:
    """Note in the graph of `array` that `tol` has stored its values, and return it.

    Whatever is made from it lazily has that graph too, so `error_of` finds the note.
    """
    if tol and (layer := getattr(array.dask, "layers", {}).get(array.name)) is not None:
        layer.collection_annotations = {**(layer.collection_annotations or {}), _NOTE: tol}
    return array
