"""The Dask tasks around the products: the first pass, the operands, the result and its redoing."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import DataNode, Task, TaskRef
from dask.tokenize import tokenize
from dask.typing import Key

from dask_gemm_mp.matrix.blockwise import visit
from dask_gemm_mp.matrix.lazy import Blueprint, LazyMatrix
from dask_gemm_mp.matrix.recipes import Call, Recipe
from dask_gemm_mp.runtime.task import Layer, make_task_list
from dask_gemm_mp.statistics import redo_tasks, variables
from dask_gemm_mp.statistics.operand_tasks import MakeTile, make_operand
from dask_gemm_mp.statistics.result_tasks import Formula, Statistic, finish_block
from dask_gemm_mp.tile import Block, Region
from dask_gemm_mp.tile.formats import FLOAT64
from dask_gemm_mp.tile.placement import BlockId
from dask_gemm_mp.tile.table import TileTable

_FLOAT64 = np.dtype(np.float64)


class Lazy(NamedTuple):
    """The result of one task."""

    ref: TaskRef
    graph: HighLevelGraph


def add_summary(data: LazyMatrix, layer: Layer) -> TaskRef:
    """Add the first pass to `layer`, and return the `Summary` of all variables."""
    call = (variables.summarize_block,)
    parts = visit(data, layer, "summarize", lambda _: call, remake=data.has_recipe)
    height, width = data.layout.owners.shape
    merged = []
    for i in range(height):
        row = make_task_list(parts[i, j] for j in range(width))
        merged.append(layer.add(layer.key("summarize_rows", i), None, variables.merge, row))
    rows = [span.entries() for span in data.spans[0]]
    return layer.add(layer.key("summary"), None, variables.join_rows, rows, make_task_list(merged))


def lazy_variables(data: LazyMatrix, missing: variables.Missing) -> Lazy:
    """Make the `Variables` of `data` by a first pass over it."""
    layer = Layer(tokenize("variables", data.token, missing), data.workers)
    call = variables.choose_centres, add_summary(data, layer), data.shape[1], missing
    ref = layer.add(layer.key("variables"), None, *call)
    return Lazy(ref, layer.graph(f"variables-{layer.token}"))


def known_variables(data: LazyMatrix, known: variables.Variables) -> Lazy:
    """Put `Variables` that the client has in a graph, once for all the tasks that read them."""
    layer = Layer(tokenize("variables", known), data.workers)
    ref = layer.add(layer.key("variables"), None, replace, known)
    return Lazy(ref, layer.graph(f"variables-{layer.token}"))


def derive_operand(
    data: LazyMatrix, centres: Lazy, make: MakeTile, table: TileTable, only_if_exact: bool = False
) -> LazyMatrix:
    """Make an operand from `data`, tile by tile. It has a recipe if `data` has one."""
    prefix = make.__name__
    token = tokenize(prefix, data.token, centres.ref.key, only_if_exact, table.largest_integer)

    def call(region: Region, source: Any) -> Call:
        return make_operand, region, make, only_if_exact, centres.ref, make_task_list([source])

    blueprint = Blueprint(table, _FLOAT64, data.layout, data.workers)
    if (own := data.recipe) is not None:
        # The data is read inside the task, which waits for the first pass, and so is never held.
        recipe = Recipe(
            lambda region, _: call(region, data.make(region, standalone=True)),
            graphs=(*own.graphs, centres.graph),
            size=own.size + 1,
            costly=True,
        )
        return blueprint.from_recipe(prefix, token, recipe)

    layer = Layer(token, data.workers)
    layer.needs(centres.graph)
    return _hold(
        blueprint, prefix, layer, lambda block: call(data.region(block), data.ref(block, layer))
    )


def finish(
    formula: Formula, statistic: Statistic, centres: Lazy, sums: Sequence[LazyMatrix]
) -> LazyMatrix:
    """Make the result from `sums`, in the blocks of the first."""
    first = sums[0]
    token = tokenize(formula.__name__, statistic, centres.ref.key, [x.token for x in sums])
    layer = Layer(token, first.workers)
    layer.needs(centres.graph)

    def call(block: BlockId) -> Call:
        region = first.region(block)
        owner = int(first.layout.owners[block])
        parts = (make_task_list(x.covering(region, owner, layer)) for x in sums)
        return finish_block, region, formula, statistic, centres.ref, *parts

    codes = np.full_like(first.table.codes, FLOAT64.code)
    table = TileTable(first.chunks, codes, tol=first.table.tol, structure="symmetric")
    prefix = "corrcoef" if statistic.ddof is None else "cov"
    return _hold(Blueprint(table, _FLOAT64, first.layout, first.workers), prefix, layer, call)


def redo(result: LazyMatrix, statistic: Statistic, centres: Lazy, data: LazyMatrix) -> LazyMatrix:
    """Compute the marked entries of `result` from `data`. Each worker takes some observations."""
    layer = Layer(tokenize("redo", result.token), result.workers)
    found = visit(result, layer, "find_pairs", lambda _: (redo_tasks.find_pairs,))
    listed = make_task_list(found.values())
    pairs = layer.add(layer.key("join_pairs"), None, redo_tasks.join_pairs, listed)

    rows = [span.entries() for span in data.spans[0]]
    chains: dict[int, TaskRef] = {}
    for j in range(len(data.spans[1])):
        owner = int(data.layout.owners[j % len(rows), j])
        readers = make_task_list(_read_later(data, (i, j), layer) for i in range(len(rows)))
        call = redo_tasks.add_observations, chains.get(owner), pairs, centres.ref, rows, readers
        chains[owner] = layer.add(layer.key("redo", j), owner, *call, workers=data.workers)
    moments = None
    for owner, chain in chains.items():
        moments = layer.add(layer.key("redo_merge", owner), None, redo_tasks.merge, moments, chain)
    arguments = moments, pairs, statistic, centres.ref
    values = layer.add(layer.key("redo_finish"), None, redo_tasks.finish_pairs, *arguments)

    def patch(block: BlockId) -> Call:
        return redo_tasks.patch_block, result.ref(block, layer), pairs, values

    blueprint = Blueprint(result.table, _FLOAT64, result.layout, result.workers)
    return _hold(blueprint, f"{result.prefix}_patch", layer, patch)


def _read_later(data: LazyMatrix, block: BlockId, layer: Layer) -> Task:
    """Return an argument that is a function, which reads a block only if it is called."""
    if data.has_recipe:
        read = data.remake(data.region(block), layer, standalone=True)
    else:
        read = Task(None, _identity, data.ref(block, layer))
    keys = list(read.dependencies)
    inputs = make_task_list(map(TaskRef, keys))
    return Task(None, _bind, DataNode(None, (read, keys)), inputs)


def _identity(block: Block) -> Block:
    return block


def _bind(quoted: tuple[Task, list[Key]], inputs: Sequence[Any]) -> Callable[[], Block]:
    read, keys = quoted
    return functools.partial(read, dict(zip(keys, inputs, strict=True)))


def _hold(
    blueprint: Blueprint, prefix: str, layer: Layer, call: Callable[[BlockId], Call]
) -> LazyMatrix:
    """Make each block on its owner, by the task of `layer` that `call` gives."""
    keys = {block: layer.key(prefix, *block) for block in blueprint.layout.blocks()}
    for block, key in keys.items():
        layer.add(key, int(blueprint.layout.owners[block]), *call(block))
    return blueprint.holding(f"{prefix}-{layer.token}", layer, keys)
