"""The operands that users give to a product, checked and cut to matching tiles."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import dask.array as da
import numpy as np

from dask_gemm_mp.array.inputs import are_transposes, array_like, to_matrix
from dask_gemm_mp.array.labels import Labels, labels_of, match_labels
from dask_gemm_mp.matrix.chunks import check_count, common_cuts, resolve_chunks
from dask_gemm_mp.matrix.lazy import LazyMatrix
from dask_gemm_mp.matrix.materialize import materialize
from dask_gemm_mp.product.operands import Operands, make_problem, workers_for
from dask_gemm_mp.product.options import ProductOptions
from dask_gemm_mp.product.problem import Problem
from dask_gemm_mp.runtime.workers import Workers
from dask_gemm_mp.tile.formats import exact_format
from dask_gemm_mp.tile.maps import Chunks

#: The index that takes a result from a matrix to NumPy's shape, if an operand was 1-D.
Squeeze = tuple[int | slice, ...] | None


@dataclass(frozen=True)
class Aligned:
    """A problem for the planner, with the workers that run it and the form of its result."""

    problem: Problem
    workers: Workers
    squeeze: Squeeze
    #: The labels of the result.
    labels: Labels


def align(a: Any, b: Any, c: Any, options: ProductOptions, *, pretend: bool = False) -> Aligned:
    """Check `gemm`'s arguments, and deal its operands out to the live workers.

    With `pretend`, GPU work may be planned where there is no GPU.
    """
    options = options.checked()
    operands, squeeze = _cut_to_matching_tiles(a, b, c, options)
    workers = workers_for(operands, options.device, options.grid, pretend)
    problem = make_problem(workers, operands, options)
    return Aligned(problem, workers, squeeze, _result_labels(a, b, c, squeeze))


def _cut_to_matching_tiles(
    a: Any, b: Any, c: Any, options: ProductOptions
) -> tuple[Operands, Squeeze]:
    """Return A, B and C as matrices whose tiles agree along each axis that they share."""
    for_tol = options.has_tolerance
    x = array_like(a)
    y = x if a is b else array_like(b)
    z = None if c is None else array_like(c)
    squeeze = _check_shapes(x, y, z)
    x = _materialize_operand(x, options.alpha, for_tol)
    y = _materialize_operand(y, options.alpha, for_tol)
    z = _materialize_operand(z, options.beta, for_tol)
    transposes = are_transposes(x, y)

    # A vector becomes one row or one column.
    if len(x.shape) == 1:
        x = x[None, :]
    if len(y.shape) == 1:
        y = y[:, None]
    if z is not None and squeeze is not None:
        z = z.reshape(x.shape[0], y.shape[1])

    rows = _choose_tiles(((x, 0), (z, 0)), for_tol)
    inner = _choose_tiles(((x, 1), (y, 0)), for_tol)
    cols = _choose_tiles(((y, 1), (z, 1)), for_tol)
    for first, second in ((rows, inner), (inner, cols), (rows, cols)):
        check_count(len(first), len(second))

    # In AᵀA and AA, both operands share one set of tiles.
    right = _to_operand(y, (inner, cols), options)
    if transposes and rows == cols:
        left = right.T
    elif a is b and squeeze is None and rows == inner == cols:
        left = right
    else:
        left = _to_operand(x, (rows, inner), options)
    addend = None if z is None else to_matrix(z, (rows, cols))
    return (left, right, addend), squeeze


def _to_operand(x: Any, chunks: Chunks, options: ProductOptions) -> LazyMatrix:
    """Return A or B as a matrix. With ``precision``, small integers count as float32 input."""
    matrix = to_matrix(x, chunks)
    if options.precision is None or options.compute == "operands" or x.dtype.kind not in "biu":
        return matrix
    return replace(matrix, dtype=exact_format(x.dtype, narrow=True).dtype)


def _materialize_operand(x: Any, weight: float, for_tol: bool) -> Any:
    """Return a matrix with what is known of its tiles, unless its `weight` is 0.

    Only a product with a tolerance may compute at the call. On a cluster, it measures `x` now.
    """
    if not (weight and isinstance(x, LazyMatrix)):
        return x
    return materialize(x, "inexact" if for_tol and x.workers.names else "held")


def _result_labels(a: Any, b: Any, c: Any, squeeze: Squeeze) -> Labels:
    """Return the labels of A's rows and B's columns, which those of C must match."""
    has_rows = squeeze is None or squeeze[0] != 0
    has_columns = squeeze is None or squeeze[1] != 0
    rows = labels_of(a)[0] if has_rows else None
    columns = labels_of(b)[1] if has_columns else None
    of_c = labels_of(c)
    if has_rows:
        rows = match_labels(rows, of_c[0], "A's rows and of C")
    if has_columns:
        columns = match_labels(columns, of_c[-1], "B's columns and of C")
    return rows, columns


def result_shape(a: Any, b: Any, c: Any) -> tuple[int, ...]:
    """Return the shape that `np.matmul` gives, or raise an error that says what does not fit."""
    shapes = f"cannot multiply shapes {a.shape} and {b.shape}"
    if not a.shape or not b.shape:
        raise ValueError(f"{shapes}: operands must have at least 1 axis; use * for a scalar")
    inner, *cols = b.shape[-2:]
    if a.shape[-1] != inner:
        raise ValueError(f"{shapes}: the inner dimensions {a.shape[-1]} and {inner} differ")
    try:
        batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    except ValueError:
        raise ValueError(
            f"{shapes}: the leading axes {a.shape[:-2]} and {b.shape[:-2]} do not broadcast"
        ) from None
    result = (*batch, *a.shape[-2:-1], *cols)
    if c is not None and c.shape != result:
        raise ValueError(f"C has shape {c.shape}, but shapes {a.shape} and {b.shape} give {result}")
    return result


def _check_shapes(a: Any, b: Any, c: Any) -> Squeeze:
    if len(result_shape(a, b, c)) == 2:
        return None
    return tuple(slice(None) if len(x.shape) == 2 else 0 for x in (a, b))


def _choose_tiles(sides: tuple[tuple[Any, int], ...], for_tol: bool) -> tuple[int, ...]:
    """Choose the tile sizes along one axis. `sides` has each operand with that axis's number.

    A matrix with formats of its own keeps all its cuts. Else the first dask array's chunks serve.
    """
    of_matrices = [x.chunks[axis] for x, axis in sides if isinstance(x, LazyMatrix)]
    if of_matrices:
        return common_cuts(*of_matrices)
    for x, axis in sides:
        if isinstance(x, da.Array):
            return tuple(map(int, x.chunks[axis]))
    first, axis = sides[0]
    return resolve_chunks(None, first.shape, for_tol)[axis]
