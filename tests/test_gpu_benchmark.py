"""benchmarks/gpu.py runs, on the double. Its times there mean nothing."""

import json
import re
import runpy
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from click.testing import CliRunner

from support import fake_cupy
from support.fake_cupy.arrays import ndarray, unwrap

SCRIPT = Path(__file__).parents[1] / "benchmarks" / "gpu.py"
SMALL = ("--size", "64", "--chunks", "16")


def run(*arguments):
    return CliRunner().invoke(
        runpy.run_path(str(SCRIPT))["main"], arguments, catch_exceptions=False
    )


@contextmanager
def with_peers(model):
    """The double, with the routine that only the benchmark calls."""
    with fake_cupy.installed(model):
        linalg = vars(sys.modules["cupy"]).setdefault("linalg", SimpleNamespace())
        linalg.cholesky = lambda a: ndarray(np.linalg.cholesky(unwrap(a)))
        yield


@pytest.fixture(scope="module")
def found():
    with with_peers("h100"):
        return json.loads(run(*SMALL, "--repeat", "2", "--json").output)


def test_every_time_has_its_format_and_error(found):
    double, mixed = ("float64", 1e-14), ("float64+float32", 1e-6)
    expected = {
        **dict.fromkeys(
            ["cupy.matmul", "100D:0S", "cupy.linalg.cholesky", "mp.linalg.cholesky"], double
        ),
        **dict.fromkeys(["80D:20S", "50D:50S", "20D:80S"], mixed),
        "0D:100S": ("float32", 1e-6),
        "tf32": ("tf32", 1e-3),
        "float16": ("float16", 1e-3),
        "bfloat16": ("bfloat16", 1e-2),
        "float8_e4m3fn": ("float16", 0.1),
        "tol=1e-8": double,
        "tol=1e-5": ("float64", 1e-5),
        "tol=1e-2": ("float16", 1e-2),
    }
    rows = {row["name"]: row for row in found["results"]}
    integers = rows.pop("int8")
    assert (integers["runs_in"], integers["error"]) == ("int8", 0)
    for row in rows.values():
        runs_in, bound = expected.pop(row["name"])
        assert row["runs_in"] == runs_in, row
        assert bound / 1000 < row["error"] < bound, row
    assert not expected


def test_each_target_comes_from_the_right_times(found):
    seconds = {row["name"]: min(row["all_seconds"]) for row in found["results"]}

    def ideal(sixteenths):
        return (sixteenths * seconds["100D:0S"] + (16 - sixteenths) * seconds["0D:100S"]) / 16

    expected = {
        "100D:0S": (seconds["cupy.matmul"], 0.90),
        "80D:20S": (ideal(13), 0.85),
        "50D:50S": (ideal(8), 0.85),
        "20D:80S": (ideal(3), 0.85),
        "int8": (seconds["cupy.matmul"], 10),
        "tol=1e-5": (seconds["cupy.matmul"], 3),
        "tol=1e-8": (seconds["cupy.matmul"], 1.3),
        "mp.linalg.cholesky": (seconds["cupy.linalg.cholesky"], None),
    }
    for target in found["targets"]:
        against, at_least = expected.pop(target["name"])
        assert target["ratio"] == pytest.approx(against / seconds[target["name"]])
        assert target["at_least"] == at_least
        assert target["met"] == (at_least and target["ratio"] >= at_least)
    assert not expected


def test_the_contenders_take_turns_after_a_run_that_is_not_timed():
    script, ran = runpy.run_path(str(SCRIPT)), []

    def contender(name):
        return script["Contender"](lambda: lambda: ran.append(name), lambda result: 0.0, 1)

    with fake_cupy.installed():
        rows = script["race"]({name: contender(name) for name in ("peer", "ours")}, 2)
    assert ran == ["peer", "ours"] * 3
    assert [len(row.all_seconds) for row in rows.values()] == [2, 2]


def test_the_table_names_the_gpu_and_the_targets():
    with with_peers("mi250"):
        output = run(*SMALL, "--repeat", "1").output
    assert "MI250X, n=64" in output
    goals = re.findall(r"e[-+]\d\d  (\S+), (?:met|missed)", output)
    assert goals == ["0.90", *["0.85"] * 3, "10.00", "3.00", "1.30"]
    assert re.search(r"mp.linalg.cholesky +cupy.linalg.cholesky .*e-\d\d  none", output)


def test_without_a_gpu_it_fails_and_says_why(monkeypatch):
    monkeypatch.setattr("dask_gemm_mp.tile.devices.gpu_available", lambda: False)
    result = run()
    assert result.exit_code == 1
    assert "needs a GPU" in result.output
