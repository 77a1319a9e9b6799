"""How tasks get the panels of an operand, from this process, from a matrix or from the workers."""

from __future__ import annotations

import itertools
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import dask.array as da
import numpy as np
import scipy.sparse
from dask.highlevelgraph import HighLevelGraph
from dask.sizeof import sizeof
from dask.task_spec import Task, TaskRef

from dask_gemm_mp.array.inputs import to_matrix
from dask_gemm_mp.matrix.chunks import common_cuts
from dask_gemm_mp.matrix.lazy import LazyMatrix
from dask_gemm_mp.matrix.retile import rechunk_matrix
from dask_gemm_mp.pairs import tasks
from dask_gemm_mp.pairs.operands import Operand
from dask_gemm_mp.pairs.session import Session
from dask_gemm_mp.runtime.task import Layer, make_task_list
from dask_gemm_mp.tile import Region, Span

#: A larger array in this process is sent to a cluster apart from the graph.
_BYTES_IN_GRAPH = 2**21

#: This gives the argument by which a task of a layer, at a position, gets the panel of a number.
Getter = Callable[[int, int, Layer], Any]


@dataclass(frozen=True)
class Panels:
    """An operand, cut into panels."""

    edges: list[int]  #: The first row of each panel, and then the number of rows.
    get: Getter

    def __len__(self) -> int:
        return len(self.edges) - 1


def cut_into_panels(
    operand: Operand,
    how: tasks.Preparation,
    edges: list[int],
    held: bool,
    owner: Callable[[int], int],
    session: Session,
) -> Panels:
    """Cut `operand` at about `edges`. If the panels are `held`, their owners prepare them now."""
    array = operand.array
    if isinstance(array, np.ndarray) or scipy.sparse.issparse(array):
        read = _read_from_client(array, edges, owner, session, held)
    else:
        matrix, edges = _cut_tiles(array, edges, held)
        read = _read_from_matrix(matrix, edges, operand.dtype, held)

    def make(panel: int, position: int, layer: Layer) -> Task:
        return Task(None, tasks.make_panel, how, edges[panel], read(panel, position, layer))

    if not held:
        return Panels(edges, make)
    layer = session.new_layer()
    keys = [layer.key("pairs_prepare", panel) for panel in range(len(edges) - 1)]
    for panel, key in enumerate(keys):
        call = make(panel, owner(panel), layer)
        layer.add(key, owner(panel), call.func, *call.args)
    return Panels(edges, _refer_to(keys, session.persist(layer, keys)))


def _refer_to(keys: Sequence[Any], results: Sequence[Any]) -> Getter:
    """Return the getter of `results`, which are values or futures that have these `keys`."""
    name = f"pairs_panels-{uuid.uuid4().hex}"
    graph = HighLevelGraph.from_collections(name, dict(zip(keys, results, strict=True)))

    def get(panel: int, position: int, layer: Layer) -> TaskRef:
        layer.needs(graph)
        return TaskRef(keys[panel])

    return get


def _read_from_client(
    array: Any, edges: list[int], owner: Callable[[int], int], session: Session, held: bool
) -> Getter:
    """Read an array of this process. The call blocks, so the array need not be copied first."""
    slices = [slice(start, stop) for start, stop in itertools.pairwise(edges)]
    if session.client is None or (held and sizeof(array) <= _BYTES_IN_GRAPH):
        parts = [array[rows] for rows in slices]
        return lambda panel, position, layer: parts[panel]
    futures = [session.send(array[rows], owner(panel)) for panel, rows in enumerate(slices)]
    return _refer_to([future.key for future in futures], futures)


def _cut_tiles(array: Any, edges: list[int], held: bool) -> tuple[LazyMatrix, list[int]]:
    """Return `array` as a matrix, and edges near `edges` that lie between its tile rows."""
    heights = tuple(np.diff(edges).tolist())
    if not isinstance(array, LazyMatrix | da.Array):
        return to_matrix(array, {0: heights}), edges
    own = tuple(map(int, array.chunks[0]))
    if max(own) <= 1.5 * max(heights):
        return to_matrix(array), _snap(edges, own)
    chunks = common_cuts(own, heights), tuple(map(int, array.chunks[1]))
    if not held:
        return rechunk_matrix(to_matrix(array), chunks), edges
    if isinstance(array, LazyMatrix):
        array = replace(array, recipe=None)  # A recipe would make a tile again for each part.
    return to_matrix(array, chunks), edges


def _snap(edges: list[int], tiles: Sequence[int]) -> list[int]:
    """Move each edge to the nearest end of a tile."""
    ends = np.cumsum([0, *tiles])
    return sorted({int(ends[np.abs(ends - edge).argmin()]) for edge in edges})


def _read_from_matrix(
    matrix: LazyMatrix, edges: list[int], dtype: np.dtype[Any], held: bool
) -> Getter:
    """Read runs of whole tile rows. Unless panels are `held`, nor are a dask array's chunks."""
    heights, widths = matrix.chunks
    starts = np.cumsum([0, *heights[:-1]])
    firsts = np.searchsorted(starts, edges).tolist()
    rows = Span.of(heights, (range(first, stop) for first, stop in itertools.pairwise(firsts)))
    [cols] = Span.of(widths, [range(len(widths))])

    def read(panel: int, position: int, layer: Layer) -> Task:
        region = Region(rows[panel], cols)
        if matrix.has_recipe:
            blocks = [matrix.remake(region, layer, standalone=not held)]
        else:
            blocks = matrix.covering(region, position, layer)
        return Task(None, tasks.join_tiles, region, dtype, make_task_list(blocks))

    return read
