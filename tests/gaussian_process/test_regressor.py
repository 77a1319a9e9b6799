"""The regressor against scikit-learn's, both on dense arrays and on tiles."""

import inspect
import pickle
import subprocess
import sys
import warnings
from functools import partial

import numpy as np
import pandas as pd
import pytest
import scipy.optimize
from distributed import futures_of
from numpy.testing import assert_allclose
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.gaussian_process import GaussianProcessRegressor as Original
from sklearn.gaussian_process import kernels
from sklearn.gaussian_process.kernels import RBF, Matern, WhiteKernel
from sklearn.gaussian_process.kernels import ConstantKernel as Constant
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from dask_gemm_mp import AccuracyWarning
from dask_gemm_mp.gaussian_process import (
    GaussianProcessRegressor,
    covariance,
    gradient,
    prediction,
    regressor,
    search,
)
from dask_gemm_mp.gaussian_process.derivatives import differentiate
from support import stock_cluster

START = Constant() * Matern() + WhiteKernel()
FITTED = Constant() * Matern(0.3) + WhiteKernel(0.01)


def data(n, dimension=2, targets=None, frequency=5):
    rng = np.random.default_rng(n)
    x = rng.random((n, dimension))
    y = np.sin(frequency * x[:, :1] + np.arange(targets or 1)) + x[:, -1:] ** 2
    y += 0.1 * rng.standard_normal(y.shape)
    return x, y if targets else y[:, 0]


def both(x, y, *args, **options):
    return (cls(*args, **options).fit(x, y) for cls in (GaussianProcessRegressor, Original))


def assert_same_predictions(ours, theirs, new):
    for options in ({"return_std": True}, {"return_cov": True}):
        pairs = zip(ours.predict(new, **options), theirs.predict(new, **options), strict=True)
        for found, expected in pairs:
            assert_allclose(found, expected, rtol=0, atol=2e-5, strict=True)


class Letters(kernels.GenericKernelMixin, kernels.Kernel):
    """An RBF kernel on how often words have each of three letters."""

    def __init__(self, length=2.0):
        self.length = length

    hyperparameter_length = kernels.Hyperparameter("length", "numeric", (0.1, 100))

    def __call__(self, X, Y=None, eval_gradient=False):
        counts = (w if w is None else np.char.count(np.c_[w], list("abc")) for w in (X, Y))
        return RBF(self.length)(*counts, eval_gradient)

    def diag(self, X):
        return np.ones(len(X))

    def is_stationary(self):
        return False


def test_estimator_checks():
    with warnings.catch_warnings(action="ignore"):
        check_estimator(GaussianProcessRegressor())


def test_estimator_checks_on_tiles(tiled):
    with warnings.catch_warnings(action="ignore"):
        check_estimator(GaussianProcessRegressor(alpha=1e-3, optimizer=None))


@pytest.mark.parametrize(
    "kernel",
    [
        *(Matern(length, nu=nu) for nu in (0.5, 1.5, 2.5, np.inf) for length in (0.4, [0.3, 2])),
        2 * RBF([0.3, 2]) + Constant(3) + WhiteKernel(0.1, "fixed"),
        Constant(2, "fixed") * (RBF(0.5, "fixed") + WhiteKernel(0.1)) * kernels.DotProduct(),
        (kernels.RationalQuadratic() + WhiteKernel()) ** 2 * kernels.ExpSineSquared(),
    ],
    ids=str,
)
def test_derivatives_are_scikit_learns(kernel):
    x = data(12)[0][[*range(12), 0]]
    value, by_theta = kernel(x, eval_gradient=True)
    expected = np.dstack([value, by_theta])
    for points, block in [((x,), expected), ((x[:5], x[5:]), expected[:5, 5:])]:
        value, by_theta = differentiate(kernel, *points)
        assert_allclose(np.dstack(np.broadcast_arrays(value, *by_theta)), block, atol=1e-13)


@pytest.mark.parametrize(("targets", "normalize"), [(None, False), (3, True)])
def test_attributes_and_predictions_are_in_the_users_order(either, targets, normalize):
    x, y = data(600, targets=targets)
    kernel = 2 * (Matern([0.3, 0.6]) + WhiteKernel(0.01)) * kernels.DotProduct()
    options = {"alpha": np.linspace(0, 0.1, 600), "optimizer": None, "normalize_y": normalize}
    ours, theirs = both(x, y, kernel, **options)
    assert ("L_" in dict(inspect.getmembers(ours))) == (either == "dense")
    for name in ("X_train_", "y_train_", "alpha_", "L_", "log_marginal_likelihood_value_"):
        assert_allclose(getattr(ours, name), getattr(theirs, name), 0, 1e-3, strict=True)
    for count in (1, 40):
        assert_same_predictions(ours, theirs, data(count)[0])
    assert ours.score(x, y) == pytest.approx(theirs.score(x, y))
    assert_allclose(ours.sample_y(x[:1], 2), theirs.sample_y(x[:1], 2), atol=1e-3, strict=True)
    assert ours.fit(x[:50].repeat(12, 0), y).L_[1, 0] != pytest.approx(theirs.L_[1, 0])


