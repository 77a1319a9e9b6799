"""The checks that the keyword arguments of `pairs` must pass."""

from __future__ import annotations

import math
import numbers
from typing import Any

import numpy as np

from dask_gemm_mp.pairs.compare import Criterion
from dask_gemm_mp.pairs.rows import METRICS
from dask_gemm_mp.tile.devices import scalar


def check_metric(metric: Any) -> None:
    if not isinstance(metric, str) or metric not in METRICS:
        raise ValueError(f"metric must be 'dot', 'cosine' or 'correlation', not {metric!r}")


def check_criterion(above: Any, top: Any, absolute: Any) -> Criterion:
    """Return the criterion in its normal form, or raise an error that names a bad option."""
    if above is None and top is None:
        raise ValueError(
            "give above= for the pairs whose value reaches a threshold, top= for the largest of "
            "each row, or both; for all values, use X @ Y.T"
        )
    if not isinstance(absolute, bool | np.bool_):
        raise TypeError(f"absolute must be True or False, not {absolute!r}")
    return Criterion(_check_above(above), _check_top(top), bool(absolute))


def _check_above(above: Any) -> float | None:
    if above is None:
        return None
    above = scalar(above)
    if isinstance(above, bool) or not isinstance(above, numbers.Real):
        raise TypeError(f"above must be a real number, not {above!r}")
    if math.isnan(above):
        raise ValueError("above must be a real number, not NaN")
    return float(above)


def _check_top(top: Any) -> int | None:
    if top is None:
        return None
    if isinstance(top, bool) or not isinstance(top, numbers.Integral):
        raise TypeError(f"top must be an integer, not {top!r}")
    if int(top) < 1:
        raise ValueError(f"top must be at least 1, not {top}")
    return int(top)
