"""The methods by which a tile product can run. Each file here lists its own in ``METHODS``.

Plans hold methods as ``uint8`` codes, which index `METHODS` and the tables below it. These are not
the codes of formats; `IN_FORMAT` translates.
"""

from __future__ import annotations

import importlib
import pkgutil

import numpy as np

from dask_gemm_mp.backend.method import Method
from dask_gemm_mp.backend.methods.dense import DENSE
from dask_gemm_mp.backend.methods.factors import FACTORS
from dask_gemm_mp.backend.methods.integers import INT8_TILES
from dask_gemm_mp.backend.methods.zeros import NAN_CHECK, SKIP
from dask_gemm_mp.tile.formats import FORMATS, INT8, ZERO, Codes


def _collect_methods() -> tuple[Method, ...]:
    """Gather the methods of all files here, and number them."""
    methods: list[Method] = []
    for file in pkgutil.iter_modules(__path__):
        methods += importlib.import_module(f"{__name__}.{file.name}").METHODS
    methods.sort(key=lambda method: (method is not SKIP, method.digits))
    for code, method in enumerate(methods):
        method.code = code
    return tuple(methods)


#: They run from the least accurate to the most. SKIP is first, so code 0 means that nothing runs.
METHODS = _collect_methods()

#: The method that multiplies in a format; SKIP for ZERO.
in_format = {ZERO: SKIP, INT8: INT8_TILES, **DENSE}.__getitem__
#: For each format code, the code of the method that multiplies in it.
IN_FORMAT: Codes = np.array([in_format(f).code for f in FORMATS], np.uint8)
#: For each method code, the code of its format.
FORMAT_OF: Codes = np.array([m.format.code for m in METHODS], np.uint8)
#: For each method code, the code of the format of its sums: zero, float32 or float64.
SUM_FORMAT_OF: Codes = np.array([m.sum_format.code for m in METHODS], np.uint8)
#: For each method code, whether ``tol`` checks it.
IS_CHECKED = np.array([m.checked for m in METHODS])


def methods_in(codes: Codes) -> list[Method]:
    """The methods other than SKIP that occur in `codes`, the most accurate first."""
    return [method for method in reversed(METHODS[1:]) if (codes == method.code).any()]
