"""Real products of stacks of matrices, as products of matrices.

A stack times one matrix is one product. Of two stacks, large members are multiplied one by one,
and small ones in groups by `np.matmul`, as planning each would take longer than multiplying it.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import dask.array as da
import distributed
import numpy as np
from dask.core import flatten
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Task, TaskRef
from dask.tokenize import tokenize

from dask_gemm_mp.array.inputs import as_chunks, chunk_values, in_chunks
from dask_gemm_mp.backend import meter, probes
from dask_gemm_mp.backend.integers import check_stack
from dask_gemm_mp.matrix.chunks import resolve_chunks
from dask_gemm_mp.product.choice.budget import AUDITED_SHARE
from dask_gemm_mp.product.choice.error_model import FINAL_ROUNDINGS
from dask_gemm_mp.product.choice.result import FLOAT32_TOL
from dask_gemm_mp.product.options import ProductOptions
from dask_gemm_mp.runtime.collection import as_dask_array
from dask_gemm_mp.runtime.events import AccuracyWarning, measure_task
from dask_gemm_mp.runtime.plugin import prepare_cluster
from dask_gemm_mp.tile.dense import log2_norm
from dask_gemm_mp.tile.formats import FLOAT32, FLOAT64, exact_format

Shape = tuple[int, ...]
#: αAB + βC for real operands.
MatrixProduct = Callable[[Any, Any, Any, ProductOptions], Any]

#: A member is small if its operands and its result each have at most this many entries.
_SMALL = 2**20
#: Members are grouped until an operand's chunk has about this many entries.
_GROUP = 2**18


def stack_product(
    a: Any, b: Any, c: Any, options: ProductOptions, multiply: MatrixProduct
) -> da.Array:
    """Return αAB + βC for real arrays with at least two axes, whose shapes have been checked."""
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    m, k = a.shape[-2:]
    n = b.shape[-1]
    if not batch:
        return as_chunks(multiply(a, b, c, options))
    if not math.prod((*batch, m, n)):
        return da.zeros((*batch, m, n), dtype=product_dtype(a, b, c))  # type: ignore[no-any-return]
    ndim = len(batch) + 2
    if math.prod(b.shape[:-2]) == 1:
        return _stack_times_matrix(_with_axes(a, ndim), _member(b, ()), c, options, multiply)
    b = _with_axes(b, ndim)
    if c is not None:
        c = _with_axes(c, ndim)
    if math.prod(a.shape[:-2]) == 1:
        return _matrix_times_stack(_member(a, ()), b, c, options, multiply)
    a = _with_axes(a, ndim)
    needs_plan = (
        options.precision is not None or options.compute is not None or options.device == "gpu"
    )
    if needs_plan or max(m * k, k * n, m * n) > _SMALL:
        return _multiply_one_by_one(a, b, c, batch, options, multiply)
    return _multiply_in_groups(a, b, c, batch, options)


def product_dtype(*operands: Any) -> np.dtype[Any]:
    """Return the dtype that a product of matrices gives."""
    wide = any(x is not None and exact_format(x.dtype) is FLOAT64 for x in operands)
    return np.dtype(np.float64 if wide else np.float32)


def _with_axes(x: Any, ndim: int) -> Any:
    """Return `x` as a dask array with `ndim` axes, by adding leading axes of length 1."""
    return as_chunks(x)[(None,) * (ndim - len(x.shape))]


def _member(x: Any, index: Shape) -> Any:
    """Return the matrix at `index` of the stack that `x` broadcasts to."""
    if len(x.shape) == 2:
        return x
    return x[tuple(index[axis] if size > 1 else 0 for axis, size in enumerate(x.shape[:-2]))]


def _group_chunks(x: da.Array, batch: Shape, entries: int, most: int) -> list[Any]:
    """Cut `batch` into groups of about `most` entries, where each member has `entries`.

    A group is a whole number of the chunks of `x` where it can be.
    """
    room: Any = most // max(entries, 1)
    sizes: list[int] = []
    for length, own in zip(batch[::-1], x.chunksize[-3::-1], strict=True):
        members = room // own * own if own <= room else room
        size = min(length, max(members, 1))
        sizes.insert(0, size)
        room //= size
    return list(da.core.normalize_chunks(tuple(sizes), batch))


def _stack_times_matrix(
    a: Any, b: Any, c: Any, options: ProductOptions, multiply: MatrixProduct
) -> da.Array:
    """Multiply the stack `a` by the matrix `b` in one product, by folding `a` into a tall matrix.

    Each chunk of `a` becomes one tile, whichever members its rows belong to.
    """
    member_entries = a.chunksize[-2] * max(a.chunksize[-1], 1024)
    groups = _group_chunks(a, a.shape[:-2], member_entries, most=_SMALL)
    leading = (*groups, a.chunks[-2])
    rows = tuple(map(math.prod, itertools.product(*leading)))

    def fold(x: da.Array) -> da.Array:
        return _reshape_chunks(in_chunks(x, (*leading, x.chunks[-1])), (rows, x.chunks[-1]))

    if c is not None:
        c = fold(as_chunks(c))
    result = as_chunks(multiply(fold(a), b, c, options))
    return _reshape_chunks(result, (*leading, result.chunks[-1]))


def _matrix_times_stack(
    a: Any, b: da.Array, c: Any, options: ProductOptions, multiply: MatrixProduct
) -> da.Array:
    """Multiply the matrix `a` by the stack `b` in one product, by folding the transposes of `b`."""

    def multiply_transposes(tall_b: Any, matrix: Any, tall_c: Any, options: ProductOptions) -> Any:
        wide_c = None if tall_c is None else tall_c.T
        return multiply(matrix, tall_b.T, wide_c, options).T

    if c is not None:
        c = c.swapaxes(-1, -2)
    result = _stack_times_matrix(b.swapaxes(-1, -2), a, c, options, multiply_transposes)
    return result.swapaxes(-1, -2)  # type: ignore[no-any-return]


def _reshape_chunks(x: Any, chunks: tuple[Shape, ...]) -> da.Array:
    """Give each chunk of `x` a new shape. The chunks keep their row-major order."""
    name = f"fold-{tokenize(x, chunks)}"
    indices = itertools.product(*(range(len(axis)) for axis in chunks))
    shapes = itertools.product(*chunks)
    tasks: Any = {}
    for old_key, index, shape in zip(flatten(x.__dask_keys__()), indices, shapes, strict=True):
        key = (name, *index)
        values = Task(None, chunk_values, TaskRef(old_key))
        tasks[key] = Task(key, np.reshape, values, shape)
    graph = HighLevelGraph.from_collections(name, tasks, [x])
    return as_dask_array(graph, name, chunks, x.dtype)


def _share_tolerance(options: ProductOptions, parts: int) -> ProductOptions:
    """Return the options under which so many `parts` together meet the tolerance."""
    if not options.atol:
        return options
    # Squares of errors add up, and some parts may spend tol while the others spend atol.
    share = math.sqrt(0.5) if options.tol else 1.0
    atol = share * options.atol / math.sqrt(parts)
    tol = share * options.tol if options.tol else options.tol
    return replace(options, tol=tol, atol=atol)


def _multiply_one_by_one(
    a: Any, b: Any, c: Any, batch: Shape, options: ProductOptions, multiply: MatrixProduct
) -> da.Array:
    """Multiply two stacks with a planned product for each member."""
    options = _share_tolerance(options, math.prod(batch))

    def take_member(x: Any, index: Shape) -> Any:
        member = _member(x, index)
        if member.npartitions > 1 or options.precision is not None:
            return member
        # Members of one tile would all go to the same worker.
        return member.rechunk(resolve_chunks(None, member.shape, options.has_tolerance))

    def multiply_under(index: Shape) -> Any:
        """Multiply all members whose index starts with `index`."""
        if len(index) < len(batch):
            return da.stack([multiply_under((*index, i)) for i in range(batch[len(index)])])
        own_c = None if c is None else take_member(c, index)
        return as_chunks(multiply(take_member(a, index), take_member(b, index), own_c, options))

    return multiply_under(())  # type: ignore[no-any-return]


def _multiply_in_groups(a: Any, b: Any, c: Any, batch: Shape, options: ProductOptions) -> da.Array:
    """Multiply two stacks with a task for each group of members."""
    prepare_cluster()
    dtype = product_dtype(a, b, c)
    if options.has_tolerance and (options.tol or 0.0) < FLOAT32_TOL:
        dtype = np.dtype(np.float64)
    m, k = a.shape[-2:]
    n = b.shape[-1]
    entries = max(m * k, k * n, m * n)
    # Cutting chunks of a moderate size would cost more than multiplying them.
    chunk_entries = min(int(math.prod(a.chunksize[:-2])) * entries, 4 * _SMALL)
    groups = _group_chunks(a, batch, entries, most=max(_GROUP, chunk_entries))
    if not options.alpha:  # The product becomes an empty sum, so that A and B are not read.
        a = da.zeros((*batch, m, 0))
        b = da.zeros((*batch, 0, n))

    def cut_into_groups(x: da.Array) -> Any:
        pairs = zip(groups, x.shape, strict=False)
        leading = [sizes if length > 1 else -1 for sizes, length in pairs]
        return in_chunks(x, (*leading, -1, -1))

    # `da.blockwise` takes each argument followed by its axes, which are None for a constant.
    options = _share_tolerance(options, math.prod(map(len, groups)))
    axes = [f"stack{axis}" for axis in range(len(batch))]
    arguments: list[Any] = []
    for constant in (options.alpha, options.beta, dtype, options.tol or 0.0, options.atol or 0.0):
        arguments += [constant, None]
    arguments += [cut_into_groups(a), (*axes, "i", "k")]
    arguments += [cut_into_groups(b), (*axes, "k", "j")]
    if c is not None and options.beta:
        arguments += [cut_into_groups(c), (*axes, "i", "j")]
    return da.blockwise(  # type: ignore[no-any-return]
        _multiply_group,
        (*axes, "i", "j"),
        *arguments,
        concatenate=True,
        align_arrays=False,
        token="matmul_group",
        adjust_chunks=dict(zip(axes, groups, strict=True)),
        meta=np.empty((0,) * a.ndim, dtype),
    )


def _multiply_group(
    alpha: float, beta: float, dtype: Any, tol: float, atol: float, *chunks: Any
) -> Any:
    """Return αAB + βC for the `chunks` of A, B and, if there is one, C."""
    has_tolerance = bool(tol or atol)
    work = np.float64 if has_tolerance else dtype
    name = np.dtype(work).name
    with measure_task("matmul_group"), np.errstate(all="ignore"):
        with meter.timed("convert", name):
            a, b, *rest = (chunk_values(x).astype(work, copy=False) for x in chunks)
        c = rest[0] if rest else None
        if not has_tolerance and all(x.dtype.kind in "biu" for x in chunks):
            check_stack(alpha, a, b, beta, np.zeros(()) if c is None else c)
        with meter.timed("kernel", name):
            result = np.matmul(a, b)
        meter.count("flops", name, 2 * result.size * a.shape[-1])
        # The scalars may lie outside float32's range, though the result does not.
        if alpha != 1:
            result = np.float64(alpha) * result
        if c is not None:
            result = result + np.float64(beta) * c
        result = result.astype(dtype, copy=False)
        if has_tolerance:
            with meter.timed("check", "probes"):
                _audit_group(alpha, a, b, beta, c, result, tol, atol)
        return result


def _audit_group(
    alpha: float, a: Any, b: Any, beta: float, c: Any, result: Any, tol: float, atol: float
) -> None:
    """Warn if a group that ran in float64 misses its tolerance.

    Nearly always the worst case of rounding is within it. Otherwise the error is measured.
    """
    allowed = max(tol * _norm(result), atol)
    terms = abs(alpha) * _norm(_member_norms(a) * _member_norms(b))
    if c is not None:
        terms += abs(beta) * _norm(c)
    worst = FLOAT64.roundoff * (a.shape[-1] + FINAL_ROUNDINGS) * terms
    if result.dtype == np.float32:
        worst += FLOAT32.roundoff * _norm(result)
    # Underflow adds up to half of the least number for each term, and for each entry.
    least = np.finfo(result.dtype).smallest_subnormal + abs(alpha) * a.shape[-1] * 2.0**-1074
    if worst + least * math.sqrt(result.size) <= allowed < math.inf:
        return

    draws = probes.draw_vectors(probes.RESULT_SEED, probes.COUNT, piece=0, length=b.shape[-1])
    omega = draws.astype(np.longdouble)
    exact = alpha * (a @ (b @ omega))
    if c is not None:
        exact = exact + beta * (c @ omega)
    # Rows that an operand's NaN or inf reaches are not finite in any precision.
    rows = np.isfinite(exact).all(-1)
    error = np.linalg.norm((result @ omega - exact)[rows])
    if not error <= max(tol * np.linalg.norm(exact[rows]), atol) * AUDITED_SHARE:
        remedy = "float64 can do no better on this data; raise tol"
        if result.dtype == np.float32:
            remedy = "float32 cannot hold them; make an operand float64"
        distributed.warn(f"members of the stack may miss tol, and {remedy}", AccuracyWarning)


def _member_norms(x: Any) -> Any:
    """Bound each member's norm, even where squares underflow. Overflow gives inf."""
    squares = np.einsum("...ij,...ij->...", x, x)
    return np.sqrt(squares + x.shape[-2] * x.shape[-1] * 2.0**-1074)


def _norm(x: Any) -> float:
    return float(np.exp2(log2_norm(x.reshape(-1, x.shape[-1]).astype(np.float64, copy=False))))
