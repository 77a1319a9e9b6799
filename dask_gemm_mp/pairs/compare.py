"""Comparing panels of rows, and keeping the pairs that qualify.

A matrix product estimates the pairs of a patch. The *survivors* are those whose upper bound reaches
the *floor* of their row, and only they are redone. With `top`, lower bounds raise the floors, so
redoing is put off until most survivors have dropped out.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from dask_gemm_mp.backend import interface, meter
from dask_gemm_mp.pairs import choice
from dask_gemm_mp.pairs.dots import cut
from dask_gemm_mp.pairs.estimates import Estimator, Terms, list_estimators
from dask_gemm_mp.pairs.floors import Floors
from dask_gemm_mp.pairs.redo import finish, redo
from dask_gemm_mp.pairs.rows import Rows, value_dtype
from dask_gemm_mp.pairs.screen import Patch, Survivors, find_survivors, fold_lower_bounds, join
from dask_gemm_mp.tile import devices, parallel
from dask_gemm_mp.tile.devices import Array, Floats, Mask
from dask_gemm_mp.tile.memory import keep_buffers

#: For the panel that starts at each row: scores that a pair needs in each of its rows.
Thresholds = Mapping[int, Floats]

#: At most about this many survivors wait to be redone. Each takes 24 bytes.
_MOST_WAITING = 2**21
#: With `top`, entries are cut down to each row's best whenever they have doubled, from this many.
_LEAST_TRIMMED = 2**20
#: Groups of columns take 24·top bytes a row, so only a `top` up to these has them. With `above`,
#: the answer may be far smaller than that.
_LARGEST_GROUPED = 1024
_LARGEST_GROUPED_WITH_ABOVE = 32
#: If more than 1 in this many pairs of a patch survive, its lower bounds first raise the floors.
_CROWDED = 8
#: A patch is no smaller than this for the sake of more threads.
_LEAST_PATCH_SIDE = 256


class Criterion(NamedTuple):
    """Which pairs qualify. A pair's *score* is its value, or with `absolute` its magnitude."""

    above: float | None = None
    top: int | None = None
    absolute: bool = False

    def score(self, values: Array) -> Array:
        return abs(values) if self.absolute else values


class Entries(NamedTuple):
    """Pairs and their values, on the host."""

    rows: Array
    cols: Array
    values: Array

    def take(self, chosen: Array) -> Entries:
        return Entries(*(x.take(chosen) for x in self))


class TooManyPairs(MemoryError):
    """More pairs qualify than a `Found` may hold."""


def merge(parts: Sequence[Entries], criterion: Criterion) -> Entries:
    """Join entries for different pairs, keep each row's `top`, and sort by row and column."""
    entries = Entries(*map(np.concatenate, zip(*parts, strict=True)))
    if not len(entries.rows):
        return entries
    shape = entries.rows.max() + 1, entries.cols.max() + 1
    entries = entries.take(np.ravel_multi_index(entries[:2], shape).argsort())
    if criterion.top is None:
        return entries
    best = _mark_best(entries.rows, criterion.score(entries.values), criterion.top)
    return entries.take(np.flatnonzero(best))


def _find_runs(rows: Array) -> tuple[Array, Array]:
    """Give the start and the length of each run of one row."""
    starts = np.flatnonzero(np.diff(rows, prepend=-1))
    return starts, np.diff(starts, append=len(rows))


def _mark_best(rows: Array, scores: Array, top: int) -> Mask:
    """Mark the `top` largest scores of each of the sorted `rows`. Of equal ones, the first win."""
    starts, lengths = _find_runs(rows)
    best = np.ones(len(rows), bool)
    # Rows with equally many entries form a matrix, which is far quicker to sort than one list.
    for length in np.unique(lengths[lengths > top]).tolist():
        places = starts[lengths == length, None] + np.arange(length)
        order = np.argsort(-scores[places], axis=1, kind="stable")
        best[np.take_along_axis(places, order[:, top:], axis=1)] = False
    return best


def multiply(x: Rows, y: Rows) -> Array:
    """Give the values of all pairs of two small panels on the host, as BLAS rounds them."""
    return choice.multiply_rows(x, y, slice(None), slice(None))


