"""`pairs`: check the arguments, prepare the panels, try a sample, compare, and gather."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from concurrent.futures import CancelledError
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np
import scipy.sparse

from dask_gemm_mp.pairs import graph, tasks
from dask_gemm_mp.pairs.compare import Criterion, TooManyPairs, multiply
from dask_gemm_mp.pairs.limits import Limits, find_limits, spare_memory
from dask_gemm_mp.pairs.operands import Operand, choose_dtype, open_operands
from dask_gemm_mp.pairs.options import check_criterion, check_metric
from dask_gemm_mp.pairs.panels import Panels, cut_into_panels
from dask_gemm_mp.pairs.rows import prepare, value_dtype
from dask_gemm_mp.pairs.schedule import Plan, Size, make_chains, make_plan
from dask_gemm_mp.pairs.session import Session
from dask_gemm_mp.runtime import progress
from dask_gemm_mp.runtime.workers import Workers, find_workers
from dask_gemm_mp.tile import devices
from dask_gemm_mp.tile.placement import Grid, check_grid

#: A call starts again this many times if workers die with rows that only the caller has.
_RESTARTS = 3
#: Of an operand that is not held, at most this many panels are read for the sample.
_SAMPLED_PANELS = 16
#: The bytes of a prepared row, apart from its entries.
_ROW_BYTES = 64


def pairs(
    X: Any,
    Y: Any = None,
    *,
    metric: str = "dot",
    above: float | None = None,
    top: int | None = None,
    absolute: bool = False,
    device: str = "auto",
    grid: Grid | None = None,
) -> scipy.sparse.csr_array:
    """The pairs of rows with the largest products, without keeping the whole product.

    Pairs are screened in int8 under a proven bound, and those that remain are computed in the
    operands' dtype. So the answer is that of the full product, up to that dtype's rounding.

    Parameters
    ----------
    X, Y
        Matrices with rows of the same length: anything that `asarray` takes, or a path that `load`
        takes. Without `Y`, the rows of `X` are compared with each other. The diagonal is then
        left out, and a pair may appear as both (i, j) and (j, i).
    metric
        "dot", "cosine" or "correlation".
    above
        Keep the values that are at least this.
    top
        Keep the largest so many of each row, among those `above` if that is given. Ties go to
        the lower column.
    absolute
        Let magnitudes decide. The values keep their signs.
    device, grid
        As in `gemm`.

    Returns
    -------
    scipy.sparse.csr_array
        Entry (i, j) is the value for row i of `X` and row j of `Y`. Its indices are sorted, and
        a pair whose value is 0 is stored like any other.

    Raises
    ------
    ValueError
        If a row holds NaN or an infinity, or has no norm or variance for its metric.
    MemoryError
        If more pairs qualify than fit in memory. The message says what would fit.

    Examples
    --------
    >>> x = np.array([[1, 0], [2, 1], [0, 3]])
    >>> mp.pairs(x, above=2).toarray()
    array([[0., 2., 0.],
           [2., 0., 3.],
           [0., 3., 0.]])
    >>> mp.pairs([[1.0, 0.1]], x, metric="cosine", top=2).indices.tolist()
    [0, 1]
    """
    check_metric(metric)
    criterion = check_criterion(above, top, absolute)
    grid = None if grid is None else check_grid(grid)
    with progress.stage("pairs"):
        operands = open_operands(X, Y)
        restarts = 0
        while True:
            with closing(Session(_find_workers(operands, device, grid))) as session:
                try:
                    return _find_pairs(operands, metric, criterion, grid, session)
                except CancelledError:
                    # Dask cancels the tasks that need data which was lost with its worker.
                    if not session.has_sent or restarts == _RESTARTS:
                        raise
            restarts += 1


def _find_workers(operands: Sequence[Operand], device: str, grid: Grid | None) -> Workers:
    """Find the live workers. Without a cluster, that is the GPU if an operand is on it."""
    workers = find_workers(device, grid)
    on_gpu = any(operand.device == "gpu" for operand in operands)
    if device == "auto" and not workers.names and on_gpu and devices.gpu_available():
        return find_workers("gpu", grid)
    return workers


def _find_pairs(
    operands: Sequence[Operand],
    metric: str,
    criterion: Criterion,
    grid: Grid | None,
    session: Session,
) -> scipy.sparse.csr_array:
    shape = operands[0].shape[0], operands[-1].shape[0]
    width = operands[0].shape[1]
    symmetric = len(operands) == 1
    dtype = choose_dtype(operands)
    if 0 in shape:
        return scipy.sparse.csr_array(shape, dtype=value_dtype(dtype))
    if criterion.top is not None:
        criterion = criterion._replace(top=min(criterion.top, shape[1]))

    machine = session.workers.machine
    sizes = [_measure(operand, dtype) for operand in operands]
    plan = make_plan(sizes, machine.workers, spare_memory(machine), grid)
    limits = find_limits(criterion, shape, symmetric, machine, plan.grid)
    if limits.may_overflow and criterion.above is None:
        raise limits.refusal(f"{limits.most:,}", "a threshold with above=")

    how = tasks.Preparation("X", metric, dtype, None)
    with progress.stage("preparing rows"):
        sample_rows = limits.sample_rows(width) if limits.may_overflow else 0
        panels = [_cut(operands, n, how, sample_rows, plan, session) for n in range(len(operands))]
        plan = replace(plan, edges=[own.edges for own in panels])
        if limits.may_overflow:
            _try_sample(panels, how, plan, limits, session)

    limit = min(limits.on_worker, limits.in_all) if limits.may_overflow else None
    search = tasks.Search(criterion, symmetric, limits.most, limit)
    try:
        with progress.stage("comparing"):
            chains = make_chains(plan, sizes, width, machine, criterion.top is not None)
            findings = graph.run_chains(chains, panels, search, limits.in_all, session)
    except TooManyPairs:
        raise limits.refusal() from None
    return _to_csr(findings, shape, value_dtype(dtype))


def _measure(operand: Operand, dtype: np.dtype[Any]) -> Size:
    """Bound what the rows of `operand` take once they are prepared."""
    height, width = operand.shape
    stays_int8 = dtype.kind == "i" and operand.dtype in (np.int8, np.bool_)
    # Other rows are kept beside one or two roundings to int8.
    entry_bytes = 1 if stays_int8 else dtype.itemsize + 2
    return Size(height, width * entry_bytes + _ROW_BYTES)


def _cut(
    operands: Sequence[Operand],
    number: int,
    how: tasks.Preparation,
    sample_rows: int,
    plan: Plan,
    session: Session,
) -> Panels:
    """Cut the operand of this `number` into panels, which set aside about `sample_rows` rows."""
    operand = operands[number]
    edges = plan.edges[number]
    held = plan.held[number]
    share_read = 1 if held else min(_SAMPLED_PANELS / (len(edges) - 1), 1)
    sampled = min(sample_rows / (share_read * operand.shape[0]), 1)
    how = replace(how, name=operand.name, order=operand.order, sampled=sampled)
    owner = functools.partial(plan.owner, number)
    return cut_into_panels(operand, how, edges, held, owner, session)


def _try_sample(
    panels: Sequence[Panels], how: tasks.Preparation, plan: Plan, limits: Limits, session: Session
) -> None:
    """Compare some rows of each operand in full, and raise an error if too many pairs qualify."""
    samples = []
    for number, own in enumerate(panels):
        count = len(own) if plan.held[number] else min(len(own), _SAMPLED_PANELS)
        chosen = [len(own) * n // count for n in range(count)]
        owner = functools.partial(plan.owner, number)
        samples.append(graph.take_samples(own, chosen, owner, session))
    joined = [np.concatenate(parts) for parts in samples]
    if not all(map(len, joined)):
        return
    rows = [prepare(values, 0, how.metric, how.dtype) for values in joined]
    values = multiply(rows[0], rows[-1])
    counts = np.ones(values.shape, bool)
    if len(panels) == 1:
        np.fill_diagonal(counts, False)
        if len(samples[0]) < len(panels[0]):
            # Rows of one panel may be alike, and such pairs would be too many in this sample.
            panel_of = np.repeat(np.arange(len(samples[0])), list(map(len, samples[0])))
            counts = panel_of[:, None] != panel_of
    limits.check_sample(values, counts)


def _to_csr(
    findings: tasks.Findings, shape: tuple[int, int], dtype: np.dtype[Any]
) -> scipy.sparse.csr_array:
    index_dtype = np.int32 if max(*shape, len(findings)) < 2**31 else np.int64
    rows = np.concatenate([part.rows for part in findings.parts], dtype=index_dtype)
    cols = np.concatenate([part.cols for part in findings.parts], dtype=index_dtype)
    values = np.concatenate([part.values for part in findings.parts], dtype=dtype)
    answer = scipy.sparse.csr_array((values, (rows, cols)), shape)
    answer.sort_indices()
    return answer
