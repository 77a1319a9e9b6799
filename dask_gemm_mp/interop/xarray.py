"""Bringing `xarray.dot` to our product. It calls opt_einsum, which needs one patch for that.

opt_einsum picks its backend by the package of the first operand's type alone, and gives options
such as ``tol`` to every step. Neither has a hook. So we replace its loop over the steps, and leave
to that loop all contractions that neither have a `MixedArray` nor name our backend.
"""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from typing import Any

import dask.array as da
import numpy as np

from dask_gemm_mp.array.mixed import MixedArray
from dask_gemm_mp.array.numpy_dispatch import as_dask
from dask_gemm_mp.interop.einsum import einsum
from dask_gemm_mp.interop.numpy_functions import numpy_einsum

#: The options that opt_einsum passes on for NumPy's `einsum`.
_NUMPY_OPTIONS = {"casting", "dtype", "order", "out"}

_contract: Any = importlib.import_module("opt_einsum.contract")
_their_loop = _contract._core_contract


def _contract_steps(
    operands: Sequence[Any], steps: Sequence[Any], backend: str = "auto", **options: Any
) -> Any:
    if options.pop("evaluate_constants", False):
        return _their_loop(operands, steps, backend, evaluate_constants=True, **options)
    chosen = _contract.parse_backend(operands, backend)
    has_matrix = any(isinstance(x, MixedArray) for x in operands)
    is_ours = chosen == "dask_gemm_mp" or (chosen == "dask" and has_matrix)
    if not is_ours:
        return _their_loop(operands, steps, backend, **options)
    if options.get("out") is None:
        options.pop("out", None)
    equation = _equation_of(steps, len(operands))
    if options.keys() - _NUMPY_OPTIONS:
        path = [step[0] for step in steps]
        return as_dask(einsum(equation, *operands, optimize=path, **options))
    result = numpy_einsum(equation, *operands, **options)
    if result is NotImplemented:
        return np.einsum(equation, *as_dask(list(operands)), **options)
    return result


def _equation_of(steps: Sequence[Any], count: int) -> str:
    """Recover the equation that opt_einsum has split into `steps`, for `count` operands."""
    subscripts = [""] * count
    output = ""
    # A step takes its operands out of this list, and appends its result, here as None.
    waiting: list[int | None] = list(range(count))
    for positions, _, equation, *_ in steps:
        inputs, output = equation.split("->")
        for position, own in zip(positions, inputs.split(","), strict=True):
            if (number := waiting.pop(position)) is not None:
                subscripts[number] = own
        waiting.append(None)
    return ",".join(subscripts) + "->" + output


_contract._core_contract = _contract_steps
# opt_einsum remembers a backend for each type, and `MixedArray` compares equal to Dask's array. So
# Dask's must come first, or plain dask arrays would come to us too.
_contract.infer_backend(da.empty(0))
