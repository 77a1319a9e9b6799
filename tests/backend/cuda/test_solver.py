"""trsm and potrf of both backends against SciPy, and our calls against the real CuPy."""

import importlib
import inspect
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

from dask_gemm_mp.backend import cpu, cuda
from dask_gemm_mp.tile.devices import move
from dask_gemm_mp.tile.formats import FLOAT32, FLOAT64
from support import error, fake_cupy, normal
from support.fake_cupy import solver
from support.real_packages import check_signature, parameters

SPD = normal(30, 60) @ normal(30, 60).T
LOWER = np.linalg.cholesky(SPD)


@pytest.fixture(params=["cpu", "h100", "mi250", pytest.param("real", marks=pytest.mark.gpu)])
def device(request):
    """A backend, and the name of its device."""
    if request.param in ("cpu", "real"):
        yield (cpu, "cpu") if request.param == "cpu" else (cuda, "gpu")
        return
    with fake_cupy.installed(request.param) as gpu:
        modes = gpu.modes[gpu.handle()]
        # Other code may leave the handle with TF32 on, and with its scalars on the device.
        modes.math = 0 if gpu.is_hip else 3
        modes.pointer = 1
        yield cuda, "gpu"


@pytest.mark.parametrize("fmt", [FLOAT64, FLOAT32])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("upper", [False, True])
@pytest.mark.parametrize("rows", [1, 7])
def test_trsm_solves_in_a_view(device, fmt, order, upper, rows):
    backend, name = device
    a = LOWER.T if upper else LOWER
    b = normal(rows, 35).astype(fmt.dtype)
    x = move(b.copy(), name)
    backend.trsm(move(np.array(a, fmt.dtype, order=order), name), x[:, 5:], fmt, upper)
    x = move(x, "cpu")
    np.testing.assert_array_equal(x[:, :5], b[:, :5])
    assert error(x[:, 5:] @ a.T, b[:, 5:]) < 10 * fmt.roundoff


@pytest.mark.parametrize("fmt", [FLOAT64, FLOAT32])
def test_potrf_reads_and_writes_the_upper_triangle(device, fmt):
    backend, name = device
    a = move(np.triu(SPD).astype(fmt.dtype), name)
    assert backend.potrf(a) == 0
    assert error(np.triu(move(a, "cpu")), LOWER.T) < 10 * fmt.roundoff


@pytest.mark.parametrize("row", [0, 1, 17, 29])
def test_potrf_leaves_the_pivot_that_failed(device, row):
    backend, name = device
    a = SPD.copy()
    a[row, row] -= LOWER[row, row] ** 2 + 3
    a = move(a, name)
    assert backend.potrf(a) == row + 1
    found = move(a, "cpu").diagonal()[: row + 1]
    np.testing.assert_allclose(found, [*LOWER.diagonal()[:row], -3], rtol=1e-12)


def test_against_the_real_cupy():
    if find_spec("cupy") is None:
        pytest.skip("needs cupy, but no GPU; install the extra cuda12")
    command = [sys.executable, "-m", "backend.cuda.test_solver"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert done.returncode == 0, done.stderr


def cupy_takes_our_arguments():
    import cupy

    for library, double in {"cublas": solver.CUBLAS, "cusolver": solver.CUSOLVER}.items():
        # By its full name a binding imports without the library itself.
        real = importlib.import_module(f"cupy_backends.cuda.libs.{library}")
        assert f"'{library}'" in inspect.getsource(cupy.cuda.__getattr__)
        for name, ours in double.items():
            theirs = getattr(real, name)
            if callable(ours):
                assert parameters(ours) == parameters(theirs), name
            else:
                assert ours == theirs, name
    assert parameters(cupy.cuda.device.get_cusolver_handle) == []
    check_signature(solver.tril, cupy.tril)


if __name__ == "__main__":
    cupy_takes_our_arguments()
