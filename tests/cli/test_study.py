"""What `bench` lays out, measures and reports for a study of a machine."""

import json
import shlex
import statistics
import threading
from pathlib import Path

import dask
import pytest
from click.testing import CliRunner

import dask_gemm_mp as mp
from dask_gemm_mp.backend import cuda
from dask_gemm_mp.backend.machine import Machine
from dask_gemm_mp.cli import bench, limits, main, results, sweep
from dask_gemm_mp.cli.cases import Percent, Study
from dask_gemm_mp.display import bench_plots
from dask_gemm_mp.runtime import serialize
from dask_gemm_mp.runtime.workers import Workers, find_workers, use_only
from support import fake_cupy, stock_cluster

SINGLE = ("0D:100S",)
GIB = 2**30
#: The scheduler and the client take two of the first node's four ranks.
FRONTIER = [[rank for rank in range(4 * n, 4 * n + 4) if 2 <= rank < 258] for n in range(65)]


@pytest.fixture
def run(client, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    start = f"bench --scheduler {client.scheduler.address} --json rows.json"
    return lambda line: CliRunner().invoke(main, f"{start} {line}".split(), catch_exceptions=False)


def saved():
    return json.loads(Path("rows.json").read_text())


def test_weak_scaling_fills_the_same_share_of_whole_nodes():
    study = Study(SINGLE, chunks=2048, scaling="weak", with_c=True)
    cases = study.make_cases(Percent(40), FRONTIER, 64 * GIB)
    assert [(len(c.workers), c.nodes) for c in cases] == [
        (1, 1), (4, 1), (16, 4), (64, 16), (256, 65)
    ]  # fmt: skip
    assert [(c.size, c.grid) for c in cases] == [(40960 * p, (p, p)) for p in (1, 2, 4, 8, 16)]
    assert 4 * 4 * 40960**2 <= 0.4 * 64 * GIB < 4 * 4 * (40960 + 2048) ** 2


def test_strong_scaling_keeps_what_fits_one_worker_and_ends_on_the_grid():
    nodes = [range(8 * n, 8 * n + 8) for n in range(5)]
    cases = Study(SINGLE, grid=(2, 16), scaling="strong").make_cases(
        Percent(50), nodes, 24 * 4096**2
    )
    assert [c.grid for c in cases] == [(1, 1), (2, 2), (2, 4), (4, 4), (2, 16)]
    assert {(c.size, c.chunks) for c in cases} == {(4096, 256)}


def test_a_share_of_memory_allows_for_the_float64_baseline():
    cases = Study(("float16",)).make_cases(Percent(50), [range(4)], 12 * 4096**2)
    assert [(c.label, c.size) for c in cases] == [("100D:0S", 4096), ("float16", 4096)]


@pytest.mark.parametrize(
    ("options", "size", "workers", "message"),
    [
        ({"grid": (2, 2)}, 64, 3, "needs 4 workers, and there are 3"),
        ({"scaling": "weak"}, 64, 1, "at least 2 workers"),
        ({}, Percent(40), 2, "memory limit"),
        ({"scaling": "weak", "chunks": 8}, 4096, 16, "larger --chunks"),
    ],
)
def test_a_study_that_cannot_run_is_refused(options, size, workers, message):
    with pytest.raises(ValueError, match=message):
        Study(SINGLE, **options).make_cases(size, [range(workers)], None)


def test_the_needed_rate_is_the_planned_traffic_over_the_arithmetic():
    (case,) = Study(("50D:50S",), 512, grid=(2, 4), scaling="strong").make_cases(
        8192, [range(8)], 0
    )[2:]
    a, b = (mp.standard_normal((8192, 8192), 512, "50D:50S", seed=n) for n in (0, 1))
    plan = mp.plan(a, b, precision="50D:50S", grid=(2, 4))
    rates = sweep.Rates({"float64": 10, "float32": 30}, "tcp", 1, {})
    nanoseconds = plan.flops["float64"] / 10 + plan.flops["float32"] / 30
    needed = limits.estimate_needed_rate(case, rates, Workers(Machine(8)))
    assert needed == pytest.approx(plan.bytes_moved / nanoseconds)


def verdicts(size, transport_rate, chunks=1024):
    study, rates = Study(SINGLE, chunks, scaling="strong"), {"float64": 2000, "float32": 4000}
    cases = study.make_cases(size, [[n] for n in range(64)], None)[-1:]
    workers = Workers(Machine(64, 48, 32 * GIB))
    return dict(
        limits.diagnose(study, cases, sweep.Rates(rates, "mpi", transport_rate, {}), workers)
    )


def test_it_says_what_would_idle_the_workers():
    # Each of 64 workers receives 9.18 GB during 8.39 s of arithmetic.
    assert verdicts(102400, 1.1) == {
        "traffic": "n = 102400 on 64 workers needs 1.09 GB/s for each at 0D:100S"
    }
    assert verdicts(102400, 0.5)["too slow"].endswith("46% of the time; n = 224000 would do")
    assert verdicts(224001, 0.5).keys() == {"traffic"}
    assert "takes BLAS 0.034 s" in verdicts(16384, 100)["too short"]
    assert "leaves 48 without a tile" in verdicts(4096, 100)["too few"]
    assert "fills 87% of memory" in verdicts(400000, 1)["too large"]


def test_work_stays_on_the_chosen_worker_which_gets_no_more_cores(client):
    everyone = find_workers()
    for name in everyone.names:
        with use_only([name]):
            assert find_workers().concurrent == everyone.concurrent
            a = mp.standard_normal((64, 64), 16)
            c = sweep.persist_and_wait(a @ a.T)
        workers = client.scheduler_info()["workers"]
        holders = {workers[w]["name"] for held in client.who_has(c).values() for w in held}
        assert holders == {name}
        sweep.release(client, [c])
    assert find_workers() == everyone


def test_efficiency_is_against_one_worker_and_one_node():
    study = Study(SINGLE, 1000, scaling="weak")
    rates = sweep.Rates({"float32": 2500}, "mpi", 1, {"floats": "BLIS"})
    timed = sweep.Sweep(None, study, study.make_cases(10000, FRONTIER[1:5], None), rates)
    for (case, runs), seconds in zip(timed.runs.items(), (1, 2.5, 8), strict=True):
        flops = {"float32": 2 * case.size**3}
        runs += [sweep.Run(seconds * slow, 0, flops, 0, 1000, "S") for slow in (2, 1, 1.25)]
    rows = timed.make_rows()
    assert [row["efficiency"] for row in rows] == pytest.approx([1, 0.8, 0.5])
    assert [row["node_efficiency"] for row in rows] == [None, None, pytest.approx(0.625)]
    last = "0D:100S 16 4 4x4 40000 1000 8.000 10.000 80% 16000.0 50.0% 62.5% 40.0% 0 B 0.0e+00 S"
    assert results.format_table(rows).splitlines()[-1].split() == [*last.split(), "BLIS"]
    rate, efficiency = bench_plots.scaling_figure(rows).axes
    assert rate.get_ylabel() == "Tflop/s"
    assert list(rate.lines[0].get_ydata()) == pytest.approx([2, 8, 32])
    assert list(rate.containers[0][0].get_ydata()) == pytest.approx([2, 6.4, 16])
    assert list(efficiency.containers[0][0].get_ydata()) == pytest.approx([100, 80, 50])
    assert efficiency.lines[-1].get_xydata().tolist() == [[16, pytest.approx(62.5)]]


def test_a_study_on_gpus_times_blas_on_the_device(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(serialize, "_gpu_worker", threading.Event())
    gemm, sides = cuda.gemm, []
    monkeypatch.setattr(cuda, "gemm", lambda *args: sides.append(len(args[0])) or gemm(*args))
    with (
        fake_cupy.installed(),
        dask.config.set({"gemm-mp.block-side": 20}),
        stock_cluster(2, processes=False, resources={"GPU": 1}) as client,
    ):
        line = "bench --device gpu --scaling strong --size 64 --with-c --repeat 1 --json rows.json"
        result = CliRunner().invoke(main, [*line.split(), "--scheduler", client.scheduler.address])
    assert result.exit_code == 0, result.stderr
    assert sides[:6] == [40] * 6
    assert [1e-9 < row["error"] < 1e-6 for row in saved()] == [True, True]


def test_tol_grid_repeat_and_c(run, monkeypatch):
    calls, gemm = [], sweep.gemm
    monkeypatch.setattr(bench, "_SECONDS", 0)
    monkeypatch.setattr(sweep, "gemm", lambda *a, **k: calls.append(a) or gemm(*a, **k))
    result = run("--size 64 --chunks 16 --tol 1e-4 --with-c --grid 2x1 --repeat 3 --plot p.png")
    assert result.exit_code == 0, result.stderr
    assert {(len(ops), x._matrix.layout.grid) for ops in calls for x in ops} == {(3, (2, 1))}
    double, loose = saved()
    assert (double["mix"], loose["mix"], loose["ran"]) == ("100D:0S", "tol=0.0001", "float32")
    assert double["error"] < 1e-14 < loose["error"] < 1e-4
    # Operands that lie on the grid send B once, and nothing else.
    assert double["bytes_moved"] == pytest.approx(8 * 64**2, rel=0.2)
    times = loose["all_seconds"]
    assert (len(times), loose["median_seconds"]) == (3, statistics.median(times))
    assert f"{double['blas_gflops']['float32']:,.1f} Gflop/s in float32" in result.stdout
    assert f"transport  tcp, {double['transport_rate']:.3g} GB/s" in result.stdout


def test_a_failure_keeps_and_prints_the_steps_before_it(run, monkeypatch):
    time_product = sweep.time_product

    def with_a_lost_worker(client, study, case, with_error):
        workers = (case.workers[0], "gone") if case.workers[1:] else case.workers
        return time_product(client, study, case._replace(workers=workers), with_error)

    monkeypatch.setattr(sweep, "time_product", with_a_lost_worker)
    result = run("--scaling strong --size 64")
    assert (result.exit_code, result.stderr[:32]) == (1, "Error: a worker left the cluster")
    assert [(row["workers"], row["bytes_moved"]) for row in saved()] == [(1, 0)]
    assert "100.0%" in result.stdout.splitlines()[-1]


@pytest.mark.parametrize("name", ["frontier.sbatch", "fugaku.pjsub"])
def test_the_job_scripts_give_options_that_bench_takes(name):
    script = (Path(__file__).parents[2] / "docs" / "jobs" / name).read_text()
    options = shlex.split(script.replace("\\\n", "").partition("dask-gemm-mp bench")[2])
    values = bench.bench.make_context("bench", options).params
    assert (values["scaling"], values["size"], values["mpi"]) == ("weak", (Percent(40),), True)
