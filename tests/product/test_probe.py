"""The probe before a product: what it reads, and what it can tell that tile norms cannot."""

import warnings

import dask
import numpy as np
import pytest
import scipy.sparse

import dask_gemm_mp as mp
from dask_gemm_mp.backend import probes
from support import error, normal


@pytest.mark.parametrize("hold", [False, True])
@pytest.mark.parametrize("flip", [False, True])
def test_a_band_is_probed_along_its_blocks(monkeypatch, hold, flip):
    read, probe = [], probes.probe
    monkeypatch.setattr(probes, "probe", lambda *a: (read.append(a[0]), probe(*a))[1])
    x = np.triu(np.tril(normal(240, 240), 3), -3)
    x[160:] = 0
    with dask.config.set({"gemm-mp.block-side": 60}):
        p = mp.asarray(scipy.sparse.csr_array(x), 10)
        p = p.persist() if hold else p
        got = mp.gemm(p, p, p.T if flip else p, alpha=-1, beta=2, tol=1e-5)
    # Of 4 by 4 blocks, 7 hold entries, and the empty row of them keeps one task.
    assert len(read) == (7 + 1) * (2 + flip)
    assert error(got.compute(), 2 * (x.T if flip else x) - x @ x) < 1e-5


def test_a_change_of_units_along_the_inner_dimension_gives_no_warning():
    a, b = np.split(normal(48, 24), 2)
    units = 2.0 ** np.tile([-20, 20], 12)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        got = mp.gemm(mp.asarray(a * units, 12), mp.asarray(b / units[:, None], 12), tol=1e-10)
        assert error(got.compute(), a @ b) < 1e-10


@pytest.mark.parametrize(("entry", "dtype"), [(0, np.float32), (1, np.float64)])
def test_only_a_real_float64_tile_widens_the_dtype_of_a_result(entry, dtype):
    x = np.full((8, 8), entry, np.float32)
    a = mp.asarray(scipy.sparse.csr_array(x), 4)
    product = mp.gemm(a, a, compute="float64")
    assert product.dtype == product.compute().dtype == dtype
    assert np.array_equal(product.compute(), x @ x)
