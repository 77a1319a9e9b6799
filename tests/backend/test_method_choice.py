"""The chooser that products and Cholesky share."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from dask_gemm_mp.backend.method import Facts
from dask_gemm_mp.backend.method_choice import choose, squared_error, with_required_methods
from dask_gemm_mp.backend.methods import FACTORS, METHODS, SKIP, in_format
from dask_gemm_mp.tile.formats import FLOAT16, FLOAT32, FLOAT64

RATES = {"float64": 1, "float32": 2, "float16": 16}


def facts_of(bounds, ranks=None):
    sizes = tuple(np.full(n, 64) for n in bounds.shape)
    codes = tuple(np.full(s, FLOAT64.code) for s in (bounds.shape[:2], bounds.shape[1:]))
    return Facts(sizes, codes, ranks, bounds, bounds / 8)


@given(st.integers(0, 1000), st.floats(-14, 0))
def test_what_is_skipped_and_rounded_stays_within_the_budget(seed, log_budget):
    facts = facts_of(10 ** np.random.default_rng(seed).uniform(-14, 0, (3, 4, 2)))
    methods = choose(facts, RATES, 10**log_budget)
    skipped = np.linalg.norm((facts.bounds * (methods == SKIP.code)).sum(1))
    rounded = sum(squared_error(facts, m)[methods == m.code].sum() for m in METHODS)
    assert skipped + np.sqrt(rounded) <= 10**log_budget * (1 + 1e-9)


def test_each_product_gets_the_fastest_method_that_its_size_allows():
    facts = facts_of(np.array([1, 1e-3, 1e-6, 1e-12]).reshape(4, 1, 1))
    wanted = [*map(in_format, (FLOAT64, FLOAT32, FLOAT16)), SKIP]
    assert [METHODS[code] for code in choose(facts, RATES, 1e-9).ravel()] == wanted


def test_a_format_that_is_no_faster_is_never_chosen():
    methods = choose(facts_of(np.ones((2, 2, 2))), {"float64": 1, "float32": 1}, 1e-3)
    assert (methods == in_format(FLOAT64).code).all()


def test_factors_claim_the_products_that_run():
    ranks = np.array([[3], [-1], [3]]), np.array([[-1]])
    facts = facts_of(np.array([1, 1, 1e-20]).reshape(3, 1, 1), ranks)
    methods = with_required_methods(facts, choose(facts, RATES, 1e-12))
    assert [METHODS[code] for code in methods.ravel()] == [FACTORS, in_format(FLOAT64), SKIP]
