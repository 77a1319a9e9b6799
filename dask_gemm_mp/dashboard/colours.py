"""The colours of our tasks in Dask's task stream and progress bars."""

from __future__ import annotations

from collections import Counter

from dask_gemm_mp.backend.methods import METHODS, in_format

#: The tasks that have no one format. Their colours are far from those of the formats, and from
#: the red and black in which Dask draws transfers and failures.
_OTHER_TASKS = {
    "gemm_mixed": "#2E4A1E",
    "gemm_panel": "#8C6D31",
    "gemm_factors": "#3F176B",
    "survey": "#7C46B8",  # It compresses tiles, so it has the colour of compression.
    "gemm_fetch": "#D5C2F0",
    "gemm_gate": "#F2E2C4",
    "gemm_sum": "#555555",
    "gemm_mirror": "#8A8F5A",
    "gemm_probe": "#7A1F3D",
    "gemm_audit": "#F032E6",
    "gemm_result": "#AAF0D1",
    "cholesky_row": "#FF8C69",
    "cholesky_column": "#00757A",
}
#: Each further method in one format is this much as bright as the one before.
_SHADE = 0.6


def task_colours() -> dict[str, str]:
    """A colour for each of our task prefixes. Updates take the colour of their method's format."""
    colours = dict(_OTHER_TASKS)
    earlier: Counter[str] = Counter()
    for method in sorted(METHODS, key=lambda m: (m is not in_format(m.format), -m.code)):
        if method.task_prefix in colours:
            continue
        brightness = _SHADE ** earlier[method.format.name]
        channels = (round(n * brightness) for n in bytes.fromhex(method.format.colour[1:]))
        colours[method.task_prefix] = f"#{bytes(channels).hex().upper()}"
        earlier[method.format.name] += 1
    return colours
