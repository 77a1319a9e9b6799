"""Matrix Market files, dense (array) and sparse (coordinate).

The entries are parsed by `numpy.loadtxt`. SciPy's own reader takes "1,5" for 1 and "1.5D+03" for
1.5, pads a short symmetric file with zeros, and crashes the interpreter on some damaged files.
"""

import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from dask_gemm_mp.storage.errors import Refusal
from dask_gemm_mp.storage.fs import Location
from dask_gemm_mp.storage.readers.contents import WholeMatrix, refuse_name, to_checked_csr
from dask_gemm_mp.storage.readers.decoding import read_text

#: The dtype of the values for each field of the banner. A pattern has positions only.
_FIELDS = {"real": "f8", "double": "f8", "integer": "i8", "unsigned-integer": "u8", "pattern": None}
#: Entry (j, i) is this sign times entry (i, j). With 0, the file has both triangles.
_MIRROR_SIGNS = {"general": 0, "symmetric": 1, "hermitian": 1, "skew-symmetric": -1}


class _Header(NamedTuple):
    is_sparse: bool
    field: str
    mirror_sign: int
    shape: tuple[int, int]
    n_entries: int


class _Lines:
    """The lines that are neither blank nor comments, with the number and text of the latest."""

    def __init__(self, text: Iterator[str], consumed: int) -> None:
        self._text = text
        self.number = consumed
        self.latest = ""

    def __iter__(self) -> Iterator[str]:
        for line in self._text:
            self.number += 1
            self.latest = line.strip()
            if self.latest and self.latest[0] != "%":
                # Fortran writes the exponent of a double with a D.
                yield self.latest.replace("D", "e").replace("d", "e")

    def refusal(self, wanted: str) -> Refusal:
        return Refusal(
            f"line {self.number} is {self.latest[:60]!r} where {wanted} should be; correct it"
        )


def open_matrix_market(location: Location, name: str | None) -> WholeMatrix:
    refuse_name(name)
    with read_text(location) as text:
        number, banner = next((n, line) for n, line in enumerate(text, 1) if line.strip())
        lines = _Lines(text, number)
        header = _read_header(banner, lines)
        entries = _read_entries(header, lines)
    if header.is_sparse:
        return WholeMatrix(to_checked_csr(_build_sparse(header, entries)))
    return WholeMatrix(_build_dense(header, entries["value"]))


def _parse_banner(banner: str) -> tuple[bool, str, int]:
    """Whether the matrix is sparse, its field, and its mirror sign."""
    match banner.lower().split()[1:]:
        case [_, _, "complex", *_]:
            raise Refusal("it holds complex numbers; save the real and imaginary parts apart")
        case ["matrix", "array" | "coordinate" as layout, field, symmetry] if (
            field in _FIELDS
            and symmetry in _MIRROR_SIGNS
            and (layout, field) != ("array", "pattern")
        ):
            return layout == "coordinate", field, _MIRROR_SIGNS[symmetry]
        case _:
            raise Refusal(
                f"the banner {banner.strip()[:80]!r} is not understood; "
                "write one like '%%MatrixMarket matrix coordinate real general'"
            )


def _read_header(banner: str, lines: _Lines) -> _Header:
    is_sparse, field, sign = _parse_banner(banner)
    size_line = next(iter(lines), "")
    if is_sparse and not re.fullmatch(r"\d+\s+\d+\s+\d+", size_line):
        raise lines.refusal("the counts of rows, columns and entries")
    if not is_sparse and not re.fullmatch(r"\d+\s+\d+", size_line):
        raise lines.refusal("the counts of rows, columns")
    counts = [int(word) for word in size_line.split()]
    rows, cols = counts[:2]
    if sign and rows != cols:
        raise Refusal(f"it is marked symmetric but has shape {(rows, cols)}; mark it 'general'")
    if is_sparse:
        n_entries = counts[2]
    elif sign:
        # The file has one triangle, without the diagonal if the matrix is skew-symmetric.
        n_entries = rows * (rows + sign) // 2
    else:
        n_entries = rows * cols
    return _Header(is_sparse, field, sign, (rows, cols), n_entries)


def _read_entries(header: _Header, lines: _Lines) -> NDArray[Any]:
    """Parse the entries. Nothing is allocated by the count in the header, which may be wrong."""
    columns = [("row", "i8"), ("column", "i8")] if header.is_sparse else []
    if value := _FIELDS[header.field]:
        columns.append(("value", value))
    entries = np.empty(0, columns)
    body = iter(lines)
    # loadtxt warns if it gets no lines, so the first one is looked for here.
    if first := next(body, None):
        try:
            entries = np.loadtxt(itertools.chain([first], body), columns, comments="%", ndmin=1)
        except ValueError:
            if header.field == "pattern" and len(lines.latest.split("%")[0].split()) > 2:
                raise Refusal(
                    f"the banner says 'pattern', but line {lines.number} has a third column; "
                    "write 'real' in the banner to read it as values, or delete that column"
                ) from None
            wanted = ", ".join(key for key, _ in columns).replace("value", f"{header.field} value")
            raise lines.refusal(f"an entry ({wanted})") from None
    if len(entries) != header.n_entries:
        raise Refusal(
            f"the header claims {header.n_entries} entries but the file holds {len(entries)}; "
            "copy it again if it is truncated, or correct the size line"
        )
    return entries


def _build_dense(header: _Header, values: NDArray[Any]) -> NDArray[Any]:
    if not header.mirror_sign:
        return values.reshape(header.shape, order="F")
    matrix = np.zeros(header.shape, values.dtype)
    # The lower triangle column by column is the upper one row by row.
    first_diagonal = 1 if header.mirror_sign < 0 else 0
    cols, rows = np.triu_indices(header.shape[0], first_diagonal)
    matrix[cols, rows] = header.mirror_sign * values
    matrix[rows, cols] = values
    return matrix


def _build_sparse(header: _Header, entries: NDArray[Any]) -> Any:
    rows, cols = entries["row"] - 1, entries["column"] - 1
    values = np.ones(len(entries), np.int64) if header.field == "pattern" else entries["value"]
    outside = (rows < 0) | (cols < 0) | (rows >= header.shape[0]) | (cols >= header.shape[1])
    if outside.any():
        raise Refusal(
            f"the entry at {entries[outside][0].item()[:2]} is outside the shape {header.shape}; "
            "count rows and columns from 1, or correct the size line"
        )
    if header.mirror_sign:
        _check_one_triangle(rows, cols)
        off_diagonal = rows != cols
        values = np.concatenate([values, header.mirror_sign * values[off_diagonal]])
        mirrored_rows = cols[off_diagonal]
        mirrored_cols = rows[off_diagonal]
        rows = np.concatenate([rows, mirrored_rows])
        cols = np.concatenate([cols, mirrored_cols])
    return sparse.coo_array((values, (rows, cols)), shape=header.shape)


def _check_one_triangle(rows: NDArray[Any], cols: NDArray[Any]) -> None:
    """Refuse an entry that is given in both triangles, since mirroring would double it."""
    below, above = rows > cols, rows < cols
    if not (below.any() and above.any()):
        return
    lower = set(zip(rows[below].tolist(), cols[below].tolist(), strict=True))
    mirrored_upper = zip(cols[above].tolist(), rows[above].tolist(), strict=True)
    if twice := lower.intersection(mirrored_upper):
        row, col = (index + 1 for index in min(twice))
        raise Refusal(
            f"it is marked symmetric but lists both ({row}, {col}) and ({col}, {row}); "
            "keep one triangle, or mark it 'general'"
        )
