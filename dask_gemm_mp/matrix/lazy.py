"""`LazyMatrix`: a matrix as a graph of blocks, and the ways to make one from another."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Alias, Task, TaskRef
from dask.tokenize import tokenize
from dask.typing import Key
from distributed import Future

from dask_gemm_mp.matrix import block_tasks
from dask_gemm_mp.matrix.description import Matrix
from dask_gemm_mp.matrix.recipes import Call, Recipe
from dask_gemm_mp.matrix.reductions import formats_and_ranks
from dask_gemm_mp.matrix.storage_error import ExactSketch, NuggetFacts, error_of
from dask_gemm_mp.matrix.tokens import token_of
from dask_gemm_mp.runtime.collection import fetch
from dask_gemm_mp.runtime.task import URGENT, Layer, listed
from dask_gemm_mp.runtime.workers import Workers, find_workers, live_client
from dask_gemm_mp.tile import Block, Region, Span
from dask_gemm_mp.tile.devices import Floats
from dask_gemm_mp.tile.factored import FACTOR_FORMATS
from dask_gemm_mp.tile.formats import FLOAT64, ZERO, Codes, exact_format
from dask_gemm_mp.tile.maps import Chunks
from dask_gemm_mp.tile.placement import BlockId, Grid, Layout
from dask_gemm_mp.tile.table import TileTable

#: Recipes nest, and one that reads an array twice doubles in size. This ends such growth.
_LARGEST_RECIPE = 8
#: From this ``tol`` up, a few roundings to float32 do no harm.
_FLOAT32_SUFFICES = 1e-6


class Rebuild:
    """Builds a lazy matrix again for the workers that there are now, once for each set of them."""

    def __init__(self, build: Callable[[], LazyMatrix]) -> None:
        self._build = build
        self._built: dict[object, LazyMatrix] = {}

    def __call__(self, workers: Workers) -> LazyMatrix:
        if workers.names not in self._built:
            self._built = {workers.names: self._build()}
        return self._built[workers.names]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # A pickled matrix keeps the graph that it has.


@dataclass(frozen=True, eq=False)
class LazyMatrix(Matrix):
    """What a `MixedArray` wraps: a table of tiles, and the graph that makes their blocks.

    A transpose shares the graph of its matrix. Tasks read blocks through `ref` and `make`, which
    turn them the right way round and apply any scales, so no other code needs to look at either.
    """

    workers: Workers
    graph: HighLevelGraph = field(compare=False)
    keys: Mapping[BlockId, Key] = field(compare=False)
    recipe: Recipe | None = field(default=None, compare=False)
    #: If the matrix is its blocks times a factor for each row and each column, those factors.
    #: Its table is that of the scaled tiles, which exist only inside the tasks that read them.
    scales: tuple[Floats, Floats] | None = field(default=None, compare=False)
    #: `formats_and_ranks` of each held block by its key, once `known` has asked. Views share it.
    facts: dict[Key, Any] = field(default_factory=dict, compare=False, repr=False)
    #: A sketch of its values before ``tol`` stored them, if it is symmetric up to its scales.
    sketch: ExactSketch | None = field(default=None, compare=False, repr=False)
    #: Set while it has the values that `from_kernel` gave it with a nugget.
    nugget: NuggetFacts | None = field(default=None, compare=False, repr=False)
    #: For a lazy product, and what is made from one, the way to plan it for more workers.
    rebuild: Rebuild | None = field(default=None, compare=False, repr=False)

    @property
    def has_recipe(self) -> bool:
        return self.recipe is not None

    @property
    def made_alone(self) -> bool:
        return self.recipe is not None and not self.recipe.graphs

    def remake_in(self, layout: Layout) -> LazyMatrix:
        assert self.recipe is not None
        if self.transposed:
            return self.T.remake_in(layout.T).T
        return self._remade(Blueprint(self.table, self.dtype, layout, self.workers))

    def _remade(self, place: Blueprint) -> LazyMatrix:
        assert self.recipe is not None
        remade = place.from_recipe(self.prefix, self.name, self.recipe)
        return replace(remade, scales=self.scales).with_origin_of(self)

    def with_table(self, **facts: Any) -> LazyMatrix:
        """The same blocks, with other facts about them."""
        return replace(self, table=replace(self.table, **facts))

    def with_origin_of(self, source: LazyMatrix) -> LazyMatrix:
        """This matrix with the sketch and the nugget of `source`, whose values it has."""
        return replace(self, sketch=source.sketch, nugget=source.nugget)

    def scaled(self, rows: Floats, cols: Floats, dtype: np.dtype[Any], token: str) -> LazyMatrix:
        """diag(rows)·self·diag(cols), in tiles so wide that only `dtype` rounds them."""
        table = _scaled_table(self.table, dtype)
        if (error := error_of(self)) is not None:
            largest = float(np.abs(rows).max(initial=0)) * float(np.abs(cols).max(initial=0))
            table = replace(table, error=error.times(largest))
        return replace(
            self,
            name=f"mul-{tokenize(token)}",
            table=table,
            dtype=dtype,
            scales=(rows, cols),
            sketch=None if self.sketch is None else self.sketch.scale_sides(rows, cols),
            nugget=None,
        )

    def with_scales_applied(self) -> LazyMatrix:
        """The same matrix, with blocks that hold its values."""
        if self.scales is None:
            return self
        place = Blueprint(self.table, self.dtype, self.layout, self.workers)
        applied = place.derive("mul", self.token, [self], lambda r: (block_tasks.cut, r), fuse=True)
        return applied.with_origin_of(self)

    @property
    def is_held(self) -> bool:
        """Whether its blocks are computed, or on their way, so that no use makes them again."""
        return not any(isinstance(self.graph[key], Task | Alias) for key in self.keys.values())

    @property
    def _futures(self) -> list[Future[Any]]:
        return [x for key in self.keys.values() if isinstance(x := self.graph[key], Future)]

    @property
    def known_now(self) -> LazyMatrix:
        """`known`, unless that would wait for blocks or raise their errors."""
        ready = self.table.exact or self.facts or all(x.status == "finished" for x in self._futures)
        return self.known if ready else self

    @property
    def known(self) -> LazyMatrix:
        """This matrix with an exact table, if it is held. The first call waits for its blocks."""
        if self.table.exact or not self.is_held:
            return self
        if self.transposed:
            return self.T.known.T
        if not self.facts:
            if {x.client for x in self._futures} - {live_client()}:
                return self  # Its cluster has closed, or takes no blocking calls from us.
            self.facts.update(zip(self.keys.values(), self._read_facts(), strict=True))
        facts = np.empty((*self.table.codes.shape, 1 + len(FACTOR_FORMATS)), np.int32)
        for block, key in self.keys.items():
            facts[self.layout.tiles_of(block)] = self.facts[key]
        table = self.table.as_found(facts[..., 0].astype(np.uint8), facts[..., 1:])
        if self.scales is not None:
            table = replace(_scaled_table(table, self.dtype), norms=table.norms, error=table.error)
        return replace(self, table=table)

    def _read_facts(self) -> list[Any]:
        stored = [self.graph[key] for key in self.keys.values()]
        if all(isinstance(block, Block) for block in stored):
            return list(map(formats_and_ranks, stored))
        layer = Layer(uuid.uuid4().hex, self.workers)
        layer.needs(self.graph)
        for block, key in self.keys.items():
            owner, call = int(self.layout.owners[block]), (formats_and_ranks, TaskRef(key))
            layer.add(layer.key("facts", *block), owner, *call, round=URGENT)
        keys = [layer.key("facts", *block) for block in self.keys]
        return fetch(layer.graph(f"facts-{layer.token}"), keys, fuse=False)

    @property
    def fits(self) -> bool:
        """Whether its workers are sure to be able to hold it."""
        return self.workers.machine.holds(self.known.table.bytes.sum())

    @property
    def working_dtype(self) -> np.dtype[Any]:
        """The dtype in which NumPy's arithmetic on its values stays within its ``tol``."""
        too_fine = self.table.tol is not None and self.table.tol < _FLOAT32_SUFFICES
        return np.dtype(np.float64) if too_fine else self.dtype

    @property
    def prefix(self) -> str:
        return self.name.rpartition("-")[0]

    @property
    def token(self) -> str:
        """A name that differs between a matrix and its transpose."""
        return self.name + ".T" * self.transposed

    @property
    def chunks(self) -> Chunks:
        return self.table.chunks

    @property
    def shape(self) -> tuple[int, int]:
        return self.table.shape

    @property
    def T(self) -> LazyMatrix:
        keys = {block[::-1]: key for block, key in self.keys.items()}
        table, layout, flipped = self.table.T, self.layout.T, not self.transposed
        scales = self.scales and self.scales[::-1]
        return replace(
            self,
            table=table,
            layout=layout,
            keys=keys,
            transposed=flipped,
            scales=scales,
            sketch=None if self.sketch is None else self.sketch.T,
        )

    @cached_property
    def spans(self) -> tuple[list[Span], list[Span]]:
        return spans_of(self.layout)

    def region(self, block: BlockId) -> Region:
        return Region(self.spans[0][block[0]], self.spans[1][block[1]])

    def ref(self, block: BlockId, layer: Layer) -> Any:
        """The argument by which a task of `layer` reads a block."""
        layer.needs(self.graph)
        return self._as_seen(TaskRef(self.keys[block]), self.region(block))

    def _as_seen(self, stored: Any, region: Region) -> Any:
        """The argument that gives `region`, from one that gives its tiles as they are stored."""
        block = Task(None, transposed_view, stored) if self.transposed else stored
        if self.scales is None:
            return block
        sides = self.scales[0][region.rows.entries()], self.scales[1][region.cols.entries()]
        codes, factors = region.select(self.table.codes), self.table.may_have_factors
        room = region.select(self.table.bytes) * (factors and self.dtype == np.float64)
        return Task(None, block_tasks.scale_sides, codes, room, *sides, block)

    def make(self, region: Region, standalone: bool = False) -> Task:
        """An argument that makes the tiles of `region` by the recipe, inside the task itself."""
        assert self.recipe is not None
        task = Task(None, *self.recipe.call(region.T if self.transposed else region, standalone))
        return self._as_seen(task, region)  # type: ignore[no-any-return]

    def remake(self, region: Region, layer: Layer, standalone: bool = False) -> Task:
        """`make`, for a task of `layer`."""
        assert self.recipe is not None
        layer.needs(*self.recipe.graphs)
        return self.make(region, standalone)

    def covering(self, region: Region, owner: int, layer: Layer) -> list[Any]:
        """The blocks that a task on `owner` reads to have `region`; remote ones are cut to size."""
        found = [
            (i, j)
            for i in self.layout.rows.touching(region.rows.tiles)
            for j in self.layout.cols.touching(region.cols.tiles)
        ]
        aligned = len(found) == 1 and self.region(found[0]) == region
        if self.has_recipe and not aligned:
            return [self.remake(region, layer)]
        refs = []
        for block in found:
            ref, holder = self.ref(block, layer), int(self.layout.owners[block])
            if self.workers.name_of(holder) != layer.workers.name_of(owner):
                part = _overlap(self.region(block), region)
                key = layer.key("cut", tokenize(self.token, repr(part)))
                ref = layer.add(
                    key, holder, block_tasks.cut, part, listed([ref]), workers=self.workers
                )
            refs.append(ref)
        return refs

    def on(self, workers: Workers, grid: Grid | None = None) -> LazyMatrix:
        """This matrix dealt out to `workers`, and on `grid` if one is given."""
        if self.transposed:
            return self.T.on(workers, grid).T
        if self.rebuild is not None and len(workers.names) > len(self.workers.names):
            return self._rebuilt(workers).on(workers, grid)
        layout = workers.layout(self.chunks, grid)
        if self.workers.same_workers(workers):
            fits = self.layout.grid == grid if grid else self.layout.size == layout.size
            if self.layout == layout or (fits and self.recipe is None):
                return self
        place = Blueprint(self.table, self.dtype, layout, workers)
        if self.recipe is not None:
            return self._remade(place)
        placed = place.derive("place", self.name, [self], lambda region: (block_tasks.cut, region))
        return placed.with_origin_of(self)

    def on_all_workers(self) -> LazyMatrix:
        """This matrix, planned again if it is lazy and more workers have joined since it was made.

        With a job queue, programs often build their products before the workers start.
        """
        if live_client() is None or self.is_held:
            return self
        workers = find_workers("auto")
        if len(workers.names) <= len(self.workers.names):
            return self
        if self.rebuild is None:
            return self.on(workers) if self.has_recipe or not self.workers.names else self
        return self.T._rebuilt(workers).T if self.transposed else self._rebuilt(workers)

    def _rebuilt(self, workers: Workers) -> LazyMatrix:
        """This matrix with its own table and scales, on the graph that `rebuild` gives."""
        assert self.rebuild is not None
        new = self.rebuild(workers)
        is_enough = len(new.workers.names) >= len(workers.names)
        return replace(
            self,
            name=f"{self.prefix}-{tokenize(self.name, new.name)}",
            layout=new.layout,
            workers=new.workers,
            graph=new.graph,
            keys=new.keys,
            rebuild=new.rebuild if is_enough else None,
        )

    def persisted(self, graph: Mapping[Key, Any]) -> LazyMatrix:
        """This matrix on a graph that Dask has persisted or optimized."""
        graph = HighLevelGraph.from_collections(self.name, graph)
        return replace(self, graph=graph, recipe=None, facts={}, rebuild=None)


