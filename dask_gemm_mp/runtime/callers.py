"""Warnings that point at the user's own line, as Python shows a warning only once for a line."""

from __future__ import annotations

import inspect
import warnings

#: The modules whose frames may lie between the user's line and a warning.
_LIBRARIES = "dask_gemm_mp.", "dask.array.", "contextlib"


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    warnings.warn(message, category, stacklevel=caller_level())


def caller_level() -> int:
    """Return the `stacklevel` of the user's line, for a warning that the caller gives."""
    frame = inspect.currentframe()
    level = 0
    while frame is not None and frame.f_globals.get("__name__", "").startswith(_LIBRARIES):
        frame = frame.f_back
        level += 1
    return level
