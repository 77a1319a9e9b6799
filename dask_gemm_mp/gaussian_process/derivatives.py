"""The derivatives of a scikit-learn kernel between two sets of points.

The kernels give their own only within one set, at several times the cost of what is here.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from scipy.spatial.distance import cdist
from sklearn.gaussian_process import kernels

from dask_gemm_mp.gaussian_process.tiling import evaluate_between

#: A block, or a number that stands for all of its entries, and its derivative by each of theta.
Derived = tuple[Any, list[Any]]


def derived(kernel: kernels.Kernel, a: Any, b: Any = None) -> Derived:
    """The block of ``kernel(X)`` for `a` and `b`, or for `a` alone, and its derivatives."""
    kind = type(kernel)  # A subclass may mean something else.
    if kind in (kernels.Sum, kernels.Product):
        (first, by_first), (second, by_second) = derived(kernel.k1, a, b), derived(kernel.k2, a, b)
        if kind is kernels.Sum:
            return first + second, by_first + by_second
        return first * second, [d * second for d in by_first] + [d * first for d in by_second]
    if kind is kernels.ConstantKernel:
        value = kernel.constant_value
        return value, [] if kernel.hyperparameter_constant_value.fixed else [value]
    if kind is kernels.WhiteKernel:
        value = kernel.noise_level * np.eye(len(a)) if b is None else 0.0
        return value, [] if kernel.hyperparameter_noise_level.fixed else [value]
    nu = math.inf if kind is kernels.RBF else kernel.nu if kind is kernels.Matern else None
    if nu in (0.5, 1.5, 2.5, math.inf) and not kernel.hyperparameter_length_scale.fixed:
        return _matern(nu, np.ravel(kernel.length_scale), a, a if b is None else b)
    if not kernel.n_dims:
        return kernel(a) if b is None else evaluate_between(kernel, a, b), []
    value, gradient = kernel(a if b is None else np.concatenate([a, b]), eval_gradient=True)
    block = np.s_[: len(a), 0 if b is None else len(a) :]
    return value[block], list(np.ascontiguousarray(np.moveaxis(gradient[block], 2, 0)))


def _matern(nu: float, lengths: Any, a: Any, b: Any) -> Derived:
    """With r = √(2ν)·distance/length, a length's derivative is its axes' part of r² times −k'/r."""
    scale = (1 if nu == math.inf else math.sqrt(2 * nu)) / lengths
    a, b = a * scale, b * scale
    squares = cdist(a, b, "sqeuclidean")
    if nu == math.inf:
        value = slope = np.exp(-0.5 * squares)
    else:
        r = np.sqrt(squares)
        decay = np.exp(-r)
        if nu == 0.5:
            value, slope = decay, decay / np.where(r, r, 1)
        elif nu == 1.5:
            value, slope = (1 + r) * decay, decay
        else:
            slope = (1 + r) * decay / 3
            value = 3 * slope + squares * decay / 3
    if len(lengths) == 1:
        return value, [squares * slope]
    return value, [np.subtract.outer(p, q) ** 2 * slope for p, q in zip(a.T, b.T, strict=True)]
