"""Telling which products are not of real matrices, and reducing those to ones that are."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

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
        if _is_stack_or_complex(x):
            return True
    return any(isinstance(scalar(x), complex) for x in (options.alpha, options.beta))


def _is_stack_or_complex(x: Any) -> bool:
    hides_its_axes = hasattr(x, "__array__") and not hasattr(x, "ndim")
    if isinstance(x, list | tuple) or hides_its_axes:
        x = array_like(x, allow_complex=True)
    is_table = hasattr(type(x), "columns")
    dtypes = x.dtypes if is_table else [getattr(x, "dtype", None)]
    return getattr(x, "ndim", 0) > 2 or any(getattr(t, "kind", "") == "c" for t in dtypes)


def general_product(
    A: Any, B: Any, C: Any, options: ProductOptions, multiply: MatrixProduct
) -> Any:
    """Return αAB + βC with the shapes of `np.matmul`. `multiply` takes only real matrices."""
    refuse_query_planning()
    alpha = scalar(options.alpha)
    beta = scalar(options.beta)
    # The checks of the options take only real numbers.
    if is_complex(alpha):
        options = replace(options, alpha=alpha.real)
    if is_complex(beta):
        options = replace(options, beta=beta.real)
    options = options.checked()
    find_workers(options.device, options.grid)  # Groups of small members would not check these.

    a = as_operand(A)
    b = as_operand(B)
    c = None if C is None else as_operand(C)
    result_shape(a, b, c)
    a_is_vector = len(a.shape) == 1
    b_is_vector = len(b.shape) == 1
    columns_of_a = labels_of(A)[0 if a_is_vector else -1]
    rows_of_b = labels_of(B)[0 if b_is_vector else -2]
    match_labels(columns_of_a, rows_of_b, "A's columns and B's rows")

    # A vector becomes one column or one row, and the result loses that axis again.
    if b_is_vector:
        b = b[:, None]
        c = None if c is None else as_chunks(c)[..., None]
    if a_is_vector:
        a = a[None, :]
        c = None if c is None else as_chunks(c)[..., None, :]
    rows = 0 if a_is_vector else slice(None)
    cols = 0 if b_is_vector else slice(None)

    real_product = functools.partial(stack_product, multiply=multiply)
    if any(map(is_complex, (a, b, c, alpha, beta))):
        result = complex_product(a, b, c, replace(options, alpha=alpha, beta=beta), real_product)
    else:
        result = real_product(a, b, c, options)
    return result[..., rows, cols]


def as_operand(x: Any) -> Any:
    """Return `x` as a real or complex array, or as a `MixedArray` if it is held in tiles."""
    x = array_like(x, allow_complex=True)
    return MixedArray(x) if isinstance(x, LazyMatrix) else x
