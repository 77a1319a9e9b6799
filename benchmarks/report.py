"""The figures as lines of text, Markdown tables, JSON and plots."""

from __future__ import annotations

import json
import os
import platform
from collections.abc import Sequence
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

from matplotlib.figure import Figure as Canvas
from threadpoolctl import threadpool_info

from benchmarks.harness import Figure

_MET, _MISSED = "#0072B2", "#D55E00"


def line(figure: Figure) -> str:
    text = f"{figure.group:<11}{figure.name:<62}{figure.value:>9.3f}"
    if figure.met is not None:
        target = f">= {figure.at_least}" if figure.at_least else f"<= {figure.at_most}"
        text += f"  {target:<13}{'met' if figure.met else 'MISSED':<7}"
    for label, timing in (("ours", figure.ours), ("peer", figure.peer)):
        if timing is not None:
            text += f"  {label} {timing.seconds:.2f} s, error {timing.error:.1e}"
    return text


def markdown(figures: Sequence[Figure]) -> str:
    """Tables for docs/performance.md, without targets. Each group has its races, then the rest."""
    parts = []
    for group in dict.fromkeys(f.group for f in figures):
        own = [f for f in figures if f.group == group]
        parts.append(f"## {group}")
        for rows in ([_cells(f) for f in own if f.peer], [_cells(f) for f in own if not f.peer]):
            if rows:
                heads = list(dict.fromkeys(head for row in rows for head in row))
                lines = [
                    heads,
                    ["---"] * len(heads),
                    *([r.get(h, "") for h in heads] for r in rows),
                ]
                parts.append("\n".join(f"| {' | '.join(cells)} |" for cells in lines))
    return "\n\n".join(parts) + "\n"


def _cells(figure: Figure) -> dict[str, str]:
    cells = {"Case": figure.name}
    if figure.ours and figure.peer:
        cells["Ours, s"] = f"{figure.ours.seconds:.2f}"
        cells["Peer, s"] = f"{figure.peer.seconds:.2f}"
        cells["Ratio"] = f"{figure.value:.2f}"
    else:
        cells["Value"] = f"{figure.value:,.0f}" if figure.value >= 100 else f"{figure.value:.3g}"
    errors = {"error": figure.ours.error} if figure.ours else {}
    errors |= {name: value for name, value in figure.detail.items() if name.endswith("error")}
    return cells | {name.capitalize(): f"{value:.1e}" for name, value in errors.items()}


def write(figures: Sequence[Figure], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    machine = {
        "platform": platform.platform(),
        "cores": os.cpu_count(),
        "blas": [f"{i['internal_api']} {i['version']}" for i in threadpool_info()],
        **{name: version(name) for name in ("dask", "numpy", "scipy", "dask-gemm-mp")},
    }
    rows = [{**asdict(figure), "met": figure.met} for figure in figures]
    (folder / "results.json").write_text(
        json.dumps({"machine": machine, "figures": rows}, indent=1)
    )
    (folder / "results.md").write_text(markdown(figures), encoding="utf-8")
    for name, draw in (("speed", _speed), ("tolerances", _tolerances)):
        if canvas := draw(figures):
            canvas.savefig(folder / f"{name}.png", dpi=110)


def _speed(figures: Sequence[Figure]) -> Canvas | None:
    rows = [f for f in figures if f.peer and f.at_least]
    if not rows:
        return None
    canvas = Canvas((9, 1 + 0.28 * len(rows)), layout="constrained")
    ax = canvas.subplots()
    names = [f"{f.group}: {f.name}" for f in rows]
    ax.barh(names, [f.value for f in rows], color=[_MET if f.met else _MISSED for f in rows])
    ax.scatter([f.at_least for f in rows], names, marker="|", s=200, color="black", label="target")
    ax.set(xlabel="speed over the peer's")
    ax.invert_yaxis()
    ax.legend()
    return canvas


def _tolerances(figures: Sequence[Figure]) -> Canvas | None:
    rows = [f for f in figures if f.group == "tolerances"]
    if not rows:
        return None
    canvas = Canvas((10, 4), layout="constrained")
    speed, error = canvas.subplots(1, 2, sharex=True)
    for colour, matrix in enumerate(dict.fromkeys(f.detail["matrix"] for f in rows)):
        own = [f for f in rows if f.detail["matrix"] == matrix]
        tols = [f.detail["tol"] for f in own]
        speed.semilogx(tols, [f.value for f in own], f"C{colour}o-", label=matrix)
        error.loglog(tols, [f.ours.error / f.detail["tol"] for f in own if f.ours], f"C{colour}o-")
        plain = [f.detail["plain rule's error"] / f.detail["tol"] for f in own]
        error.loglog(tols, plain, f"C{colour}x:")
    error.axhline(1, color="black")
    speed.set(xlabel="tol", ylabel="speed over NumPy's K @ K.T")
    error.set(xlabel="tol", ylabel="true error / tol", title="Dotted: the plain rule")
    speed.legend(fontsize="small")
    return canvas
