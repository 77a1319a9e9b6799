"""Random chains of calls against NumPy, each step within its contract."""

import re
import subprocess
import sys
import threading
from dataclasses import replace
from pathlib import Path

import dask
import dask.array as da
import numpy as np
import pytest

import dask_gemm_mp as mp
from dask_gemm_mp.tile.formats import FLOAT32
from support import programs_runner
from support.programs import Program, matrix
from support.programs_contracts import Value, within_table
from support.programs_runner import failure, main


def test_empty_matrices_in_several_empty_tiles_multiply_under_atol():
    x = np.zeros((0, 0))
    with dask.config.set({"gemm-mp.block-side": 1}):
        a = mp.asarray(da.from_array(x, ((0, 0), (0, 0))), ((0, 0, 0), (0, 0)), tol=1e-10)
        c, b = a.T * a, mp.asarray(x, ((0, 0), (0, 0, 0)))
        assert mp.gemm(c, b, c, beta=0.3, atol=1e-3).compute().shape == (0, 0)


def test_a_held_product_with_an_empty_tile_row_divides_by_zero_as_in_numpy():
    a = mp.asarray(matrix("kernel", (3, 5), 16, "float32"), ((2, 0, 1), (1, 1, 3)), tol=0.1)
    b = mp.eye(5, (3, 3), precision=[["B", "Z"], ["B", "B"]])
    held = mp.gemm(a, b, alpha=-1, tol=0.1).persist()
    with np.errstate(all="ignore"):
        expected = held.compute() / 0
        np.testing.assert_array_equal((held / 0).compute(), expected)
        np.testing.assert_array_equal((held / 0).trace().compute(), expected.trace())


def test_a_sum_with_an_identity_of_other_tiles_is_as_wide_as_the_identity():
    x = matrix("singles", (6, 6), 85, "float32")
    total = mp.asarray(x, 3, precision="S") + mp.eye(6, 2)
    wide = np.kron(np.eye(3), np.ones((2, 2))) > 0
    assert (Value(total, x).letters[wide] == "D").all()
    np.testing.assert_array_equal(total.compute(), x + np.eye(6))
    np.testing.assert_array_equal((total * 0).compute(), np.zeros((6, 6)))


@pytest.mark.parametrize("start", range(200, 400, 50))
def test_random_programs_keep_their_contracts(start):
    seeds = range(start, start + 50)
    reports = [report for seed in seeds if (report := failure(seed))]
    assert not reports, "\n".join(reports)


def test_programs_reach_compressed_products_and_their_sums(monkeypatch):
    reached, run = set(), programs_runner.run

    def recording(step, names, values):
        result, operands = run(step, names, values), [values[name] for name in step.operands]
        if result and result.tiled and not result.array._matrix.table.exact:
            if result.factored.any() and operands[1:]:
                reached.add((step.contract, all(x.factored.any() for x in operands)))
            if result.array._matrix.is_held:
                reached.update(result.array.precision.shares)
        return result

    monkeypatch.setattr(programs_runner, "run", recording)
    assert not any(map(failure, (23, 155, 239)))
    assert {("product", True), ("elementwise", True), "zero"} <= reached


@pytest.mark.slow
def test_programs_end_with_the_same_bits_when_workers_are_killed():
    command = [sys.executable, "-m", "support.programs_runner", "--cluster=2", "--count=4"]
    done = subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"; [1-9]\d* workers killed, [1-9]", done.stdout)


def test_a_program_that_does_not_end_is_a_failure(monkeypatch):
    monkeypatch.setattr(programs_runner, "PATIENCE", 0.1)
    monkeypatch.setattr(mp.MixedArray, "compute", lambda *_, **__: threading.Event().wait())
    assert "no end after 0.1 s" in failure(0)


@pytest.mark.parametrize(
    ("claim", "complaint"),
    [
        ({"codes": np.full((2, 2), FLOAT32.code, np.uint8)}, "has 32 bytes, not 16"),
        ({"structure": "symmetric"}, "not symmetric"),
        ({"structure": "lower"}, "not lower"),
        ({"factors": np.ones((2, 2, 4), np.int32)}, "the ranks are wrong"),
    ],
)
def test_a_table_that_claims_too_much_is_a_failure(claim, complaint):
    honest = mp.asarray(matrix("normal", (4, 4), 0), 2)._matrix
    array = mp.MixedArray(replace(honest, table=replace(honest.table, **claim)))
    values, blocks = programs_runner.values_and_blocks(array)
    with pytest.raises(AssertionError, match=complaint):
        within_table(Value(array, values), blocks)


def test_a_program_prints_as_python_that_runs_and_depends_only_on_its_seed(tmp_path):
    check = f"from support.programs import Program; assert str(Program(1)) == {str(Program(1))!r}"
    code = f"import tempfile; tempfile.tempdir = {str(tmp_path)!r}\n{Program(1)}\n{check}"
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parent, check=True)


def test_a_long_run_reports_every_program_with_a_slightly_wrong_product(monkeypatch, capsys):
    gemm = mp.gemm

    def wrong(*operands, alpha=1, **options):
        return gemm(*operands, alpha=alpha * (1 + 1e-6), **options)

    monkeypatch.setattr(mp, "gemm", wrong)
    assert main(["--count", "40"]) == 1
    output = capsys.readouterr().out
    seeds = output.partition("Failing seeds:")[2].split()
    assert len(seeds) > 1
    assert all(f"{Program(int(seed))}\n# Seed {seed} fails" in output for seed in seeds)
