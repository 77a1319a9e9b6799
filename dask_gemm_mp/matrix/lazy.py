"""`LazyMatrix`, a matrix as a graph of blocks, and `Blueprint`, which makes new ones.

An operation works out the `TileTable` of its result, puts it in a `Blueprint`, and calls `derive`
to get one task for each block. A matrix uses a blueprint in turn to move itself to other workers,
which is why the two share this file. Nothing here runs a task or waits for one.
"""

from __future__ import annotations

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
from dask_gemm_mp.matrix.storage_error import ExactSketch, NuggetFacts, error_of
from dask_gemm_mp.matrix.tokens import token_of
from dask_gemm_mp.runtime.task import Layer, make_task_list
from dask_gemm_mp.runtime.workers import Workers, find_workers, live_client
from dask_gemm_mp.tile import Block, Region, Span
from dask_gemm_mp.tile.devices import Floats
from dask_gemm_mp.tile.formats import FLOAT64, ZERO, Codes, exact_format
from dask_gemm_mp.tile.maps import Chunks
from dask_gemm_mp.tile.placement import BlockId, Grid, Ints, Layout
from dask_gemm_mp.tile.table import TileTable

#: The most recipes that may be nested in one. One that reads a matrix twice doubles in size, so a
#: chain of operations would otherwise grow without limit.
_LARGEST_RECIPE = 8
#: From this ``tol`` up, a few roundings to float32 do no harm.
_FLOAT32_SUFFICES = 1e-6


