"""The CPU's int8 products: finding the libraries, testing them and timing them.

oneDNN is the fastest on x86-64, and NumKong serves the other CPUs. Float32 BLAS is always there.
"""

from __future__ import annotations

import ctypes
import functools
import importlib
import importlib.metadata
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from dask_gemm_mp.backend.cpu import blas
from dask_gemm_mp.backend.integer_units import FULL_RANGE, IntegerGemm, Kernel, is_exact
from dask_gemm_mp.backend.threads import blas_threads, cores, share_cores
from dask_gemm_mp.tile.devices import Array
from dask_gemm_mp.tile.formats import FLOAT32, FLOAT64, INT8, Format
from dask_gemm_mp.tile.memory import blas_layout, scratch, temporary

#: Without VNNI, oneDNN's sums of pairs stay within 16 bits if one operand is at most this large.
_HALF_RANGE = 64
#: Float32 holds a sum of this many products of int8 exactly: 2¹⁰·128² = 2²⁴.
_FLOAT32_DEPTH = 1024
#: NumKong does not block for the cache along k, and slows down beyond this depth.
_NUMKONG_DEPTH = 2048
#: Kernels are timed on matrices of this side. That is enough to reach their rates.
_TIMED_SIDE = 512
#: The names of the values of dnnl_cpu_isa_t that have int8 kernels of their own.
_ONEDNN_INSTRUCTIONS = {
    0x7: "AVX2",
    0xF: "AVX2 VNNI",
    0x1F: "AVX2 VNNI",
    0x27: "AVX-512",
    0x67: "AVX-512 VNNI",
    0xE7: "AVX-512 VNNI",
    0x1EF: "AVX-512 VNNI",
    0xFEF: "AMX",
    0x1FEF: "AMX",
}
#: NumKong's capabilities that have int8 kernels, the best first.
_NUMKONG_INSTRUCTIONS = {
    "sme": "SME",
    "svesdot": "SVE SDOT",
    "neonsdot": "NEON SDOT",
    "sapphireamx": "AMX",
    "icelake": "AVX-512 VNNI",
    "alder": "AVX2 VNNI",
    "haswell": "AVX2",
}

#: A library's name with its instruction set, and its product.
_Library = tuple[str, IntegerGemm]
_loading = threading.Lock()


def load_onednn() -> _Library:
    """Load the library from its wheel, which has no Python module."""
    files = importlib.metadata.files("onednn-cpu-gomp") or []
    paths = [str(file.locate()) for file in files if file.name == "libdnnl.so.3"]
    if not paths:
        raise ImportError("oneDNN's wheel lists no library")
    library = ctypes.CDLL(paths[0])
    size, pointer = ctypes.c_int64, ctypes.c_void_p
    # An operand has an address, a leading dimension and an offset.
    operand: list[Any] = [pointer, size, ctypes.c_int8]
    routine = library.dnnl_gemm_s8s8s32
    routine.argtypes = [
        *[ctypes.c_char] * 3,  # Whether to transpose A and B, and the kind of C's offset.
        *[size] * 3,  # m, n and k
        ctypes.c_float,  # α
        *operand * 2,
        ctypes.c_float,  # β
        *(pointer, size, pointer),  # C's address, leading dimension and offset.
    ]
    no_offset = ctypes.byref(ctypes.c_int32(0))

    def gemm(a: Array, b: Array, out: Array, add: bool) -> None:
        transpose_a, lda = blas_layout(a)
        transpose_b, ldb = blas_layout(b.T)
        _, ldc = blas_layout(out)
        # OpenMP's limit belongs to the calling thread. It gets as many threads as BLAS has.
        threads = library.omp_get_max_threads()
        library.omp_set_num_threads(blas_threads())
        status = routine(
            b"T" if transpose_a else b"N",
            b"T" if transpose_b else b"N",
            b"F",
            *out.shape,
            a.shape[1],
            1.0,
            *(a.ctypes.data, lda, 0),
            *(b.ctypes.data, ldb, 0),
            float(add),
            *(out.ctypes.data, ldc, no_offset),
        )
        library.omp_set_num_threads(threads)
        if status:
            raise RuntimeError(f"oneDNN's int8 product failed with status {status}")

    library.dnnl_version.restype = ctypes.POINTER(ctypes.c_int * 2)
    major, minor = library.dnnl_version().contents
    instructions = _ONEDNN_INSTRUCTIONS.get(library.dnnl_get_effective_cpu_isa(), "SSE")
    return f"oneDNN {major}.{minor}, {instructions}", gemm


