"""The audit of a product under ``tol``: its result times Ω is compared with what was probed."""

from __future__ import annotations

from collections.abc import Mapping

from dask.task_spec import TaskRef
from dask.typing import Key

from dask_gemm_mp.backend import probes
from dask_gemm_mp.product.schedule.records import Schedule
from dask_gemm_mp.runtime.task import URGENT, Layer, make_task_list
from dask_gemm_mp.tile.maps import tile_bytes
from dask_gemm_mp.tile.placement import BlockId


def add_audit(
    layer: Layer, schedule: Schedule, keys: Mapping[BlockId, Key]
) -> dict[BlockId, TaskRef]:
    """Add the audit of the finished blocks `keys`. Return its verdict for those that must wait.

    If the updates' own checks vouch for every block, the audit only reports the error. Then just
    the smallest block waits, which is enough to keep the audit in the graph.
    """
    tolerance = schedule.choice.tolerance
    if tolerance is None:
        return {}
    owners = schedule.owners
    _, _, scale = tolerance.scales
    parts = []
    for block, source in keys.items():
        key = layer.key("gemm_probe", *block)
        parts.append(
            layer.add(key, owners[block], probes.probe, TaskRef(source), scale, None, round=URGENT)
        )
    sizes = schedule.layout.per_block(tile_bytes(schedule.choice.result, schedule.layout.chunks))
    smallest = min(keys, key=lambda block: sizes[block])
    verdict = layer.add(
        layer.key("gemm_audit", 0),
        owners[smallest],
        probes.audit,
        make_task_list(parts),
        tolerance.exact,
        tolerance.log_alarm,
        tolerance.asked,
    )
    return dict.fromkeys(keys if tolerance.needs_audit else [smallest], verdict)
