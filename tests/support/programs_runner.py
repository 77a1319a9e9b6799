"""Runs random programs against their contracts. `make programs` runs this module."""

import argparse
import faulthandler
import signal
import sys
import tempfile
import threading
import time
import warnings
from contextlib import contextmanager, nullcontext

import dask
import numpy as np
from dask.base import get_scheduler
from dask.core import flatten
from threadpoolctl import threadpool_limits

import dask_gemm_mp as mp
from dask_gemm_mp.runtime.collection import fetch
from dask_gemm_mp.tile import Block
from support import programs_contracts as contracts
from support.programs import HEADER, Program
from support.programs_cluster import LosingCluster

#: The seconds after which a program has failed to end. Dask may try a dead address for 30.
PATIENCE = 120


class Endless(BaseException):
    """No `except Exception` on the way may swallow this."""


@contextmanager
def deadline(seconds):
    def interrupt(*_):
        raise Endless(f"no end after {seconds} s")

    # SIGALRM belongs to pytest's own timeout.
    previous = signal.signal(signal.SIGUSR1, interrupt)
    timer = threading.Timer(seconds, signal.pthread_kill, (threading.get_ident(), signal.SIGUSR1))
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        signal.signal(signal.SIGUSR1, previous)


def values_and_blocks(array):
    """A MixedArray's values, and its blocks. One computation gives both, if it passes them on."""
    get, blocks, matrix = get_scheduler(collections=[array]), [], array._tiles

    def recording(*args, **kwargs):
        results = get(*args, **kwargs)
        blocks.extend(x for x in flatten([results], (list, tuple)) if isinstance(x, Block))
        return results

    values = array.compute(scheduler=recording)
    return values, blocks or fetch(matrix.graph, list(matrix.keys.values()))


def run(step, names, values):
    """Run one step and check it. Its result is computed from the start of its lazy chain.

    Gives None if the step raises where it should.
    """
    operands, factor, blocks = [values[name] for name in step.operands], None, None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            exec(str(step), names)
            if isinstance(array := names[step.name], mp.linalg.CholeskyFactor):
                factor, array = array, array.L
            if type(array) is mp.MixedArray:
                computed, blocks = values_and_blocks(array)
            else:
                computed = array.compute() if dask.is_dask_collection(array) else array
        except Exception as error:
            if contracts.may_raise(error, step.contract, *operands, **step.options):
                return None
            raise
        assert not dask.is_dask_collection(computed), "compute() gave a lazy array"
        warned = any(issubclass(w.category, mp.AccuracyWarning) for w in caught)
        result = contracts.Value(array, np.asarray(computed), warned, factor=factor)
        if step.contract != "delegated":  # Dask itself does not always keep this promise.
            assert result.computed.dtype == array.dtype, f"the dtype is not {array.dtype}"
        if blocks is not None:
            contracts.within_table(result, blocks)
        if step.contract:
            getattr(contracts, step.contract)(result, *operands, **step.options)
    if result.tiled:
        assert array.tol == result.tol, f"tol is {array.tol}, not {result.tol}"
    return result


def check(program, settings, after_step=lambda name, computed: None):
    """A report on the first step that raises, breaks its contract or does not end; or None."""
    values = {}
    with dask.config.set(settings), tempfile.TemporaryDirectory() as folder:
        names = {"__name__": "__main__", "folder": folder}
        exec(HEADER, names)
        try:
            with deadline(PATIENCE):
                for step in program.steps:
                    if (result := run(step, names, values)) is None:
                        break
                    values[step.name] = result
                    after_step(step.name, result.computed)
                    if result.out_of_range:
                        break
        except (Exception, Endless) as error:
            return f"{program}\n# Seed {program.seed} fails at {step.name}: {error!r}\n"
    return None


def failure(seed, cluster=None):
    """The report on this program, run in this process or on a `LosingCluster`; or None."""
    program = Program(seed)
    if cluster:
        return cluster.failure(program, check)
    # The contracts need the same bits from each run of a lazy step. In matrices this large, BLAS
    # rounds by its number of threads, which depends on the other tasks that are running.
    with threadpool_limits(1) if program.large else nullcontext():
        return check(program, program.settings)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--start", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=100_000, help="the number of programs")
    parser.add_argument("--cluster", type=int, metavar="N", help="on N workers that get killed")
    options = parser.parse_args(arguments)
    failed, began = [], time.monotonic()
    with LosingCluster.started(options.cluster) if options.cluster else nullcontext() as cluster:
        for done, seed in enumerate(range(options.start, options.start + options.count), 1):
            if __name__ == "__main__":  # No signal ends a loop in compiled code.
                faulthandler.dump_traceback_later(3 * PATIENCE, exit=True)
            if report := failure(seed, cluster):
                failed.append(seed)
                print(report, flush=True)
            if done % (10 if cluster else 200) == 0 or done == options.count:
                seconds = time.monotonic() - began
                summary = f"{done} programs, {len(failed)} failed, {seconds:.0f} s"
                print(f"{summary}; {cluster}" if cluster else summary, flush=True)
    if failed:
        print("Failing seeds:", *failed)
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
