"""Making ``H @ A`` a lazy product, for SciPy's sparse H and a `MixedArray` A.

SciPy hands over to ``__rmatmul__`` only if the other operand cannot become a NumPy array, and it
has no hook by which an array could ask for more. So it would compute all of A on the client.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import scipy.sparse

from dask_gemm_mp.array.mixed import MixedArray


def _leave_to_mixed_arrays(matmul: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    @functools.wraps(matmul)
    def wrapper(self: Any, other: Any) -> Any:
        return NotImplemented if isinstance(other, MixedArray) else matmul(self, other)

    return wrapper


for _kind in (*scipy.sparse.sparray.__subclasses__(), *scipy.sparse.spmatrix.__subclasses__()):
    _kind.__matmul__ = _leave_to_mixed_arrays(_kind.__matmul__)
