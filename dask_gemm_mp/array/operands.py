"""The operands that users give to a product, checked and cut to matching tiles."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import dask.array as da
import numpy as np

from dask_gemm_mp.array.inputs import are_transposes, array_like, to_matrix
from dask_gemm_mp.array.labels import Labels, labels_of, match_labels
from dask_gemm_mp.matrix.chunks import check_count, common_cuts, resolve_chunks
from dask_gemm_mp.matrix.lazy import LazyMatrix
from dask_gemm_mp.matrix.materialize import measured
from dask_gemm_mp.product.operands import Operands, make_problem, workers_for
from dask_gemm_mp.product.options import ProductOptions
from dask_gemm_mp.product.problem import Problem
from dask_gemm_mp.runtime.workers import Workers
from dask_gemm_mp.tile import maps
from dask_gemm_mp.tile.formats import FLOAT32, exact_format

#: The index that takes a result from a matrix to NumPy's shape, if an operand was 1-D.
Squeeze = tuple[int | slice, ...] | None


@dataclass(frozen=True)
class Aligned:
    """A problem for the planner, with what only the graph needs beside it."""

    problem: Problem
    workers: Workers
    squeeze: Squeeze
    labels: Labels  #: Those of the result.


def align(a: Any, b: Any, c: Any, options: ProductOptions, *, pretend: bool = False) -> Aligned:
    """Check `gemm`'s arguments, and deal its operands out to the live workers.

    With `pretend`, GPU work may be planned where there is no GPU.
    """
    options = options.checked()
    operands, squeeze = _in_matching_tiles(a, b, c, options)
    workers = workers_for(operands, options.device, options.grid, pretend)
    problem = make_problem(workers, operands, options)
    return Aligned(problem, workers, squeeze, _result_labels(a, b, c, squeeze))


def _in_matching_tiles(a: Any, b: Any, c: Any, options: ProductOptions) -> tuple[Operands, Squeeze]:
    same, for_tol = a is b, options.has_tolerance
    x = array_like(a)
    y, z = x if same else array_like(b), None if c is None else array_like(c)
    squeeze = _check_shapes(x, y, z)
    x, y = (_with_facts(array, options.alpha, for_tol) for array in (x, y))
    z = _with_facts(z, options.beta, for_tol)
    transposes = are_transposes(x, y)
    x, y = x[None, :] if len(x.shape) == 1 else x, y[:, None] if len(y.shape) == 1 else y
    if z is not None and squeeze is not None:
        z = z.reshape(x.shape[0], y.shape[1])
    rows, inner, cols = (
        _axis_tiles(sides, for_tol)
        for sides in (((x, 0), (z, 0)), ((x, 1), (y, 0)), ((y, 1), (z, 1)))
    )
    for first, second in ((rows, inner), (inner, cols), (rows, cols)):
        check_count(len(first), len(second))

    def operand(array: Any, tiles: maps.Chunks) -> LazyMatrix:
        # Small integers may be held in float32 once the user has named the result's precision.
        named = options.precision is not None and options.compute != "operands"
        small = array.dtype.kind in "biu" and exact_format(array.dtype, narrow=True) is FLOAT32
        return to_matrix(array, tiles, FLOAT32.name if named and small else None)

    right = operand(y, (inner, cols))
    if transposes and rows == cols:
        left = right.T
    elif same and squeeze is None and rows == inner == cols:
        left = right
    else:
        left = operand(x, (rows, inner))
    return (left, right, None if z is None else to_matrix(z, (rows, cols))), squeeze


def _with_facts(x: Any, weight: float, for_tol: bool) -> Any:
    """Only a product with a tolerance may compute at the call. Its probe holds what surely fits."""
    if not (weight and isinstance(x, LazyMatrix)):
        return x
    return measured(x) if for_tol and x.workers.names else x.known


def _result_labels(a: Any, b: Any, c: Any, squeeze: Squeeze) -> Labels:
    """The labels of A's rows and B's columns, which those of C must match."""
    has_rows, has_columns = (part != 0 for part in squeeze or (None, None))
    rows = labels_of(a)[0] if has_rows else None
    columns = labels_of(b)[1] if has_columns else None
    of_c = labels_of(c)
    if has_rows:
        rows = match_labels(rows, of_c[0], "A's rows and of C")
    if has_columns:
        columns = match_labels(columns, of_c[-1], "B's columns and of C")
    return rows, columns


def result_shape(a: Any, b: Any, c: Any) -> tuple[int, ...]:
    """The shape that `np.matmul` gives, or an error that says why these shapes do not fit."""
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


def _axis_tiles(sides: tuple[tuple[Any, int], ...], for_tol: bool) -> tuple[int, ...]:
    """Tiles of the first operand that has any, cut further where a second has its own formats."""
    chunked = [(x, x.chunks[axis]) for x, axis in sides if isinstance(x, LazyMatrix | da.Array)]
    if not chunked:
        return resolve_chunks(None, sides[0][0].shape, for_tol)[sides[0][1]]
    fixed = [tiles for x, tiles in chunked if isinstance(x, LazyMatrix)]
    return common_cuts(*fixed) if fixed else tuple(map(int, chunked[0][1]))
