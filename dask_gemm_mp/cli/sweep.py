"""Timing products of random matrices in rounds, and the rows of results that they give."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import psutil
from dask.system import CPU_COUNT
from distributed import Client, futures_of, wait
from threadpoolctl import threadpool_limits

from dask_gemm_mp.array.creation import standard_normal
from dask_gemm_mp.array.inputs import array_like, to_matrix
from dask_gemm_mp.array.matmul import gemm
from dask_gemm_mp.array.mixed import MixedArray
from dask_gemm_mp.cli.cases import BASELINE, PURE, Case, Study, has_ideal
from dask_gemm_mp.dashboard.profiling import profile
from dask_gemm_mp.runtime.workers import find_workers, only
from dask_gemm_mp.testing import relative_error
from dask_gemm_mp.tile import maps

#: NumPy's rate has levelled off by this size, and a larger product would only cost time.
_LARGEST_FOR_NUMPY = 8192
_WARM_UP_SIZE = 1024
_MOST_ROUNDS = 9
_SECONDS_TO_RELEASE = 60


class Run(NamedTuple):
    """One product. `error` is NaN unless it was measured."""

    seconds: float
    bytes_moved: int
    flops: Mapping[str, float]
    error: float
    chunks: int
    ran: str


class Rates(NamedTuple):
    """What one worker can do. The names are keys of the JSON rows."""

    blas_gflops: Mapping[str, float]
    transport: str
    #: GB/s each way while two workers swap blocks; None if there is one worker.
    transport_rate: float | None


#: The results for one case, with the keys that docs/cli.md lists for JSON.
BenchRow = dict[str, Any]


class Sweep:
    """The runs of the cases of one size. `client` must be the one in use."""

    def __init__(self, client: Client, study: Study, cases: Sequence[Case], rates: Rates) -> None:
        self._client, self._study, self._rates = client, study, rates
        self.runs: dict[Case, list[Run]] = {case: [] for case in cases}
        # NumPy's three matrices get at most half of the free memory.
        fitting = math.isqrt(psutil.virtual_memory().available // 2 // (3 * 8))
        self._numpy_size = min(cases[0].size, _LARGEST_FOR_NUMPY, fitting)
        self._numpy_seconds = math.inf

    def run(self, seconds: float) -> Iterator[Case]:
        """Yield each case as it has run. Without ``--repeat``, rounds go on for about `seconds`.

        A round runs NumPy and each case once, so that a slow spell of the machine hits them alike,
        and a job that is cut short has as many cases as it can.
        """
        study, start = self._study, time.perf_counter()
        for done in range(1, (study.repeat or _MOST_ROUNDS) + 1):
            if not study.scaling:
                self._numpy_seconds = min(self._numpy_seconds, time_numpy(self._numpy_size))
            # Every other round runs backwards, so that a drift favours no case.
            for case in self.runs if done % 2 else reversed(self.runs):
                self.runs[case].append(time_product(self._client, study, case, done == 1))
                yield case
            spent = time.perf_counter() - start
            if not study.repeat and spent + spent / done > seconds:
                break

    def rows(self) -> list[BenchRow]:
        """A row for each case that was asked for and has run."""
        study, done = self._study, [case for case, runs in self.runs.items() if runs]
        beside = self._beside_fewer_workers if study.scaling else self._beside_other_mixes
        cases = [case for asked in study.asked for case in done if case.arithmetic == asked]
        return [self._row(case) | beside(case, done) for case in cases]

    def _seconds(self, case: Case) -> float:
        return min(run.seconds for run in self.runs[case])

    def _gflops(self, case: Case) -> float:
        return 2e-9 * case.size**3 / self._seconds(case)

    def _row(self, case: Case) -> BenchRow:
        first, times = self.runs[case][0], [run.seconds for run in self.runs[case]]
        median = statistics.median(times)
        return {
            "size": case.size,
            "chunks": first.chunks,
            "mix": case.label,
            "tol": case.tol,
            "with_c": self._study.with_c,
            "workers": len(case.workers),
            "nodes": case.nodes,
            "grid": case.grid,
            "ran": first.ran,
            "flops": first.flops,
            "seconds": min(times),
            "median_seconds": median,
            "spread": (max(times) - min(times)) / median if times[1:] else None,
            "all_seconds": times,
            "gflops": self._gflops(case),
            "bytes_moved": first.bytes_moved,
            "error": first.error,
            **self._rates._asdict(),
        }

    def _beside_other_mixes(self, case: Case, done: Sequence[Case]) -> BenchRow:
        fastest = {other.arithmetic: self._seconds(other) for other in done}
        flops, seconds, ideal = self.runs[case][0].flops, self._seconds(case), None
        if has_ideal(case.arithmetic) and all(PURE[name] in fastest for name in flops):
            # The pure products' times are weighted by the flops in each format.
            ideal = sum(n * fastest[PURE[name]] for name, n in flops.items()) / sum(flops.values())
        numpy_gflops = 2e-9 * self._numpy_size**3 / self._numpy_seconds
        return {
            "speedup": fastest[BASELINE] / seconds,
            "share_of_ideal": ideal and ideal / seconds,
            "share_of_numpy": self._gflops(case) / numpy_gflops,
            "numpy_size": self._numpy_size,
            "numpy_gflops": numpy_gflops,
        }

    def _beside_fewer_workers(self, case: Case, done: Sequence[Case]) -> BenchRow:
        def efficiency(base: Case) -> float:
            return self._gflops(case) / len(case.workers) / (self._gflops(base) / len(base.workers))

        steps = [other for other in done if other.arithmetic == case.arithmetic]
        node = [step for step in steps if step.nodes == 1][-1]
        flops, blas, share = self.runs[case][0].flops, self._rates.blas_gflops, None
        if flops.keys() <= blas.keys():
            in_blas = sum(1e-9 * n / blas[name] for name, n in flops.items())
            share = in_blas / len(case.workers) / self._seconds(case)
        return {
            "share_of_blas": share,
            "scaling": self._study.scaling,
            "base_size": steps[0].size,
            "efficiency": efficiency(steps[0]),
            "node_efficiency": efficiency(node) if case.nodes > 1 else None,
        }


def time_numpy(size: int) -> float:
    """The seconds of NumPy's float64 product on all cores of this process."""
    a, b = np.random.default_rng(0).standard_normal((2, size, size))
    # A Nanny or a job script may have left BLAS on one thread.
    with threadpool_limits(CPU_COUNT):
        np.matmul(a[:_WARM_UP_SIZE], b[:, :_WARM_UP_SIZE])
        start = time.perf_counter()
        np.matmul(a, b)
        return time.perf_counter() - start


