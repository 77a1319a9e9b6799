"""`tensordot` and `einsum`: contractions as a sequence of calls to `gemm`.

Each step transposes and reshapes two operands to matrices, or to stacks of them. That only moves
entries, so the error of the product in the Frobenius norm is the error of the step.
"""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from dataclasses import fields
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
import opt_einsum
import scipy.sparse
from numpy.lib.array_utils import normalize_axis_tuple

from dask_gemm_mp.array.inputs import chunk_values, to_matrix
from dask_gemm_mp.array.labels import labels_of, match_labels
from dask_gemm_mp.array.matmul import gemm
from dask_gemm_mp.array.mixed import MixedArray
from dask_gemm_mp.array.numpy_dispatch import as_dask
from dask_gemm_mp.array.on_disk import OnDisk
from dask_gemm_mp.backend.integers import LARGEST_EXACT, check_magnitudes, largest_integer
from dask_gemm_mp.interop.general import as_operand
from dask_gemm_mp.matrix.loading import check_integers
from dask_gemm_mp.product.options import ProductOptions
from dask_gemm_mp.runtime.collection import refuse_query_planning

#: A contraction has no C, and so no beta.
_OPTIONS = [field.name for field in fields(ProductOptions) if field.name != "beta"]
#: With any of these options, the user has said how accurate the result should be.
_ACCURACY = {"precision", "compute", "tol", "atol"}


class Tensor(NamedTuple):
    """An operand or a partial result, with a subscript for each of its axes."""

    array: Any
    subscripts: str


def tensordot(a: Any, b: Any, axes: Any = 2, **options: Any) -> Any:
    """The lazy sum of products over the given axes, as in NumPy, by one call to `gemm`.

    Parameters
    ----------
    a, b
        Arrays with any number of axes, of the kinds that `gemm` takes.
    axes
        A number n, for the last n axes of `a` and the first n of `b`; or the axes of each.
    **options
        Those of `gemm`, except ``beta``. ``tol`` holds for the whole result.

    Returns
    -------
    MixedArray if each operand gives the result one axis, and else a dask array

    Examples
    --------
    >>> mp.tensordot(np.ones((2, 3, 4)), np.ones((3, 4, 1)), tol=1e-6).compute().tolist()
    [[12.0], [12.0]]
    """
    x = _as_operand(a)
    y = _as_operand(b)
    first, second = _summed_axes(x, y, axes)
    # A summed axis of y takes the subscript of its partner in x. Every other axis has its own.
    partners = dict(zip(second, first, strict=True))
    left = "".join(opt_einsum.get_symbol(n) for n in range(x.ndim))
    right = "".join(opt_einsum.get_symbol(partners.get(n, x.ndim + n)) for n in range(y.ndim))
    output = "".join(s for s in left + right if (s in left) != (s in right))
    _check_labels((a, b), (left, right))
    return _contract([Tensor(x, left), Tensor(y, right)], output, "auto", options)


