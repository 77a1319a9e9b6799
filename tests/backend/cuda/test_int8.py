"""The GPU's integer units against NumPy and the CPU's. Under the gpu marker they run on a card."""

import importlib
from contextlib import nullcontext

import numpy as np
import pytest

from dask_gemm_mp.tile import devices, gpu_blas
from support import fake_cupy
from support.blocks import host


@pytest.fixture(params=["double", pytest.param("real", marks=pytest.mark.gpu)])
def cupy(request):
    """CuPy, inside a task on a GPU that has int8 products."""
    with fake_cupy.installed() if request.param == "double" else nullcontext():
        if not gpu_blas.has_int8():
            pytest.skip("this GPU has no int8 products that CuPy can call")
        previous = devices.current.set("gpu")
        yield importlib.import_module("cupy")
        devices.current.reset(previous)


def random_int8(*shape, seed=0):
    return np.random.default_rng(seed).integers(-128, 128, shape, np.int8)


def laid_out(cupy, matrix, layout):
    """Put `matrix` on the GPU by rows, by columns, or as an unaligned part of a larger one."""
    if layout == "shifted":
        return cupy.asarray(np.pad(matrix, ((0, 0), (1, 15)), constant_values=77))[:, 1:-15]
    return cupy.asarray(matrix.copy("C" if layout == "rows" else "F"))


@pytest.mark.parametrize("sides", [(32, 48, 16), (1, 1, 1), (5, 131, 18), (3, 0, 2), (0, 4, 4)])
@pytest.mark.parametrize("layout", ["rows", "columns", "shifted"])
@pytest.mark.parametrize("add", [False, True])
def test_int8_products_are_exact_in_any_shape_and_layout(cupy, sides, layout, add):
    m, k, n = sides
    a = random_int8(m, k)
    b = random_int8(n, k, seed=1)
    before = np.full((m, n), 2**30 + 1, np.int32)
    left, right, out = (laid_out(cupy, x, layout) for x in (a, b, before))
    gpu_blas.gemm_int8(left, right.T, out, add)
    np.testing.assert_array_equal(host(out), a.astype(int) @ b.T + add * before)