def warm_up(client: Client, study: Study, largest: Case) -> None:
    """Have each worker of the `largest` case import and compile what the study needs."""
    chunks = max(min(largest.size, _WARM_UP_SIZE) // 4, 1)
    small = largest._replace(size=chunks * max(4, *largest.grid), chunks=chunks)
    with only(small.workers):
        for arithmetic in study.timed:
            case = small._replace(arithmetic=arithmetic)
            release(client, [_product(study, case, _operands(study, case))])


def time_product(client: Client, study: Study, case: Case, with_error: bool) -> Run:
    """Time the product of persisted standard normal matrices, into a persisted result.

    The operands are made anew each time, so that the cluster holds those of one case only.
    """
    with only(case.workers):
        held = list(map(persisted, _operands(study, case)))
        with profile() as recorded:
            result = _product(study, case, held)
        if set(find_workers(study.device).names) != set(case.workers):
            raise RuntimeError("a worker left the cluster, so further times would not compare")
        flops, chunks = dict(recorded.flops), result.chunksize[0]
        ran = "+".join(flops) if case.tol else maps.describe(held[0].precision)
        release(client, held)  # This makes room for the unrounded operands.
        exact = case._replace(arithmetic=BASELINE)
        error = relative_error(result, *_operands(study, exact)) if with_error else math.nan
    release(client, [result])
    return Run(recorded.wall_time, recorded.bytes_moved, flops, error, chunks, ran)


def _operands(study: Study, case: Case) -> list[MixedArray]:
    """A, B and perhaps C, each made on the owners that the product expects."""
    shape, mix = (case.size, case.size), None if case.tol else case.arithmetic
    drawn = (standard_normal(shape, case.chunks, mix, seed=n) for n in range(study.matrices - 1))
    workers = find_workers(study.device)
    return [MixedArray(to_matrix(array_like(x)).on(workers, case.asked_grid)) for x in drawn]


def _product(study: Study, case: Case, operands: Sequence[MixedArray]) -> MixedArray:
    # With C's seed, the result has C's map.
    how: dict[str, Any] = {"tol" if case.tol else "precision": case.arithmetic, "seed": 2}
    return persisted(gemm(*operands, device=study.device, grid=case.asked_grid, **how))


def persisted(array: MixedArray) -> MixedArray:
    array = array.persist()
    for future in wait(array).done:
        if future.status != "finished":
            future.result()
    return array


def release(client: Client, arrays: list[MixedArray]) -> None:
    """Wait until the cluster has forgotten `arrays`, or it would serve the next run from them."""
    keys: set[Any] = set()
    while arrays:
        for future in futures_of(arrays.pop()):
            keys.add(future.key)
            future.release()
    deadline = time.monotonic() + _SECONDS_TO_RELEASE
    while keys and any(keys.intersection(held) for held in client.has_what().values()):
        if time.monotonic() > deadline:
            raise TimeoutError("another client holds the benchmark's matrices; run one at a time")
        time.sleep(0.01)