@dataclass(frozen=True, eq=False)
class Blueprint:
    """A matrix that has no tasks yet. Each method adds one task for each block."""

    table: TileTable
    dtype: np.dtype[Any]
    layout: Layout
    workers: Workers

    def from_recipe(self, prefix: str, token: object, recipe: Recipe) -> LazyMatrix:
        def call(region: Region, owner: int, layer: Layer) -> Call:
            layer.needs(*recipe.graphs)
            return recipe.call(region, False)

        return self._build(prefix, token, call, recipe)

    def derive(
        self,
        prefix: str,
        token: object,
        inputs: Sequence[LazyMatrix | float],
        head: Callable[[Region], Call],
        reads: Callable[[Region], Region] = lambda region: region,
        *,
        fuse: bool = False,
    ) -> LazyMatrix:
        """Make a region by the call ``head(region)``, which also gets each of `inputs`.

        It gets a matrix as a list of blocks that cover ``reads(region)``. With `fuse`, one that has
        a recipe is made inside the new tasks, even where it has a block for just that region.
        """

        def arguments(region: Region, get: Callable[[LazyMatrix, Region], list[Any]]) -> Call:
            source = reads(region)
            rest = (x if isinstance(x, float) else listed(get(x, source)) for x in inputs)
            return *head(region), *rest

        def call(region: Region, owner: int, layer: Layer) -> Call:
            def get(x: LazyMatrix, source: Region) -> list[Any]:
                if fuse and x.has_recipe:
                    return [x.remake(source, layer)]
                return x.covering(source, owner, layer)

            return arguments(region, get)

        def nested(region: Region, standalone: bool) -> Call:
            return arguments(region, lambda x, source: [x.make(source, standalone)])

        matrices = [x for x in inputs if isinstance(x, LazyMatrix)]
        recipes = [x.recipe for x in matrices if x.recipe is not None]
        size, recipe = 1 + sum(r.size for r in recipes), None
        if len(recipes) == len(matrices) and size <= _LARGEST_RECIPE:
            graphs = tuple(graph for r in recipes for graph in r.graphs)
            recipe = Recipe(nested, graphs, size, costly=any(r.costly for r in recipes))
        derived = self._build(prefix, token, call, recipe)
        if all(x.rebuild is None for x in matrices):
            return derived

        def derive_again(place: Blueprint, moved: Sequence[Any]) -> LazyMatrix:
            names = [x.token for x in moved if isinstance(x, LazyMatrix)]
            return place.derive(prefix, (token, names), moved, head, reads, fuse=fuse)

        return replace(derived, rebuild=self.rebuild_from(inputs, derive_again))

    def rebuild_from(
        self,
        inputs: Sequence[LazyMatrix | float],
        build: Callable[[Blueprint, Sequence[Any]], LazyMatrix],
    ) -> Rebuild:
        """The way to call `build` with this blueprint and `inputs` on all workers."""

        def build_again() -> LazyMatrix:
            moved = [x if isinstance(x, float) else x.on_all_workers() for x in inputs]
            matrices = [x for x in moved if isinstance(x, LazyMatrix)]
            widest = max(matrices, key=lambda x: len(x.workers.names))
            same_tiles = widest.chunks == self.table.chunks
            layout = widest.layout if same_tiles else widest.workers.layout(self.table.chunks)
            return build(replace(self, layout=layout, workers=widest.workers), moved)

        return Rebuild(build_again)

    def _build(
        self,
        prefix: str,
        token: object,
        call: Callable[[Region, int, Layer], Call],
        recipe: Recipe | None,
    ) -> LazyMatrix:
        layout, workers = self.layout, self.workers
        # Dask would take seconds to hash the layout's nested tuples, so it gets their text.
        identity = (
            token,
            token_of((self.table.codes, self.table.factors, self.table.exact)),
            self.dtype.name,
            workers.device,
            repr(layout),
        )
        layer, (rows, cols) = Layer(tokenize(identity), workers), spans_of(layout)
        keys = {block: layer.key(prefix, *block) for block in layout.blocks()}
        for (i, j), key in keys.items():
            owner = int(layout.owners[i, j])
            layer.add(key, owner, *call(Region(rows[i], cols[j]), owner, layer))
        return self.holding(f"{prefix}-{layer.token}", layer, keys, recipe)

    def holding(
        self, name: str, layer: Layer, keys: Mapping[BlockId, Key], recipe: Recipe | None = None
    ) -> LazyMatrix:
        """The matrix whose blocks are the results of the tasks `keys` of `layer`."""
        description = name, self.table, self.layout, self.dtype, False
        return LazyMatrix(*description, self.workers, layer.graph(name), keys, recipe)


