"""One saved version of a matrix: the tiles that workers write and read, and their lazy matrix."""

from __future__ import annotations

import math
import socket
import zlib
from dataclasses import dataclass, field, replace

import numpy as np
from dask.tokenize import tokenize

from dask_gemm_mp.backend.probes import tile_norms
from dask_gemm_mp.lowrank.tile import LowRankTile
from dask_gemm_mp.matrix.lazy import Blueprint, LazyMatrix
from dask_gemm_mp.matrix.recipes import Recipe
from dask_gemm_mp.runtime.workers import find_workers
from dask_gemm_mp.storage import fs
from dask_gemm_mp.storage.fs import Location
from dask_gemm_mp.storage.manifest import (
    FACTORS_HEADER,
    METADATA,
    RECORD,
    Head,
    Kind,
    Manifest,
    Records,
    chunk_name,
)
from dask_gemm_mp.storage.permissions import TreePermissions
from dask_gemm_mp.tile import Block, DenseTile, Region, Tile, devices, parallel
from dask_gemm_mp.tile.block import Index
from dask_gemm_mp.tile.devices import Floats
from dask_gemm_mp.tile.factored import FACTOR_FORMATS
from dask_gemm_mp.tile.formats import ZERO


def unseen(path: str) -> FileNotFoundError:
    """The error of a worker that does not find what the client has just made or opened."""
    return FileNotFoundError(
        f"the worker on {socket.gethostname()} cannot see {path}; use a path on a file system "
        "that the client and all workers share"
    )


@dataclass(frozen=True)
class Generation:
    """The folder that one save writes. Its name is new, so a tile's file never changes."""

    store: Location
    name: str
    permissions: TreePermissions = field(default_factory=TreePermissions)

    @property
    def folder(self) -> Location:
        return self.store / self.name

    def write_block(self, block: Block) -> tuple[Records, Floats]:
        """Write a block's tiles, and return their records and norms."""
        if not self.is_open():
            raise unseen(self.store.path)
        records = np.zeros(block.region.numblocks, RECORD)
        for at, index in block.region:
            if tile := block.tiles.get(index):
                self._write_tile(index, tile, records[at])
        if not self.is_open():
            # The save has failed meanwhile. An object store accepts late writes, so remove ours.
            fs.remove_tree(self.folder)
        return records, tile_norms(block)

    def is_open(self) -> bool:
        """Whether tiles may be written. A save that fails removes the metadata first."""
        return (self.folder / METADATA).exists()

    def _write_tile(self, index: Index, tile: Tile, record: np.void) -> None:
        """Write a tile's file, and fill in its record."""
        record["code"] = tile.format.code
        record["exponent"] = tile.exponent
        record["counts"] = tile.counts
        if isinstance(tile, LowRankTile):
            record["transposed"] = tile.transposed
        kind = Kind.of(record, tile.shape)
        if kind.nbytes:
            data = _encode(tile.on("cpu"), kind)
            fs.make_folder(self.folder / kind.name, self.permissions.folders)
            fs.write(self.folder / kind.name / chunk_name(index), data, self.permissions.files)
            record["crc32"] = zlib.crc32(data)

    def read_block(self, region: Region, records: Records) -> Block:
        def read(at: Index, index: Index) -> Tile:
            kind = Kind.of(records[at], region.tile_shape(at))
            data = self._read_tile(index, kind, records[at]["crc32"])
            return _decode(data, kind, records[at]).on(devices.current.get())

        factored = records["counts"].sum(-1) > 0
        dense_codes = np.where(factored, np.uint8(ZERO.code), records["code"])
        with parallel.on_host_cores(math.prod(region.shape)):
            dense = Block.build(region, dense_codes, lambda at, index: read(at, index).dense())
        factors = {index: read(at, index) for at, index in region if factored[at]}
        return replace(dense.with_extents(), tiles={**dense.tiles, **factors})

    def _read_tile(self, index: Index, kind: Kind, checksum: int) -> bytes:
        if not kind.nbytes:
            return b""
        try:
            data = fs.read(self.folder / kind.name / chunk_name(index))
        except FileNotFoundError:
            raise self._explain_missing(index, kind) from None
        self._check_size(index, kind, len(data))
        if zlib.crc32(data) != checksum:
            raise self._tile_error(index, kind, "is damaged: it does not match its checksum")
        return data

    def _explain_missing(self, index: Index, kind: Kind) -> Exception:
        if not (self.store / METADATA).exists():
            return FileNotFoundError(f"the store has been removed, or {unseen(self.store.path)}")
        if Head.read(self.store).generation != self.name:
            return ValueError(
                f"{self.store.path}: the store has been replaced since it was loaded; load it again"
            )
        return self._tile_error(index, kind, "is missing")

    def check_complete(self, manifest: Manifest) -> None:
        """Check from listings alone that every tile is there, at its full size."""
        found = {name: fs.list_sizes(self.folder / name) for name in manifest.arrays()}
        for index, kind in manifest.files():
            if chunk_name(index) not in found[kind.name]:
                raise self._tile_error(index, kind, "is missing")
            self._check_size(index, kind, found[kind.name][chunk_name(index)])

    def _check_size(self, index: Index, kind: Kind, size: int | None) -> None:
        if size not in (None, kind.nbytes):  # Some servers list no sizes.
            raise self._tile_error(
                index, kind, f"is damaged: it has {size} bytes, not {kind.nbytes}"
            )

    def _tile_error(self, index: Index, kind: Kind, fault: str) -> ValueError:
        return ValueError(
            f"{self.store.path}: tile {index} {fault} "
            f"({self.name}/{kind.name}/{chunk_name(index)}); copy or save the store again"
        )

    def remove(self) -> None:
        fs.remove_file(self.folder / METADATA)  # First, as it tells writers to stop.
        fs.remove_tree(self.folder)


