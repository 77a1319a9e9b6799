"""Units, `likelihood_error` and the nugget: a log-likelihood is good to 0.01, or warns."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import scipy.linalg

import dask_gemm_mp as mp
from dask_gemm_mp.array.kernel_functions import roughness
from dask_gemm_mp.cholesky import solve
from dask_gemm_mp.fitting.nugget import Nugget
from dask_gemm_mp.matrix.chunks import chunks_to_factor
from support import error, likelihoods
from support.likelihoods import kernel, outcome, points

cholesky = mp.linalg.cholesky
N, CHUNKS = 400, 100
X, SMOOTH, ROUGH = points(N), kernel("squared exponential", 0.3), kernel("exponential", 0.1)
EASY, HARD = ROUGH(X, X) + 0.01 * np.eye(N), SMOOTH(X, X) + 1e-6 * np.eye(N)
UNITS = {
    "by blocks": np.repeat([1e2, 1e-4], N // 2),
    "across a tile": np.repeat([1e2, 1e-4], [150, N - 150]),
    "mildly": np.linspace(1, 1.7, N),
    "at random": 10 ** np.random.default_rng(0).uniform(-3, 3, N),
}


@pytest.mark.parametrize("seed", [*range(12), 79])
def test_seeded_cases_are_right_and_only_a_wrong_one_warns(seed):
    assert likelihoods.check(seed) == ("warned" if seed == 11 else "right")


def assert_meets_tol_in_both_units(found, exact, tol):
    units = np.outer(*[np.sqrt(exact.diagonal())] * 2)
    assert error(found, exact) <= tol
    assert error(found / units, exact / units) <= tol


@pytest.mark.parametrize("units", UNITS)
def test_a_factor_meets_tol_in_the_units_of_the_diagonal(units):
    exact = EASY * np.outer(UNITS[units], UNITS[units])
    lower = cholesky(mp.asarray(exact, CHUNKS), tol=1e-6).L
    assert_meets_tol_in_both_units((x := lower.compute()) @ x.T, exact, 1e-6)
    assert (lower.ranks > 0).any() or units == "at random"
    if units in ("by blocks", "mildly"):
        assert lower.nbytes < 1.25 * cholesky(mp.asarray(EASY, CHUNKS), tol=1e-6).L.nbytes


@pytest.mark.parametrize("units", UNITS)
def test_storage_meets_tol_in_the_units_of_the_diagonal(units, tmp_path):
    s = UNITS[units]
    exact, x = EASY * np.outer(s, s), np.c_[X, s]
    np.save(tmp_path / "K.npy", exact)

    def scaled(a, b):
        return ROUGH(a[:, :2], b[:, :2]) * np.outer(a[:, 2], b[:, 2])

    for k in (
        mp.asarray(exact, (130, 40), tol=1e-6),
        mp.from_function(lambda r, c: exact[r, c], (N, N), CHUNKS, tol=1e-6),
        mp.from_kernel(scaled, x, chunks=CHUNKS, nugget=0.01 * s**2, tol=1e-6),
        mp.load(tmp_path / "K.npy", CHUNKS, tol=1e-6),
        mp.asarray(exact, CHUNKS).T.with_precision(tol=1e-6),
    ):
        assert_meets_tol_in_both_units(k.compute(), exact, 1e-6)


def test_a_matrix_that_is_not_symmetric_has_no_units():
    values = np.triu(EASY * np.outer(UNITS["by blocks"], UNITS["by blocks"]))
    assert not mp.asarray(values, CHUNKS, tol=1e-8).compute()[N // 2 :].any()


def test_two_variables_in_their_own_units_are_both_solved():
    exact = scipy.linalg.block_diag(1e4 * EASY, 1e-8 * EASY)
    x = cholesky(mp.asarray(exact, tol=1e-8)).solve(np.ones(2 * N))
    assert error(x[N:], np.linalg.solve(1e-8 * EASY, np.ones(N))) < 1e-5


@pytest.mark.parametrize("large", [1e8, 1e12])
def test_a_few_very_noisy_points_do_no_harm(large):
    noise = np.where(np.isin(range(N), [5, 150, 399]), large, 0.01)
    exact = SMOOTH(X, X) + np.diag(noise)
    for k in (
        mp.asarray(exact, CHUNKS, tol=1e-8),
        mp.from_kernel(SMOOTH, X, chunks=CHUNKS, nugget=noise, tol=1e-8),
        mp.from_kernel(SMOOTH, X, chunks=CHUNKS, tol=1e-8) + np.diag(noise),
    ):
        found = outcome(factor := cholesky(k), exact)
        assert max(found.error, found.estimate) < 1e-3
        assert (factor.L.ranks > 0).any()


def through_a_store(k, path):
    mp.save(path, k)
    return mp.load(path)


S = UNITS["at random"]
#: Each takes a matrix and a path.
CARRIERS = {
    "nothing": lambda k, _: k,
    "numbers": lambda k, _: -(k / -3) * 1e40,
    "sums": lambda k, _: 3 * k - k,
    "sides": lambda k, _: (k * S).T * S,
    "sides in turn": lambda k, _: mp.asarray(k * S).T * S,
    "sides and a sum": lambda k, _: k * S * S[:, None] + mp.eye(N) * 1e-20,
    "persist": lambda k, _: k.persist(),
    "tiles": lambda k, _: k.rechunk((50, 200)).T,
    "pickle": lambda k, _: pickle.loads(pickle.dumps(k.persist())),
    "store": through_a_store,
    "stored again": lambda k, _: k.with_precision(tol=1e-13),
    "slice": lambda k, _: k[20:390, 20:390],
    "elementwise": lambda k, _: k * np.ones((N, N)),
    "dask": lambda k, _: k + 1e-3,
    "sides and NumPy": lambda k, _: k * np.ones(N) + np.zeros((N, N)),
}
BOUNDED = "slice", "elementwise", "dask", "sides and NumPy"


@pytest.fixture(scope="module")
def loose():
    return mp.from_kernel(SMOOTH, X, chunks=CHUNKS, tol=1e-8) + 1e-6 * mp.eye(N)


@pytest.mark.parametrize("name", CARRIERS)
def test_the_loss_in_storage_is_seen_through(name, loose, tmp_path):
    estimate = cholesky(CARRIERS[name](loose, tmp_path / "K"), tol=1e-13).likelihood_error
    lower = np.linalg.cholesky(HARD)
    whitened = np.linalg.solve(lower, np.linalg.solve(lower, loose.compute() - HARD).T)
    assert 1.5 < estimate / np.linalg.norm(whitened) < (20 if name in BOUNDED else 3)


def test_the_loss_of_a_term_outlives_a_sum_that_forgets_tol():
    k = mp.from_kernel(SMOOTH, X, chunks=CHUNKS, tol=1e-8) + (1e-6 * np.eye(N) + 1e-12)
    assert outcome(cholesky(k.with_precision("D")), HARD + 1e-12).warning


def test_an_entrywise_product_remembers_the_looser_of_its_operands(loose):
    ones = mp.asarray(np.ones((N, N)), CHUNKS, tol=1e-13)
    assert outcome(cholesky(loose * ones), HARD).warning


def test_a_product_with_a_fine_tol_remembers_what_its_operands_lost(loose):
    assert outcome(cholesky(mp.gemm(loose, mp.eye(N), tol=1e-13)), HARD).warning


def test_a_diagonal_may_come_first_or_be_subtracted(loose):
    expected = cholesky(loose, tol=1e-13).likelihood_error
    k = mp.from_kernel(SMOOTH, X, chunks=CHUNKS, tol=1e-8)
    for same in (1e-6 * mp.eye(N) - (-k), k - np.diag(np.full(N, -1e-6))):
        assert cholesky(same, tol=1e-13).likelihood_error == pytest.approx(expected, rel=0.05)


def test_stores_of_an_earlier_release_still_show_their_loss():
    data = Path(__file__).parents[1] / "data"
    x = np.linspace(0, 1, 24)[:, None]
    exact = np.exp(-((x - x.T) ** 2) / 0.18)
    summed = mp.load(data / "meant.zarr")
    assert error(summed, exact + 1e-4 * np.eye(24)) < 1e-6
    assert cholesky(summed, tol=1e-13).likelihood_error == pytest.approx(0.00385989, rel=1e-4)
    with_nugget = mp.load(data / "meant_nugget.zarr")
    assert error(with_nugget, exact + 0.01 * np.eye(24)) < 1e-6
    assert with_nugget._matrix.nugget == (1e-6, 0.01)


def test_trans_is_true_or_false():
    with pytest.raises(ValueError, match="True or False"):
        cholesky(np.eye(2)).solve_triangular(np.ones(2), trans="N")


@pytest.mark.parametrize("stored", [True, False])
def test_the_warning_names_a_tol_that_does(stored, client):
    def factor(tol):
        k = mp.from_kernel(SMOOTH, X, chunks=CHUNKS, tol=tol if stored else None)
        return cholesky((k + 1e-6 * mp.eye(N)).persist(), tol=tol)

    with pytest.warns(mp.AccuracyWarning, match="log-likelihood") as caught:
        (first := factor(1e-8)).logdet()
    assert caught[0].filename == __file__
    again = outcome(factor(advised := outcome(first, HARD).advised), HARD)
    assert advised >= 1e-12
    assert again.warning is None
    assert again.error < 0.01


def test_data_far_from_the_model_warn_and_name_a_tol_that_does():
    y = np.where(np.arange(N) % 80 == 0, -999.0, 0.0)
    squares = y @ np.linalg.solve(EASY, y)

    def factor(tol):
        return cholesky(mp.from_kernel(ROUGH, X, chunks=CHUNKS, nugget=0.01, tol=tol))

    first = factor(1e-6)
    assert not first.spoils_likelihood()
    assert abs(y @ first.solve(y) - squares) / 2 > 0.01
    with pytest.warns(mp.AccuracyWarning, match="log-likelihood") as caught:
        first.logdet(misfit=squares / N)
    again = factor(likelihoods.Outcome(0, 0, str(caught[0].message)).advised)
    assert not again.spoils_likelihood(squares / N)
    assert abs(y @ again.solve(y) - squares) / 2 < 0.01
    with pytest.raises(ValueError, match="misfit"):
        first.logdet(misfit=np.nan)


def test_the_error_of_a_sum_that_is_indefinite_does_not_advise_a_sum():
    k = mp.from_kernel(SMOOTH, X, chunks=CHUNKS, tol=1e-5) + 1e-6 * mp.eye(N)
    with pytest.raises(np.linalg.LinAlgError, match="tol=1e-05 may be the cause") as caught:
        cholesky(k)
    assert "eye" not in str(caught.value)


@pytest.mark.parametrize("tol", [None, 1e-6])
def test_a_nugget_tightens_the_matrix_and_its_factor(tol):
    k = mp.from_kernel(SMOOTH, X, chunks=CHUNKS, nugget=1e-6, tol=1e-6)
    found = outcome(factor := cholesky(k, tol=tol), HARD)
    assert max(found.error, found.estimate) < 0.01
    assert factor.L.tol == k.tol > 1e-12


def test_a_loose_factor_with_rtol_neither_warns_nor_tightens():
    factor = cholesky(mp.from_kernel(ROUGH, X, chunks=CHUNKS, nugget=0.01, tol=1e-13), tol=1e-2)
    assert error(EASY @ factor.solve(EASY[0], rtol=1e-12), EASY[0]) < 1e-10
    assert factor.error > 1e-4
    assert factor.likelihood_error > 0.01


def test_an_easy_case_keeps_its_tol_and_needs_no_solve_or_second_pass(monkeypatch):
    def counted(a, b):
        sizes.append(len(a) * len(b))
        return ROUGH(a, b)

    sizes = []
    monkeypatch.setattr("dask_gemm_mp.array.kernel_functions.snapshot", lambda f: (f, "counted"))
    k = mp.from_kernel(counted, points(1024), chunks=256, nugget=0.01, tol=1e-8)
    made, factor = sum(sizes), cholesky(k)
    with monkeypatch.context() as patch:
        patch.delattr(solve, "solve")
        factor.logdet()
    assert 0 < factor.likelihood_error < 1e-4
    assert (k.tol, sum(sizes)) == (1e-8, made)


@pytest.mark.parametrize(("f", "kept"), [(ROUGH, True), (SMOOTH, False)])
def test_only_a_rough_kernel_keeps_a_tol_that_the_bound_doubts(f, kept):
    x, noise = points(65536), np.array(0.01)
    nugget = Nugget(noise, lambda: roughness(f, "cpu", x, noise))
    assert (nugget.tighten(1e-8, np.log2(7700), None) == 1e-8) == kept  # The norm for ROUGH.


@pytest.mark.parametrize("n", [14000, 16384, 30000])
def test_the_tiles_of_a_matrix_to_factor_hold_compact_groups_of_points(n):
    groups = np.split(points(n), np.cumsum(chunks_to_factor(n)[0][:-1]))
    assert sum(np.ptp(group, axis=0).prod() for group in groups) <= 1  # No two boxes overlap.


def test_without_tol_there_is_no_error_and_without_k_no_estimate():
    factor = cholesky(HARD)
    assert factor.likelihood_error == 0
    assert np.isnan(mp.linalg.CholeskyFactor.from_lower(factor.L).likelihood_error)
