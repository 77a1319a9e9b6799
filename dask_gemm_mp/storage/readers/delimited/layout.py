"""Divide a table's rows into the words at the top and the body, and decide what empty cells mean.

pandas writes NaN as an empty cell, and spreadsheets leave rows and columns empty for their looks.
So a row or column without values is left out only if it cannot be NaN, or with `empty="skip"`.
"""

from itertools import pairwise
from typing import NamedTuple

from dask_gemm_mp.storage.errors import Refusal
from dask_gemm_mp.storage.readers.contents import EmptyCells
from dask_gemm_mp.storage.readers.delimited.cells import is_number, is_word
from dask_gemm_mp.storage.readers.delimited.index import skip_word_columns
from dask_gemm_mp.storage.readers.delimited.rows import Row, SplitText


class Layout(NamedTuple):
    comments: list[Row]
    #: The rows of words at the top: titles, and perhaps a header.
    headings: list[Row]
    #: The other rows, except those whose cells are all empty.
    body: list[Row]
    #: The number of empty columns at the left that are no part of the matrix.
    margin: int
    #: The number of columns up to the last that has a value.
    filled: int

    def fits(self, names: int) -> bool:
        """Whether a header with so many names covers all values, and no more than all cells."""
        return self.filled <= names <= self.body[0].width


def find_layout(text: SplitText, empty: EmptyCells) -> Layout:
    rows = [row for row in text.rows if row.filled]
    top = next((number for number, row in enumerate(rows) if not _is_heading(row)), None)
    if top is None:
        raise Refusal("there is no row of numbers; save the matrix as CSV, one row per line")
    indent = min(row.indent() for row in rows[top:])
    start = skip_word_columns(rows[top:], indent)
    has_labels = start > indent
    # A row of empty cells below a title shows that it is one.
    above_spacing = {above.line for above, row in pairwise(text.rows) if not row.filled}
    while has_labels and top > 0 and rows[top - 1].line not in above_spacing:
        if not _has_only_labels(rows[top - 1], rows[top].width, start):
            break
        top -= 1
    headings, body = rows[:top], rows[top:]

    # Where no header says that the first columns are unnamed, they could be columns of NaN.
    if headings and headings[-1].filled - headings[-1].indent() > 1:
        margin = min(indent, headings[-1].indent())
    elif empty == "skip" or has_labels or (headings and headings[-1].indent() >= indent):
        margin = indent
    else:
        margin = 0
    filled = min(max(row.filled for row in body), body[0].width)
    return Layout(text.comments, headings, body, margin, filled)


def find_width(layout: Layout, names: list[str] | None, empty: EmptyCells) -> int:
    """The number of columns up to the matrix's last. Unnamed empty columns are not counted."""
    if names is not None:
        return len(names)
    if empty == "skip":
        return layout.filled
    return max(layout.filled, min(row.width for row in layout.body))


def select_rows(rows: list[Row], columns: range, has_index: bool, empty: EmptyCells) -> list[Row]:
    """Those of the rows below the header that are rows of the matrix."""
    if empty == "skip":
        return [row for row in rows if row.filled > columns.start]
    if has_index:
        # A row of NaN would have a label.
        return [row for row in rows if row.filled]
    return [row for row in rows if row.filled or row.width >= columns.stop]


def _is_heading(row: Row) -> bool:
    cells = list(filter(None, row.cells()))
    # A word in the first cell alone may be the label of a mistyped row.
    return any(map(is_word, cells[1:] or cells)) and not any(map(is_number, cells))


def _has_only_labels(row: Row, width: int, start: int) -> bool:
    """Whether a row of words is a row of missing values, as "x,," is above "y,1,2"."""
    return row.width == width and not any(map(is_word, row.cells()[start:]))