class _Operand(NamedTuple):
    """A panel as an estimator multiplies it."""

    panel: Rows
    matrix: Array  #: On the task's device.
    terms: Terms


class _Waiting(NamedTuple):
    """Survivors of two panels, which have not been redone."""

    x: Rows
    y: Rows
    survivors: Survivors


class Found:
    """What one task has found so far, over many pairs of panels.

    With `symmetric`, all panels are of one operand, and each pair counts for both of its rows. It
    may hold up to `limit` entries, and starts from the `thresholds` that other tasks reached.
    """

    def __init__(
        self,
        criterion: Criterion,
        symmetric: bool = False,
        limit: int | None = None,
        thresholds: Sequence[Thresholds] = (),
    ) -> None:
        self.criterion = criterion
        self.symmetric = symmetric
        self.limit = limit
        self._given = thresholds
        #: The floors of the panel that starts at each row, and how many columns it has met.
        self._floors: dict[int, Floors] = {}
        self._met: dict[int, int] = {}
        self._waiting: list[_Waiting] = []
        self._waiting_count = 0
        self._parts = [Entries(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0, "f4"))]
        self._held = 0
        self._next_trim = _LEAST_TRIMMED
        #: Whether the fastest estimator left few survivors last time, and so needs no new sample.
        self._fastest_paid = False

    def compare(self, x: Rows, y: Rows) -> None:
        """Compare two panels. With `top`, they are held until `settle`."""
        if not (len(x) and len(y)):
            return
        diagonal = self.symmetric and x.start == y.start
        y = x if diagonal else y
        self._meet(x, y)
        if self.symmetric and not diagonal:
            self._meet(y, x)
        estimators = list_estimators(x, y)
        with meter.timed("screen", "pairs"):
            estimator = self._choose(estimators, x, y)
            sides = zip((x, y), estimator.operands(x, y), estimator.terms(x, y), strict=True)
            left, right = (_Operand(p, devices.move(matrix), terms) for p, matrix, terms in sides)
        patches = _list_patches(len(x), len(y), diagonal)
        compare_patch = functools.partial(self._compare_patch, estimator, left, right)
        survivors = 0
        threads = parallel.current.get().number
        with keep_buffers():
            # Few patches run at a time, as all of their pairs might survive.
            for wave in cut(len(patches), 1 if threads == 1 else 2 * threads):
                for count, parts, waiting in parallel.each(compare_patch, patches[wave]):
                    survivors += count
                    self._hold(parts)
                    self._waiting += waiting
                    self._waiting_count += sum(len(one.survivors.rows) for one in waiting)
                if self._waiting_count > _MOST_WAITING:
                    self._make_room()
        redoing = choice.redo_cost(x, y) * survivors / (len(x) * len(y))
        self._fastest_paid = estimator is estimators[0] and redoing < 1 / estimator.rate

    def settle(self) -> None:
        """Redo the pairs that were put off, and let go of the panels."""
        with meter.timed("redo", "pairs"):
            self._drop_outranked()
            # The likeliest go first, as their scores raise the floors for the others.
            self._redo_waiting(lambda found: found.lowers)
            self._redo_waiting(lambda found: found.lowers / 2 + found.uppers / 2)
            self._redo_waiting(lambda found: found.uppers)
        self._waiting = []
        self._waiting_count = 0

    def entries(self) -> Entries:
        """Settle, and give the pairs, sorted by row and column."""
        self.settle()
        with meter.timed("screen", "pairs"):
            self._trim()
        return self._parts[0]

    def thresholds(self) -> Thresholds:
        """Give what another task may start from."""
        return {start: floors.scores.copy() for start, floors in self._floors.items()}

    def _meet(self, panel: Rows, other: Rows) -> None:
        """Count the columns that `panel` meets, and give it floors if it is new."""
        self._met[panel.start] = self._met.get(panel.start, 0) + len(other)
        if panel.start in self._floors:
            return
        above, top, _ = self.criterion
        scores = np.full(len(panel), -np.inf if above is None else _round_threshold(above, panel))
        for given in self._given:
            np.maximum(scores, given.get(panel.start, -np.inf), out=scores)
        largest = _LARGEST_GROUPED if above is None else _LARGEST_GROUPED_WITH_ABOVE
        groups = 3 * top + 2 if top and top <= largest else 0
        self._floors[panel.start] = Floors(scores, top or 0, groups)

    def _choose(self, estimators: list[Estimator], x: Rows, y: Rows) -> Estimator:
        if self._fastest_paid or estimators[0].is_exact or len(estimators) == 1:
            return estimators[0]
        _, top, absolute = self.criterion
        share = None if top is None else top / self._met[x.start]
        return choice.choose(estimators, x, y, self._floors[x.start].scores, share, absolute)

    def _compare_patch(
        self, estimator: Estimator, left: _Operand, right: _Operand, place: tuple[slice, slice]
    ) -> tuple[int, list[Entries], list[_Waiting]]:
        """Give the number of a patch's survivors, and their entries or else the survivors."""
        x, y = left.panel, right.panel
        rows, cols = place
        sums = estimator.multiply(left.matrix[rows], right.matrix[cols])
        diagonal = self.symmetric and x is y and rows == cols
        terms = left.terms.of(rows), right.terms.of(cols)
        with meter.timed("screen", "pairs"):
            found = self._screen(
                Patch(sums, *terms, self.criterion.absolute, diagonal), x, y, place
            )
            i, j = found.rows + rows.start, found.cols + cols.start
            if estimator.is_exact:
                exact = devices.move(
                    sums[devices.move(found.rows), devices.move(found.cols)], "cpu"
                )
                return (
                    len(i),
                    self._qualify(x, y, i, j, finish(x, y, i, j, exact.astype(float))),
                    [],
                )
            if self._floors[x.start].groups:
                self._offer(x, y, i, j, found.lowers)
                return len(i), [], [_Waiting(x, y, found._replace(rows=i, cols=j))]
        with meter.timed("redo", "pairs"):
            return len(i), self._qualify(x, y, i, j, redo(x, y, i, j)), []

    def _screen(self, patch: Patch, x: Rows, y: Rows, place: tuple[slice, slice]) -> Survivors:
        rows, cols = place
        floors = self._floors[x.start]

        def scan(most: int) -> Survivors | None:
            unreachable = np.full(cols.stop - cols.start, np.inf)
            by_col = self._floors[y.start].scores[cols] if self.symmetric else unreachable
            return find_survivors(patch, floors.scores[rows], by_col, most)

        found = None
        if floors.groups:
            if floors.scores[rows].max() > -np.inf:
                found = scan(patch.sums.size // _CROWDED)
            if found is None:
                by_row, by_col = fold_lower_bounds(patch, floors.groups)
                floors.offer_groups(rows, y.start + cols.start, by_row)
                if self.symmetric and not patch.diagonal:
                    self._floors[y.start].offer_groups(cols, x.start + rows.start, by_col)
        found = scan(patch.sums.size) if found is None else found
        assert found is not None
        return found

    def _offer(self, x: Rows, y: Rows, rows: Array, cols: Array, scores: Floats) -> None:
        self._floors[x.start].offer(rows, cols, y.start, scores)
        if self.symmetric:
            self._floors[y.start].offer(cols, rows, x.start, scores)

    def _qualify(self, x: Rows, y: Rows, rows: Array, cols: Array, values: Array) -> list[Entries]:
        """Raise the floors by the values of some pairs, and give the entries that reach them."""
        scores = self.criterion.score(values).astype(np.float64)
        self._offer(x, y, rows, cols, scores)
        parts = []
        for own, other, i, j in [(x, y, rows, cols), (y, x, cols, rows)][: 1 + self.symmetric]:
            kept = np.flatnonzero(scores >= self._floors[own.start].scores.take(i))
            numbers = i[kept] + np.int64(own.start), j[kept] + np.int64(other.start)
            parts.append(Entries(*numbers, values[kept]))
        return parts

    def _reach(self, waiting: _Waiting, scores: Floats) -> Mask:
        """Mark the survivors for which `scores` is not below the floor of a row that they serve."""
        x, y, found = waiting
        below = scores < self._floors[x.start].scores.take(found.rows)
        if self.symmetric:
            below &= scores < self._floors[y.start].scores.take(found.cols)
        return ~below

    def _drop_outranked(self) -> None:
        """Drop the survivors that floors have passed, and join those of each pair of panels."""
        by_panels: dict[tuple[Rows, Rows], list[Survivors]] = {}
        while self._waiting:
            x, y, found = waiting = self._waiting.pop()
            kept = np.flatnonzero(self._reach(waiting, found.uppers))
            by_panels.setdefault((x, y), []).append(found.take(kept))
        self._waiting = [_Waiting(x, y, join(by_panels.pop((x, y)))) for x, y in list(by_panels)]
        self._waiting_count = sum(len(one.survivors.rows) for one in self._waiting)

    def _redo_waiting(self, guess: Callable[[Survivors], Floats]) -> None:
        """Redo the survivors whose `guess` reaches a floor."""
        for n, waiting in enumerate(self._waiting):
            x, y, found = waiting
            with np.errstate(invalid="ignore"):
                chosen = self._reach(waiting, guess(found))
            rows, cols = found.rows[chosen], found.cols[chosen]
            self._hold(self._qualify(x, y, rows, cols, redo(x, y, rows, cols)))
            kept = np.flatnonzero(self._reach(waiting, found.uppers) & ~chosen)
            self._waiting[n] = _Waiting(x, y, found.take(kept))

    def _make_room(self) -> None:
        """Halve the waiting survivors, by redoing as few as that takes."""
        with meter.timed("redo", "pairs"):
            self._drop_outranked()
            if self._waiting_count > _MOST_WAITING // 2:
                self._redo_waiting(lambda found: found.lowers)
                self._drop_outranked()
        if self._waiting_count > _MOST_WAITING // 2:
            self.settle()

    def _hold(self, parts: list[Entries]) -> None:
        self._parts += parts
        self._held += sum(len(part.rows) for part in parts)
        limit = math.inf if self.limit is None else self.limit
        if self.criterion.top is not None and self._held > min(self._next_trim, limit):
            self._trim()
        if self._held > limit:
            raise TooManyPairs(f"More than {self.limit:,} pairs qualify.")

    def _trim(self) -> None:
        """Merge the entries. Rows that have their `top` get the last of those as their floor."""
        rows, _, values = merged = merge(self._parts, self.criterion)
        self._parts = [merged]
        self._held = len(rows)
        self._next_trim = max(2 * self._held, _LEAST_TRIMMED)
        if self.criterion.top is None or not self._held:
            return
        starts, lengths = _find_runs(rows)
        full = lengths == self.criterion.top
        least = np.minimum.reduceat(self.criterion.score(values), starts)[full]
        numbers = rows[starts[full]]
        for start, floors in self._floors.items():
            own = slice(*np.searchsorted(numbers, [start, start + len(floors.scores)]))
            np.maximum.at(floors.scores, numbers[own] - start, least[own].astype(np.float64))


def _round_threshold(above: float, panel: Rows) -> float:
    """Give the floor for `above`. A value that is `above`, and was rounded down, must reach it."""
    with np.errstate(all="ignore"):
        rounded = float(value_dtype(panel.dtype).type(above))
    return min(above, rounded or above)


def _list_patches(height: int, width: int, diagonal: bool) -> list[tuple[slice, slice]]:
    """Cut two panels into patches. One panel with itself gets a triangle, the diagonal first."""
    side = interface.current().int8.PATCH_SIDE
    threads = parallel.current.get().number
    if threads > 1:
        side = min(side, max(math.isqrt(height * width // (4 * threads)), _LEAST_PATCH_SIDE))
    if diagonal:
        parts = cut(height, side)
        return [pair for n in range(len(parts)) for pair in zip(parts, parts[n:], strict=False)]
    # A thin panel gets longer patches, so that they still outweigh the calls.
    length = side * min(max(side // height, 1), 8)
    return [(rows, cols) for rows in cut(height, side) for cols in cut(width, length)]
