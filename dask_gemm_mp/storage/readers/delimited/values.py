"""Find a table's decimal mark, and convert its cells to numbers."""

import re
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dask_gemm_mp.storage.errors import Refusal
from dask_gemm_mp.storage.readers.contents import EmptyCells
from dask_gemm_mp.storage.readers.delimited.cells import (
    R_MISSING,
    is_number,
    is_word,
    quote,
    to_number,
)
from dask_gemm_mp.storage.readers.delimited.rows import Row

_ANY_MARK = re.compile("[.,．]")


def parse_values(rows: list[Row], columns: range, empty: EmptyCells) -> NDArray[Any]:
    """The numbers, in int8 if all are written as integers that fit, and else in float64."""
    mark = _find_decimal_mark(rows, columns)
    # Each row is checked before the matrix is allocated, as one long row could claim any size.
    parsed = []
    for row in rows:
        if not row.filled <= columns.stop <= row.width:
            raise Refusal(
                f"the table is ragged: line {row.line} has {row.filled - columns.start} values "
                f"({quote(row.text)}) but line {rows[0].line} has {len(columns)}; "
                "give every row the same length, with 0 or nan in empty cells"
            )
        parsed.append(_parse_row(row, columns, mark, empty))
    return np.stack(parsed)


def refuse_decimal_commas(headings: list[Row], rows: list[Row]) -> None:
    """Refuse two columns of integers that show signs of being one column with decimal commas."""
    if not all(re.fullmatch(r"[-+]?\d+(,\d+)?", row.text.strip()) for row in rows):
        return
    has_one_name = bool(headings) and "," not in headings[-1].text
    for row in rows:
        # Integers have no negative or leading zero, and a trailing tab is the sign of a TSV file.
        if "," in row.text and (has_one_name or re.search(r"-0,|,0\d|\d\t", row.text)):
            raise Refusal(
                f"line {row.line} is {quote(row.text)}, which is ambiguous; "
                "add a first line 'sep=,' for two cells, or 'sep=;' for one number"
            )


def _find_decimal_mark(rows: list[Row], columns: range) -> str:
    """The mark of the first cell that can be read in only one way."""
    ambiguous = None
    for row in rows:
        for cell in filter(_ANY_MARK.search, row.cells()[columns.start :]):
            if to_number(cell, ".") is None:
                return ","
            if to_number(cell, ",") is None:
                return "."
            # Points that group thousands come from the locales that delimit with semicolons.
            if ambiguous is None and ("," in cell or row.delimiter == ";"):
                ambiguous = row.line, cell
    if ambiguous is None:
        return "."
    line, cell = ambiguous
    low, high = sorted((to_number(cell, mark) or 0.0 for mark in ".,"), key=abs)
    raise Refusal(
        f"line {line} has {quote(cell)}, which is ambiguous: {low:g} or {high:g}; save the "
        f"table without thousands separators, or write {cell}0 if the mark is decimal"
    )


def _parse_row(row: Row, columns: range, mark: str, empty: EmptyCells) -> NDArray[Any]:
    cells = row.cells()[columns.start : columns.stop]
    joined = "".join(cells)
    # Int8 has no negative zero, and `int` would take "1_000".
    if "_" not in joined and "-0" not in joined:
        with suppress(ValueError):
            integers = list(map(int, cells))
            if min(integers) >= -128 and max(integers) <= 127:
                return np.array(integers, np.int8)
    # `float` converts plain numbers fast, but would also take "1_000", or "1.000" for one.
    if "_" not in joined and (mark == "." or "." not in joined):
        plain = cells if mark == "." else [cell.replace(",", ".") for cell in cells]
        with suppress(ValueError):
            return np.fromiter(map(float, plain), np.float64, len(plain))
    values = []
    for column, cell in zip(columns, cells, strict=True):
        is_missing = cell == R_MISSING or (not cell and empty == "nan")
        value = np.nan if is_missing else to_number(cell, mark)
        if value is None:
            raise Refusal(f"line {row.line}, column {column + 1} {_explain(cell, column)}")
        values.append(value)
    return np.array(values, np.float64)


def _explain(cell: str, column: int) -> str:
    if not cell:
        corner = " If it is the corner above an index, pass header=True (--header)."
        return (
            "is empty; pass empty='nan' (--empty nan) to read empty cells as NaN, or empty='skip' "
            "(--empty skip) to leave out the rows and outer columns that have no values."
            + (corner if column == 0 else "")
        )
    if is_number(cell):
        return f"is {quote(cell)}, with another decimal mark than the cells before; use one mark"
    index = "index=True (--index)"
    if column > 0 and is_word(cell):
        index = f"index={column + 1} (--index-columns {column + 1})"
    return (
        f"is {quote(cell)}, which is not a real number; write a plain number or nan there, "
        f"or if it is a label, pass header=True (--header) or {index}"
    )
