"""Timing products of random matrices in rounds, and the rows of results that they give."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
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
from dask_gemm_mp.cli import integers
from dask_gemm_mp.cli.cases import BASELINE, INTEGERS, PURE, Case, Study, has_ideal
from dask_gemm_mp.dashboard.profiling import profile
from dask_gemm_mp.runtime.workers import find_workers, use_only
from dask_gemm_mp.testing import relative_error
from dask_gemm_mp.tile import maps

#: NumPy's rate has levelled off by this size, and a larger product would only cost time.
_LARGEST_FOR_NUMPY = 8192
_WARM_UP_SIZE = 1024
_MOST_ROUNDS = 9
_SECONDS_TO_RELEASE = 60


class Run(NamedTuple):
    """The measurements of one product."""

    seconds: float
    bytes_moved: int
    flops: Mapping[str, float]
    #: This is NaN unless it was measured.
    error: float
    chunks: int
    #: The real mix of the operands, or the formats that the product chose.
    ran: str


class Rates(NamedTuple):
    """What one worker can do. The names are keys of the JSON rows."""

    blas_gflops: Mapping[str, float]
    transport: str
    #: GB/s each way while two workers swap blocks; None if there is one worker.
    transport_rate: float | None
    #: The library and instruction set that multiply "floats", and those that multiply "int8".
    kernels: Mapping[str, str]


#: The results for one case, with the keys that docs/cli.md lists for JSON.
BenchRow = dict[str, Any]


class Sweep:
    """The runs of the cases of one size. `client` must be the one in use."""

    def __init__(self, client: Client, study: Study, cases: Sequence[Case], rates: Rates) -> None:
        self._client = client
        self._study = study
        self._rates = rates
        self.runs: dict[Case, list[Run]] = {case: [] for case in cases}
        # NumPy's three float64 matrices get at most half of the free memory.
        largest_in_memory = math.isqrt(psutil.virtual_memory().available // 2 // (3 * 8))
        self._numpy_size = min(cases[0].size, _LARGEST_FOR_NUMPY, largest_in_memory)
        self._numpy_seconds = math.inf

    def run(self, seconds: float) -> Iterator[Case]:
        """Yield each case after it has run. Without ``--repeat``, rounds last about `seconds`.

        A round runs NumPy and each case once. A slow spell of the machine then hits them alike,
        and a job that is cut short has results for as many cases as possible.
        """
        study = self._study
        start = time.perf_counter()
        most_rounds = study.repeat or _MOST_ROUNDS
        for round_number in range(1, most_rounds + 1):
            if not study.scaling:
                self._numpy_seconds = min(self._numpy_seconds, time_numpy(self._numpy_size))
            cases = list(self.runs)
            # Every other round runs backwards, so that a drift in speed favours no case.
            if round_number % 2 == 0:
                cases.reverse()
            for case in cases:
                run = time_product(self._client, study, case, with_error=round_number == 1)
                self.runs[case].append(run)
                yield case
            spent = time.perf_counter() - start
            after_next_round = spent + spent / round_number
            if not study.repeat and after_next_round > seconds:
                break

    def make_rows(self) -> list[BenchRow]:
        """A row for each case that was asked for and has run."""
        done = [case for case, runs in self.runs.items() if runs]
        compare = self._compare_workers if self._study.scaling else self._compare_mixes
        rows = []
        for arithmetic in self._study.asked:
            for case in done:
                if case.arithmetic == arithmetic:
                    rows.append(self._describe(case) | compare(case, done))
        return rows

    def _best_seconds(self, case: Case) -> float:
        return min(run.seconds for run in self.runs[case])

    def _best_gflops(self, case: Case) -> float:
        return 2e-9 * case.size**3 / self._best_seconds(case)

    def _describe(self, case: Case) -> BenchRow:
        """The entries of a row that depend on no other case."""
        first = self.runs[case][0]
        times = [run.seconds for run in self.runs[case]]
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
            "ran_on": self._name_kernels(first.flops),
            "flops": first.flops,
            "seconds": min(times),
            "median_seconds": median,
            "spread": (max(times) - min(times)) / median if len(times) > 1 else None,
            "all_seconds": times,
            "gflops": self._best_gflops(case),
            "bytes_moved": first.bytes_moved,
            "error": first.error,
            **self._rates._asdict(),
        }

    def _name_kernels(self, formats: Iterable[str]) -> str:
        kernels = self._rates.kernels
        used = (kernels.get(name, kernels["floats"]) for name in formats)
        return " + ".join(dict.fromkeys(used))

    def _compare_mixes(self, case: Case, done: Sequence[Case]) -> BenchRow:
        """The entries that compare `case` with the pure products and with NumPy."""
        seconds_of = {other.arithmetic: self._best_seconds(other) for other in done}
        seconds = self._best_seconds(case)
        flops = self.runs[case][0].flops
        share_of_ideal = None
        if has_ideal(case.arithmetic) and all(PURE[name] in seconds_of for name in flops):
            # The ideal is the pure products' mean time, weighted by the flops in each format.
            weighted = sum(count * seconds_of[PURE[name]] for name, count in flops.items())
            share_of_ideal = weighted / sum(flops.values()) / seconds
        numpy_gflops = 2e-9 * self._numpy_size**3 / self._numpy_seconds
        return {
            "speedup": seconds_of[BASELINE] / seconds,
            "share_of_ideal": share_of_ideal,
            "share_of_numpy": self._best_gflops(case) / numpy_gflops,
            "numpy_size": self._numpy_size,
            "numpy_gflops": numpy_gflops,
        }

    def _compare_workers(self, case: Case, done: Sequence[Case]) -> BenchRow:
        """The entries that compare `case` with one worker, with one node and with plain BLAS."""

        def gflops_per_worker(step: Case) -> float:
            return self._best_gflops(step) / len(step.workers)

        steps = [other for other in done if other.arithmetic == case.arithmetic]
        one_worker = steps[0]
        node_efficiency = None
        if case.nodes > 1:
            one_node = [step for step in steps if step.nodes == 1][-1]
            node_efficiency = gflops_per_worker(case) / gflops_per_worker(one_node)

        flops = self.runs[case][0].flops
        blas_gflops = self._rates.blas_gflops
        share_of_blas = None
        if flops.keys() <= blas_gflops.keys():
            blas_seconds = sum(1e-9 * count / blas_gflops[name] for name, count in flops.items())
            share_of_blas = blas_seconds / len(case.workers) / self._best_seconds(case)
        return {
            "share_of_blas": share_of_blas,
            "scaling": self._study.scaling,
            "base_size": one_worker.size,
            "efficiency": gflops_per_worker(case) / gflops_per_worker(one_worker),
            "node_efficiency": node_efficiency,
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
    with use_only(small.workers):
        for arithmetic in study.timed:
            case = small._replace(arithmetic=arithmetic)
            result = _multiply(study, case, _make_operands(study, case))
            release(client, [result])


def time_product(client: Client, study: Study, case: Case, with_error: bool) -> Run:
    """Time the product of persisted random matrices, into a persisted result.

    The operands are made anew each time, so that the cluster holds those of one case only.
    """
    with use_only(case.workers):
        operands = [persist_and_wait(operand) for operand in _make_operands(study, case)]
        with profile() as recorded:
            result = _multiply(study, case, operands)
        if set(find_workers(study.device).names) != set(case.workers):
            raise RuntimeError("a worker left the cluster, so further times would not compare")
        flops = dict(recorded.flops)
        chunks = int(result.chunksize[0])
        ran = maps.describe(operands[0].precision) if case.mix else "+".join(flops)
        release(client, operands)  # This makes room for the unrounded operands.
        error = _measure_error(study, case, result) if with_error else math.nan
    release(client, [result])
    return Run(
        seconds=recorded.wall_time,
        bytes_moved=recorded.bytes_moved,
        flops=flops,
        error=error,
        chunks=chunks,
        ran=ran,
    )


def _measure_error(study: Study, case: Case, result: MixedArray) -> float:
    if case.arithmetic == INTEGERS:
        return integers.measure_error(result, *_make_operands(study, case))
    unrounded = _make_operands(study, case._replace(arithmetic=BASELINE))
    return relative_error(result, *unrounded)


def _make_operands(study: Study, case: Case) -> list[MixedArray]:
    """A, B and perhaps C. Each tile will be made on the worker where the product expects it."""
    shape = case.size, case.size
    workers = find_workers(study.device)
    operands = []
    for seed in range(study.matrices - 1):
        if case.arithmetic == INTEGERS:
            drawn = integers.draw(shape, case.chunks, seed)
        else:
            drawn = standard_normal(shape, case.chunks, case.mix, seed=seed)
        placed = to_matrix(array_like(drawn)).on(workers, case.asked_grid)
        operands.append(MixedArray(placed))
    return operands


def _multiply(study: Study, case: Case, operands: Sequence[MixedArray]) -> MixedArray:
    arithmetic: dict[str, Any] = {"precision": case.mix, "tol": case.tol}
    # C's seed is 2, so the result gets the same precision map as C.
    result = gemm(*operands, device=study.device, grid=case.asked_grid, seed=2, **arithmetic)
    return persist_and_wait(result)


def persist_and_wait(array: MixedArray) -> MixedArray:
    """Persist `array` and wait for it. This raises the error of any task that failed."""
    array = array.persist()
    for future in wait(array).done:
        if future.status != "finished":
            future.result()
    return array


def release(client: Client, arrays: list[MixedArray]) -> None:
    """Empty the list `arrays`, and wait until the cluster has forgotten them.

    Otherwise Dask would reuse their tiles in the next run, which has the same keys.
    """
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
