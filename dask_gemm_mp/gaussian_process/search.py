"""The search for the theta of the largest log-likelihood, and how far below it the search ends.

Theta holds the logarithms of the kernel's free parameters. The gap of a theta is the
log-likelihood that is left to gain there.

L-BFGS-B runs first, and chooses among local optima as it does for scikit-learn. Its line search
cannot finish with a gradient that probes have estimated, so scoring takes over. Scoring is Newton's
method in a trust region, with the average information for the Hessian. It takes far fewer steps.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import scipy.optimize
from sklearn.exceptions import ConvergenceWarning

from dask_gemm_mp.gaussian_process.gradient import COLOURS
from dask_gemm_mp.runtime.callers import warn
from dask_gemm_mp.tile.devices import Floats, Mask

#: A fit warns if its gap may be larger than this.
_MOST_GAP = 0.05
#: Scoring takes over from L-BFGS-B at this gap.
_NEAR = 0.5
#: Scoring ends at this gap.
_ENOUGH = 2e-3
#: On a plateau a small slope may lead to a large gain, so both searches go on to this gap there.
_FLAT = 1e-5
#: The number of colours grows fourfold while the probes' error costs more log-likelihood than this.
_MOST_LOSS = 0.005
_MOST_COLOURS = 512
#: The trust region is a box in theta. These are its first and its largest half side.
_RADIUS = 1.0
_MOST_RADIUS = 3.0
_MOST_STEPS = 100
#: Over a shorter step in theta than this, the error of a gradient may hide its change.
_LEAST_SECANT = 1e-3
#: Residuals with a larger `Slope.structure` than this still hold signal.
_MOST_STRUCTURE = 4.0
#: In that case the starting lengths are multiplied by each of these, and tried again.
_OTHER_LENGTHS = 4.0 ** np.arange(-3, 3)


class Point(NamedTuple):
    """A log-likelihood, with the fields of its `Slope` as far as they are known."""

    theta: Floats
    value: float
    gradient: Floats
    scatter: Any = None
    information: Any = None
    structure: float = 0.0


#: A function from a theta and a number of colours to a `Point`. With 0 colours it has no slope.
Evaluate = Callable[[Floats, int], Point]


class Objective:
    """The function that an optimizer gets: minus the log-likelihood, and minus its gradient.

    It keeps the points that it has seen, so that the optimizer's result can be judged.

    `on_sample` is the log-likelihood of a sample of the data, if they are large. Values without a
    gradient come from `smooth`, because the optimizer may take finite differences of them.
    """

    def __init__(
        self, evaluate: Evaluate, on_sample: Evaluate | None = None, smooth: Evaluate | None = None
    ) -> None:
        self._evaluate = evaluate
        self.on_sample = on_sample
        self._smooth = evaluate if smooth is None else smooth
        self.seen: list[Point] = []

    def __call__(self, theta: Floats, eval_gradient: bool = True) -> Any:
        if eval_gradient:
            point = self.evaluate(theta, COLOURS)
            return -point.value, -point.gradient
        point = self._smooth(theta, 0)
        self.seen.append(point)
        return -point.value

    def evaluate(self, theta: Floats, colours: int) -> Point:
        point = self._evaluate(theta, colours)
        self.seen.append(point)
        return point

    def describe_gap(self, theta: Floats, least: float, bounds: Floats) -> str | None:
        """A warning's text if an optimizer, which ended with `least` at `theta`, fell short."""
        with_slope = [point for point in self.seen if point.information is not None]
        if not with_slope:
            return None
        at_theta = [point for point in with_slope if np.array_equal(point.theta, theta)]
        point = at_theta[-1] if at_theta else self.evaluate(theta, COLOURS)
        is_seen_value = any(seen.value == -least for seen in self.seen)
        if abs(point.value + least) > _MOST_GAP and not is_seen_value:
            return None  # The optimizer added something of its own, such as a prior.
        # Gains are quadratic in the gradient, so the slope and its error add under square roots.
        from_slope = abs(_plan_step(point, bounds, _RADIUS).gain)
        from_probes = 3 * _estimate_probe_loss(point, bounds)
        gap = (math.sqrt(from_slope) + math.sqrt(from_probes)) ** 2
        if gap <= _MOST_GAP:
            return None
        return (
            f"the log-likelihood may be {gap:.2g} below its optimum; "
            "start from the fitted kernel, lower tol or raise alpha"
        )