@dataclass(frozen=True, eq=False)
class LazyMatrix(Matrix):
    """What a `MixedArray` wraps: a table of tiles, and the graph that makes their blocks.

    A transpose shares the graph of its matrix. Tasks read blocks through `ref` and `make`, which
    turn them the right way round and apply any scales, so no other code needs to look at either.
    """

    workers: Workers
    graph: HighLevelGraph = field(compare=False)
    keys: Mapping[BlockId, Key] = field(compare=False)  #: The key of each block in `graph`.
    #: How any task can make any of its tiles, or None if they must be read from its blocks.
    recipe: Recipe | None = field(default=None, compare=False)
    #: If the matrix is its blocks times a factor for each row and each column, those factors.
    #: Its table is that of the scaled tiles, which exist only inside the tasks that read them.
    scales: tuple[Floats, Floats] | None = field(default=None, compare=False)
    #: The formats and ranks that `materialize` found in each held block, by the block's key.
    #: Transposes and scaled views share this cache.
    found_tiles: dict[Key, Any] = field(default_factory=dict, compare=False, repr=False)
    #: A sketch of its values before ``tol`` stored them, if it is symmetric up to its scales.
    sketch: ExactSketch | None = field(default=None, compare=False, repr=False)
    #: This is set only while it has the values that `from_kernel` gave it with a nugget.
    nugget: NuggetFacts | None = field(default=None, compare=False, repr=False)
    #: For a lazy product, and what is made from one, the way to plan it for more workers.
    rebuild: Rebuild | None = field(default=None, compare=False, repr=False)

    # What it is

    @property
    def shape(self) -> tuple[int, int]:
        return self.table.shape

    @property
    def chunks(self) -> Chunks:
        return self.table.chunks

    @property
    def prefix(self) -> str:
        """Its name without the hash."""
        return self.name.rpartition("-")[0]

    @property
    def token(self) -> str:
        """A name that differs between a matrix and its transpose."""
        return f"{self.name}.T" if self.transposed else self.name

    @property
    def working_dtype(self) -> np.dtype[Any]:
        """The dtype in which NumPy's arithmetic on its values stays within its ``tol``."""
        too_fine = self.table.tol is not None and self.table.tol < _FLOAT32_SUFFICES
        return np.dtype(np.float64) if too_fine else self.dtype

    @property
    def has_recipe(self) -> bool:
        return self.recipe is not None

    @property
    def made_alone(self) -> bool:
        return self.recipe is not None and not self.recipe.graphs

    @property
    def has_scales(self) -> bool:
        return self.scales is not None

    @cached_property
    def room_for_factors(self) -> Ints:
        """The bytes within which each scaled tile stays factored. Only float64 keeps factors."""
        if self.table.may_have_factors and self.dtype == np.float64:
            return self.table.bytes
        return np.zeros_like(self.table.bytes)

    @property
    def is_held(self) -> bool:
        """Whether its blocks are computed, or on their way, so that no use makes them again."""
        return not any(isinstance(self.graph[key], Task | Alias) for key in self.keys.values())

    @property
    def futures(self) -> list[Future[Any]]:
        """The futures of those blocks that a cluster holds."""
        blocks = (self.graph[key] for key in self.keys.values())
        return [block for block in blocks if isinstance(block, Future)]

    @cached_property
    def spans(self) -> tuple[list[Span], list[Span]]:
        """The tile rows of each block row, and the tile columns of each block column."""
        return spans_of(self.layout)

    def region(self, block: BlockId) -> Region:
        """Return the tiles that `block` holds."""
        return Region(self.spans[0][block[0]], self.spans[1][block[1]])

    # Other views of the same blocks

    @property
    def T(self) -> LazyMatrix:
        return replace(
            self,
            table=self.table.T,
            layout=self.layout.T,
            keys={block[::-1]: key for block, key in self.keys.items()},
            transposed=not self.transposed,
            scales=None if self.scales is None else self.scales[::-1],
            sketch=None if self.sketch is None else self.sketch.T,
        )

    def with_table(self, **facts: Any) -> LazyMatrix:
        """Return the same blocks, with other facts in their table."""
        return replace(self, table=replace(self.table, **facts))

    def with_origin_of(self, source: LazyMatrix) -> LazyMatrix:
        """Return this matrix with the sketch and the nugget of `source`, whose values it has."""
        return replace(self, sketch=source.sketch, nugget=source.nugget)

    def with_graph(self, graph: Mapping[Key, Any]) -> LazyMatrix:
        """Return this matrix on a graph that Dask has persisted or optimized."""
        graph = HighLevelGraph.from_collections(self.name, graph)
        return replace(self, graph=graph, recipe=None, found_tiles={}, rebuild=None)

    def scaled(self, rows: Floats, cols: Floats, dtype: np.dtype[Any], token: str) -> LazyMatrix:
        """Return diag(rows)·self·diag(cols), in tiles so wide that only `dtype` rounds them."""
        table = scale_table(self.table, dtype)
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
        """Return the same matrix, with blocks that hold its scaled values."""
        if self.scales is None:
            return self
        blueprint = Blueprint(self.table, self.dtype, self.layout, self.workers)
        applied = blueprint.derive("mul", self.token, [self], _cut_to, fuse=True)
        return applied.with_origin_of(self)

    # How tasks read it. Each method returns arguments for a task.

    def ref(self, block: BlockId, layer: Layer) -> Any:
        """Return the argument by which a task of `layer` reads a block."""
        layer.needs(self.graph)
        return self._apply_view(TaskRef(self.keys[block]), self.region(block))

    def make(self, region: Region, standalone: bool = False) -> Task:
        """Return an argument that makes `region` by the recipe, inside the task that reads it."""
        assert self.recipe is not None
        stored_region = region.T if self.transposed else region
        task = Task(None, *self.recipe.call(stored_region, standalone))
        return self._apply_view(task, region)  # type: ignore[no-any-return]

    def remake(self, region: Region, layer: Layer, standalone: bool = False) -> Task:
        """Call `make`, and let `layer` depend on the graphs that the recipe reads."""
        assert self.recipe is not None
        layer.needs(*self.recipe.graphs)
        return self.make(region, standalone)

    def covering(self, region: Region, owner: int, layer: Layer) -> list[Any]:
        """Return the blocks that a task on `owner` must read to have all of `region`.

        A block on another worker is first cut to size there, so that only what is needed travels.
        """
        blocks = [
            (i, j)
            for i in self.layout.rows.find_groups(region.rows.tiles)
            for j in self.layout.cols.find_groups(region.cols.tiles)
        ]
        is_one_block = len(blocks) == 1 and self.region(blocks[0]) == region
        if self.has_recipe and not is_one_block:
            return [self.remake(region, layer)]
        refs = []
        for block in blocks:
            ref = self.ref(block, layer)
            holder = int(self.layout.owners[block])
            if self.workers.name_of(holder) != layer.workers.name_of(owner):
                part = _intersect(self.region(block), region)
                key = layer.key("cut", tokenize(self.token, repr(part)))
                whole = make_task_list([ref])
                ref = layer.add(key, holder, block_tasks.cut, part, whole, workers=self.workers)
            refs.append(ref)
        return refs

    def _apply_view(self, stored: Any, region: Region) -> Any:
        """Wrap an argument that gives tiles as they are stored, to transpose and scale them."""
        block = Task(None, transposed_view, stored) if self.transposed else stored
        if self.scales is None:
            return block
        row_scales = self.scales[0][region.rows.entries()]
        col_scales = self.scales[1][region.cols.entries()]
        codes = region.select(self.table.codes)
        room = region.select(self.room_for_factors)
        return Task(None, block_tasks.scale_sides, codes, room, row_scales, col_scales, block)

    # The same values in other blocks, or on other workers

    def remake_in(self, layout: Layout) -> LazyMatrix:
        assert self.recipe is not None
        if self.transposed:
            return self.T.remake_in(layout.T).T
        return self._remake_as(Blueprint(self.table, self.dtype, layout, self.workers))

    def on(self, workers: Workers, grid: Grid | None = None) -> LazyMatrix:
        """Return this matrix dealt out to `workers`, and on `grid` if one is given."""
        if self.transposed:
            return self.T.on(workers, grid).T
        if self.rebuild is not None and len(workers.names) > len(self.workers.names):
            return self._rebuild_for(workers).on(workers, grid)
        layout = workers.layout(self.chunks, grid)
        if self.workers.same_workers(workers):
            # Without a recipe a new layout costs a copy, so any layout on a suitable grid will do.
            grid_suits = self.layout.grid == grid if grid else self.layout.size == layout.size
            if self.layout == layout or (grid_suits and self.recipe is None):
                return self
        blueprint = Blueprint(self.table, self.dtype, layout, workers)
        if self.recipe is not None:
            return self._remake_as(blueprint)
        return blueprint.derive("place", self.name, [self], _cut_to).with_origin_of(self)

    def on_all_workers(self) -> LazyMatrix:
        """Plan this matrix again, if it is lazy and more workers have joined since it was made.

        With a job queue, programs often build their products before the workers start.
        """
        if live_client() is None or self.is_held:
            return self
        workers = find_workers("auto")
        if len(workers.names) <= len(self.workers.names):
            return self
        if self.rebuild is not None:
            if self.transposed:
                return self.T._rebuild_for(workers).T
            return self._rebuild_for(workers)
        if self.has_recipe or not self.workers.names:
            return self.on(workers)
        return self

    def _remake_as(self, blueprint: Blueprint) -> LazyMatrix:
        """Make the blocks of `blueprint` by this matrix's recipe."""
        assert self.recipe is not None
        remade = blueprint.from_recipe(self.prefix, self.name, self.recipe)
        return replace(remade, scales=self.scales).with_origin_of(self)

    def _rebuild_for(self, workers: Workers) -> LazyMatrix:
        """Return this matrix with its own table and scales, on the graph that `rebuild` gives."""
        assert self.rebuild is not None
        new = self.rebuild(workers)
        uses_all_workers = len(new.workers.names) >= len(workers.names)
        return replace(
            self,
            name=f"{self.prefix}-{tokenize(self.name, new.name)}",
            layout=new.layout,
            workers=new.workers,
            graph=new.graph,
            keys=new.keys,
            rebuild=new.rebuild if uses_all_workers else None,
        )


