"""`mp.pairs` against float32 products by blocks, and against faiss if that is installed.

The rows have unit norm, and fall into random groups of about ten alike. An error is the number of
pairs that are wrong or missing by the product in float64, apart from ties within rounding.
"""

from __future__ import annotations

import importlib.util
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import scipy.sparse
import zarr
from threadpoolctl import threadpool_limits

import dask_gemm_mp as mp
from benchmarks.factors import once, resident_bytes
from benchmarks.harness import WORKERS, Figure, Timing, speed, take_turns, venue
from benchmarks.int8 import described, target

GROUP = "pairs"
SHAPE = 32_768, 768
ABOVE, TOP = 0.35, 10
#: The side of the peer's blocks.
BLOCK = 2048
#: Values this near a row's threshold may fall on either side of it.
ROUNDING = 1e-6


def unit_rows(n: int, width: int, likeness: float = 0.5, step: int = 8192) -> Iterator[Any]:
    """Yield `step` rows at a time. Two rows of one group have a cosine of about `likeness`."""
    rng = np.random.default_rng(0)
    centres = rng.standard_normal((n // 10, width), np.float32) * likeness**0.5
    for start in range(0, n, step):
        x = rng.standard_normal((min(step, n - start), width), np.float32) * (1 - likeness) ** 0.5
        x += centres[rng.integers(0, len(centres), len(x))]
        yield x / np.linalg.norm(x, axis=1, keepdims=True)


def each_block(x: Any, visit: Callable[[int, int, Any], Any]) -> list[Any]:
    """Call ``visit(i, j, block)`` on one triangle of x·xᵀ, the diagonal first, on both cores."""
    own = threading.local()

    def run(corner: tuple[int, int]) -> Any:
        i, j = corner
        if not hasattr(own, "block"):
            own.block = np.empty((BLOCK, BLOCK), np.float32)
        np.matmul(x[i : i + BLOCK], x[j : j + BLOCK].T, out=own.block)
        if i == j:
            np.fill_diagonal(own.block, -np.inf)
        return visit(i, j, own.block)

    corners = [(i, i + d) for d in range(0, len(x), BLOCK) for i in range(0, len(x) - d, BLOCK)]
    with threadpool_limits(1), ThreadPoolExecutor(WORKERS) as pool:
        return list(pool.map(run, corners))


def numpy_above(x: Any) -> Any:
    def visit(i: int, j: int, block: Any) -> list[Any]:
        rows, cols = np.divmod(np.flatnonzero(block >= ABOVE), BLOCK)
        values = block[rows, cols]
        return [(values, i + rows, j + cols), (values, j + cols, i + rows)][: 1 + (i != j)]

    parts = [part for own in each_block(x, visit) for part in own]
    values, rows, cols = map(np.concatenate, zip(*parts, strict=True))
    return scipy.sparse.csr_array((values, (rows, cols)), (len(x), len(x)))


def numpy_top(x: Any) -> Any:
    """Each row has a running threshold, so only the few values above it are partitioned."""
    best = np.full((len(x), TOP), -np.inf, np.float32)
    best_cols = np.zeros((len(x), TOP), np.int64)
    lock = threading.Lock()

    def keep(i: int, rows: Any, cols: Any, values: Any) -> None:
        own = slice(i, i + BLOCK)
        places = TOP + np.arange(len(rows)) - np.searchsorted(rows, rows)
        scores = np.full((BLOCK, places.max(initial=TOP) + 1), -np.inf, np.float32)
        numbers = np.zeros(scores.shape, np.int64)
        scores[rows, places], numbers[rows, places] = values, cols
        with lock:
            scores[:, :TOP], numbers[:, :TOP] = best[own], best_cols[own]
            chosen = scores.argpartition(-TOP)[:, -TOP:]
            best[own] = np.take_along_axis(scores, chosen, 1)
            best_cols[own] = np.take_along_axis(numbers, chosen, 1)

    def visit(i: int, j: int, block: Any) -> None:
        # On the diagonal, the least of the maxima of `TOP` runs is a quick first threshold.
        runs = block[: BLOCK - BLOCK % TOP].reshape(TOP, -1, BLOCK)
        least = runs.max(1).min(0) if i == j else best[i : i + BLOCK].min(1)
        rows, cols = np.divmod(np.flatnonzero(block >= least[:, None]), BLOCK)
        keep(i, rows, j + cols, block[rows, cols])
        if i != j:
            rows, cols = np.divmod(np.flatnonzero(block >= best[j : j + BLOCK].min(1)), BLOCK)
            order = cols.argsort()
            keep(j, cols[order], i + rows[order], block[rows, cols][order])

    each_block(x, visit)
    return from_lists(best, best_cols)


def faiss_top(x: Any) -> Any:
    """faiss has no search of one triangle. Each row finds itself first."""
    import faiss

    faiss.omp_set_num_threads(WORKERS)
    index = faiss.IndexFlatIP(x.shape[1])
    index.add(x)
    values, cols = index.search(x, TOP + 1)
    return from_lists(values[:, 1:], cols[:, 1:])


def from_lists(values: Any, cols: Any) -> Any:
    starts = np.arange(0, values.size + 1, TOP)
    return scipy.sparse.csr_array((values.ravel(), cols.ravel(), starts), (len(cols), len(cols)))


def count_wrong(x: Any, answers: list[Any], top: bool, every: int = 1) -> list[int]:
    """Count the wrong and missing pairs of each answer, in one of `every` strips of rows."""
    wide = np.asarray(x[:], np.float64)
    counts = [0] * len(answers)
    for start in range(0, len(wide), 256 * every):
        rows = slice(start, start + 256)
        exact = wide[rows] @ wide.T
        np.fill_diagonal(exact[:, rows], -np.inf)
        least = np.partition(exact, -TOP)[:, -TOP] if top else np.full(len(exact), ABOVE)
        needed = np.count_nonzero(exact > least[:, None] + ROUNDING, axis=1)
        for n, answer in enumerate(answers):
            found = answer[rows].tocoo()
            values = exact[found.row, found.col]
            margins = values - least[found.row]
            wrong = (margins < -ROUNDING) | (abs(values - found.data) > 2 * ROUNDING)
            missing = needed.sum() - np.count_nonzero(margins > ROUNDING)
            lacking = TOP * len(exact) - found.nnz if top else 0
            counts[n] += int(wrong.sum() + max(missing, lacking))
    return counts


def race(
    x: Any, contenders: Mapping[str, Callable[[], Any]], repeat: int, top: bool
) -> dict[str, Timing]:
    """Run the contenders in turn, `repeat` times over."""
    timings, answers = take_turns(list(contenders.values()), repeat)
    for timing, error in zip(timings, count_wrong(x, answers, top), strict=True):
        timing.error = error
    return dict(zip(contenders, timings, strict=True))


def above(repeat: int) -> Iterator[Figure]:
    """Our time includes sending the rows to the workers, and gathering the answer."""
    x = np.concatenate(list(unit_rows(*SHAPE)))
    contenders = {"numpy": lambda: numpy_above(x), "ours": lambda: mp.pairs(x, above=ABOVE)}
    with venue("mp.cluster"):
        t = race(x, contenders, repeat, top=False)
    name = f"Pairs above {ABOVE} against NumPy's float32"
    yield described(speed(GROUP, name, t["ours"], t["numpy"], target(2.5, 1.2)))


def top(likeness: float, repeat: int) -> Iterator[Figure]:
    """Rows with no `likeness` are the harder case, as each row's best lie close to its others."""
    x = np.concatenate(list(unit_rows(*SHAPE, likeness)))
    contenders = {"NumPy's float32": lambda: numpy_top(x), "ours": lambda: mp.pairs(x, top=TOP)}
    if importlib.util.find_spec("faiss"):
        contenders["faiss"] = lambda: faiss_top(x)
    with venue("mp.cluster"):
        t = race(x, contenders, repeat, top=True)
    ours = t.pop("ours")
    for peer, timing in t.items():
        name = f"The top {TOP} of {'grouped' if likeness else 'unrelated'} rows against {peer}"
        yield described(speed(GROUP, name, ours, timing, target(2, 1.1) if likeness else None))


def memory(repeat: int, n: int = 300_000, width: int = 256) -> Iterator[Figure]:
    """The peak resident memory of all processes. The error is that of about 1% of the rows."""
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/rows.zarr"
        stored = zarr.create_array(path, shape=(n, width), chunks=(8192, width), dtype="f4")
        for number, rows in enumerate(unit_rows(n, width)):
            stored[8192 * number : 8192 * (number + 1)] = rows
        with venue("mp.cluster"), resident_bytes() as sizes:
            answer, timing = once(lambda: mp.pairs(path, above=ABOVE))
        [timing.error] = count_wrong(stored, [answer], top=False, every=100)
    name = f"GB for {answer.nnz:,} pairs of {n:,} rows from Zarr"
    yield Figure(GROUP, name, max(sizes) / 1e9, at_most=2.0, ours=timing)
