"""Numbers and tables as text."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

_BYTE_UNITS = ("B", "KiB", "MiB", "GiB", "TiB", "PiB")
_FLOP_UNITS = ("flop", "kflop", "Mflop", "Gflop", "Tflop", "Pflop", "Eflop")


def _format_with_unit(amount: float, base: int, units: Sequence[str]) -> str:
    """`amount` in the largest of `units` that it fills. Each unit is `base` times the last."""
    power = 0
    while amount >= base and power < len(units) - 1:
        amount /= base
        power += 1
    decimals = 2 if power else 0
    return f"{amount:.{decimals}f} {units[power]}"


def size(nbytes: float) -> str:
    return _format_with_unit(nbytes, 1024, _BYTE_UNITS)


def flops(amount: float) -> str:
    return _format_with_unit(amount, 1000, _FLOP_UNITS)


def format_count(number: int, noun: str) -> str:
    """A number with its noun, such as "1 tile" or "1,024 tiles"."""
    ending = "" if number == 1 else "s"
    return f"{number:,} {noun}{ending}"


def ranks(by_tile: NDArray[np.int64]) -> str:
    """How many tiles are held as factors, and of what ranks; empty if none is."""
    held = by_tile[by_tile >= 0]
    if not held.size:
        return ""
    tiles = f"{held.size:,} of {format_count(by_tile.size, 'tile')}"
    return f"{tiles}, rank {held.min()} to {held.max()}, mean {held.mean():.1f}"


def profile_facts(
    amounts: Mapping[tuple[str, str], float], error: float | None
) -> list[tuple[str, str]]:
    """Rows for the tile products that ran from factors, if any did, the traffic and the error."""
    rows = []
    if products := int(amounts.get(("ranks", "products"), 0)):
        mean = amounts.get(("ranks", "directions"), 0) / products
        count = format_count(products, "tile product")
        rows.append(("from factors", f"{count}, at mean rank {mean:.1f}"))
    rows.append(("bytes moved", size(amounts.get(("worker", "sent"), 0))))
    rows.append(("error", "not measured without tol" if error is None else f"{error:.1e}"))
    return rows


def pairs(rows: Sequence[tuple[str, str]]) -> str:
    """Labels and values in two columns."""
    width = max(len(label) for label, _ in rows)
    return "\n".join(f"{label:<{width}}  {value}" for label, value in rows)


def table_line(cells: Sequence[str], widths: Sequence[int]) -> str:
    """A row with its first cell set left and the others right."""
    rest = (cell.rjust(width) for cell, width in zip(cells[1:], widths[1:], strict=True))
    return "  ".join([cells[0].ljust(widths[0]), *rest])


def percent(share: float) -> str:
    """A share as a percentage. It is never rounded to 0% or to 100%."""
    if 0 < share < 0.0005:
        return "<0.1%"
    if 0.9995 <= share < 1:
        return ">99.9%"
    return f"{share:.1%}"


def gflops(amount: float, seconds: float) -> str:
    """The rate of `amount` flops in Gflop/s, or nothing if there is no rate."""
    return f"{amount / seconds / 1e9:.1f}" if amount and seconds else ""
