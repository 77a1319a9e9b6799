"""The live page. Only a scheduler that has a Bokeh dashboard imports this."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from bokeh.layouts import column, row
from bokeh.models import ColumnDataSource, FixedTicker, Range1d
from bokeh.models.widgets.buttons import Button
from bokeh.models.widgets.inputs import Select
from bokeh.models.widgets.markups import Div
from bokeh.plotting import figure

from dask_gemm_mp.dashboard.ledger import PAUSE, Ledger
from dask_gemm_mp.dashboard.run import SLOT, Run, TaskTimes
from dask_gemm_mp.display import legend, text

_LATEST = "The latest run"
_EVERYTHING = "Everything since the reset"
#: With more workers than this, only some of their rows are labelled.
_MOST_LABELS = 32
#: Rows of workers are one unit apart, and their boxes fill this much of it.
_ROW_HEIGHT = 0.8


class _Box(NamedTuple):
    """A rectangle in a chart. The fields are the columns of the chart's data."""

    left: float
    right: float
    bottom: float
    top: float
    activity: str
    tip: str


class Page:
    """The charts that one visitor sees. `update` redraws them if the ledger has changed."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        #: Everything that the last drawing depended on.
        self._drawn_state: object = None
        self._menu = Select(value=_LATEST, width=420)
        reset = Button(label="Reset")
        reset.on_click(lambda: ledger.reset())
        self._table = Div(sizing_mode="stretch_width")

        worker_rows = Range1d()
        time_label = "seconds since the start"
        self._loads = _make_chart("loads", "Time of each worker", "seconds", y_range=worker_rows)
        self._tasks = _make_chart(
            "tasks", "Tasks, each split by activity", time_label, y_range=worker_rows
        )
        self._rates = _make_chart("rates", "Gflop/s of the cluster, by format", time_label)
        self._rates.x_range = self._tasks.x_range
        self.root = column(
            row(self._menu, reset),
            self._table,
            row(self._loads, self._tasks, sizing_mode="stretch_width"),
            self._rates,
            sizing_mode="stretch_width",
        )

    def update(self) -> None:
        ledger = self._ledger
        present = tuple(ledger.workers)
        growing = [run.number for run in ledger.runs if time.time() < run.stop + PAUSE]
        state = ledger.changes, self._menu.value, present, growing
        if state == self._drawn_state:
            return
        self._drawn_state = state

        run = self._update_menu(growing)
        # Shorter names come first, so that worker 2 comes before worker 10.
        names = sorted(run.threads or present, key=lambda name: (len(name), name))
        self._table.text = run.table()
        self._label_rows([name if name in ledger.workers else f"{name} (left)" for name in names])
        _draw(self._loads, _lay_out_loads(run, names))
        _draw(self._tasks, _lay_out_tasks(run, names))
        _draw(self._rates, _lay_out_rates(run))

    def _update_menu(self, growing: list[int]) -> Run:
        """List the runs, and return the chosen one. Those numbered in `growing` may still grow."""
        runs = {_LATEST: self._ledger.latest, _EVERYTHING: self._ledger.everything}
        options = [(title, title) for title in runs]
        for run in reversed(self._ledger.runs):
            runs[str(run.number)] = run
            options.append((str(run.number), _describe_run(run, run.number in growing)))
        chosen = self._menu.value if self._menu.value in runs else _LATEST
        self._menu.update(options=options, value=chosen)
        return runs[chosen]

    def _label_rows(self, names: list[str]) -> None:
        step = len(names) // (_MOST_LABELS + 1) + 1
        for chart in self._loads, self._tasks:
            chart.height = max(220, 90 + 13 * min(len(names), _MOST_LABELS))
            # The axis points down, so that the first worker is at the top.
            chart.y_range.update(start=max(len(names), 1) - 0.5, end=-0.5)
            chart.yaxis.ticker = FixedTicker(ticks=list(range(0, len(names), step)))
            chart.yaxis.major_label_overrides = dict(enumerate(names))


def _describe_run(run: Run, is_growing: bool) -> str:
    """A run's line in the menu.

    A growing run shows no figures, as each change would redraw the menu while it is open.
    """
    began = time.strftime("%H:%M:%S", time.localtime(run.start))
    parts = list(run.operations) or ["making or fetching tiles"]
    if not is_growing and (flops := legend.total(run.totals(), "flops")):
        parts.append(f"{text.flops(flops)} in {run.seconds:.2f} s")
    return f"Run {run.number}, at {began}: {', '.join(parts)}"


def _make_chart(name: str, title: str, x_label: str, **options: Any) -> Any:
    """An empty chart of boxes, each with its own colour and tooltip."""
    chart = figure(
        title=title,
        x_axis_label=x_label,
        tools="xbox_zoom,reset",
        tooltips="@tip",
        sizing_mode="stretch_width",
        height=220,
        **options,
    )
    source = ColumnDataSource(name=name)
    chart.quad("left", "right", "top", "bottom", color="colour", source=source)
    chart.toolbar.logo = None
    chart.ygrid.visible = False
    return chart


def _draw(chart: Any, boxes: Iterable[_Box]) -> None:
    boxes = list(boxes)
    data = {field: [getattr(box, field) for box in boxes] for field in _Box._fields}
    data["colour"] = [legend.colour(box.activity) for box in boxes]
    chart.renderers[0].data_source.data = data


def _stack(amounts: dict[str, float]) -> Iterator[tuple[str, float, float]]:
    """Yield each label that has an amount, with its two ends in a stacked bar."""
    start = 0.0
    for label, amount in amounts.items():
        if amount:
            yield label, start, start + amount
            start += amount


def _lay_out_loads(run: Run, workers: list[str]) -> Iterator[_Box]:
    """Yield the boxes of a bar for each worker, split by activity."""
    for y, worker in enumerate(workers):
        bottom = y - _ROW_HEIGHT / 2
        top = y + _ROW_HEIGHT / 2
        for activity, left, right in _stack(run.times(worker)):
            tip = f"{activity}: {right - left:.3f} s on {worker}"
            yield _Box(left, right, bottom, top, activity, tip)


#: The names and times of some tasks of one worker that do not overlap, in order.
_Lane = list[tuple[str, TaskTimes]]


def _assign_lanes(run: Run) -> dict[str, list[_Lane]]:
    """Put each task into the first of its worker's lanes that is free when the task starts."""
    lanes: dict[str, list[_Lane]] = defaultdict(list)
    for (worker, name, _), task in sorted(run.tasks.items(), key=lambda item: item[1].start):
        for lane in lanes[worker]:
            _, previous = lane[-1]
            if previous.stop <= task.start:
                lane.append((name, task))
                break
        else:
            lanes[worker].append([(name, task)])
    return lanes


