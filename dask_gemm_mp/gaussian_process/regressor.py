"""`GaussianProcessRegressor`: scikit-learn's code for few points, and tiles for many."""

from __future__ import annotations

import math
import warnings
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
import sklearn.gaussian_process
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.gaussian_process.kernels import RBF, ConstantKernel
from sklearn.utils import check_random_state
from sklearn.utils.validation import validate_data

from dask_gemm_mp.gaussian_process import search
from dask_gemm_mp.gaussian_process.covariance import DEFAULT_TOL, Covariance, is_tiled, order_points
from dask_gemm_mp.gaussian_process.gradient import COLOURS
from dask_gemm_mp.gaussian_process.prediction import CrossCovariance
from dask_gemm_mp.gaussian_process.tiling import Untileable, check_dense_fits
from dask_gemm_mp.gaussian_process.trials import Trials, report
from dask_gemm_mp.product.options import check_tol
from dask_gemm_mp.runtime import progress
from dask_gemm_mp.runtime.callers import warn
from dask_gemm_mp.runtime.events import AccuracyWarning
from dask_gemm_mp.tile.devices import Floats, Mask

_Original: Any = sklearn.gaussian_process.GaussianProcessRegressor
#: With over twice this many points, L-BFGS-B runs on a sample of this size.
_SAMPLE_POINTS = 2048


