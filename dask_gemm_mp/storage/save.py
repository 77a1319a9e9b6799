"""`save`: write a new generation, commit it with one write, and then remove the old one.

Without `overwrite`, that write is an exclusive create, so only one of several saves commits.

Object stores have no locks, so saves agree on what to remove by two empty files in a generation's
folder. Its save writes `_COMMITTING`, and then commits only if `_PENDING` is still there. Any other
save removes `_PENDING`, and then removes the generation only if `_COMMITTING` is not there. As each
writes before it looks, a generation is never both committed and removed as unfinished.
"""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dask_gemm_mp.array.inputs import array_like, to_matrix
from dask_gemm_mp.array.mixed import MixedArray
from dask_gemm_mp.matrix import blockwise
from dask_gemm_mp.matrix.lazy import LazyMatrix
from dask_gemm_mp.matrix.storage_error import error_of
from dask_gemm_mp.storage import fs
from dask_gemm_mp.storage.atomic import is_draft
from dask_gemm_mp.storage.fs import Location, locate
from dask_gemm_mp.storage.manifest import (
    METADATA,
    RECORD,
    Head,
    Manifest,
    digest,
    generations,
    is_generation,
    is_store,
    new_generation,
    write_group,
)
from dask_gemm_mp.storage.npy_output import NpyOutput
from dask_gemm_mp.storage.permissions import TreePermissions
from dask_gemm_mp.storage.save_checks import check_extension, check_unlabelled, storable_labels
from dask_gemm_mp.storage.store import Generation, Store

_PENDING = "pending"
_COMMITTING = "committing"


