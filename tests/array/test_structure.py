"""What a matrix's table says of it: its structure, and a bound on each tile."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

import dask_gemm_mp as mp
from support import error, normal

N = 512
POINTS = np.sort(np.random.default_rng(0).random(N))[:, None]


def expo(a, b):
    return np.exp(-cdist(a, b) / 0.1)


def kernel(**options):
    return mp.from_kernel(expo, POINTS, chunks=128, **options)


def gram():
    a = mp.asarray(normal(N, 20), 128)
    return a @ a.T


SYMMETRIC = {
    "kernel": kernel,
    "mix": lambda: kernel(precision="50D:50S"),
    "factors": lambda: kernel(tol=1e-8),
    "one tile": lambda: mp.from_kernel(expo, POINTS[:9], tol=1e-8),
    "gram": gram,
    "fitted": lambda: (kernel() + mp.eye(N, 128)).with_precision(tol=1e-6),
    "arithmetic": lambda: (3 * kernel(tol=1e-8) - gram()) * kernel(),
    "narrowed": lambda: gram().with_precision("float16").rechunk(200),
    "slice": lambda: kernel(tol=1e-8)[5:400:2, 5:400:2],
}
GENERAL = {
    "slice": lambda: kernel()[:100, 1:101],
    "tiles": lambda: kernel().rechunk((100, 128)),
    "map": lambda: kernel().with_precision("50D:50H"),
    "sum": lambda: kernel() + normal(N, N),
    "scaled": lambda: mp.asarray(kernel() * normal(N)),
    "diagonal times NaN": lambda: mp.eye(4, 2) * np.triu(np.full((4, 4), np.nan)),
}


@pytest.mark.parametrize("case", SYMMETRIC)
def test_the_square_of_a_symmetric_matrix_costs_one_triangle(case):
    k = SYMMETRIC[case]()
    values, square = k.compute(), (k @ k).compute()
    assert k._matrix.table.structure == (k @ k)._matrix.table.structure == "symmetric"
    np.testing.assert_array_equal(values, values.T)
    np.testing.assert_array_equal(square, square.T)
    assert mp.plan(k, k).flops == mp.plan(k, k.T).flops
    assert error(square, values @ values) < 1e-6


@pytest.mark.parametrize("case", GENERAL)
def test_work_that_breaks_the_structure_forgets_it(case):
    assert GENERAL[case]()._matrix.table.structure == "general"


@pytest.mark.parametrize("fmt", ["float16", "bfloat16", "float32", "float8_e4m3fn"])
@pytest.mark.parametrize("spread", [1, 1e6, 1e30, 1e200])
def test_merged_tiles_keep_their_values_and_stay_within_the_table(fmt, spread, tmp_path):
    b = mp.asarray([[spread, 1 / spread]], 1, fmt)
    merged, zero = b.rechunk(2), mp.asarray(np.zeros((1, 2)), 2, fmt)
    mp.save(tmp_path / "merged", merged)
    loaded = mp.load(tmp_path / "merged")
    # A sum widens to the dtype, and the other operations keep the format.
    for x, expected in (
        (merged, fmt),
        (loaded, fmt),
        (-merged.T.T * -1, fmt),
        (merged[:, :2].rechunk(1), fmt),
        (loaded + zero, "float64"),
        (merged + zero, "float64"),
        ((zero + merged)[:, :2].rechunk(1), "float64"),
    ):
        np.testing.assert_array_equal(x.compute(), b.compute())
        assert x.precision.shares == {expected: 1.0}
        assert sum(block.nbytes for block in x.persist()._matrix.graph.values()) <= x.nbytes
    assert merged.with_precision(fmt).nbytes == b.nbytes


@pytest.mark.parametrize("other", [0.01 * np.eye(N), np.diag(normal(N)), np.eye(N, k=1)])
def test_adding_a_numpy_array_keeps_the_factors_where_it_is_zero(other):
    k = kernel(tol=1e-8)
    total, untouched = k + other, ~other.reshape(4, 128, 4, 128).any((1, 3))
    np.testing.assert_array_equal(total.ranks[untouched], k.ranks[untouched])
    assert (total.ranks > 0).any()
    assert error(total, k.compute() + other) < 1e-8


def test_a_diagonal_matrix_with_a_lopsided_map_follows_the_rules_of_any_other():
    names = [["float16", "float64"], ["float32", "bfloat16"]]
    a = mp.eye(9, 5).with_precision(names)
    assert (a @ a).precision.names.tolist() == [["float64", "float64"], ["float32", "float64"]]