def maximize(objective: Objective, start: Floats, bounds: Floats, is_length: Mask) -> Point:
    """Run L-BFGS-B, and then scoring. `is_length` marks the length scales in theta.

    With very many points, the extreme thetas that L-BFGS-B tries cost too much time and memory. It
    then runs on a sample, and scoring goes on from its result, unless the start is better.
    """
    evaluate = objective.evaluate
    start = _clip(start, bounds)
    if objective.on_sample:
        point = _climb_from_sample(evaluate, objective.on_sample, start, bounds)
    else:
        near = _approach(evaluate, start, bounds)
        point = _climb(evaluate, near, bounds, COLOURS)

    if point.structure > _MOST_STRUCTURE and is_length.any():
        # Wrong lengths give a local optimum that takes the signal for noise.
        shifts = np.log(_OTHER_LENGTHS)
        others = [np.where(is_length, start + shift, point.theta) for shift in shifts]
        point = _try_other_starts(evaluate, point, bounds, others)

    colours = COLOURS
    while _estimate_probe_loss(point, bounds) > _MOST_LOSS and colours < _MOST_COLOURS:
        colours *= 4
        point = _climb(evaluate, evaluate(point.theta, colours), bounds, colours)
    return point


def maximize_without_scoring(objective: Objective, start: Floats, bounds: Floats) -> Point:
    """Run L-BFGS-B alone. If its line search fails, warn only where much is left to gain."""
    found = scipy.optimize.minimize(objective, start, jac=True, bounds=bounds, method="L-BFGS-B")
    point = _pick_best(objective.seen)
    if not found.success:
        is_at_bound = np.where(point.gradient > 0, bounds[:, 1], bounds[:, 0]) == point.theta
        slope = np.where(is_at_bound, 0, point.gradient)
        if not _estimate_gap(point, slope, objective.seen) <= _MOST_GAP:
            warn(f"L-BFGS-B has not converged: {found.message}", ConvergenceWarning)
    return point


def _estimate_gap(point: Point, slope: Floats, seen: list[Point]) -> float:
    """Give ‖slope‖²/2c, for the least curvature c between `point` and the others that were seen."""
    curvatures = [
        (point.gradient - other.gradient) @ step / (step @ step)
        for other in seen
        if np.linalg.norm(step := other.theta - point.theta) > _LEAST_SECANT
    ]
    least = min(curvatures, default=0.0)
    return float(slope @ slope / (2 * least)) if least > 0 else math.inf


def _clip(theta: Floats, bounds: Floats) -> Floats:
    return np.clip(theta, bounds[:, 0], bounds[:, 1])


def _pick_best(points: Iterable[Point]) -> Point:
    return max(points, key=lambda point: point.value)


def _climb_from_sample(
    evaluate: Evaluate, on_sample: Evaluate, start: Floats, bounds: Floats
) -> Point:
    """Run scoring from the better of `start` and the optimum of a sample."""
    sample_optimum = _approach(on_sample, start, bounds).theta
    near = evaluate(sample_optimum, COLOURS)
    if evaluate(start, 0).value > near.value:
        return _climb(evaluate, evaluate(start, COLOURS), bounds, COLOURS)
    point = _climb(evaluate, near, bounds, COLOURS)
    if point.structure <= _MOST_STRUCTURE:
        return point
    # The sample may be too sparse to show the signal, which the start may still lead to.
    from_start = _climb(evaluate, evaluate(start, COLOURS), bounds, COLOURS)
    return _pick_best([point, from_start])


