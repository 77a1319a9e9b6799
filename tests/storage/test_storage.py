import errno
import itertools
import json
import os
import shutil
import subprocess
import sys
import threading
import uuid
import zipfile
from pathlib import Path

import dask
import fsspec
import ml_dtypes
import numpy as np
import pytest
import zarr
from dask.base import tokenize

import dask_gemm_mp as mp
from dask_gemm_mp.storage import fs
from dask_gemm_mp.storage.atomic import replace_atomically
from dask_gemm_mp.storage.fs import locate
from dask_gemm_mp.storage.manifest import Head
from dask_gemm_mp.storage.save import StoreOutput
from dask_gemm_mp.storage.store import Generation
from dask_gemm_mp.tile import Block
from support import ALL_SIX, error, normal
from support.spies import uncopied

DATA = Path(__file__).parents[1] / "data"


@pytest.fixture(params=["local", "memory"])
def anywhere(request, tmp_path):
    """A free path on disk, or on a file system without rename."""
    if request.param == "local":
        yield str(tmp_path / "a [1].zarr")
        return
    root = f"/{uuid.uuid4().hex}"
    yield f"memory://{root}/run[1]/a.zarr"
    if fsspec.filesystem("memory").exists(root):
        fsspec.filesystem("memory").rm(root, recursive=True)


def contents(path):
    filesystem, root = fsspec.url_to_fs(str(path))
    return {name: filesystem.cat_file(name) for name in filesystem.find(root)}


def tiles(array):
    blocks = dask.get(dict(array.expr.hlg), array.expr.output_keys)
    blocks = [block.T if array._matrix.transposed else block for block in blocks]
    return {
        index: (tile.format.name, tile.exponent, tile.data.tobytes())
        for block in blocks
        for index, tile in block.tiles.items()
    }


def failing(shape=(8, 8)):
    def tile(rows, cols):
        if rows.stop == shape[0] and cols.stop == shape[1]:
            raise ZeroDivisionError("no such tile")
        return np.ones((rows.stop - rows.start, cols.stop - cols.start))

    return mp.from_function(tile, shape, chunks=4)


def spread():
    x = normal(12, 12) * np.logspace(-30, 30, 12)[:, None]
    x[0, :3] = np.nan, np.inf, -0.0
    return x


ARRAYS = {
    "six formats": lambda: mp.asarray(spread(), chunks=3, precision=ALL_SIX),
    "uneven": lambda: mp.asarray(normal(9, 7), ((1, 0, 8), (4, 3, 0)), precision=ALL_SIX),
    "transposed": lambda: mp.asarray(normal(9, 7), (4, 2), precision=ALL_SIX).T,
    "wider than its map": lambda: mp.asarray(spread(), chunks=3, precision="fp16").rechunk(6),
    "zero tiles": lambda: mp.eye(7, chunks=3, precision="bf16"),
    "all zeros": lambda: mp.asarray(np.zeros((4, 4)), chunks=2),
    "float32": lambda: mp.asarray(normal(5, 5).astype("f4"), chunks=2, precision="50S:50Q"),
    "empty": lambda: mp.asarray(np.zeros((0, 5)), chunks=2),
    "product": lambda: mp.gemm(mp.asarray(normal(9, 7), 4), normal(7, 5), precision=ALL_SIX),
}


@pytest.mark.parametrize("case", ARRAYS)
def test_every_bit_survives(anywhere, case):
    A = ARRAYS[case]()
    mp.save(anywhere, A)
    B = mp.load(anywhere)
    assert (B.chunks, B.dtype, B.precision) == (A.chunks, A.dtype, A.precision)
    assert tiles(B) == tiles(A)
    assert B.compute().tobytes() == A.compute().tobytes()


