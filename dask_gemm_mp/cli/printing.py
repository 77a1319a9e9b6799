"""What the commands print while they run: labelled lines, and progress."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterable
from contextlib import redirect_stdout
from typing import Any

import click
import distributed

from dask_gemm_mp.cli.masking import mask_credentials


def show(rows: Iterable[tuple[str, str]]) -> None:
    for label, value in rows:
        click.echo(f"{label:<10} {mask_credentials(value)}")


def show_progress(futures: list[distributed.Future[Any]]) -> None:
    """Until `futures` end, draw Dask's bar on a terminal, or else print a line for each tenth."""
    if sys.stderr.isatty():
        with redirect_stdout(sys.stderr):
            distributed.progress(futures, notebook=False)
        return
    start = time.perf_counter()
    total = len(futures)
    for done, future in enumerate(distributed.as_completed(futures), 1):
        if future.status != "finished":
            return
        ends_a_tenth = 10 * done // total > 10 * (done - 1) // total
        if ends_a_tenth:
            show([("progress", f"{100 * done // total:3}% {time.perf_counter() - start:6.1f} s")])
