"""Find a table's header: the row that names its columns.

- The last row of words above the numbers is the header if it has a name for each column. So is a
  comment, which is how NumPy writes a header. Other rows of words are titles.
- A first row of numbers is a header if pandas or R marked it as one, or if it counts from 0 or
  lists years above decimals.
- Any other first row with the look of names is refused as ambiguous.
"""

import re
from itertools import pairwise
from typing import NamedTuple

from dask_gemm_mp.storage.errors import Refusal
from dask_gemm_mp.storage.readers.contents import Labels
from dask_gemm_mp.storage.readers.delimited.cells import (
    counts_from,
    is_integer,
    is_number,
    is_word,
    quote,
)
from dask_gemm_mp.storage.readers.delimited.index import (
    COUNTER_NAME,
    LABEL_NAME,
    SAVED_INDEX_NAME,
    has_quoted_label,
    skip_word_columns,
)
from dask_gemm_mp.storage.readers.delimited.layout import Layout
from dask_gemm_mp.storage.readers.delimited.rows import Row, read_column

_YEAR = re.compile(r"(19|20)\d\d")
# Python writes a whole float as "2.0", and needs 16 or 17 digits for most others.
_PYTHON_FLOAT = re.compile(r"-?\d+\.0|-?[0.]*[1-9](\.?\d){15,16}(e[-+]\d+)?")
_SAMPLE_ROWS = 50


class Header(NamedTuple):
    line: int
    #: A name for each column. An index that has no name has "".
    names: list[str]


def find_header(layout: Layout, options: Labels) -> Header | None:
    """The header, which is above `layout.body` or is its first row."""
    header = _find_in_headings(layout, options) or _find_in_comments(layout)
    if header is not None or options.header is False:
        return header
    if options.header:
        return _take_stated_header(layout)
    _refuse_second_heading(layout)
    if len(layout.body) < 2:
        return None
    if _is_marked_as_header(layout) or _is_header_above_decimals(layout, options):
        return _take_first_row(layout)
    if _may_be_header(layout, options):
        first = layout.body[0]
        raise Refusal(
            f"line {first.line} ({quote(first.text)}) may be a header or data; pass header=True "
            "(--header) to skip it, or header=False (--no-header) to keep it"
        )
    return None


# Headers of words


def _names_in(row: Row) -> list[str]:
    return row.cells()[: row.filled]


def _find_in_headings(layout: Layout, options: Labels) -> Header | None:
    if not layout.headings:
        return None
    last = layout.headings[-1]
    names = _names_in(last)
    if layout.fits(len(names)):
        # Repeated names may group the columns, whose own names are then the numbers below.
        if _repeats_a_name(names) and _may_be_header(layout, options):
            return None
        if options.header is None:
            _refuse_second_heading(layout)
        return Header(last.line, names)
    if layout.fits(len(names) + 1) and _omits_index_name(names, layout, options):
        return Header(last.line, ["", *names])
    # A title has one cell, unless spaces are the delimiter.
    is_title = last.filled - last.indent() == 1 or last.delimiter == " "
    if is_title or options.header is False:
        return None
    raise _other_width(last, layout.body[0])


def _repeats_a_name(names: list[str]) -> bool:
    given = list(filter(None, names))
    return len(set(given)) < len(given)


def _omits_index_name(names: list[str], layout: Layout, options: Labels) -> bool:
    """Whether names that are one too few lack that of the index, as R writes them."""
    first = layout.body[0]
    if has_quoted_label(first) or counts_from(1, names, prefix="V"):
        return True
    # Above labelled rows of several numbers, a title could have just as many words.
    if is_word(first.cell(0)):
        return not _may_be_header(layout, options) or first.delimiter != " "
    if len(names) < 2:
        return False
    is_numbered = first.delimiter != " " and counts_from(1, read_column(layout.body, 0))
    return is_numbered or bool(options.index)


def _find_in_comments(layout: Layout) -> Header | None:
    if layout.headings:
        return None
    for comment in reversed(layout.comments):
        if layout.fits(comment.filled) and comment.indent() == layout.margin:
            # A sentence could have as many words by chance, and the true header lie below it.
            may_be_prose = comment.delimiter == " " or comment.filled == 1
            if may_be_prose and _are_integers_above_decimals(layout, layout.margin):
                return None
            return Header(comment.line, _names_in(comment))
    return None


def _refuse_second_heading(layout: Layout) -> None:
    """Refuse a second heading above one column, since it could be a mistyped first value."""
    if len(layout.headings) < 2 or layout.body[0].filled - layout.margin > 1:
        return
    above, last = layout.headings[-2:]
    if above.line + 1 == last.line and above.filled == last.filled:
        raise Refusal(
            f"line {last.line} has {quote(last.text)}, which may be a second header or a "
            "mistyped number; correct it, or pass header=True (--header) to skip it"
        )


def _other_width(header: Row, row: Row) -> Refusal:
    remedy = "give them the same number"
    if row.filled == header.filled + 1:
        remedy += ", or pass index=True (--index) if the first column labels the rows"
    return Refusal(
        f"the header on line {header.line} has {header.filled} cells but line {row.line} "
        f"has {row.filled}; {remedy}"
    )


# Headers of numbers


def _take_first_row(layout: Layout) -> Header:
    first, second = layout.body[:2]
    names = _names_in(first)
    if first.width == second.width - 1 and second.filled == second.width:
        return Header(first.line, ["", *names])
    if not second.filled <= len(names) <= second.width:
        raise _other_width(first, second)
    return Header(first.line, names)


