"""Read a table, step by step."""

from dask_gemm_mp.storage.errors import Refusal
from dask_gemm_mp.storage.fs import Location
from dask_gemm_mp.storage.readers.contents import Labels, Names, Table, WholeMatrix, refuse_name
from dask_gemm_mp.storage.readers.decoding import read_text
from dask_gemm_mp.storage.readers.delimited.header import Header, find_header
from dask_gemm_mp.storage.readers.delimited.index import find_values
from dask_gemm_mp.storage.readers.delimited.layout import (
    Layout,
    find_layout,
    find_width,
    select_rows,
)
from dask_gemm_mp.storage.readers.delimited.names import choose_names
from dask_gemm_mp.storage.readers.delimited.rows import Row, read_column, split_text
from dask_gemm_mp.storage.readers.delimited.values import parse_values, refuse_decimal_commas


def open_table(location: Location, name: str | None, labels: Labels) -> WholeMatrix:
    """The numbers of a table, and the names of its rows and columns."""
    refuse_name(name)
    text = split_text(read_text(location))
    layout = find_layout(text, labels.empty)
    if labels.header is None and labels.index is None:
        _refuse_matrix_market(layout.body)

    header = find_header(layout, labels)
    names = header.names if header else None
    below = [row for row in text.rows if row.line >= _first_line_of_values(layout, header)]

    start = find_values(names, [row for row in below if row.filled], layout.margin, labels.index)
    index = range(layout.margin, start)
    columns = range(start, find_width(layout, names, labels.empty))
    rows = select_rows(below, columns, bool(index), labels.empty)
    if not rows or not columns:
        raise Refusal("there are no numbers beside the labels; check header= and index=")

    if rows[0].delimiter == "," and not text.is_delimiter_declared and start == 0:
        refuse_decimal_commas(layout.headings, rows)
    values = parse_values(rows, columns, labels.empty)

    row_names = choose_names(read_column(rows, column) for column in index)
    column_names = None if labels.header is False else _name_columns(layout, header, columns)
    return WholeMatrix(Table(values, row_names, column_names))


def _first_line_of_values(layout: Layout, header: Header | None) -> int:
    """Rows of empty cells count from here. Those among the titles are only spacing."""
    if header is not None:
        return header.line + 1
    return layout.body[0].line if layout.headings else 1


def _name_columns(layout: Layout, header: Header | None, columns: range) -> Names:
    if header is None:
        return None
    # A header may have several rows, such as one of names and one of units.
    levels = [header.names]
    for above, row in zip(layout.headings[-2::-1], layout.headings[::-1], strict=False):
        if above.line + 1 != row.line or above.filled != len(header.names) or len(columns) == 1:
            break
        levels.insert(0, above.cells())
    return choose_names(level[columns.start : columns.stop] for level in levels)


def _refuse_matrix_market(rows: list[Row]) -> None:
    """Refuse a line of sizes that is followed by just the entries which it announces."""
    first = rows[0].text.split()
    if len(first) not in (2, 3) or not all(map(str.isdecimal, first)):
        return
    n_rows, n_columns, *n_entries = map(int, first)

    def is_entry(row: Row) -> bool:
        cells = row.text.split()
        if not n_entries:
            return len(cells) == 1
        if len(cells) not in (2, 3) or not all(map(str.isdecimal, cells[:2])):
            return False
        return 0 < int(cells[0]) <= n_rows and 0 < int(cells[1]) <= n_columns

    count = n_entries[0] if n_entries else n_rows * n_columns
    if 0 < count == len(rows) - 1 and all(map(is_entry, rows[1:])):
        raise Refusal(
            "this looks like Matrix Market without its banner; add a first line such as "
            "'%%MatrixMarket matrix coordinate real general', or if it is a table, "
            "pass header=False (--no-header)"
        )