def load_numkong() -> _Library:
    """Load NumKong, which wants both operands contiguous along k, and cannot add to its output."""
    numkong: Any = importlib.import_module("numkong")

    def gemm(a: Array, b: Array, out: Array, add: bool) -> None:
        a, b = (x if x.strides[1] == 1 else np.ascontiguousarray(x) for x in (a, b))
        # A new array for each product would cost page faults, where malloc returns its memory.
        product = scratch("NumKong's product", (1, out.size), np.int32).reshape(out.shape)
        if not add:
            out[...] = 0
        for start in range(0, a.shape[1], _NUMKONG_DEPTH):
            inner = slice(start, start + _NUMKONG_DEPTH)
            packed = numkong.dots_pack(b[:, inner], dtype="int8")
            numkong.dots_packed(a[:, inner], packed, out=numkong.from_dlpack(product))
            out += product

    has = numkong.get_capabilities()
    found = (name for key, name in _NUMKONG_INSTRUCTIONS.items() if has.get(key))
    return f"NumKong {numkong.__version__}, {next(found, 'no vector instructions')}", gemm


def gemm_in_float32(a: Array, b: Array, out: Array, add: bool) -> None:
    """Multiply by BLAS, in runs of inner indices that are too short for float32 to round."""
    if not add:
        out[...] = 0
    product = temporary("int8 product", out, np.float32)
    for start in range(0, a.shape[1], _FLOAT32_DEPTH):
        inner = slice(start, start + _FLOAT32_DEPTH)
        left = temporary("int8 left", a[:, inner], np.float32)
        right = temporary("int8 right", b[:, inner], np.float32)
        left[...] = a[:, inner]
        right[...] = b[:, inner]
        product[...] = 0
        blas.gemm(left, right.T, product, FLOAT32)
        np.add(out, product, out=out, dtype=np.int32, casting="unsafe")


def find_exact_range(gemm: IntegerGemm) -> int | None:
    """Give the largest magnitude of `b` for which `gemm` proves exact, if there is one."""

    def in_two_calls(a: Array, b: Array, order: Any) -> Array:
        a, b = np.asarray(a, order=order), np.asarray(b, order=order)
        out = np.ones((len(a), len(b)), np.int32)
        gemm(a[:, :-64], b[:, :-64], out, False)
        gemm(a[:, -64:], b[:, -64:], out, True)
        return out

    for largest in (FULL_RANGE, _HALF_RANGE):
        if all(is_exact(functools.partial(in_two_calls, order=x), largest) for x in "CF"):
            return largest
    return None


def _measure_rate(gemm: IntegerGemm) -> float:
    """Time `gemm` and float64 in turns. This thread's own CPU time ignores a busy machine."""
    shape = _TIMED_SIDE, _TIMED_SIDE
    small, sums = np.ones(shape, np.int8), np.zeros(shape, np.int32)
    wide, wide_sums = np.ones(shape), np.zeros(shape)

    def seconds(call: Callable[..., None], *arguments: Any) -> float:
        start = time.thread_time()
        call(*arguments)
        return max(time.thread_time() - start, 1e-9)

    times = [
        (
            seconds(blas.gemm, wide, wide, wide_sums, FLOAT64),
            seconds(gemm, small, small, sums, True),
        )
        for _ in range(4)
    ]
    in_float64, own = np.min(times, 0)
    return float(in_float64 / own)


def _libraries() -> Iterator[tuple[_Library, Format]]:
    yield ("float32 BLAS", gemm_in_float32), FLOAT32
    for load in (load_onednn, load_numkong):
        with suppress(ImportError, OSError):
            yield load(), INT8


@functools.cache
def _find_kernels() -> tuple[Kernel, ...]:
    kernels = []
    with share_cores(len(cores())):
        for (name, gemm), fmt in _libraries():
            largest = find_exact_range(gemm)
            if largest is None:
                continue
            kernels.append(Kernel(name, fmt, gemm, _measure_rate(gemm), largest))
            if fmt is INT8 and largest == FULL_RANGE:
                break
    return tuple(sorted(kernels, key=lambda kernel: -kernel.rate))


def kernel(largest: int = FULL_RANGE) -> Kernel | None:
    """See `IntegerUnits.kernel`. The first call takes about a tenth of a second."""
    with _loading:
        return next((found for found in _find_kernels() if largest <= found.largest), None)
