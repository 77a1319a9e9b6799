"""The part of ``cupy.linalg`` that compression calls. cuSOLVER returns column-major arrays."""

from types import SimpleNamespace

import numpy as np

from support.fake_cupy.arrays import ndarray, unwrap
from support.fake_cupy.hardware import Gpu


def _on_device(decompose, a, **options):
    Gpu.current.launched()
    found = decompose(unwrap(a), **options)
    if isinstance(found, tuple):
        return tuple(ndarray(np.asfortranarray(x)) for x in found)
    return ndarray(np.asfortranarray(found))


def qr(a, mode="reduced"):
    return _on_device(np.linalg.qr, a, mode=mode)


LINALG = {"qr": qr}


def extend(cupy, gpu):
    vars(vars(cupy).setdefault("linalg", SimpleNamespace())).update(LINALG)