def test_deviations_at_many_points_come_in_batches(either, monkeypatch):
    monkeypatch.setattr(prediction, "_BATCH_ENTRIES", 1)
    ours, theirs = both(*data(600, targets=1), FITTED, optimizer=None, normalize_y=True)
    new = data(2100)[0]
    assert_allclose(
        *(m.predict(new, return_std=True) for m in (ours, theirs)), atol=1e-5, strict=True
    )


@pytest.mark.parametrize("targets", [None, 6])
def test_the_gradient_is_within_its_stated_error(tiled, targets):
    ours, theirs = both(*data(600, targets=targets), FITTED + Constant(0.1), optimizer=None)
    theta = ours.kernel_.theta + 0.3
    value, exact = theirs.log_marginal_likelihood(theta, True)
    point = ours._make_trials(theta)(theta, gradient.COLOURS)
    assert point.value == pytest.approx(value, abs=0.01)
    errors = np.sqrt(point.scatter.diagonal())
    assert (abs(point.gradient - exact) < 4 * errors).all()
    assert (errors**2 < (targets or 1) * point.information.diagonal() / 16)[:3].all()
    assert_allclose(ours._make_trials(theta)(theta, 600).gradient, exact, rtol=1e-4)
    assert_allclose(ours.log_marginal_likelihood(theta, True)[1], point.gradient)


def test_the_information_is_that_of_its_formula(tiled):
    x, y = data(600, targets=2)
    model = GaussianProcessRegressor(FITTED, optimizer=None).fit(x, y)
    k, d = FITTED(x, eval_gradient=True)
    products = np.einsum("ijp,jt->tip", d, np.linalg.solve(k, y))
    expected = sum(p.T @ np.linalg.solve(k, p) for p in products) / 2
    assert_allclose(
        model._make_trials(FITTED.theta)(FITTED.theta, 2).information, expected, rtol=1e-3
    )


@pytest.mark.parametrize(
    ("kernel", "options"),
    [
        (START, {"targets": 2}),
        (Constant() * RBF([1, 1, 1]) + WhiteKernel(), {"dimension": 3}),
        (Constant(1, "fixed") * kernels.RationalQuadratic(0.3) + WhiteKernel(0.1), {}),
    ],
    ids=["targets", "anisotropic", "fixed"],
)
def test_a_fit_reaches_scikit_learns_optimum(tiled, kernel, options):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*close to the specified")
        ours, theirs = both(*data(200, **options), kernel)
    reached = theirs.log_marginal_likelihood(ours.kernel_.theta)
    assert reached > theirs.log_marginal_likelihood_value_ - 0.05
    assert ours.log_marginal_likelihood() == pytest.approx(reached, abs=0.01)


@pytest.mark.parametrize("rescue", ["none", "sample", "lengths"])
def test_a_fit_escapes_from_taking_the_signal_for_noise(tiled, monkeypatch, capsys, rescue):
    monkeypatch.setattr(regressor, "_SAMPLE_POINTS", 100)
    if rescue != "sample":
        monkeypatch.setattr(search, "_approach", lambda evaluate, start, _: evaluate(start, 0))
    if rescue != "lengths":
        monkeypatch.setattr(search, "_MOST_STRUCTURE", np.inf)
    x, y = data(220, 1, frequency=40)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        model = GaussianProcessRegressor(Constant() * RBF() + WhiteKernel(), verbose=True)
        assert (model.fit(5 * x, 3 * y).score(5 * x, 3 * y) > 0.9) == (rescue != "none")
    assert {line.split()[0] for line in capsys.readouterr().out.splitlines()} == {"100", "220"}


def test_a_fit_takes_more_probes_or_warns(tiled, monkeypatch):
    monkeypatch.setattr(search, "COLOURS", 2)
    ours, theirs = both(*data(200), FITTED)
    assert ours.log_marginal_likelihood() > theirs.log_marginal_likelihood() - 0.05
    monkeypatch.setattr(search, "_MOST_COLOURS", 2)
    with pytest.warns(ConvergenceWarning, match="below its optimum"):
        ours.fit(*data(200))


