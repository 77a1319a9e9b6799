"""Tile products of floats in int8 slices, for ``tol``. There is a method for each number of slices.

Each line is scaled so that its largest entry is 127 in the first slice. So errors are relative to
the largest entry of a row or column, and s slices take s(s + 1)/2 products on the integer units.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dask_gemm_mp.backend import interface, slices
from dask_gemm_mp.backend.integer_units import FULL_RANGE
from dask_gemm_mp.backend.method import Facts, Method, Rates, Step
from dask_gemm_mp.backend.methods.dense import DENSE
from dask_gemm_mp.backend.slices import Lines, Sliced
from dask_gemm_mp.backend.sums import Sums
from dask_gemm_mp.tile.devices import Floats
from dask_gemm_mp.tile.formats import FLOAT32, FLOAT64, INT8, Format

#: Seven slices would serve only float64's own rounding.
_MOST_SLICES = 6
#: Up to this many slices are less accurate than float32, which may then hold their sums.
_BELOW_FLOAT32 = 2
#: Plans assume this crest, which is that of lines of up to 16,384 normal numbers.
_PLANNED_CREST = 18.0
#: A task whose own crests give more than this multiple of the planned error takes a better method.
_MOST_EXCESS = 1.15
#: Cutting an entry, or adding one to the result, takes about as long as this many float64 flops.
PASS_FLOPS = 150.0
#: No device gains by slices where these passes take more than this share of float64's time.
_MOST_FOR_PASSES = 0.2
#: The squares of entries, and products of scales, stay in float64's range within 2 to ± this power.
_LOG_RANGE = 400


class Slices(Method):
    """Each entry keeps a sign and ``8·count - 1`` bits below the largest entry of its line."""

    format = INT8
    all_or_nothing = True
    # The error follows from the crests, which tasks measure before they multiply.
    certainty = 1.6

    def __init__(self, count: int) -> None:
        self.count = count
        self.digits = 8 * count - 1
        self.name = f"int8:{count}"
        self.sum_format = FLOAT32 if count <= _BELOW_FLOAT32 else FLOAT64
        self.note = f"floats are multiplied in {count} int8 slice{'s' if count > 1 else ''}"

    def cost(self, rates: Rates) -> float:
        return (
            self.count * (self.count + 1) / 2 / rates[INT8.name] if INT8.name in rates else math.inf
        )

    def time(self, facts: Facts, rates: Rates) -> float:
        # Tiles that are held as factors would cut the calls into small ones.
        m, k, n = (int(sizes.sum()) for sizes in facts.sizes)
        if facts.ranks is not None or INT8.name not in rates or not may_pay(m, k, n):
            return math.inf
        products = self.cost(rates)
        if 0 in _planned_crests(facts):
            products = self.count / rates[INT8.name]
        return products + _time_of_passes(m, k, n)

    def squared_error(self, facts: Facts) -> Floats | float:
        """Cutting errors have random signs. Those of the pairs that are left out need not."""
        of_cutting, of_left_out = _squared_errors(self.count, *_planned_crests(facts))
        # All inner tiles share their scales, so each has the error of the average one.
        inner = facts.sizes[1] / max(facts.sizes[1].sum(), 1) ** 2
        with_random_signs = np.square(facts.bounds.sum(1, keepdims=True)) * inner[:, None]
        largest = np.maximum(with_random_signs, facts.typical**2)
        errors: Floats = of_cutting * with_random_signs + of_left_out * largest
        return errors

    def run(self, steps: Sequence[Step], sums: Sums, log_cutoff: float) -> None:
        for run in slices.join_steps(steps):
            self._multiply(run, sums)

    def run_exactly(self, steps: Sequence[Step], sums: Sums) -> None:
        DENSE[FLOAT64].run_exactly(steps, sums)

    def _multiply(self, steps: Sequence[Step], sums: Sums) -> None:
        backend = interface.current()
        a, b = slices.lines_of(steps, sums.symmetric)
        of_a = _measure(a)
        of_b = of_a if b is a else _measure(b)
        count = self._count_for(of_a.crest, of_b.crest)
        kernel = backend.int8.kernel()
        if self.count <= _BELOW_FLOAT32 < count and backend.FLOAT32_IS_FASTER:
            DENSE[FLOAT32].run(steps, sums, -math.inf)
        elif kernel is None or count > _MOST_SLICES:
            self.run_exactly(steps, sums)
        else:
            left = of_a.cut(a, count)
            right = left if b is a else of_b.cut(b, count)
            fmt = _sum_format(count, of_a.scales, of_b.scales)
            levels = min(count, len(left.steps[0]) + len(right.steps[0]) - 1)
            slices.multiply(steps, left, right, levels, kernel, sums, fmt)

    def _count_for(self, a_crest: float, b_crest: float) -> int:
        """Count the slices that give the planned error at these crests. Heavy tails need more."""
        planned = (_PLANNED_CREST if crest else 0.0 for crest in (a_crest, b_crest))
        allowed = _MOST_EXCESS**2 * sum(_squared_errors(self.count, *planned))
        count = self.count
        while (
            count <= _MOST_SLICES and not sum(_squared_errors(count, a_crest, b_crest)) <= allowed
        ):
            count += 1
        return count


def _time_of_passes(m: int, k: int, n: int) -> float:
    """Give the time of the passes over A, B and the result, over that of a float64 product."""
    return sum(PASS_FLOPS / 2 / max(side, 1) for side in (m, k, n))


def may_pay(m: int, k: int, n: int) -> bool:
    """Whether a product is large enough that slices could beat float32, at some rate."""
    return _time_of_passes(m, k, n) < _MOST_FOR_PASSES


def _squared_errors(count: int, a_crest: float, b_crest: float) -> tuple[float, float]:
    """Give the squared errors of cutting, and of the pairs left out, for a product of norm 1.

    A line's rounding to one slice has the variance (peak/127)²/12. Relative to its mean square that
    is crest/(12·127²). Each further slice holds the remainder, and leaves 1/256 of it.
    """
    a, b = (crest / (12 * 127**2) for crest in (a_crest, b_crest))
    return (a + b) / 65536.0 ** (count - 1), (count - 1) * a * b / 65536.0 ** (count - 2)


def _planned_crests(facts: Facts) -> list[float]:
    """An operand of int8 is a slice as it is, which counts as a crest of 0."""
    return [
        0.0 if largest is not None and largest <= FULL_RANGE else _PLANNED_CREST
        for largest in facts.largest_integers
    ]


class _Measured(NamedTuple):
    """The scale of each line's first slice, and the crest: 0 if that slice is exact."""

    scales: Floats
    crest: float

    def cut(self, lines: Lines, count: int) -> Sliced:
        return lines.cut(count if self.crest else 1, self.scales)


def _measure(lines: Lines) -> _Measured:
    """Measure an operand. If its entries are too large or small to cut, its crest is inf."""
    scales = lines.int8_scales()
    if scales is not None:
        return _Measured(scales, 0.0)
    peaks, crest = lines.measure()
    used = peaks[peaks > 0]
    if used.size and not 2.0**-_LOG_RANGE < used.min() <= used.max() < 2.0**_LOG_RANGE:
        crest = math.inf
    return _Measured(np.where(peaks > 0, peaks, used.max(initial=0) or 1) / 127, crest)


def _sum_format(count: int, a_scales: Floats, b_scales: Floats) -> Format:
    """Choose float32 for the sums if it is accurate enough, and they are far inside its range."""
    least = a_scales.min(initial=1e300) * b_scales.min(initial=1e300)
    most = a_scales.max(initial=0) * b_scales.max(initial=0)
    return FLOAT32 if count <= _BELOW_FLOAT32 and least > 2.0**-80 and most < 2.0**60 else FLOAT64


METHODS = tuple(Slices(count) for count in range(1, _MOST_SLICES + 1))