@dataclass(frozen=True, eq=False)
class Blueprint:
    """A matrix that has no tasks yet. `from_recipe` and `derive` add one task for each block.

    Their `prefix` names the tasks. Their `token` must differ wherever the values might.
    """

    table: TileTable
    dtype: np.dtype[Any]
    layout: Layout
    workers: Workers

    def from_recipe(self, prefix: str, token: object, recipe: Recipe) -> LazyMatrix:
        """Make each block by `recipe`."""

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
        """Make each block from `inputs`.

        ``head(region)`` gives a function and its first arguments, and `inputs` follow those. A
        matrix is passed as a list of blocks that cover ``reads(region)``. With `fuse`, one that has
        a recipe is made inside the new tasks, even where it has a block for just that region.
        """

        def make_call(region: Region, read: Callable[[LazyMatrix, Region], list[Any]]) -> Call:
            source = reads(region)
            arguments = (
                x if isinstance(x, float) else make_task_list(read(x, source)) for x in inputs
            )
            return *head(region), *arguments

        def call_for_block(region: Region, owner: int, layer: Layer) -> Call:
            def read(matrix: LazyMatrix, source: Region) -> list[Any]:
                if fuse and matrix.has_recipe:
                    return [matrix.remake(source, layer)]
                return matrix.covering(source, owner, layer)

            return make_call(region, read)

        def call_for_recipe(region: Region, standalone: bool) -> Call:
            return make_call(region, lambda matrix, source: [matrix.make(source, standalone)])

        matrices = [x for x in inputs if isinstance(x, LazyMatrix)]
        recipe = _nest_recipes(call_for_recipe, matrices)
        derived = self._build(prefix, token, call_for_block, recipe)
        if all(matrix.rebuild is None for matrix in matrices):
            return derived

        def derive_again(blueprint: Blueprint, moved: Sequence[Any]) -> LazyMatrix:
            names = [x.token for x in moved if isinstance(x, LazyMatrix)]
            return blueprint.derive(prefix, (token, names), moved, head, reads, fuse=fuse)

        return replace(derived, rebuild=self.rebuild_from(inputs, derive_again))

    def rebuild_from(
        self,
        inputs: Sequence[LazyMatrix | float],
        build: Callable[[Blueprint, Sequence[Any]], LazyMatrix],
    ) -> Rebuild:
        """Return a `Rebuild` that moves this blueprint and `inputs` to all workers for `build`."""

        def build_again() -> LazyMatrix:
            moved = [x if isinstance(x, float) else x.on_all_workers() for x in inputs]
            matrices = [x for x in moved if isinstance(x, LazyMatrix)]
            most_spread = max(matrices, key=lambda matrix: len(matrix.workers.names))
            if most_spread.chunks == self.table.chunks:
                layout = most_spread.layout
            else:
                layout = most_spread.workers.layout(self.table.chunks)
            return build(replace(self, layout=layout, workers=most_spread.workers), moved)

        return Rebuild(build_again)

    def holding(
        self, name: str, layer: Layer, keys: Mapping[BlockId, Key], recipe: Recipe | None = None
    ) -> LazyMatrix:
        """Return the matrix whose blocks are the results of the tasks `keys` of `layer`."""
        return LazyMatrix(
            name=name,
            table=self.table,
            layout=self.layout,
            dtype=self.dtype,
            transposed=False,
            workers=self.workers,
            graph=layer.graph(name),
            keys=keys,
            recipe=recipe,
        )

    def _build(
        self,
        prefix: str,
        token: object,
        call: Callable[[Region, int, Layer], Call],
        recipe: Recipe | None,
    ) -> LazyMatrix:
        """Make each block on its owner, by the task that ``call(region, owner, layer)`` gives."""
        identity = (
            token,
            token_of((self.table.codes, self.table.factors, self.table.exact)),
            self.table.may_be_narrower,
            self.dtype.name,
            self.workers.device,
            repr(self.layout),  # Dask would take seconds to hash the layout's nested tuples.
        )
        layer = Layer(tokenize(identity), self.workers)
        rows, cols = spans_of(self.layout)
        keys = {block: layer.key(prefix, *block) for block in self.layout.blocks()}
        for (i, j), key in keys.items():
            owner = int(self.layout.owners[i, j])
            layer.add(key, owner, *call(Region(rows[i], cols[j]), owner, layer))
        return self.holding(f"{prefix}-{layer.token}", layer, keys, recipe)


