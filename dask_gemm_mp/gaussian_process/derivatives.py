"""The derivatives of a scikit-learn kernel between two sets of points.

scikit-learn gives derivatives only within one set, and at several times the cost. Its kernels
take them by theta, which holds the logarithms of the parameters.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from sklearn.gaussian_process import kernels

from dask_gemm_mp.gaussian_process.matern import Matern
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
    matern = Matern.of(kernel, a)
    if matern is not None and not kernel.hyperparameter_length_scale.fixed:
        return matern.differentiate(a, a if b is None else b)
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
