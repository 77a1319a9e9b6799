"""Refusing an answer that would not fit in memory."""

from __future__ import annotations

import decimal
import math
from dataclasses import dataclass

import numpy as np
from distributed.system import MEMORY_LIMIT

from dask_gemm_mp.backend.machine import Machine
from dask_gemm_mp.pairs.compare import Criterion
from dask_gemm_mp.tile.devices import Array
from dask_gemm_mp.tile.placement import Grid

#: The bytes for each pair while pairs are being sorted.
_PAIR_BYTES = 80
#: The shares of memory that pairs may take in the caller's process, and on a worker.
_CLIENT_SHARE = 0.5
_WORKER_SHARE = 0.4
#: If an answer just fits, this many pairs of the sample should qualify.
_WANTED_HITS = 400
#: The bounds on the rows in the sample of an operand, and on its entries.
_FEWEST_ROWS = 256
_MOST_ROWS = 2048
_MOST_ENTRIES = 2**23


def spare_memory(machine: Machine) -> int:
    """Return what a worker's tasks can take. If that is unknown, workers share this host's."""
    return machine.spare_memory or MEMORY_LIMIT // (2 * machine.workers)


@dataclass(frozen=True)
class Limits:
    """How many pairs there are, and how many fit."""

    criterion: Criterion
    height: int
    others: int  #: The number of rows that each row is compared with.
    in_all: int  #: The most pairs that the answer may have.
    on_worker: int  #: The most pairs that a worker may hold.

    @property
    def most(self) -> int:
        """The most pairs that could qualify."""
        return self.height * min(self.criterion.top or self.others, self.others)

    @property
    def may_overflow(self) -> bool:
        return self.most > self.in_all

    def sample_rows(self, width: int) -> int:
        """Return how many rows of each operand show whether the answer fits."""
        wanted = math.isqrt(_WANTED_HITS * self.height * self.others // self.in_all)
        affordable = max(_MOST_ENTRIES // max(width, 1), 16)
        return min(max(wanted, _FEWEST_ROWS), _MOST_ROWS, affordable)

    def check_sample(self, values: Array, counts: Array) -> None:
        """Raise an error if too many pairs qualify in a sample, where `counts` is true."""
        above, top, absolute = self.criterion
        total = int(counts.sum())
        if above is None or not total:
            return
        scores = np.abs(values) if absolute else values
        hits = ((scores >= np.float64(above)) & counts).sum(1)
        pairs_per_hit = self.height * self.others / total
        if top is not None:
            hits = np.minimum(hits, top * self.height / len(values) / pairs_per_hit)
        allowed = self.in_all / pairs_per_hit
        # A doubtful case goes ahead, as the tasks stop if it does not fit.
        if hits.sum() <= allowed + 3 * math.sqrt(allowed) + 3:
            return
        kept = int(allowed / 2)
        highest_left_out = np.partition(scores[counts], total - 1 - kept)[total - 1 - kept]
        fitting = _round_up(float(highest_left_out))
        raise self.refusal(f"about {hits.sum() * pairs_per_hit:.2g}", f"above={fitting}")

    def refusal(self, count: str = "too many", remedy: str = "a higher threshold") -> MemoryError:
        """Make the error for an answer with `count` pairs, which `remedy` would make fit."""
        above, top, _ = self.criterion
        given = [f"{name}={x}" for name, x in (("above", above), ("top", top)) if x is not None]
        fitting_top = min(self.in_all, self.on_worker) // self.height
        alternative = f", or top={fitting_top}" if fitting_top else ", or fewer rows of X"
        return MemoryError(
            f"{' with '.join(given)} keeps {count} pairs, and the memory has room for "
            f"{self.in_all:,}; give {remedy}{alternative}"
        )


def find_limits(
    criterion: Criterion, shape: tuple[int, int], symmetric: bool, machine: Machine, grid: Grid
) -> Limits:
    """Work out how many pairs fit, for an answer of this `shape`."""
    on_worker = int(_WORKER_SHARE * spare_memory(machine) / _PAIR_BYTES)
    p, q = grid
    if criterion.top is None:
        share = 1 / min(p * q, machine.workers)
    else:
        # A worker keeps `top` pairs for each row that it sees.
        share = min(1 / p + 1 / q, 1) if symmetric else 1 / p
    in_all = int(min(_CLIENT_SHARE * MEMORY_LIMIT / _PAIR_BYTES, on_worker / share))
    return Limits(criterion, shape[0], shape[1] - symmetric, max(in_all, 1), on_worker)


def _round_up(value: float) -> str:
    """Write a number of four digits that is larger than `value`, whatever its rounding was."""
    digits = decimal.Context(prec=4, rounding=decimal.ROUND_CEILING)
    larger = value + max(1e-5 * abs(value), 1e-30)
    return repr(float(digits.create_decimal(larger)))
