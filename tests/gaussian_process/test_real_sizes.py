"""Unusual kernels, data and subclasses against scikit-learn, with no threshold patched."""

import pickle
import threading
import warnings

import numpy as np
import pytest
import scipy.optimize
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import ConvergenceWarning
from sklearn.gaussian_process import GaussianProcessRegressor as Original
from sklearn.gaussian_process.kernels import RBF, Kernel, Matern, WhiteKernel
from sklearn.gaussian_process.kernels import ConstantKernel as Constant

from dask_gemm_mp import AccuracyWarning
from dask_gemm_mp.gaussian_process import GaussianProcessRegressor, search, tiling

#: The fewest points that go in tiles, and enough for compressed tiles.
TILED, COMPRESSED = 1025, 4200


def data(n):
    rng = np.random.default_rng(n)
    x = rng.random((n, 2))
    return x, np.sin(5 * x[:, 0]) + x[:, 1] ** 2 + 0.1 * rng.standard_normal(n)


def both(x, y, kernel, **options):
    options = {"alpha": 0.01, "optimizer": None, **options}
    return (cls(kernel, **options).fit(x, y) for cls in (GaussianProcessRegressor, Original))


def is_on_tiles(model):
    return "L_" not in vars(model)


def assert_same_model(ours, theirs, new, deviations=True):
    assert ours.log_marginal_likelihood() == pytest.approx(
        theirs.log_marginal_likelihood(), abs=1e-4
    )
    assert_allclose(*(m.predict(new, return_std=deviations) for m in (ours, theirs)), atol=1e-6)


class Forgetful(RBF):
    """Its pickle has the length that it was made with."""

    def __reduce__(self):
        return Forgetful, ()


class Extra(RBF):
    """An RBF kernel that adds `extra(X)` to ``kernel(X)``, which its `diag` of ones leaves out."""

    def __call__(self, X, Y=None, eval_gradient=False):
        found = super().__call__(X, Y, eval_gradient)
        if Y is not None:
            return found
        return (found[0] + self.extra(X), found[1]) if eval_gradient else found + self.extra(X)


class HiddenNoise(Extra):
    def extra(self, X):
        return np.diag(0.01 + 0.1 * X[:, 0])


class SharedNoise(Extra):
    def extra(self, X):
        return 0.1 * np.equal.outer(*[(1e4 * X[:, 0]).astype(int) % 50] * 2)


class OnePairSharesNoise(Extra):
    def extra(self, X):
        return np.outer(*[np.isin(X[:, 0], data(TILED)[0][[3, 700], 0])] * 2)


class NoiseByPosition(Extra):
    def extra(self, X):
        return np.diag(np.linspace(0.01, 0.5, 2000)[: len(X)])


class NoiseOnTheWholeSet(Extra):
    def extra(self, X):
        return 0.1 * np.eye(len(X)) * (len(X) == TILED)


class WrongDiagonal(Extra):
    def extra(self, X):
        return 0

    def diag(self, X):
        return np.full(len(X), 2.0)


class ScaledByItsPoints(RBF):
    def __call__(self, X, Y=None, eval_gradient=False):
        scale = (X if Y is None else Y).std()
        return super().__call__(X / scale, Y if Y is None else Y / scale, eval_gradient)


class Locked(RBF):
    def __init__(self, length_scale=1.0, length_scale_bounds=(1e-5, 1e5)):
        super().__init__(length_scale, length_scale_bounds)
        self.lock = threading.Lock()


LEVELS = np.linspace(0.01, 0.3, TILED)


@pytest.mark.parametrize(
    ("kernel", "on_tiles"),
    [
        pytest.param(2 * Matern([0.3, 0.5]) + WhiteKernel(0.01), True, id="standard"),
        pytest.param(2 * Forgetful(0.2), True, id="forgetful"),
        pytest.param(HiddenNoise(0.3), True, id="hidden noise"),
        pytest.param(2 * SharedNoise(0.3, "fixed") + WhiteKernel(0.01), True, id="shared noise"),
        pytest.param(OnePairSharesNoise(0.3), True, id="one pair"),
        pytest.param(WrongDiagonal(0.3), True, id="wrong diag"),
        pytest.param(RBF(0.3) + WhiteKernel(LEVELS, "fixed"), True, id="levels"),
        pytest.param(RBF(0.3) + 2 * WhiteKernel(LEVELS, "fixed"), False, id="scaled levels"),
        pytest.param(NoiseByPosition(0.3), False, id="noise by position"),
        pytest.param(NoiseOnTheWholeSet(0.3), False, id="noise on the whole set"),
        pytest.param(ScaledByItsPoints(), False, id="other points"),
        pytest.param(Locked(0.3), False, id="no copy"),
    ],
)
def test_a_kernel_gives_scikit_learns_model(kernel, on_tiles):
    ours, theirs = both(*data(TILED), kernel)
    assert is_on_tiles(ours) == on_tiles
    # So many new points go in tiles too, and a level for each point has a diagonal only for them.
    assert_same_model(ours, theirs, data(TILED)[0][::-1] + 0.01)
    assert_allclose(ours.L_, theirs.L_, atol=1e-8)


