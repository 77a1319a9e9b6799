"""The scheduler's side of placement.

Each of our tasks carries a `Pin`. This plugin restricts the task to the pin's worker, orders a
product's tasks by round, keeps idle workers from stealing them, and gives each product a span on
the dashboard. It leaves the blocks that a task pulls from with their holders, and holds tasks back
while workers are dying.

All of it rests on the scheduler's internals. If those change, tasks run wherever Dask puts them and
give the same answer, and each client that uses our graphs is warned once.
"""

from __future__ import annotations

import asyncio
import logging
import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import distributed
from dask.typing import Key
from distributed import Client, Scheduler
from distributed.diagnostics.plugin import SchedulerPlugin

from dask_gemm_mp.runtime import events, imports
from dask_gemm_mp.runtime.task import URGENT, Pin
from dask_gemm_mp.runtime.workers import live_client

if TYPE_CHECKING:
    from distributed.scheduler import TaskState, WorkerState

logger = logging.getLogger(__name__)

#: The topic of the event by which the scheduler tells clients that placement failed.
FAILURES = "dask-gemm-mp-placement-failed"
#: Tasks with these names were made with a pin, so they show whether pins reach the scheduler.
_PINNED = ("gemm_fp64-", "gemm_fp32-", "gemm_mixed-", "gemm_block-", "gemm_sum-", "gemm_result-")
#: The tasks of a dead worker run again once no other worker has died for this long.
CALM_SECONDS = 2.0
#: No worker has this address, so a task that is restricted to it waits.
_NOWHERE = "dask-gemm-mp-waits-for-calm"


