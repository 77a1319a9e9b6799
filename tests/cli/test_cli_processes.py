"""The installed command as users run it: exit codes, signals, terminals and MPI."""

import json
import os
import pty
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
import scipy.sparse

import dask_gemm_mp as mp
from dask_gemm_mp.backend.threads import cores
from dask_gemm_mp.cli import connect, ranks
from support import error, normal, stock_cluster
from support.mpi import SEARCH_PATH, run_mpi

COMMAND = shutil.which("dask-gemm-mp", path=SEARCH_PATH)
MPI = ["--mpi", "--interface", "lo"]
A = normal(64, 64)


@pytest.fixture(autouse=True)
def _inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("A.npy", A)


@pytest.fixture
def damaged():
    mp.save("A.zarr", mp.asarray(A, chunks=32))
    next(Path("A.zarr").rglob("c.1.1.0.0")).write_bytes(bytes(8 * 32 * 32))
    return "A.zarr"


def test_multiply_on_its_own_cluster_draws_a_bar_on_a_terminal():
    ours, theirs = pty.openpty()
    arguments = ["multiply", "A.npy", "A.npy", "-o", "C.npy", "--workers", "1"]
    with open(ours, "rb", buffering=0) as terminal, open(theirs, "wb") as stderr:
        done = subprocess.run(
            [sys.executable, "-m", "dask_gemm_mp", *arguments],
            stdout=subprocess.PIPE,
            stderr=stderr,
        )
        drawn = terminal.read(2**16)
    assert done.returncode == 0
    assert b"#] | 100%" in drawn
    assert b"\n" not in drawn
    assert b"progress" not in done.stdout
    assert error(np.load("C.npy"), A @ A) < 1e-15


def test_a_failure_on_its_own_workers_is_one_line(damaged):
    arguments = ["multiply", damaged, "A.npy", "-o", "C.npy", "--workers", "1"]
    done = subprocess.run([COMMAND, *arguments], capture_output=True, text=True)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1
    assert "tile (1, 1) is damaged" in line
    assert sorted(os.listdir()) == ["A.npy", "A.zarr"]


