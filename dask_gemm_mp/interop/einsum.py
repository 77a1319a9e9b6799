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
from dask_gemm_mp.interop.general import operand
from dask_gemm_mp.matrix.loading import check_integers
from dask_gemm_mp.product.options import ProductOptions
from dask_gemm_mp.runtime.collection import refuse_query_planning

#: A contraction has no C, and so no beta.
_OPTIONS = [field.name for field in fields(ProductOptions) if field.name != "beta"]
_ACCURACY = {"precision", "compute", "tol", "atol"}


class Term(NamedTuple):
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
    x, y = _operand(a), _operand(b)
    if not np.iterable(axes):
        if not 0 <= axes <= min(x.ndim, y.ndim):
            raise ValueError(f"cannot sum over {axes} axes of shapes {x.shape} and {y.shape}")
        axes = range(-axes, 0), range(axes)
    if len(axes) != 2:
        raise ValueError(f"axes must be a number, or the axes of each operand, not {axes!r}")
    first, second = (normalize_axis_tuple(axes[n], z.ndim, "axes") for n, z in enumerate((x, y)))
    if [x.shape[n] for n in first] != [y.shape[n] for n in second]:
        raise ValueError(
            f"axes {first} of shape {x.shape} do not match axes {second} of shape {y.shape}"
        )
    symbol, pairs = opt_einsum.get_symbol, dict(zip(second, first, strict=True))
    left = "".join(map(symbol, range(x.ndim)))
    right = "".join(symbol(pairs.get(n, x.ndim + n)) for n in range(y.ndim))
    output = "".join(s for s in left + right if (s in left) != (s in right))
    _check_labels((a, b), (left, right))
    return _contract([Term(x, left), Term(y, right)], output, "auto", options)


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
    terms = [Term(_operand(x), s) for x, s in zip(arrays, subscripts, strict=True)]
    dtype, split_every = options.pop("dtype", None), options.pop("split_every", None)
    rules = {name: options.pop(name) for name in ("casting", "order") if name in options}
    if dtype is not None or rules:  # NumPy checks these arguments, on scalars.
        scalars = [np.zeros((), term.array.dtype) for term in terms]
        np.einsum("," * (len(terms) - 1), *scalars, dtype=dtype, **rules)
    if dtype is None:
        return _contract(terms, output, optimize, options)
    ours = np.dtype(dtype).char in "fdFD"
    if clash := sorted(_checked(options, 2).keys() & (_ACCURACY if ours else _OPTIONS)):
        raise ValueError(f"dtype={np.dtype(dtype)} cannot go with {clash[0]}; leave dtype out")
    cast = [da.asarray(term.array).astype(dtype) for term in terms]
    if ours:
        return _contract(list(map(Term, cast, subscripts)), output, optimize, options)
    return da.einsum(f"{inputs}->{output}", *cast, dtype=dtype, split_every=split_every)


def _operand(x: Any) -> Any:
    """`x` as a `MixedArray`, or as an array that can be transposed and reshaped."""
    x = x if isinstance(x, MixedArray) else operand(x)
    return MixedArray(to_matrix(x)) if isinstance(x, OnDisk) or scipy.sparse.issparse(x) else x


def _check_labels(arrays: Sequence[Any], subscripts: Sequence[str]) -> None:
    seen: dict[str, Any] = {}
    for x, own in zip(arrays, subscripts, strict=True):
        for s, labels in zip(own, labels_of(x), strict=False):
            seen[s] = match_labels(seen.get(s), labels, "two axes with one subscript")


def _contract(terms: list[Term], output: str, optimize: Any, options: dict[str, Any]) -> Any:
    """The contraction. One of integers is exact, or raises `OverflowError` when it is computed."""
    options = _checked(options, len(terms))
    result = _contract_in_pairs(terms, output, optimize, options)
    if options.keys() & _ACCURACY or not _may_overflow(terms, output, options.get("alpha", 1)):
        return result
    if isinstance(result, MixedArray) and result._matrix.table.largest_integer is not None:
        return result  # Every step was a product of matrices, whose tasks check themselves.
    sizes = [Term(abs(as_dask(x).astype(np.float64)), own) for x, own in terms]
    magnitudes = da.asarray(as_dask(_contract_in_pairs(sizes, output, optimize, options)))
    values = da.asarray(as_dask(result))
    checked = da.core.elemwise(_if_exact, values, magnitudes, dtype=values.dtype)
    return MixedArray(to_matrix(checked)) if isinstance(result, MixedArray) else checked


