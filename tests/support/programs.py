"""Random programs: short chains of calls, each a pure function of its seed.

A program is Python text. What is printed for a failure is the text that ran.
"""

import itertools
import random
from dataclasses import dataclass, field

import dask.array as da
import numpy as np
from scipy.spatial.distance import cdist

HEADER = """\
import tempfile
import dask, dask.array as da, numpy as np
import dask_gemm_mp as mp
from support.programs import Kernel, matrix, points
"""
LETTERS = "DDDSSSHBQE"
TOLS = [1e-1, 1e-2, 1e-3, 1e-4, 1e-5, 1e-6, 1e-7, 1e-8, 1e-10, 1e-12, 1e-14]
SCALARS = [9, 3, -1, 2, 0.1, -1 / 3, 1 + 2**-30, 1000.0, 1e-9, 1e25, 1e-45, 0]
KINDS = [
    *["normal", "small", "singles", "wide", "graded", "cancelling", "sparse", "kernel"] * 2,
    *["symmetric", "constant", "broken", "zeros"],
]
INTEGERS = [
    *[("integers", "int8"), ("integers", "uint8"), ("integers", "int16")],
    *[("counts", dtype) for dtype in ["bool", "int8", "uint8", "int32", "int64"]],
]
#: Calls of Dask's that read one array, and two of one shape. `~` marks those that add entries up.
UNARY = [
    *["da.tril({})", "da.flip({}, 0)", "da.roll({}, 1, 1)", "da.ravel({})", "da.diff({})"],
    *["da.transpose({})", "da.pad({}, 1)", "da.take({}, [0, 0], 1)", "da.diag({})", "abs({})"],
    *["da.asarray({})", "da.repeat({}, 2, 0)", "da.max({}, 0)", "{}.astype('float32')"],
    *["da.rechunk({}, 50)", "{}.map_blocks(np.negative)", "{}[::2, None]", "da.zeros_like({})"],
    *["~da.sum({}, 0)", "~da.mean({}, 1)", "~da.cumsum({}, 1)", "~da.trace({})"],
]
BINARY = [
    *["da.concatenate([{}, {}])", "da.stack([{}, {}], 1)", "da.block([[{}, {}]])"],
    *["da.maximum({}, {})", "da.subtract({}, {})", "da.where(True, {}, {})", "da.hypot({}, {})"],
    *["da.blockwise(np.subtract, 'ij', {}, 'ij', {}, 'ij', dtype=float)", "da.append({}, {}, 0)"],
    *["~da.dot({}, {}.T)", "~da.matmul({}.T, {})", "~da.tensordot({}, {}, 2)", "~da.vdot({}, {})"],
    *["~da.einsum('ij,kj->ik', {}, {})", "~da.Array.dot({}, {}.T)"],
]


def points(count, dimensions, seed):
    """Points in the unit cube, in order along its first axis."""
    x = np.random.default_rng(seed).random((count, dimensions))
    return x[np.argsort(x[:, 0])]


@dataclass(frozen=True)
class Kernel:
    """variance · exp(−(r / length)**power), which is positive semidefinite."""

    variance: float
    length: float
    power: int
    dtype: str

    def __call__(self, p, q):
        values = self.variance * np.exp(-((cdist(p, q) / self.length) ** self.power))
        return np.where(values > 1e-20 * self.variance, values, 0).astype(self.dtype)


