"""RawKernel, which compiles the CUDA source for the host and runs its threads one by one.

That suits kernels whose threads never wait for each other, and whose arguments are all arrays.
"""

import ctypes
import functools
import hashlib
import math
import os
import re
import subprocess
import tempfile
from pathlib import Path

from support.fake_cupy.arrays import ndarray
from support.fake_cupy.hardware import Gpu

_CACHE = Path(__file__).with_name("__pycache__")
_PRELUDE = """
#include <math.h>
#include <string.h>
#define __device__
#define __global__
struct Dim { unsigned x, y, z; };
static thread_local Dim gridDim, blockDim, blockIdx, threadIdx;
typedef unsigned long long Word;
static long long __double_as_longlong(double x) { long long n; memcpy(&n, &x, 8); return n; }
static double __longlong_as_double(long long n) { double x; memcpy(&x, &n, 8); return x; }
static void atomicMax(Word* at, Word x) { if (x > *at) *at = x; }
static void atomicMin(Word* at, Word x) { if (x < *at) *at = x; }

// A GPU promises no order, so this is not the one that a loop would take.
#define EACH(index, size) \\
    for (index.z = size.z; index.z--;) \\
    for (index.y = size.y; index.y--;) \\
    for (index.x = size.x; index.x--;)
template <typename... Pointers>
static void run(void (*kernel)(Pointers...), const Dim* sizes, Pointers... arguments) {
    gridDim = sizes[0], blockDim = sizes[1];
    EACH(blockIdx, gridDim) EACH(threadIdx, blockDim) kernel(arguments...);
}
"""


def kernels_in(code):
    """The parameters of each kernel in `code`, by its name."""
    found = re.findall(r'extern "C" __global__ void (\w+)\(([^)]*)\)', code)
    return {name: parameters.split(",") for name, parameters in found}


@functools.cache
def _library(code):
    text = _PRELUDE + code
    for name, parameters in kernels_in(code).items():
        names = ", ".join(parameter.split()[-1] for parameter in parameters)
        text += f'extern "C" void launch_{name}(const Dim* sizes, {",".join(parameters)})'
        text += f"{{ run({name}, sizes, {names}); }}\n"
    path = _CACHE / f"kernels-{hashlib.sha256(text.encode()).hexdigest()[:16]}.so"
    if not path.exists():
        _CACHE.mkdir(exist_ok=True)
        # Several processes may build at once, and none must load a half-written file.
        with tempfile.TemporaryDirectory(dir=_CACHE) as folder:
            flags = "-O2", "-ffp-contract=off", "-fno-strict-aliasing", "-shared", "-fPIC"
            command = [os.environ.get("CXX", "c++"), *flags, "-xc++", "-", "-o", f"{folder}/new"]
            subprocess.run(command, input=text, text=True, check=True)
            os.replace(f"{folder}/new", path)
    return ctypes.CDLL(str(path))


class RawKernel:
    def __init__(self, code, name, options=()):
        allowed = "-ffp-contract=off" if Gpu.current.is_hip else "--fmad=false"
        if options != (allowed,):
            raise ValueError(f"the double compiles as with {allowed}, and not with {options}")
        self._launch = getattr(_library(code), f"launch_{name}")
        self._name = name
        self._count = len(kernels_in(code)[name])

    def __call__(self, grid, block, args):
        grid, block = ((*sizes, 1, 1)[:3] for sizes in (grid, block))
        if min(*grid, *block) < 1 or max(grid[1:]) > 65535 or math.prod(block) > 1024:
            raise RuntimeError("CUDA_ERROR_INVALID_VALUE")
        if len(args) != self._count or not all(isinstance(x, ndarray) for x in args):
            raise TypeError(f"expected {self._count} arrays on the device")
        Gpu.current.launched()
        Gpu.current.threads[self._name].append(math.prod(grid) * math.prod(block))
        pointers = (ctypes.c_void_p(x.data.ptr) for x in args)
        self._launch((ctypes.c_uint * 6)(*grid, *block), *pointers)


def extend(cupy, gpu):
    cupy.RawKernel = RawKernel
