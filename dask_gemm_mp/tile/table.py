"""What the client knows about each tile of a matrix, without seeing its values."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dask_gemm_mp.tile.factored import FACTOR_FORMATS
from dask_gemm_mp.tile.formats import FLOAT64, ZERO, Codes
from dask_gemm_mp.tile.maps import Chunks, tile_bytes

Structure = Literal["general", "symmetric", "lower", "upper", "diagonal"]
_TRANSPOSED: dict[Structure, Structure] = {"lower": "upper", "upper": "lower"}
#: For each dtype, a ``tol`` that its own rounding is sure to meet. It stands for an exact matrix.
_TOL_OF_DTYPE = {"float64": 1e-14, "float32": 1e-6}


class StorageError(NamedTuple):
    """A bound on what ``tol`` has lost: ‖stored − exact‖ ≤ absolute + relative·‖stored‖.

    The second part is there because the client does not know the norm of most lazy matrices. It
    joins the first as soon as the norm is known.
    """

    absolute: float = 0.0
    relative: float = 0.0

    def times(self, factor: float) -> StorageError:
        """The bound for the matrix times `factor`."""
        return StorageError(abs(factor) * self.absolute, self.relative)

    def plus(self, absolute: float = 0.0, relative: float = 0.0) -> StorageError:
        """The bound after a further loss."""
        return StorageError(self.absolute + absolute, self.relative + relative)


@dataclass(frozen=True, eq=False)
class TileTable:
    """The size, format, rank and norm of every tile. Plans are made from these facts alone.

    A table may overstate, but never understates: no tile takes more than its `bytes`, and a zero
    tile is zero. `widest` and `bytes` are always the bound, so memory and traffic are planned from
    them. `codes` is the map that users see, and from which methods and results' formats are chosen.
    """

    chunks: Chunks
    codes: Codes  #: The format of each tile.
    #: log2 of each tile's Frobenius norm, if known. It is NaN for a tile that holds NaN or inf.
    norms: NDArray[np.float64] | None = None
    #: The ``tol`` that chose the formats. It is None if the user did, or if they are the input's.
    tol: float | None = None
    #: The number of columns that each tile's factors have in each of `FACTOR_FORMATS`, or None if
    #: all tiles are dense. The code of a factored tile is that of its widest columns.
    factors: NDArray[np.int32] | None = None
    #: What is known of the entries. A symmetric matrix has the same tiles along both axes.
    structure: Structure = "general"
    #: The widest format that each tile can have, or None if that is `codes`. A tile that was merged
    #: from tiles with different scales may need a wider format than theirs to keep its values. It
    #: is still dense, so this does not affect `exact`. Use it through `widest` and `with_widest`.
    _widest: Codes | None = None
    #: False if tasks decide how to hold the tiles. Each may then be zero, narrower, or factors of
    #: any rank and formats, in place of what is stated here, as long as that takes no more bytes.
    exact: bool = True
    #: True if tasks hold each tile of integers in int8 where its values fit. All else is as stated.
    may_be_narrower: bool = False
    #: Whether the user chose the formats with ``precision=``. Only such a map passes from C to a
    #: product's result.
    named: bool = False
    #: If the entries are integers that arithmetic must keep exact, a bound on their magnitude.
    #: Work that drops it must first convert the tiles to `working_codes`.
    largest_integer: int | None = None
    #: log2 of the norm that `tol` is relative to, where that is known without `norms`. It is an
    #: estimate for a product, and ‖A‖ + ‖B‖ for a sum. Read it through `log_norm`.
    log_size: float | None = None
    #: What ``tol`` has lost since the values were first stored, or None if nothing has recorded a
    #: loss. Read it through `matrix.storage_error.error_of`, which has a default for that case.
    error: StorageError | None = None

    @property
    def log_norm(self) -> float | None:
        """log2 of the norm of the whole matrix, or else `log_size`, which may be None."""
        if self.norms is not None and not np.isnan(self.norms).any():
            return log2_total(self.norms)
        if (self.codes == ZERO.code).all():
            return -np.inf
        return self.log_size

    @property
    def working_codes(self) -> Codes:
        """The formats that arithmetic on the matrix goes by.

        Narrow tiles of exact integers only save room, so they count as float64.
        """
        if self.largest_integer is None:
            return self.codes
        return np.where(self.codes == ZERO.code, self.codes, np.uint8(FLOAT64.code))

    @property
    def widest(self) -> Codes:
        """For each tile, a format that is sure to hold it."""
        return self.codes if self._widest is None else self._widest

    @property
    def may_be_wider(self) -> bool:
        """Whether any tile may have a wider format than `codes` says."""
        return self._widest is not None

    def with_widest(self, widest: Codes) -> TileTable:
        """This table, for tiles that may be as wide as `widest`."""
        return replace(self, _widest=None if np.array_equal(widest, self.codes) else widest)

    @property
    def may_have_factors(self) -> bool:
        return self.factors is not None or not self.exact

    @property
    def is_settled(self) -> bool:
        """Whether tasks have no choice left in how to hold the tiles."""
        return self.exact and not self.may_be_narrower

    def as_found(self, codes: Codes, counts: NDArray[np.int32]) -> TileTable:
        """The exact table, given the format of each tile and the `factors` that it has."""
        factors = counts.copy() if counts.any() else None
        return replace(
            self, codes=codes, factors=factors, _widest=None, exact=True, may_be_narrower=False
        )

    @property
    def is_symmetric(self) -> bool:
        """Whether it equals its transpose, in its formats too."""
        if self.structure == "diagonal":
            return self.chunks[0] == self.chunks[1] and np.array_equal(self.codes, self.codes.T)
        return self.structure == "symmetric"

    def following(self, *sources: TileTable) -> TileTable:
        """This table, with the structure that working on `sources` entry by entry keeps.

        The work must leave zeros zero.
        """
        # A diagonal matrix is also lower and upper triangular, so any other structure decides.
        others = {source.structure for source in sources} - {"diagonal"}
        if len(others) > 1:
            return replace(self, structure="general")
        structure = others.pop() if others else "diagonal"
        if structure == "symmetric":
            keeps_symmetry = (
                all(source.is_symmetric for source in sources)
                and np.array_equal(self.codes, self.codes.T)
                and np.array_equal(self.ranks, self.ranks.T)
            )
            if not keeps_symmetry:
                return replace(self, structure="general")
        return replace(self, structure=structure)

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of the matrix, in entries."""
        return sum(self.chunks[0]), sum(self.chunks[1])

    @cached_property
    def bytes(self) -> NDArray[np.int64]:
        """The most bytes that each tile takes."""
        dense = tile_bytes(self.widest, self.chunks)
        if self.factors is None:
            return dense
        factored = factor_bytes(self.factors, np.add.outer(*self.chunks))
        return np.where(self.ranks < 0, dense, factored)

    @cached_property
    def ranks(self) -> NDArray[np.int64]:
        """The rank of each tile that is held as factors, and -1 for the others."""
        if self.factors is None:
            return np.broadcast_to(np.int64(-1), self.codes.shape)
        ranks = self.factors.sum(-1, dtype=np.int64)
        return np.where(ranks > 0, ranks, -1)

    @property
    def T(self) -> TileTable:
        norms = None if self.norms is None else self.norms.T
        factors = None if self.factors is None else self.factors.swapaxes(0, 1)
        structure = _TRANSPOSED.get(self.structure, self.structure)
        widest = None if self._widest is None else self._widest.T
        return replace(
            self,
            chunks=self.chunks[::-1],
            codes=self.codes.T,
            norms=norms,
            factors=factors,
            structure=structure,
            _widest=widest,
        )


