"""Following how large the integers of a matrix can be, so that arithmetic on them stays exact."""

from __future__ import annotations

import numbers
from typing import Any

import numpy as np

from dask_gemm_mp.backend.integers import LARGEST_EXACT, check_block, largest_integer
from dask_gemm_mp.matrix.lazy import Blueprint, LazyMatrix


def with_integer_bound(name: str, result: LazyMatrix, left: Any, right: Any) -> LazyMatrix:
    """The `result` of the operator `name`, which holds integers if both of its operands do."""
    first = bound_of(left)
    second = bound_of(right)
    if first is None or second is None or name == "truediv":
        return result.with_table(largest_integer=None)
    return with_bound(result, first * second if name == "mul" else first + second)


def with_bound(result: LazyMatrix, bound: int) -> LazyMatrix:
    """Mark `result` as integers up to `bound`. If that is too large, tasks check each entry."""
    result = result.with_table(largest_integer=min(bound, LARGEST_EXACT))
    if bound <= LARGEST_EXACT:
        return result
    place = Blueprint(result.table, result.dtype, result.layout, result.workers)
    checked = place.derive(
        result.prefix, ("exact", result.token), [result], lambda r: (check_block, r), fuse=True
    )
    return checked.with_origin_of(result)


def may_overflow(matrix: LazyMatrix, vectors: Any) -> bool:
    """Whether `matrix` times `vectors` is a product of integers that tasks must check."""
    first = matrix.table.largest_integer
    second = largest_integer(vectors.dtype, vectors)
    if first is None or second is None:
        return False
    return first * second * matrix.shape[1] > LARGEST_EXACT


def bound_of(operand: Any) -> int | None:
    """A bound on the magnitudes of a matrix, an array or a number, or None if not integers."""
    if isinstance(operand, LazyMatrix):
        return operand.table.largest_integer
    if isinstance(operand, numbers.Integral):
        return abs(int(operand))
    dtype = getattr(operand, "dtype", None)
    if not isinstance(dtype, np.dtype):
        return None
    if dtype.kind in "iu" and not isinstance(operand, np.ndarray):
        return 1 << (8 * dtype.itemsize)  # Nothing has checked that float64 holds lazy values.
    return largest_integer(dtype, operand)
