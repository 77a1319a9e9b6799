"""The operands that users give to `pairs`, checked and described."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import dask.array as da
import numpy as np
import scipy.sparse

from dask_gemm_mp.array.inputs import array_like
from dask_gemm_mp.array.labels import Axis, labels_of, match_labels
from dask_gemm_mp.matrix.integer_formats import LARGEST_INT8
from dask_gemm_mp.matrix.lazy import LazyMatrix
from dask_gemm_mp.matrix.materialize import materialize
from dask_gemm_mp.pairs.rows import common_dtype
from dask_gemm_mp.runtime.collection import sample_of
from dask_gemm_mp.storage.load import load
from dask_gemm_mp.tile import devices


@dataclass(frozen=True, eq=False)
class Operand:
    """X or Y."""

    name: str
    array: Any  #: A result of `array_like`. If it is sparse, it is in CSR format.
    #: The order that pairs its columns with X's, if they have the same labels in another order.
    order: list[int] | None = None

    @property
    def shape(self) -> tuple[int, int]:
        height, width = self.array.shape
        return int(height), int(width)

    @property
    def dtype(self) -> np.dtype[Any]:
        """The dtype of its values. A matrix of integers has one for integers here."""
        if not isinstance(self.array, LazyMatrix) or self.array.table.largest_integer is None:
            own: np.dtype[Any] = np.dtype(self.array.dtype)
            return own
        return np.dtype(np.int8 if self.array.table.largest_integer <= LARGEST_INT8 else np.int64)

    @property
    def device(self) -> str:
        if isinstance(self.array, LazyMatrix):
            return self.array.workers.device
        is_dask_array = isinstance(self.array, da.Array)
        return devices.device_of(sample_of(self.array) if is_dask_array else self.array)


def open_operands(x: Any, y: Any) -> list[Operand]:
    """Return X, and Y if there is one. A lazy product is computed now, and so only once."""
    left, left_labels = _open("X", x)
    if y is None:
        return [Operand("X", _hold(left))]
    right, right_labels = _open("Y", y)
    if left.shape[1] != right.shape[1]:
        raise ValueError(
            f"the rows of X have {left.shape[1]} entries and those of Y have {right.shape[1]}; "
            "pairs compares rows with rows, so give Y.T if Y has an item in each column"
        )
    order = _match_columns(left_labels, right_labels)
    return [Operand("X", _hold(left)), Operand("Y", _hold(right), order)]


def choose_dtype(operands: Sequence[Operand]) -> np.dtype[Any]:
    """Return the dtype to compare in. Beside floats, a `MixedArray` of integers is float64."""
    dtype = common_dtype(*(operand.dtype for operand in operands))
    return dtype if dtype.kind == "i" else common_dtype(*(x.array.dtype for x in operands))


def _open(name: str, given: Any) -> tuple[Any, Axis]:
    """Return an operand as a result of `array_like`, and the labels of its columns."""
    if isinstance(given, str | os.PathLike):
        given = load(given)
    array = array_like(given, allow_complex=True)
    if len(array.shape) != 2:
        advice = f"; for a single row, give {name}[None, :]" if len(array.shape) == 1 else ""
        raise ValueError(f"{name} must have 2 axes, but its shape is {array.shape}{advice}")
    if array.dtype.kind == "c":
        raise TypeError(f"{name} must be real, not {array.dtype}: complex values have no order")
    if 0 in array.shape:
        array = np.zeros(array.shape, array.dtype)
    elif scipy.sparse.issparse(array):
        array = scipy.sparse.csr_array(array)
    return array, labels_of(given)[1]


def _hold(array: Any) -> Any:
    return materialize(array, "no_recipe") if isinstance(array, LazyMatrix) else array


def _match_columns(wanted: Axis, present: Axis) -> list[int] | None:
    """Return the order that gives Y's columns the labels of X's, or None to pair by position."""
    if wanted is None or present is None or wanted == present:
        return None
    position = {label: n for n, label in enumerate(present)}
    if len(position) == len(present) and set(wanted) == set(position):
        return [position[label] for label in wanted]
    match_labels(wanted, present, "the columns of X and Y")
    return None
