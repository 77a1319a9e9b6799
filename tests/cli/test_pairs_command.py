"""``dask-gemm-mp pairs`` in this process, on the shared cluster."""

import csv
import errno
import json
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from click.testing import CliRunner
from numpy.testing import assert_allclose, assert_array_equal

import dask_gemm_mp as mp
from dask_gemm_mp.cli import connect, main, pairs_file
from support import normal

X, Y = normal(40, 12, seed=1), normal(25, 12, seed=2)


@pytest.fixture(autouse=True)
def _inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("X", X)
    np.save("Y", Y)


def run(line):
    return CliRunner().invoke(main, ["pairs", *line.split()], catch_exceptions=False)


@pytest.fixture
def on_cluster(client):
    return lambda line: run(f"{line} --scheduler {client.scheduler.address}")


def succeed(result):
    assert (result.exit_code, result.stderr) == (0, "")
    return result.stdout


def assert_refused(result, message):
    assert result.exit_code != 0
    (line,) = result.stderr.splitlines()
    assert message in line


def read_csv(path):
    with open(path, encoding="utf-8", newline="") as stream:
        return list(csv.DictReader(stream))


def files():
    return {path: path.read_bytes() for path in Path().iterdir()}


def test_strong_correlations_go_to_a_sparse_file(on_cluster):
    line = "X.npy --metric correlation --above 0.6 --absolute -o P.npz --json run.json --chunks 16"
    printed = succeed(on_cluster(line))
    expected = np.corrcoef(X) - np.eye(40)
    expected[abs(expected) < 0.6] = 0
    found = scipy.sparse.load_npz("P.npz")
    assert_allclose(found.toarray(), expected, atol=1e-14)
    assert found.min() < 0
    assert f"P.npz: {found.nnz} pairs of 40 x 40, float64" in printed
    facts = json.loads(Path("run.json").read_text())
    assert facts.pop("seconds") > 0
    options = {"metric": "correlation", "above": 0.6, "top": None, "absolute": True}
    assert facts == {**options, "pairs": found.nnz, "shape": [40, 40], "dtype": "float64"}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_csv_has_the_same_bits_as_the_sparse_file(on_cluster, monkeypatch, dtype):
    monkeypatch.setattr(pairs_file, "_LINES_AT_ONCE", 7)
    np.save("X", X.astype(dtype))
    mp.save("Yt.zarr", Y.T.astype(dtype))
    for output in ("P.npz", "P.CSV"):
        succeed(on_cluster(f"X.npy Yt.zarr --transpose-y --top 3 -o {output}"))
    found = scipy.sparse.load_npz("P.npz").tocoo()
    assert_array_equal(found.col.reshape(40, 3), np.sort(np.argsort(X @ Y.T)[:, -3:]))
    assert Path("P.CSV").read_text().startswith("row,column,value\n")
    assert_array_equal(
        np.loadtxt("P.CSV", delimiter=",", skiprows=1).T, [*found.coords, found.data]
    )


def test_a_csv_keeps_a_value_of_zero_and_may_have_no_pair(on_cluster):
    np.save("I", np.eye(2, dtype=np.int8))
    succeed(on_cluster("I.npy --above 0 -o zeros.csv"))
    assert Path("zeros.csv").read_text() == "row,column,value\n0,1,0.0\n1,0,0.0\n"
    succeed(on_cluster("I.npy --above 1 -o none.csv"))
    assert Path("none.csv").read_text() == "row,column,value\n"


def test_labels_go_beside_the_positions_and_stay_text(on_cluster):
    names = ["gold", 'a "b", c', "=1+1", "@x", "-x", "+x", "-1.5", "007", "gold", "żółć"]
    pd.DataFrame(X[:10].T, columns=names).to_csv("X.csv", index=False)
    succeed(on_cluster("X.csv --header --no-index --transpose-x --top 1 -o P.csv"))
    cells = [f"'{name}" if 2 <= n <= 5 else name for n, name in enumerate(names)]
    lines = read_csv("P.csv")
    assert [line["row_label"] for line in lines] == cells
    assert [line["column_label"] for line in lines] == [cells[int(x["column"])] for x in lines]


def test_two_tables_are_matched_by_the_names_of_their_columns(on_cluster):
    columns = list("abcdefghijkl")
    pd.DataFrame(X, columns=columns).to_csv("X.csv")
    items = pd.DataFrame(Y, [f"item{n}" for n in range(25)], columns)
    items[columns[::-1]].to_csv("Y.csv")
    succeed(on_cluster("X.csv Y.csv --top 1 -o P.csv"))
    lines = read_csv("P.csv")
    assert list(lines[0]) == ["row", "column", "value", "column_label"]
    assert [line["column_label"] for line in lines] == list(items.index[(X @ Y.T).argmax(1)])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("X.npy -o P.npz", "--above, --top or both"),
        ("X.npy --top 0 -o P.npz", "--top"),
        ("X.npy --above nan -o P.npz", "not a finite number"),
        ("X.npy --top 1 -o P.npy", "end its name in .npz or .csv"),
        ("X.npy --top 1 -o old.csv", "old.csv exists; pass --overwrite"),
        ("X.npy --top 1 -o P.npz --json old.csv", "old.csv exists; pass --overwrite"),
        ("X.npy --top 1 -o P.npz --json P.npz", "also uses"),
        ("old.csv --top 1 -o old.csv --overwrite", "also uses"),
        ("X.npy --top 1 -o absent/P.npz", "there is no folder"),
        ("absent.npy --top 1 -o P.npz", "absent.npy"),
        ("X.npy --transpose-y --top 1 -o P.npz", "needs a second file"),
        ("X.npy Y.npy --transpose-y --top 1 -o P.npz", "lengths 12 and 25 differ"),
    ],
)
def test_bad_input_starts_no_cluster(monkeypatch, line, message):
    monkeypatch.setattr(connect, "cluster", lambda *_, **__: pytest.fail("a cluster started"))
    Path("old.csv").write_text("1,2\n3,4\n")
    before = files()
    assert_refused(run(line), message)
    assert files() == before


def test_a_failure_is_one_line_and_leaves_the_old_output(on_cluster, monkeypatch):
    def fill_disk(stream, *_, **__):
        stream.write(b"PK")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    Path("P.npz").write_text("old")
    np.save("flat", np.vstack([X, np.ones(12)]))
    before = files()
    line = "--metric correlation --top 1 -o P.npz --overwrite"
    assert_refused(on_cluster(f"flat.npy {line}"), "Row 40 of X has no variance")
    with monkeypatch.context() as patch:
        patch.setattr(scipy.sparse, "save_npz", fill_disk)
        assert_refused(on_cluster(f"X.npy {line}"), "P.npz: No space left")
    assert files() == before
    succeed(on_cluster(f"X.npy {line}"))
    assert scipy.sparse.load_npz("P.npz").nnz == 40


def test_a_threshold_that_keeps_too_much_is_refused_in_one_line(on_cluster):
    np.save("tall", np.ones((10**6, 1), np.float32))
    assert_refused(on_cluster("tall.npy --above 0 -o P.npz"), "the memory has room for")
    assert not Path("P.npz").exists()
