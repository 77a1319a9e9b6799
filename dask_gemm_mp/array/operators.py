"""The operators +, -, * and / of a `MixedArray`, and which of their results are one too."""

from __future__ import annotations

import math
import numbers
from typing import Any

import numpy as np

from dask_gemm_mp.array.collection import BlockedArray
from dask_gemm_mp.array.inputs import array_like, is_complex, to_matrix
from dask_gemm_mp.array.labels import match_axes
from dask_gemm_mp.array.numpy_dispatch import as_dask
from dask_gemm_mp.array.scales import Scale, is_scale
from dask_gemm_mp.elementwise.driver import elementwise, without_empty_tiles
from dask_gemm_mp.elementwise.integers import bound_of, with_integer_bound
from dask_gemm_mp.matrix.chunks import common_cuts
from dask_gemm_mp.matrix.lazy import LazyMatrix
from dask_gemm_mp.tile import maps
from dask_gemm_mp.tile.devices import scalar
from dask_gemm_mp.tile.formats import ZERO, exact_format

#: The NumPy ufunc behind each operator.
UFUNCS = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.divide}


def arithmetic(name: str, left: Any, right: Any) -> Any:
    """Apply the operator `name`, where `left` or `right` is a `MixedArray`.

    Real scalings, and +, - and * of equal shapes, give a `MixedArray`. The rest gives a dask array.
    """
    array, other = (left, right) if isinstance(left, BlockedArray) else (right, left)
    is_scaling = name == "mul" or (name == "truediv" and array is left)
    if is_scaling and isinstance(scalar(other), numbers.Real):
        return _scale_by_number(name, array, scalar(other))
    labels = match_axes((left, right), "the two operands")
    if _must_be_unwrapped(other):
        other = array_like(other, allow_complex=True)
        left, right = (array, other) if array is left else (other, array)
    if is_scaling and is_scale(other, array.shape):
        return _scale_by_array(name, array, other)
    if not is_complex(other):
        # This refuses what we cannot hold, such as masked entries, before Dask can take it.
        other_values = other if isinstance(other, BlockedArray) else array_like(other)
        np.broadcast_shapes(array.shape, other_values.shape)
        if name != "truediv" and other_values.shape == array.shape:
            sides = [array._matrix, array_like(other_values)]
            if array is not left:
                sides.reverse()
            return type(array)(_combine(name, sides), labels)
    return UFUNCS[name](as_dask(left), as_dask(right))


def integer_bound(x: Any) -> int | None:
    """A bound on the magnitudes in `x`, or None if it is not known to hold integers."""
    if isinstance(x, BlockedArray):
        return None if x._scales else bound_of(x._tiles)
    return bound_of(x)


def _must_be_unwrapped(x: Any) -> bool:
    """Whether `x` is a list, or a labelled object whose library cannot broadcast a dask array."""
    is_pandas = hasattr(type(x), "iloc")
    is_xarray_vector = hasattr(type(x), "dims") and getattr(x, "ndim", None) == 1
    return is_pandas or is_xarray_vector or isinstance(x, list)


def _scale_by_array(name: str, array: BlockedArray, by: Any) -> BlockedArray:
    scale = Scale.of(UFUNCS[name], as_dask(by))
    scaled = _with_scale(array, scale)
    if name != "mul" or integer_bound(array) is None or integer_bound(by) is None:
        return scaled
    # Tiles of integers take the scale in, as float64, and can then be checked.
    tiles = array._tiles
    if scale.is_lazy:
        same_map = maps.from_codes(tiles.table.working_codes)  # This keeps the zero tiles.
        result = to_matrix(scaled.to_dask(), precision=same_map).with_table(named=False)
    else:
        result = scaled._matrix.with_scales_applied()
    return type(array)(with_integer_bound(name, result, tiles, integer_bound(by)), array._labels)


def _with_scale(array: BlockedArray, scale: Scale) -> BlockedArray:
    return type(array)(array._tiles, array._labels, [*array._scales, scale])


def _scale_by_number(name: str, array: BlockedArray, number: Any) -> BlockedArray:
    tiles = array._tiles
    if array._scales or _would_widen(tiles, float(number)):
        return _with_scale(array, Scale.of(UFUNCS[name], float(number)))
    result = elementwise(name, tiles, float(number))
    result = with_integer_bound(name, result, tiles, number)
    return type(array)(result.with_table(named=tiles.table.named), array._labels)


def _would_widen(tiles: LazyMatrix, number: float) -> bool:
    """Whether scaled tiles would need wider formats. Under ``tol`` they may be rounded instead."""
    is_power_of_two = abs(math.frexp(number)[0]) == 0.5
    if tiles.table.tol is not None or is_power_of_two or not 0 < abs(number) < math.inf:
        return False
    return not np.isin(tiles.table.working_codes, (ZERO.code, exact_format(tiles.dtype).code)).all()


def _combine(name: str, sides: list[Any]) -> LazyMatrix:
    """Add, subtract or multiply the entries of two results of `array_like` of equal shape."""
    matrices = [x for x in sides if isinstance(x, LazyMatrix)]
    # A diagonal matrix takes any tiles at no cost, where cutting the other would multiply factors.
    others = [x for x in matrices if x.table.structure != "diagonal"]
    has_factors = any(x.table.may_have_factors for x in others)
    tilings = [x.chunks for x in (others if has_factors else matrices)]
    chunks = [common_cuts(*axis) for axis in zip(*tilings, strict=True)]
    operands = [to_matrix(x, chunks) for x in sides]
    if has_factors:  # Factors do not survive a sum with dense zeros.
        operands = list(map(without_empty_tiles, operands, sides))
    result = with_integer_bound(name, elementwise(name, *operands), *operands)
    return result.with_table(named=all(x.table.named for x in operands))
