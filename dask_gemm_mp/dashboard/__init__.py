"""A live page in Dask's dashboard, colours for our tasks, and a section in performance reports.

The page appears on any cluster that runs our graphs. The section and the colours replace some of
Dask's functions, so only `install` adds them. `cluster` calls it for the clusters that it starts.
"""

from __future__ import annotations

from typing import cast
from urllib.parse import urljoin, urlsplit

from distributed import Client, Scheduler

from dask_gemm_mp.dashboard.monitor import PAGE, Monitor
from dask_gemm_mp.runtime import plugin

__all__ = ["install"]

plugin.scheduler_plugins.append(Monitor)


def install(client: Client) -> str | None:
    """Add the live page, our task colours and our section of reports to `client`'s cluster.

    Calling it again changes nothing.

    Returns
    -------
    str or None
        The page's URL, or None if the scheduler has no Bokeh dashboard.

    Examples
    --------
    >>> from dask_gemm_mp import dashboard
    >>> with mp.cluster(1, processes=False, dashboard_address="127.0.0.1:0") as client:
    ...     dashboard.install(client).endswith("/gemm")
    True
    """
    url = add_page(client)
    client.run_on_scheduler(_customize)
    return url


def add_page(client: Client) -> str | None:
    """Like `install`, but leave performance reports and task colours as they are."""
    client.register_plugin(Monitor())
    path: str | None = client.run_on_scheduler(_get_page_path)
    if path is None:
        return None
    link: str = client.dashboard_link
    if urlsplit(link).path == "/status":
        # This is Dask's default link, which lacks the scheduler's prefix.
        return urljoin(link, path)
    # A link that was set for a proxy has the whole path, so only its last part changes.
    return urljoin(link, PAGE)


def _get_monitor(scheduler: Scheduler) -> Monitor:
    return cast(Monitor, scheduler.plugins[Monitor.name])


def _get_page_path(dask_scheduler: Scheduler) -> str | None:
    return _get_monitor(dask_scheduler).path


def _customize(dask_scheduler: Scheduler) -> None:
    _get_monitor(dask_scheduler).customize(dask_scheduler)
