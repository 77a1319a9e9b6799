"""The names and documents of a store, as docs/storage.md specifies them."""

from __future__ import annotations

import base64
import hashlib
import json
import math
import re
import struct
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dask_gemm_mp.array.labels import UNLABELLED, Labels
from dask_gemm_mp.matrix.sketch import COUNT as SKETCH_COLUMNS
from dask_gemm_mp.matrix.storage_error import ExactSketch, NuggetFacts
from dask_gemm_mp.storage import fs
from dask_gemm_mp.storage.errors import Refusal, blame_file
from dask_gemm_mp.storage.fs import Location
from dask_gemm_mp.storage.permissions import Permissions
from dask_gemm_mp.tile import maps
from dask_gemm_mp.tile.block import Index
from dask_gemm_mp.tile.devices import Floats
from dask_gemm_mp.tile.factored import FACTOR_FORMATS
from dask_gemm_mp.tile.formats import FORMATS, INT8, NAMES, WIDER, Codes, Format
from dask_gemm_mp.tile.table import StorageError, TileTable, factor_bytes

#: The newest layout. Version 2 added factored tiles, and version 3 added int8. All are read.
VERSION = 3
METADATA = "zarr.json"
INCOMPLETE = "the store is incomplete, as its save has not ended; save it again"
_ATTRIBUTE = "dask_gemm_mp"
#: The field of a manifest that says how far the tiles are from the exact values.
_ORIGIN = "meant"
_GENERATION = re.compile(r"g-[0-9a-f]{32}")

#: A written tile's format, scale and checksum. The format may be wider than the map says.
#: The last two fields are those of a `LowRankTile`, and zero for a dense one.
RECORD = np.dtype(
    [
        ("code", np.uint8),
        ("exponent", np.int64),
        ("crc32", np.uint32),
        ("counts", np.int32, len(FACTOR_FORMATS)),
        ("transposed", np.bool_),
    ]
)
Records = NDArray[np.void]
#: Zarr's vlen-bytes codec starts a chunk with its number of items, and an item with its length.
FACTORS_HEADER = struct.Struct("<II")


class Kind(NamedTuple):
    """How a tile is written, which settles its Zarr array and the size of its file.

    Dense tiles have an array for each format and shape. All factored tiles share one.
    """

    format: Format
    shape: tuple[int, int]
    counts: tuple[int, ...] = ()  #: Its factors' columns in each format; empty for a dense tile.

    @classmethod
    def of(cls, record: Any, shape: tuple[int, int]) -> Kind:
        counts = tuple(record["counts"].tolist())
        return cls(FORMATS[record["code"]], shape, counts if any(counts) else ())

    @property
    def name(self) -> str:
        if self.counts:
            return "factors"
        return f"{self.format.name}-{self.shape[0]}x{self.shape[1]}"

    @property
    def nbytes(self) -> int:
        if self.counts:
            return FACTORS_HEADER.size + int(factor_bytes(np.array(self.counts), sum(self.shape)))
        return self.format.itemsize * math.prod(self.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.format.carrier.newbyteorder("<")

    def document(self, numblocks: tuple[int, ...]) -> bytes:
        """The metadata of the Zarr array, which has a chunk for each tile of the matrix."""
        shape = (1, 1) if self.counts else self.shape
        array = {
            "zarr_format": 3,
            "node_type": "array",
            "shape": [*numblocks, *shape],
            "data_type": self.format.carrier.name,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [1, 1, *shape]}},
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
            "fill_value": 0,
            "codecs": [{"name": "bytes", "configuration": {"endian": "little"}}],
        }
        if self.counts:
            codecs = [{"name": "vlen-bytes", "configuration": {}}]
            array |= {"data_type": "bytes", "fill_value": "", "codecs": codecs}
        return json.dumps(array).encode()


def chunk_name(index: Index) -> str:
    return f"c.{index[0]}.{index[1]}.0.0"


def new_generation() -> str:
    return f"g-{uuid.uuid4().hex}"