def matrix(kind, shape, seed, dtype="float64", scale=0):
    """Values of a kind that tends to find faults, times 2**scale."""
    rng, (m, n) = np.random.default_rng(seed), shape
    x = rng.standard_normal(shape)
    if kind == "integers":
        top = min(np.iinfo(dtype).max, 2**20)
        return rng.integers(max(np.iinfo(dtype).min, -top), top, shape).astype(dtype)
    if kind == "counts":  # Only a corner may be too large for int8.
        x = rng.integers(0, 3, shape)
        x[: m // 3, : n // 3] *= rng.choice([1, 64, 100])
        return x.astype(dtype)
    if kind == "small":  # Every format holds these exactly.
        x = rng.integers(0, 3, shape)
    elif kind == "singles":
        x = x.astype(np.float32)
    elif kind == "wide":
        x *= 2.0 ** rng.integers(-50, 50, shape)
    elif kind == "graded":
        x *= np.outer(np.logspace(0, -rng.integers(12), m), np.logspace(-rng.integers(12), 0, n))
    elif kind == "cancelling":  # Rows alternate in sign and columns do not.
        x = (-1.0) ** np.arange(n) + x * 10.0 ** -rng.integers(2, 12)
    elif kind == "sparse":
        x[rng.integers(m + 1) :, : rng.integers(n + 1)] = 0
        x[: rng.integers(m + 1), rng.integers(n + 1) :] = 0
    elif kind == "kernel":  # Smooth, so of low rank off the diagonal, and symmetric if square.
        points = np.sort(rng.random(max(shape)))
        distances = np.abs(points[:m, None] - points[:n]) / rng.choice([0.03, 0.3, 3])
        x = np.exp(-(distances ** rng.choice([1, 2])))
    elif kind == "symmetric":
        x = rng.standard_normal((max(shape),) * 2)
        x = (x + x.T)[:m, :n]
    elif kind == "constant":  # Rounding errors then add up instead of cancelling.
        x = np.full(shape, 0.1)
    elif kind == "broken" and x.size:
        x.flat[rng.integers(x.size, size=2)] = rng.choice([np.nan, np.inf, -np.inf], 2)
    elif kind == "zeros":
        x = np.zeros(shape)
    with np.errstate(under="ignore"):
        return (np.asarray(x, float) * 2.0**scale).astype(dtype)


@dataclass
class Step:
    """One assignment, and which contract it has to keep."""

    name: str
    code: str
    #: A function of `programs_contracts`, or None for plain NumPy data.
    contract: str | None = None
    #: The names of the earlier steps that it reads.
    operands: tuple[str, ...] = ()
    #: The other arguments of the contract.
    options: dict = field(default_factory=dict)

    def __str__(self):
        return f"{self.name} = {self.code}"


def keywords(options):
    return "".join(f", {key}={value!r}" for key, value in options.items())


class Program:
    """The settings and the steps that follow from `seed`. Nothing is run to choose them."""

    def __init__(self, seed):
        self.seed, self.steps, self._shapes = seed, [], {}
        self._random = random.Random(seed)
        self._pick = self._random.choice
        self._swaps = random.Random(f"int8 {seed}")
        #: How often it takes integer input, and the format int8, in place of what it has drawn.
        self._int8_share = 0 if seed % 12 == 11 else self._swaps.choice([0, 0, 0.15, 0.7])
        #: Whether its tiles are large enough to be held as factors.
        self._factored = self._chance(0.1)
        #: Whether it keeps to compressed matrices, so that products and sums give factors too.
        self.closed = seed % 12 == 11
        self._factored |= self.closed
        self.large = self._chance(0.03) or self._factored
        sides = [64, 80, 96] if self.large else [1, 2, 3, 4, 5, 6, 7, 8, 9, 12] * 3 + [0]
        sides = [96, 112] if self._factored else sides
        self._sides = [self._pick(sides), self._pick(sides)]
        if self.closed:
            self._sides = [self._pick([112, 128, 168])] * 2
        threads = self._pick([1, 1, 1, 1, 1, 2, 3, 4])
        self.settings = {
            "scheduler": "sync" if threads == 1 else "threads",
            "num_workers": threads,
            "gemm-mp.block-side": self._pick([2048, 2048, 2048, 32 if self.large else 4, 1]),
        }
        moves = [self._product] * 5 + [self._operator] * 3 + [self._scaling, self._slice] * 2
        moves += [self._transpose, self._rechunk, self._convert, self._persist] * 2 + [self._store]
        moves += [self._cholesky] * 2
        if self.closed:
            last = self._product(self._constructor((self._side(), self._side())))
            moves += [self._operator, self._persist] * 6
            count = self._pick([1, 2, 2, 3])
        elif self._chance(0.15):
            last = self._covariance(self._side())
            last = self._cholesky(last, definite=True) if self._chance(0.6) else last
            count = self._pick([0, 1, 1, 2])
        else:
            last = self._constructor((self._side(), self._side()))
            count = self._pick([1, 1, 2, 2, 2, 3, 4])
        for _ in range(count):
            last = self._pick(moves)(last)
        if self._chance(0.5):
            self._pick([self._reduction, self._delegation])(last)

    def __str__(self):
        setup = f"dask.config.set({self.settings})\nfolder = tempfile.mkdtemp()\n"
        return f"# Program {self.seed}\n{HEADER}{setup}" + "\n".join(map(str, self.steps))

    def _chance(self, p):
        return self._random.random() < p

    def _side(self):
        return self._pick(self._sides)

    def _add(self, code, shape, contract, *operands, **options):
        name = f"A{len(self.steps)}"
        self.steps.append(Step(name, code, contract, operands, options))
        self._shapes[name] = shape
        return name

    def _plain(self, code):
        """A step that makes data without the package."""
        self.steps.append(Step(f"x{len(self.steps)}", code))
        return self.steps[-1].name

    def _cuts(self, side):
        if self.closed and self._chance(0.8):
            return 56
        if self.large:
            return self._pick([48, 56, 56, 64] if self._factored else [32, 32, 48, 64])
        if side and self._chance(0.7):
            return -(-side // self._pick([1, 1, 2, 2, 2, 3]))
        ends = sorted(self._random.randint(0, side) for _ in range(self._pick([1, 1, 1, 2])))
        return tuple(b - a for a, b in itertools.pairwise([0, *ends, side]))

    def _chunks(self, shape):
        rows = self._cuts(shape[0])
        return rows, rows if shape[0] == shape[1] and self._chance(0.7) else self._cuts(shape[1])

    def _or_int8(self, drawn, others):
        swap = self._swaps.random() < self._int8_share
        return self._swaps.choice(others) if swap else drawn

    def _precision(self):
        return self._or_int8(self._float_precision(), ["I", "I", "50I:50S", "40I:30Q:30D"])

    def _float_precision(self):
        if self._chance(0.5):
            return self._pick(LETTERS)
        return self._pick(["50D:50S", "50H:50B", "50Q:50E", "20D:20S:15H:15B:15Q:15E"])

    def _storage(self, plain=0.2):
        if self.closed and self._chance(0.7):
            return {"tol": self._pick(TOLS)}
        if self._chance(plain) or (plain and self._or_int8(False, [True, False])):
            return {}
        if self._chance(0.8 if self.large else 0.55):
            return {"tol": self._pick(TOLS)}
        return {"precision": self._precision()}

    def _data(self, shape):
        kind = "kernel" if self.large and self._chance(0.7) else self._pick(KINDS)
        dtype, scale = self._pick(["float64"] * 4 + ["float32"]), 0
        if self._chance(0.08):
            kind, dtype = "integers", self._pick(["int8", "uint8", "int16", "int32", "int64"])
        elif self._chance(0.2):
            scale = self._pick([-60, -33, 31, 60] + [-400, -140, 130, 400] * (dtype == "float64"))
        kind, dtype = self._or_int8((kind, dtype), INTEGERS)
        seed = self._random.randrange(1000)
        return self._plain(f"matrix({kind!r}, {shape}, {seed}, {dtype!r}, {scale})")

    def _constructor(self, shape):
        chunks, options = self._chunks(shape), self._storage()
        if "precision" in options and self._chance(0.3):
            rows, cols = da.core.normalize_chunks(chunks, shape)
            options["precision"] = [[self._pick(LETTERS + "ZZZ") for _ in cols] for _ in rows]
        if self._chance(0.06):
            return self._cross_covariance(shape, chunks, options)
        if shape[0] == shape[1] and self._chance(0.08):
            options.pop("tol", None)
            x = self._plain(f"np.eye({shape[0]})")
            code = f"mp.eye({shape[0]}, {chunks}"
        else:
            x = self._data(shape)
            code = self._pick(
                [f"mp.asarray({x}, {chunks}"] * 4
                + [f"mp.asarray(da.from_array({x}, {self._chunks(shape)}), {chunks}"]
                + [f"mp.from_function(lambda r, c: {x}[r, c], {shape}, {chunks}, dtype={x}.dtype"]
            )
            if self._chance(0.12):
                return self._kernel(x, shape, chunks, options)
        return self._add(f"{code}{keywords(options)})", shape, "stored", x, **options)

    def _kernel(self, x, shape, chunks, options):
        """`from_kernel` on points that are the indices of `x`."""
        points = [f"np.arange({side})" for side in shape]
        square = shape[0] == shape[1] and chunks[0] == chunks[1]
        values, contract = f"{x}.astype(float)", "stored"
        if square and isinstance(options.get("precision", ""), str):
            values, points[1] = f"np.where(np.tri({shape[0]}), {x}.T, {values})", "None"
            options, contract = options | {"nugget": self._pick([0, 1e-6, 1])}, "mirrored"
        name = self._plain(values)
        code = f"mp.from_kernel(lambda i, j: {name}[np.ix_(i, j)], {', '.join(points)}, {chunks}"
        return self._add(f"{code}{keywords(options)})", shape, contract, name, **options)

    def _on_points(self, *counts):
        """A kernel, the names of its points, and that of its matrix in NumPy."""
        dtype, dimensions = self._pick(["float64"] * 4 + ["float32"]), self._pick([1, 1, 2])
        variance, length = self._pick([1, 1, 1, 1e-8, 1e6]), self._pick([0.03, 0.3, 3])
        kernel, names = Kernel(variance, length, self._pick([1, 2]), dtype), []
        for count in counts:
            names.append(self._plain(f"points({count}, {dimensions}, {self._pick(range(1000))})"))
        return kernel, ", ".join(names), self._plain(f"{kernel}({names[0]}, {names[-1]})")

    def _cross_covariance(self, shape, chunks, options):
        kernel, both, x = self._on_points(*shape)
        code = f"mp.from_kernel({kernel}, {both}, {chunks}, dtype={kernel.dtype!r}"
        return self._add(f"{code}{keywords(options)})", shape, "stored", x, **options)

    def _covariance(self, n):
        (kernel, own, x), cuts = self._on_points(n), self._cuts(n)
        nugget = kernel.variance * self._pick([0, 1e-6, 1e-2, 1e-2, 1])
        options = self._storage(plain=0.4) | {"nugget": nugget}
        code = f"mp.from_kernel({kernel}, {own}, None, {cuts, cuts}, dtype={kernel.dtype!r}"
        return self._add(f"{code}{keywords(options)})", (n, n), "mirrored", x, **options)

    def _cholesky(self, a, definite=False):
        """Factor `a`, or its Gram matrix plus a diagonal, and solve. The chain goes on from L."""
        n, columns = self._shapes[a]
        if not definite and (n != columns or self._chance(0.85)):
            pair = a, self._transpose(a)
            gram = self._add(" @ ".join(pair), (n, n), "product", *pair)
            share = self._pick([1, 1e-2, 1e-6])
            largest = f"np.abs(np.asarray({gram}, float)).max(initial=0)"
            x = self._plain(f"np.diag(np.full({n}, {share} * {largest}))")
            a = self._add(f"{gram} + {x}", (n, n), "elementwise", gram, x, form="{} + {}")
        options = {"tol": self._pick(TOLS)} if self._chance(0.5) else {}
        where = {"grid": self._pick([(1, 2), (2, 2), (3, 1)])} if self._chance(0.2) else {}
        code = f"mp.linalg.cholesky({a}{keywords(options | where)})"
        factor = self._add(code, None, "factored", a, **options)
        for _ in range(self._pick([0, 1, 1, 2])):
            self._solve(factor, a, n)
        return self._moved(factor, f"{factor}.L", (n, n))

    def _solve(self, factor, k, n):
        shape = n, self._pick([1, 3, self._side()])
        if self._chance(0.25):
            b = self._constructor(shape)
        else:
            b = self._data(shape)
            b = self._plain(f"{b}[:, 0]") if shape[1] and self._chance(0.4) else b
            if self._chance(0.3):
                b = self._plain(f"da.from_array({b}, {40 if self.large else 3})")
        method, options = self._pick(
            [("solve", {}), ("solve", {"rtol": self._pick(TOLS)})]
            + [("solve_triangular", {"trans": trans}) for trans in (False, True)]
        )
        code = f"{factor}.{method}({b}{keywords(options)})"
        self._add(code, None, "solved", factor, k, b, **options)

    def _delegation(self, a):
        """A function of Dask's, with a MixedArray, a dask array or NumPy data beside `a`."""
        form, operands, shape = self._pick(UNARY + BINARY * 2), [a], self._shapes[a]
        if form in BINARY:
            other = self._partner(shape)
            if self._chance(0.4):
                other = self._plain(f"da.from_array({self._data(shape)}, {self._chunks(shape)})")
            operands = self._random.sample([a, other], 2)
        options = {"form": form.lstrip("~"), "adds": form[0] == "~"}
        self._add(options["form"].format(*operands), None, "delegated", *operands, **options)

    def _partner(self, shape):
        """A second operand: an earlier array or its transpose, NumPy data, or a new array."""
        same = [name for name, other in self._shapes.items() if other == shape]
        turned = [name for name, other in self._shapes.items() if other == shape[::-1]]
        if same and self._chance(0.5):
            return self._pick(same)
        if turned and self._chance(0.5):
            return self._transpose(self._pick(turned))
        return self._data(shape) if self._chance(0.2) else self._constructor(shape)

    def _moved(self, a, code, shape=None, view="{}"):
        return self._add(code, shape or self._shapes[a], "moved", a, view=view)

    def _transpose(self, a):
        return self._moved(a, f"{a}.T", self._shapes[a][::-1], "{}.T")

    def _slice(self, a):
        parts, shape = [], []
        for side in self._shapes[a]:
            start = self._pick([None, self._random.randint(0, side // 2)])
            stop = self._pick([None, None, self._random.randint(side // 2, side + 1), -1])
            step = self._pick([None] * 5 + [2, -1, -3])
            part = slice(stop, start, step) if step and step < 0 else slice(start, stop, step)
            ends = part.start, part.stop, part.step
            parts.append(":".join("" if end is None else str(end) for end in ends))
            shape.append(len(range(side)[part]))
        view = f"{{}}[{', '.join(parts)}]"
        return self._moved(a, view.format(a), tuple(shape), view)

    def _rechunk(self, a):
        return self._moved(a, f"{a}.rechunk({self._chunks(self._shapes[a])})")

    def _persist(self, a):
        return self._moved(a, f"{a}.persist()")

    def _store(self, a):
        path, options = f"folder + '/{a}'", self._storage(plain=0.7)
        code = f"mp.save({path}, {a}) or mp.load({path}{keywords(options)})"
        if options:
            return self._add(code, self._shapes[a], "stored", a, **options)
        return self._moved(a, code)

    def _convert(self, a):
        options = self._storage(plain=0)
        code = f"{a}.with_precision({keywords(options)[2:]})"
        return self._add(code, self._shapes[a], "stored", a, **options)

    def _scaling(self, a):
        scalar = self._pick(SCALARS)
        form = self._pick(["{} * S", "S * {}", "{} / S", "{} / S", "-{}"]).replace(
            "S", repr(scalar)
        )
        return self._add(form.format(a), self._shapes[a], "elementwise", a, form=form)

    def _operator(self, a):
        pair = self._random.sample([a, self._partner(self._shapes[a])], 2)
        form = self._pick(["{} + {}", "{} - {}", "{} * {}"])
        return self._add(form.format(*pair), self._shapes[a], "elementwise", *pair, form=form)

    def _product(self, a):
        (m, n), other = self._shapes[a], self._side()
        if self._chance(0.6):
            operands, shape = [a, self._partner((n, other))], (m, other)
        else:
            operands, shape = [self._partner((other, m)), a], (other, n)
        if self._chance(0.3):
            return self._add(" @ ".join(operands), shape, "product", *operands)
        options = {}
        if self._chance(0.4):
            operands.append(self._partner(shape))
            options["beta"] = self._pick([1, 1, -1, -1, 0, 0.3, 1e-9, 1e12])
        if self._chance(0.4):
            options["alpha"] = self._pick([-1, -1, 2, 0.1, 0, 1e-12, 1e25])
        for key in self._pick(
            [(), ("precision",), ("compute",), ("precision", "compute"), ("atol",), ("tol", "atol")]
            + [("tol",)] * (12 if self.closed else 3)
        ):
            options[key] = {
                "precision": self._precision(),
                "compute": self._pick(["output", "operands", "D", "S", "H", "tf32"]),
                "tol": self._pick(TOLS),
                "atol": self._pick([1e-20, 1e-12, 1e-6, 1e-3, 1.0]),
            }[key]
        where = {"grid": self._pick([(1, 2), (2, 1), (2, 2), (3, 2)])} if self._chance(0.2) else {}
        if self._chance(0.15):
            where["conversion"] = "sender"
        code = f"mp.gemm({', '.join(operands)}{keywords(options | where)})"
        return self._add(code, shape, "product", *operands, **options)

    def _reduction(self, a):
        if self._chance(0.4):
            x = self._data((self._shapes[a][1], self._pick([1, 3])))
            return self._add(f"{a}.matvec({x})", None, "summed", a, x, form="{} @ {}")
        forms = ["{}.sum()", "{}.sum(0)", "{}.sum(1)", "{}.trace()"]
        if self._chance(0.5):
            form = self._pick(forms)
            return self._add(form.format(a), None, "summed", a, form=form)
        method, view = self._pick(
            [("norm", None), ("diagonal", "{}.diagonal()"), ("to_dask", "{}")]
        )
        if view:
            return self._add(f"{a}.{method}()", None, "moved", a, view=view)
        return self._add(f"{a}.norm()", None, "normed", a)
