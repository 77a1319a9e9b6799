"""Find a table's index: the columns at the left that label its rows.

- Columns of words are labels.
- A first column of numbers is an index if pandas or R marked it as one.
- Any other column of integers with the name or the look of labels is refused as ambiguous.
"""

import re

from dask_gemm_mp.storage.errors import Refusal
from dask_gemm_mp.storage.readers.delimited.cells import (
    counts_from,
    is_integer,
    is_number,
    is_word,
    quote,
)
from dask_gemm_mp.storage.readers.delimited.rows import Row, read_column

#: A name for row numbers.
COUNTER_NAME = re.compile(r"id|idx|index|row|no\.?|#", re.I)
#: pandas' name for an index that it once read as data. Each such round trip adds a column.
SAVED_INDEX_NAME = re.compile(r"Unnamed: 0(\.\d+)?")
#: A name for labels, such as "Sample", "user_id" or "plotID".
LABEL_NAME = re.compile(
    r"(?i:(.*[\W_])?([fi]?id|idx|index|no\.?|#|key|name|label|sample|subject|patient|gene|taxa"
    r"|individual|(sample|subject|patient|gene|user)id)|row)|.*[a-z]I[dD]"
)
_TIME_NAME = re.compile(r"year|date", re.I)
_TOTAL = re.compile(r"(grand )?totals?:?|sum:?", re.I)
_CODE = re.compile(r"[\w-]+")  # Such as "3B".
_AMOUNT = re.compile(r"\D+[\s$€£][-+]?\d[\d.,]*")  # Such as "USD 5".
_ONLY_LABEL_QUOTED = re.compile(r'"[\w.-]+"[^"]+')
_SHORTEST_IDENTIFIER = 6
_SHORTEST_COUNT = 4


def find_values(names: list[str] | None, rows: list[Row], left: int, stated: int | None) -> int:
    """The first column of values. The columns from `left` up to that one are the index.

    `names` is the header, and `stated` is the caller's `index`, where True counts as 1.
    """
    width = max(len(names or []), *(row.filled for row in rows))
    if stated and left + stated >= width:
        raise Refusal("there is no column of numbers beside the index; pass index=False")
    if stated is not None and stated != 1:
        return left + stated
    if left + 1 >= width:
        return left
    if not stated and not _has_index(names, rows, left):
        _refuse_possible_index(names, rows, left)
        return left

    start = left + 1
    while start + 1 < width and _continues_index(names, rows, start):
        start += 1
    if not stated:
        _refuse_total(rows[-1], left)
        _refuse_further_labels(names, rows, left, start)
    return start


def skip_word_columns(rows: list[Row], left: int) -> int:
    """The first column from `left` on that does not hold words."""
    while _holds_words(read_column(rows, left)):
        left += 1
    return left


def has_quoted_label(row: Row) -> bool:
    """Whether the first cell alone is quoted, with no need to be. R writes its row names so."""
    return _ONLY_LABEL_QUOTED.fullmatch(row.text.strip()) is not None


def _name_of(names: list[str] | None, column: int) -> str:
    return names[column] if names and column < len(names) else ""


def _holds_words(column: list[str]) -> bool:
    """Whether there is no number, and more words than cells such as "5%" or "n/a"."""
    if not all(column) or any(map(is_number, column)):
        return False
    others = [cell for cell in column if not is_word(cell)]
    faulty = [cell for cell in others if not _CODE.fullmatch(cell)]
    return len(column) - len(others) > len(faulty)


def _has_index(names: list[str] | None, rows: list[Row], left: int) -> bool:
    """Whether column `left` surely labels the rows."""
    column = read_column(rows, left)
    if all(map(has_quoted_label, rows)):
        return True
    if names is None:
        # A single word in a single row could as well be a mistyped number.
        is_lone_word = len(rows) == 1 and not is_word(rows[0].cell(left + 1))
        return _holds_words(column) and not is_lone_word
    name = _name_of(names, left)
    if not name or SAVED_INDEX_NAME.fullmatch(name) or _holds_words(column):
        return True
    if COUNTER_NAME.fullmatch(name) and (counts_from(0, column) or counts_from(1, column)):
        return True
    return bool(LABEL_NAME.fullmatch(name)) and any(map(is_word, column))


def _continues_index(names: list[str] | None, rows: list[Row], start: int) -> bool:
    # pandas writes an empty name above each level of an index that has no names.
    is_unnamed = names is not None and not any(names[: start + 1])
    if is_unnamed or SAVED_INDEX_NAME.fullmatch(_name_of(names, start)):
        return True
    column = read_column(rows, start)
    return _holds_words(column) and not all(map(_AMOUNT.fullmatch, column))


def _refuse_possible_index(names: list[str] | None, rows: list[Row], left: int) -> None:
    column = read_column(rows, left)
    if not all(map(is_integer, column)):
        return
    name = _name_of(names, left)
    if LABEL_NAME.fullmatch(name) or _TIME_NAME.fullmatch(name) or _look_like_labels(rows, left):
        raise Refusal(
            f"the first column ({quote(', '.join(filter(None, [name, *column[:9]])))}) may be "
            "labels or data; pass index=True (--index) to skip it, "
            "or index=False (--no-index) to keep it"
        )


def _look_like_labels(rows: list[Row], left: int) -> bool:
    """Whether a column of integers counts the rows, or holds identifiers."""
    column = read_column(rows, left)
    # A symmetric matrix, such as one of distances, has its first row as its first column.
    if len(column) < 2 or column == rows[0].cells()[left:]:
        return False
    beside = read_column(rows, left + 1)
    if counts_from(0, column):
        return True
    if counts_from(1, column) and not any(map(is_integer, beside)):
        return True
    if len(column) >= _SHORTEST_COUNT and counts_from(int(column[0]), column):
        return True
    # Identifiers are long, distinct and of one length, unlike the numbers beside them.
    length = len(column[0])
    return (
        length >= _SHORTEST_IDENTIFIER
        and all(len(cell) == length for cell in column)
        and len(set(column)) == len(column)
        and not all(is_integer(cell) and len(cell) == length for cell in beside)
    )


def _refuse_further_labels(names: list[str] | None, rows: list[Row], left: int, start: int) -> None:
    """Refuse integers named like labels next to the index, as pandas saves a `user_id` column."""
    name = _name_of(names, start)
    if LABEL_NAME.fullmatch(name) and all(map(is_integer, read_column(rows, start))):
        count = start - left + 1
        raise Refusal(
            f"the column {quote(name)} may be labels or data; pass index={count} "
            f"(--index-columns {count}) to skip it, or index=True (--index) to keep it"
        )


def _refuse_total(last: Row, left: int) -> None:
    if _TOTAL.fullmatch(last.cell(left)):
        raise Refusal(
            f"line {last.line} is labelled {quote(last.cell(left))}, so it may be a sum of the "
            "matrix; delete that line, or pass index=True (--index) if it is data"
        )