@pytest.mark.parametrize(
    "kernel",
    [2 * Forgetful(), 2 * SharedNoise(0.3, "fixed"), NoiseByPosition(0.3)],
    ids=["forgetful", "shared noise", "noise by position"],
)
def test_workers_get_the_kernel_at_each_theta(kernel, client):
    ours, theirs = both(*data(TILED), kernel)
    found, exact = (m.log_marginal_likelihood(kernel.theta - 1, True) for m in (ours, theirs))
    assert found[0] == pytest.approx(exact[0], abs=1e-4)
    assert_allclose(found[1], exact[1], rtol=0.02, atol=1)


def test_a_pickled_model_remembers_its_factor_for_a_forgetful_kernel():
    ours, theirs = both(*data(TILED), Forgetful(0.2))
    assert_allclose(pickle.loads(pickle.dumps(ours)).L_, theirs.L_, atol=1e-8)


def test_a_kernel_that_neither_tiles_nor_fits_is_refused(monkeypatch):
    monkeypatch.setattr(tiling, "MEMORY_LIMIT", 10**7)
    with pytest.raises(MemoryError, match=r"tiles cannot express .* their order.* as alpha"):
        GaussianProcessRegressor(NoiseByPosition()).fit(*data(TILED))


class Fixed(Kernel):
    def __init__(self):
        pass

    def diag(self, X):
        return self(X).diagonal()

    def is_stationary(self):
        return False


class LookUp(Fixed):
    table = RBF(5.0)(np.arange(40.0)[:, None])

    def __call__(self, X, Y=None):
        return self.table[X, (X if Y is None else Y).T]


class Tanimoto(Fixed):
    def __call__(self, X, Y=None):
        X, Y = X[:, None], (X if Y is None else Y)[None]
        return (X & Y).sum(2) / (X | Y).sum(2)


@pytest.mark.parametrize("n", [50, TILED])
@pytest.mark.parametrize("kernel", [LookUp(), Tanimoto()], ids=["integers", "booleans"])
def test_points_keep_their_dtype(kernel, n):
    x, y = data(n)
    if isinstance(kernel, LookUp):
        x = (40 * x[:, :1]).astype(int)
    else:
        x = np.c_[x < 0.3, x > 0.6, np.ones(n, bool)]
    ours, theirs = both(x, y, kernel)
    assert is_on_tiles(ours) == (n == TILED)
    assert_same_model(ours, theirs, x[:7])


def test_1024_points_give_scikit_learns_bits():
    ours, theirs = both(*data(1024), Matern(0.3))
    for name in ("L_", "alpha_", "log_marginal_likelihood_value_"):
        assert_array_equal(getattr(ours, name), getattr(theirs, name))


def with_own_search(base):
    class Grid(base):
        def _constrained_optimization(self, obj_func, initial_theta, bounds):
            values = {t: obj_func(np.array([t]), eval_gradient=False) for t in (-3.0, -1.0)}
            return np.array([min(values, key=values.get)]), min(values.values())

    return Grid


def with_own_prior(base):
    class Prior(base):
        def log_marginal_likelihood(self, theta=None, eval_gradient=False, clone_kernel=True):
            found = super().log_marginal_likelihood(theta, eval_gradient, clone_kernel)
            if theta is None:
                return found
            prior, slope = -500 * (theta[0] + 2) ** 2, -1000 * (theta + 2)
            return (found[0] + prior, found[1] + slope) if eval_gradient else found + prior

    return Prior


def with_own_penalty(base):
    class Penalty(base):
        def _constrained_optimization(self, obj_func, initial_theta, bounds):
            def penalized(theta):
                value, gradient = obj_func(theta)
                return value + 500 * (theta[0] + 2) ** 2, gradient + 1000 * (theta + 2)

            found = scipy.optimize.minimize(penalized, initial_theta, jac=True, tol=1e-2)
            return found.x, found.fun

    return Penalty


@pytest.mark.parametrize("n", [50, TILED])
@pytest.mark.parametrize("subclass", [with_own_search, with_own_prior, with_own_penalty])
def test_a_fit_calls_the_methods_of_a_subclass(subclass, n):
    kernel = RBF(0.14, (0.04, 0.5))
    ours, theirs = (
        subclass(base)(kernel, alpha=0.01).fit(*data(n))
        for base in (GaussianProcessRegressor, Original)
    )
    assert_allclose(ours.kernel_.theta, theirs.kernel_.theta, atol=0.01)
    assert ours.log_marginal_likelihood() == pytest.approx(
        theirs.log_marginal_likelihood(), abs=0.05
    )


