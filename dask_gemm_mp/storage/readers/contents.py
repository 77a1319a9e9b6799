"""What every format's reader hands back, and the checks they share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from dask_gemm_mp.storage.errors import Refusal
from dask_gemm_mp.storage.fs import Location
from dask_gemm_mp.storage.stamps import Stamp

TileReader = Callable[[slice, slice], NDArray[Any]]
#: The names along one side of a table, if it has any.
Names = list[str] | list[int] | range | None
#: What a table's empty cells mean. None refuses those that could be missing values.
EmptyCells = Literal["nan", "skip"] | None

#: An error message lists at most this many arrays.
_MOST_LISTED = 20
#: A side of a sparse matrix may be this long, however few entries it has.
_LONGEST_EMPTY_SIDE = 10**8
_WANTED = "save a 2-D array of real numbers"
UNTYPED = (
    "raw bytes of no known type, which is how NumPy saves bfloat16 and float8; "
    "save it with mp.save or as safetensors"
)


@dataclass(frozen=True)
class TiledMatrix:
    """A matrix that is read by tile. `read` is only given non-empty, in-range slices of step 1."""

    shape: tuple[int, int]
    dtype: np.dtype[Any]
    read: TileReader
    name: str | None = None
    #: The other files that hold its data, with their stamps at the time of opening.
    others: Sequence[tuple[Location, Stamp]] = ()
    #: This changes with any data that lie outside the file that was named.
    version: str = ""


@dataclass(frozen=True)
class Table:
    """The numbers of a text table, and the names of its rows and columns."""

    values: NDArray[Any]  #: In int8 if all are written as integers that fit, else in float64.
    rows: Names
    columns: Names

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.values.dtype


class WholeMatrix(NamedTuple):
    """A NumPy or SciPy matrix or a `Table`, from a format that cannot be read in parts."""

    values: Any
    name: str | None = None


@dataclass(frozen=True)
class Labels:
    """What the caller says of a table's header, index and empty cells, as in `load`."""

    header: bool | None = None
    index: int | None = None
    empty: EmptyCells = None

    def __post_init__(self) -> None:
        # To pandas, header=0 and index_col=0 mean that there is one, so 0 and 1 are refused.
        if not isinstance(self.header, bool | np.bool_ | None):
            raise TypeError(f"header must be True, False or None, not {self.header!r}")
        is_count = isinstance(self.index, int | np.integer) and self.index > 1
        if not is_count and not isinstance(self.index, bool | np.bool_ | None):
            raise TypeError(
                f"index must be True, False, None or a count of 2 or more, not {self.index!r}"
            )
        if self.empty not in ("nan", "skip", None):
            raise ValueError(f"empty must be 'nan', 'skip' or None, not {self.empty!r}")
        if isinstance(self.header, np.bool_):
            object.__setattr__(self, "header", bool(self.header))


class ArrayInfo(NamedTuple):
    """An array of a file, which may or may not be a matrix."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def is_matrix(self) -> bool:
        # Complex matrices count, so that a real one beside them is not picked silently.
        dtype = self.dtype
        return len(self.shape) == 2 and dtype.kind not in "OSUTMm" and dtype.names is None

    def check(self, name: str | None = None) -> tuple[int, int]:
        """Return the shape, or refuse an array that is not a real matrix."""
        subject = "the array" if name is None else repr(name)
        if fault := _explain_bad_dtype(self.dtype):
            raise Refusal(f"{subject} holds {fault}")
        if len(self.shape) != 2:
            raise Refusal(
                f"{subject} is {len(self.shape)}-D, of shape {self.shape}, and a matrix is 2-D; "
                "reshape it before saving (a vector to (n, 1))"
            )
        rows, cols = map(int, self.shape)
        if min(rows, cols) < 0:
            raise Refusal(f"{subject} claims the shape {self.shape}; write the file again")
        return rows, cols


def _explain_bad_dtype(dtype: np.dtype[Any]) -> str | None:
    if dtype.kind == "c":
        return "complex numbers; save the real and imaginary parts as two matrices"
    if dtype.kind == "O":
        return f"Python objects, which are never unpickled; {_WANTED}"
    if dtype.kind in "SUT":
        return f"strings; {_WANTED}"
    if dtype.kind in "Mm":
        return f"dates or durations ({dtype}); {_WANTED}"
    if dtype.names is not None:
        return f"structured records with the fields {', '.join(dtype.names)}; {_WANTED}"
    if dtype.type is np.void:
        return UNTYPED
    if dtype.itemsize > 8:
        return f"{dtype.name}, which is wider than any format here; convert it to float64"
    return None


def pick_matrix(entries: Mapping[str, ArrayInfo], name: str | None) -> str:
    """The name asked for, or else that of the only matrix."""
    if name is not None:
        if name in entries:
            return name
        listing = _format_entries(entries)
        raise Refusal(f"no array is named {name!r}; pick one with FILE:NAME from {listing}")
    matrices = {key: entry for key, entry in entries.items() if entry.is_matrix}
    if len(matrices) > 1:
        listing = _format_entries(matrices)
        raise Refusal(f"there are {len(matrices)} matrices; pick one with FILE:NAME from {listing}")
    if not matrices and len(entries) != 1:
        listing = _format_entries(entries)
        raise Refusal(f"there is no 2-D array of numbers among {listing}; {_WANTED}")
    # A lone array is picked even if it is no matrix, so that its check says what is wrong.
    return next(iter(matrices or entries))


def to_checked_csr(matrix: Any) -> Any:
    """A SciPy matrix as CSR, from which threads can safely cut tiles."""
    shape = ArrayInfo(matrix.shape, matrix.dtype).check()
    if matrix.format in ("csr", "csc", "bsr"):
        # SciPy's kernels trust the indices, and crash on one that is out of range.
        matrix.check_format(full_check=True)
    # The row index takes memory by the claimed shape, however little the file holds.
    if max(shape) > max(_LONGEST_EMPTY_SIDE, matrix.nnz):
        raise Refusal(
            f"the header claims the shape {shape} for only {matrix.nnz} entries, far too large "
            "for dense tiles; check the shape, or drop the empty rows and columns"
        )
    by_rows = sparse.csr_array(matrix)
    # SciPy would otherwise do this later and in place, while other threads read the matrix.
    by_rows.sum_duplicates()
    return by_rows


def refuse_name(name: str | None) -> None:
    """Refuse a name, for a format that holds one matrix without a name."""
    if name is not None:
        raise Refusal(f"this holds one matrix without a name; leave out the name {name!r}")


def _format_entries(entries: Mapping[str, ArrayInfo]) -> str:
    items = [f"{key!r} {entry.shape}" for key, entry in sorted(entries.items())]
    if len(items) > _MOST_LISTED:
        items[_MOST_LISTED:] = [f"and {len(items) - _MOST_LISTED} more"]
    if not items:
        return "its arrays, of which it has none"
    return ", ".join(items)
