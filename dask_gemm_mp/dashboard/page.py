"""The live page. Only a scheduler that has a Bokeh dashboard imports this."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from bokeh.layouts import column, row
from bokeh.models import ColumnDataSource, FixedTicker, Range1d
from bokeh.models.widgets.buttons import Button
from bokeh.models.widgets.inputs import Select
from bokeh.models.widgets.markups import Div
from bokeh.plotting import figure

from dask_gemm_mp.dashboard.ledger import PAUSE, Ledger
from dask_gemm_mp.dashboard.run import SLOT, Run
from dask_gemm_mp.display import legend, text

#: Left, right, bottom, top, activity and tooltip.
_Box = tuple[float, float, float, float, str, str]
_COLUMNS = "left", "right", "bottom", "top", "activity", "tip"
_LATEST, _EVERYTHING = "The latest run", "Everything since the reset"
_MOST_LABELS = 32


def _chart(name: str, title: str, x_label: str, **options: Any) -> Any:
    """A chart of boxes, each with its own colour and tooltip."""
    chart = figure(
        title=title,
        x_axis_label=x_label,
        tools="xbox_zoom,reset",
        tooltips="@tip",
        sizing_mode="stretch_width",
        height=220,
        **options,
    )
    chart.quad(*_COLUMNS[:2], "top", "bottom", color="colour", source=ColumnDataSource(name=name))
    chart.toolbar.logo, chart.ygrid.visible = None, False
    return chart


def _draw(chart: Any, boxes: Iterable[_Box]) -> None:
    boxes = list(boxes)
    data = {name: [box[n] for box in boxes] for n, name in enumerate(_COLUMNS)}
    chart.renderers[0].data_source.data = data | {"colour": [legend.colour(b[4]) for b in boxes]}


def _stack(amounts: dict[str, float]) -> Iterator[tuple[str, float, float]]:
    """The labels of `amounts`, each with its two ends in a stacked bar."""
    end = 0.0
    for label, amount in amounts.items():
        if amount:
            yield label, end, (end := end + amount)


class Page:
    """The charts that one visitor sees. `update` redraws them if the ledger has changed."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._shown: object = None
        self._choice, reset = Select(value=_LATEST, width=420), Button(label="Reset")
        reset.on_click(lambda: ledger.reset())
        self._table = Div(sizing_mode="stretch_width")
        lanes, since = Range1d(), "seconds since the start"
        self._loads = _chart("loads", "Time of each worker", "seconds", y_range=lanes)
        self._tasks = _chart("tasks", "Tasks, each split by activity", since, y_range=lanes)
        self._rates = _chart("rates", "Gflop/s of the cluster, by format", since)
        self._rates.x_range = self._tasks.x_range
        self.root = column(
            row(self._choice, reset),
            self._table,
            row(self._loads, self._tasks, sizing_mode="stretch_width"),
            self._rates,
            sizing_mode="stretch_width",
        )

    def update(self) -> None:
        ledger, present = self._ledger, tuple(self._ledger.workers)
        growing = [run.number for run in ledger.runs if time.time() < run.stop + PAUSE]
        state = ledger.changes, self._choice.value, present, growing
        if state == self._shown:
            return
        self._shown = state
        runs = {_LATEST: ledger.latest, _EVERYTHING: ledger.everything}
        menu = [(title, title) for title in runs]
        for run in reversed(ledger.runs):
            runs[str(run.number)] = run
            menu.append((str(run.number), _title(run, run.number in growing)))
        chosen = self._choice.value if self._choice.value in runs else _LATEST
        self._choice.update(options=menu, value=chosen)
        run = runs[chosen]
        # Shorter names first, so that worker 2 comes before worker 10.
        names = sorted(run.threads or present, key=lambda name: (len(name), name))
        self._table.text = run.table()
        self._label([name if name in ledger.workers else f"{name} (left)" for name in names])
        _draw(self._loads, _loads(run, names))
        _draw(self._tasks, _tasks(run, names))
        _draw(self._rates, _rates(run))

    def _label(self, names: list[str]) -> None:
        step = len(names) // (_MOST_LABELS + 1) + 1
        for chart in self._loads, self._tasks:
            chart.height = max(220, 90 + 13 * min(len(names), _MOST_LABELS))
            chart.y_range.update(start=max(len(names), 1) - 0.5, end=-0.5)
            chart.yaxis.ticker = FixedTicker(ticks=list(range(0, len(names), step)))
            chart.yaxis.major_label_overrides = dict(enumerate(names))


def _title(run: Run, is_growing: bool) -> str:
    """A run's line in the menu. Figures that change would redraw the menu while it is open."""
    began = time.strftime("%H:%M:%S", time.localtime(run.start))
    parts = list(run.operations) or ["making or fetching tiles"]
    if not is_growing and (flops := legend.total(run.totals(), "flops")):
        parts.append(f"{text.flops(flops)} in {run.seconds:.2f} s")
    return f"Run {run.number}, at {began}: {', '.join(parts)}"


def _loads(run: Run, names: list[str]) -> Iterator[_Box]:
    for y, name in enumerate(names):
        for label, start, end in _stack(run.times(name)):
            yield start, end, y - 0.4, y + 0.4, label, f"{label}: {end - start:.3f} s on {name}"


def _tasks(run: Run, names: list[str]) -> Iterator[_Box]:
    """A task's height is split by activity. Tasks that overlap share their worker's row."""
    lanes: dict[str, list[list[Any]]] = defaultdict(list)
    for (worker, name, _), task in sorted(run.tasks.items(), key=lambda item: item[1][0]):
        if not (free := next((lane for lane in lanes[worker] if lane[-1][2] <= task[0]), [])):
            lanes[worker].append(free)
        free.append((name, *task))
    for y, worker in enumerate(names):
        for number, lane in enumerate(lanes[worker]):
            height = 0.8 / len(lanes[worker])
            for name, start, stop, seconds in lane:
                split = ", ".join(f"{label} {n:.3f} s" for label, n in seconds.items())
                ends = start - run.start, stop - run.start
                top, scale = y - 0.4 + number * height, height / (sum(seconds.values()) or 1)
                for label, a, b in _stack(seconds):
                    yield *ends, top + a * scale, top + b * scale, label, f"{name}: {split}"


def _rates(run: Run) -> Iterator[_Box]:
    for slot, flops in run.history.items():
        rates = {name: flops.get(name, 0) / SLOT / 1e9 for name in legend.FORMAT_NAMES}
        left = slot * SLOT - run.start
        for name, low, high in _stack(rates):
            yield left, left + SLOT, low, high, name, f"{name}: {high - low:,.1f} Gflop/s"