def _approach(evaluate: Evaluate, start: Floats, bounds: Floats) -> Point:
    """Run L-BFGS-B until it is near an optimum, and return the best point that it has seen."""
    objective = Objective(evaluate)

    def evaluate_or_stop(theta: Floats) -> Any:
        result = objective(theta)
        step = _plan_step(_pick_best(objective.seen), bounds, _RADIUS)
        if step.gain < (_FLAT if step.is_cut else _NEAR):
            raise StopIteration
        return result

    with suppress(StopIteration):
        scipy.optimize.minimize(evaluate_or_stop, start, jac=True, bounds=bounds, method="L-BFGS-B")
    return _pick_best(objective.seen)


def _climb(evaluate: Evaluate, point: Point, bounds: Floats, colours: int) -> Point:
    """Run scoring from `point`."""
    radius = _RADIUS
    for _ in range(_MOST_STEPS):
        step = _plan_step(point, bounds, radius)
        if step.gain < (_FLAT if step.is_cut else _ENOUGH):
            break
        trial = evaluate(_clip(point.theta + step.change, bounds), colours)
        # This is the share of the predicted gain that came true.
        share = (trial.value - point.value) / step.gain
        if share > 0:
            point = trial
        elif step.gain < _ENOUGH:
            break
        if share <= 0.25 or math.isnan(share):
            radius = abs(step.change).max() / 3
        elif share > 0.5 and step.is_cut:
            radius = min(2 * radius, _MOST_RADIUS)
    return point


def _try_other_starts(
    evaluate: Evaluate, point: Point, bounds: Floats, others: list[Floats]
) -> Point:
    """Run scoring from the best of `others` if that beats `point`. Otherwise return `point`."""
    best = _pick_best(evaluate(_clip(theta, bounds), 0) for theta in others)
    if best.value > point.value:
        return _climb(evaluate, evaluate(best.theta, COLOURS), bounds, COLOURS)
    return point


class _Step(NamedTuple):
    change: Floats
    #: The log-likelihood that the quadratic model expects the change to gain.
    gain: float
    #: Whether the trust region cut it short.
    is_cut: bool


def _plan_step(point: Point, bounds: Floats, radius: float) -> _Step:
    """Maximize the model gᵀs − sᵀHs/2 over the steps s within `bounds` and `radius`."""
    change = np.zeros_like(point.theta)
    low, high = np.clip(bounds.T - point.theta, -radius, radius)
    free = low < high
    if point.information is None or not free.any():
        return _Step(change, gain=0.0, is_cut=False)
    gradient = point.gradient[free]
    information = point.information[np.ix_(free, free)]

    # With H = RᵀR, that is the least squares problem ‖Rs − R⁻ᵀg‖ in a box.
    values, axes = np.linalg.eigh(information)
    roots = np.sqrt(abs(values) + 1e-9 + 1e-13 * values.max())  # Redundant parameters give zeros.
    matrix = roots[:, None] * axes.T
    target = gradient @ axes / roots
    box = low[free], high[free]
    s = scipy.optimize.lsq_linear(matrix, target, box, method="bvls", tol=1e-14).x

    change[free] = s
    gain = float(gradient @ s - s @ information @ s / 2)
    return _Step(change, gain, is_cut=abs(s).max() > 0.99 * radius)


def _estimate_probe_loss(point: Point, bounds: Floats) -> float:
    """The log-likelihood that the probes' error is expected to cost: tr(H⁻¹·scatter) / 2."""
    if point.information is None:
        return 0.0
    is_at_bound = np.isclose(bounds, point.theta[:, None]).any(1)
    inside = np.ix_(~is_at_bound, ~is_at_bound)
    # However flat a direction is, theta does not move far along it.
    curvature = (point.information + 0.01 * np.eye(len(bounds)))[inside]
    return float(np.linalg.solve(curvature, point.scatter[inside]).trace()) / 2
