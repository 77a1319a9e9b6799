"""The derivatives of a scikit-learn kernel between two sets of points.

scikit-learn gives derivatives only within one set, and at several times the cost. Its kernels
take them by theta, which holds the logarithms of the parameters.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from scipy.spatial.distance import cdist
from sklearn.gaussian_process import kernels

from dask_gemm_mp.gaussian_process.tiling import evaluate_between

#: A block, and its derivative by each entry of theta. A number stands for a constant block.
BlockAndDerivatives = tuple[Any, list[Any]]


def differentiate(kernel: kernels.Kernel, a: Any, b: Any = None) -> BlockAndDerivatives:
    """The block of ``kernel(X)`` for the points `a` and `b`, and its derivatives.

    Without `b`, it is the diagonal block of `a`, noise included.
    """
    kind = type(kernel)  # A subclass may mean something else.
    if kind in (kernels.Sum, kernels.Product):
        first, by_first = differentiate(kernel.k1, a, b)
        second, by_second = differentiate(kernel.k2, a, b)
        if kind is kernels.Sum:
            return first + second, by_first + by_second
        return first * second, [d * second for d in by_first] + [d * first for d in by_second]
    # The next two are proportional to their parameter, so each is its own derivative by theta.
    if kind is kernels.ConstantKernel:
        value = kernel.constant_value
        return value, [] if kernel.hyperparameter_constant_value.fixed else [value]
    if kind is kernels.WhiteKernel:
        value = kernel.noise_level * np.eye(len(a)) if b is None else 0.0
        return value, [] if kernel.hyperparameter_noise_level.fixed else [value]
    if kind in (kernels.RBF, kernels.Matern):
        nu = math.inf if kind is kernels.RBF else kernel.nu
        if nu in (0.5, 1.5, 2.5, math.inf) and not kernel.hyperparameter_length_scale.fixed:
            lengths = np.ravel(kernel.length_scale)
            return _differentiate_matern(nu, lengths, a, a if b is None else b)
    return _ask_kernel(kernel, a, b)


def _ask_kernel(kernel: kernels.Kernel, a: Any, b: Any) -> BlockAndDerivatives:
    """Let the kernel differentiate itself on both sets together, and cut out the block."""
    if not kernel.n_dims:
        value = kernel(a) if b is None else evaluate_between(kernel, a, b)
        return value, []
    if b is None:
        points = a
        first_column = 0
    else:
        points = np.concatenate([a, b])
        first_column = len(a)
    block = np.s_[: len(a), first_column:]
    value, gradient = kernel(points, eval_gradient=True)
    by_parameter = np.ascontiguousarray(np.moveaxis(gradient[block], 2, 0))
    return value[block], list(by_parameter)


def _differentiate_matern(nu: float, lengths: Any, a: Any, b: Any) -> BlockAndDerivatives:
    """The Matérn kernel k(r), with r = √(2ν)·distance/length.

    The derivative by the logarithm of a length is slope = −k'(r)/r, times the part of r² that
    comes from the axes of that length.
    """
    scale = (1 if nu == math.inf else math.sqrt(2 * nu)) / lengths
    a = a * scale
    b = b * scale
    squares = cdist(a, b, "sqeuclidean")
    if nu == math.inf:
        value = slope = np.exp(-0.5 * squares)
    else:
        r = np.sqrt(squares)
        decay = np.exp(-r)
        if nu == 0.5:
            value = decay
            slope = decay / np.where(r, r, 1)  # Where r = 0, the slope is multiplied by 0.
        elif nu == 1.5:
            value = (1 + r) * decay
            slope = decay
        else:
            slope = (1 + r) * decay / 3
            value = 3 * slope + squares * decay / 3
    if len(lengths) == 1:
        return value, [squares * slope]
    return value, [np.subtract.outer(p, q) ** 2 * slope for p, q in zip(a.T, b.T, strict=True)]
