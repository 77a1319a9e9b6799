"""Our calls against the real CuPy and dask-cuda, which both import without a GPU."""

import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    ("package", "check"),
    [
        ("cupy", "cupy_has_all_that_the_double_has"),
        ("cupy", "cublas_takes_our_arguments"),
        ("cupy", "nvrtc_compiles_our_kernels"),
        ("dask_cuda", "dask_cuda_spills_blocks"),
        ("dask_cuda", "dask_cuda_takes_our_arguments"),
    ],
)
def test_against_the_real_package(package, check):
    if find_spec(package) is None:
        pytest.skip(f"needs {package}, but no GPU; install the extra cuda12")
    command = [sys.executable, "-m", "support.real_packages", check]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert done.returncode == 0, done.stderr
