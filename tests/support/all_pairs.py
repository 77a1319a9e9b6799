"""The full product as a reference for `mp.pairs`, and a way to have many panels of few rows."""

from contextlib import contextmanager

import numpy as np
import pytest
import scipy.sparse

from dask_gemm_mp.pairs import schedule


def whole_numbers(*shape, seed=0):
    return np.random.default_rng(seed).integers(-3, 4, shape, np.int8)


@contextmanager
def small_panels(rows, *, held=True):
    """Cut operands into panels of at most `rows` rows, with up to four meetings in a step."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(schedule, "_MOST_ROWS", rows)
        patch.setattr(schedule, "_FEWEST_ROWS", rows)
        flops = 4 * 2 * rows**2 * schedule._SCREENING_ENTRIES
        patch.setattr(schedule, "_STEP_FLOPS", {"cpu": flops, "gpu": flops})
        patch.setattr(schedule, "_HELD_SHARE", np.inf if held else 0)
        patch.setattr(schedule, "_STEP_SHARE", 10**6)
        yield


def assert_is_answer(found, x, y=None, *, metric="dot", above=None, top=None, absolute=False):
    """Check `found` exactly for dot products of whole numbers, and else up to rounding."""
    left, right = (_normalize(side, metric) for side in (x, x if y is None else y))
    values = left @ right.T
    assert isinstance(found, scipy.sparse.csr_array)
    assert (found.shape, found.indices.dtype) == (values.shape, np.int32)
    is_exact = metric == "dot" and all((side == np.rint(side)).all() for side in (left, right))
    bounds = abs(left) @ abs(right).T
    is_exact &= bounds.max() < 1 / np.finfo(found.dtype).eps
    slack = 0 if is_exact else (left.shape[1] + 8) * np.finfo(found.dtype).eps
    slack = slack * (bounds if metric == "dot" else np.ones_like(bounds))
    scores = abs(values) if absolute else values
    floor = -np.inf if above is None else above
    for i in range(len(values)):
        own = slice(*found.indptr[i : i + 2])
        kept = found.indices[own]
        others = np.arange(len(right))
        others = others[others != i] if y is None else others
        assert (np.diff(kept) > 0).all()
        assert np.isin(kept, others).all()
        assert (abs(found.data[own] - values[i, kept]) <= slack[i, kept]).all()
        if is_exact:
            ranked = others[np.argsort(-scores[i, others], kind="stable")]
            assert kept.tolist() == sorted(ranked[scores[i, ranked] >= floor][:top])
            continue
        uppers = (scores[i] + slack[i])[kept]
        lowers = (scores[i] - slack[i])[np.setdiff1d(others, kept)]
        assert (uppers >= floor).all()
        assert top is None or len(kept) <= top
        assert (lowers <= (uppers.min() if len(kept) == top else floor)).all()


def _normalize(x, metric):
    x = np.asarray(x, np.longdouble)
    if metric == "correlation":
        x = x - x.mean(1, keepdims=True)
    return x if metric == "dot" else x / np.sqrt((x * x).sum(1, keepdims=True))
