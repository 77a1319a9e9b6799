"""The graphs that take the sample and compare the panels."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from dask_gemm_mp.pairs import tasks
from dask_gemm_mp.pairs.compare import TooManyPairs
from dask_gemm_mp.pairs.panels import Panels
from dask_gemm_mp.pairs.schedule import Step
from dask_gemm_mp.pairs.session import Session
from dask_gemm_mp.runtime.task import URGENT, Layer, make_task_list
from dask_gemm_mp.tile.devices import Array


def take_samples(
    panels: Panels, chosen: Sequence[int], owner: Callable[[int], int], session: Session
) -> list[Array]:
    """Return the rows that the `chosen` panels have set aside."""
    layer = session.new_layer()
    keys = [layer.key("pairs_sample", panel) for panel in chosen]
    for panel, key in zip(chosen, keys, strict=True):
        layer.add(key, owner(panel), tasks.take_sample, panels.get(panel, owner(panel), layer))
    return session.gather(session.persist(layer, keys))


def run_chains(
    chains: Mapping[int, Sequence[Step]],
    panels: Sequence[Panels],
    search: tasks.Search,
    limit: int,
    session: Session,
) -> tasks.Findings:
    """Run the steps of each position in turn, and gather the answer unless it passes `limit`."""
    layer = session.new_layer()
    count_keys = []
    result_keys = []
    last_counts = []
    for position, steps in chains.items():
        findings: Any = tasks.Findings()
        for number, step in enumerate(steps):
            key = layer.key("pairs_compare", position, number)
            meetings, arguments = _list_arguments(step, panels, position, layer)
            call = tasks.compare_panels, search, meetings, arguments, findings
            findings = layer.add(key, position, *call)
            # Progress goes by the counts. A future of the step would keep its findings in memory.
            count_keys.append(layer.key("pairs_count", position, number))
            layer.add(count_keys[-1], position, len, findings, round=URGENT)
        last_counts.append(len(count_keys) - 1)
        result_keys.append(layer.key("pairs_result", position))
        layer.add(result_keys[-1], position, tasks.finish_chain, search, findings)

    results = session.persist(layer, [*count_keys, *result_keys])
    counts = session.gather(results[: len(count_keys)])
    if search.criterion.top is None and sum(counts[n] for n in last_counts) > limit:
        raise TooManyPairs
    return _gather_findings(results[len(count_keys) :], search, limit, session)


def _list_arguments(
    step: Step, panels: Sequence[Panels], position: int, layer: Layer
) -> tuple[list[tuple[int, int]], Any]:
    """Return the meetings of `step` as indices into a list that has each of its panels once."""
    right = len(panels) - 1
    places: dict[tuple[int, int], int] = {}
    meetings = [
        (places.setdefault((0, i), len(places)), places.setdefault((right, j), len(places)))
        for i, j in step
    ]
    arguments = (panels[operand].get(panel, position, layer) for operand, panel in places)
    return meetings, make_task_list(arguments)


def _gather_findings(
    results: Sequence[Any], search: tasks.Search, limit: int, session: Session
) -> tasks.Findings:
    """Join the chains' findings one at a time, as each may have `top` pairs for the same row."""
    if search.limit is not None:
        search = search._replace(limit=limit)
    findings = tasks.Findings()
    for result in results:
        [own] = session.gather([result])
        findings = tasks.add_parts(findings, own.parts, search)
        if search.limit is not None and len(findings) > limit:
            raise TooManyPairs
    return tasks.finish_chain(search, findings)