def test_version_1_store_has_its_exact_values():
    A = mp.load(DATA / "version1.zarr")
    big, small = 2.0**200, 2.0**-200
    expected = [
        [0.1, -1e300, 1.5 * big, 0.0, 0.0],
        [np.nan, np.inf, -big, 0.0, 0.0],
        [1.25 * small, -small, 3.0, 448.0, 0.015625],
        [7.0, -0.5, 2.0**40, 1.0, 2.0],
        [0.0, 6.0, 2.0**-40, 3.0, 4.0],
    ]
    np.testing.assert_array_equal(A.compute(), expected)
    assert (A.dtype, A.chunks) == (np.float64, ((2, 1, 0, 2), (2, 1, 2)))
    assert A.precision == mp.PrecisionMap([list("DSZ"), list("HBQ"), list("EHH"), list("EHH")])
    assert tiles(A)[3, 1][0] == "float32"
    assert A._matrix.table.norms[3, 2] == pytest.approx(np.log2(30) / 2)


def test_a_version_1_store_of_the_first_release_has_its_exact_values():
    A = mp.load(DATA / "released1.zarr")
    np.testing.assert_array_equal(A.compute(), np.arange(6.0).reshape(2, 3) * 2.0**70)
    assert A.precision == mp.PrecisionMap([list("BD")])


def test_size_on_disk_is_about_nbytes(tmp_path):
    A = mp.standard_normal((520, 515), chunks=256, precision=ALL_SIX)
    mp.save(tmp_path / "a", A)
    assert A.nbytes < sum(map(len, contents(tmp_path / "a").values())) < 1.02 * A.nbytes


def test_zarr_itself_reads_a_store(tmp_path):
    x = normal(5, 4)
    mp.save(tmp_path / "a", mp.asarray(x, chunks=(3, 2)))
    root = zarr.open_group(tmp_path / "a", mode="r")
    generation = root[root.attrs["dask_gemm_mp"]["generation"]]
    assert sorted(generation.array_keys()) == ["float64-2x2", "float64-3x2"]
    np.testing.assert_array_equal(generation["float64-2x2"][1, 1], x[3:, 2:])


def test_load_is_lazy_and_knows_the_norms(tmp_path, request):
    x = normal(4, 6)
    mp.save(tmp_path / "a", mp.asarray(x.T, chunks=2).T)
    request.getfixturevalue("no_compute")
    stored = mp.load(tmp_path / "a")._matrix
    assert stored.recipe is not None
    norms = np.linalg.norm(x.reshape(2, 2, 3, 2), axis=(1, 3))
    np.testing.assert_allclose(np.exp2(stored.table.norms), norms)


def test_load_converts_a_store(tmp_path):
    x = normal(8, 8)
    mp.save(tmp_path / "a", x)
    A = mp.load(tmp_path / "a", chunks=4, precision="50D:50S", seed=3)
    assert tiles(A) == tiles(mp.asarray(x, 4, "50D:50S", seed=3))
    assert mp.load(tmp_path / "a", tol=1e-3).precision.shares == {"float16": 1.0}
    with pytest.raises(ValueError, match="without a name"):
        mp.load(tmp_path / "a", name="x")


def flip_a_bit(file):
    data = bytearray(file.read_bytes())
    data[5] ^= 1
    file.write_bytes(data)


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (Path.unlink, "is missing"),
        (lambda file: os.truncate(file, 3), "is damaged: it has 3 bytes"),
        (flip_a_bit, "is damaged.*checksum"),
        (lambda file: shutil.copy(file.with_name("c.0.0.0.0"), file), "is damaged.*checksum"),
    ],
)
def test_a_harmed_tile_is_named(tmp_path, harm, message):
    mp.save(tmp_path / "a", mp.standard_normal((4, 4), chunks=2))
    harm(next(tmp_path.rglob("c.1.0.0.0")))
    with pytest.raises(ValueError, match=rf"tile \(1, 0\) {message}"):
        mp.load(tmp_path / "a").compute()


def test_a_harmed_manifest_is_refused(tmp_path):
    mp.save(tmp_path / "a", np.ones((2, 2)))
    manifest = next(tmp_path.glob("a/g-*/zarr.json"))
    manifest.write_text(manifest.read_text().replace('"exponents":[[0]]', '"exponents":[[1]]'))
    with pytest.raises(ValueError, match="does not match its checksum"):
        mp.load(tmp_path / "a")
    manifest.unlink()
    with pytest.raises(ValueError, match=r"zarr\.json is missing"):
        mp.load(tmp_path / "a")


