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
from dask_gemm_mp.runtime.events import AccuracyWarning, metered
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
    """αAB + βC for real arrays with at least two axes, whose shapes have been checked."""
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    (m, k), n = a.shape[-2:], b.shape[-1]
    if not batch:
        return as_chunks(multiply(a, b, c, options))
    if not math.prod((*batch, m, n)):
        return da.zeros((*batch, m, n), dtype=product_dtype(a, b, c))  # type: ignore[no-any-return]
    ndim = len(batch) + 2
    if math.prod(b.shape[:-2]) == 1:
        return _folded(_with_axes(a, ndim), _member(b, ()), c, options, multiply)
    if math.prod(a.shape[:-2]) == 1:

        def transposed(x: Any, y: Any, z: Any, options: ProductOptions) -> Any:
            return multiply(y, x.T, None if z is None else z.T, options).T

        b, c = (None if x is None else _with_axes(x, ndim).swapaxes(-1, -2) for x in (b, c))
        return _folded(b, _member(a, ()), c, options, transposed).swapaxes(-1, -2)  # type: ignore[no-any-return]
    a, b, c = (None if x is None else _with_axes(x, ndim) for x in (a, b, c))
    plain = options.precision is None and options.compute is None and options.device != "gpu"
    if plain and max(m * k, k * n, m * n) <= _SMALL:
        return _in_groups(a, b, c, batch, options)
    return _one_by_one(a, b, c, batch, options, multiply)


def product_dtype(*operands: Any) -> np.dtype[Any]:
    """The dtype that a product of matrices gives."""
    wide = any(x is not None and exact_format(x.dtype) is FLOAT64 for x in operands)
    return np.dtype(np.float64 if wide else np.float32)


def _with_axes(x: Any, ndim: int) -> Any:
    return as_chunks(x)[(None,) * (ndim - len(x.shape))]


def _member(x: Any, index: Shape) -> Any:
    """The matrix at `index` of the stack that `x` broadcasts to."""
    if len(x.shape) == 2:
        return x
    return x[tuple(index[axis] if size > 1 else 0 for axis, size in enumerate(x.shape[:-2]))]


