"""The commands in this process, on the shared cluster."""

import errno
import json
import math
import os
import re
import socket
import stat
import sys
from pathlib import Path
from unittest import mock

import dask
import numpy as np
import pytest
from click.testing import CliRunner
from threadpoolctl import threadpool_info

import dask_gemm_mp as mp
from dask_gemm_mp.backend.cpu import int8
from dask_gemm_mp.cli import bench, cases, connect, integers, main, multiply, sweep
from dask_gemm_mp.cli.result_file import ResultFile
from dask_gemm_mp.runtime.workers import find_workers
from dask_gemm_mp.storage import npy_output
from support import error, normal

A, B, C = normal(40, 30, seed=1), normal(30, 20, seed=2), normal(40, 20, seed=3)


@pytest.fixture(autouse=True)
def _inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, values in {"A": A, "B": B, "C": C}.items():
        np.save(name, values)


def run(line):
    return CliRunner().invoke(main, line.split(), catch_exceptions=False)


def printed(result):
    assert result.exit_code == 0, result.stderr
    return {line[:10].strip(): line[11:] for line in result.stdout.splitlines()}


def files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def assert_refused(result, message):
    assert result.exit_code != 0
    (line,) = result.stderr.splitlines()
    assert message in line


@pytest.fixture
def on_cluster(client):
    return lambda line: run(f"{line} --scheduler {client.scheduler.address}")


def test_multiply_prints_the_error_against_the_files(on_cluster):
    result = on_cluster("multiply A.npy B.npy -o out.npy --chunks 8 --precision 50S:50H")
    lines, true = printed(result), error(np.load("out.npy"), A @ B)
    assert 1e-5 < true < 1e-3
    assert float(lines["error"].split()[0]) == pytest.approx(true, rel=0.5)
    assert lines["dashboard"].startswith("http://127.0.0.1:")
    assert lines["progress"].startswith("100%")
    assert lines["rate"].endswith("Gflop/s")
    assert "\r" not in result.stdout
    assert not result.stderr


def test_multiply_with_every_term_from_mixed_files(on_cluster):
    mp.save("At.zarr", mp.asarray(A.T, chunks=(7, 16)))
    np.savetxt("Bt.csv", B.T, delimiter=";")
    line = "multiply At.zarr Bt.csv --transpose-a --transpose-b --c C.npy --alpha -2 --beta 0.5"
    assert float(printed(on_cluster(f"{line} -o out.zarr"))["error"].split()[0]) < 1e-14
    result = mp.load("out.zarr")
    assert result.chunks == ((16, 16, 8), (20,))
    assert error(result.compute(), -2 * A @ B + 0.5 * C) < 1e-15


def test_a_store_is_replaced_by_its_own_square_only_when_asked(on_cluster):
    mp.save("K", mp.asarray(A[:30], chunks=8))
    assert_refused(on_cluster("multiply K K -o K"), "--overwrite")
    lines = printed(on_cluster("multiply K K -o K --overwrite --tol 1e-5"))
    assert 1e-9 < float(lines["error"].split()[0]) < 1e-5
    assert error(mp.load("K").compute(), A[:30] @ A[:30]) < 1e-5


def test_an_input_is_replaced_through_a_link_and_keeps_its_mode(on_cluster):
    os.chmod("A.npy", 0o640)
    os.symlink("A.npy", "link.npy")
    before = files()
    for output in ("C.npy", "link.npy"):
        assert_refused(on_cluster(f"multiply A.npy B.npy -o {output}"), "pass --overwrite")
    assert files() == before
    lines = printed(on_cluster("multiply A.npy B.npy -o link.npy --overwrite"))
    assert float(lines["error"].split()[0]) < 1e-14
    assert os.path.islink("link.npy")
    assert stat.S_IMODE(os.stat("A.npy").st_mode) == 0o640
    assert error(np.load("A.npy"), A @ B) < 1e-15


def test_a_gram_matrix_computes_one_triangle(on_cluster):
    result = run("plan A.npy ./A.npy --transpose-a --chunks 8")
    assert "symmetric" in result.stdout
    printed(on_cluster("multiply A.npy ./A.npy --transpose-a --chunks 8 --compute fp32 -o G.npy"))
    gram = np.load("G.npy")
    assert (gram == gram.T).all()
    assert 1e-9 < error(gram, A.T @ A) < 1e-6
    assert os.stat("G.npy").st_mode == os.stat("B.npy").st_mode


