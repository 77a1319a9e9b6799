"""A product from top to bottom. It takes five steps.

1. *Align* deals out operands with matching tiles to the workers: a `Problem` (`operands`).
2. *Probe*, only under ``tol``, measures the operands on the workers: `Probed` (`probe`). Dense
   operands are then compressed, if that pays.
3. *Choose* gives each tile product a method and each result tile a format: a `Choice` (`choice`).
4. *Schedule* decides which task runs what, and what it reads: a `Schedule` (`schedule`).
5. *Build* turns that into Dask tasks: a `LazyMatrix` (`graph`). A `Plan` summarizes it instead.

No step changes its input. Steps 2 and 4 return a refined `Problem`, and step 4 a refined `Choice`.
`array.matmul` takes the user's arguments through step 1, and calls the functions here.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from dask_gemm_mp.matrix.lazy import LazyMatrix, Rebuild
from dask_gemm_mp.matrix.storage_error import error_of, error_of_product
from dask_gemm_mp.product.choice.error_model import Probed
from dask_gemm_mp.product.choice.for_tol import choose_for_tol
from dask_gemm_mp.product.choice.remembered import widened_choice
from dask_gemm_mp.product.choice.rules import choose_by_rules
from dask_gemm_mp.product.expand import with_expanded_operands
from dask_gemm_mp.product.graph import build, count_input_tasks
from dask_gemm_mp.product.operands import move_to, operands_of, workers_for
from dask_gemm_mp.product.plan import Plan, summarize, why_too_large
from dask_gemm_mp.product.probe import probe, probe_scrambled
from dask_gemm_mp.product.problem import Choice, Problem
from dask_gemm_mp.product.schedule.budgets import assign_budgets
from dask_gemm_mp.product.schedule.records import Schedule
from dask_gemm_mp.product.schedule.updates import make_schedule
from dask_gemm_mp.runtime.callers import warn
from dask_gemm_mp.runtime.events import AccuracyWarning
from dask_gemm_mp.runtime.workers import Workers
from dask_gemm_mp.tile.table import StorageError

#: A function that compresses a problem's operands within their share of tol, where that pays.
#: The caller passes it in, so that this package need not import `fitting`.
Compress = Callable[[Problem, Probed], tuple[Problem, Probed]]


def multiply(problem: Problem, workers: Workers, device: str, compress: Compress) -> LazyMatrix:
    """Return the lazy result of `problem`. `device` is the option by which workers were found."""
    problem, choice = probe_and_choose(problem, compress)
    result = _schedule_and_build(problem, choice, workers, device)
    if choice.warning:
        warn(choice.warning, AccuracyWarning)
    return result


def make_plan(problem: Problem, compress: Compress) -> Plan:
    """Summarize what `multiply` would do."""
    problem, choice = probe_and_choose(problem, compress)
    schedule = schedule_product(problem, choice)
    return summarize(schedule, count_input_tasks(schedule))


def probe_and_choose(problem: Problem, compress: Compress) -> tuple[Problem, Choice]:
    """Take steps 2 and 3. The new problem may have expanded, held or compressed operands."""
    problem = with_expanded_operands(problem)
    if not problem.is_probed:
        return problem, _choose_without_probes(problem)
    problem, probed = probe(problem)
    problem, probed = compress(problem, probed)
    choice = choose_for_tol(problem, probed)
    if choice.warning:
        # Tile norms alone can overstate float64's rounding, so a warning gets a second probe.
        choice = choose_for_tol(problem, probe_scrambled(problem, probed))
    return problem, choice


def _choose_without_probes(problem: Problem) -> Choice:
    choice = choose_by_rules(problem)
    tol = problem.remembered_tol
    return choice if tol is None else widened_choice(problem, choice, tol)


def schedule_product(problem: Problem, choice: Choice) -> Schedule:
    """Take step 4. Under ``tol``, each update also gets its share of the error budget."""
    schedule = make_schedule(problem, choice)
    return assign_budgets(schedule) if problem.is_probed else schedule


def _schedule_and_build(
    problem: Problem, choice: Choice, workers: Workers, device: str
) -> LazyMatrix:
    """Take steps 4 and 5. They are taken again if more workers join before the product runs."""
    schedule = schedule_product(problem, choice)
    if refusal := why_too_large(schedule):
        raise MemoryError(refusal)

    def rebuild_for_live_workers() -> LazyMatrix:
        live = workers_for(operands_of(problem), device, problem.grid)
        moved = move_to(live, problem)
        # The formats of the result stay, as users and later operations have already seen them.
        new_choice = choice if problem.is_probed else _choose_without_probes(moved)
        return _schedule_and_build(moved, new_choice, live, device)

    result = build(schedule, workers)
    result = result.with_table(error=_estimate_storage_error(problem, choice.tol))
    return replace(result, rebuild=Rebuild(rebuild_for_live_workers))


def _estimate_storage_error(problem: Problem, tol: float | None) -> StorageError | None:
    """Estimate what ``tol`` has lost in the operands and in the product, for likelihoods."""
    a, b, c = operands_of(problem)
    assert a is not None
    assert b is not None
    error = error_of_product(a, b, tol)
    if c is not None and problem.beta and (added := error_of(c)) is not None:
        return added.times(problem.beta).plus(*(error or ()))
    return error