class Rebuild:
    """A way to build a lazy matrix again for the present workers. It caches its last result."""

    def __init__(self, build: Callable[[], LazyMatrix]) -> None:
        self._build = build
        self._built: dict[object, LazyMatrix] = {}

    def __call__(self, workers: Workers) -> LazyMatrix:
        if workers.names not in self._built:
            self._built = {workers.names: self._build()}
        return self._built[workers.names]

    def __reduce__(self) -> tuple[Any, ...]:
        # It is unpickled as None, so a pickled matrix keeps the graph that it has.
        return type(None), ()


def _nest_recipes(
    call: Callable[[Region, bool], Call], inputs: Sequence[LazyMatrix]
) -> Recipe | None:
    """Make a recipe of `call`, unless one of its `inputs` has none, or it would be too large."""
    recipes = [matrix.recipe for matrix in inputs if matrix.recipe is not None]
    size = 1 + sum(recipe.size for recipe in recipes)
    if len(recipes) < len(inputs) or size > _LARGEST_RECIPE:
        return None
    graphs = tuple(graph for recipe in recipes for graph in recipe.graphs)
    return Recipe(call, graphs, size, costly=any(recipe.costly for recipe in recipes))


def _cut_to(region: Region) -> Call:
    """The `head` of a derived matrix that only takes the tiles of its input."""
    return block_tasks.cut, region


