"""Products on the CPU whose tiles are mostly zeros: their values, and the work that they save."""

import numpy as np
import pytest
import scipy.linalg

import dask_gemm_mp as mp
from dask_gemm_mp.backend import cpu
from support import error, normal

N = 1000


@pytest.fixture
def work(monkeypatch):
    """The multiplications of each call of BLAS."""
    found = []
    gemm = cpu.gemm

    def counted(a, b, *rest):
        found.append(a.size * b.shape[1])
        gemm(a, b, *rest)

    monkeypatch.setattr(cpu, "gemm", counted)
    return found


def band(seed, width=9):
    return np.triu(np.tril(normal(N, N, seed=seed), width), -width)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("chunks", [N, 400])
@pytest.mark.parametrize(
    ("make", "share"),
    [
        (lambda: (band(0), band(1).T), 0.03),
        (lambda: (band(0), normal(N, N)), 0.15),
        (lambda: (normal(N, N), band(0)[::-1]), 0.15),
        (lambda: (np.tril(normal(N, N)), np.triu(normal(N, N, seed=1))), 0.7),
        (lambda: (np.zeros((N, N)), normal(N, N)), 0),
    ],
    ids=["bands", "band by full", "full by band", "triangles", "zeros"],
)
def test_zeros_are_left_out_and_each_entry_keeps_its_digits(work, make, share, chunks, dtype):
    a, b = make()
    a = (a * np.logspace(0, -8, N)[:, None]).astype(dtype)
    b = b.astype(dtype)
    got = mp.gemm(mp.asarray(a, chunks), mp.asarray(b, chunks)).compute()
    assert sum(work) <= share * N**3
    assert (abs(got - a @ b) <= 100 * np.finfo(dtype).eps * (abs(a) @ abs(b))).all()


@pytest.mark.parametrize("special", [np.nan, np.inf, -np.inf])
def test_nan_and_inf_spread_over_zeros_as_in_numpy(work, special):
    a = band(0)
    b = band(1)
    a[100, 101] = b[700, 703] = special
    got = mp.gemm(mp.asarray(a, N), mp.asarray(b, N)).compute()
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(got, a @ b, rtol=0, atol=1e-12)
    assert sum(work) < N**3 / 2


@pytest.mark.parametrize("scale", [1, 1e-30, 1e30])
def test_tol_leaves_out_faint_entries_and_only_tol_does(work, scale):
    x = scale * scipy.linalg.toeplitz(0.3 ** np.arange(N)) * normal(N, N)
    got = mp.gemm(*[mp.asarray(x, 500, tol=1e-13)] * 2, tol=1e-11).compute()
    assert error(got, x @ x) < 1e-11
    assert sum(work) < 0.3 * 2 * 500**3
    got = mp.gemm(x, x).compute()
    assert (abs(got - x @ x) <= 1e-13 * (abs(x) @ abs(x)) + 1e-300).all()