@pytest.mark.parametrize(
    ("change", "message"),
    [({"version": 4}, "version 4.*upgrade"), ({"generation": "../b"}, "not the name of a")],
)
def test_a_strange_root_is_neither_read_nor_replaced(tmp_path, change, message):
    mp.save(tmp_path / "a", np.ones((2, 2)))
    root = json.loads((tmp_path / "a/zarr.json").read_text())
    root["attributes"]["dask_gemm_mp"].update(change)
    (tmp_path / "a/zarr.json").write_text(json.dumps(root))
    with pytest.raises(ValueError, match=message):
        mp.load(tmp_path / "a")
    with pytest.raises(ValueError, match=message):
        mp.save(tmp_path / "a", np.ones((2, 2)), overwrite=True)


def test_replacing_a_store_with_what_was_loaded_from_it(anywhere):
    x = normal(6, 6)
    mp.save(anywhere, mp.asarray(x, chunks=3))
    old, count = mp.load(anywhere), len(contents(anywhere))
    assert tokenize(old) == tokenize(mp.load(anywhere))
    with pytest.raises(FileExistsError, match="overwrite=True"):
        mp.save(anywhere, old)
    mp.save(anywhere, old @ old, overwrite=True)
    assert error(mp.load(anywhere).compute(), x @ x) < 1e-15
    assert tokenize(old) != tokenize(mp.load(anywhere))
    assert len(contents(anywhere)) == count
    with pytest.raises(ValueError, match="replaced since it was loaded"):
        old.compute()


def test_a_failed_save_changes_nothing(anywhere):
    with pytest.raises(ZeroDivisionError):
        mp.save(anywhere, failing())
    assert not locate(anywhere, None).exists()
    mp.save(anywhere, np.ones((2, 2)))
    before = contents(anywhere)
    with pytest.raises(ZeroDivisionError):
        mp.save(anywhere, failing(), overwrite=True)
    assert contents(anywhere) == before


@pytest.mark.parametrize("folder", ["run[1]", "run?", "r*"])
def test_a_path_is_never_taken_for_a_pattern(folder):
    memory, root = fsspec.filesystem("memory"), f"memory:///{uuid.uuid4().hex}"
    path, copy = f"{root}/{folder}/a.zarr", f"{root}/run1/a.zarr"
    mp.save(path, [[1.0]])
    for name, data in contents(path).items():
        memory.pipe_file(name.replace(folder, "run1"), data)
    for value in (2.0, 3.0):
        mp.save(path, [[value]], overwrite=True)
    assert len(contents(path)) == 4
    assert len(memory.ls(path)) == 2
    assert (mp.load(path).compute(), mp.load(copy).compute()) == (3, 1)


def with_each_look_stale(monkeypatch, path, action):
    """Yield what `action` raises as its first, second, ... look at a file fails once."""
    on_disk = "://" not in path
    owner, name = (os, "stat") if on_disk else (type(fsspec.filesystem("memory")), "info")
    look, top = getattr(owner, name), os.path.dirname(path).removeprefix("memory://")
    for failing_look in itertools.count():
        looks = itertools.count()

        def stale(*args, looks=looks, failing_look=failing_look, **options):
            if top in str(args[0 if on_disk else 1]) and next(looks) == failing_look:
                raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))
            return look(*args, **options)

        raised = None
        with monkeypatch.context() as patch, dask.config.set(scheduler="sync"):
            patch.setattr(owner, name, stale)
            patch.setattr(os, "fsync", lambda _: None)
            try:
                action()
            except Exception as error:
                raised = error
        if next(looks) <= failing_look:
            assert failing_look > 1
            return
        yield raised


