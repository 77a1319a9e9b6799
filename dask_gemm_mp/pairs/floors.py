"""The least score that a pair needs in each row, which rises as better pairs turn up."""

from __future__ import annotations

import numpy as np

from dask_gemm_mp.pairs.dots import find_loops
from dask_gemm_mp.tile.devices import Array, Floats


class Floors:
    """The floors of one panel's rows.

    Column j belongs to the group j mod `groups`, and each row keeps the best score that it is sure
    of in each group. If `top` groups reach a score, then so do `top` different pairs. Unlike a
    heap, this may be told of a pair twice: first of its lower bound, and later of its score.

    Threads share it without a lock. A lost update only leaves a floor lower than it could be.
    """

    def __init__(self, scores: Floats, top: int, groups: int) -> None:
        self.scores = scores
        self.top = top
        self.groups = groups
        self._best = np.full((len(scores), groups), -np.inf)

    def offer(self, rows: Array, cols: Array, first: int, scores: Floats) -> None:
        """Note that row ``rows[n]`` scores at least ``scores[n]`` in column ``first + cols[n]``."""
        if not self.groups:
            return
        if loops := find_loops(len(rows)):
            loops.offer(self.scores, self._best, self.top, rows, cols, first, scores)
            return
        better = np.flatnonzero(scores > self.scores[rows])
        groups = (cols[better] + first % self.groups) % self.groups
        np.maximum.at(self._best, (rows[better], groups), scores[better])
        self._refresh(np.unique(rows[better]))

    def offer_groups(self, rows: slice, first: int, best: Floats) -> None:
        """Note the `best` scores of `rows` in each group, counting groups from column `first`."""
        np.maximum(self._best[rows], np.roll(best, first, 1), out=self._best[rows])
        self._refresh(rows)

    def _refresh(self, rows: Array | slice) -> None:
        reached = np.partition(self._best[rows], -self.top, axis=1)[:, -self.top]
        self.scores[rows] = np.maximum(self.scores[rows], reached)
