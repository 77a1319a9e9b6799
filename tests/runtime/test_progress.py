"""Calls that block for long show a line of progress, but only to a person."""

import io
import sys
import time
from contextlib import contextmanager

import dask
import numpy as np
import pytest

import dask_gemm_mp as mp
from dask_gemm_mp.runtime import progress


class Terminal(io.StringIO):
    def isatty(self):
        return True


def slow_tile(rows, cols):
    time.sleep(0.05)
    return np.ones((rows.stop - rows.start, cols.stop - cols.start))


def shown_by_a_slow_product(monkeypatch, stream, after):
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(progress, "_INTERVAL", 0.005)
    with dask.config.set({"gemm-mp.progress-after": after, "gemm-mp.block-side": 4}):
        x = mp.from_function(slow_tile, (12, 12), chunks=4)
        mp.gemm(x, x, tol=1e-6)
    return stream.getvalue()


@pytest.mark.parametrize("on_cluster", [False, True])
def test_a_terminal_sees_the_stage_and_how_far_it_is(monkeypatch, request, on_cluster):
    if on_cluster:
        request.getfixturevalue("client")
    *lines, last, _ = shown_by_a_slow_product(monkeypatch, Terminal(), 0).split("\r")
    assert any(line.startswith("Measuring the operands") and "%" in line for line in lines)
    assert not last.strip()
    assert not dask.callbacks.Callback.active


def test_storing_factoring_fitting_and_sampling_have_their_stages(monkeypatch):
    from dask_gemm_mp.gaussian_process import GaussianProcessRegressor

    seen, open_line = set(), progress._open_line

    @contextmanager
    def recording():
        with open_line() as line:
            line.stages = Recorder(line.stages)
            yield line

    class Recorder(list):
        def append(self, name):
            seen.add(name.split()[0])
            super().append(name)

    monkeypatch.setattr(progress, "_open_line", recording)
    mp.linalg.cholesky(mp.asarray(np.eye(4), tol=1e-6)).solve(np.ones(4))
    GaussianProcessRegressor(optimizer=None).fit(np.eye(4), np.ones(4)).sample_y(2 * np.eye(4))
    assert seen >= {"Choosing", "Factoring", "Solving", "Fitting", "Sampling", "Predicting"}


@pytest.mark.parametrize(("stream", "after"), [(io.StringIO, 0), (Terminal, 600), (Terminal, None)])
def test_logs_and_short_calls_get_nothing(monkeypatch, stream, after):
    assert not shown_by_a_slow_product(monkeypatch, stream(), after)
