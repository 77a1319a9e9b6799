"""What we need of dask.array beyond its public API: its optimizer, its scheduler and its chunks."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import dask.array as da
import dask.config
import numpy as np
from dask import HLGExpr
from dask._expr import CompositeExpr, CompositeFinalizeCompute
from dask.array.core import Array
from dask.base import get_scheduler
from dask.core import flatten
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Alias, Task, TaskRef
from dask.typing import Key

from dask_gemm_mp.runtime.plugin import prepare_cluster


class _Optimizer:
    """dask.array's optimizer, but without fusion where that would drop the user's annotations.

    It compares equal to dask.array's own, because `dask.compute` groups collections by optimizer
    and returns their results in the wrong order if it meets the groups interleaved.
    """

    def __call__(self, graph: Any, keys: Any, **kwargs: Any) -> Any:
        layers = getattr(graph, "layers", {}).values()
        annotated = any(layer.annotations for layer in layers)
        with dask.config.set({"optimization.fuse.active": False} if annotated else {}):
            return da.Array.__dask_optimize__(graph, keys, **kwargs)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Optimizer) or other is da.Array.__dask_optimize__

    def __hash__(self) -> int:
        return hash(da.Array.__dask_optimize__)


optimize = _Optimizer()


def fetch(graph: HighLevelGraph, keys: list[Key], *, fuse: bool = True, **kwargs: Any) -> list[Any]:
    """Compute `keys` on the scheduler in use. With ``sync=False`` a cluster gives futures.

    A graph that has nothing to `fuse` is spared the time that the optimizer takes.
    """
    prepare_cluster()
    get = get_scheduler(scheduler=kwargs.pop("scheduler", None), cls=da.Array)
    tasks = optimize(graph, keys) if fuse else graph.cull(set(keys))
    if isinstance(tasks, dict):  # A client would hash a dict, and h5py's datasets have no hash.
        tasks = HighLevelGraph.from_collections("fetch", tasks)
    return list(get(tasks, keys, **kwargs))


class _Blocks(HLGExpr):
    """The graph of a matrix's blocks."""

    #: A check that runs on the client, before the result is gathered. It is not sent along.
    before_compute: Callable[[], None] | None = None

    def finalize_compute(self) -> Any:
        if self.before_compute is not None:
            self.before_compute()
        return super().finalize_compute()  # type: ignore[no-untyped-call]

    def _simplify_up(self, parent: Any, dependents: Any) -> Any:
        """A collection that wraps the matrix, such as xarray's `Variable`, needs its chunks."""
        if isinstance(parent, CompositeFinalizeCompute):
            return HLGExpr.from_collection(parent.collection).finalize_compute()
        if isinstance(parent, CompositeExpr):
            return HLGExpr.from_collection(parent.collection)
        return None


def expression(
    graph: HighLevelGraph, keys: list[Key], finalize: Any, before_compute: Callable[[], None]
) -> Any:
    """Make what `dask.compute` and `dask.persist` run in place of a collection's own graph."""
    prepare_cluster()
    expr = _Blocks(graph, optimize, keys, finalize)  # type: ignore[no-untyped-call]
    vars(expr)["before_compute"] = before_compute  # Only operands can be assigned to.
    return expr


def rebuild(array: da.Array, graph: Mapping[Key, Any], rename: Any = None) -> da.Array:
    """Return `array` on a graph that Dask has persisted, optimized or cloned."""
    function, arguments = array.__dask_postpersist__()
    return function(graph, *arguments, rename=rename)  # type: ignore[no-any-return]


class _EqualToArray(type):
    """A metaclass that makes a subclass of Dask's array compare equal to that class.

    xarray puts the types of its chunked arrays in a set, and refuses to compute more than one.
    """

    def __eq__(cls, other: object) -> bool:
        return other is Array or isinstance(other, _EqualToArray)

    def __hash__(cls) -> int:
        return hash(Array)


class ArraySubclass(Array, metaclass=_EqualToArray):
    """The base of our dask arrays, which xarray can hold beside plain ones."""


def refuse_query_planning() -> None:
    if da.array_expr_enabled():
        raise NotImplementedError(
            "dask.array's query planning cannot wrap a hand-built graph; set the Dask option "
            "array.query-planning to False before importing dask.array"
        )


def as_dask_array(
    graph: HighLevelGraph, name: str, chunks: tuple[tuple[int, ...], ...], dtype: Any
) -> da.Array:
    """Return the dask array whose chunks are the keys ``(name, *index)`` of `graph`."""
    refuse_query_planning()
    prepare_cluster()
    return da.Array(graph, name, chunks, meta=np.empty((0,) * len(chunks), dtype))


class _ArrayWithShortcut(ArraySubclass):
    """A dask array whose `compute` method needs fewer tasks than its chunks do.

    A matrix times a vector is so short that a task for each chunk would be much of its time.
    """

    #: An array's name, and the function that computes it. An assignment changes the name.
    shortcut: tuple[str, Callable[[], Any]] | None = None

    def compute(self, **kwargs: Any) -> Any:
        if self.shortcut is None or self.shortcut[0] != self.name or kwargs:
            return super().compute(**kwargs)  # type: ignore[no-untyped-call]
        return self.shortcut[1]()


def with_shortcut(array: da.Array, compute: Callable[[], Any]) -> da.Array:
    """Return `array` with `compute` as its `compute` method. All other uses read its graph."""
    result = _ArrayWithShortcut(array.dask, array.name, array.chunks, meta=array._meta)  # type: ignore[no-untyped-call]
    result.shortcut = array.name, compute
    return result


def sample_of(array: da.Array) -> Any:
    """Return an empty array of the type of `array`'s chunks."""
    return array._meta


class ChunkTasks:
    """The tasks of a dask array's chunks, to run inside other tasks."""

    def __init__(self, array: da.Array) -> None:
        self._array = array

    @functools.cached_property
    def _fused(self) -> dict[Any, Any]:
        keys = list(flatten(self._array.__dask_keys__()))
        return dict(self._array.__dask_optimize__(self._array.__dask_graph__(), keys))

    def standalone(self, index: tuple[int, int]) -> Any:
        """Return a chunk's fused task if that needs no other, and else a reference to the chunk."""
        key = (self._array.name, *index)
        node = self._fused.get(key)
        while isinstance(node, Alias) and node.target != node.key:
            node = self._fused.get(node.target)
        inline = type(node) is Task and not node.dependencies
        return node if inline else TaskRef(key)