@pytest.mark.parametrize(("m", "k"), [(0, 3), (3, 0)])
def test_empty_operands(on_cluster, m, k):
    np.savez("empty", a=np.ones((m, k), "f4"), b=np.ones((k, 2), "f4"))
    printed(on_cluster("multiply empty.npz:a empty.npz:b -o out.npy"))
    np.testing.assert_array_equal(np.load("out.npy"), np.zeros((m, 2), "f4"), strict=True)


def test_nan_is_not_passed_off_as_an_error_figure(on_cluster):
    np.save("A.npy", np.where(A > 2, np.nan, A))
    assert "NaN or inf" in printed(on_cluster("multiply A.npy B.npy -o out.npy"))["error"]


def test_a_warning_is_one_line_and_a_report_is_saved(on_cluster):
    Path("report.html").write_text("an earlier report")
    options = "--tol 1e-19 --report report.html --overwrite"
    result = on_cluster(f"multiply A.npy B.npy -o out.npy {options}")
    assert result.exit_code == 0
    (line,) = result.stderr.splitlines()
    assert line.startswith("Warning: float64 cannot meet")
    assert "Dask Performance Report" in Path("report.html").read_text()


@pytest.mark.parametrize(
    "output", ["C.npy --overwrite", "new.npy", "old.zarr --overwrite", "new.zarr"]
)
def test_a_failure_on_a_worker_changes_no_file(on_cluster, output):
    mp.save("A.zarr", mp.asarray(A, chunks=16))
    mp.save("old.zarr", C)
    next(Path("A.zarr").rglob("c.2.1.0.0")).unlink()
    before, names = files(), os.listdir()
    result = on_cluster(f"multiply A.zarr B.npy --report report.html -o {output}")
    assert_refused(result, "tile (2, 1) is missing")
    assert (files(), os.listdir()) == (before, names)


def test_a_worker_that_cannot_see_the_output_says_so(on_cluster, monkeypatch):
    write_header = npy_output._write_header

    def and_hide(path, *args):
        layout = write_header(path, *args)
        os.remove(path)
        return layout

    monkeypatch.setattr(npy_output, "_write_header", and_hide)
    before = files()
    assert_refused(on_cluster("multiply A.npy B.npy -o out.npy"), "cannot see")
    assert files() == before


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("multiply no.npy B.npy -o o.npy", "no.npy: No such file"),
        ("multiply cut.npy B.npy -o o.npy", "truncated"),
        ("multiply A.npy A.npy -o o.npy", "inner dimensions 30 and 40 differ"),
        ("multiply A.npy B.npy --c B.npy -o o.npy", "cannot add B.npy (30 x 20)"),
        ("multiply A.npy B.npy -o o.csv", ".npy or .zarr"),
        ("multiply A.npy B.npy -o no/o.npy", "no folder"),
        ("multiply A.npy B.npy -o no/o.zarr", "no folder"),
        ("multiply A.npy B.npy -o folder.npy", "not a regular file"),
        ("multiply A.npy B.npy -o memory://o.npy", "local path"),
        ("multiply A.npy B.npy", "--output"),
        ("multiply A.npy B.npy -o o.npy --precision 80D:30S", "sum to 110"),
        ("multiply A.npy B.npy -o o.npy --compute int4", "unknown format"),
        ("multiply A.npy B.npy -o o.npy --tol 0", "positive"),
        ("multiply A.npy B.npy -o o.npy --tol 1e-3 --precision fp32", "cannot go with --precision"),
        ("multiply A.npy B.npy -o o.npy --beta 2", "needs --c"),
        ("multiply A.npy B.npy -o o.npy --alpha nan", "finite"),
        ("multiply A.npy B.npy -o o.npy --report A.npy", "also uses"),
        ("multiply A.npy B.npy -o o.npy --scheduler 127.0.0.1:1 --workers 2", "cannot go with"),
        ("bench --mix 50D:50S nonsense", "unknown format"),
        ("bench --memory-limit 30MB", "at least 256MiB"),
        ("bench --json no/rows.json", "no folder"),
        ("bench --plot rates.doc", ".png"),
        ("bench --json old.svg", "old.svg exists; pass --overwrite"),
        ("bench --json link.svg", "link.svg exists; pass --overwrite"),
        ("bench --plot old.svg", "old.svg exists; pass --overwrite"),
        ("bench --report old.svg", "old.svg exists; pass --overwrite"),
        ("multiply A.npy B.npy -o o.npy --report old.svg", "old.svg exists; pass --overwrite"),
        *((f"bench --size {size}", "such as 40%") for size in ("0", "0%", "101%", "nan%", "4k")),
        ("bench --tol 1e-3 0", "positive"),
        ("bench --grid 4", "8x8"),
        ("bench --repeat 0", "--repeat"),
        ("bench --scaling both", "'weak', 'strong'"),
        ("plan", "give one of"),
        ("plan A.npy", "give one of"),
        ("plan --size 8 --tol 1e-3", "two files"),
        ("plan --size 8 --grid 0x2", "8x8"),
        ("info cut.npy", "truncated"),
    ],
)
def test_bad_input_is_one_line_before_any_cluster(monkeypatch, line, message):
    monkeypatch.setattr(
        connect.ClusterFlags, "connect", lambda _: pytest.fail("a cluster was started")
    )
    Path("cut.npy").write_bytes(Path("A.npy").read_bytes()[:500])
    Path("folder.npy").mkdir()
    Path("old.svg").write_text("earlier results")
    Path("link.svg").symlink_to("old.svg")
    before = files()
    assert_refused(run(line), message)
    assert files() == before


