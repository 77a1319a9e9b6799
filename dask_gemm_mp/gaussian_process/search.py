"""The search for the theta of the largest log-likelihood, and how far below it the search ends.

L-BFGS-B chooses among local optima as it does for scikit-learn. But its line search cannot finish
with a gradient from probes, so scoring takes over: Newton's method in a trust region, with the
average information for the Hessian. That also takes far fewer steps.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import scipy.optimize

from dask_gemm_mp.gaussian_process.gradient import COLOURS
from dask_gemm_mp.tile.devices import Floats, Mask

#: A fit warns if more log-likelihood than this may be left to gain.
_MOST_GAP = 0.05
#: Scoring takes over from L-BFGS-B at this gap, and ends at the next. On a plateau, where a small
#: slope may lead to much, it goes on to the third.
_NEAR, _ENOUGH, _FLAT = 0.5, 2e-3, 1e-5
#: The colours grow fourfold, up to a limit, while the probes' error costs more than this.
_MOST_LOSS, _MOST_COLOURS = 0.005, 512
#: The trust region's first and largest half side, in theta, and the most steps in it.
_RADIUS, _MOST_RADIUS, _MOST_STEPS = 1.0, 3.0, 100
#: With more structure than this left in the residuals, the first lengths times these are tried.
_MOST_STRUCTURE, _OTHER_LENGTHS = 4.0, 4.0 ** np.arange(-3, 3)


class Point(NamedTuple):
    """A log-likelihood, with the fields of its `Slope` as far as they are known."""

    theta: Floats
    value: float
    gradient: Floats
    scatter: Any = None
    information: Any = None
    structure: float = 0.0


#: The `Point` at a theta, from probes of so many colours. With none, only its value counts.
Evaluate = Callable[[Floats, int], Point]


class Objective:
    """The function that an optimizer gets: minus the log-likelihood, and minus its gradient.

    It keeps the points that it has seen, so that the optimizer's result can be judged. Values that
    are asked for without a gradient come from `smooth`, as finite differences may be taken of them.
    """

    def __init__(
        self, evaluate: Evaluate, on_sample: Evaluate | None = None, smooth: Evaluate | None = None
    ) -> None:
        self._evaluate, self.on_sample, self._smooth = evaluate, on_sample, smooth or evaluate
        self.seen: list[Point] = []

    def __call__(self, theta: Floats, eval_gradient: bool = True) -> Any:
        if eval_gradient:
            point = self.evaluate(theta, COLOURS)
            return -point.value, -point.gradient
        self.seen.append(self._smooth(theta, 0))
        return -self.seen[-1].value

    def evaluate(self, theta: Floats, colours: int) -> Point:
        self.seen.append(self._evaluate(theta, colours))
        return self.seen[-1]

    def doubt(self, theta: Floats, least: float, bounds: Floats) -> str | None:
        """Why gradients from probes may have left an optimizer's result short of an optimum."""
        sloped = [point for point in self.seen if point.information is not None]
        if not sloped:
            return None
        same = [point for point in sloped if np.array_equal(point.theta, theta)]
        point = same[-1] if same else self.evaluate(theta, COLOURS)
        if abs(point.value + least) > _MOST_GAP and -least not in (x.value for x in self.seen):
            return None  # The optimizer added something of its own, such as a prior.
        left = abs(_step(point, bounds, _RADIUS)[1])
        gap = (math.sqrt(left) + math.sqrt(3 * _loss(point, bounds))) ** 2
        if gap <= _MOST_GAP:
            return None
        return (
            f"the log-likelihood may be {gap:.2g} below its optimum; "
            "start from the fitted kernel, lower tol or raise alpha"
        )


def by_scoring(objective: Objective, start: Floats, bounds: Floats, is_length: Mask) -> Point:
    """L-BFGS-B, and then scoring.

    With very many points, the extreme thetas that L-BFGS-B tries cost too much time and memory. It
    then runs on a sample, and scoring goes on from its result, unless the start is better.
    """
    evaluate, colours = objective.evaluate, COLOURS
    start = np.clip(start, *bounds.T)
    if objective.on_sample:
        point = _climbed_from_sample(evaluate, objective.on_sample, start, bounds)
    else:
        point = _climbed(evaluate, _approached(evaluate, start, bounds), bounds, colours)
    if point.structure > _MOST_STRUCTURE and is_length.any():
        # Wrong lengths give a local optimum that takes the signal for noise.
        others = [
            np.where(is_length, start + shift, point.theta) for shift in np.log(_OTHER_LENGTHS)
        ]
        point = _or_better(evaluate, point, bounds, others)
    while _loss(point, bounds) > _MOST_LOSS and colours < _MOST_COLOURS:
        colours *= 4
        point = _climbed(evaluate, evaluate(point.theta, colours), bounds, colours)
    return point


