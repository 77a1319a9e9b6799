"""The operators +, -, * and / of a `MixedArray`, and which of their results keep the formats."""

from __future__ import annotations

import numbers
from typing import Any

import numpy as np

from dask_gemm_mp.array import protocols
from dask_gemm_mp.array.inputs import array_like, is_complex, to_matrix
from dask_gemm_mp.array.labels import labels_of, match_axes
from dask_gemm_mp.array.scaled import Scale, is_scale, scaled
from dask_gemm_mp.elementwise import driver as algebra
from dask_gemm_mp.elementwise.integers import with_integer_bound
from dask_gemm_mp.matrix.chunks import common_cuts
from dask_gemm_mp.matrix.lazy import LazyMatrix
from dask_gemm_mp.tile.devices import scalar

#: The NumPy ufunc behind each operator.
UFUNCS = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.divide}


def _scalar(value: Any) -> float | None:
    value = scalar(value)
    return float(value) if isinstance(value, numbers.Real) else None


def arithmetic(name: str, left: Any, right: Any) -> Any:
    """A `MixedArray` for real numbers, and for +, - and * of equal shapes; else a dask array.

    That is a `ScaledArray` for scaling by a vector or a lazy scalar.
    """
    kind = type(left if hasattr(type(left), "_matrix") else right)
    scalars = _scalar(left), _scalar(right)
    if (name == "mul" and scalars != (None, None)) or (
        name == "truediv" and scalars[1] is not None
    ):
        x, y = (v._matrix if s is None else s for v, s in zip((left, right), scalars, strict=True))
        number, array = (right, left) if scalars[0] is None else (left, right)
        result = algebra.elementwise(name, x, y)
        result = with_integer_bound(name, result, array._matrix, scalar(number))
        result = result.with_table(named=array._matrix.table.named)
        return kind(result, labels_of(array))
    if any(is_complex(x) for x in (left, right)):
        return UFUNCS[name](*protocols.as_dask((left, right)))
    matrix, other = (left, right) if isinstance(left, kind) else (right, left)
    scales = name == "mul" or (name == "truediv" and matrix is left)
    if scales and is_scale(other, matrix.shape) and np.shape(other) != matrix.shape:
        return scaled(matrix, Scale(UFUNCS[name], other))
    sides = array_like(left), array_like(right)
    np.broadcast_shapes(sides[0].shape, sides[1].shape)
    labels = match_axes((left, right), "the two operands")
    if name == "truediv" or sides[0].shape != sides[1].shape:
        return UFUNCS[name](*protocols.as_dask((left, right)))
    matrices = [x for x in sides if isinstance(x, LazyMatrix)]
    # A diagonal matrix takes any tiles at no cost, where cutting the other would multiply factors.
    others = [x for x in matrices if x.table.structure != "diagonal"]
    has_factors = any(x.table.may_have_factors for x in others)
    tiled = [x.chunks for x in (others if has_factors else matrices)]
    chunks = [common_cuts(*axis) for axis in zip(*tiled, strict=True)]
    operands = [to_matrix(x, chunks) for x in sides]
    if has_factors:  # They do not survive a sum with dense zeros.
        operands = list(map(algebra.without_empty_tiles, operands, sides))
    result = with_integer_bound(name, algebra.elementwise(name, *operands), *operands)
    return kind(result.with_table(named=all(x.table.named for x in operands)), labels)