def _summed_axes(x: Any, y: Any, axes: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Check the `axes` of `tensordot`, and return those of `x` and those of `y`."""
    if not np.iterable(axes):
        if not 0 <= axes <= min(x.ndim, y.ndim):
            raise ValueError(f"cannot sum over {axes} axes of shapes {x.shape} and {y.shape}")
        axes = range(-axes, 0), range(axes)
    if len(axes) != 2:
        raise ValueError(f"axes must be a number, or the axes of each operand, not {axes!r}")
    first = normalize_axis_tuple(axes[0], x.ndim, "axes")
    second = normalize_axis_tuple(axes[1], y.ndim, "axes")
    if [x.shape[n] for n in first] != [y.shape[n] for n in second]:
        raise ValueError(
            f"axes {first} of shape {x.shape} do not match axes {second} of shape {y.shape}"
        )
    return first, second


def einsum(*operands: Any, optimize: Any = "auto", **options: Any) -> Any:
    """The lazy Einstein sum, as in NumPy, by a call to `gemm` for each pair of operands.

    Parameters
    ----------
    *operands
        The subscripts and then the arrays, or each array followed by a list of its subscripts.
    optimize
        How to order the products, in any form that `opt_einsum.contract_path` takes.
    **options
        Those of `da.einsum`, and of `gemm` except ``beta``. ``tol`` and ``atol`` hold for the whole
        result, and are an error with more than two operands.

    Returns
    -------
    MixedArray if the last product is a plain or transposed matrix, and else a dask array

    Examples
    --------
    >>> mp.einsum("tij,tk->ijk", np.ones((5, 2, 3)), np.ones((5, 4)), tol=1e-8).shape
    (2, 3, 4)
    """
    inputs, output, arrays = opt_einsum.parser.parse_einsum_input(list(operands))
    subscripts = inputs.split(",")
    _check_labels(arrays, subscripts)
    tensors = [Tensor(_as_operand(x), s) for x, s in zip(arrays, subscripts, strict=True)]
    dtype = options.pop("dtype", None)
    split_every = options.pop("split_every", None)
    rules = {name: options.pop(name) for name in ("casting", "order") if name in options}
    if dtype is not None or rules:  # NumPy checks these arguments, on scalars.
        scalars = [np.zeros((), tensor.array.dtype) for tensor in tensors]
        np.einsum("," * (len(tensors) - 1), *scalars, dtype=dtype, **rules)
    if dtype is None:
        return _contract(tensors, output, optimize, options)

    # Dask computes in the dtypes that `gemm` lacks, and takes none of our options.
    gemm_has_dtype = np.dtype(dtype).char in "fdFD"
    refused = _ACCURACY if gemm_has_dtype else _OPTIONS
    clash = sorted(_check_options(options, 2).keys() & refused)
    if clash:
        raise ValueError(f"dtype={np.dtype(dtype)} cannot go with {clash[0]}; leave dtype out")
    cast = [da.asarray(tensor.array).astype(dtype) for tensor in tensors]
    if gemm_has_dtype:
        return _contract(list(map(Tensor, cast, subscripts)), output, optimize, options)
    return da.einsum(f"{inputs}->{output}", *cast, dtype=dtype, split_every=split_every)


def _as_operand(x: Any) -> Any:
    """Return `x` as a `MixedArray`, or as an array that can be transposed and reshaped."""
    if isinstance(x, MixedArray):
        return x
    x = as_operand(x)
    if isinstance(x, OnDisk) or scipy.sparse.issparse(x):
        return MixedArray(to_matrix(x))
    return x


def _check_labels(arrays: Sequence[Any], subscripts: Sequence[str]) -> None:
    seen: dict[str, Any] = {}
    for x, own in zip(arrays, subscripts, strict=True):
        for s, labels in zip(own, labels_of(x), strict=False):
            seen[s] = match_labels(seen.get(s), labels, "two axes with one subscript")


def _contract(tensors: list[Tensor], output: str, optimize: Any, options: dict[str, Any]) -> Any:
    """Contract `tensors`. For integers the result is exact, or computing it raises an error."""
    options = _check_options(options, len(tensors))
    result = _contract_in_pairs(tensors, output, optimize, options)
    if options.keys() & _ACCURACY or not _may_overflow(tensors, output, options.get("alpha", 1)):
        return result
    if isinstance(result, MixedArray) and result._matrix.table.largest_integer is not None:
        return result  # Every step was a product of matrices, whose tasks check themselves.
    # The same contraction of the absolute values bounds every partial sum.
    sizes = [Tensor(abs(as_dask(x).astype(np.float64)), own) for x, own in tensors]
    magnitudes = da.asarray(as_dask(_contract_in_pairs(sizes, output, optimize, options)))
    values = da.asarray(as_dask(result))
    checked = da.core.elemwise(_check_exact, values, magnitudes, dtype=values.dtype)
    return MixedArray(to_matrix(checked)) if isinstance(result, MixedArray) else checked


def _may_overflow(tensors: Sequence[Tensor], output: str, alpha: Any) -> bool:
    """Whether all operands hold integers, and so large ones that their sums may not be exact."""
    if not (isinstance(alpha, numbers.Real) and float(alpha).is_integer()):
        return False
    bound = abs(int(float(alpha)))
    lengths: dict[str, int] = {}
    for x, own in tensors:
        if isinstance(x, MixedArray):
            largest = x._matrix.table.largest_integer
        else:
            largest = largest_integer(x.dtype, x)
        if largest is None:
            return False
        bound *= largest
        for subscript, length in zip(own, x.shape, strict=True):
            lengths[subscript] = max(length, lengths.get(subscript, 0))
    summands = math.prod(n for s, n in lengths.items() if s not in output)
    return bound * summands > LARGEST_EXACT


def _check_exact(values: Any, magnitudes: Any) -> Any:
    check_magnitudes(np.abs(magnitudes))
    return values


def _contract_in_pairs(
    tensors: list[Tensor], output: str, optimize: Any, options: dict[str, Any]
) -> Any:
    equation = ",".join(tensor.subscripts for tensor in tensors) + "->" + output
    shapes = [tensor.array.shape for tensor in tensors]
    path, info = opt_einsum.contract_path(equation, *shapes, shapes=True, optimize=optimize)
    tensors = [_drop_broadcast_axes(_take_diagonals(tensor), info.size_dict) for tensor in tensors]
    if len(tensors) == 1:
        if not options:
            return da.asarray(_order_axes(_sum_alone(tensors[0], output, options), output))
        # Only `gemm` applies the options, so the single operand is multiplied by 1.
        tensors.append(Tensor(np.ones((), np.float32), ""))
        path = [(0, 1)]
    # A partial result has other tiles than the result, and must not be rounded more than it is.
    partial = {name: value for name, value in options.items() if name != "alpha"}
    if "precision" in options and str(options["precision"]) != "float32":
        partial["precision"] = "float64"
    for step in path:
        result, *rest = [tensors[n] for n in sorted(step)]
        tensors = [tensor for n, tensor in enumerate(tensors) if n not in step]
        while rest:
            other = rest.pop(0)
            waiting = rest + tensors
            needed = output + "".join(tensor.subscripts for tensor in waiting)
            result = _multiply_pair(result, other, needed, partial if waiting else options)
        tensors.append(result)
    return _order_axes(tensors[0], output)


def _check_options(options: dict[str, Any], count: int) -> dict[str, Any]:
    """Return the options that are set, or raise an error that names a bad one."""
    if unknown := sorted(options.keys() - _OPTIONS):
        raise TypeError(f"a contraction has no option {unknown[0]!r}; it has {', '.join(_OPTIONS)}")
    options = {name: value for name, value in options.items() if value is not None}
    if count > 2 and options.keys() & {"tol", "atol"}:
        raise ValueError(
            f"tol and atol cannot be promised for {count} operands, as a later product may magnify "
            "the error of an earlier one without bound; contract two at a time, each with its own "
            "tol, or give precision"
        )
    return options


def _take_diagonals(tensor: Tensor) -> Tensor:
    """Take diagonals of `tensor` until no subscript is repeated."""
    x, own = tensor
    while s := next((s for s in own if own.count(s) > 1), None):
        i = own.index(s)
        j = own.rindex(s)
        if x.shape[i] != x.shape[j]:
            raise ValueError(f"the subscript {s!r} is on axes of {x.shape[i]} and {x.shape[j]}")
        x = x.diagonal() if isinstance(x, MixedArray) else np.diagonal(x, axis1=i, axis2=j)
        own = own[:i] + own[i + 1 : j] + own[j + 1 :] + s
    return Tensor(x, own)


def _drop_broadcast_axes(tensor: Tensor, sizes: dict[str, int]) -> Tensor:
    """Drop the axes of length 1 whose subscript has another length elsewhere."""
    x, own = tensor
    kept = "".join(s for s, n in zip(own, x.shape, strict=True) if n == sizes[s])
    if kept == own:
        return tensor
    index = tuple(slice(None) if s in kept else 0 for s in own)
    return Tensor(as_dask(x)[index], kept)


def _sum_alone(tensor: Tensor, needed: str, options: dict[str, Any]) -> Tensor:
    """Sum `tensor`, in float64, over the subscripts that are not `needed`."""
    axes = tuple(n for n, s in enumerate(tensor.subscripts) if s not in needed)
    if not axes:
        return tensor
    x = as_dask(tensor.array)
    wide = _as_floats(x, np.float64)
    has_tolerance = "tol" in options or "atol" in options
    total = _compensated_sum(wide, axes) if has_tolerance and x.size else wide.sum(axes)
    if not options.keys() & _ACCURACY:
        total = total.astype(_float_dtype(x, np.float32))
    return Tensor(total, "".join(s for s in tensor.subscripts if s in needed))


def _compensated_sum(x: Any, axes: tuple[int, ...]) -> Any:
    """Sum in about twice the precision of float64.

    This sum comes before the product, so `gemm` cannot see what cancels in it. In plain float64 it
    could miss ``tol`` by any amount, and nothing would warn.

    Adding a large power of two and taking it away rounds the entries to a grid on which they sum
    exactly. Only the sum of the small remainders is rounded.
    """
    if x.dtype.kind == "c":
        return _compensated_sum(x.real, axes) + 1j * _compensated_sum(x.imag, axes)
    finite = np.where(np.isfinite(x), x, 0.0)
    count = math.prod(x.shape[n] for n in axes)
    largest = abs(finite).max(axes, keepdims=True)
    exponent = np.frexp(largest)[1] + count.bit_length() + 1
    shift = np.where(exponent < 1023, 2.0 ** np.minimum(exponent, 1023), 0.0)
    high = (finite + shift) - shift
    return high.sum(axes) + (x - high).sum(axes)


def _float_dtype(x: Any, least: Any) -> np.dtype[Any]:
    return np.result_type(np.float64 if x.dtype.kind in "biu" else x.dtype, least)


def _as_floats(x: Any, least: Any) -> Any:
    """Convert `x` to the dtype `least` or a wider one. As in `gemm`, integers must stay exact."""
    dtype = _float_dtype(x, least)
    if x.dtype.kind in "iu":
        if isinstance(x, da.Array):
            return x.map_blocks(_as_floats, least, meta=x._meta.astype(dtype))
        check_integers(x)
    return x.astype(dtype)


def _multiply_pair(a: Tensor, b: Tensor, needed: str, options: dict[str, Any]) -> Tensor:
    """Contract two tensors over all subscripts that are not `needed`."""
    needed_of_a = needed + b.subscripts
    needed_of_b = needed + a.subscripts
    a = _sum_alone(a, needed_of_a, options)
    b = _sum_alone(b, needed_of_b, options)
    shared = [s for s in a.subscripts if s in b.subscripts]
    unshared = set(a.subscripts) ^ set(b.subscripts)
    # The operand with the result's first axis goes left, so that `precision` is the result's map.
    outer = [s for s in needed if s in unshared]
    if outer and outer[0] in b.subscripts:
        a, b = b, a
    stack = "".join(s for s in shared if s in needed)
    inner = "".join(s for s in shared if s not in needed)
    rows = "".join(s for s in a.subscripts if s not in shared)
    cols = "".join(s for s in b.subscripts if s not in shared)
    result = stack + rows + cols
    sizes = dict(zip(a.subscripts + b.subscripts, a.array.shape + b.array.shape, strict=True))
    shape = tuple(sizes[s] for s in result)

    reuses_entries = bool(rows and cols)
    is_vector_product = bool(inner) and not stack
    if not (options or reuses_entries or is_vector_product):
        return Tensor(_multiply_chunkwise(a, b, result, shape), result)
    # Vectors stay 1-D outside a stack, as `gemm` has a quicker way for them.
    left = _as_matrices(a, stack, rows, inner, transposed=False)
    right = _as_matrices(b, stack, cols, inner, transposed=True)
    product = gemm(left, right, **options)
    is_matrix = not stack and len(rows) == len(cols) == 1
    return Tensor(product if is_matrix else _reshape(da.asarray(product), shape), result)


def _multiply_chunkwise(a: Tensor, b: Tensor, result: str, shape: tuple[int, ...]) -> Any:
    """Multiply chunk by chunk, for entries that are used once and so not worth moving."""
    refuse_query_planning()
    floats = [_as_floats(da.asarray(tensor.array), np.float32) for tensor in (a, b)]
    if not all(x.size for x in floats):
        return da.zeros(shape, dtype=np.result_type(*floats), chunks=-1)
    dense = (x.map_blocks(chunk_values, meta=np.empty((0,) * x.ndim, x.dtype)) for x in floats)
    return da.einsum(f"{a.subscripts},{b.subscripts}->{result}", *dense)


def _as_matrices(tensor: Tensor, stack: str, outer: str, inner: str, transposed: bool) -> Any:
    """Reshape `tensor` to the axes stack × outer × inner, or with the last two `transposed`.

    Axes are merged in the order that they have and swapped afterwards. So an array that is
    contracted with itself reaches `gemm` as a matrix and its transpose, which halves the work.
    """
    own = [s for s in tensor.subscripts if s not in stack]
    inner_first = bool(own) and own[0] in inner
    groups = [inner, outer] if inner_first else [outer, inner]
    if stack:
        groups = [stack, *groups]
    elif not outer:
        groups = [inner]
    sizes = dict(zip(tensor.subscripts, tensor.array.shape, strict=True))
    shape = tuple(math.prod(sizes[s] for s in group) for group in groups)
    x = _reshape(_order_axes(tensor, "".join(groups)), shape)
    if x.ndim == 1 or inner_first == transposed:
        return x
    return x.swapaxes(1, 2) if stack else x.T


def _order_axes(tensor: Tensor, order: str) -> Any:
    """Return the array of `tensor`, with its axes in `order`."""
    x, own = tensor
    return x if own == order else x.transpose([own.index(s) for s in order])


def _reshape(x: Any, shape: tuple[int, ...]) -> Any:
    if x.shape == shape:
        return x
    if not x.size:  # Dask cannot reshape an array without entries.
        return da.zeros(shape, dtype=x.dtype, chunks=-1)
    return as_dask(x).reshape(shape)
