"""How blocks travel between workers, and spill to disk.

Dask sends an object as a header and a list of frames, which are flat buffers of bytes. Blocks
supply their own frames, so GPU workers need neither rmm nor numba.

Unpickling a block or one of our tasks imports the package, which registers these serializers.
"""

from __future__ import annotations

import pickle
import sys
import threading
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from typing import Any

import numpy as np
from distributed.protocol import dask_deserialize, dask_serialize, register_serialization_family
from distributed.protocol.cuda import cuda_deserialize, cuda_serialize

from dask_gemm_mp.tile import Block, devices, frames
from dask_gemm_mp.tile.devices import Array

Header = dict[str, Any]
#: A flat buffer of bytes. Only an array can be on a GPU.
Frame = Array | bytearray | memoryview

#: This family of serializers keeps frames on the GPU, like Dask's family "cuda". It takes only
#: blocks, because anything else would need rmm or numba.
DEVICE_FAMILY = "gemm-mp-device"

#: This is set in a GPU worker's process. Dask does not tell a deserializer whom it works for.
_gpu_worker = threading.Event()


def keep_blocks_on_gpu() -> None:
    """From now on, blocks that left a GPU arrive on this process's, and dask-cuda spills them."""
    _gpu_worker.set()
    # Importing dask-cuda is slow, and it has nothing to spill unless it started this worker.
    if module := sys.modules.get("dask_cuda.is_device_object"):
        module.is_device_object.register(Block, _is_on_gpu)


def _is_on_gpu(block: Block) -> bool:
    return block.device == "gpu"


def pinned_copies(parts: Sequence[Frame]) -> list[Frame]:
    """Return `parts`, with those that are on the GPU copied to pinned host memory."""
    copies = []
    with devices.on_copy_stream():
        for part in parts:
            if devices.device_of(part) == "gpu":
                part = _download_pinned(part)
            copies.append(part)
    return copies


def empty_frame(size: int, from_gpu: bool, *, gpu_aware: bool) -> Frame:
    """Allocate memory to receive a frame in, as near to its block's device as MPI can reach."""
    if from_gpu and size and _gpu_worker.is_set():
        # If that memory is full, ordinary host memory will do.
        with suppress(MemoryError), devices.on_copy_stream():
            if gpu_aware:
                on_gpu: Array = devices.library("gpu").empty(size, np.uint8)
                return on_gpu
            return _allocate_pinned(size)
    return np.empty(size, np.uint8).data


def _download_pinned(part: Any) -> Array:
    """Copy a CuPy array of bytes to pinned host memory."""
    on_host: Array = part.get(out=_allocate_pinned(part.size))
    return on_host


def _allocate_pinned(size: int) -> Array:
    memory = devices.library("gpu").cuda.alloc_pinned_memory(max(size, 1))
    return np.frombuffer(memory, np.uint8, size)


def _pack(block: Block, *, joined: bool) -> tuple[Header, list[Array]]:
    header, parts = frames.pack(block, joined=joined)
    # The header is pickled into one string of bytes, so that msgpack need not walk it tile by tile.
    return {"block": pickle.dumps(header), "device": block.device}, parts


def _unpack(header: Header, parts: Sequence[Array]) -> Block:
    block_header = pickle.loads(header["block"])
    if header["device"] == "gpu" and _gpu_worker.is_set():
        # An error here would fail the whole transfer. On the host a block can wait for its task.
        with suppress(MemoryError), devices.on_copy_stream():
            uploaded = [devices.move(part, "gpu") for part in parts]
            return frames.unpack(block_header, uploaded)
    return frames.unpack(block_header, [devices.move(part, "cpu") for part in parts])


def _to_host_frames(block: Block) -> tuple[Header, list[memoryview]]:
    on_gpu = block.device == "gpu"
    with devices.on_copy_stream() if on_gpu else nullcontext():
        header, parts = _pack(block, joined=on_gpu)
        buffers = [devices.move(part, "cpu").data for part in parts]
    # Over TCP, Dask receives the first frame right behind the message's header, at any address.
    # Tiles would have to be copied from there for BLAS, so a spacer takes that place.
    return header, [memoryview(bytearray(1)), *buffers]


def _from_host_frames(header: Header, buffers: Sequence[Any]) -> Block:
    _spacer, *parts = buffers
    return _unpack(header, [np.frombuffer(part, np.uint8) for part in parts])


def _to_device_frames(block: Block) -> tuple[Header, list[Array]]:
    if block.device != "gpu":
        raise NotImplementedError  # Dask then tries the next family of serializers.
    with devices.on_copy_stream():
        return _pack(block, joined=False)


def _from_device_frames(header: Header, buffers: Sequence[Any]) -> Block:
    """UCX receives into buffers of rmm or numba, even in a process that has no CuPy."""
    if devices.gpu_available():
        devices.use_own_gpu()
        return _unpack(header, [devices.library("gpu").asarray(buffer) for buffer in buffers])
    return _unpack(header, [np.frombuffer(buffer.copy_to_host(), np.uint8) for buffer in buffers])


def _dump_device_block(block: object) -> tuple[Header, list[Array]]:
    if not isinstance(block, Block):
        raise NotImplementedError
    header, parts = _to_device_frames(block)
    # Dask leaves a frame whole if it is marked as not to be compressed.
    header["compression"] = (False,) * len(parts)
    return header, parts


def _load_device_block(header: Header, buffers: Sequence[Any]) -> Block:
    parts = [b if devices.device_of(b) == "gpu" else np.frombuffer(b, np.uint8) for b in buffers]
    return _unpack(header, parts)


register_serialization_family(DEVICE_FAMILY, _dump_device_block, _load_device_block)
dask_serialize.register(Block, _to_host_frames)
dask_deserialize.register(Block, _from_host_frames)
cuda_serialize.register(Block, _to_device_frames)
cuda_deserialize.register(Block, _from_device_frames)