class Placement(SchedulerPlugin):
    """Applies the pins of our tasks.

    It leaves other tasks alone, except that it parks inputs of ours whose worker has died.
    """

    name = "dask-gemm-mp-placement"
    idempotent = True

    def start(self, scheduler: Scheduler) -> None:  # type: ignore[override]
        self._scheduler = scheduler
        #: Tasks that idle workers may not steal, until a worker joins or leaves.
        self._unstealable: set[Key] = set()
        #: Tasks of dead workers, which wait until `_calm_timer` goes off.
        self._parked: set[Key] = set()
        self._calm_timer: asyncio.TimerHandle | None = None
        #: Tasks that were found to feed none of ours since a worker last died.
        self._unrelated: set[Key] = set()
        self._saw_a_graph = False
        #: Whether a failure has been reported since the latest graph came.
        self._failure_reported = False
        self._attempt(_leave_pulled_blocks_in_place, scheduler)

    def _attempt(self, action: Callable[..., None], *args: Any) -> None:
        """Call `action`, and tell the clients if it raises. The scheduler would only log that."""
        try:
            action(*args)
        except Exception as error:
            if not self._failure_reported:
                self._failure_reported = True
                logger.exception("dask_gemm_mp cannot place its tasks")
                self._scheduler.log_event(FAILURES, f"{type(error).__name__}: {error}")

    def update_graph(self, scheduler: Scheduler, *args: Any, **kwargs: Any) -> None:
        self._saw_a_graph = True
        self._failure_reported = False
        self._attempt(self._place, kwargs)

    def _place(self, graph: dict[str, Any]) -> None:
        """Apply the pins of a graph that has just been submitted."""
        products: dict[str, list[tuple[TaskState, Pin]]] = defaultdict(list)
        for key in graph["tasks"]:
            task = self._scheduler.tasks[key]
            pin = _pin_of(task)
            # A task in any other state was placed with an earlier graph.
            if pin is None or task.state != "released":
                continue
            self._attempt(self._restrict, task, pin)
            if pin.round == URGENT and task.priority:
                # The last number of a priority is the task's place within its graph.
                task.priority = (*task.priority[:-1], URGENT)
            if pin.product:
                products[pin.product].append((task, pin))
        for token, members in products.items():
            self._attempt(_order_by_round, members)
            try:
                self._open_span(token, [task for task, _ in members])
            except Exception:
                # Spans only label the dashboard's metrics, so the user is not warned.
                logger.exception("A product of dask_gemm_mp goes without a span")

    def _restrict(self, task: TaskState, pin: Pin) -> None:
        if task.key in self._parked:
            return
        address = self._scheduler.aliases.get(pin.worker)
        if address and not _placed_by_user(task):
            task.worker_restrictions = {address}
            # A strict restriction to a dead worker would stall for ever.
            task.loose_restrictions = True
            self._unstealable.add(task.key)

    def _open_span(self, token: str, tasks: list[TaskState]) -> None:
        """Move a product's tasks to a span of their own, inside the one that they are in."""
        spans = self._scheduler.extensions.get("spans")
        if not spans:
            return
        name = f"gemm-{token[:8]}"
        groups = {task.group for task in tasks}
        current_spans = (spans.spans.get(group.span_id) for group in groups)
        outer = next((span for span in current_spans if span and span.name[-1] != name), None)
        if outer is None:
            return
        # It nests even in the default span, as Dask's metrics fail on a span that has no tasks.
        parent = outer.annotation or {"name": outer.name, "ids": (outer.id,)}
        span = {"name": (*parent["name"], name), "ids": (*parent["ids"], f"{outer.id}-{token}")}
        for group in groups & outer.groups:
            outer.groups.remove(group)
            group.span_id = None
        for task in tasks:
            task.annotations = {**(task.annotations or {}), "span": span}
        spans.observe_tasks(tasks, code=(), span_metadata={})

    def transition(self, key: Key, start: str, finish: str, *args: Any, **kwargs: Any) -> None:
        """Dask calls this whenever a task goes from the state `start` to `finish`."""
        if finish == "forgotten":
            self._unstealable.discard(key)
            self._parked.discard(key)
        elif (start, finish) == ("processing", "released"):
            self._attempt(self._park, key)
        elif finish == "no-worker" and key not in self._parked:
            self._attempt(self._lift_restriction, key)
        elif finish == "processing" and key in self._unstealable:
            self._attempt(self._forbid_stealing, key)
        elif finish == "processing" and type(key) is tuple and str(key[0]).startswith(_PINNED):
            self._attempt(self._check_pin_arrived, key)

    def _park(self, key: Key) -> None:
        """Keep the task of a dead worker from going to another that may be dead too.

        The scheduler learns of deaths one at a time. It counts each death against all tasks that
        the worker had been sent, and fails a task at the fourth. So the task waits until the deaths
        have stopped. A task that really does kill its workers still fails.
        """
        task = self._scheduler.tasks[key]
        if _placed_by_user(task):
            return
        if task.worker_restrictions and not _pin_of(task):
            return  # Someone else has restricted it.
        if task.suspicious and self._is_ours_or_input(task):
            task.worker_restrictions = {_NOWHERE}
            task.loose_restrictions = False
            self._parked.add(key)
            self._wait_for_calm()

    def _is_ours_or_input(self, task: TaskState) -> bool:
        """Return whether `task` has a pin, or a task with a pin depends on it at any remove."""
        seen = {task.key}
        stack = [task]
        while stack:
            current = stack.pop()
            if _pin_of(current):
                return True
            for dependent in current.dependents:
                if dependent.key not in seen and dependent.key not in self._unrelated:
                    seen.add(dependent.key)
                    stack.append(dependent)
        self._unrelated |= seen
        return False

    def _wait_for_calm(self) -> None:
        if self._calm_timer is not None:
            self._calm_timer.cancel()
        loop = asyncio.get_running_loop()
        self._calm_timer = loop.call_later(CALM_SECONDS, self._attempt, self._unpark)

    def _unpark(self) -> None:
        """Let the parked tasks run, on their own workers if those have been replaced."""
        tasks = [self._scheduler.tasks[key] for key in self._parked]
        self._parked.clear()
        for task in tasks:
            task.worker_restrictions = None
            if self._scheduler.running and (pin := _pin_of(task)):
                self._attempt(self._restrict, task, pin)
        ready = [task for task in tasks if task.state == "no-worker"]
        # The scheduler takes the last of these first.
        ready.sort(key=lambda task: task.priority or (), reverse=True)
        self._scheduler.transitions({task.key: "processing" for task in ready}, "gemm-calm")

    def _lift_restriction(self, key: Key) -> None:
        # No worker is running. Dask wakes a task with a restriction, even a loose one, only for a
        # worker at that very address, so the task would wait for ever for a dead or paused owner.
        task = self._scheduler.tasks[key]
        if _pin_of(task) and not _placed_by_user(task):
            task.worker_restrictions = None
            self._unstealable.discard(key)

    def _forbid_stealing(self, key: Key) -> None:
        # A stolen task drags its inputs and the rest of its chain along, which the plan's bytes
        # and memory do not allow for.
        if stealing := self._scheduler.extensions.get("stealing"):
            task = self._scheduler.tasks[key]
            stealing.remove_key_from_stealable(task)
            # Otherwise Dask offers it again as soon as the first task of its kind is timed.
            stealing.unknown_durations.get(task.prefix.name, set()).discard(task)

    def _check_pin_arrived(self, key: Key) -> None:
        if not self._saw_a_graph or _pin_of(self._scheduler.tasks[key]) is None:
            raise LookupError("the tasks' pins did not reach the scheduler plugin")

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        self._attempt(self._hand_over_tasks, worker)

    def _hand_over_tasks(self, address: str) -> None:
        """Give a new worker the tasks of any earlier one of its name, and let it steal others."""
        name = self._scheduler.workers[address].name
        stealing = self._scheduler.extensions.get("stealing")
        for task in self._scheduler.tasks.values():
            if (pin := _pin_of(task)) and task.state not in ("no-worker", "queued"):
                if pin.worker == name:
                    self._restrict(task, pin)
                if stealing and task.state == "processing":
                    stealing.recalculate_cost(task)
        self._unstealable.clear()

    def remove_worker(self, scheduler: Scheduler, worker: str, **kwargs: Any) -> None:
        self._unstealable.clear()
        self._unrelated.clear()
        if self._parked:
            self._wait_for_calm()