@pytest.mark.parametrize(
    ("module", "option", "extra"),
    [("bokeh", "--report r.html", "[dashboard]"), ("matplotlib", "--plot r.png", "[plot]")],
)
def test_a_missing_extra_is_named(monkeypatch, module, option, extra):
    monkeypatch.setitem(sys.modules, module, None)
    assert_refused(run(f"bench {option}"), extra)


def test_a_scheduler_that_is_not_there():
    with socket.socket() as unused, dask.config.set({"distributed.comm.timeouts.connect": "200ms"}):
        unused.bind(("127.0.0.1", 0))
        address = "tcp://{}:{}".format(*unused.getsockname())
        result = run(f"bench --scheduler {address}")
    assert_refused(result, f"cannot reach a Dask scheduler at {address}")


def test_debug_lets_the_exception_through():
    with pytest.raises(FileNotFoundError):
        run("--debug info no.npy")


def test_the_product_is_computed_once(client):
    operands = multiply.InputFiles("A.npy", "B.npy")
    with mp.profile() as profile:
        multiply.multiply_files(operands, multiply.choose_output("out.npy"), "out.npy", 8, None)
    assert profile.flops == {"float64": 2 * 40 * 30 * 20}


def test_bench(on_cluster, monkeypatch):
    monkeypatch.setattr(sweep, "_LARGEST_FOR_NUMPY", 48)
    monkeypatch.setattr(sweep, "_MOST_ROUNDS", 1)
    options = "--size 32 --size 64 --chunks 16 --mix 50D:50S fp16 --json rows.json --plot p.png"
    Path("rows.json").write_text("earlier rows")
    Path("p.png").write_text("an earlier plot")
    result = on_cluster(f"bench {options} --overwrite")
    assert result.exit_code == 0, result.stderr
    assert result.stdout.count("capped at n = 48") == 1
    rows = json.loads(Path("rows.json").read_text())
    assert [(r["size"], r["mix"]) for r in rows] == [
        (size, mix) for size in (32, 64) for mix in ("50D:50S", "fp16")
    ]
    mixed, half = rows[2:]
    assert 1e-9 < mixed["error"] < 1e-6 < half["error"] < 1e-3
    assert 0 < half["bytes_moved"] < mixed["bytes_moved"]
    assert half["speedup"] / mixed["speedup"] == pytest.approx(half["gflops"] / mixed["gflops"])
    assert mixed["share_of_ideal"] > 0
    assert half["share_of_ideal"] is None
    assert Path("p.png").read_bytes().startswith(b"\x89PNG")


def test_a_result_file_that_appears_during_the_run_is_kept():
    file = ResultFile("rows.json", overwrite=False)
    with pytest.raises(FileExistsError), file.write():
        Path("rows.json").write_text("another job's rows")
    with pytest.raises(FileExistsError, match="--overwrite"), file.write():
        pass
    assert Path("rows.json").read_text() == "another job's rows"


@pytest.fixture
def cold(monkeypatch):
    monkeypatch.setattr(bench, "warm_up", lambda *_: None)


