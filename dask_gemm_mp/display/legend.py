"""The colours and the order of formats, ranks and activities in legends."""

from __future__ import annotations

import itertools

import numpy as np
from numpy.typing import NDArray

from dask_gemm_mp.tile.formats import FORMATS, INT8, ZERO, Codes

#: Low-rank tiles are coloured by ranges of ranks. Each range starts at one of these.
_RANKS = (1, 5, 9, 17, 33, 65, 129)
_PURPLES = ("#EADCF7", "#D2B8EE", "#B792E0", "#9A6BD0", "#7C46B8", "#5D2A96", "#3F176B")
_RANK_LABELS = [f"rank {low}–{end - 1}" for low, end in itertools.pairwise(_RANKS)]
_RANK_LABELS.append(f"rank {_RANKS[-1]}+")
#: The colour of each label: first the formats, then the ranges of ranks. A tile's *shade* is the
#: position of its label here. For a dense tile, that is the code of its format.
COLOURS = {fmt.name: fmt.colour for fmt in FORMATS} | dict(zip(_RANK_LABELS, _PURPLES, strict=True))
#: The formats in the order of legends: floats from the widest down, then int8, then zero.
ORDERED_FORMATS = [*(fmt for fmt in FORMATS[::-1] if fmt not in (INT8, ZERO)), INT8, ZERO]
FORMAT_NAMES = [fmt.name for fmt in ORDERED_FORMATS]
#: What a worker spends its time on, besides arithmetic in each format.
ACTIVITIES = {
    "screening": "#000075",
    "redoing": "#F032E6",
    "conversion": "#444444",
    "compression": "#7C46B8",
    "checks": "#8C6D31",
    "compiling": "#00757A",
    "other work": "#999999",
    "waiting for tiles": "#C1121F",
    "idle": "#E3E3E3",
}
#: Measurements by quantity and label, such as ("flops", "float32"), as in `meter.Reading`.
#: The quantity "worker" has the label "sent" for the bytes that workers sent. It has "busy",
#: "waiting" and "idle" for the seconds of their threads.
Amounts = dict[tuple[str, str], float]


def colour(label: str) -> str:
    """The colour of a format, ranks or an activity. Anything else, such as "skipped", is grey."""
    return COLOURS.get(label) or ACTIVITIES.get(label, ZERO.colour)


def total(amounts: Amounts, quantity: str) -> float:
    """The sum of a quantity over all of its labels."""
    return sum(amount for (kind, _), amount in amounts.items() if kind == quantity)


def waiting(amounts: Amounts) -> float:
    """The seconds spent waiting for tiles, both between tasks and inside them."""
    return amounts.get(("worker", "waiting"), 0) + total(amounts, "wait")


def activities(amounts: Amounts) -> dict[str, float]:
    """The seconds of each format's arithmetic and of each of `ACTIVITIES`, where there are any."""
    found = {name: amounts.get(("kernel", name), 0) for name in FORMAT_NAMES}
    found["screening"] = total(amounts, "screen")
    found["redoing"] = total(amounts, "redo")
    compression = amounts.get(("convert", "compression"), 0)
    found["conversion"] = total(amounts, "convert") - compression
    found["compression"] = compression
    found["checks"] = total(amounts, "check")
    found["compiling"] = total(amounts, "compile")
    # Dask calls a worker busy even while its task waits.
    working = amounts.get(("worker", "busy"), 0) - total(amounts, "wait")
    found["other work"] = working - sum(found.values())
    found["waiting for tiles"] = waiting(amounts)
    found["idle"] = amounts.get(("worker", "idle"), 0)
    return {label: seconds for label, seconds in found.items() if seconds > 0}


def shades(codes: Codes, ranks: NDArray[np.int64]) -> Codes:
    """The index in `COLOURS` of each tile."""
    by_rank = len(FORMATS) - 1 + np.searchsorted(_RANKS, ranks, "right")
    return np.where(ranks < 0, codes, by_rank).astype(np.uint8)


def tile_counts(shades: Codes) -> dict[str, int]:
    """The number of tiles with each label that occurs: the widest format first, factors last."""
    counts = np.bincount(shades.ravel(), minlength=len(COLOURS))
    count_of = dict(zip(COLOURS, counts, strict=True))
    labels = [*FORMAT_NAMES, *reversed(_RANK_LABELS)]
    return {label: int(count_of[label]) for label in labels if count_of[label]}