def _pin_of(task: TaskState) -> Pin | None:
    pin = getattr(task.run_spec, "pin", None)
    return pin if isinstance(pin, Pin) else None


def _leave_pulled_blocks_in_place(scheduler: Scheduler) -> None:
    """Hide from workers the dependencies that a task pulls, so that they do not fetch them whole.

    The scheduler itself still knows them, and so waits for them and keeps them.
    """
    describe = scheduler._task_to_msg
    assign = scheduler._add_to_processing

    def describe_without_pulled(task: TaskState) -> dict[str, Any]:
        message = describe(task)
        if (pin := _pin_of(task)) and pin.pulled:
            sent = message["who_has"].keys() - pin.pulled
            for field in ("who_has", "nbytes"):
                message[field] = {key: message[field][key] for key in sent}
        return message

    def assign_without_pulled(task: TaskState, worker: WorkerState, stimulus_id: str) -> Any:
        # Dask fails a task whose dependencies take more than its worker's memory.
        limit = worker.memory_limit
        if limit and (pin := _pin_of(task)) and pin.pulled:
            worker.memory_limit += sum(x.nbytes for x in task.dependencies if x.key in pin.pulled)
        try:
            return assign(task, worker, stimulus_id=stimulus_id)
        finally:
            worker.memory_limit = limit

    scheduler._add_to_processing = assign_without_pulled  # type: ignore[method-assign, assignment]
    scheduler._task_to_msg = describe_without_pulled  # type: ignore[method-assign, assignment]


def _placed_by_user(task: TaskState) -> bool:
    return "workers" in (task.annotations or ()) or bool(task.resource_restrictions)


def _order_by_round(members: list[tuple[TaskState, Pin]]) -> None:
    """Permute the priorities that Dask gave a product's updates, so earlier rounds go first."""
    updates = [
        (pin.round, task.priority, task)
        for task, pin in members
        if pin.round not in (None, URGENT) and task.priority
    ]
    updates.sort(key=lambda update: update[:2])  # By round, and then by Dask's own priority.
    priorities = sorted(priority for _, priority, _ in updates)
    for (_, _, task), priority in zip(updates, priorities, strict=True):
        task.priority = priority


#: The plugins that `prepare_cluster` registers. The dashboard adds its own.
scheduler_plugins: list[type[SchedulerPlugin]] = [Placement]
_prepared: weakref.WeakSet[Client] = weakref.WeakSet()


def prepare_cluster() -> None:
    """Get the live cluster, if there is one, ready for our graphs."""
    client = live_client()
    if client is None:
        return
    if client not in _prepared:
        imports.check_cluster(client)
        _register_plugins(client)
        _prepared.add(client)
    events.follow(client)


def _register_plugins(client: Client) -> None:
    causes: list[str] = []
    # An event is a pair of a time and a message.
    client.subscribe_topic(FAILURES, lambda event: _warn_once(event[1], causes))
    for plugin in scheduler_plugins:
        try:
            client.register_plugin(plugin())
        except OSError:
            raise  # The cluster is unreachable, and the next call should try again.
        except Exception as error:
            _warn_once(f"{type(error).__name__}: {error}", causes)


def _warn_once(cause: str, earlier: list[str]) -> None:
    if not earlier:
        earlier.append(cause)
        message = (
            f"dask_gemm_mp cannot place its tasks on distributed {distributed.__version__} "
            f"({cause}). Results are still right, but products may be slower and need more "
            "memory than planned. Upgrade dask-gemm-mp, or use an older Dask."
        )
        warnings.warn(message, RuntimeWarning, stacklevel=2)
