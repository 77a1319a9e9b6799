"""The probe before a product reads no zero block, and reads B only once if it is C too."""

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
