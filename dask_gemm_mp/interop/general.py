"""Telling which products are not of real matrices, and reducing those to ones that are."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

import numpy as np

from dask_gemm_mp.array.inputs import array_like, as_chunks, is_complex
from dask_gemm_mp.array.labels import labels_of, match_labels
from dask_gemm_mp.array.mixed import MixedArray
from dask_gemm_mp.array.operands import result_shape
from dask_gemm_mp.interop.complex import complex_product
from dask_gemm_mp.interop.stacks import MatrixProduct, stack_product
from dask_gemm_mp.matrix.lazy import LazyMatrix
from dask_gemm_mp.product.options import ProductOptions
from dask_gemm_mp.runtime.collection import refuse_query_planning
from dask_gemm_mp.runtime.workers import find_workers
from dask_gemm_mp.tile.devices import scalar


def is_general(a: Any, b: Any, c: Any, options: ProductOptions) -> bool:
    """Whether a product has a stack or a complex number in it."""
    for x in (a, b, c):
        if isinstance(x, list | tuple) or (hasattr(x, "__array__") and not hasattr(x, "ndim")):
            x = array_like(x, allow_complex=True)
        columns = hasattr(type(x), "columns")
        dtypes = x.dtypes if columns else [getattr(x, "dtype", None)]
        if getattr(x, "ndim", 0) > 2 or any(getattr(t, "kind", "") == "c" for t in dtypes):
            return True
    return any(isinstance(scalar(x), complex) for x in (options.alpha, options.beta))


def general_product(
    A: Any, B: Any, C: Any, options: ProductOptions, multiply: MatrixProduct
) -> Any:
    """αAB + βC with the shapes of `np.matmul`, where `multiply` serves only real matrices."""
    refuse_query_planning()
    alpha, beta = scalar(options.alpha), scalar(options.beta)
    real = {"alpha": alpha, "beta": beta}
    options = replace(options, **{k: x.real for k, x in real.items() if is_complex(x)}).checked()
    find_workers(options.device, options.grid)  # Groups of small members would not check these.
    a, b, c = operand(A), operand(B), None if C is None else operand(C)
    result_shape(a, b, c)
    row, column = len(a.shape) == 1, len(b.shape) == 1
    inner = labels_of(A)[0 if row else -1], labels_of(B)[0 if column else -2]
    match_labels(*inner, "A's columns and B's rows")
    a, b = a[None, :] if row else a, b[:, None] if column else b
    if c is not None and column:
        c = as_chunks(c)[..., None]
    if c is not None and row:
        c = as_chunks(c)[..., None, :]
    real_product = functools.partial(stack_product, multiply=multiply)
    if any(map(is_complex, (a, b, c, alpha, beta))):
        result = complex_product(a, b, c, replace(options, alpha=alpha, beta=beta), real_product)
    else:
        result = real_product(a, b, c, options)
    return result[(..., *(0 if flat else np.s_[:] for flat in (row, column)))]


def operand(x: Any) -> Any:
    x = array_like(x, allow_complex=True)
    return MixedArray(x) if isinstance(x, LazyMatrix) else x