def _take_stated_header(layout: Layout) -> Header | None:
    """The header for `header=True`, where no row of words has a name for each column."""
    first = layout.body[0]
    text_above = layout.headings or layout.comments
    if text_above and not _is_surely_stated_header(layout):
        last = text_above[-1]
        if layout.headings and last.delimiter == " " and last.filled > first.filled:
            return None  # The names contain spaces, so they cannot be told apart.
        raise Refusal(
            f"the header may be line {last.line} ({quote(last.text)}) or line {first.line} "
            f"({quote(first.text)}); pass header=False (--no-header) to keep line {first.line} "
            "as data, or delete the text above it"
        )
    if len(layout.body) < 2:
        raise Refusal("there is no row of numbers below the header; pass header=False")
    return _take_first_row(layout)


def _is_surely_stated_header(layout: Layout) -> bool:
    """Whether `header=True` means the first row of the body, and not the text above it."""
    if len(layout.body) < 2:
        return False
    if not layout.headings and any(layout.fits(row.filled) for row in layout.comments):
        return False
    start = skip_word_columns(layout.body[1:], layout.margin)
    if not all(map(is_number, _names_in(layout.body[0])[start:])):
        return True
    return _is_marked_as_header(layout) or any(
        _may_be_header(layout, Labels(index=index)) for index in (None, True)
    )


def _is_marked_as_header(layout: Layout) -> bool:
    """Whether the quotation marks or the corner cell show that the first row is a header."""
    first, *below = layout.body
    cells = _names_in(first)[layout.margin :]
    # R quotes names, even if they are numbers, and never quotes values.
    is_quoted = re.fullmatch(r'("[\w.-]*"\W?)+', first.text.strip())
    if is_quoted and not any(row.text.strip().endswith('"') for row in below):
        return True
    if len(cells) < 2:
        return False
    if any(map(SAVED_INDEX_NAME.fullmatch, cells)):
        return True
    corner, *names = cells
    labels = read_column(below, layout.margin)
    if corner:
        is_counter = counts_from(0, labels) or counts_from(1, labels)
        return bool(COUNTER_NAME.fullmatch(corner)) and is_counter and counts_from(0, names)
    # An empty corner could also be a missing value, so it takes a second sign.
    if not all(labels):
        return False
    if counts_from(0, names) or all(map(is_word, labels)):
        return True
    both_count = counts_from(1, labels) and counts_from(1, names)
    return len(labels) > 1 and (names == labels or counts_from(0, labels) or both_count)


def _first_value_column(layout: Layout, options: Labels) -> int:
    return skip_word_columns(layout.body[1:], layout.margin + int(options.index or 0))


def _sample_below(layout: Layout, start: int) -> list[str]:
    """The values in the rows that follow the first."""
    rows = layout.body[1 : 1 + _SAMPLE_ROWS]
    return [cell for row in rows for cell in row.cells()[start:] if cell]


def _is_header_above_decimals(layout: Layout, options: Labels) -> bool:
    """Whether the first row is 0, 1, 2, ... or years, and no value below is an integer."""
    start = _first_value_column(layout, options)
    names = _names_in(layout.body[0])[start:]
    if not names or not (counts_from(0, names) or _are_years(names)):
        return False
    if any(is_integer(cell) for row in layout.body[1:] for cell in row.cells()[start:]):
        return False
    if len(names) > 2 or _are_years(names):
        return True
    # "0,1" also starts a table of x and cos(x), but Python would have written that as "0.0,1.0".
    return any(map(_PYTHON_FLOAT.fullmatch, _sample_below(layout, start)))


def _may_be_header(layout: Layout, options: Labels) -> bool:
    if len(layout.body) < 2:
        return False
    first, second = layout.body[:2]
    start = _first_value_column(layout, options)
    labels = first.cells()[layout.margin : start]
    names = _names_in(first)[start:]
    if not names or not all(map(is_number, names)):
        return False
    # A name such as "gene", or a word above numeric labels, heads the index.
    if labels and LABEL_NAME.fullmatch(labels[0]):
        return True
    if labels and is_word(labels[0]) and is_number(second.cell(layout.margin)):
        return True
    if not all(map(is_integer, names)):
        return False
    # A symmetric matrix, such as one of distances, has its first row as its first column.
    if names == read_column(layout.body, start):
        return False
    if counts_from(0, names) or _are_years(names) or _are_integers_above_decimals(layout, start):
        return True
    # Small examples often rise in every row, as "1,2,3,4" and "5,6,7,8" do.
    return _is_axis(names, has_index=bool(labels)) and not _rises(_names_in(second)[start:])


def _are_integers_above_decimals(layout: Layout, start: int) -> bool:
    """Whether the first row has distinct integers, and most values below it have decimals."""
    names = _names_in(layout.body[0])[start:]
    if not all(map(is_integer, names)) or len(set(names)) < len(names):
        return False
    if len(names) < 3 and not (counts_from(0, names) or _rises(names)):
        return False
    below = _sample_below(layout, start)
    return 2 * sum(map(is_integer, below)) < len(below)


def _rises(cells: list[str]) -> bool:
    """Whether there are several integers, each larger than the one before."""
    if len(cells) < 2 or not all(map(is_integer, cells)):
        return False
    return all(a < b for a, b in pairwise(map(int, cells)))


def _are_years(names: list[str]) -> bool:
    return _rises(names) and all(map(_YEAR.fullmatch, names))


def _is_axis(names: list[str], has_index: bool) -> bool:
    """Whether integers rise too far or too evenly for chance."""
    if len(names) < 3 or not _rises(names):
        return False
    steps = {b - a for a, b in pairwise(map(int, names))}
    if len(steps) > 1:
        return len(names) >= 8
    return len(names) > 3 or min(steps) >= 10 or (has_index and counts_from(1, names))
