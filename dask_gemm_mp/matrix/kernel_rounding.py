"""Telling whether two evaluations of a user's kernel differ by more than its own rounding."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from dask_gemm_mp.tile.devices import Array, library_of
from dask_gemm_mp.tile.formats import FLOAT64, exact_format

#: However badly a kernel rounds, that moves its values by less than this share of the largest.
MOST_ROUNDING = 1e-3
#: To see how a kernel rounds, its points are stretched by these numbers of units in the last place.
_STRETCHES = (1, 2, 3, 5, 7, 11)
#: A difference of up to this multiple of what those stretches do is put down to rounding.
_MARGIN = 16


def roundoff(*arrays: Any) -> float:
    """Return the spacing at 1 of the coarsest floats among `arrays`, or that of float64."""
    dtypes = [x.dtype for x in arrays if isinstance(getattr(x, "dtype", None), np.dtype)]
    floats = [dtype for dtype in dtypes if "float" in dtype.name and dtype.itemsize < 8]
    digits = min((exact_format(x, narrow=True).digits for x in floats), default=FLOAT64.digits)
    return 2.0 ** (1 - digits)


def agree(values: Array, others: Array, eps: float, stretched: Callable[[float], Array]) -> bool:
    """Whether `others` are `values` but for rounding, in floats with the spacing `eps`.

    A kernel may lose many digits, as in ‖a‖² − 2a·b + ‖b‖² far from the origin. That shows in
    ``stretched(factor)``, which gives `values` anew for points that are multiplied by `factor`.
    """
    if bool((values == others).all()):
        return True
    xp = library_of(values)
    largest = float(xp.where(xp.isfinite(values), abs(values), 0).max())
    gap = _largest_gap(values, others)
    # Values near the bottom of the range of float64, or of float32, have lost digits to underflow.
    underflow = 2.0**-1000 if eps < 2.0**-50 else 2.0**-120
    # Any kernel may lose the last quarter of its digits.
    if gap <= eps**0.75 * largest + underflow:
        return True
    if gap > MOST_ROUNDING * largest:
        return False
    try:
        moves = (_largest_gap(values, stretched(1 + n * eps)) for n in _STRETCHES)
        return any(gap <= _MARGIN * move for move in moves)
    except Exception:  # Points such as indices and times cannot be stretched, and do not round.
        return False


def _largest_gap(values: Array, others: Array) -> float:
    """Return the largest difference of two entries. It is inf where only one of them is NaN."""
    xp = library_of(values)
    same = (values == others) | (xp.isnan(values) & xp.isnan(others))
    with np.errstate(all="ignore"):
        gap = float(xp.where(same, 0, abs(values - others)).max())
    return np.inf if np.isnan(gap) else gap
