"""Asking CuPy for its GPUs. This also runs as a script, and so imports nothing of the package."""

from __future__ import annotations

import importlib
import json
from typing import Any

#: The statuses of CUDA and HIP on a machine without GPUs: a stub library, no driver, no device.
_NO_GPU = (34, 35, 100)


def probe() -> dict[str, Any]:
    """Return the fields of `gpus.Gpus`. This starts the runtime, but makes a context on no GPU."""
    try:
        runtime = importlib.import_module("cupy.cuda.runtime")
        ordinals = range(runtime.getDeviceCount())
        sizes = [runtime.getDeviceProperties(n)["totalGlobalMem"] for n in ordinals]
    except Exception as error:
        # CuPy wraps a failed import in a page of advice.
        reason = f"CuPy failed ({error.__cause__ or error!r})"
        broken = getattr(error, "status", None) not in _NO_GPU
        return {"count": 0, "reason": reason, "broken": broken}
    return {"count": len(sizes), "amd": bool(runtime.is_hip), "memory": min(sizes, default=0)}


if __name__ == "__main__":
    print(json.dumps(probe()))
