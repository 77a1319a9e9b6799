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
    """Return αAB + βC as p·(|α|AB + (β/p)·C), where p is α's phase and so changes no norm."""
    alpha = complex(options.alpha)
    beta = complex(options.beta)
    for name, value in (("alpha", alpha), ("beta", beta)):
        if value.imag and not cmath.isfinite(value):
            raise ValueError(f"a complex {name} must be finite, not {value}")
    phase: complex = 1.0
    real_alpha = alpha.real
    if alpha.imag:
        real_alpha = abs(alpha)
        phase = alpha / real_alpha
        beta /= phase
    # Rounding a rotated array to complex64 would spend tolerance that the product counts on.
    least = np.complex128 if options.has_tolerance else np.complex64
    if c is not None:
        c = as_chunks(c)
        exact_dtype = c.dtype if is_complex(c) else product_dtype(c)
        c = c.astype(np.result_type(np.complex64, exact_dtype))
        if beta.imag:
            c = _rotate(c, beta / abs(beta), least)
            beta = abs(beta)
    options = replace(options, alpha=real_alpha, beta=beta.real)
    result = _multiply_interleaved(a, b, c, options.checked(), multiply)
    return result if phase == 1 else _rotate(result, phase, least)


def _rotate(x: da.Array, phase: complex, least: Any) -> Any:
    return x.astype(np.result_type(x.dtype, least)) * phase


def _multiply_interleaved(
    a: Any, b: Any, c: Any, options: ProductOptions, multiply: MatrixProduct
) -> Any:
    """Return αAB + βC for real α and β, where C is complex or None."""
    if is_complex(b):
        if is_complex(a):
            a = _split(a, _side_by_side, rows=1, cols=2)
            b = _split(b, _with_rotated_rows, rows=2, cols=2)
        else:
            b = _split(b, _side_by_side, rows=1, cols=2)
        if c is not None:
            c = _split(c, _side_by_side, rows=1, cols=2)
        return _join_parts(multiply(a, b, c, options), axis=-1)
    if is_complex(a):
        # A real B acts on the real and the imaginary part of each row of A separately.
        a = _split(a, _in_alternate_rows, rows=2, cols=1)
        if c is not None:
            c = _split(c, _in_alternate_rows, rows=2, cols=1)
        return _join_parts(multiply(a, b, c, options), axis=-2)
    # AB is real, so only C gives the result an imaginary part.
    real = multiply(a, b, None if c is None else c.real, options)
    dtype = np.result_type(real.dtype, np.complex64)
    if c is None or not options.beta:
        return real.astype(dtype)
    imag = c.imag.astype(np.float64) * options.beta
    return da.core.elemwise(_from_parts, real, imag, dtype=dtype)


def _split(x: Any, split: Callable[[Any], Any], rows: int, cols: int) -> Any:
    """Return the real array in which `split` has turned each entry of `x` into `rows` × `cols`."""
    x = as_chunks(x)
    heights = tuple(rows * n for n in x.chunks[-2])
    widths = tuple(cols * n for n in x.chunks[-1])
    meta = np.empty((0,) * x.ndim, np.finfo(x.dtype).dtype)
    return x.map_blocks(split, chunks=(*x.chunks[:-2], heights, widths), meta=meta)


def _side_by_side(chunk: Any) -> Any:
    z = np.ascontiguousarray(chunk_values(chunk))
    return z.astype(z.dtype.newbyteorder("="), copy=False).view(np.finfo(z.dtype).dtype)


def _in_alternate_rows(chunk: Any) -> Any:
    z = chunk_values(chunk)
    return np.stack([z.real, z.imag], -2).reshape(*z.shape[:-2], 2 * z.shape[-2], z.shape[-1])


def _with_rotated_rows(chunk: Any) -> Any:
    """Return the rows b and i·b for each row b, with the parts of an entry side by side."""
    x = _side_by_side(chunk)
    rows = np.empty((*x.shape[:-2], 2 * x.shape[-2], x.shape[-1]), x.dtype)
    rows[..., 0::2, :] = x
    # Multiplying by 1j would turn inf into NaN.
    np.negative(x[..., 1::2], out=rows[..., 1::2, 0::2])
    rows[..., 1::2, 1::2] = x[..., 0::2]
    return rows


def _join_parts(x: da.Array, axis: int) -> da.Array:
    """Return the complex array whose parts alternate along `axis` of `x`."""
    chunks = list(x.chunks)
    if any(n % 2 for n in chunks[axis]):  # The product chose tiles that cut an entry in two.
        x = x.rechunk({x.ndim + axis: max(chunks[axis]) // 2 * 2 + 2})
        chunks = list(x.chunks)
    chunks[axis] = tuple(n // 2 for n in chunks[axis])
    meta = np.empty((0,) * x.ndim, np.result_type(x.dtype, np.complex64))
    return x.map_blocks(_join_chunk, axis, chunks=tuple(chunks), meta=meta)  # type: ignore[no-any-return]


def _join_chunk(x: Any, axis: int) -> Any:
    if axis == -1:
        return np.ascontiguousarray(x).view(np.result_type(x.dtype, np.complex64))
    return _from_parts(x[..., 0::2, :], x[..., 1::2, :])


def _from_parts(real: Any, imag: Any) -> Any:
    z = real.astype(np.result_type(real.dtype, np.complex64))
    z.imag = imag
    return z
