"""A strict stand-in for CuPy, whose "device" is host memory that NumPy is not allowed to see.

Each thread has a current device and stream. An array refuses work from another device, and from
another stream until the one that made it has been waited for. Memory is counted, and runs out.

It has only what this project calls. tests/backend/cuda holds each name and signature against
the real package, so what runs here uses nothing that CuPy lacks.

A module of this package that has a function ``extend(cupy, gpu)`` adds its own part to the
stand-in. That function may return further modules to stand in for, by name.
"""

import importlib
import pkgutil
import sys
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace

from dask_gemm_mp.backend.cuda import int8
from dask_gemm_mp.tile import bits, devices
from dask_gemm_mp.tile.gpu import _kernel
from support.fake_cupy import arrays, blas, launches, routines
from support.fake_cupy.hardware import MODELS, Gpu, Queue

__all__ = ["Gpu", "build", "install", "installed"]


def build(gpu):
    """The module that stands in for ``cupy`` on the device `gpu`."""
    return _modules(gpu)["cupy"]


def _modules(gpu):
    """The stand-ins for ``cupy`` and for the packages that go with it, by name."""

    class Event:
        def record(self):
            self.time = gpu.thread.clock
            self.waits = gpu.waits

    def get_elapsed_time(start_event, end_event):
        if gpu.waits == end_event.waits:
            raise RuntimeError("cudaErrorNotReady")
        return 1000 * (end_event.time - start_event.time)

    class Stream:
        def __init__(self, *, non_blocking=False):
            self.queue = Queue(gpu.thread.device, non_blocking)

        def __enter__(self):
            if self.queue.device != gpu.thread.device:
                raise RuntimeError("This stream was created on another device")
            gpu.thread.streams.append(self.queue)

        def __exit__(self, *error):
            gpu.thread.streams.pop()

        def synchronize(self):
            gpu.waited(self.queue)

    def get_current_stream():
        stream = Stream()
        stream.queue = gpu.queue
        return stream

    cupy = ModuleType("cupy")
    cupy.__spec__ = ModuleSpec("cupy", None)
    vars(cupy).update(launches.PUBLIC, ndarray=arrays.ndarray)
    cupy.random = SimpleNamespace(default_rng=routines.default_rng)
    cupy.cuda = SimpleNamespace(
        Device=arrays.Device,
        get_cublas_handle=lambda: gpu.handle(),
        get_current_stream=get_current_stream,
        Event=Event,
        Stream=Stream,
        get_elapsed_time=get_elapsed_time,
        cublas=blas,
        runtime=SimpleNamespace(
            is_hip=gpu.is_hip,
            cudaDevAttrSingleToDoublePrecisionPerfRatio=87,
            deviceGetAttribute=lambda attrib, device: {87: gpu.single_rate}[attrib],
            deviceGetPCIBusId=lambda device: f"0000:{device + 1:02X}:00.0",
            getDevice=lambda: gpu.thread.device,
            getDeviceCount=lambda: gpu.count,
            getDeviceProperties=lambda device: {"name": gpu.name, "totalGlobalMem": gpu.memory},
        ),
    )
    modules = {"cupy": cupy, "cupy.cuda.runtime": cupy.cuda.runtime}
    for found in pkgutil.iter_modules(__path__):
        part = importlib.import_module(f"{__name__}.{found.name}")
        if hasattr(part, "extend"):
            modules.update(part.extend(cupy, gpu) or {})
    return modules


def install(model="h100", **node):
    """Make the double this process's CuPy. Workers call this through ``client.run``.

    `node` may give the `count` of devices, the `memory` of each, and their `int8_rate`.
    """
    Gpu.current = Gpu(*MODELS[model], **node)
    modules = _modules(Gpu.current)
    sys.modules.update(modules)
    _forget_device()
    int8._TIMED_SIDE = 32  # The double's clock does not depend on sizes, and the CPU is slow.
    return list(modules)


@contextmanager
def installed(model="h100", **node):
    """The double as CuPy for the length of a block. Yields its `Gpu`."""
    before = dict(sys.modules)
    timed_side = int8._TIMED_SIDE
    names = install(model, **node)
    try:
        yield Gpu.current
    finally:
        for name in names:
            del sys.modules[name]
            if name in before:
                sys.modules[name] = before[name]
        int8._TIMED_SIDE = timed_side
        _forget_device()


def _forget_device():
    devices._own_gpu = None
    for cached in (devices.gpu_available, devices._copy_stream, bits.value_table, _kernel):
        cached.cache_clear()
    int8._find_kernel.cache_clear()