@pytest.mark.parametrize(
    ("send", "number", "output"),
    [(os.killpg, signal.SIGINT, "C.npy"), (os.kill, signal.SIGTERM, "C.zarr")],
    ids=["ctrl-c", "sigterm"],
)
def test_a_signal_leaves_nothing_behind(send, number, output):
    np.save("A.npy", np.ones((2048, 2048), np.float32))
    np.save("C.npy", A)
    arguments = ["multiply", "A.npy", "A.npy", "-o", output, "--workers", "1", "--chunks", "16"]
    with subprocess.Popen(
        [COMMAND, *arguments, "--overwrite"],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            while len(os.listdir()) == 2 and process.poll() is None:
                time.sleep(0.01)
            time.sleep(0.3)
            children = psutil.Process(process.pid).children(recursive=True)
            send(process.pid, number)
            _, stderr = process.communicate(timeout=60)
            _, alive = psutil.wait_procs(children, timeout=0.1)
            assert all(child.status() == psutil.STATUS_ZOMBIE for child in alive)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    assert (process.returncode, stderr) == (128 + number, f"Error: stopped by {number.name}\n")
    assert sorted(os.listdir()) == ["A.npy", "C.npy"]
    np.testing.assert_array_equal(np.load("C.npy"), A)


@pytest.mark.parametrize(
    "program",
    [[COMMAND], [sys.executable, "-m", "dask_gemm_mp"]],
    ids=["script", "module"],
)
def test_ctrl_c_during_the_imports_stops_the_command(monkeypatch, program):
    # This stands in for Dask, so that the signal arrives in the middle of its import.
    Path("dask.py").write_text("import signal\nsignal.raise_signal(signal.SIGINT)\n")
    monkeypatch.setenv("PYTHONPATH", os.getcwd(), prepend=os.pathsep)
    done = subprocess.run(
        [*program, "info", "A.npy"],
        capture_output=True,
        text=True,
        # A shell's background jobs ignore SIGINT, and hand that down.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    assert (done.returncode, done.stderr.splitlines()[-1]) == (-signal.SIGINT, "KeyboardInterrupt")


def test_a_scaling_study_under_mpi():
    options = "--scaling weak --size 64 --chunks 32 --with-c --repeat 1 --json rows.json"
    job = run_mpi([COMMAND, "bench", *MPI, *options.split()])
    assert (job.returncode, job.stderr) == (0, "")
    assert job.stdout.count("Weak scaling of AB + C") == 1
    one, two = json.loads(Path("rows.json").read_text())
    assert (one["workers"], one["size"], two["workers"], two["size"]) == (1, 64, 2, 90)
    assert one["bytes_moved"] == 0 < two["bytes_moved"]
    assert f"transport  mpi, {two['transport_rate']:.3g} GB/s" in job.stdout
    assert 1e-9 < two["error"] < 1e-6


def test_a_study_that_is_killed_leaves_its_results():
    options = "--scaling strong --size 64 --repeat 10000 --json rows.json --plot rates.png"
    with (
        stock_cluster(2, default=False, processes=False) as client,
        subprocess.Popen(
            [COMMAND, "bench", "--scheduler", client.scheduler.address, *options.split()],
            stdout=subprocess.PIPE,
            text=True,
        ) as process,
    ):
        try:
            line = next(x for x in process.stdout if x.startswith("progress") and "2 workers" in x)
        finally:
            process.kill()
    one, two = json.loads(Path("rows.json").read_text())
    assert (one["workers"], two["workers"]) == (1, 2)
    assert f"{two['all_seconds'][0]:.3f} s" in line
    assert Path("rates.png").read_bytes().startswith(b"\x89PNG")


def test_multiply_under_mpi():
    job = run_mpi(
        [COMMAND, "multiply", "A.npy", "A.npy", "-o", "C.npy", "--chunks", "16", *MPI], ranks=3
    )
    assert (job.returncode, job.stderr) == (0, "")
    assert error(np.load("C.npy"), A @ A) < 1e-15
    assert sorted(os.listdir()) == ["A.npy", "C.npy"]


def test_pairs_under_mpi():
    job = run_mpi([COMMAND, "pairs", "A.npy", "--above", "20", "-o", "P.npz", *MPI], ranks=3)
    assert (job.returncode, job.stderr) == (0, "")
    expected = np.where((A @ A.T >= 20) & ~np.eye(len(A), dtype=bool), A @ A.T, 0)
    assert error(scipy.sparse.load_npz("P.npz").toarray(), expected) < 1e-15
    assert sorted(os.listdir()) == ["A.npy", "P.npz"]


@pytest.mark.parametrize(
    ("ranks", "options", "message"),
    [(3, [], "tile (1, 1) is damaged"), (2, ["--tol", "0"], "positive")],
)
def test_a_failure_under_mpi_is_told_once(damaged, ranks, options, message):
    job = run_mpi([COMMAND, "multiply", damaged, "A.npy", "-o", "C.zarr", *options, *MPI], ranks)
    (line,) = job.stderr.splitlines()
    assert job.returncode != 0
    assert message in line
    assert sorted(os.listdir()) == ["A.npy", "A.zarr"]


@pytest.mark.parametrize(
    ("library", "words"),
    [("mpich", "bench --size 8"), ("openmpi", "multiply A.npy A.npy -o C.npy --workers 1")],
)
def test_several_ranks_without_mpi_is_one_error(library, words):
    job = run_mpi([COMMAND, *words.split()], ranks=2, library=library)
    assert job.returncode == 2
    assert job.stderr.count("2 ranks would start its own cluster; add --mpi") == 1
    assert "workers" not in job.stdout
    assert os.listdir() == ["A.npy"]


def test_only_srun_with_several_tasks_and_no_shell_counts_as_several_ranks(monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "4")
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "1")
    ranks.refuse_several_ranks()
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")
    with pytest.raises(ranks.SeveralRanks, match="4 ranks"):
        ranks.refuse_several_ranks()
    monkeypatch.setenv("SLURM_PTY_PORT", "1")
    ranks.refuse_several_ranks()


@pytest.mark.parametrize("threads_per_core", [1, 2])
def test_more_threads_than_cores_get_a_note(threads_per_core):
    options = {"threads_per_worker": len(cores())}
    with stock_cluster(threads_per_core, processes=False, **options) as client:
        note = dict(connect.describe(client)).get("note")
    if threads_per_core == 1:
        assert note is None
    else:
        assert note.startswith(f"{2 * len(cores())} threads of workers share {len(cores())} core")
        assert "50% efficiency" in note
