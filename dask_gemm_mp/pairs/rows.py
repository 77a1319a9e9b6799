"""A panel of rows, in the form in which it is compared with others."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from dask_gemm_mp.tile.devices import Array

METRICS = ("dot", "cosine", "correlation")


@dataclass(frozen=True, eq=False)
class Rows:
    """Consecutive rows of an operand, on the host."""

    start: int  #: The number of the first row.
    values: Array

    def __len__(self) -> int:
        return len(self.values)

    def __sizeof__(self) -> int:
        return self.values.nbytes


def common_dtype(*dtypes: DTypeLike) -> np.dtype[Any]:
    """Give the dtype in which operands are compared: float32, float64, or int64 for integers."""
    if all(np.dtype(dtype).kind in "biu" for dtype in dtypes):
        return np.dtype(np.int64)
    return np.result_type(np.float32, *(x if np.dtype(x).itemsize > 2 else "f4" for x in dtypes))


def value_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    """Give the dtype of the values of pairs, for operands of this `common_dtype`."""
    return np.dtype(np.float32 if dtype == np.float32 else np.float64)


def prepare(
    values: Array, start: int, metric: str, dtype: DTypeLike | None = None, name: str = "X"
) -> Rows:
    """Make a panel of the rows of operand `name` from row `start` on, in the `common_dtype`."""
    dtype = common_dtype(values.dtype) if dtype is None else dtype
    wide = np.array(values, np.float64)
    _refuse(~np.isfinite(wide).all(1), start, name, "holds NaN or an infinity")
    if metric == "correlation":
        _refuse((wide == wide[:, :1]).all(1), start, name, "has no variance")
        wide -= wide.mean(1, keepdims=True)
    if metric != "dot":
        _refuse(~wide.any(1), start, name, "has no norm")
        wide /= np.linalg.norm(wide, axis=1, keepdims=True)
    return Rows(start, wide.astype(value_dtype(dtype)))


def _refuse(bad: Array, start: int, name: str, fault: str) -> None:
    if bad.any():
        raise ValueError(f"Row {start + int(bad.argmax())} of {name} {fault}.")
