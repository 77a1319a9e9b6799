"""The output of ``pairs``: a sparse .npz, or a CSV with a line for each pair."""

from __future__ import annotations

import csv
import os
import re
from collections.abc import Hashable

import numpy as np
import scipy.sparse

from dask_gemm_mp.array.labels import Axis
from dask_gemm_mp.cli.result_file import ResultFile

#: This many pairs at a time become Python objects.
_LINES_AT_ONCE = 2**16
#: A spreadsheet runs a cell that starts like this, even in quotes, unless it is a plain number.
_FORMULA = re.compile(r"(?![+-][\d.]+\Z)\s*[=+\-@\t\r]")


class PairsFile:
    """A local file whose name says what to write. This raises if it may not be written."""

    def __init__(self, path: str, overwrite: bool) -> None:
        self._extension = os.path.splitext(path)[1].lower()
        if self._extension not in (".npz", ".csv"):
            raise ValueError(f"cannot tell what to write to {path}; end its name in .npz or .csv")
        self._file = ResultFile(path, overwrite)
        self._file.check()

    def write(self, found: scipy.sparse.csr_array, rows: Axis, columns: Axis) -> None:
        """Write the stored entries of `found`, whose rows and columns have these labels."""
        with self._file.write() as draft:
            if self._extension == ".csv":
                _write_csv(draft, found, rows, columns)
            else:
                # Given a name, SciPy would add an extension to it.
                with open(draft, "wb") as stream:
                    scipy.sparse.save_npz(stream, found, compressed=False)


def _write_csv(path: str, found: scipy.sparse.csr_array, rows: Axis, columns: Axis) -> None:
    """Labels go beside the positions and not in their place, as labels may repeat."""
    entries = found.tocoo(copy=False)
    fields = {"row": entries.row, "column": entries.col, "value": entries.data}
    for name, labels in (("row", rows), ("column", columns)):
        if labels is not None and labels != range(len(labels)):
            cells = np.array([_to_cell(label) for label in labels], object)
            fields[f"{name}_label"] = cells[fields[name]]
    with open(path, "w", encoding="utf-8", newline="") as stream:
        print(*fields, sep=",", file=stream)
        # The writer gives a float the fewest digits that read back as the same float64.
        writer = csv.writer(stream, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
        for start in range(0, entries.nnz, _LINES_AT_ONCE):
            parts = (field[start : start + _LINES_AT_ONCE].tolist() for field in fields.values())
            writer.writerows(zip(*parts, strict=True))


def _to_cell(label: Hashable) -> str:
    text = "" if label is None else str(label)
    return f"'{text}" if _FORMULA.match(text) else text