def _may_overflow(terms: Sequence[Term], output: str, alpha: Any) -> bool:
    """Whether all operands hold integers, and so large ones that their sums may not be exact."""
    if not (isinstance(alpha, numbers.Real) and float(alpha).is_integer()):
        return False
    bound, lengths = abs(int(float(alpha))), dict[str, int]()
    for x, own in terms:
        if isinstance(x, MixedArray):
            largest = x._matrix.table.largest_integer
        else:
            largest = largest_integer(x.dtype, x)
        if largest is None:
            return False
        bound *= largest
        for subscript, length in zip(own, x.shape, strict=True):
            lengths[subscript] = max(length, lengths.get(subscript, 0))
    return bound * math.prod(n for s, n in lengths.items() if s not in output) > LARGEST_EXACT


def _if_exact(values: Any, magnitudes: Any) -> Any:
    check_magnitudes(np.abs(magnitudes))
    return values


def _contract_in_pairs(
    terms: list[Term], output: str, optimize: Any, options: dict[str, Any]
) -> Any:
    equation = ",".join(term.subscripts for term in terms) + "->" + output
    shapes = [term.array.shape for term in terms]
    path, info = opt_einsum.contract_path(equation, *shapes, shapes=True, optimize=optimize)
    terms = [_without_broadcast(_diagonal(term), info.size_dict) for term in terms]
    if len(terms) == 1:
        if not options:
            return da.asarray(_arranged(_summed(terms[0], output, options), output))
        terms, path = [*terms, Term(np.ones((), np.float32), "")], [(0, 1)]
    # A partial result has other tiles than the result, and must not be rounded more than it is.
    partial = {name: value for name, value in options.items() if name != "alpha"}
    if "precision" in options and str(options["precision"]) != "float32":
        partial["precision"] = "float64"
    for step in path:
        result, *rest = reversed([terms.pop(n) for n in sorted(step, reverse=True)])
        while rest:
            other = rest.pop(0)
            later = "".join(term.subscripts for term in (*rest, *terms))
            result = _product(result, other, output + later, partial if rest or terms else options)
        terms.append(result)
    return _arranged(terms[0], output)


def _checked(options: dict[str, Any], count: int) -> dict[str, Any]:
    """The options that are set, or an error that names the bad one."""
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


def _diagonal(term: Term) -> Term:
    """`term` with no subscript repeated."""
    x, own = term
    while s := next((s for s in own if own.count(s) > 1), None):
        i, j = own.index(s), own.rindex(s)
        if x.shape[i] != x.shape[j]:
            raise ValueError(f"the subscript {s!r} is on axes of {x.shape[i]} and {x.shape[j]}")
        x = x.diagonal() if isinstance(x, MixedArray) else np.diagonal(x, axis1=i, axis2=j)
        own = own[:i] + own[i + 1 : j] + own[j + 1 :] + s
    return Term(x, own)


def _without_broadcast(term: Term, sizes: dict[str, int]) -> Term:
    """`term` without its axes of length 1 whose subscript has another length elsewhere."""
    x, own = term
    kept = "".join(s for s, n in zip(own, x.shape, strict=True) if n == sizes[s])
    if kept == own:
        return term
    return Term(as_dask(x)[tuple(slice(None) if s in kept else 0 for s in own)], kept)


def _summed(term: Term, needed: str, options: dict[str, Any]) -> Term:
    """`term` summed, in float64, over the subscripts that nothing else has."""
    axes = tuple(n for n, s in enumerate(term.subscripts) if s not in needed)
    if not axes:
        return term
    x = as_dask(term.array)
    wide = _as_floats(x, np.float64)
    precise = options.keys() & {"tol", "atol"} and x.size
    total = _compensated_sum(wide, axes) if precise else wide.sum(axes)
    if not options.keys() & _ACCURACY:
        total = total.astype(_float_dtype(x, np.float32))
    return Term(total, "".join(s for s in term.subscripts if s in needed))


def _compensated_sum(x: Any, axes: tuple[int, ...]) -> Any:
    """A sum in about twice the precision of float64, as `gemm` cannot see what cancels in it.

    Adding a large power of two and taking it away rounds the entries to a grid on which they sum
    exactly. Only the sum of the small remainders is rounded.
    """
    if x.dtype.kind == "c":
        return _compensated_sum(x.real, axes) + 1j * _compensated_sum(x.imag, axes)
    finite = np.where(np.isfinite(x), x, 0.0)
    count = math.prod(x.shape[n] for n in axes)
    exponent = np.frexp(abs(finite).max(axes, keepdims=True))[1] + count.bit_length() + 1
    shift = np.where(exponent < 1023, 2.0 ** np.minimum(exponent, 1023), 0.0)
    high = (finite + shift) - shift
    return high.sum(axes) + (x - high).sum(axes)