def is_generation(name: str) -> bool:
    return _GENERATION.fullmatch(name) is not None


def generations(store: Location) -> set[str]:
    return set(filter(is_generation, fs.list_sizes(store)))


def write_group(
    folder: Location,
    attribute: dict[str, Any],
    permissions: Permissions | None = None,
    *,
    exclusive: bool = False,
) -> None:
    group = {"zarr_format": 3, "node_type": "group", "attributes": {_ATTRIBUTE: attribute}}
    document = json.dumps(group, separators=(",", ":")).encode()
    fs.write(folder / METADATA, document, permissions, exclusive=exclusive)
    fs.flush_folder(folder)


def is_store(folder: Location) -> bool:
    """Whether `folder` is a Zarr group that `save` wrote, and not anything else or nothing."""
    if not (folder / METADATA).exists():
        return False
    with blame_file(folder.path):
        node = json.loads(fs.read(folder / METADATA))
        return node.get("node_type") == "group" and _ATTRIBUTE in node.get("attributes", {})


def _read_group(folder: Location) -> Any:
    return json.loads(fs.read(folder / METADATA))["attributes"][_ATTRIBUTE]


def digest(document: Any) -> str:
    """A checksum of a JSON document that depends on neither its spaces nor its keys' order."""
    canonical = json.dumps(document, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(canonical.encode()).hexdigest()


class Head(NamedTuple):
    """The store's top document, which names the current generation. Writing it commits a save."""

    generation: str | None
    sha256: str | None
    version: int

    @classmethod
    def read(cls, store: Location) -> Head:
        with blame_file(store.path):
            found = _read_group(store)
            if found["version"] > VERSION:
                raise Refusal(
                    f"the store has layout version {found['version']}, but this release knows "
                    f"versions up to {VERSION}; upgrade dask-gemm-mp"
                )
            head = cls(found["generation"], found["sha256"], found["version"])
            if head.generation is not None and not is_generation(head.generation):
                raise ValueError(f"{head.generation!r} is not the name of a generation")
            return head

    def write(self, store: Location, *, exclusive: bool) -> None:
        write_group(store, self._asdict(), exclusive=exclusive)


@dataclass(frozen=True, eq=False)
class Manifest:
    """All that a generation holds besides the bytes of its tiles."""

    chunks: maps.Chunks
    dtype: np.dtype[Any]
    codes: Codes
    records: Records
    norms: Floats
    tol: float | None = None
    error: StorageError | None = None
    sketch: ExactSketch | None = None
    nugget: NuggetFacts | None = None
    labels: Labels = UNLABELLED
    named: bool = False
    largest_integer: int | None = None

    @classmethod
    def read(cls, store: Location, head: Head) -> Manifest:
        with blame_file(store.path):
            if head.generation is None:
                raise Refusal(INCOMPLETE)
            if not (store / head.generation / METADATA).exists():
                raise ValueError(f"{head.generation}/{METADATA} is missing")
            document = _read_group(store / head.generation)
            if digest(document) != head.sha256:
                raise ValueError(f"{head.generation}/{METADATA} does not match its checksum")
            return cls._parse(document)

    @classmethod
    def _parse(cls, document: dict[str, Any]) -> Manifest:
        rows, cols = map(tuple, document["chunks"])
        shape = len(rows), len(cols)
        origin = document.get(_ORIGIN, {})
        return cls(
            chunks=(rows, cols),
            dtype=np.dtype(document["dtype"]),
            codes=maps.resolve(document["map"], shape),
            records=_parse_records(document, shape),
            norms=np.array([list(map(float, row)) for row in document["log2_norms"]]),
            tol=float(document["tol"]) if "tol" in document else None,
            error=_parse_error(origin),
            sketch=_parse_sketch(origin),
            nugget=NuggetFacts(*map(float, origin["nugget"])) if "nugget" in origin else None,
            labels=_as_tuples(document.get("labels", UNLABELLED)),
            named=document.get("named", False),
            largest_integer=document.get("largest_integer"),
        )

    @property
    def version(self) -> int:
        """The layout to write. A store without int8 stays open to releases that know version 2."""
        has_int8 = INT8.code in self.codes or INT8.code in self.records["code"]
        return 3 if has_int8 else 2

    @property
    def table(self) -> TileTable:
        counts = self.records["counts"]
        table = TileTable(
            self.chunks,
            self.codes,
            norms=self.norms,
            tol=self.tol,
            factors=counts.copy() if counts.any() else None,
            named=self.named,
            largest_integer=self.largest_integer,
            error=self.error,
        )
        return table.with_widest(WIDER[self.codes, self.records["code"]])

    def document(self) -> dict[str, Any]:
        """The manifest as JSON.

        Floats are text, as JSON has no infinity, and the digest must not depend on rounding.
        """
        document: dict[str, Any] = {
            "shape": list(map(sum, self.chunks)),
            "chunks": list(map(list, self.chunks)),
            "dtype": self.dtype.name,
            "map": NAMES[self.codes].tolist(),
            "formats": NAMES[self.records["code"]].tolist(),
            "exponents": self.records["exponent"].tolist(),
            "crc32": self.records["crc32"].tolist(),
            "log2_norms": [list(map(repr, row)) for row in self.norms.tolist()],
            "factors": self.records["counts"].tolist(),
            "transposed": self.records["transposed"].tolist(),
        }
        if self.tol is not None:
            document["tol"] = repr(self.tol)
        if self.named:
            document["named"] = True
        if self.largest_integer is not None:
            document["largest_integer"] = self.largest_integer
        if self.error is not None:
            document[_ORIGIN] = self._origin_document(self.error)
        if self.labels != UNLABELLED:
            document["labels"] = self.labels
        return document

    def _origin_document(self, error: StorageError) -> dict[str, Any]:
        document: dict[str, Any] = {
            "error": repr(float(error.absolute)),
            "relative": repr(float(error.relative)),
        }
        if self.nugget is not None:
            document["nugget"] = [repr(float(x)) for x in self.nugget]
        if self.sketch is not None:
            columns = np.column_stack(self.sketch).astype("<f8")
            document["probes"] = base64.b64encode(columns.tobytes()).decode()
        return document

    def files(self) -> Iterator[tuple[Index, Kind]]:
        """The tiles that have bytes, and so a file."""
        for i, j in np.ndindex(self.records.shape):
            kind = Kind.of(self.records[i, j], (self.chunks[0][i], self.chunks[1][j]))
            if kind.nbytes:
                yield (i, j), kind

    def arrays(self) -> dict[str, Kind]:
        """The name of each Zarr array, with the kind of one of its tiles."""
        return {kind.name: kind for _, kind in self.files()}


def _as_tuples(labels: Any) -> Any:
    """JSON turns tuples into lists, which cannot be labels."""
    return tuple(map(_as_tuples, labels)) if isinstance(labels, list) else labels


def _parse_records(document: dict[str, Any], shape: tuple[int, int]) -> Records:
    records = np.zeros(shape, RECORD)
    records["code"] = maps.resolve(document["formats"], shape)
    records["exponent"] = document["exponents"]
    records["crc32"] = document["crc32"]
    if "factors" in document:  # Version 1 has none.
        records["counts"] = document["factors"]
        records["transposed"] = document["transposed"]
    return records


def _parse_error(origin: dict[str, Any]) -> StorageError | None:
    if not origin:
        return None
    return StorageError(float(origin["error"]), float(origin["relative"]))


def _parse_sketch(origin: dict[str, Any]) -> ExactSketch | None:
    if "probes" not in origin:
        return None
    values = np.frombuffer(base64.b64decode(origin["probes"]), "<f8")
    columns = values.reshape(-1, 2 + SKETCH_COLUMNS).astype(np.float64)
    return ExactSketch(rows=columns[:, 0], cols=columns[:, 1], product=columns[:, 2:])