def scale_table(old: TileTable, dtype: np.dtype[Any]) -> TileTable:
    """Return the table of a matrix whose rows and columns have been scaled.

    Factors survive only in float64. Factors of unknown rank may grow past any bound but that of a
    dense tile, so the table lists them as dense.
    """
    codes = np.where(old.codes == ZERO.code, old.codes, np.uint8(exact_format(dtype).code))
    factors = None
    if old.factors is not None and old.exact and dtype == np.float64:
        factors = np.zeros_like(old.factors)
        factors[..., 0] = old.factors.sum(-1)  # All columns become float64.
    return TileTable(old.chunks, codes, tol=old.tol, factors=factors, exact=old.exact)


def dtype_for(codes: Codes, *sources: Any) -> np.dtype[Any]:
    """The dtype of a matrix: float64 if any tile or source is, else float32."""
    wide = (codes == FLOAT64.code).any() or any(dtype == np.float64 for dtype in sources)
    return np.dtype(np.float64 if wide else np.float32)


def hand_on(block: Block, *_: object) -> Block:
    """Return `block`. As a task, this renames it once the other arguments' tasks have ended."""
    return block


def transposed_view(block: Block) -> Block:
    return block.T


def spans_of(layout: Layout) -> tuple[list[Span], list[Span]]:
    """The tile rows and the tile columns of each block."""
    rows, cols = (Span.of(axis.chunks, axis.groups) for axis in (layout.rows, layout.cols))
    return rows, cols


def _intersect(first: Region, second: Region) -> Region:
    return Region(
        _intersect_spans(first.rows, second.rows), _intersect_spans(first.cols, second.cols)
    )


def _intersect_spans(span: Span, other: Span) -> Span:
    other_tiles = set(other.tiles)
    shared = [n for n, tile in enumerate(span.tiles) if tile in other_tiles]
    return Span(
        tuple(span.tiles[n] for n in shared),
        tuple(span.sizes[n] for n in shared),
        tuple(span.starts[n] for n in shared),
    )