def _float_dtype(x: Any, least: Any) -> np.dtype[Any]:
    return np.result_type(np.float64 if x.dtype.kind in "biu" else x.dtype, least)


def _as_floats(x: Any, least: Any) -> Any:
    """`x` in the dtype `least` or a wider one. As in `gemm`, integers must stay exact."""
    dtype = _float_dtype(x, least)
    if x.dtype.kind in "iu":
        if isinstance(x, da.Array):
            return x.map_blocks(_as_floats, least, meta=x._meta.astype(dtype))
        check_integers(x)
    return x.astype(dtype)


def _product(a: Term, b: Term, needed: str, options: dict[str, Any]) -> Term:
    """The contraction of two terms over all subscripts that are not `needed`."""
    a, b = _summed(a, needed + b.subscripts, options), _summed(b, needed + a.subscripts, options)
    shared = [s for s in a.subscripts if s in b.subscripts]
    unshared = set(a.subscripts) ^ set(b.subscripts)
    # The operand with the result's first axis goes left, so that `precision` is the result's map.
    if next((s in b.subscripts for s in needed if s in unshared), False):
        a, b = b, a
    stack = "".join(s for s in shared if s in needed)
    inner = "".join(s for s in shared if s not in needed)
    rows, cols = ("".join(s for s in term.subscripts if s not in shared) for term in (a, b))
    result = stack + rows + cols
    sizes = dict(zip(a.subscripts + b.subscripts, a.array.shape + b.array.shape, strict=True))
    shape = tuple(sizes[s] for s in result)
    if not (options or (rows and cols)) and (stack or not inner):
        return Term(_where_they_lie(a, b, result, shape), result)
    # Vectors stay 1-D outside a stack, as `gemm` has a quicker way for them.
    left = _matrices(a, stack, rows, inner, transposed=False)
    right = _matrices(b, stack, cols, inner, transposed=True)
    product = gemm(left, right, **options)
    is_matrix = not stack and len(rows) == len(cols) == 1
    return Term(product if is_matrix else _reshaped(da.asarray(product), shape), result)


def _where_they_lie(a: Term, b: Term, result: str, shape: tuple[int, ...]) -> Any:
    """A product chunk by chunk, for entries that are used once and so not worth moving."""
    refuse_query_planning()
    floats = [_as_floats(da.asarray(term.array), np.float32) for term in (a, b)]
    if not all(x.size for x in floats):
        return da.zeros(shape, dtype=np.result_type(*floats), chunks=-1)
    dense = (x.map_blocks(chunk_values, meta=np.empty((0,) * x.ndim, x.dtype)) for x in floats)
    return da.einsum(f"{a.subscripts},{b.subscripts}->{result}", *dense)


def _matrices(term: Term, stack: str, outer: str, inner: str, transposed: bool) -> Any:
    """`term` with the axes stack × outer × inner, or with the last two `transposed`.

    Axes are merged in the order that they have and swapped afterwards. So an array that is
    contracted with itself reaches `gemm` as a matrix and its transpose, which halves the work.
    """
    own = [s for s in term.subscripts if s not in stack]
    inner_first = bool(own) and own[0] in inner
    groups = [inner, outer] if inner_first else [outer, inner]
    groups = [stack, *groups] if stack else groups if outer else [inner]
    sizes = dict(zip(term.subscripts, term.array.shape, strict=True))
    shape = tuple(math.prod(sizes[s] for s in group) for group in groups)
    x = _reshaped(_arranged(term, "".join(groups)), shape)
    if x.ndim == 1 or inner_first == transposed:
        return x
    return x.swapaxes(1, 2) if stack else x.T


def _arranged(term: Term, order: str) -> Any:
    """The array with its axes in `order`."""
    x, own = term
    return x if own == order else x.transpose([own.index(s) for s in order])


def _reshaped(x: Any, shape: tuple[int, ...]) -> Any:
    if x.shape == shape:
        return x
    if not x.size:  # Dask cannot reshape an array without entries.
        return da.zeros(shape, dtype=x.dtype, chunks=-1)
    return as_dask(x).reshape(shape)