@pytest.mark.filterwarnings("ignore:.*its old tiles could not be removed")
@pytest.mark.parametrize("succeeds", [False, True])
def test_a_stale_handle_is_not_taken_for_absence(anywhere, monkeypatch, succeeds):
    def save():
        mp.save(anywhere, [[2.0]] if succeeds else failing(), overwrite=True)

    mp.save(anywhere, [[1.0]])
    for raised in with_each_look_stale(monkeypatch, anywhere, save):
        assert isinstance(raised, ZeroDivisionError | None) or raised.errno == errno.ESTALE
        assert mp.load(anywhere).compute() == (1 if raised else 2)
        mp.save(anywhere, [[1.0]], overwrite=True)


@pytest.mark.parametrize("name", ["a.zarr", "a.npy"])
def test_a_stale_handle_neither_hides_a_file_nor_lets_it_be_replaced(tmp_path, monkeypatch, name):
    path = str(tmp_path / name)
    mp.save(path, [[1.0]])
    for raised in with_each_look_stale(monkeypatch, path, lambda: mp.save(path, [[2.0]])):
        assert "overwrite=True" in str(raised) or raised.errno == errno.ESTALE
    for raised in with_each_look_stale(monkeypatch, path, lambda: mp.load(path).compute()):
        assert raised.errno == errno.ESTALE
    assert mp.load(path).compute() == 1


def test_an_interrupt_just_after_the_commit_keeps_the_new_matrix(anywhere, monkeypatch):
    mp.save(anywhere, [[1.0]])
    write = Head.write

    def interrupted(head, store, **options):
        write(head, store, **options)
        raise KeyboardInterrupt

    monkeypatch.setattr(Head, "write", interrupted)
    with pytest.raises(KeyboardInterrupt):
        mp.save(anywhere, [[2.0]], overwrite=True)
    assert mp.load(anywhere).compute() == 2


def test_a_killed_save_does_not_load_and_is_swept_by_the_next(tmp_path):
    script = (
        "import os, sys; sys.modules['sparse'] = None; import dask_gemm_mp as mp\n"
        "mp.save(sys.argv[1], mp.from_function(lambda r, c: os._exit(9), (4, 4)))"
    )
    assert subprocess.run([sys.executable, "-c", script, tmp_path / "a"]).returncode == 9
    with pytest.raises(ValueError, match="incomplete"):
        mp.load(tmp_path / "a")
    mp.save(tmp_path / "a", [[1.0]])
    assert len(list(tmp_path.glob("a/g-*"))) == 1


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_save_that_another_overtakes_fails(anywhere, overwrite):
    with (
        pytest.raises(FileExistsError),
        StoreOutput(locate(anywhere, None), overwrite).stage([[1]]),
    ):
        mp.save(anywhere, [[2.0]])
    assert mp.load(anywhere).compute() == 2


class Stepped:
    """A save in a thread, which goes on for a given number of file operations at a time."""

    def __init__(self, path, value, overwrite):
        self.steps, self.error, self.overwrite = 0, None, overwrite
        self.resume, self.paused = threading.Semaphore(0), threading.Semaphore(0)
        self.ended = False
        self.thread = threading.Thread(target=self.save, args=(path, value), daemon=True)
        self.thread.stepped = self
        self.thread.start()
        self.paused.acquire()

    def save(self, path, value):
        try:
            mp.save(path, [[value]], overwrite=self.overwrite)
        except Exception as error:
            self.error = error
        self.ended = True
        self.paused.release()

    def before_operation(self):
        if self.steps == 0:
            self.paused.release()
            self.resume.acquire()
        self.steps -= 1

    def advance(self, steps=-1):
        if steps and not self.ended:
            self.steps = steps
            self.resume.release()
            self.paused.acquire()