def test_a_likelihood_of_a_subclass_counts_without_an_optimizer():
    ours, theirs = (
        with_own_prior(base)(RBF(), alpha=0.01, optimizer=None).fit(*data(TILED))
        for base in (GaussianProcessRegressor, Original)
    )
    assert_same_model(ours, theirs, data(3)[0])


@pytest.mark.parametrize(("before", "after"), [(60, 60), (60, 61), (TILED, 60), (TILED, TILED)])
def test_attributes_that_are_set_by_hand_count(before, after):
    x, y = data(after)
    source = Original(RBF(0.3), alpha=0.5, optimizer=None).fit(x[::-1] ** 2, y)
    ours, _ = both(*data(before), RBF(0.3))
    for name in ("X_train_", "y_train_", "L_", "alpha_"):
        setattr(ours, name, getattr(source, name))
    assert_array_equal(*(m.predict(x[:9], return_std=True) for m in (ours, source)))


@pytest.mark.parametrize("n", [60, TILED])
def test_a_new_alpha_counts_in_likelihoods_but_not_in_predictions(n):
    ours, theirs = (m.set_params(alpha=1) for m in both(*data(n), RBF(0.3)))
    assert_allclose(*(m.log_marginal_likelihood([-1.0]) for m in (ours, theirs)))
    assert_same_model(ours, theirs, data(9)[0])


def test_a_deviation_at_one_point_runs_no_task_after_the_first(request):
    ours, theirs = both(*data(1500), Matern(0.3))
    ours.predict([[0.1, 0.1]], return_std=True)
    request.getfixturevalue("no_compute")
    assert_same_model(ours, theirs, [[0.5, 0.5]])


@pytest.fixture(scope="module")
def far_from_the_model():
    """Points; targets that fit, have outliers or have a large mean; a kernel; the likelihoods."""
    x, y = data(COMPRESSED)
    outliers = np.where(np.arange(COMPRESSED) % 840 == 0, -9999, y)
    targets, kernel = np.c_[y, outliers, y + 1e4], Constant() * Matern(0.3) + WhiteKernel(0.01)
    exact = Original(kernel, optimizer=None).fit(x, targets)
    constant = np.log(exact.L_.diagonal()).sum() + COMPRESSED / 2 * np.log(2 * np.pi)
    return x, targets, kernel, -(targets * exact.alpha_).sum(0) / 2 - constant


@pytest.mark.parametrize("column", range(3), ids=["fitting", "outliers", "large mean"])
def test_the_default_tol_tightens_as_far_as_the_data_need(far_from_the_model, column):
    x, targets, kernel, exact = far_from_the_model
    ours = GaussianProcessRegressor(kernel, optimizer=None).fit(x, targets[:, column])
    assert ours.log_marginal_likelihood() == pytest.approx(exact[column], abs=0.01)
    assert (ours._covariance.factor.L.tol == 1e-8) == (column == 0)


def test_a_looser_tol_warns_of_data_that_are_far_from_the_model(far_from_the_model):
    x, targets, kernel, _ = far_from_the_model
    with pytest.warns(AccuracyWarning, match="log-likelihood"):
        GaussianProcessRegressor(kernel, optimizer=None, tol=1e-7).fit(x, targets[:, 1])


def quadratic(peak, calls, structure=0.0):
    def evaluate(theta, colours):
        calls.append((*theta, colours))
        value, gradient = -50 * float((theta - peak) @ (theta - peak)), 100 * (peak - theta)
        return search.Point(theta, value, gradient, np.zeros((1, 1)), 100 * np.eye(1), structure)

    return evaluate


@pytest.mark.parametrize(("of_sample", "start"), [(5.3, -3.0), (-3.0, 5.3)])
def test_scoring_starts_from_the_better_of_the_start_and_the_samples_optimum(of_sample, start):
    calls = []
    objective = search.Objective(quadratic(5.0, calls), quadratic(of_sample, []))
    with warnings.catch_warnings(action="error"):
        point = search.maximize(
            objective, np.array([start]), np.array([[-9.0, 9.0]]), np.array([True])
        )
    assert_allclose(point.theta, 5.0, atol=1e-6)
    assert sum(colours > 0 for _, colours in calls) == (2 if of_sample > 0 else 3)


def test_a_search_that_a_wrong_gradient_stops_far_from_the_optimum_warns():
    def evaluate(theta, colours):
        return search.Point(theta, -float(theta @ theta), 40 - 2 * theta)

    with pytest.warns(ConvergenceWarning, match="L-BFGS-B has not converged"):
        search.maximize_without_scoring(search.Objective(evaluate), np.ones(1), np.array([[-9, 9]]))