@dataclass(frozen=True, eq=False)
class Store:
    """The generation that was a store's matrix when it was opened."""

    generation: Generation
    manifest: Manifest

    @classmethod
    def open(cls, location: Location) -> Store:
        head = Head.read(location)
        return cls(Generation(location, str(head.generation)), Manifest.read(location, head))

    @property
    def shape(self) -> tuple[int, int]:
        return sum(self.manifest.chunks[0]), sum(self.manifest.chunks[1])

    @property
    def token(self) -> str:
        return tokenize(self.generation.folder.path)

    def matrix(self) -> LazyMatrix:
        """The lazy matrix, on the workers that there are now."""
        manifest = self.manifest
        read = self.generation.read_block
        recipe = Recipe(lambda region, _: (read, region, region.select(manifest.records)))
        table = manifest.table
        workers = find_workers()
        blueprint = Blueprint(table, manifest.dtype, workers.layout(table.chunks), workers)
        matrix = blueprint.from_recipe("load", self.token, recipe)
        return replace(matrix, sketch=manifest.sketch, nugget=manifest.nugget)


def _encode(tile: Tile, kind: Kind) -> bytes | memoryview:
    """The file of a tile that is on the host: its entries, or its weights and then its factors."""
    if isinstance(tile, DenseTile):
        [entries] = tile.buffers
        return np.ascontiguousarray(entries, kind.dtype).data.cast("B")
    assert isinstance(tile, LowRankTile)
    header = FACTORS_HEADER.pack(1, kind.nbytes - FACTORS_HEADER.size)
    parts = tile.weights, *(rows for _, rows in tile.stored_rows())
    return b"".join([header, *(x.astype(x.dtype.newbyteorder("<")).tobytes() for x in parts)])


def _decode(data: bytes, kind: Kind, record: np.void) -> Tile:
    """The tile in a file that `_encode` wrote."""
    exponent = int(record["exponent"])
    transposed = bool(record["transposed"])
    if not kind.counts:
        entries = np.frombuffer(data, kind.dtype).astype(kind.format.carrier, copy=False)
        return DenseTile(entries.reshape(kind.shape), kind.format, exponent)
    weights = np.frombuffer(data, "<f8", sum(kind.counts), FACTORS_HEADER.size).astype(np.float64)
    start = FACTORS_HEADER.size + weights.nbytes
    parts = []
    for fmt, count in zip(FACTOR_FORMATS, kind.counts, strict=True):
        rows = np.frombuffer(data, fmt.carrier.newbyteorder("<"), count * sum(kind.shape), start)
        parts.append(rows.astype(fmt.carrier, copy=False).view(np.uint8))
        start += rows.nbytes
    sides = kind.shape[::-1] if transposed else kind.shape
    return LowRankTile(np.concatenate(parts), weights, kind.counts, sides, exponent, transposed)
