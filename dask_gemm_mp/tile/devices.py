"""Which array library holds an array, and moving arrays between host and GPU.

CuPy is imported on first use only, so that clients and schedulers need not have it.
"""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
from numpy.typing import NDArray

#: A NumPy or CuPy array. CuPy has no types, so NumPy's stand for both.
Array = NDArray[Any]
#: NumPy arrays of float64 and of bool, which are always on the host.
Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]

#: The device of the running task: "cpu" or "gpu".
current: ContextVar[str] = ContextVar("dask_gemm_mp_device", default="cpu")

#: The ordinal of the GPU that this process was given, of several that it can see.
_own_gpu: int | None = None


@functools.cache
def gpu_available() -> bool:
    """Whether this process has CuPy and a GPU."""
    try:
        return bool(importlib.import_module("cupy").cuda.runtime.getDeviceCount())
    except (ImportError, RuntimeError):
        return False


def assign_gpu(ordinal: int) -> None:
    """Use the GPU `ordinal` for this thread, and for all of our work in this process."""
    global _own_gpu
    _own_gpu = ordinal
    use_own_gpu()


def use_own_gpu() -> None:
    """Move this thread to the GPU of `assign_gpu`, if there is one. Threads start on GPU 0."""
    if _own_gpu is not None:
        library("gpu").cuda.Device(_own_gpu).use()


def current_gpu() -> int:
    """The ordinal of this thread's GPU."""
    return int(library("gpu").cuda.runtime.getDevice())


@contextmanager
def using_gpu(ordinal: int | None = None) -> Iterator[None]:
    """Work on a GPU, by default the process's own, and wait for that work at the end.

    Other threads, on other streams, can then read the results and reuse the memory.
    """
    # This is never undone, as a return to GPU 0 would make a context there, which takes memory.
    use_own_gpu()
    with library("gpu").cuda.Device(ordinal):
        try:
            yield
        finally:
            synchronize()


def is_column_major(array: Array) -> bool:
    """Whether `array` is a matrix that runs down its columns in memory, as a transpose does."""
    return bool(array.ndim == 2 and array.strides[0] < array.strides[1])


def device_of(array: object) -> str:
    """Return "gpu" for a CuPy array, and else "cpu". This never imports CuPy."""
    cupy = sys.modules.get("cupy")
    return "gpu" if cupy is not None and isinstance(array, cupy.ndarray) else "cpu"


def address_of(array: Any) -> int:
    """Return the address of a CuPy array's first entry, in its GPU's memory."""
    address: int = array.data.ptr
    return address


def gpu_of(array: Any) -> int:
    """Return the ordinal of the GPU that holds a CuPy array."""
    ordinal: int = array.device.id
    return ordinal


def library(device: str | None = None) -> Any:
    """Return NumPy or CuPy, for `device` or else for the running task."""
    return importlib.import_module("cupy") if (device or current.get()) == "gpu" else np


def library_of(array: Array) -> Any:
    """Return NumPy or CuPy, whichever holds `array`."""
    return np if type(array) is np.ndarray else library(device_of(array))


def move(array: Array, device: str | None = None) -> Array:
    """Return `array` on `device`, or else on the running task's. It is not copied if it is there.

    Where there are several GPUs, "gpu" means this thread's.
    """
    device = device or current.get()
    if device_of(array) == device:
        return array if device == "cpu" else _upload(array)
    if is_column_major(array):  # CuPy would download it in row-major order.
        return move(array.T, device).T
    return _upload(array) if device == "gpu" else _download(array)


def _upload(array: Array) -> Array:
    """Return `array` on this thread's GPU. It may come from the host or from another GPU."""
    on_gpu: Array = library("gpu").asarray(array)
    return on_gpu


def _download(array: Any) -> Array:
    """Copy a CuPy array to the host, from whichever GPU holds it. This waits for the copy."""
    with array.device:
        on_host: Array = array.get()
    return on_host


def synchronize() -> None:
    """Wait for the work that this thread has queued on the GPU."""
    library("gpu").cuda.get_current_stream().synchronize()


def scalar(value: Any) -> Any:
    """Return the Python number in a 0-d NumPy or CuPy array, and anything else as it is."""
    is_array = isinstance(value, np.ndarray | np.generic) or device_of(value) == "gpu"
    return value.item() if is_array and value.ndim == 0 else value


@functools.cache
def _copy_stream(ordinal: int) -> Any:
    """Make one stream for each GPU, as a stream belongs to the GPU on which it was made."""
    return library("gpu").cuda.Stream(non_blocking=True)


@contextmanager
def on_copy_stream() -> Iterator[None]:
    """Queue GPU work on a stream that does not wait for running tasks, and finish it.

    It may read the results of finished tasks, as each task waits for its own work.
    """
    use_own_gpu()
    with _copy_stream(current_gpu()):
        try:
            yield
        finally:
            synchronize()