def _group_chunks(x: da.Array, batch: Shape, entries: int, most: int) -> list[Any]:
    """Chunks of `batch` with about `most` entries, at `entries` a member, and few cuts of `x`'s."""
    room: Any = most // max(entries, 1)
    sizes = []
    for length, own in zip(batch[::-1], x.chunksize[-3::-1], strict=True):
        sizes.append(min(length, max(room // own * own if own <= room else room, 1)))
        room //= sizes[-1]
    return list(da.core.normalize_chunks(tuple(sizes[::-1]), batch))


def _folded(a: Any, b: Any, c: Any, options: ProductOptions, multiply: MatrixProduct) -> da.Array:
    """One product, in which each chunk of the stack `a` is a tile, whatever rows that holds."""
    groups = _group_chunks(a, a.shape[:-2], a.chunksize[-2] * max(a.chunksize[-1], 1024), _SMALL)
    leading = (*groups, a.chunks[-2])
    rows = tuple(map(math.prod, itertools.product(*leading)))

    def folded(x: da.Array) -> da.Array:
        return _reshaped(in_chunks(x, (*leading, x.chunks[-1])), (rows, x.chunks[-1]))

    result = as_chunks(multiply(folded(a), b, None if c is None else folded(as_chunks(c)), options))
    return _reshaped(result, (*leading, result.chunks[-1]))


def _reshaped(x: Any, chunks: tuple[Shape, ...]) -> da.Array:
    """`x` with each chunk in a new shape. The chunks keep their row-major order."""
    name = f"fold-{tokenize(x, chunks)}"
    indices = itertools.product(*(range(len(axis)) for axis in chunks))
    values = (Task(None, chunk_values, TaskRef(key)) for key in flatten(x.__dask_keys__()))
    triples = zip(indices, values, itertools.product(*chunks), strict=True)
    tasks: Any = {(name, *at): Task((name, *at), np.reshape, v, shape) for at, v, shape in triples}
    graph = HighLevelGraph.from_collections(name, tasks, [x])
    return as_dask_array(graph, name, chunks, x.dtype)


def _for_each_part(options: ProductOptions, parts: int) -> ProductOptions:
    """The options under which each of so many parts runs, for the whole to meet its tolerance."""
    if not options.atol:
        return options
    # Squares of errors add up, and some parts may spend tol while the others spend atol.
    share = math.sqrt(0.5) if options.tol else 1.0
    atol = share * options.atol / math.sqrt(parts)
    return replace(options, tol=options.tol and share * options.tol, atol=atol)


def _one_by_one(
    a: Any, b: Any, c: Any, batch: Shape, options: ProductOptions, multiply: MatrixProduct
) -> da.Array:
    options = _for_each_part(options, math.prod(batch))

    def tiled(x: Any, index: Shape) -> Any:
        # Members of one tile would all go to the same worker.
        x = _member(x, index)
        whole = x.npartitions == 1 and options.precision is None
        return x.rechunk(resolve_chunks(None, x.shape, options.has_tolerance)) if whole else x

    def stacked(index: Shape) -> Any:
        if len(index) < len(batch):
            return da.stack([stacked((*index, i)) for i in range(batch[len(index)])])
        x, y, z = (None if x is None else tiled(x, index) for x in (a, b, c))
        return as_chunks(multiply(x, y, z, options))

    return stacked(())  # type: ignore[no-any-return]


def _in_groups(a: Any, b: Any, c: Any, batch: Shape, options: ProductOptions) -> da.Array:
    prepare_cluster()
    dtype = product_dtype(a, b, c)
    if options.has_tolerance and (options.tol or 0.0) < FLOAT32_TOL:
        dtype = np.dtype(np.float64)
    (m, k), n = a.shape[-2:], b.shape[-1]
    entries = max(m * k, k * n, m * n)
    # Cutting chunks of a moderate size would cost more than multiplying them.
    own = min(int(math.prod(a.chunksize[:-2])) * entries, 4 * _SMALL)
    groups = _group_chunks(a, batch, entries, max(_GROUP, own))
    if not options.alpha:  # An empty sum, so that A and B are not read.
        a, b = da.zeros((*batch, m, 0)), da.zeros((*batch, 0, n))

    def grouped(x: da.Array) -> Any:
        pairs = zip(groups, x.shape, strict=False)
        return in_chunks(x, (*(g if size > 1 else -1 for g, size in pairs), -1, -1))

    options = _for_each_part(options, math.prod(map(len, groups)))
    tol, atol = options.tol or 0.0, options.atol or 0.0
    operands = [grouped(x) for x in (a, b, c if options.beta else None) if x is not None]
    axes = [f"stack{axis}" for axis in range(len(batch))]
    pairs = zip(operands, ("ik", "kj", "ij"), strict=False)
    return da.blockwise(  # type: ignore[no-any-return]
        _multiply_group, (*axes, "i", "j"),
        options.alpha, None, options.beta, None, dtype, None, tol, None, atol, None,
        *itertools.chain(*((x, (*axes, *own)) for x, own in pairs)),
        concatenate=True, align_arrays=False, token="matmul_group",
        adjust_chunks=dict(zip(axes, groups, strict=True)), meta=np.empty((0,) * a.ndim, dtype),
    )  # fmt: skip


def _multiply_group(
    alpha: float, beta: float, dtype: Any, tol: float, atol: float, *chunks: Any
) -> Any:
    work = np.float64 if tol or atol else dtype
    name = np.dtype(work).name
    with metered("matmul_group"), np.errstate(all="ignore"):
        with meter.timed("convert", name):
            a, b, *c = (chunk_values(x).astype(work, copy=False) for x in chunks)
        if not (tol or atol) and all(x.dtype.kind in "biu" for x in chunks):
            check_stack(alpha, a, b, beta, c[0] if c else np.zeros(()))
        with meter.timed("kernel", name):
            result = np.matmul(a, b)
        meter.count("flops", name, 2 * result.size * a.shape[-1])
        # The scalars may lie outside float32's range, though the result does not.
        if alpha != 1:
            result = np.float64(alpha) * result
        if c:
            result = result + np.float64(beta) * c[0]
        result = result.astype(dtype, copy=False)
        if tol or atol:
            with meter.timed("check", "probes"):
                _audit_group(alpha, a, b, beta, c[0] if c else None, result, tol, atol)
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

    draws = np.random.default_rng(probes.RESULT_SEED).normal(size=(b.shape[-1], probes.COUNT))
    omega = draws.astype(np.longdouble) / math.sqrt(probes.COUNT)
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
    """A bound on each member's norm, even where squares underflow. It is inf if they overflow."""
    squares = np.einsum("...ij,...ij->...", x, x)
    return np.sqrt(squares + x.shape[-2] * x.shape[-1] * 2.0**-1074)


def _norm(x: Any) -> float:
    return float(np.exp2(log2_norm(x.reshape(-1, x.shape[-1]).astype(np.float64, copy=False))))