def test_bench_weights_the_ideal_by_the_flops_that_ran(on_cluster, cold, monkeypatch):
    monkeypatch.setattr(sweep, "_MOST_ROUNDS", 2)
    result = on_cluster("bench --size 64 --chunks 16 --mix 100D:0S 80D:20S 0D:100S --json r.json")
    double, mixed, single = rows = json.loads(Path("r.json").read_text())
    assert [row["seconds"] for row in rows] == [min(row["all_seconds"]) for row in rows]
    # Three of the result's 16 tiles are in float32.
    ideal = (13 * double["seconds"] + 3 * single["seconds"]) / 16
    shares = [1, ideal / mixed["seconds"], 1]
    assert [row["share_of_ideal"] for row in rows] == pytest.approx(shares)
    headings, *lines = (re.split(" {2,}", line) for line in result.stdout.splitlines()[-4:])
    printed = [float(line[headings.index("of ideal")]) for line in lines]
    assert printed == pytest.approx(shares, abs=0.0051)


@pytest.mark.parametrize(("seconds", "rounds"), [(0, 1), (math.inf, 3)])
def test_the_mixes_and_numpy_take_turns_while_there_is_time(client, monkeypatch, seconds, rounds):
    calls = mock.Mock()
    for name in ("time_numpy", "time_product"):
        calls.attach_mock(mock.Mock(wraps=getattr(sweep, name)), name)
        monkeypatch.setattr(sweep, name, getattr(calls, name))
    monkeypatch.setattr(sweep, "_MOST_ROUNDS", 3)
    with mp.profile() as profile:
        study = cases.Study(("50D:50S",), chunks=16)
        timed = study.make_cases(32, [find_workers().names], None)
        list(sweep.Sweep(client, study, timed, None).run(seconds))
    ran = [a[2].label if name == "time_product" else "numpy" for name, a, _ in calls.mock_calls]
    mixes = ["100D:0S", "50D:50S", "0D:100S"]
    assert ran == ["numpy", *mixes, "numpy", *mixes[::-1], "numpy", *mixes][: 4 * rounds]
    # No run was served from the result of an earlier one.
    assert profile.flops == dict.fromkeys(["float64", "float32"], rounds * 3 * 32**3)


@pytest.mark.parametrize("size", [100, 1024, 4096])
def test_bench_picks_tiles_that_can_make_up_each_mix(size):
    side = cases.fit_chunks_to_mixes(size, bench.MIXES)
    for mix, share in (("80D:20S", 0.8), ("50D:50S", 0.5), ("20D:80S", 0.2)):
        shares = mp.standard_normal((size, size), side, mix).precision.shares
        assert shares["float64"] == pytest.approx(share, abs=0.02)
    assert side >= size / 4
    assert (
        cases.fit_chunks_to_mixes(size, ["fp16"]) == mp.standard_normal((size, size)).chunksize[0]
    )


@pytest.mark.parametrize(("option", "ran"), [("", "81.2D:18.8S"), ("--chunks 64", "float64")])
def test_bench_prints_the_mix_that_ran(on_cluster, cold, monkeypatch, option, ran):
    monkeypatch.setattr(sweep, "_MOST_ROUNDS", 1)
    line = on_cluster(f"bench --size 64 --mix 80D:20S {option}").stdout.splitlines()[-1]
    cells = re.split(" {2,}", line)
    assert (cells[0], cells[-2]) == ("80D:20S", ran)


def test_bench_shows_int8_and_a_tol_with_what_ran_them(on_cluster, client, cold):
    result = on_cluster("bench --size 64 --chunks 32 --repeat 1 --json r.json --plot p.svg")
    assert result.exit_code == 0, result.stderr
    *mixes, exact, loose = rows = json.loads(Path("r.json").read_text())
    assert [row["mix"] for row in rows] == [*bench.MIXES, "exact int8", "tol=0.001"]
    assert exact["error"] == 0 < loose["error"] < 1e-3
    assert exact["speedup"] == pytest.approx(mixes[0]["seconds"] / exact["seconds"])
    assert 0 < exact["bytes_moved"] < mixes[0]["bytes_moved"] / 4
    # Each worker chooses by its own timing, so they may differ.
    assert set(exact["kernels"]["int8"].split(" / ")) == set(client.run(int8.describe).values())
    for libraries in client.run(threadpool_info).values():
        for library in libraries:
            assert (library.get("architecture") or "") in mixes[0]["ran_on"]
    for row, line in zip(rows, result.stdout.splitlines()[-7:], strict=True):
        assert line.endswith(row["ran_on"])