def _climbed_from_sample(
    evaluate: Evaluate, on_sample: Evaluate, start: Floats, bounds: Floats
) -> Point:
    """Where scoring leads from the better of `start` and the optimum of a sample."""
    near = evaluate(_approached(on_sample, start, bounds).theta, COLOURS)
    if evaluate(start, 0).value > near.value:
        return _climbed(evaluate, evaluate(start, COLOURS), bounds, COLOURS)
    point = _climbed(evaluate, near, bounds, COLOURS)
    if point.structure <= _MOST_STRUCTURE:
        return point
    # The sample may be too sparse to show the signal, which the start may still lead to.
    other = _climbed(evaluate, evaluate(start, COLOURS), bounds, COLOURS)
    return other if other.value > point.value else point


def _approached(evaluate: Evaluate, start: Floats, bounds: Floats) -> Point:
    """The best point that L-BFGS-B finds until it is near an optimum."""
    recorded = Objective(evaluate)
    seen = recorded.seen

    def objective(theta: Floats) -> Any:
        result = recorded(theta)
        best = max(seen, key=lambda point: point.value)
        _, gain, is_cut = _step(best, bounds, _RADIUS)
        if gain < (_FLAT if is_cut else _NEAR):
            raise StopIteration
        return result

    with suppress(StopIteration):
        scipy.optimize.minimize(objective, start, jac=True, bounds=bounds, method="L-BFGS-B")
    return max(seen, key=lambda point: point.value)


def _climbed(evaluate: Evaluate, point: Point, bounds: Floats, colours: int) -> Point:
    """Where scoring leads from `point`."""
    radius = _RADIUS
    for _ in range(_MOST_STEPS):
        step, gain, is_cut = _step(point, bounds, radius)
        if gain < (_FLAT if is_cut else _ENOUGH):
            break
        trial = evaluate(np.clip(point.theta + step, *bounds.T), colours)
        share = (trial.value - point.value) / gain
        if share > 0:
            point = trial
        elif gain < _ENOUGH:
            break
        if not share > 0.25:
            radius = abs(step).max() / 3
        elif share > 0.5 and is_cut:
            radius = min(2 * radius, _MOST_RADIUS)
    return point


def _or_better(evaluate: Evaluate, point: Point, bounds: Floats, others: list[Floats]) -> Point:
    """`point`, or where scoring leads from the best of `others` if that beats it."""
    best = max((evaluate(np.clip(x, *bounds.T), 0) for x in others), key=lambda x: x.value)
    if not best.value > point.value:
        return point
    return _climbed(evaluate, evaluate(best.theta, COLOURS), bounds, COLOURS)


def _step(point: Point, bounds: Floats, radius: float) -> tuple[Floats, float, bool]:
    """The best step of the quadratic model, its gain, and whether `radius` cut it short."""
    step = np.zeros_like(point.theta)
    low, high = np.clip(bounds.T - point.theta, -radius, radius)
    if point.information is None or not (free := low < high).any():
        return step, 0.0, False
    gradient, information = point.gradient[free], point.information[np.ix_(free, free)]
    values, axes = np.linalg.eigh(information)
    roots = np.sqrt(abs(values) + 1e-9 + 1e-13 * values.max())  # Redundant parameters give zeros.
    problem = roots[:, None] * axes.T, gradient @ axes / roots, (low[free], high[free])
    step[free] = own = scipy.optimize.lsq_linear(*problem, method="bvls", tol=1e-14).x
    return step, float(gradient @ own - own @ information @ own / 2), abs(own).max() > 0.99 * radius


def _loss(point: Point, bounds: Floats) -> float:
    """The log-likelihood that the error of the probes is expected to cost."""
    if point.information is None:
        return 0.0
    inside = np.ix_(*[~np.isclose(bounds, point.theta[:, None]).any(1)] * 2)
    # However flat a direction is, theta does not move far along it.
    curvature = (point.information + 0.01 * np.eye(len(bounds)))[inside]
    return float(np.linalg.solve(curvature, point.scatter[inside]).trace()) / 2