def test_few_points_give_scikit_learns_fit_and_restarts():
    kernel = Constant() * RBF(1e-4) + WhiteKernel()
    ours, theirs = both(*data(40), kernel, n_restarts_optimizer=4, random_state=1)
    assert_allclose(ours.kernel_.theta, theirs.kernel_.theta)
    assert kernel.k1.k2.length_scale == 1e-4


def test_an_optimizer_of_the_user_is_judged(tiled):
    def stay(objective, theta, bounds):
        return theta, objective(theta)[0]

    def without_gradients(objective, theta, bounds):
        found = scipy.optimize.minimize_scalar(
            lambda t: objective([t], eval_gradient=False), bounds=(-3, 1), options={"xatol": 0.05}
        )
        return [found.x], found.fun

    x, y = data(100)
    with pytest.warns(ConvergenceWarning, match="below its optimum"):
        GaussianProcessRegressor(START, optimizer=stay).fit(x, y)
    ours, theirs = both(x, y, Matern(), alpha=0.01, optimizer=without_gradients)
    assert_allclose(ours.kernel_.theta, theirs.kernel_.theta, atol=1e-4)


def test_an_optimizer_of_the_user_may_take_finite_differences(tiled):
    def differences(objective, theta, bounds):
        value = partial(objective, eval_gradient=False)
        slopes.append(scipy.optimize.approx_fprime(theta, value))
        return theta, value(theta)

    slopes = []
    ours, _ = both(*data(600), Matern(0.3), alpha=0.01, optimizer=differences)
    assert ours._covariance.factor.L.tol == 1e-8
    assert_allclose(*slopes, rtol=1e-3)


def test_a_trial_far_below_an_earlier_one_is_not_tightened(tiled):
    x, y = data(600)
    for rival, is_tightened in [(-np.inf, True), (0.0, False)]:
        matrix = covariance.Covariance(FITTED, x, 0.0, covariance.order_points(FITTED, x), 1e-8)
        matrix.whiten(1e4 * y, rival)
        assert (matrix.factor.L.tol != 1e-8) == is_tightened


def test_the_default_tol_tightens_where_there_is_no_noise(tiled):
    x = data(600)[0]
    ours, theirs = both(x, np.sin(5 * x[:, 0]), Matern(1.0), alpha=0, optimizer=None)
    assert ours.log_marginal_likelihood() == pytest.approx(
        theirs.log_marginal_likelihood(), abs=0.01
    )


def test_a_bound_warns_once(tiled):
    kernel = Matern(0.5, (0.5, 0.5)) + WhiteKernel(1, (0.5, 2))
    with pytest.warns(ConvergenceWarning, match="close to the specified lower") as caught:
        model = GaussianProcessRegressor(kernel).fit(*data(100))
    assert len(caught) == 2
    assert_allclose(np.exp(model.kernel_.theta), 0.5)


def test_only_the_fitted_model_warns_of_its_accuracy(tiled):
    def twice(objective, theta, bounds):
        return theta, min(objective(theta + step, eval_gradient=False) for step in (0, 0.1))

    model = GaussianProcessRegressor(Matern(0.03, nu=0.5), alpha=0, optimizer=twice, tol=1e-2)
    with pytest.warns(AccuracyWarning, match="likelihood") as caught:
        model.fit(*data(600))
    assert len(caught) == 1


def test_one_term_of_the_fitted_kernel_predicts_alone(either):
    ours, theirs = both(*data(300), FITTED + kernels.DotProduct(), optimizer=None)
    for model in (ours, theirs):
        model.kernel_ = model.kernel_.k1.k1
    assert_same_predictions(ours, theirs, data(40)[0])


def test_a_constant_target(either):
    x, kernel = data(50)[0], Matern(0.3, "fixed") + WhiteKernel(0.1)
    with pytest.warns(ConvergenceWarning, match="lower bound"):
        model = GaussianProcessRegressor(kernel, normalize_y=True).fit(x, np.full(50, 0.1))
    assert_allclose(model.predict(x + 0.1), 0.1)


def test_words_as_points(either):
    rng = np.random.default_rng(0)
    words = ["".join(rng.choice(list("abc"), rng.integers(1, 12))) for _ in range(300)]
    y = np.sin([word.count("a") for word in words]) + 0.1 * rng.standard_normal(300)
    ours, theirs = both(words, y, Letters() + WhiteKernel(0.1), optimizer=None)
    assert_same_predictions(ours, theirs, words[:40])
    found, exact = (m.log_marginal_likelihood([0, -2], True)[1] for m in (ours, theirs))
    assert_allclose(found, exact, rtol=0.1)


