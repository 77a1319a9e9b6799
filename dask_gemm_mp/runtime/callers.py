"""Answers that depend on which library asks, where that library offers no hook.

A matrix cannot simply be a `da.Array`: Dask would then skip its conversion to chunks, and use our
operators, which round to the tiles' formats.
"""

from __future__ import annotations

import sys
import warnings
from types import FrameType

import dask.array as da

#: Of the functions of dask.array that test a type, these must learn the true one. The first two
#: then convert the matrix, `from_array` then takes it, and the last refuses it as ``out=``.
_TOLD_THE_TRUTH = {"asarray", "asanyarray", "from_array", "_elemwise_normalize_out"}
_LIBRARIES = "dask_gemm_mp.", "dask.array.", "contextlib:"


def _name(frame: FrameType | None) -> str:
    """The module and the function, with a comprehension counted as the function around it."""
    if frame is None:  # The call came from C, with no Python code above it.
        return ""
    return f"{frame.f_globals.get('__name__')}:{frame.f_code.co_qualname.partition('.<')[0]}"


def asker(levels: int = 1) -> str:
    """The function that called the caller, or one that is further `levels` up."""
    frame: FrameType | None = sys._getframe(1)
    for _ in range(levels):
        frame = frame and frame.f_back
    return _name(frame)


def wants_dask_array() -> bool:
    """Whether the function that asks is one of dask.array's, which treat no other type as lazy."""
    frame = sys._getframe(1).f_back
    if not frame or not _name(frame).startswith("dask.array."):
        return False
    if not _name(frame).endswith("core:map_blocks"):
        return frame.f_code.co_name not in _TOLD_THE_TRUTH
    while frame.f_code.co_name != "map_blocks" and frame.f_back:
        frame = frame.f_back
    user, args = _name(frame.f_back), frame.f_locals["args"]
    if user.startswith("dask.array.") and not user.endswith(":Array.map_blocks"):
        return True  # Dask's own functions expect chunks.
    arrays = [x for x in args if isinstance(x, da.Array) or isinstance(type(x), OneTypeToXarray)]
    plain = [x for x in arrays if isinstance(x, da.Array)]
    if not plain or (arrays[0] is not plain[0] and len({x.chunks for x in arrays}) == 1):
        return True
    warn(
        "beside a dask array, map_blocks gives each call the whole of a MixedArray A. Pass "
        "A.to_dask() for its chunks, or dask.delayed(A) for the whole without this warning"
    )
    return False


class OneTypeToXarray(type):
    """The metaclass of our arrays, as xarray refuses chunked arrays whose types are not equal."""

    def __eq__(cls, other: object) -> bool:
        if other is cls or not (other is da.Array or isinstance(other, OneTypeToXarray)):
            return other is cls
        # Other callers must tell them apart: opt_einsum, for one, picks its backend by the type.
        return asker().endswith(":get_chunked_array_type")

    def __hash__(cls) -> int:
        return hash(da.Array)


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    warnings.warn(message, category, stacklevel=caller_level())


def caller_level() -> int:
    """The `stacklevel` of the user's line, as Python shows a warning only once for a line."""
    level = 1
    while asker(level).startswith(_LIBRARIES):
        level += 1
    return level