def test_a_row_names_the_kernels_of_the_formats_that_ran():
    study = cases.Study((cases.INTEGERS,), 32, scaling="strong")
    rates = sweep.Rates({}, "tcp", 1, {"floats": "OpenBLAS, Zen", "int8": "oneDNN, AVX2"})
    timed = sweep.Sweep(None, study, study.make_cases(64, [range(2)], None), rates)
    for runs, formats in zip(timed.runs.values(), (["int8"], ["float32", "int8"]), strict=True):
        runs.append(sweep.Run(1, 0, dict.fromkeys(formats, 1), 0, 32, ""))
    names = [row["ran_on"] for row in timed.make_rows()]
    assert names == ["oneDNN, AVX2", "OpenBLAS, Zen + oneDNN, AVX2"]


def test_the_error_of_the_exact_row_shows_one_wrong_entry():
    a, b, c = (integers.draw((96, 96), 32, seed) for seed in range(3))
    assert (a.compute().min(), a.compute().max()) == (-128, 127)
    product = a.compute() @ b.compute() + c.compute()
    assert integers.measure_error(mp.asarray(product), a, b, c) == 0
    product[5, 70] += 1
    error = integers.measure_error(mp.asarray(product), a, b, c)
    assert error == pytest.approx(1 / np.linalg.norm(product), rel=0.2)


def test_the_commands_take_and_show_int8(on_cluster):
    x = np.arange(-128, 128, dtype=np.int8).reshape(16, 16)
    np.save("x", x)
    assert re.search(r"precision +100.0% int8\nbytes +256 B", run("info x.npy").stdout)
    assert on_cluster("multiply x.npy x.npy -o y.npy --chunks 8").exit_code == 0
    np.testing.assert_array_equal(np.load("y.npy"), x.astype(float) @ x, strict=True)
    result = on_cluster("multiply A.npy B.npy -o y.zarr --chunks 10 --precision 50I:50S")
    assert result.exit_code == 0, result.stderr
    assert 1e-4 < error(mp.load("y.zarr").compute(), A @ B) < 0.05
    assert re.search(r"50.0% float32, 50.0% int8(?s:.*)\bI\b", run("info y.zarr").stdout)
    assert "int8" in run("plan --size 64 --mix int8").stdout
    assert on_cluster("multiply A.npy B.npy -o z.npy --compute int8").exit_code == 0
    assert 1e-4 < error(np.load("z.npy"), A @ B) < 0.05


def test_a_full_disk_is_one_line_with_the_path(on_cluster, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = files()
    monkeypatch.setattr(os, "fsync", full)
    result = on_cluster("multiply A.npy B.npy -o out.npy")
    assert_refused(result, f"{Path('out.npy').absolute()}: No space left on device")
    assert files() == before


@pytest.mark.parametrize("grid", ["2x4", "2,4"])
def test_plan(no_compute, grid):
    options = "--chunks 512 --mix fp16 --device gpu --compute operands --conversion sender"
    result = run(f"plan --shape 4096 2048 8192 --grid {grid} {options}")
    a, b = (mp.standard_normal(shape, 512, "fp16") for shape in ((4096, 2048), (2048, 8192)))
    arguments = {"precision": "fp16", "compute": "operands", "conversion": "sender"}
    assert result.stdout == f"{mp.plan(a, b, grid=(2, 4), device='gpu', **arguments)}\n"


def test_plan_of_files_with_a_tolerance():
    assert "float32" in run("plan A.npy B.npy --tol 1e-4").stdout
    assert "float32" in run("plan A.npy B.npy --atol 0.01").stdout


def test_info():
    mp.save("A.zarr", mp.asarray(A, (20, 10), [list("DSH"), list("ZBQ")]))
    result = run("info A.zarr")
    assert printed(result)["tiles"] == "2 x 3, of up to 20 x 10"
    assert result.stdout.split()[-7:] == ["map", *"DSHZBQ"]
    assert printed(run("info A.npy"))["kind"] == "npy of float64"
    assert printed(run("info A.npy --tol 1e-3"))["precision"] == "100.0% float16"
    next(Path("A.zarr").rglob("c.1.2.0.0")).unlink()
    assert_refused(run("info A.zarr"), "tile (1, 2) is missing")
