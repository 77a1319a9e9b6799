"""The group of commands. It reports each error, warning and signal as one line on stderr."""

from __future__ import annotations

import logging
import os
import signal
import threading
import time
import warnings
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from functools import partial
from typing import Any

import click
from distributed import KilledWorker

from dask_gemm_mp.cli.bench import bench
from dask_gemm_mp.cli.describe import info, plan
from dask_gemm_mp.cli.masking import mask_credentials
from dask_gemm_mp.cli.multiply import multiply
from dask_gemm_mp.cli.pairs import pairs
from dask_gemm_mp.cli.ranks import SeveralRanks, is_first_rank
from dask_gemm_mp.runtime.events import AccuracyWarning

_SECONDS_TO_CLEAN_UP = 5
#: Exceptions whose message is written for users. Any other also gets its type's name.
_EXPECTED = (ValueError, TypeError, OSError, RuntimeError, ImportError, MemoryError)


class Failure(click.ClickException):
    """An error that click prints on one line."""

    def __init__(self, message: str, exit_code: int = 1) -> None:
        super().__init__(_to_one_line(message))
        self.exit_code = exit_code  # type: ignore[misc]


class Stopped(KeyboardInterrupt):
    """Raised on a signal, so that all clean-up code treats the signal like Ctrl-C."""


class OneLineGroup(click.Group):
    """A group whose commands clean up after a signal, and report anything in one line."""

    def invoke(self, ctx: click.Context) -> Any:
        with_mpi = "--mpi" in ctx.args
        if not ctx.params["debug"]:
            # Dask's log stays silent until the command ends.
            previous_level = logging.root.manager.disable
            ctx.call_on_close(partial(logging.disable, previous_level))
            logging.disable(logging.CRITICAL)
        try:
            with _raise_on_signals(), _print_warnings_in_one_line():
                return super().invoke(ctx)
        except click.UsageError as error:
            # Under MPI every rank parses the options, and only the first reports a wrong one.
            on_every_rank = with_mpi or isinstance(error, SeveralRanks)
            if on_every_rank and not is_first_rank():
                # If this rank failed, the launcher might kill the first before it has explained.
                ctx.exit(0)
            raise Failure(error.format_message(), error.exit_code) from None
        except Stopped as stop:
            number = signal.Signals(stop.args[0])
            raise Failure(f"stopped by {number.name}", 128 + number) from None
        except (click.ClickException, click.exceptions.Exit, BrokenPipeError):
            raise
        except Exception as error:
            if ctx.params["debug"]:
                raise
            raise Failure(_explain(error)) from None


def _to_one_line(message: str) -> str:
    return mask_credentials(" ".join(message.split()))


def _explain(error: Exception) -> str:
    if isinstance(error, KilledWorker):
        return "workers kept dying, perhaps for lack of memory; try smaller --chunks"
    if isinstance(error, CancelledError):
        return f"the cluster dropped the work, or is gone: {error}"
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename}: {error.strerror}"
    if isinstance(error, _EXPECTED) and str(error):
        return str(error)
    return f"{type(error).__name__}: {error}"


@contextmanager
def _raise_on_signals() -> Iterator[None]:
    """Make the first signal raise `Stopped`.

    Further signals are ignored while the clean-up runs, and end the process if it seems stuck.
    """
    first_signal_at: float | None = None

    def stop(number: int, _: object) -> None:
        nonlocal first_signal_at
        if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
            # This is an MPI rank that serves the client, which needs it for its own clean-up.
            return
        if first_signal_at is None:
            first_signal_at = time.monotonic()
            raise Stopped(number)
        if time.monotonic() > first_signal_at + _SECONDS_TO_CLEAN_UP:
            os._exit(128 + number)

    numbers = [signal.SIGINT, signal.SIGTERM]
    # Windows has no SIGHUP. Under nohup it is ignored, and must stay so.
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        numbers.append(signal.SIGHUP)
    previous_handlers = {}
    # Only the main thread may set handlers.
    if threading.current_thread() is threading.main_thread():
        for number in numbers:
            previous_handlers[number] = signal.signal(number, stop)
    try:
        yield
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)


@contextmanager
def _print_warnings_in_one_line() -> Iterator[None]:
    def show(message: Warning | str, *_: Any, **__: Any) -> None:
        click.echo(f"Warning: {_to_one_line(str(message))}", err=True)

    with warnings.catch_warnings():
        warnings.simplefilter("default", AccuracyWarning)
        # A text file's values travel in the graph, and Dask's advice on that is for programmers.
        warnings.filterwarnings("ignore", "Sending large graph")
        warnings.showwarning = show
        yield


@click.group(
    "dask-gemm-mp",
    cls=OneLineGroup,
    commands=[multiply, pairs, bench, plan, info],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="dask-gemm-mp")
@click.option("--debug", is_flag=True, help="Show the traceback of an error.")
def main(debug: bool) -> None:
    """Matrix multiplication on Dask in which every tile has its own precision."""
