"""`GaussianProcessRegressor`: scikit-learn's interface to `Covariance` and to the search."""

from __future__ import annotations

import math
import warnings
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
import sklearn.gaussian_process
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.gaussian_process.kernels import RBF, ConstantKernel
from sklearn.utils import check_random_state
from sklearn.utils.validation import validate_data

from dask_gemm_mp.array.algebra import check_tol
from dask_gemm_mp.devices import Floats
from dask_gemm_mp.gaussian_process import search
from dask_gemm_mp.gaussian_process.covariance import Covariance, dense_factor, is_tiled, order_for
from dask_gemm_mp.gaussian_process.gradient import COLOURS, slope
from dask_gemm_mp.runtime.events import AccuracyWarning

_Original: Any = sklearn.gaussian_process.GaussianProcessRegressor
#: With over twice this many points, L-BFGS-B runs on a sample of this size.
_SAMPLE = 2048


class GaussianProcessRegressor(_Original):  # type: ignore[misc]
    """scikit-learn's regressor, on compressed tiles, and on the cluster if there is one.

    Up to 1024 training points, it uses dense arrays in this process, and below 4096 dense tiles.

    Parameters
    ----------
    kernel, alpha, optimizer, n_restarts_optimizer, normalize_y, copy_X_train, n_targets
        As in scikit-learn, whose kernels it takes.
    random_state
        Draws the starts of the restarts. Nothing else in a fit is left to chance.
    tol
        The relative error of the covariance matrix and of its factor. Little noise tightens it, as
        in `from_kernel`. None keeps them dense.
    verbose
        Print a line for each log-likelihood that a fit evaluates.

    Attributes
    ----------
    kernel_, log_marginal_likelihood_value_, n_features_in_, feature_names_in_
        As in scikit-learn.
    X_train_, y_train_, alpha_
        Likewise, with the points in the order in which `fit` got them.
    L_
        The lower Cholesky factor for that order too. It is a dense NumPy array that nothing here
        needs, so it is made when it is first read.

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
        tol: float | None = 1e-8,
        verbose: bool = False,
    ) -> None:
        self.kernel, self.alpha, self.optimizer = kernel, alpha, optimizer
        self.n_restarts_optimizer, self.normalize_y = n_restarts_optimizer, normalize_y
        self.copy_X_train, self.n_targets, self.random_state = copy_X_train, n_targets, random_state
        self.tol, self.verbose = tol, verbose

    def fit(self, X: Any, y: Any) -> Self:
        """Choose the kernel's parameters by maximum likelihood, and condition on the data.

        Warns
        -----
        sklearn.exceptions.ConvergenceWarning
            If the log-likelihood may be more than 0.05 below its optimum, or a bound is reached.
        AccuracyWarning
            If `tol` may put the fitted model's log-likelihood off by more than 0.01.
        """
        self._validate_params()
        check_tol(self.tol)
        for name in ("L_", "alpha_", "_covariance", "log_marginal_likelihood_value_"):
            self.__dict__.pop(name, None)
        self._take(X, y)
        if self.optimizer is not None and self.kernel_.n_dims:
            best = max(map(self._optimum, self._starts()), key=lambda found: found.value)
            self.kernel_.theta = best.theta
            self.kernel_._check_bounds_params()
            if best.doubt:
                warnings.warn(best.doubt, ConvergenceWarning, stacklevel=2)
        covariance = self._covariance_for(clone(self.kernel_))
        try:
            white, self.log_marginal_likelihood_value_ = covariance.whiten(self.y_train_)
        except np.linalg.LinAlgError as error:
            raise np.linalg.LinAlgError(
                f"the matrix of {self.kernel_} on these points is not finite and positive "
                "definite; raise alpha, or add a WhiteKernel"
            ) from error
        weights = covariance.factor.solve_triangular(white, trans=True)
        self.alpha_ = weights[np.argsort(covariance.order)].reshape(self.y_train_.shape)
        self._covariance = covariance
        return self

    def _take(self, X: Any, y: Any) -> None:
        """Check the data, and set the attributes that come straight from it."""
        kernel = ConstantKernel() * RBF() if self.kernel is None else clone(self.kernel)
        X, y = validate_data(self, X, y, multi_output=True, y_numeric=True, **_form(kernel))
        targets, alpha = math.prod(y.shape[1:]), np.asarray(self.alpha, np.float64)
        if self.n_targets not in (None, targets):
            raise ValueError(f"y has {targets} targets, but n_targets is {self.n_targets}")
        if alpha.shape not in ((), (1,), (len(y),)):
            raise ValueError(
                f"alpha must be a number or one for each of {len(y)} points, not {alpha.shape}"
            )
        if not (np.isfinite(alpha) & (alpha >= 0)).all():
            raise ValueError("alpha holds variances, which must be finite and at least 0")
        self._y_train_mean, self._y_train_std = np.zeros(targets), np.ones(targets)
        if self.normalize_y:
            mean, deviation = y.mean(0, np.float64), y.std(0, np.float64)
            # A constant target has a deviation only by rounding.
            deviation = np.where(deviation > 10 * np.spacing(abs(mean)), deviation, 1.0)[()]
            y, self._y_train_mean, self._y_train_std = (y - mean) / deviation, mean, deviation
        self.X_train_, self.y_train_ = (X.copy(), y.copy()) if self.copy_X_train else (X, y)
        self.kernel_, self._alpha = kernel, np.broadcast_to(alpha, len(y)).copy()

    def _starts(self) -> list[Floats]:
        rng, bounds = check_random_state(self.random_state), self.kernel_.bounds
        if self.n_restarts_optimizer and not np.isfinite(bounds).all():
            raise ValueError("n_restarts_optimizer draws from the bounds, so they must be finite")
        return [
            self.kernel_.theta,
            *(rng.uniform(*bounds.T) for _ in range(self.n_restarts_optimizer)),
        ]

    def _optimum(self, start: Floats) -> search.Optimum:
        bounds, kernel = self.kernel_.bounds, self.kernel_.clone_with_theta(start)
        order = order_for(kernel, _widened(kernel, self.X_train_))
        evaluate = partial(self._try, order)
        if callable(self.optimizer):
            return search.by_function(self.optimizer, evaluate, start, bounds)
        if not is_tiled(len(order)):
            return search.by_lbfgs(evaluate, start, bounds)
        free = [h for h in kernel.hyperparameters if not h.fixed for _ in range(h.n_elements)]
        is_length, on_sample = np.array([h.name.endswith("length_scale") for h in free]), None
        if len(order) > 2 * _SAMPLE:
            drawn = np.random.default_rng(0).choice(len(order), _SAMPLE, replace=False)
            on_sample = partial(self._try, order[np.sort(drawn)])
        return search.by_scoring(evaluate, start, bounds, is_length, on_sample)

    def _try(self, order: Any, theta: Floats, colours: int) -> search.Point:
        # What is wrong with a trial does not matter. The fitted model warns for itself.
        with (
            warnings.catch_warnings(action="ignore", category=UserWarning),
            np.errstate(all="ignore"),
        ):
            point = self._evaluate(theta, colours, order)
        if self.verbose:
            kernel = self.kernel_.clone_with_theta(point.theta)
            print(f"{len(order)} points: log-likelihood {point.value:.3f} at {kernel}", flush=True)
        return point

    def _evaluate(self, theta: Floats, colours: int, order: Any = None) -> search.Point:
        """The log-likelihood, and unless `colours` is 0 its slope."""
        theta = np.array(theta, np.float64)
        if colours and not is_tiled(len(self.X_train_)):
            return search.Point(theta, *super().log_marginal_likelihood(theta, True))
        covariance = self._covariance_for(self.kernel_.clone_with_theta(theta), order)
        try:
            white, value = covariance.whiten(self.y_train_)
        except np.linalg.LinAlgError:
            return search.Point(theta, -math.inf, np.zeros_like(theta))
        if not (colours and theta.size):
            return search.Point(theta, value, np.zeros_like(theta))
        return search.Point(theta, value, *slope(covariance, white, colours))

    def _covariance_for(self, kernel: Any, order: Any = None) -> Covariance:
        points = _widened(kernel, self.X_train_)
        order = order_for(kernel, points) if order is None else order
        return Covariance(kernel, points, self._alpha, order, self.tol)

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
        point = self._evaluate(theta, COLOURS if eval_gradient else 0)
        if not clone_kernel:
            self.kernel_.theta = point.theta
        return (point.value, point.gradient) if eval_gradient else point.value

    def predict(self, X: Any, return_std: bool = False, return_cov: bool = False) -> Any:
        """The mean at the points `X`, with their deviations or their covariance if asked.

        Before `fit`, these are the prior's. Deviations take the points in batches.
        """
        if not hasattr(self, "X_train_") or (return_std and return_cov):
            return super().predict(X, return_std, return_cov)
        if not hasattr(self, "_covariance"):
            raise NotFittedError("the last fit failed, so there is no model to predict with")
        # Users change kernel_ after a fit, to predict one of its terms or to leave out the noise.
        covariance, kernel, scale = self._covariance, self.kernel_, self._y_train_std
        new = _widened(kernel, validate_data(self, X, reset=False, **_form(kernel)))
        weights = self.alpha_.reshape(len(self.alpha_), -1)[covariance.order]
        mean = _by_target(covariance.means(kernel, new, weights) * scale + self._y_train_mean)
        if return_cov:
            joint = kernel(new) - covariance.explained_covariance(kernel, new)
            return mean, _by_target(joint[..., None] * scale**2)
        if not return_std:
            return mean
        variances = kernel.diag(new) - covariance.explained_variances(kernel, new)
        if (least := variances.min()) < 0:
            message = f"rounding made variances as low as {least:.1e}, which are taken as 0"
            warnings.warn(message, AccuracyWarning, stacklevel=2)
        return mean, _by_target(np.sqrt(np.maximum(variances, 0))[:, None] * scale)

    def __getattr__(self, name: str) -> Any:
        # A property would be read by whatever lists attributes, such as the repr in a notebook.
        if name != "L_" or "_covariance" not in vars(self):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        kernel = self._covariance.kernel
        self.L_ = dense_factor(kernel, _widened(kernel, self.X_train_), self._alpha)
        return self.L_


def _form(kernel: Any) -> dict[str, Any]:
    """What `validate_data` is to require of the points."""
    vectors = bool(kernel.requires_vector_input)
    return {"ensure_2d": vectors, "dtype": "numeric" if vectors else None}


def _widened(kernel: Any, points: Any) -> Any:
    """Some kernels would compute in the dtype of the points, and float32 is too coarse."""
    return points.astype(np.float64, copy=False) if kernel.requires_vector_input else points


def _by_target(values: Floats) -> Floats:
    return values[..., 0] if values.shape[-1] == 1 else values
