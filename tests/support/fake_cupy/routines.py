"""The double's functions. Each takes no more arguments than CuPy's does."""

from types import SimpleNamespace

import numpy as np

from support.fake_cupy.arrays import cast, checked, elementwise, flushed, ndarray, unwrap
from support.fake_cupy.hardware import Gpu

PUBLIC = {}


def _public(func):
    PUBLIC[func.__name__] = func
    return func


def _ufunc(ufunc):
    def call(*inputs, out=None, casting="same_kind", dtype=None):
        return elementwise(ufunc, inputs, out, casting, dtype)

    return call


for _name in (
    "abs",
    "add",
    "bitwise_and",
    "exp",
    "isfinite",
    "isinf",
    "isnan",
    "less",
    "matmul",
    "multiply",
    "right_shift",
    "rint",
    "signbit",
    "sqrt",
):
    PUBLIC[_name] = _ufunc(getattr(np, _name))


def _dirty(memory):
    """New device memory holds anything. All ones is NaN, which shows if it is ever read."""
    memory.ravel("K").view(np.uint8)[...] = 255
    return ndarray(memory)


@_public
def asarray(a):
    if isinstance(a, ndarray):
        return a if a.device.id == Gpu.current.thread.device else a.copy("K")
    memory = np.array(a, order="K")
    Gpu.current.copied(Gpu.current.uploads, memory.nbytes)
    return ndarray(memory)


@_public
def ascontiguousarray(a, dtype=None):
    if dtype is not None and a.dtype != dtype:
        return a.astype(dtype, "C")
    return a if unwrap(a).flags.c_contiguous else a.copy()


@_public
def empty(shape, dtype=float):
    return _dirty(np.empty(shape, checked(dtype)))


@_public
def empty_like(prototype, dtype=None):
    return _dirty(np.empty_like(unwrap(prototype), dtype))


@_public
def zeros(shape, dtype=float):
    Gpu.current.launched()
    return ndarray(np.zeros(shape, checked(dtype)))


@_public
def tri(N, M=None, k=0, dtype=float):
    return ndarray(np.tri(N, M, k, dtype))


@_public
def copyto(dst, src, casting="same_kind", where=None):
    Gpu.current.launched()
    source = np.asarray(unwrap(src))
    np.empty(0, source.dtype).astype(dst.dtype, casting=casting)
    mask = True if where is None else unwrap(where)
    np.copyto(unwrap(dst), cast(source, dst.dtype), where=mask)


@_public
def where(condition, x=None, y=None):
    Gpu.current.launched()
    return ndarray(np.where(unwrap(condition), unwrap(x), unwrap(y)))


@_public
def flatnonzero(a):
    Gpu.current.waited()  # The host must learn how many there are.
    return ndarray(np.flatnonzero(flushed(unwrap(a))))


@_public
def clip(a, a_min, a_max):
    return ndarray(np.clip(flushed(unwrap(a)), unwrap(a_min), unwrap(a_max)))


@_public
def searchsorted(a, v, side="left"):
    return ndarray(np.searchsorted(flushed(unwrap(a)), flushed(unwrap(v)), side))


@_public
def stack(tup, axis=0):
    return ndarray(np.stack([unwrap(x) for x in tup], axis))


@_public
def concatenate(tup, axis=0, out=None, *, dtype=None):
    if out is not None:
        np.concatenate([unwrap(x) for x in tup], axis, unwrap(out))
        return out
    return ndarray(np.concatenate([unwrap(x) for x in tup], axis, dtype=dtype))


@_public
def einsum(*operands):
    Gpu.current.launched()
    return ndarray(np.einsum(operands[0], *map(unwrap, operands[1:])))


@_public
def fill_diagonal(a, val):
    Gpu.current.launched()
    np.fill_diagonal(unwrap(a), cast(unwrap(val), a.dtype))


def default_rng(seed=None):
    generator = np.random.default_rng(seed)
    return SimpleNamespace(standard_normal=lambda size: ndarray(generator.standard_normal(size)))
