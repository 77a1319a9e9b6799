"""Checks against the real CuPy and dask-cuda. Each runs in a process of its own, with no GPU."""

import ctypes
import importlib
import inspect
import re
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import numpy as np

import dask_gemm_mp as mp
from dask_gemm_mp.backend import cuda
from dask_gemm_mp.launch import gpu_probe
from dask_gemm_mp.launch.cluster import ClusterOptions
from dask_gemm_mp.launch.local import local_arguments
from dask_gemm_mp.matrix.block_tasks import assemble
from dask_gemm_mp.runtime import workers
from dask_gemm_mp.tile import devices, formats, gpu
from support import ALL_SIX, fake_cupy
from support.fake_cupy import arrays, batches, blas, raw, routines


def parameters(func):
    """Its parameters' names. Cython leaves a compiled function's in its docstring."""
    with suppress(TypeError, ValueError):
        names = list(inspect.signature(func).parameters)
        if names != ["args", "kwargs"]:
            return names
    listed = re.search(r"\((.*)\)", func.__doc__.partition("\n")[0])[1]
    words = (re.findall(r"\w+", re.split("[=:]", part)[0]) for part in listed.split(","))
    return [found[-1] for found in words if found]


def check_signature(ours, theirs):
    names = parameters(theirs)
    for position, (name, parameter) in enumerate(inspect.signature(ours).parameters.items()):
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            assert names[position] == name, (theirs, name, names)
        elif parameter.kind is parameter.KEYWORD_ONLY:
            assert name in names, (theirs, name, names)


def public(namespace):
    return {name: value for name, value in vars(namespace).items() if not name.startswith("_")}


def cupy_has_all_that_the_double_has():
    import cupy

    for name, func in routines.PUBLIC.items():
        check_signature(func, getattr(cupy, name))
    check_signature(routines.default_rng, cupy.random.default_rng)
    for name, member in public(arrays.ndarray).items():
        theirs = getattr(cupy.ndarray, name)
        if inspect.isfunction(member):
            check_signature(member, theirs)
    double = fake_cupy.build(fake_cupy.Gpu(b"", "90", False))
    assert public(double.cuda).keys() - {"cublas", "cusolver"} <= set(dir(cupy.cuda))
    assert public(double.cuda.runtime).keys() <= set(dir(cupy.cuda.runtime))
    assert cupy.cuda.runtime.cudaDevAttrSingleToDoublePrecisionPerfRatio == 87
    assert "non_blocking" in parameters(cupy.cuda.Stream.__init__)
    check_signature(double.cuda.get_elapsed_time, cupy.cuda.get_elapsed_time)
    check_signature(double.cuda.Event.record, cupy.cuda.Event.record)
    assert public(arrays.Device).keys() | {"id", "__enter__"} <= set(dir(cupy.cuda.Device))
    check_signature(double.cuda.runtime.deviceGetPCIBusId, cupy.cuda.runtime.deviceGetPCIBusId)
    assert not gpu_probe.probe().get("broken")  # A machine without a driver just has no GPU.
    assert issubclass(cupy.cuda.memory.OutOfMemoryError, MemoryError)
    assert devices.gpu_available() in (True, False)  # A missing driver must not raise.


def cublas_takes_our_arguments():
    import cupy

    # By its full name the binding imports without cuBLAS itself, which is a large download.
    cublas = importlib.import_module("cupy_backends.cuda.libs.cublas")
    assert "'cublas'" in inspect.getsource(cupy.cuda.__getattr__)
    for name, ours in public(blas).items():
        if name.startswith("CUBLAS_"):
            assert getattr(cublas, name) == ours, name
        elif inspect.isfunction(ours) and ours.__module__ == blas.__name__:
            assert parameters(ours) == parameters(getattr(cublas, name)), name
    for name, ours in batches.FUNCTIONS.items():
        assert parameters(ours) == parameters(getattr(cublas, name)), name
    types = {"fp64": "64F", "fp32": "32F", "fp16": "16F", "bf16": "16BF", "int8": "8I"}
    for fmt, name in types.items():
        theirs = getattr(cupy.cuda.runtime, f"CUDA_R_{name}")
        assert cuda.blas.DATA_TYPES[formats.parse_format(fmt)] == theirs, name


