"""A complex product as one real product whose result has the same Frobenius norm.

NumPy stores the two parts of an entry side by side, so a complex m×k matrix is also a real m×2k
one. That, times B with the rows b and i·b for each of its rows b, is AB in the same layout. Every
tile stays one tile, so precision maps mean what they do for real matrices.
"""

from __future__ import annotations

import cmath
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import dask.array as da
import numpy as np

from dask_gemm_mp.array.inputs import as_chunks, chunk_values, is_complex
from dask_gemm_mp.interop.stacks import MatrixProduct, product_dtype
from dask_gemm_mp.product.options import ProductOptions


def complex_product(
    a: Any, b: Any, c: Any, options: ProductOptions, multiply: MatrixProduct
) -> Any:
    """αAB + βC as p·(|α|AB + (β/p)·C), where p is α's phase and so changes no norm."""
    alpha, beta = complex(options.alpha), complex(options.beta)
    for name, value in (("alpha", alpha), ("beta", beta)):
        if value.imag and not cmath.isfinite(value):
            raise ValueError(f"a complex {name} must be finite, not {value}")
    phase = alpha / abs(alpha) if alpha.imag else 1.0
    alpha, beta = abs(alpha) if alpha.imag else alpha.real, beta / phase if alpha.imag else beta
    # Rounding a rotated array to complex64 would spend tolerance that the product counts on.
    least = np.complex128 if options.has_tolerance else np.complex64
    if c is not None:
        c = as_chunks(c)
        c = c.astype(np.result_type(np.complex64, c.dtype if is_complex(c) else product_dtype(c)))
        if beta.imag:
            c, beta = _rotated(c, beta / abs(beta), least), abs(beta)
    options = replace(options, alpha=alpha, beta=beta.real)
    result = _interleaved(a, b, c, options.checked(), multiply)
    return result if phase == 1 else _rotated(result, phase, least)


def _rotated(x: da.Array, phase: complex, least: Any) -> Any:
    return x.astype(np.result_type(x.dtype, least)) * phase


def _interleaved(a: Any, b: Any, c: Any, options: ProductOptions, multiply: MatrixProduct) -> Any:
    """The product for real α and β."""
    if is_complex(b):
        if is_complex(a):
            a, b = _split(a, _side_by_side, 1, 2), _split(b, _with_rotated_rows, 2, 2)
        else:
            b = _split(b, _side_by_side, 1, 2)
        c = None if c is None else _split(c, _side_by_side, 1, 2)
        return _joined(multiply(a, b, c, options), -1)
    if is_complex(a):
        a, c = (None if x is None else _split(x, _in_alternate_rows, 2, 1) for x in (a, c))
        return _joined(multiply(a, b, c, options), -2)
    real = multiply(a, b, None if c is None else c.real, options)
    dtype = np.result_type(real.dtype, np.complex64)
    if c is None or not options.beta:
        return real.astype(dtype)
    imag = c.imag.astype(np.float64) * options.beta
    return da.core.elemwise(_from_parts, real, imag, dtype=dtype)


def _split(x: Any, split: Callable[[Any], Any], rows: int, cols: int) -> Any:
    """The real array in which `split` makes each entry of `x` `rows` by `cols` entries."""
    x = as_chunks(x)
    grown = (
        tuple(n * f for n in axis) for axis, f in zip(x.chunks[-2:], (rows, cols), strict=True)
    )
    meta = np.empty((0,) * x.ndim, np.finfo(x.dtype).dtype)
    return x.map_blocks(split, chunks=(*x.chunks[:-2], *grown), meta=meta)


def _side_by_side(chunk: Any) -> Any:
    z = np.ascontiguousarray(chunk_values(chunk))
    return z.astype(z.dtype.newbyteorder("="), copy=False).view(np.finfo(z.dtype).dtype)


def _in_alternate_rows(chunk: Any) -> Any:
    z = chunk_values(chunk)
    return np.stack([z.real, z.imag], -2).reshape(*z.shape[:-2], 2 * z.shape[-2], z.shape[-1])


def _with_rotated_rows(chunk: Any) -> Any:
    x = _side_by_side(chunk)
    rows = np.empty((*x.shape[:-2], 2 * x.shape[-2], x.shape[-1]), x.dtype)
    rows[..., 0::2, :] = x
    # Multiplying by 1j would turn inf into NaN.
    np.negative(x[..., 1::2], out=rows[..., 1::2, 0::2])
    rows[..., 1::2, 1::2] = x[..., 0::2]
    return rows


def _joined(x: da.Array, axis: int) -> da.Array:
    """The complex array whose parts alternate along `axis` of `x`."""
    chunks = list(x.chunks)
    if any(n % 2 for n in chunks[axis]):  # The product chose tiles that part an entry.
        x = x.rechunk({x.ndim + axis: max(chunks[axis]) // 2 * 2 + 2})
        chunks = list(x.chunks)
    chunks[axis] = tuple(n // 2 for n in chunks[axis])
    meta = np.empty((0,) * x.ndim, np.result_type(x.dtype, np.complex64))
    return x.map_blocks(_join, axis, chunks=tuple(chunks), meta=meta)  # type: ignore[no-any-return]


def _join(x: Any, axis: int) -> Any:
    if axis == -1:
        return np.ascontiguousarray(x).view(np.result_type(x.dtype, np.complex64))
    return _from_parts(x[..., 0::2, :], x[..., 1::2, :])


def _from_parts(real: Any, imag: Any) -> Any:
    z = real.astype(np.result_type(real.dtype, np.complex64))
    z.imag = imag
    return z