def factor_bytes(counts: Any, sides: Any) -> NDArray[np.int64]:
    """The bytes of factors with these `counts`, weights included; `sides` is height plus width."""
    itemsizes = np.array([fmt.itemsize for fmt in FACTOR_FORMATS], np.int64)
    bytes_per_row = counts @ itemsizes
    bytes_of_weights = 8 * counts.sum(-1)  # Each column has one float64 weight.
    return bytes_per_row * sides + bytes_of_weights  # type: ignore[no-any-return]


def diagonal_entries(chunks: Chunks) -> NDArray[np.int64]:
    """The number of entries of the main diagonal in each tile."""
    row_ends, col_ends = map(np.cumsum, chunks)
    starts = np.maximum.outer(row_ends - chunks[0], col_ends - chunks[1])
    ends = np.minimum.outer(row_ends, col_ends)
    return (ends - starts).clip(0)  # type: ignore[no-any-return]


def smallest_tol(*tables: TileTable) -> float | None:
    """The ``tol`` that work on these matrices is held to, if any remembers one."""
    return min((table.tol for table in tables if table.tol is not None), default=None)


class Summand(NamedTuple):
    """What decides how much a term of a sum counts towards the sum's ``tol``."""

    tol: float | None  #: None if the term is exact.
    log_norm: float | None  #: log2 of its norm, if that is known.
    dtype: np.dtype[Any]


def tol_of_sum(terms: Sequence[Summand]) -> float | None:
    """The ``tol`` of a sum of up to two terms.

    A term with a ``tol`` may be off by tol·‖term‖. Beside a larger exact term, that error is a
    smaller share of the sum. If a norm is unknown, the sum is as accurate as the exact term.
    """
    inexact = [term for term in terms if term.tol is not None]
    exact = [term for term in terms if term.tol is None and term.log_norm != -np.inf]
    tol = min((term.tol for term in inexact if term.tol is not None), default=None)
    if tol is None or not exact:
        return tol
    finest = min(tol, _TOL_OF_DTYPE[exact[0].dtype.name])
    inexact_log_norm = inexact[0].log_norm
    exact_log_norm = exact[0].log_norm
    if inexact_log_norm is None or exact_log_norm is None:
        return finest
    share = 2.0 ** min(inexact_log_norm - exact_log_norm, 0)
    return max(float(tol * share), finest)


def log2_times(log_norm: float | None, number: float) -> float | None:
    """log2 of the norm of a matrix times `number`, from log2 of its own if that is known."""
    if log_norm is None or not np.isfinite(number):
        return None
    return log_norm + float(np.log2(abs(number))) if number else -np.inf


def log2_total(norms: NDArray[np.float64]) -> float:
    """log2 of the norm of a matrix's finite tiles, from log2 of the norm of each tile."""
    return float(np.logaddexp2.reduce(2 * norms[~np.isnan(norms)], initial=-np.inf)) / 2
