"""Timing contenders against each other in one run, each with its error."""

from __future__ import annotations

import gc
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from distributed import Client, LocalCluster, default_client, futures_of, wait
from threadpoolctl import threadpool_limits

import dask_gemm_mp as mp

WORKERS = 2


@dataclass
class Timing:
    """A contender's fastest run."""

    seconds: float
    error: float
    bytes_moved: int
    all_seconds: list[float]
    profile: dict[str, Any]


@dataclass
class Figure:
    """A measured value, with its target if it has one."""

    group: str
    name: str
    value: float
    at_least: float | None = None
    at_most: float | None = None
    ours: Timing | None = None
    peer: Timing | None = None
    detail: dict[str, Any] = field(default_factory=dict)

    @property
    def met(self) -> bool | None:
        if self.at_least is not None:
            return self.value >= self.at_least
        return None if self.at_most is None else self.value <= self.at_most


def speed(
    group: str, name: str, ours: Timing, peer: Timing, at_least: float | None = None
) -> Figure:
    """How many times as fast as `peer` we are."""
    return Figure(group, name, peer.seconds / ours.seconds, at_least, None, ours, peer)


@contextmanager
def venue(kind: str, workers: int = WORKERS, **options: Any) -> Iterator[Client]:
    """One-thread workers: a "stock" LocalCluster, or one from ``mp.cluster``."""
    options = {"threads_per_worker": 1, "dashboard_address": "127.0.0.1:0", **options}
    if kind != "stock":
        with mp.cluster(workers, **options) as client:
            yield client
        return
    with (
        LocalCluster(n_workers=workers, host="127.0.0.1", **options) as local,
        Client(local) as client,
    ):
        warm_up = mp.standard_normal((64, 64), 16)
        (warm_up @ warm_up).compute()  # The workers import the package.
        yield client


def live_client() -> Client | None:
    try:
        return default_client()
    except ValueError:
        return None


def held(array: Any) -> Any:
    """`array` computed, and left where it is."""
    if isinstance(array, np.ndarray):
        return array
    array = array.persist()
    if live_client():
        for future in wait(array).done:
            if future.status != "finished":
                future.result()
    return array


def numpy_product(a: Any, b: Any) -> Callable[[], Any]:
    """If one operand is a transposed view of the other, NumPy computes only one triangle."""

    def run() -> Any:
        with threadpool_limits(WORKERS):
            return a @ b

    return run


def forget(keys: set[Any]) -> None:
    """Wait until the cluster has dropped `keys`, or it would serve the next run from them."""
    gc.collect()
    client = live_client()
    while client and any(keys.intersection(has) for has in client.has_what().values()):
        time.sleep(0.02)
    time.sleep(0.2)  # BLAS's threads spin for a moment after a call.


def race(
    contenders: Mapping[str, Callable[[], Any]], repeat: int, exact: dict[str, Any] | None = None
) -> dict[str, Timing]:
    """Run the contenders in turn, `repeat` times over, so that noise hits them alike.

    Building the graph is inside the time. Errors are against ``exact[name]``, or else against
    ``exact["numpy"]``, which is filled in with the result of the contender of that name.
    """
    best: dict[str, Timing] = {}
    exact = {} if exact is None else exact
    for _ in range(repeat):
        for name, build in contenders.items():
            with mp.profile() as profile:
                result = held(build())
            if name == "numpy":
                exact.setdefault(name, result)
            if name not in best:
                reference = exact.get(name, exact["numpy"])
                error = np.linalg.norm(np.asarray(result) - reference) / np.linalg.norm(reference)
                best[name] = Timing(np.inf, float(error), 0, [], {})
            _record(best[name], profile)
            keys = {future.key for future in futures_of(result)}
            del result
            forget(keys)
    return best


def take_turns(
    contenders: Sequence[Callable[[], Any]], repeat: int
) -> tuple[list[Timing], list[Any]]:
    """Like `race` for contenders that block. Return their timings, and the last result of each."""
    timings = [Timing(np.inf, 0.0, 0, [], {}) for _ in contenders]
    results = []
    for _ in range(repeat):
        results.clear()
        for timing, run in zip(timings, contenders, strict=True):
            start = time.perf_counter()
            results.append(run())
            timing.all_seconds.append(time.perf_counter() - start)
            timing.seconds = min(timing.all_seconds)
            forget(set())
    return timings, results


def fastest(build: Callable[[], Any], error_of: Callable[[Any], Any], repeat: int) -> Timing:
    """Like `race` for one contender, whose error is ``error_of(result)``."""
    timing = Timing(np.inf, np.nan, 0, [], {})
    for run in range(repeat):
        with mp.profile() as profile:
            result = held(build())
        _record(timing, profile)
        if not run:
            timing.error = float(error_of(result))
        keys = {future.key for future in futures_of(result)}
        del result
        forget(keys)
    return timing


def _record(timing: Timing, profile: mp.Profile) -> None:
    timing.all_seconds.append(profile.wall_time)
    if profile.wall_time < timing.seconds:
        timing.seconds, timing.bytes_moved = profile.wall_time, profile.bytes_moved
        timing.profile = {
            "flops": dict(profile.flops),
            "kernels": profile.kernel_time,
            "conversions": profile.conversion_time,
            "checks": profile.check_time,
        }


def normal_pair(shape: tuple[int, int], chunks: Any, precision: Any = None) -> list[Any]:
    return [held(mp.standard_normal(shape, chunks, precision, seed=seed)) for seed in (0, 1)]