def nvrtc_compiles_our_kernels():
    import cupy
    from cupy.cuda.compiler import _NVRTCProgram  # Its public callers ask for the current device.

    # CuPy looks for NVRTC only in site-packages, and .venv/oldest is not that.
    for path in Path(cupy.__file__).parents[1].glob("nvidia/*/lib/libnvrtc.so.*"):
        ctypes.CDLL(str(path))
    check_signature(raw.RawKernel, cupy.RawKernel)
    assert "__call__(self, grid, block, args" in cupy.RawKernel.__call__.__doc__

    def compiled(method, target):
        # CuPy adds the first two options to ours.
        options = "-ftz=true", "--device-as-default-execution-space", *gpu.options(False), target
        return _NVRTCProgram(gpu.source(), method=method).compile(options)[0]

    ptx = compiled("ptx", "-arch=compute_80").decode()
    assert set(re.findall(r"\.entry (\w+)", ptx)) == set(raw.kernels_in(gpu.source()))
    # The host's run stands for the GPU's only if nothing is flushed, fused or shared by threads.
    assert not re.findall(r"\.ftz|\.f32|fma\.|(?:add|mul)\.f64|\.shared|shfl|bar\.", ptx)
    assert set(re.findall(r"(?:atom|red)\.\S*?(\w+\.\w+)\s", ptx)) == {"max.u64", "min.u64"}
    # The sums of all vectors stay in registers.
    (multiplying,) = (part for part in ptx.split(".entry ") if part.startswith("multiply_vectors"))
    assert ".local" not in multiplying
    assert compiled("cubin", "-arch=sm_90")


def dask_cuda_spills_blocks():
    from dask_cuda.device_host_file import DeviceHostFile
    from dask_cuda.plugins import PreImport

    def values(block):
        return assemble([block], (16, 16), np.float64)

    with fake_cupy.installed(), tempfile.TemporaryDirectory() as folder:
        state = SimpleNamespace(total_resources={})
        assert workers.claim_gpu(SimpleNamespace(plugins={"p": PreImport(None)}, state=state))
        matrices = (mp.standard_normal((16, 16), 8, ALL_SIX, seed=n) for n in range(4))
        blocks = [block for m in matrices for block in dict(m.persist().expr.hlg).values()]
        size = max(block.nbytes for block in blocks) + 100
        data = DeviceHostFile(folder, device_memory_limit=size, memory_limit=size)
        for key, block in enumerate(blocks):
            data[key] = block.on("gpu")
        assert all(map(len, (data.device, data.host, data.disk)))
        for key, block in enumerate(blocks):
            assert data[key].device == "gpu"
            assert key in data.device
            np.testing.assert_array_equal(values(data[key]), values(block))
        data["cpu"] = blocks[0]
        assert "cpu" not in data.device_keys
        assert data["cpu"].device == "cpu"


def dask_cuda_takes_our_arguments():
    from dask_cuda import LocalCUDACluster
    from distributed import LocalCluster, Worker

    options = ClusterOptions(1, 1, "1GB", "gpu", "lo", "127.0.0.1:0", {})
    # Each of these passes the keywords that it does not know on to the next.
    known = {n for c in (LocalCUDACluster, LocalCluster, Worker) for n in parameters(c.__init__)}
    own = {"n_workers", "threads_per_worker", "device_memory_limit"}
    assert own <= set(parameters(LocalCUDACluster.__init__))
    assert {*local_arguments(options), "resources"} <= known


if __name__ == "__main__":
    globals()[sys.argv[1]]()