def test_data_frames_of_float32(tiled):
    x, y = (values.astype(np.float32) for values in data(300))
    frame, kernel = (
        pd.DataFrame(x, columns=["u", "v"]),
        kernels.DotProduct() ** 2 + WhiteKernel(0.01),
    )
    ours = GaussianProcessRegressor(kernel, optimizer=None).fit(frame, pd.Series(y))
    exact = Original(kernel, optimizer=None).fit(frame.astype(float), y.astype(float))
    assert ours.log_marginal_likelihood() == pytest.approx(
        exact.log_marginal_likelihood(), abs=0.01
    )
    assert_allclose(ours.predict(frame), exact.predict(frame.astype(float)), atol=1e-5)
    with pytest.raises(ValueError, match="feature names"):
        ours.predict(frame[["v", "u"]])


@pytest.mark.parametrize(("dimension", "tol"), [(2, 1e-8), (50, None)])
def test_only_points_with_low_rank_are_compressed(tiled, dimension, tol):
    x, y = data(800, dimension)
    ours, theirs = both(x, y, Matern(dimension / 4), alpha=0.1, optimizer=None)
    lower = ours._covariance.factor.L
    assert (lower.ranks >= 0).any() == (lower.tol is not None) == (tol is not None)
    assert_same_predictions(ours, theirs, x[:3] + 0.01)


def test_before_a_fit_it_is_the_prior():
    ours, theirs = (cls(FITTED, n_targets=2) for cls in (GaussianProcessRegressor, Original))
    assert_same_predictions(ours, theirs, data(5)[0])
    assert not hasattr(ours, "L_")
    with pytest.raises(NotFittedError):
        ours.log_marginal_likelihood(FITTED.theta)


def test_a_grid_search_over_a_pipeline(tiled):
    def scores(cls):
        pipeline = make_pipeline(StandardScaler(), cls(Matern(), optimizer=None))
        grid = {"gaussianprocessregressor__alpha": [0.01, 10]}
        return GridSearchCV(pipeline, grid, cv=2).fit(*data(100)).cv_results_["mean_test_score"]

    assert_allclose(scores(GaussianProcessRegressor), scores(Original), atol=1e-5)


def test_a_model_outlives_its_cluster(tiled):
    x, y = data(600)
    with stock_cluster() as client:
        ours, theirs = both(x, y, FITTED, optimizer=None)
        found, exact = (m.log_marginal_likelihood(START.theta, True)[1] for m in (ours, theirs))
        assert_allclose(found, exact, atol=0.5)
        assert_same_predictions(ours, theirs, x[:40])
        client.cancel(futures_of(ours._covariance.factor.L))
        assert_same_predictions(ours, theirs, x[:1])
        pickled = pickle.dumps(ours)
    assert len(pickled) < 200 * len(x)
    for model in (ours, pickle.loads(pickled)):
        assert_same_predictions(model, theirs, x[:40])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"alpha": np.ones(3)}, "same number of entries as y"),
        ({"alpha": -np.ones(20)}, "at least 0"),
        ({"alpha": np.ones((20, 1))}, "1-D"),
        ({"n_targets": 2}, "n_targets.* 2"),
        ({"tol": -1}, "tol"),
        ({"optimizer": "newton"}, "optimizer"),
        ({"kernel": RBF(1, (1, np.inf)), "n_restarts_optimizer": 1}, "bounds are finite"),
    ],
)
def test_bad_parameters(either, options, message):
    with pytest.raises(ValueError, match=message):
        GaussianProcessRegressor(**options).fit(*data(20))


def test_a_singular_matrix(either):
    x, y = np.zeros((20, 1)), np.arange(20.0)
    model = GaussianProcessRegressor(RBF() + WhiteKernel(), alpha=0, optimizer=None).fit(x, y)
    assert model.log_marginal_likelihood([0, -800]) == -np.inf
    with pytest.raises(np.linalg.LinAlgError, match="alpha"):
        model.set_params(kernel=RBF(), optimizer="fmin_l_bfgs_b").fit(x, y)
    with pytest.raises(NotFittedError):
        model.predict(x)


def test_only_the_regressor_needs_scikit_learn():
    program = (
        "import sys; sys.modules['sklearn'] = None; import dask_gemm_mp; print('imported'); "
        "import dask_gemm_mp.gaussian_process"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "imported\n"
    assert "pip install 'dask-gemm-mp[sklearn]'" in done.stderr
