"""Rows that are hard to compare, and the ways in which a task can compare them."""

from contextlib import contextmanager

import numpy as np
import pytest

from dask_gemm_mp.backend.cpu import int8, int8_kernels
from dask_gemm_mp.backend.cuda import int8 as gpu_int8
from dask_gemm_mp.backend.integer_units import Kernel
from dask_gemm_mp.pairs import choice, dots, floors, rows, screen
from dask_gemm_mp.tile import devices, parallel
from dask_gemm_mp.tile.formats import INT8
from support import fake_cupy

WAYS = ("onednn", "numkong", "half range", "no kernel", "no numba", "threads", "gpu")


def hidden(rng, shape):
    """Rows whose likeness lies wholly in entries that int8 rounds to zero."""
    x = np.sign(rng.normal(size=(4, shape[1])))[rng.integers(0, 4, shape[0])] * 0.49
    x[np.arange(shape[0]), np.arange(shape[0]) % shape[1]] = 127
    return x


def one_huge_entry(rng, shape):
    x = rng.normal(size=shape)
    x[:, 0] = 3000
    return x


KINDS = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "copies": lambda rng, shape: rng.normal(size=(9, shape[1]))[rng.integers(0, 9, shape[0])],
    "unequal norms": lambda rng, s: rng.normal(size=s) * 10.0 ** rng.uniform(-8, 8, (s[0], 1)),
    "rising norms": lambda rng, s: rng.uniform(size=s) * 1.1 ** np.arange(s[0])[:, None],
    "large means": lambda rng, shape: rng.normal(size=shape) + 1e5,
    "hidden": hidden,
    "one huge entry": one_huge_entry,
    "sparse": lambda rng, s: np.eye(s[1])[rng.integers(0, s[1], s[0])] * rng.normal(size=(s[0], 1)),
    "tiny": lambda rng, shape: rng.normal(size=shape) * 1e-21,
}
INTEGER_KINDS = {
    "bool": lambda rng, shape: rng.random(shape) < 0.5,
    "genotypes": lambda rng, shape: rng.integers(0, 3, shape, np.int8),
    "int8": lambda rng, shape: rng.integers(-128, 128, shape, np.int8),
    "uint8": lambda rng, shape: rng.integers(0, 256, shape, np.uint8),
    "wide": lambda rng, shape: rng.integers(-(10**6), 10**6, shape),
    "narrow then wide": lambda rng, s: rng.integers(-3, 4, s) * (1 + np.arange(s[0])[:, None]),
}


def _half_range_gemm(a, b, out, add):
    assert abs(b.astype(int)).max() <= 64
    int8_kernels.gemm_in_float32(a, b, out, add)


def _kernels(way):
    """Give kernels whose rates make them the choice, whatever this machine's are."""
    if way == "no kernel":
        return []
    full = Kernel("full range", INT8, int8_kernels.gemm_in_float32, 9)
    if way == "half range":
        return [Kernel(way, INT8, _half_range_gemm, 20, 64), full]
    if way not in ("onednn", "numkong"):
        return [full]
    try:
        name, gemm = getattr(int8_kernels, f"load_{way}")()
    except (ImportError, OSError):
        pytest.skip(f"{way} is not installed")
    return [Kernel(name, INT8, gemm, 20, int8_kernels.find_exact_range(gemm)), full]


@contextmanager
def comparing(way, side=32, free_redoing=True):
    """Compare rows in one of the `WAYS`, in patches of `side`.

    With `free_redoing`, int8 is chosen however many pairs survive it.
    """
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(int8, "PATCH_SIDE", side)
        patch.setattr(gpu_int8, "PATCH_SIDE", side)
        kernels = _kernels(way)
        patch.setattr(int8_kernels, "_find_kernels", lambda: kernels)
        patch.setattr(dots, "_LEAST_COMPILED", 0)
        if way == "no numba":
            for module in (choice, dots, floors, rows, screen):
                patch.setattr(module, "find_loops", lambda entries: None)
        if free_redoing:
            patch.setattr(choice, "redo_cost", lambda x, y: 0)
        threads = parallel.current.set(parallel.Threads(3 if way == "threads" else 1))
        device = devices.current.set("gpu" if way == "gpu" else "cpu")
        try:
            if way == "gpu":
                with fake_cupy.installed():
                    yield
            else:
                yield
        finally:
            parallel.current.reset(threads)
            devices.current.reset(device)


def full_product(x, y, metric):
    """Give all values in the widest float, and the size that their rounding is relative to."""
    x, y = (v.astype(np.longdouble) for v in (x, y))
    if metric == "correlation":
        for _ in range(2):
            x, y = (v - v.mean(1, keepdims=True) for v in (x, y))
    sizes = np.outer(*(np.sqrt((v * v).sum(1)) for v in (x, y)))
    return (x @ y.T, sizes) if metric == "dot" else (x @ y.T / sizes, np.ones_like(sizes))