class GaussianProcessRegressor(_Original):  # type: ignore[misc]
    """scikit-learn's regressor, on compressed tiles, and on the cluster if there is one.

    Up to 1024 training points, and for a kernel that tiles cannot express, it runs scikit-learn's
    own code in this process. Below 4096 points the tiles are dense.

    Parameters
    ----------
    kernel, alpha, optimizer, n_restarts_optimizer, normalize_y, copy_X_train, n_targets
        As in scikit-learn, whose kernels it takes.
    random_state
        Draws the starts of the restarts. Nothing else in a fit is left to chance.
    tol
        The relative error of the covariance matrix and of its factor. It is lowered if there is
        little noise, as in `from_kernel`. A `tol` of 1e-8 or less is also lowered if the data are
        far from the model. None keeps the tiles dense.
    verbose
        Print a line for each log-likelihood that is evaluated.

    Attributes
    ----------
    kernel_, log_marginal_likelihood_value_, n_features_in_, feature_names_in_
        As in scikit-learn.
    X_train_, y_train_, alpha_
        As in scikit-learn, with the points in the order in which `fit` got them.
    L_
        The lower Cholesky factor for that order too, as a NumPy array. Tiles do not need it, so
        after a fit on tiles it is made when it is first read, and is read-only.

    Examples
    --------
    >>> from sklearn.gaussian_process.kernels import Matern
    >>> x = np.random.default_rng(0).random((1100, 1))
    >>> model = GaussianProcessRegressor(Matern(), alpha=1e-4, optimizer=None)
    >>> model.fit(x, np.sin(x[:, 0])).predict([[0.5]]).round(3)
    array([0.479])
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **_Original._parameter_constraints,
        "tol": "no_validation",
        "verbose": ["verbose"],
    }

    def __init__(
        self,
        kernel: Any = None,
        *,
        alpha: Any = 1e-10,
        optimizer: Any = "fmin_l_bfgs_b",
        n_restarts_optimizer: int = 0,
        normalize_y: bool = False,
        copy_X_train: bool = True,
        n_targets: int | None = None,
        random_state: Any = None,
        tol: float | None = DEFAULT_TOL,
        verbose: bool = False,
    ) -> None:
        self.kernel = kernel
        self.alpha = alpha
        self.optimizer = optimizer
        self.n_restarts_optimizer = n_restarts_optimizer
        self.normalize_y = normalize_y
        self.copy_X_train = copy_X_train
        self.n_targets = n_targets
        self.random_state = random_state
        self.tol = tol
        self.verbose = verbose

    @progress.stage("Fitting")
    def fit(self, X: Any, y: Any) -> Self:
        """Choose the kernel's parameters by maximum likelihood, and condition on the data.

        Warns
        -----
        sklearn.exceptions.ConvergenceWarning
            If the log-likelihood may be more than 0.05 below its optimum, or a bound is reached.
        AccuracyWarning
            If a `tol` above 1e-8 may put the fitted model's log-likelihood off by more than 0.01.

        Raises
        ------
        MemoryError
            If tiles cannot express the kernel, and its dense matrix does not fit this process.
        """
        self._validate_params()
        check_tol(self.tol)
        # If this fit fails, the model must not predict from the last one.
        for name in ("L_", "alpha_", "_covariance", "log_marginal_likelihood_value_"):
            self.__dict__.pop(name, None)
        if not np.all(np.isfinite(self.alpha) & (self.alpha >= 0)):
            raise ValueError("alpha holds variances, which must be finite and at least 0")
        if np.ndim(self.alpha) > 1:
            raise ValueError(f"alpha must be a number or 1-D, not of shape {self.alpha.shape}")
        shape = np.asarray(y).shape
        if shape and is_tiled(shape[0]) and self._accepts_targets(shape):
            try:
                return self._fit_tiles(X, y)
            except Untileable as reason:
                derivatives = 0 if self.optimizer is None else self.kernel_.n_dims
                check_dense_fits(reason, (shape[0], shape[0]), derivatives)
        super().fit(X, y)
        return self

    def _accepts_targets(self, shape: tuple[int, ...]) -> bool:
        """Whether y may have this shape. If not, scikit-learn's `fit` says why before any work."""
        suits_alpha = np.size(self.alpha) in (1, shape[0])
        return suits_alpha and self.n_targets in (None, math.prod(shape[1:]))

    def _fit_tiles(self, X: Any, y: Any) -> Self:
        """The steps of scikit-learn's `fit`, with the same calls of methods that users override."""
        self._set_training_data(X, y)
        value = None
        covariance = None
        if self.optimizer is not None and self.kernel_.n_dims:
            value, covariance = self._optimize()
        elif self._has_own_likelihood():
            value = self.log_marginal_likelihood(self.kernel_.theta, clone_kernel=False)
        try:
            if covariance is None:
                order = order_points(self.kernel_, self.X_train_)
                covariance = Covariance(self.kernel_, self.X_train_, self.alpha, order, self.tol)
            white, plain_value = covariance.whiten(self.y_train_)
        except np.linalg.LinAlgError as error:
            raise np.linalg.LinAlgError(
                f"the matrix of {self.kernel_} on these points is not finite and positive "
                "definite; raise alpha, or add a WhiteKernel"
            ) from error
        covariance.warn_if_inaccurate()
        weights = covariance.factor.solve_triangular(white, trans=True)
        self.alpha_ = weights[np.argsort(covariance.order)].reshape(self.y_train_.shape)
        self.log_marginal_likelihood_value_ = np.float64(plain_value if value is None else value)
        self._covariance = covariance
        return self

    def _set_training_data(self, X: Any, y: Any) -> None:
        """Check the data, and set the attributes that come straight from it."""
        self.kernel_ = ConstantKernel() * RBF() if self.kernel is None else clone(self.kernel)
        self._rng = check_random_state(self.random_state)
        required = _require_of_points(self.kernel_)
        X, y = validate_data(self, X, y, multi_output=True, y_numeric=True, **required)
        targets = math.prod(y.shape[1:])
        self._y_train_mean = np.zeros(targets)
        self._y_train_std = np.ones(targets)
        if self.normalize_y:
            mean = y.mean(0, np.float64)
            deviation = y.std(0, np.float64)
            # A constant target has a deviation only by rounding.
            deviation = np.where(deviation > 10 * np.spacing(abs(mean)), deviation, 1.0)[()]
            y = (y - mean) / deviation
            self._y_train_mean = mean
            self._y_train_std = deviation
        self.X_train_ = X.copy() if self.copy_X_train else X
        self.y_train_ = y.copy() if self.copy_X_train else y

    def _has_own_likelihood(self) -> bool:
        """Whether the user has replaced `log_marginal_likelihood`, as to add a prior."""
        function = getattr(self.log_marginal_likelihood, "__func__", None)
        return function is not GaussianProcessRegressor.log_marginal_likelihood

    def _optimize(self) -> tuple[float, Covariance | None]:
        """Give `kernel_` the best theta from all starts.

        Return its log-likelihood, and its covariance if that was the last to be factored.
        """
        start = self.kernel_.theta
        bounds = self.kernel_.bounds
        if self.n_restarts_optimizer and not np.isfinite(bounds).all():
            raise ValueError("n_restarts_optimizer requires that all bounds are finite")
        optima = []
        trials = None
        for restart in range(1 + self.n_restarts_optimizer):
            if restart:
                start = self._rng.uniform(*bounds.T)
            if trials is not None:
                trials.latest = None
            trials = None if self._has_own_likelihood() else self._make_trials(start)
            objective = self._make_objective(trials)
            theta, least = self._constrained_optimization(objective, start, bounds)
            optima.append((least, theta, objective))
        least, theta, objective = min(optima, key=lambda optimum: optimum[0])
        self.kernel_.theta = theta
        self.kernel_._check_bounds_params()
        if message := objective.describe_gap(theta, least, bounds):
            warn(message, ConvergenceWarning)
        order = order_points(self.kernel_, self.X_train_)
        return -float(least), trials.take_covariance(theta, order) if trials else None

    def _make_objective(self, trials: Trials | None) -> search.Objective:
        if trials is None:
            return search.Objective(self._evaluate_own_likelihood)
        count = len(trials.order)
        on_sample = None
        if count > 2 * _SAMPLE_POINTS:
            drawn = np.random.default_rng(0).choice(count, _SAMPLE_POINTS, replace=False)
            on_sample = replace(trials, order=trials.order[np.sort(drawn)], keeps_latest=False)
        # Ranks and formats jump as theta moves, so only dense tiles give a smooth function.
        wants_compression = self.tol is not None and self.tol > DEFAULT_TOL
        smooth = trials if wants_compression else replace(trials, tol=None, keeps_latest=False)
        return search.Objective(trials, on_sample, smooth)

    def _make_trials(self, start: Floats) -> Trials:
        """All thetas use the spatial order for `start`, so their gradients use the same probes."""
        points = np.asarray(self.X_train_)
        targets = np.asarray(self.y_train_)
        order = order_points(self.kernel_.clone_with_theta(start), points)
        return Trials(self.kernel_, points, targets, self.alpha, order, self.tol, self.verbose)

    def _constrained_optimization(self, obj_func: Any, initial_theta: Any, bounds: Any) -> Any:
        """The theta within `bounds` at which `obj_func` is least, and its value there."""
        if not isinstance(obj_func, search.Objective) or self.optimizer != "fmin_l_bfgs_b":
            return super()._constrained_optimization(obj_func, initial_theta, bounds)
        bounds = np.asarray(bounds, float)
        # Scoring knows the curvature of the plain log-likelihood only.
        if self._has_own_likelihood():
            point = search.maximize_without_scoring(obj_func, initial_theta, bounds)
        else:
            point = search.maximize(obj_func, initial_theta, bounds, _mark_lengths(self.kernel_))
        return point.theta, -point.value

    def _evaluate_own_likelihood(self, theta: Floats, colours: int) -> search.Point:
        theta = np.array(theta, np.float64)
        with warnings.catch_warnings(action="ignore", category=AccuracyWarning):
            if colours:
                value, gradient = self.log_marginal_likelihood(
                    theta, eval_gradient=True, clone_kernel=False
                )
                return search.Point(theta, value, gradient)
            value = self.log_marginal_likelihood(theta, clone_kernel=False)
            return search.Point(theta, value, np.zeros_like(theta))

    @progress.stage("Evaluating a likelihood")
    def log_marginal_likelihood(
        self, theta: Any = None, eval_gradient: bool = False, clone_kernel: bool = True
    ) -> Any:
        """The log-likelihood of the training data at `theta`, or else that of the fitted model.

        With `eval_gradient` it comes with its gradient, whose traces are estimated by fixed probes
        above 1024 points. Without `clone_kernel`, `kernel_` takes on `theta`.
        """
        if not hasattr(self, "X_train_"):
            raise NotFittedError("a log-likelihood needs data, so call fit first")
        if theta is None:
            return super().log_marginal_likelihood(None, eval_gradient)
        count = len(self.X_train_)
        if is_tiled(count):
            trials = replace(self._make_trials(theta), warns=True)
            if not clone_kernel:
                self.kernel_.theta = theta
            try:
                point = trials(theta, COLOURS if eval_gradient else 0)
                value = np.float64(point.value)
                return (value, point.gradient) if eval_gradient else value
            except Untileable as reason:
                check_dense_fits(reason, (count, count), len(theta) if eval_gradient else 0)
        found = super().log_marginal_likelihood(theta, eval_gradient, clone_kernel)
        if self.verbose:
            value = found[0] if eval_gradient else found
            report(self.kernel_.clone_with_theta(theta), value, count)
        return found

    @progress.stage("Sampling")
    def sample_y(self, X: Any, n_samples: int = 1, random_state: Any = 0) -> Any:
        """Samples of the process at `X`, which scikit-learn draws from `predict`'s covariance."""
        return super().sample_y(X, n_samples, random_state)

    @progress.stage("Predicting")
    def predict(self, X: Any, return_std: bool = False, return_cov: bool = False) -> Any:
        """The mean at the points `X`, with their deviations or their covariance if asked.

        Before `fit`, these are the prior's. On tiles, deviations take the points in batches.
        """
        if hasattr(self, "X_train_") and not hasattr(self, "alpha_"):
            raise NotFittedError("the last fit failed, so there is no model to predict with")
        # An L_ among the attributes is scikit-learn's or the user's, and is the factor to use.
        on_tiles = "_covariance" in vars(self) and "L_" not in vars(self)
        wants_both = return_std and return_cov  # scikit-learn has the error for that.
        if not on_tiles or not hasattr(self, "X_train_") or wants_both:
            return super().predict(X, return_std, return_cov)
        # Users change kernel_ after a fit, to predict one of its terms or to leave out the noise.
        kernel = self.kernel_
        scale = self._y_train_std
        new = validate_data(self, X, reset=False, **_require_of_points(kernel))
        cross = CrossCovariance(kernel, new, np.asarray(self.X_train_))
        weights = self.alpha_.reshape(len(self.alpha_), -1)
        mean = _drop_single_target(cross.multiply(weights) * scale + self._y_train_mean)
        if return_cov:
            joint = kernel(cross.new) - cross.explain_covariance(self._covariance)
            return mean, _drop_single_target(joint[..., None] * scale**2)
        if not return_std:
            return mean
        variances = kernel.diag(cross.new) - cross.explain_variances(self._covariance)
        least = variances.min()
        if least < 0:
            message = f"Predicted variances smaller than 0, down to {least:.1e}, are taken as 0"
            warn(message, AccuracyWarning)
        return mean, _drop_single_target(np.sqrt(np.maximum(variances, 0))[:, None] * scale)

    def __getattr__(self, name: str) -> Any:
        # A property would be read by whatever lists attributes, such as the repr in a notebook.
        if name != "L_" or "_covariance" not in vars(self):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return self._covariance.dense_factor


def _mark_lengths(kernel: Any) -> Mask:
    """Whether each entry of the kernel's theta belongs to a length scale."""
    marks = []
    for parameter in kernel.hyperparameters:
        if not parameter.fixed:
            marks += [parameter.name.endswith("length_scale")] * parameter.n_elements
    return np.array(marks)


def _require_of_points(kernel: Any) -> dict[str, Any]:
    """The arguments of `validate_data` for the points. A kernel may take objects, not vectors."""
    vectors = bool(kernel.requires_vector_input)
    return {"ensure_2d": vectors, "dtype": "numeric" if vectors else None}


def _drop_single_target(values: Floats) -> Floats:
    return values[..., 0] if values.shape[-1] == 1 else values
