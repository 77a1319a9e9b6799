"""Adding to the scheduler's dashboard and performance reports, which have no public way in.

The dashboard's modules need Bokeh, so they are imported only on a scheduler that serves one.
"""

from __future__ import annotations

import sys
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from html import escape
from pathlib import Path
from typing import Any

from distributed import Client, Scheduler, performance_report, utils
from distributed.diagnostics import progress_stream
from distributed.protocol import pickle
from tornado.ioloop import IOLoop

#: A report shows the code that made it. If that text has this mark, it holds its own results, and
#: the report gets no section of totals.
_HAS_RESULTS = "<!-- dask-gemm-mp: results -->"
#: Dask leaves a margin of one row for its navigation bar, but in a narrow window the bar takes two.
_PAGE_TEMPLATE = """{% extends "simple.html" %}
{% block extra_resources %}
<style>
  body { padding-top: 0; height: auto }
  .navbar { position: sticky; margin: 0 -10px 4px }
</style>
{% endblock %}"""
#: This moves the calling code, and Dask's heading for it, below our section of a report.
_SECTION_STYLE = """<style>
  :has(> .gemm-mp) { display: flex !important; flex-direction: column }
  h2:has(+ pre), .gemm-mp + pre { order: 1 }
  pre:has(+ .gemm-mp) { display: none }
</style>"""
#: The names under which Dask's charts have imported its function from task prefix to colour.
_COLOURINGS = (
    (progress_stream.__name__, "color_of"),
    ("distributed.diagnostics.task_stream", "color_of"),
    ("distributed.dashboard.components.scheduler", "color_of"),
    ("distributed.dashboard.components.scheduler", "ts_color_of"),
)
#: The colours of each `colour_tasks` that has not been undone.
_palettes: list[Mapping[str, str]] = []


def dashboard_prefix(scheduler: Scheduler) -> str | None:
    """The path that the dashboard's pages lie under, or None if there is no Bokeh dashboard."""
    for application in scheduler.http_application.applications:
        if "/status" in getattr(application, "app_paths", ()):
            return str(application.prefix)
    return None


def serve_page(
    scheduler: Scheduler, prefix: str, name: str, title: str, make: Callable[[], Any], period: int
) -> Callable[[], None]:
    """Add a page to the dashboard and its navigation, and return a function that stops it.

    Each visitor gets a ``make()``, whose ``root`` is shown and whose ``update`` method is called
    every `period` milliseconds.
    """
    from distributed.dashboard.components import add_periodic_callback
    from distributed.dashboard.components.scheduler import BOKEH_THEME, env
    from distributed.dashboard.core import BokehApplication
    from distributed.dashboard.scheduler import template_variables

    def fill_document(_: Scheduler, extra: dict[str, Any], doc: Any) -> None:
        page = make()
        page.update()
        add_periodic_callback(doc, page, period)
        doc.title = title
        doc.add_root(page.root)
        doc.template = env.from_string(_PAGE_TEMPLATE)
        doc.template_variables.update(extra)
        doc.theme = BOKEH_THEME

    variables = template_variables(scheduler)
    application = BokehApplication({f"/{name}": fill_document}, scheduler, prefix, variables)
    scheduler.http_application.add_application(application)
    application.initialize(IOLoop.current())
    application.start()
    # All pages of this scheduler, and of no other, share this list.
    variables["pages"].append(name)
    return lambda: application.stop()


def extend_reports(
    scheduler: Scheduler,
    begin: Callable[[], Awaitable[None]],
    section: Callable[[float], Awaitable[str]],
) -> Callable[[], None]:
    """Call `begin` as each report begins, and add the HTML ``section(start time)`` at its end.

    It returns a function that undoes this.
    """
    originals = {
        name: scheduler.handlers[name] for name in ("get_task_stream", "performance_report")
    }

    async def get_task_stream(**kwargs: Any) -> Any:
        # Asking for an empty task stream is the only sign that a report gives of its beginning.
        if kwargs.get("start") == kwargs.get("stop") == 0:
            await begin()
        return originals["get_task_stream"](**kwargs)

    async def report(start: float, code: str = "", **kwargs: Any) -> Any:
        # Dask's report has no place for custom metrics. Its summary ends with the calling code,
        # unescaped in a <pre>, so a section can break into that.
        html = await section(start)
        if html and _HAS_RESULTS not in code:
            code = f'</pre><div class="gemm-mp">{_SECTION_STYLE}{html}</div><pre>{code}'
        return await originals["performance_report"](start=start, code=code, **kwargs)

    def undo() -> None:
        if scheduler.handlers.get("performance_report") is report:
            scheduler.handlers.update(originals)

    scheduler.handlers.update(get_task_stream=get_task_stream, performance_report=report)
    return undo


async def run_on_workers(
    scheduler: Scheduler, function: Callable[..., Any], addresses: list[str] | None = None
) -> list[Any]:
    """Do what `Client.run` does, but from the scheduler. Workers that fail are left out."""
    from distributed.protocol.serialize import _nested_deserialize

    message = {"op": "run", "function": pickle.dumps(function)}
    packed = await scheduler.broadcast(msg=message, workers=addresses, on_error="ignore")
    answers = _nested_deserialize(packed)
    return [answer["result"] for answer in answers.values() if answer["status"] == "OK"]


@contextmanager
def offline_report(path: str | Path, caller: str) -> Iterator[list[str]]:
    """Save a report of the block that holds its own scripts, with `caller` as its calling code.

    Text that the block adds to the yielded list is shown in place of our section of totals.
    If the block fails there is no report, as making one takes seconds.
    """
    report: Any = performance_report(path, mode="inline")
    report.__enter__()
    results: list[str] = []
    yield results
    text = escape("\n".join([caller, *results]))
    code = f'<span style="white-space: pre-wrap; overflow-wrap: anywhere">{text}</span>'
    if results:
        code += _HAS_RESULTS
    # Only the asynchronous exit takes the text to show.
    Client.current().sync(report.__aexit__, None, None, None, code=code)


def colour_tasks(colours: Mapping[str, str]) -> Callable[[], None]:
    """Give task prefixes these `colours` in Dask's charts, and return a function that undoes it.

    Other prefixes keep theirs. Dask's colours belong to the process, and not to one scheduler.
    """

    def undo() -> None:
        _palettes.remove(colours)
        if not _palettes:
            _install_colouring(utils.color_of)

    _install_colouring(_colour_of)
    _palettes.append(colours)
    return undo


def _colour_of(prefix: str, *args: Any, **kwargs: Any) -> str:
    for colours in _palettes:
        if prefix in colours:
            return colours[prefix]
    return str(utils.color_of(prefix, *args, **kwargs))


def _install_colouring(function: Callable[..., str]) -> None:
    # A module that is imported later takes the function from the first, which is always loaded.
    for module, name in _COLOURINGS:
        if hasattr(sys.modules.get(module), name):
            setattr(sys.modules[module], name, function)