def _lay_out_tasks(run: Run, workers: list[str]) -> Iterator[_Box]:
    """Yield the boxes of each task, whose height is split by activity.

    Tasks that overlap in time divide their worker's row into lanes.
    """
    lanes = _assign_lanes(run)
    for y, worker in enumerate(workers):
        for number, lane in enumerate(lanes[worker]):
            height = _ROW_HEIGHT / len(lanes[worker])
            base = y - _ROW_HEIGHT / 2 + number * height
            for name, task in lane:
                split = ", ".join(f"{label} {n:.3f} s" for label, n in task.seconds.items())
                scale = height / (sum(task.seconds.values()) or 1)
                for activity, low, high in _stack(task.seconds):
                    yield _Box(
                        left=task.start - run.start,
                        right=task.stop - run.start,
                        bottom=base + low * scale,
                        top=base + high * scale,
                        activity=activity,
                        tip=f"{name}: {split}",
                    )


def _lay_out_rates(run: Run) -> Iterator[_Box]:
    """Yield the boxes of a bar for each slot of time, split by format."""
    for slot, flops in run.history.items():
        rates = {name: flops.get(name, 0) / SLOT / 1e9 for name in legend.FORMAT_NAMES}
        left = slot * SLOT - run.start
        for name, bottom, top in _stack(rates):
            tip = f"{name}: {top - bottom:,.1f} Gflop/s"
            yield _Box(left, left + SLOT, bottom, top, name, tip)