def save(
    path: str | os.PathLike[str],
    array: Any,
    *,
    overwrite: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> None:
    """Compute a matrix and write it to a store, with every bit, scale, factor and tile norm.

    Each block is written by its owner as soon as it is made, so a lazy matrix need not fit in
    memory. A save that fails changes nothing.

    Parameters
    ----------
    path
        A local path or an fsspec URL, which every worker must see. A local path that ends in
        ``.npy`` gets a NumPy file of the values instead, unless it is a folder already.
    array
        A `MixedArray`, or anything that `asarray` takes.
    overwrite
        Replace a store or .npy file that is there. `array` may have been loaded from it. Anything
        else is never replaced. The new local files get the permissions of the old.
    storage_options
        Passed to the URL's file system.

    Raises
    ------
    FileExistsError
        If `path` is taken, or another save replaces the store during this one.
    ValueError
        If `array` is a labelled DataArray or DataFrame, which would not load as one, or `path` is
        named as a file of another format, such as ``.nc``.

    Examples
    --------
    >>> import tempfile
    >>> A = mp.standard_normal((8, 8), chunks=4, precision="50D:50H")
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     mp.save(f"{folder}/A.zarr", A)
    ...     mp.load(f"{folder}/A.zarr")
    MixedArray<shape=(8, 8), dtype=float64, chunksize=(4, 4), precision=50D:50H>
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"save takes the path first and then the array, not {type(path).__name__}")
    location = locate(os.fspath(path), storage_options)
    check_extension(location)
    check_unlabelled(array)
    output: StoreOutput | NpyOutput = StoreOutput(location, overwrite)
    if location.path.lower().endswith(".npy") and not location.is_directory():
        output = NpyOutput(location, overwrite)
        fs.make_folder(locate(os.path.dirname(location.path), None), parents=True)
    with output.stage(array):
        pass


@dataclass(frozen=True)
class StoreOutput:
    """A store that is to be written."""

    location: Location
    overwrite: bool = False
    #: How error messages spell `overwrite`, which is a flag on the command line.
    remedy: str = "overwrite=True"

    def check(self) -> None:
        """Raise unless the path is free, an empty folder, or a store that may be replaced."""
        location = self.location
        if not location.exists():
            return
        # This comes first, since another save may be making the folder a store just now.
        is_free = location.is_directory() and _is_free(location)
        if is_store(location):
            if not self.overwrite:
                raise self._exists_error()
            Head.read(location)  # This refuses a layout that is newer than ours.
        elif not is_free:
            raise FileExistsError(
                f"{location.path} exists and is not a dask_gemm_mp store, so it is never "
                "replaced; remove it or choose another path"
            )

    def _exists_error(self) -> FileExistsError:
        return FileExistsError(
            f"the store {self.location.path} exists; pass {self.remedy} to replace it"
        )

    @contextmanager
    def stage(self, array: Any, watch: blockwise.Watch | None = None) -> Iterator[MixedArray]:
        """Write `array` and yield it as written. It becomes the store if the block succeeds."""
        matrix = to_matrix(array_like(array)).on_all_workers()
        location = self.location
        labels = storable_labels(array)
        self.check()
        existed = location.exists()
        earlier = generations(location)
        generation = Generation(location, new_generation(), _read_permissions(location))
        try:
            _begin(generation)
            try:
                write_group(generation.folder, {}, generation.permissions.files)
                manifest = replace(_write_tiles(generation, matrix, watch), labels=labels)
                head = _finish(generation, manifest)
                yield MixedArray(Store(generation, manifest).matrix())
                replaced = self._commit(generation, head)
            except (FileNotFoundError, ValueError):
                _require_pending(generation)  # Another save may have removed our files.
                raise
        except BaseException:
            with suppress(Exception):  # The first error is the one to report.
                _abandon(generation, existed)
            raise
        _remove_old_generations(generation, earlier, replaced)

    def _commit(self, generation: Generation, head: Head) -> str | None:
        """Make `generation` the store's matrix, and return the name of the one that was."""
        self.check()  # Another save may have ended since ours began.
        fs.write(generation.folder / _COMMITTING, b"")
        _require_pending(generation)
        replaced = _read_current(self.location) if self.overwrite else None
        try:
            head.write(self.location, exclusive=not self.overwrite)
        except FileExistsError:
            raise self._exists_error() from None
        return replaced


def _is_empty(folder: Location) -> bool:
    """Whether a folder holds nothing but files that are still being written."""
    return all(map(is_draft, fs.list_sizes(folder)))


def _is_free(folder: Location) -> bool:
    """Whether a folder is empty, or a store whose first save has not ended."""
    names = fs.list_sizes(folder)
    if METADATA in names:
        return False
    return all(map(is_draft, names)) or any(map(is_generation, names))


def _read_current(store: Location) -> str | None:
    """The name of the generation that is the store's matrix, if there is one yet."""
    # The file is empty while another save claims its name on a file system without hard links.
    info = (store / METADATA).info()
    if info is None or info["size"] == 0:
        return None
    return Head.read(store).generation


def _read_permissions(store: Location) -> TreePermissions:
    """The permissions of the matrix that is to be replaced, which the new files get."""
    if not store.is_local or (current := _read_current(store)) is None:
        return TreePermissions()
    top = (store / METADATA).path
    try:
        return TreePermissions.read((store / current).path, top)
    except FileNotFoundError:  # The generation is lost, or another save has just replaced it.
        return TreePermissions.read(store.path, top)


def _begin(generation: Generation) -> None:
    """Make the generation's folder, and mark it as that of a save in progress."""
    fs.make_folder(generation.store, parents=True)
    fs.make_folder(generation.folder, generation.permissions.folders)
    fs.write(generation.folder / _PENDING, b"")


def _write_tiles(
    generation: Generation, matrix: LazyMatrix, watch: blockwise.Watch | None
) -> Manifest:
    table = matrix.table
    records = np.zeros(table.codes.shape, RECORD)
    norms = np.zeros(table.codes.shape)
    blocks = blockwise.map_blocks(matrix, "write", generation.write_block, watch=watch)
    for block, written in blocks.items():
        tiles = matrix.layout.tiles_of(block)
        records[tiles], norms[tiles] = written
    return Manifest(
        chunks=matrix.chunks,
        dtype=matrix.dtype,
        codes=table.codes if table.is_settled else records["code"],
        records=records,
        # Known norms are kept to the last bit, so that a loaded matrix gets the same plans.
        norms=norms if table.norms is None else table.norms,
        tol=table.tol,
        # A tol implies a default error. Without one, only the graph may know of a loss.
        error=table.error if table.tol else error_of(matrix),
        sketch=matrix.sketch,
        nugget=matrix.nugget,
        named=table.named,
        largest_integer=table.largest_integer,
    )


def _finish(generation: Generation, manifest: Manifest) -> Head:
    """Check the tiles, write their metadata, and return the head that would commit them."""
    _require_pending(generation)
    generation.check_complete(manifest)
    permissions = generation.permissions.files
    for name, kind in manifest.arrays().items():
        folder = generation.folder / name
        fs.write(folder / METADATA, kind.document(manifest.codes.shape), permissions)
        fs.flush_folder(folder)
    document = manifest.document()
    write_group(generation.folder, document, permissions)
    return Head(generation.name, digest(document), manifest.version)


def _require_pending(generation: Generation) -> None:
    if not (generation.folder / _PENDING).exists():
        raise FileExistsError(
            f"{generation.store.path} was replaced by another save, or removed, during this save; "
            "save again"
        ) from None


def _remove_marks(generation: Generation) -> None:
    fs.remove_file(generation.folder / _PENDING)
    fs.remove_file(generation.folder / _COMMITTING)


def _abandon(generation: Generation, existed: bool) -> None:
    """Remove what a failed save wrote, and the store's folder unless it `existed` before."""
    store = generation.store
    # An interrupt can arrive just after the commit, so ask the store whether it was committed.
    if _read_current(store) == generation.name:
        _remove_marks(generation)
    else:
        generation.remove()
    if not existed:
        fs.remove_if_empty(store)


def _remove_old_generations(ours: Generation, earlier: set[str], replaced: str | None) -> None:
    """Remove the generation that was replaced, and those of killed or overtaken saves."""
    store = ours.store
    try:
        _remove_marks(ours)
        # A save commits only once, so these can never become the store's matrix after now.
        ended = {ours.name}
        if replaced is not None:
            ended.add(replaced)
        for name in earlier - ended:
            if _is_empty(store / name):
                continue  # Its save has yet to write `_PENDING`, and so cannot be stopped.
            fs.remove_file(store / name / _PENDING)
            if not (store / name / _COMMITTING).exists():
                ended.add(name)
        for name in ended - {Head.read(store).generation}:
            Generation(store, name).remove()
    except OSError as error:
        message = f"{store.path} is saved, but its old tiles could not be removed: {error}"
        warnings.warn(message, stacklevel=4)
