"""Tasks that know where they should run, and the layers that hold them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
from dask.base import clone_key
from dask.graph_manipulation import chunks
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import List, Task, TaskRef
from dask.typing import Key

from dask_gemm_mp.backend import meter
from dask_gemm_mp.backend.threads import share_cores
from dask_gemm_mp.runtime import events, gpu_turns
from dask_gemm_mp.runtime.workers import Workers, claim_gpu
from dask_gemm_mp.tile import Block, devices, parallel

T = TypeVar("T")

#: In place of a round, this marks short tasks that others wait for. They go before all arithmetic.
URGENT = -1


class Pin(NamedTuple):
    """Where and when a task should run. The scheduler plugin applies it."""

    worker: Hashable | None
    device: str
    concurrent: int  #: The tasks that may share the worker's cores with it.
    #: URGENT, the round of an update, or None to leave the order to Dask.
    round: int | None = None
    threads: int = 1  #: The threads that it may spread its work on the host over.
    product: str | None = None  #: The token of the product that the task is part of.
    ordinal: int | None = None  #: Its GPU, if it runs without a cluster.


class PinnedTask(Task):
    """A task that carries its placement, which layer annotations lose in optimisation."""

    pin: Pin
    __slots__ = ("pin",)

    def __init__(self, key: Any, func: Callable[..., Any], /, *args: Any, pin: Pin, **kwargs: Any):
        self.pin = pin
        super().__init__(key, func, *args, **kwargs)

    @property
    def block_fusion(self) -> bool:
        return True

    def copy(self) -> PinnedTask:
        return PinnedTask(self.key, self.func, *self.args, pin=self.pin, **self.kwargs)

    def __call__(self, values: Any = ()) -> Any:
        pin = self.pin
        # Placement is loose, so a task planned for a GPU may find itself on a CPU worker.
        on_gpu = pin.device == "gpu" and claim_gpu()
        threads = parallel.Threads(pin.threads, pin.worker)
        inputs = {key: values[key] for key in self.dependencies if key in values}
        with (
            gpu_turns.turn(pin.ordinal) if on_gpu else nullcontext(),
            _set(devices.current, "gpu" if on_gpu else "cpu"),
            _set(parallel.current, threads._replace(number=1) if on_gpu else threads),
            _set(parallel.host, threads if on_gpu else None),
            _set(parallel.on_device, _entering_this_gpu() if on_gpu else nullcontext),
            events.metered(self.key),
            share_cores(pin.concurrent),
            np.errstate(all="ignore"),
        ):
            moved = {key: _bring(value) for key, value in inputs.items()}
            result = super().__call__(moved)  # type: ignore[no-untyped-call]
            if on_gpu:
                devices.synchronize()
                meter.count_gpu_times()
            return result


@contextmanager
def _set(variable: ContextVar[T], value: T) -> Iterator[None]:
    previous = variable.set(value)
    try:
        yield
    finally:
        variable.reset(previous)


def _entering_this_gpu() -> Callable[[], AbstractContextManager[None]]:
    return partial(devices.using_gpu, devices.current_gpu())


def _bring(value: Any) -> Any:
    """An input of the running task, with its tiles on the task's device."""
    device = devices.current.get()
    if devices.device_of(value) == "gpu" and device == "gpu":
        return devices.move(value)
    return value.on(device) if isinstance(value, Block) else value


class _Tasks(MaterializedLayer):
    """Dask's own layer clones only tasks that are tuples, and would break our references."""

    def clone(self, keys: Any, seed: Any, bind_to: Key | None = None) -> tuple[Any, bool]:
        tasks, bound = {}, False
        for key, task in self.items():
            if key in keys:
                renamed = {old: clone_key(old, seed) for old in task.dependencies & keys}
                call = Task(None, task.func, *task.args).substitute(renamed)
                if bind_to is not None and not renamed:
                    call, bound = Task(None, chunks.bind, call, TaskRef(bind_to)), True
                key = clone_key(key, seed)
                task = PinnedTask(key, call.func, *call.args, pin=task.pin)
            tasks[key] = task
        return _Tasks(tasks), bound


class Layer:
    """The tasks of one operation. They form one Dask layer, as they depend on each other."""

    def __init__(
        self, token: str, workers: Workers, *, product: bool = False, concurrent: int | None = None
    ) -> None:
        self.token, self.workers = token, workers
        self.tasks: dict[Key, Task] = {}
        self._product = token if product else None
        self._sharers = concurrent or workers.concurrent
        self._graphs: dict[int, HighLevelGraph] = {}

    def key(self, prefix: str, *index: int | str) -> Key:
        return (f"{prefix}-{self.token}", *index)

    def add(
        self,
        key: Key,
        owner: int | None,
        func: Callable[..., Any],
        *args: Any,
        round: int | None = None,
        workers: Workers | None = None,
    ) -> TaskRef:
        """Add a task for an owner of `workers`, by default the layer's own, or for any worker."""
        workers = workers or self.workers
        worker = None if owner is None else workers.name_of(owner)
        threads = workers.host_threads if workers.device == "gpu" else workers.machine.threads
        pin = Pin(
            worker, workers.device, self._sharers, round, threads, self._product, workers.ordinal
        )
        self.tasks[key] = PinnedTask(key, func, *args, pin=pin)
        return TaskRef(key)

    def needs(self, *graphs: HighLevelGraph) -> None:
        """Note that tasks of this layer refer to keys of `graphs`."""
        self._graphs.update((id(graph), graph) for graph in graphs)

    def graph(self, name: str) -> HighLevelGraph:
        layers: dict[str, Any] = {}
        dependencies: dict[str, set[str]] = {}
        below: set[str] = set()
        for graph in self._graphs.values():
            layers.update(graph.layers)
            dependencies.update(graph.dependencies)
            below |= {layer for layer, users in graph.dependents.items() if not users}
        layers[name], dependencies[name] = _Tasks(self.tasks), below - {name}
        return HighLevelGraph(layers, dependencies)


def listed(items: Iterable[Any]) -> Any:
    """A list whose references Dask resolves; it does not look inside a plain one."""
    items = list(items)
    return List(*items) if items else []
