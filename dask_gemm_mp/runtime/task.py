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
from distributed import get_worker

from dask_gemm_mp.backend import meter
from dask_gemm_mp.backend.threads import share_cores
from dask_gemm_mp.runtime import events, gpu_turns
from dask_gemm_mp.runtime.panel_server import PanelServer
from dask_gemm_mp.runtime.pulling import Puller, RemoteBlock
from dask_gemm_mp.runtime.workers import Workers, claim_gpu
from dask_gemm_mp.tile import Block, devices, parallel

T = TypeVar("T")
_EnterDevice = Callable[[], AbstractContextManager[None]]

#: In place of a round, this marks short tasks that others wait for. They go before all arithmetic.
URGENT = -1


class Pin(NamedTuple):
    """Where and when a task should run. The scheduler plugin applies it."""

    #: The worker's name. With None, any worker will do.
    worker: Hashable | None
    device: str
    #: The number of tasks that may run at once on the worker's cores.
    concurrent: int
    #: The task's place in the order of its product, or URGENT. None leaves the order to Dask.
    round: int | None = None
    #: The number of threads that the task may use on the host.
    threads: int = 1
    #: The token of the product that the task is part of.
    product: str | None = None
    #: The GPU that the task uses, if it runs without a cluster.
    ordinal: int | None = None
    #: The dependencies that stay with their holders, as the task pulls panels from them.
    pulled: frozenset[Key] = frozenset()


class PinnedTask(Task):
    """A task that carries its placement. Dask's optimisation would drop a layer's annotations."""

    pin: Pin
    __slots__ = ("pin",)

    def __init__(self, key: Any, func: Callable[..., Any], /, *args: Any, pin: Pin, **kwargs: Any):
        self.pin = pin
        super().__init__(key, func, *args, **kwargs)

    @property
    def block_fusion(self) -> bool:
        """Keep Dask from fusing this task with others, which would lose its pin."""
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
            _enter_gpu(pin, threads) if on_gpu else _enter_cpu(threads),
            events.measure_task(self.key),
            share_cores(pin.concurrent),
            np.errstate(all="ignore"),
        ):
            moved = {key: _move_to_task_device(value) for key, value in inputs.items()}
            moved |= _stand_in_for(pin.pulled.difference(inputs))
            result = super().__call__(moved)  # type: ignore[no-untyped-call]
            if on_gpu:
                devices.synchronize()
                meter.count_gpu_times()
            return result


def _stand_in_for(keys: frozenset[Key]) -> dict[Key, RemoteBlock]:
    """Give a `RemoteBlock` for each of `keys`. On a worker, also have it serve its own blocks."""
    try:
        worker = get_worker()
    except ValueError:  # This task is not on a worker.
        return {}
    PanelServer.of(worker)
    if not keys:
        return {}
    puller = Puller(worker, keys)
    return {key: RemoteBlock(key, puller) for key in keys}


@contextmanager
def _set(variable: ContextVar[T], value: T) -> Iterator[None]:
    previous = variable.set(value)
    try:
        yield
    finally:
        variable.reset(previous)


@contextmanager
def _enter_cpu(threads: parallel.Threads) -> Iterator[None]:
    """Have the kernels in the block run on the CPU, with `threads`."""
    enter_nothing: _EnterDevice = nullcontext
    with (
        _set(devices.current, "cpu"),
        _set(parallel.current, threads),
        _set(parallel.host, None),
        _set(parallel.on_device, enter_nothing),
    ):
        yield


@contextmanager
def _enter_gpu(pin: Pin, host_threads: parallel.Threads) -> Iterator[None]:
    """Have the kernels in the block run on the task's GPU, to which one thread issues them."""
    with (
        gpu_turns.take_turn(pin.ordinal),
        _set(devices.current, "gpu"),
        _set(parallel.current, host_threads._replace(number=1)),
        _set(parallel.host, host_threads),
        # The task's other threads enter the same GPU by this.
        _set(parallel.on_device, _bind_current_gpu()),
    ):
        yield


def _bind_current_gpu() -> _EnterDevice:
    return partial(devices.using_gpu, devices.current_gpu())


def _move_to_task_device(value: Any) -> Any:
    """Return an input of the running task, with its tiles on the task's device."""
    device = devices.current.get()
    if devices.device_of(value) == "gpu" and device == "gpu":
        return devices.move(value)
    return value.on(device) if isinstance(value, Block) else value


class _Tasks(MaterializedLayer):
    """A layer that can be cloned. Dask's own clones only tuples, and would break our references."""

    def clone(self, keys: Any, seed: Any, bind_to: Key | None = None) -> tuple[Any, bool]:
        """Rename the tasks in `keys`. Those that depend on none of them wait for `bind_to`."""
        tasks = {}
        is_bound = False
        for key, task in self.items():
            if key not in keys:
                tasks[key] = task
                continue
            renamed = {old: clone_key(old, seed) for old in task.dependencies & keys}
            call = Task(None, task.func, *task.args).substitute(renamed)
            if bind_to is not None and not renamed:
                call = Task(None, chunks.bind, call, TaskRef(bind_to))
                is_bound = True
            new_key = clone_key(key, seed)
            pulled = frozenset(renamed.get(old, old) for old in task.pin.pulled)
            pin = task.pin._replace(pulled=pulled)
            tasks[new_key] = PinnedTask(new_key, call.func, *call.args, pin=pin)
        return _Tasks(tasks), is_bound


class Layer:
    """The tasks of one operation. They form one Dask layer, as they depend on each other."""

    def __init__(
        self, token: str, workers: Workers, *, product: bool = False, concurrent: int | None = None
    ) -> None:
        self.token = token
        self.workers = workers
        self.tasks: dict[Key, Task] = {}
        self._product = token if product else None
        self._concurrent = concurrent or workers.concurrent
        #: The graphs that the tasks refer to, by identity, so that each is merged once.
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
        pulled: Iterable[Key] = (),
    ) -> TaskRef:
        """Add the task ``func(*args)``, and return a reference to its result.

        `owner` is a position in the process grid of `workers`, which are by default the layer's
        own. With None, the task may run on any worker.
        """
        workers = workers or self.workers
        worker = None if owner is None else workers.name_of(owner)
        threads = workers.host_threads if workers.device == "gpu" else workers.machine.threads
        pin = Pin(
            worker=worker,
            device=workers.device,
            concurrent=self._concurrent,
            round=round,
            threads=threads,
            product=self._product,
            ordinal=workers.ordinal,
            pulled=frozenset(pulled),
        )
        self.tasks[key] = PinnedTask(key, func, *args, pin=pin)
        return TaskRef(key)

    def needs(self, *graphs: HighLevelGraph) -> None:
        """Note that tasks of this layer refer to keys of `graphs`."""
        self._graphs.update((id(graph), graph) for graph in graphs)

    def graph(self, name: str) -> HighLevelGraph:
        """Build the graph of this layer, called `name`, on top of the graphs that it needs."""
        layers: dict[str, Any] = {}
        dependencies: dict[str, set[str]] = {}
        top_layers: set[str] = set()
        for graph in self._graphs.values():
            layers.update(graph.layers)
            dependencies.update(graph.dependencies)
            top_layers |= {layer for layer, users in graph.dependents.items() if not users}
        layers[name] = _Tasks(self.tasks)
        dependencies[name] = top_layers - {name}
        return HighLevelGraph(layers, dependencies)


def make_task_list(items: Iterable[Any]) -> Any:
    """Make a list whose references Dask resolves. Dask does not look inside a plain list."""
    items = list(items)
    return List(*items) if items else []
