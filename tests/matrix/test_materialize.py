"""Which matrices `materialize` computes, and whose tables it makes exact."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import dask_gemm_mp as mp
from dask_gemm_mp.backend.machine import Machine
from dask_gemm_mp.matrix.materialize import materialize

VALUES = np.arange(64.0).reshape(8, 8)
WHENS = {"finished", "held", "inexact", "fits", "no_recipe", "costly", "always"}


def from_function(memory):
    matrix = mp.from_function(lambda rows, cols: VALUES[rows, cols], (8, 8), 4)._matrix
    return replace(matrix, workers=replace(matrix.workers, machine=Machine(memory=memory)))


def without_recipe(memory, exact=True):
    return replace(from_function(memory), recipe=None).with_table(exact=exact)


@pytest.mark.parametrize(
    ("make", "memory", "expected"),
    [
        (from_function, 10**10, {"always", "costly"}),
        (from_function, 100, {"always"}),
        (without_recipe, 10**10, {"always", "costly", "no_recipe", "fits"}),
        (without_recipe, 100, {"always", "costly", "no_recipe"}),
        (partial(without_recipe, exact=False), 10**10, WHENS - {"finished", "held"}),
        (partial(without_recipe, exact=False), 100, {"always", "costly", "no_recipe"}),
    ],
)
def test_a_lazy_matrix_is_held_only_when_asked(make, memory, expected):
    matrix = make(memory)
    results = {when: materialize(matrix, when) for when in WHENS}
    assert {when for when, result in results.items() if result.is_held} == expected
    for when, result in results.items():
        assert result.table.exact if when in expected else result is matrix


@pytest.mark.parametrize("when", sorted(WHENS))
def test_a_held_matrix_gets_an_exact_table(when):
    bounded = materialize(from_function(10**10), "always").with_table(exact=False)
    result = materialize(bounded.T, when)
    assert result.table.exact
    np.testing.assert_array_equal(mp.MixedArray(result).compute(), VALUES.T)
