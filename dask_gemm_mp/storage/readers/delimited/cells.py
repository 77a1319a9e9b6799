"""What the text of a cell is: a number, a word, or neither, as a mistyped or missing number is."""

import re
from collections.abc import Sequence

#: R writes this for a missing number.
R_MISSING = "NA"

_INTEGER = re.compile(r"[-+]?\d+")
# The surrogate is a no-break space in the Windows code pages.
_TYPOGRAPHY = str.maketrans(
    {"−": "-", "－": "-", "．": ".", "∞": "inf"} | dict.fromkeys("\xa0\u2009\u202f\udca0", " ")
)
_PLACEHOLDER = re.compile(
    r"n/?a|<na>|null|none|missing|true|false|#n/a|#\S+[!?]|err:\d+|[-–—?.#*]*", re.I
)
_DATE_OR_TIME = re.compile(r"\d{1,4}([-/.])\w{1,3}\1\d{2,4}|\d{4}-Q\d|\d\d?:\d\d")
_HYPHENATED_DIGITS = re.compile(r"\d+(-\d+)+")  # A plot "21-7", or a month "2024-01".
_STARTS_LIKE_NUMBER = re.compile(r"[^\w#]*\d|[OolI][.,]\d")
_UNSPLIT_NUMBERS = re.compile(r"[;|,\t][-+]?\d[-+.,\deE]*$")
_LONGEST_UNIT = 3  # "1 kg" is a faulty number, and "2024 results" is a name.
_LONGEST_QUOTE = 40


def _number_pattern(other_mark: str, fraction: str) -> re.Pattern[str]:
    """The other decimal mark, a space or an apostrophe may group thousands."""
    grouped = rf"[1-9]\d{{0,2}}(?P<group>[{other_mark} '’])\d{{3}}(?:(?P=group)\d{{3}})*"
    mantissa = rf"(?:{grouped}|\d+){fraction}"
    return re.compile(rf"[-+]?(?:(?:{mantissa})(?:[ed][-+]?\d+)?|nan|inf|infinity)", re.I)


_NUMBER = {
    ".": _number_pattern(",", r"(?:\.\d*)?|\.\d+"),
    ",": _number_pattern(".", r"(?:,\d+)?"),
}


def to_number(cell: str, mark: str) -> float | None:
    """The value of `cell` if `mark` is the decimal mark, or None if it is then no number."""
    cell = cell.translate(_TYPOGRAPHY).strip()
    match = _NUMBER[mark].fullmatch(cell)
    if match is None:
        return None
    plain = cell.replace(match["group"] or " ", "").replace(mark, ".")
    return float(plain.lower().replace("d", "e"))


def is_number(cell: str) -> bool:
    return any(to_number(cell, mark) is not None for mark in _NUMBER)


def is_integer(cell: str) -> bool:
    return _INTEGER.fullmatch(cell) is not None


def is_word(cell: str) -> bool:
    """Whether `cell` is a name or a date, and not a number, a mistyped one or a missing one."""
    if is_number(cell) or _PLACEHOLDER.fullmatch(cell) or _UNSPLIT_NUMBERS.search(cell):
        return False
    if _DATE_OR_TIME.match(cell) or _HYPHENATED_DIGITS.fullmatch(cell):
        return True
    if not _STARTS_LIKE_NUMBER.match(cell):
        return True
    letters = sum(letter.isalpha() and letter not in "eE" for letter in cell)
    return letters > _LONGEST_UNIT


def counts_from(start: int, cells: Sequence[str], prefix: str = "") -> bool:
    """Whether the cells are start, start + 1, ..., each after `prefix`."""
    return all(cell == f"{prefix}{number}" for number, cell in enumerate(cells, start))


def quote(text: str) -> str:
    """The start of `text`, for a message."""
    text = text.strip()
    return repr(text if len(text) <= _LONGEST_QUOTE else text[:_LONGEST_QUOTE] + "...")