@pytest.mark.parametrize(("existing", "overwrite"), [(False, False), (False, True), (True, True)])
def test_overlapping_saves_leave_one_whole_matrix(anywhere, existing, overwrite, monkeypatch):
    def gated(operation):
        def call(*args, **options):
            if save := getattr(threading.current_thread(), "stepped", None):
                save.before_operation()
            return operation(*args, **options)

        return call

    for name in ("write", "make_folder", "remove_file", "remove_tree"):
        monkeypatch.setattr(fs, name, gated(getattr(fs, name)))
    monkeypatch.setattr(os, "fsync", lambda _: None)
    losers = 0
    with dask.config.set(scheduler="sync"):
        # The first save stops at each of its steps. The second then runs whole, or nearly so.
        for first, second in itertools.product(range(15), (-1, 10, 12)):
            fs.remove_tree(locate(anywhere, None))
            if existing:
                mp.save(anywhere, [[0.0]])
            a = Stepped(anywhere, 1.0, overwrite)
            a.advance(first)
            b = Stepped(anywhere, 2.0, overwrite)
            b.advance(second)
            a.advance()
            b.advance()
            winners = [value for value, save in ((1, a), (2, b)) if save.error is None]
            assert mp.load(anywhere).compute().item() in winners
            assert overwrite or len(winners) == 1
            for failure in filter(None, (a.error, b.error)):
                assert isinstance(failure, FileExistsError), failure
                is_late = not overwrite and "pass overwrite=True" in str(failure)
                assert is_late or "replaced by another save" in str(failure)
                losers += 1
            mp.save(anywhere, [[3.0]], overwrite=True)
            assert len(contents(anywhere)) == 4
    assert losers


def test_a_folder_that_another_save_is_marking_is_not_called_foreign(tmp_path):
    with replace_atomically(str(tmp_path / "zarr.json")):
        mp.save(tmp_path, [[1.0]])
        assert mp.load(tmp_path).compute() == 1


def test_a_npy_name_gets_a_numpy_file(tmp_path):
    path, x = tmp_path / "new/w.npy", normal(5, 7)
    mp.save(path, mp.asarray(x, chunks=3).T)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        mp.save(path, x)
    with pytest.raises(ZeroDivisionError):
        mp.save(path, failing(), overwrite=True)
    np.testing.assert_array_equal(np.load(path), x.T)
    mp.save(path, 2 * mp.load(path), overwrite=True)
    np.testing.assert_array_equal(np.load(path), 2 * x.T)
    assert os.listdir(path.parent) == ["w.npy"]
    with pytest.raises(ValueError, match=r"local path.*use \.zarr"):
        mp.save("memory://w.npy", x)


def test_a_npy_file_that_appears_during_a_save_is_kept(tmp_path):
    def tile(rows, cols):
        np.save(tmp_path / "w.npy", [[2.0]])
        return np.ones((1, 1))

    with pytest.raises(FileExistsError, match="overwrite=True"):
        mp.save(tmp_path / "w.npy", mp.from_function(tile, (1, 1)))
    assert np.load(tmp_path / "w.npy") == 2


def test_a_store_with_a_npy_name_stays_a_store(tmp_path):
    path = shutil.copytree(DATA / "version1.zarr", tmp_path / "w.npy")
    assert mp.load(path).shape == (5, 5)
    mp.save(path, [[2.0]], overwrite=True)
    assert path.is_dir()
    assert mp.load(path).compute() == 2


