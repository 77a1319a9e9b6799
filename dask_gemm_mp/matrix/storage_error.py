"""What a matrix remembers of the values that the user meant, before any ``tol`` stored them.

A symmetric matrix keeps their product with a few vectors. Scalings and sums are applied to that
product exactly, so comparing it with the tiles shows all that was lost on the way. Where the
product cannot follow, a bound on the loss remains.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import cloudpickle  # type: ignore[import-untyped]
import dask.array as da
import numpy as np

from dask_gemm_mp.tile.devices import Floats

if TYPE_CHECKING:
    from dask_gemm_mp.matrix.lazy import LazyMatrix

#: Exact terms keep their graphs alive, so a long chain of sums gives up its product.
_MOST_TERMS = 4
#: The name under which a layer of a dask array notes a ``tol``.
_NOTE = "stored with tol"


class Term(NamedTuple):
    """An exact matrix that was added. It is multiplied by the vectors only if that is needed."""

    matrix: LazyMatrix
    weight: float
    units: tuple[Floats, Floats]  #: Those of the sum that it joined.

    def __reduce__(self) -> tuple[Any, ...]:
        """A recipe needs cloudpickle, but the persisted sum that remembers it must not."""
        return _unpickled, (cloudpickle.dumps(tuple(self)),)


def _unpickled(fields: bytes) -> Term:
    return Term(*cloudpickle.loads(fields))


class Probes(NamedTuple):
    """The meant matrix is diag(units[0])·C·diag(units[1]), where C is symmetric."""

    units: tuple[Floats, Floats]
    product: Floats  #: C times `sketch.vectors`, but for the `terms`.
    terms: tuple[Term, ...] = ()


@dataclass(frozen=True, eq=False)
class Meant:
    """The tiles differ from what was meant by at most ``error + relative·‖matrix‖``."""

    error: float
    relative: float = 0.0  #: It stands for roundings whose size the client does not know.
    probes: Probes | None = None
    #: If it is as `from_kernel` made it with a nugget: the ``tol`` asked for, and the least noise.
    nugget: tuple[float, float] | None = None

    @property
    def T(self) -> Meant:
        return replace(self, probes=(own := self.probes) and own._replace(units=own.units[::-1]))

    @property
    def bound(self) -> Meant:
        """What holds for any part of the matrix."""
        return Meant(self.error, self.relative)

    @property
    def detached(self) -> Meant:
        """Without terms that would keep other results alive."""
        terms = self.probes.terms if self.probes else ()
        return self if all(term.matrix.made_alone for term in terms) else self.bound

    def times(self, number: float, tol: float) -> Meant:
        if own := self.probes:
            terms = tuple(term._replace(weight=number * term.weight) for term in own.terms)
            with np.errstate(all="ignore"):
                own = Probes(own.units, number * own.product, terms)
        return Meant(abs(number) * self.error, self.relative + tol, own)

    def scaled(self, rows: Floats, cols: Floats) -> Meant:
        if own := self.probes:
            with np.errstate(all="ignore"):
                own = own._replace(units=(own.units[0] * rows, own.units[1] * cols))
        most = float(np.abs(rows).max(initial=0)) * float(np.abs(cols).max(initial=0))
        return Meant(most * self.error, self.relative, own)


def meant_by(matrix: LazyMatrix) -> Meant | None:
    """None if no ``tol`` has touched `matrix`.

    A product, an old store, or a dask array made from stored tiles has only a ``tol``. It is taken
    to have spent that twice: on its operands, and on itself.
    """
    if matrix.meant is not None:
        return matrix.meant
    notes = (layer.collection_annotations or {} for layer in matrix.graph.layers.values())
    tol = max([matrix.table.tol or 0.0, *(note.get(_NOTE, 0.0) for note in notes)])
    return Meant(0.0, 2 * tol) if tol else None


def noted(array: da.Array, tol: float | None) -> da.Array:
    """`array`, whose graph now tells what is made from it that `tol` has stored its values."""
    if tol and (layer := getattr(array.dask, "layers", {}).get(array.name)) is not None:
        layer.collection_annotations = {**(layer.collection_annotations or {}), _NOTE: tol}
    return array


def _as_absolute(meant: Meant, matrix: LazyMatrix) -> Meant:
    """`meant` with no error relative to `matrix`, if its norm is known, as a sum has another."""
    log_norm = matrix.table.log_norm
    if log_norm is None:
        return meant
    error = meant.error + meant.relative * 2.0 ** min(log_norm, 1023)
    return replace(meant, error=error, relative=0.0)


def of_sum(left: LazyMatrix, sign: float, right: LazyMatrix, tol: float) -> Meant | None:
    """That of ``left + sign·right``, which is rounded within `tol`."""
    pairs = [(x, weight, meant_by(x)) for x, weight in ((left, 1.0), (right, sign))]
    parts = [_as_absolute(meant, x).times(weight, 0) for x, weight, meant in pairs if meant]
    if not parts:
        return None
    bound = Meant(sum(x.error for x in parts), sum(x.relative for x in parts) + tol)
    probes = [x.probes for x in parts if x.probes]
    if len(probes) < len(parts) or not np.array_equal(probes[0].units, probes[-1].units):
        return bound
    units = probes[0].units
    terms = [term for own in probes for term in own.terms]
    terms += [Term(x, weight, units) for x, weight, meant in pairs if not meant]
    if len(terms) > _MOST_TERMS:
        return bound
    with np.errstate(all="ignore"):
        product = np.sum([own.product for own in probes], axis=0)
    return replace(bound, probes=Probes(units, product, tuple(terms)))