def _scaled_table(old: TileTable, dtype: np.dtype[Any]) -> TileTable:
    """The table after scaling rows and columns. Factors survive only in float64.

    Those of unknown rank may outgrow any bound but that of a dense tile, which they then become.
    """
    codes = np.where(old.codes == ZERO.code, old.codes, np.uint8(exact_format(dtype).code))
    factors = None
    if old.factors is not None and old.exact and dtype == np.float64:
        factors = np.zeros_like(old.factors)
        factors[..., 0] = old.factors.sum(-1)
    return TileTable(old.chunks, codes, tol=old.tol, factors=factors, exact=old.exact)


def dtype_for(codes: Codes, *sources: Any) -> np.dtype[Any]:
    """The dtype of a matrix: float64 if any tile or source is, else float32."""
    wide = (codes == FLOAT64.code).any() or any(dtype == np.float64 for dtype in sources)
    return np.dtype(np.float64 if wide else np.float32)


def handed_on(block: Block, *_: object) -> Block:
    """`block` under another key, once any further tasks have ended."""
    return block


def transposed_view(block: Block) -> Block:
    return block.T


def spans_of(layout: Layout) -> tuple[list[Span], list[Span]]:
    """The tile rows and the tile columns of each block."""
    rows, cols = (Span.of(axis.chunks, axis.groups) for axis in (layout.rows, layout.cols))
    return rows, cols


def _overlap(first: Region, second: Region) -> Region:
    def common(span: Span, other: Span) -> Span:
        shared = [n for n, tile in enumerate(span.tiles) if tile in set(other.tiles)]
        return Span(*(tuple(x[n] for n in shared) for x in (span.tiles, span.sizes, span.starts)))

    return Region(common(first.rows, second.rows), common(first.cols, second.cols))
