"""Credentials in URLs reach neither the terminal nor a report."""

import sys

import fsspec
import numpy as np
import pytest
from click.testing import CliRunner

from dask_gemm_mp.cli import main
from dask_gemm_mp.cli.masking import mask_credentials
from support import stock_cluster


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ("sftp://me:secret@host/A.npy", "sftp://***@host/A.npy"),
        ("https://token@host:8443/A.npy", "https://***@host:8443/A.npy"),
        ("ftp://me@home:p@ss@host/A.npy", "ftp://***@host/A.npy"),
        ("s3://key:se/cr+et@bucket/A.npy", "s3://***@bucket/A.npy"),
        ("ftp://me:a?b#c@host/A.npy", "ftp://***@host/A.npy"),
        ("https://host/A.npy?X-Amz-Signature=1f&b=2", "https://host/A.npy?***"),
        ("https://host:1/A.npy?by=me@home&sig=1f", "https://host:1/A.npy?***"),
        ("--c=zip://A::https://me:secret@host/a?sig=1", "--c=zip://A::https://***@host/a?***"),
        ("'https://host/A.npy?sig=1f': not found", "'https://host/A.npy?***': not found"),
        ("tcp://127.0.0.1:8786", "tcp://127.0.0.1:8786"),
        ("https://host:80/run@2/A.npy", "https://host:80/run@2/A.npy"),
        ("what?/me:you@A.npy", "what?/me:you@A.npy"),
    ],
)
def test_only_credentials_are_masked(given, shown):
    assert mask_credentials(given) == shown


@pytest.fixture
def url():
    url = "memory://me:hush-hush@host/A.npy?sig=hush-hush"
    with fsspec.open(url, "wb") as file:
        np.save(file, np.eye(4))
    yield url
    fsspec.filesystem("memory").rm_file(url)


@pytest.mark.parametrize(("name", "status"), [("A.npy", 0), ("absent.npy", 1)])
def test_results_and_errors_name_the_url_without_them(url, name, status):
    result = CliRunner().invoke(main, ["info", url.replace("A.npy", name)])
    assert result.exit_code == status, result.output
    assert f"memory://***@host/{name}?***" in result.output
    assert "hush" not in result.output


def test_neither_a_report_nor_a_store_has_them(url, tmp_path, monkeypatch):
    report = tmp_path / "report.html"
    with stock_cluster(1, processes=False) as client:
        words = ["multiply", url, url, "-o", str(tmp_path / "C.zarr"), "--report", str(report)]
        words += ["--scheduler", client.scheduler.address]
        monkeypatch.setattr(sys, "argv", ["dask-gemm-mp", *words])
        result = CliRunner().invoke(main, words)
    assert result.exit_code == 0, result.output
    assert "***@host/A.npy?***" in report.read_text()
    assert "hush-hush" not in result.output
    for path in filter(lambda path: path.is_file(), tmp_path.rglob("*")):
        assert b"hush-hush" not in path.read_bytes(), path