@pytest.mark.parametrize("name", ["a.zarr", "a.npy"])
def test_a_write_that_finds_no_room_names_the_path(tmp_path, name):
    resource = pytest.importorskip("resource")
    mp.save(tmp_path / name, [[1.0]])
    before, limits = contents(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**22, limits[1]))
    try:
        with pytest.raises(OSError, match=name) as caught:
            mp.save(tmp_path / name, mp.asarray(np.ones((800, 800)), 800), overwrite=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert caught.value.errno == errno.EFBIG
    assert caught.value.filename.startswith(str(tmp_path / name))
    assert contents(tmp_path) == before


def test_only_our_own_files_are_ever_removed(tmp_path):
    (tmp_path / "file").write_text("mine")
    zarr.create_array(tmp_path / "plain.zarr", data=np.ones((2, 2)))
    before = contents(tmp_path)
    for taken in (tmp_path, tmp_path / "file", tmp_path / "plain.zarr"):
        with pytest.raises(FileExistsError, match="never replaced"):
            mp.save(taken, [[1.0]], overwrite=True)
    assert contents(tmp_path) == before
    (tmp_path / "a").mkdir()
    mp.save(tmp_path / "a", [[1.0]])
    (tmp_path / "a/notes.txt").write_text("mine")
    mp.save(tmp_path / "a", [[2.0]], overwrite=True)
    assert (tmp_path / "a/notes.txt").read_text() == "mine"


def test_swapped_arguments():
    with pytest.raises(TypeError, match="path first"):
        mp.save(mp.eye(2), "a.zarr")


def test_a_store_in_an_archive_loads(tmp_path):
    mp.save(tmp_path / "a", [[1.0, 2.0]])
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for name in contents(tmp_path / "a"):
            archive.write(name, os.path.relpath(name, tmp_path))
    assert mp.load(f"zip://a::{tmp_path}/a.zip").compute().tolist() == [[1, 2]]


def test_a_lazy_matrix_is_written_as_it_is_made(tmp_path, monkeypatch):
    lock, held, write = threading.Lock(), [0], Generation.write_block

    def count(change):
        with lock:
            held.append(held[-1] + change)

    @uncopied
    def tile(rows, cols):
        count(1)
        return np.ones((4, 4))

    def write_block(generation, block: Block):
        count(-len(block.tiles))
        return write(generation, block)

    monkeypatch.setattr(Generation, "write_block", write_block)
    with dask.config.set({"gemm-mp.block-side": 2, "num_workers": 2}):
        mp.save(tmp_path / "a", 2 * mp.from_function(tile, (24, 24), chunks=4))
    assert len(held) == 1 + 2 * 36
    assert max(held) <= 2


def test_workers_write_and_read(tmp_path, client):
    A = mp.standard_normal((40, 40), chunks=8, precision=ALL_SIX).persist()
    with mp.profile() as saving:
        mp.save(tmp_path / "a", A)
    assert saving.bytes_moved < A.nbytes
    B = mp.load(tmp_path / "a")
    np.testing.assert_array_equal((B @ B.T).compute(), (A @ A.T).compute())
    with pytest.raises(ZeroDivisionError):
        mp.save(tmp_path / "b", failing())
    assert os.listdir(tmp_path) == ["a"]


def test_workers_that_cannot_see_the_path(client):
    path = f"memory://{uuid.uuid4().hex}"
    with pytest.raises(FileNotFoundError, match="cannot see"):
        mp.save(path, np.ones((2, 2)))
    assert not contents(path)


def test_load_reads_binary_files_on_the_workers(tmp_path, client):
    x = normal(9, 7)
    np.savez(tmp_path / "pair.npz", A=np.asfortranarray(x).astype(">f8"), B=np.eye(2, dtype="i2"))
    np.testing.assert_array_equal(mp.load(f"{tmp_path}/pair.npz:A", chunks=4).compute(), x)
    assert mp.load(tmp_path / "pair.npz", name="B").dtype == np.float64
    assert error(mp.load(tmp_path / "pair.npz", 4, tol=1e-3, name="A").compute(), x) < 1e-3


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_load_keeps_narrow_formats(tmp_path, name):
    from safetensors.numpy import save_file

    x = normal(5, 4).astype(getattr(ml_dtypes, name))
    save_file({"w": x}, tmp_path / "w.safetensors")
    A = mp.load(tmp_path / "w.safetensors", chunks=2)
    assert A.precision.shares == {name: 1.0}
    np.testing.assert_array_equal(A.compute(), x.astype(np.float32))


def test_load_reads_text_once(tmp_path):
    (tmp_path / "a.csv").write_text("x;y\r\n1,5;2\r\n3;4\r\n")
    (tmp_path / "b.mtx").write_text("%%MatrixMarket matrix coordinate real general\n2 2 1\n2 1 2\n")
    A, B = mp.load(tmp_path / "a.csv"), mp.load(tmp_path / "b.mtx", chunks=1)
    shutil.rmtree(tmp_path)
    assert (A @ B).compute().tolist() == [[4, 0], [8, 0]]
