"""The stand-in for nvmath-python's bindings against the real ones, which import without a GPU."""

import enum
import inspect

import pytest

from support import fake_cupy
from support.fake_cupy import emulation


@pytest.fixture(scope="module")
def real():
    return pytest.importorskip(emulation.NAME, reason="needs nvmath-python, but no GPU")


def test_nvmath_has_all_that_the_double_has(real):
    gpu = fake_cupy.Gpu(b"", "90", False)
    double = emulation.extend(fake_cupy.build(gpu), gpu)[emulation.NAME]
    members = {name: value for name, value in vars(double).items() if not name.startswith("_")}
    assert "gemm_ex" in members
    for name, ours in members.items():
        theirs = getattr(real, name)
        if inspect.isfunction(ours):
            expected = list(inspect.signature(theirs).parameters)
            assert list(inspect.signature(ours).parameters) == expected, name
        elif issubclass(ours, enum.Enum):
            assert list(ours) == [theirs[member.name] for member in ours]
        else:
            assert theirs.__bases__ == ours.__bases__


def test_the_numbers_that_we_pass_have_the_meanings_that_we_think(real):
    nvmath = pytest.importorskip("nvmath")
    kinds = nvmath.LibraryPropertyType
    assert (kinds.MAJOR_VERSION, kinds.MINOR_VERSION) == (0, 1)
    assert nvmath.CudaDataType.CUDA_R_64F == 1
    assert (real.Operation.N, real.Operation.T) == (0, 1)


def test_a_missing_library_raises_a_runtime_error(real):
    from nvmath.bindings._internal import utils

    assert issubclass(utils.FunctionNotFoundError, RuntimeError)
    assert issubclass(utils.NotSupportedError, RuntimeError)
