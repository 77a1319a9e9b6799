"""Find a table's delimiter, and split its lines into rows of cells with the `csv` module."""

import csv
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from dask_gemm_mp.storage.errors import Refusal
from dask_gemm_mp.storage.readers.delimited.cells import R_MISSING, is_number, is_word

# On a tie the earlier one wins, since commas and spaces also occur inside numbers.
_DELIMITERS = "\t;|, "
_DECLARED_DELIMITER = re.compile(r'"?sep=(.)"?[,;\t]*\s*', re.I)
_COMMENT_MARK = re.compile(r"\s*#+\s")
_ROW_LABELLED_WITH_HASH = re.compile(r"# [^\d,;\t]+[,;\t][-+.,;\deE\s]*\d[,;\s]*$")  # "# of x,1,2"
_SAMPLE_ROWS = 50
_SAMPLE_CELLS = 20
_KEPT_CELLS = 4


class Row(NamedTuple):
    """A row keeps its text and only its first cells, since cells take several times the memory."""

    line: int
    text: str
    delimiter: str
    #: The number of cells.
    width: int
    #: The number of cells up to the last that is not empty.
    filled: int
    first_cells: list[str]

    def cells(self) -> list[str]:
        return list(map(str.strip, next(_read_csv([self.text], self.delimiter))))

    def cell(self, column: int) -> str:
        """The cell in `column`, which is empty beyond the end of the row."""
        if column >= self.filled:
            return ""
        return self.first_cells[column] if column < _KEPT_CELLS else self.cells()[column]

    def indent(self) -> int:
        """The number of empty cells at the left."""
        return next((column for column in range(self.filled) if self.cell(column)), self.width)


class SplitText(NamedTuple):
    #: Blank lines and comments are left out. Rows of empty cells, such as ",,", are not.
    rows: list[Row]
    #: The comments above the first row, without their "#".
    comments: list[Row]
    is_delimiter_declared: bool


def split_text(text: Iterable[str]) -> SplitText:
    original = list(text)
    # Comments are blanked and not removed, so that messages count lines as an editor does.
    lines = ["\n" if _is_comment(line) else line for line in original]
    if declared := _DECLARED_DELIMITER.fullmatch(lines[0]):
        lines[0] = "\n"
        delimiter = declared[1]
    else:
        delimiter = max(_DELIMITERS, key=lambda candidate: _score(lines, candidate))
    rows = list(_split(lines, delimiter))
    top = original[: rows[0].line - 1] if rows else []
    return SplitText(rows, _split_comments(top, delimiter), declared is not None)


def read_column(rows: Iterable[Row], column: int) -> list[str]:
    return [row.cell(column) for row in rows]


def _is_comment(line: str) -> bool:
    return bool(_COMMENT_MARK.match(line)) and not _ROW_LABELLED_WITH_HASH.match(line)


def _split_comments(lines: list[str], delimiter: str) -> list[Row]:
    comments: list[Row] = []
    for number, line in enumerate(lines, 1):
        if mark := _COMMENT_MARK.match(line):
            # Prose need not pair its quotation marks.
            with suppress(Refusal):
                comments.extend(_split([line[mark.end() :]], delimiter, number))
    return comments


def _read_csv(lines: Iterable[str], delimiter: str) -> Iterator[list[str]]:
    if delimiter == " ":
        lines = (line.replace("\t", " ").strip() + "\n" for line in lines)
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)


def _split(lines: list[str], delimiter: str, first_line: int = 1) -> Iterator[Row]:
    reader = _read_csv(lines, delimiter)
    start = 0
    try:
        for cells in reader:
            # A quoted cell may span lines.
            stop: int = reader.line_num  # type: ignore[attr-defined]
            text = "".join(lines[start:stop])
            if len(cells) > 1 or text.strip():
                yield _make_row(first_line + start, text, delimiter, cells)
            start = stop
    except csv.Error as error:
        raise Refusal(
            f"line {first_line + start} cannot be split into cells ({error}); "
            "check its quotation marks"
        ) from None


def _make_row(line: int, text: str, delimiter: str, cells: list[str]) -> Row:
    filled = len(cells)
    while filled and not cells[filled - 1].strip():
        filled -= 1
    first_cells = [cell.strip() for cell in cells[:_KEPT_CELLS]]
    return Row(line, text, delimiter, len(cells), filled, first_cells)


def _score(lines: list[str], delimiter: str) -> tuple[int, int]:
    """How many of the first rows this delimiter turns into data or, if none, how many cells."""
    data_rows = 0
    numbers = 0
    with suppress(Refusal):
        for row in islice(_split(lines, delimiter), _SAMPLE_ROWS):
            cells = list(filter(None, row.cells()))[:_SAMPLE_CELLS]
            numbers += sum(map(is_number, cells))
            if len(cells) > 1 and _is_data(cells, delimiter):
                data_rows += 1
            elif len(cells) == 1 and is_number(cells[0]):
                # Lone numbers count against it, or a title could split a single column.
                data_rows -= 1
    if data_rows > 0:
        return data_rows, 0
    return 0, (0 if delimiter == " " else numbers)


def _is_data(cells: list[str], delimiter: str) -> bool:
    """Whether the cells are labels, if any, and then numbers."""
    labels = 0
    while labels < len(cells) and is_word(cells[labels]):
        labels += 1
    # With spaces, "rs1, A, 0" would also split into two words and a number.
    if delimiter == " " and any(cell[-1] in _DELIMITERS for cell in cells[:labels]):
        return False
    values = cells[labels:]
    return bool(values) and all(cell == R_MISSING or is_number(cell) for cell in values)
