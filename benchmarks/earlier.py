"""The low-rank cases against an earlier commit of this repository, which git must have.

Each side has its own process and cluster. They take turns, and one is idle while the other runs.
"""

from __future__ import annotations

import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks import low_rank_cases
from benchmarks.harness import Figure, Timing, speed

COMMIT = "f528bef"
TARGETS = dict(zip(low_rank_cases.CASES, (2.0, 1.6, 1.4, 1.5), strict=True))
_ROOT = Path(__file__).parents[1]


def _start(package_folder: str | Path) -> subprocess.Popen[str]:
    return subprocess.Popen(
        [sys.executable, "-P", low_rank_cases.__file__],
        env={**os.environ, "PYTHONPATH": str(package_folder)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def _run_once(side: subprocess.Popen[str], case: str, kernel: str, timing: Timing) -> None:
    assert side.stdin is not None
    assert side.stdout is not None
    print(json.dumps([case, kernel]), file=side.stdin, flush=True)
    seconds, timing.error = json.loads(side.stdout.readline())
    timing.all_seconds.append(seconds)
    timing.seconds = min(timing.all_seconds)


def low_rank(repeat: int) -> Iterator[Figure]:
    """A fit runs once. Its error is by how much its log-likelihood is below the other side's."""
    archive = subprocess.check_output(["git", "archive", COMMIT, "dask_gemm_mp"], cwd=_ROOT)
    with tempfile.TemporaryDirectory() as folder, tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        tar.extractall(folder)
        with _start(_ROOT) as now, _start(folder) as then:
            for case, target in TARGETS.items():
                is_fit = "fit" in case
                for kernel in low_rank_cases.KERNELS:
                    ours, peer = (Timing(0.0, 0.0, 0, [], {}) for _ in range(2))
                    for _ in range(1 if is_fit else repeat):
                        _run_once(now, case, kernel, ours)
                        _run_once(then, case, kernel, peer)
                    if is_fit:
                        best = min(ours.error, peer.error)
                        ours.error -= best
                        peer.error -= best
                    yield speed(
                        "earlier", f"{case}, {kernel}, against {COMMIT}", ours, peer, target
                    )
