"""What each step of a random program may return, by docs/accuracy.md and docs/formats.md.

Each contract compares a step's result with long double arithmetic on the computed values of its
operands, so no error is carried from step to step. None of it uses the package's own bounds.
"""

import warnings
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import dask.array as da
import numpy as np

U64, U32, U_LONG = 2.0**-53, 2.0**-24, float(np.finfo(np.longdouble).eps)
#: Entries this far below the largest of their tile may become zero when it is narrowed.
FLUSHED = 2.0**-40
#: An entry of a factored tile may differ by this share of the tile's norm from one use to another.
REFORMED = 8 * U64
#: Each format's letter, its roundoff, and its error from underflow over a tile's largest entry.
FORMATS = {
    "float64": ("D", U64, 0),
    "float32": ("S", U32, FLUSHED),
    "float16": ("H", 2.0**-11, 2.0**-39),
    "bfloat16": ("B", 2.0**-8, FLUSHED),
    "float8_e4m3fn": ("Q", 2.0**-4, 2.0**-17),
    "float8_e5m2": ("E", 2.0**-3, 2.0**-31),
    "int8": ("I", 0, 1 / 127),
    "zero": ("Z", 1.0, 0),
}


@dataclass
class Value:
    """What a step gave, and what the contracts need to know of it."""

    array: Any
    computed: np.ndarray
    #: Whether an AccuracyWarning came, at the call or while computing.
    warned: bool = False
    #: The `tol` that the array should remember. Its contract sets this.
    tol: float | None = None
    #: Whether it overflowed or underflowed. Scaled tiles may then hold more than `computed` shows.
    out_of_range: bool = False
    #: For each entry, the norm of the factored tile that it was cut or scaled from, if any.
    source_norms: Any = 0
    #: The CholeskyFactor, if `array` is its L.
    factor: Any = None
    #: The rank of each tile as it was computed, which a lazy array may not know. It is -1 if dense.
    ranks: Any = None
    #: Whether it has integer input in narrow tiles, which count as float64. Its contract sets this.
    lossless: bool = False

    @cached_property
    def x(self):
        return self.computed.astype(np.longdouble)

    @cached_property
    def tiled(self):
        return hasattr(self.array, "precision")

    def spread(self, per_tile):
        rows, cols = self.array.chunks
        return np.repeat(np.repeat(per_tile, rows, 0), cols, 1)

    @cached_property
    def formats(self):
        """For each entry: the letter, roundoff and underflow of its format."""
        if not self.tiled:
            name = "float32" if self.computed.dtype == np.float32 else "float64"
            return [np.full(self.x.shape, part) for part in FORMATS[name]]
        rows = [[FORMATS[name] for name in row] for row in self.array.precision.names.tolist()]
        return [self.spread([[tile[n] for tile in row] for row in rows]) for n in range(3)]

    @property
    def letters(self):
        return self.formats[0]

    @property
    def integers(self):
        return self.lossless or self.computed.dtype.kind in "biu"

    @property
    def wide(self):
        """For each entry, whether arithmetic on it must be in float64."""
        return self.letters != "Z" if self.lossless else self.letters == "D"

    @property
    def roundoff(self):
        return self.formats[1]

    @cached_property
    def factored(self):
        return np.zeros(self.x.shape, bool) if self.ranks is None else self.spread(self.ranks >= 0)

    @cached_property
    def factor_norms(self):
        """For each entry of a factored tile, the norm that its rounding goes by."""
        if not self.factored.any():
            return np.zeros_like(self.x)
        own = self.peaks(size(self.x), norm)
        return np.where(self.factored, np.maximum(own, self.source_norms), 0)

    @cached_property
    def play(self):
        """How far from `computed` later steps may read its values, from factors or by scales."""
        is_single = self.computed.dtype == np.float32
        single = self.factored * is_single
        play = REFORMED * self.factor_norms + single * (U32 * size(self.x) + 2.0**-150)
        # `compute` rounds after each scale, and a product takes them all into its α.
        scales = len(getattr(self.array, "_scales", ()))
        return play + scales * ((U32 if is_single else 0) + 2 * U64) * size(self.x)

    def peaks(self, x, peak=lambda part: part.max(initial=0)):
        """For each entry, the largest of `x`, which has no negative entries, in the same tile."""
        if not self.tiled:
            return np.full_like(x, x.max(initial=0))
        out, (rows, cols) = np.zeros_like(x), self.array.chunks
        for bottom, height in zip(np.cumsum(rows), rows, strict=True):
            for right, width in zip(np.cumsum(cols), cols, strict=True):
                place = slice(bottom - height, bottom), slice(right - width, right)
                out[place] = peak(x[place])
        return out

    def rounding(self, size):
        """The most that storing entries of this size in the array's formats may change them."""
        letters, roundoff, underflow = self.formats
        roundoff = roundoff + 2 * U32 * (roundoff > U32)  # Narrowing goes through float32.
        return np.where(letters == "D", 0, roundoff * size + underflow * self.peaks(size))


def size(x):
    """The magnitudes of the finite entries, and zero for the others."""
    return np.where(np.isfinite(x), np.abs(x), 0)


def norm(x):
    return np.sqrt((size(x) ** 2).sum())


def carried(form, operands, changes):
    """The most that `changes` to the operands do to a sum, a product or a multiple, by entry."""
    if len(operands) == 1:
        return size(eval(form.format("x"), {"x": changes[0]}))
    if "*" not in form and "@" not in form:
        return changes[0] + changes[1]
    times = np.matmul if "@" in form else np.multiply
    a, b = (size(x.x) for x in operands)
    return times(changes[0], b + changes[1]) + times(a, changes[1])


def least_tol(*operands):
    return min((a.tol for a in operands if a.tol is not None), default=None)


def tol_of_sum(result, *terms):
    """The `tol` that a sum remembers, given that of each term. An exact term may lower it."""
    tols = [tol for tol in terms if tol is not None]
    if len(tols) in (0, len(terms)):
        return min(tols, default=None)
    found = result.array.tol
    assert (found or 0) <= tols[0], f"tol has grown to {found}"
    if found is None:
        full = "S" if result.computed.dtype == np.float32 else "D"
        assert (result.letters == full).all(), "formats that tol chose are taken for named ones"
    return found


def compare(result, exact, *, each=0, total=None, terms=None, dtype=None, keeps_inf=True):
    """Check that the error is within `each` for every entry, or else within `total` in norm.

    Entries whose `terms` overflow `dtype` are exempt, as they are in NumPy.
    """
    got, limits = result.x, np.finfo(dtype or result.computed.dtype)
    assert got.shape == exact.shape, f"the shape is {got.shape}, not {exact.shape}"
    terms = size(exact) if terms is None else terms
    overflows, finite = terms > limits.max / 2, np.isfinite(exact)
    tiny = (exact != 0) & (np.abs(exact) < np.finfo(result.computed.dtype).tiny * 2.0**30)
    result.out_of_range = bool(overflows.any() or tiny.any())
    alike = (got == exact) | (np.isnan(got) & (np.isnan(exact) | np.logical_not(keeps_inf)))
    wrong = np.where(finite, ~np.isfinite(got), ~alike) & ~overflows
    assert not wrong.any(), f"got {got[wrong][0]} for {exact[wrong][0]}"
    errors = np.where(finite & ~overflows, np.abs(got - exact), 0)
    errors = np.maximum(errors - each - 4 * np.longdouble(limits.smallest_subnormal), 0)
    if total is None:
        over = errors > 0
        assert not over.any(), (
            f"got {got[over][0]!s} for {exact[over][0]!s}, "
            f"where {np.broadcast_to(each, over.shape)[over][0]:.3g} is allowed"
        )
    else:
        assert norm(errors) <= total, f"the error is {norm(errors) / total:.3g} times that allowed"


def check_map(result, precision):
    if isinstance(precision, str):
        right = np.isin(result.letters, list(precision))
    else:
        right = result.letters == result.spread(precision)
    # The identity has zero tiles, whatever its map.
    assert (right | (result.letters == "Z")).all(), f"the map is not {precision}"


def same_tiles(result, a, view):
    return result.array.chunks == (a.array.chunks[::-1] if view == "{}.T" else a.array.chunks)


def within_table(result, blocks):
    """Plans trust the table: no tile is larger than it says, and its structure is the values'.

    Its ranks are right unless it says that it is a bound, and a bound is exact once it is held.
    """
    matrix = result.array._tiles
    table, x, nbytes = matrix.table, result.computed, 0
    result.ranks = np.full(table.codes.shape, -1)
    for block in blocks:
        for index, tile in (block.T if matrix.transposed else block).tiles.items():
            stated, nbytes = table.bytes[index], nbytes + tile.nbytes
            assert tile.nbytes <= stated, f"tile {index} has {tile.nbytes} bytes, not {stated}"
            result.ranks[index] = getattr(tile, "rank", -1)
    if table.exact or matrix.is_held:
        np.testing.assert_array_equal(result.array.ranks, result.ranks, "the ranks are wrong")
    if matrix.is_held and not table.is_settled:
        assert result.array.nbytes == nbytes, f"it holds {nbytes} bytes, not {result.array.nbytes}"
    assert not x[result.letters == "Z"].any(), "a zero tile is not zero"
    structure = table.structure
    assert structure != "symmetric" or table.chunks[0] == table.chunks[1], "the tiles differ"
    kept = {
        "general": x,
        "symmetric": x.T,
        "lower": np.tril(x),
        "upper": np.triu(x),
        "diagonal": np.triu(np.tril(x)),
    }[structure]
    assert np.array_equal(x, kept, equal_nan=True), f"the values are not {structure}"


def moved(result, a, view):
    """Transposes, slices, new tiles, `persist` and stores change no value."""
    expected, play, result.source_norms = (
        eval(view.format("x"), {"x": x}) for x in (a.computed, a.play, a.factor_norms)
    )
    # A part of a factored tile is formed anew, and both it and the whole are rounded.
    reformed = (play > 0) & (view not in ("{}", "{}.T") or not same_tiles(result, a, view))
    close = reformed & (np.abs(result.x - expected) <= 2 * play)
    np.testing.assert_array_equal(np.where(close, expected, result.computed), expected, strict=True)
    result.tol = a.tol if result.tiled else None
    result.lossless = a.lossless and result.tiled


def stored(result, a, precision=None, tol=None):
    """Constructors, `with_precision`, and `load` with options."""
    result.tol = tol
    fits_int8 = a.integers and bool(((a.x >= -128) & (a.x <= 127)).all())
    in_int8 = np.isin(result.letters, ["I", "Z"]).all()
    if tol and in_int8 and result.array.tol is None:  # Nothing was smaller than integers in int8.
        np.testing.assert_array_equal(result.x, np.round(a.x))
        result.tol = tol = None
    keeps_integers = (
        precision is None or np.isin(result.array.precision.names, ["int8", "zero"]).all()
    )
    result.lossless = a.integers and not tol and keeps_integers
    if precision is not None:
        check_map(result, precision)
        dropped = not isinstance(precision, str) and result.spread(precision) == "Z"
        exact = np.where(dropped, 0, a.x)
        each = np.where(result.letters == "Z", 0, result.rounding(size(exact)))
        if fits_int8:
            each = np.where(result.letters == "I", 0, each)
        compare(result, exact, each=each + a.play, keeps_inf=result.letters != "Q")
        return
    exactly = result.peaks(1.0 * ~np.isfinite(a.x)) > 0 if tol else np.ones(a.x.shape, bool)
    np.testing.assert_array_equal(result.x[exactly], a.x[exactly])
    if tol:
        compare(result, a.x, each=a.play, total=tol * norm(a.x[~exactly]))
    elif a.integers:
        if fits_int8 and result.array._tiles.table.is_settled:
            assert in_int8, "integers that fit int8 are not held in it"
    else:
        assert ((result.letters == a.letters) | (result.letters == "Z")).all(), "not its own format"


def mirrored(result, a, nugget, precision=None, tol=None):
    """`from_kernel` without `y`."""
    np.testing.assert_array_equal(result.computed, result.computed.T)
    exact = (a.computed + nugget * np.eye(len(a.x))).astype(a.computed.dtype)
    stored(result, Value(exact, exact), precision, tol)
    if tol and nugget:
        compare(result, exact.astype(np.longdouble), total=nugget / 2)
        assert 0 < result.array.tol <= tol
        result.tol = result.array.tol


def elementwise(result, *operands, form):
    """``+``, ``-`` and ``*`` of two arrays, and scaling."""
    names = dict(zip("ab", (a.x for a in operands), strict=False))
    exact = eval(form.format(*names), names)
    result.tol, keeps_inf = least_tol(*operands), result.letters != "Q"
    if len(operands) == 2 and "*" not in form:
        result.tol = tol_of_sum(result, *(a.tol for a in operands))
    if result.tol is not None:
        norms = [norm(a.x) for a in operands]
        terms = norm(exact) if len(norms) == 1 else np.prod(norms) if "*" in form else sum(norms)
        result.source_norms = carried(form, operands, [a.factor_norms for a in operands])
        # Factors that are kept are formed anew.
        play = carried(form, operands, [a.play for a in operands]) + result.play
        compare(result, exact, each=play, total=max(result.tol, 2 * U64) * terms)
        return
    # Without a tol, only the dtype rounds.
    arithmetic = (U64 + U32 * (result.computed.dtype == np.float32) + U_LONG) * size(exact)
    result.source_norms = carried(form, operands, [a.factor_norms for a in operands])
    play = carried(form, operands, [a.play for a in operands]) + REFORMED * result.factor_norms
    compare(result, exact, each=arithmetic + play, keeps_inf=keeps_inf)


def product(result, a, b, c=None, *, alpha=1, beta=1, **options):
    """``@`` and `gemm`."""
    precision, tol, atol = (options.get(key) for key in ("precision", "tol", "atol"))
    inner = len(b.x)
    exact, terms = np.zeros((2, len(a.x), b.x.shape[1]), np.longdouble)
    norms, read = 0, []
    if alpha:
        exact, terms = alpha * (a.x @ b.x), abs(alpha) * (size(a.x) @ size(b.x))
        norms, read = abs(alpha) * norm(a.x) * norm(b.x), [a, b]
    if c is not None and beta:
        exact, terms = exact + beta * c.x, terms + abs(beta) * size(c.x)
        norms, read = norms + abs(beta) * norm(c.x), [*read, c]
    play = 0 if c is None else abs(beta) * c.play
    if a.play.any() or b.play.any():
        play = play + abs(alpha) * carried("@", (a, b), (a.play, b.play))
    # Each term may also underflow, by half of the smallest subnormal.
    in_float64 = (inner + 3) * U64 * terms + inner * abs(alpha) * np.longdouble(2.0**-1074) / 2
    common = {"terms": terms, "keeps_inf": False}

    if tol or atol:
        result.tol = tol or result.array.tol
        assert result.tol > 0
        if result.warned or not all(np.isfinite(x.x).all() for x in read):
            # The sums are in float64, and the result is then rounded to its dtype.
            each = in_float64 + play + result.rounding(size(exact) + in_float64)
            compare(result, exact, each=each, **common)
        else:
            total, ours = max((tol or 0) * norm(exact), atol or 0), (inner + 3) * U_LONG * terms
            compare(result, exact, each=ours + play, total=total, dtype=np.float64, **common)
        given = [x for x in (a, b, c) if x is not None]
        if all(x.computed.dtype == np.float32 for x in given) and (tol or 0) >= 1e-6:
            ordinary = norm(exact) > 1e-9 and norms < 1e9 and not is_uneven(exact)
            assert result.computed.dtype == np.float32 or not ordinary, "tol has changed the dtype"
    elif not options and least_tol(*read):
        tols = [least_tol(a, b)] if alpha else []
        if c is not None and beta:
            tols.append(c.tol)
        result.tol = tol_of_sum(result, *tols)
        compare(result, exact, each=play, total=max(result.tol * norms, norm(in_float64)), **common)
    else:
        if precision is not None:
            check_map(result, precision)
        elif c is None and inner:
            kept = result.letters != "Z"  # `compare` allows a zero tile no error at all.
            assert (result.roundoff[kept] <= U32).all(), "the result is narrower than float32"
            wide = a.wide.any(1)[:, None] | b.wide.any(0)
            assert (result.letters[wide & kept] == "D").all(), "it is narrower than an operand"
        default = "operands" if c is None and precision is None else "output"
        each = in_float64 + abs(alpha) * below_float64(
            result, a, b, options.get("compute", default)
        )
        each += play
        each += 3 * U32 * terms * (result.letters != "D")  # The sum αAB + βC itself.
        each += result.rounding(size(exact) + each)
        compare(result, exact, each=np.where(result.letters == "Z", 0, each), **common)


def is_uneven(x):
    """Whether its rows differ so much in size that float32 may not hold the smallest."""
    rows = size(x).max(1, initial=0)
    return bool((rows[rows > 0] < 1e-5 * rows.max(initial=0)).any())


def below_float64(result, a, b, compute):
    """The worst error of the tile products that a CPU runs in float32, given `compute`."""
    if compute == "D":
        return 0
    left, right = size(a.x), size(b.x)
    if compute == "operands":
        left, right = left * ~a.wide, right * ~b.wide
    tops = a.peaks(left), b.peaks(right)
    lost = FLUSHED * tops[0], FLUSHED * tops[1]
    error = ((len(right) + 3) * U32 * left + lost[0]) @ right + (left + lost[0]) @ lost[1]
    return error * (result.letters != "D") if compute == "output" else error


def summed(result, *operands, form):
    """`matvec`, `sum` and `trace` add in float64."""
    exact = eval(form.format(*"ab"), dict(zip("ab", (a.x for a in operands), strict=False)))
    terms = eval(form.format(*"ab"), dict(zip("ab", (size(a.x) for a in operands), strict=False)))
    count = operands[0].x.size / max(exact.size, 1) if len(operands) == 1 else len(operands[1].x)
    each = (count + 2) * U64 * terms + U32 * size(exact) * (result.computed.dtype == np.float32)
    each = each + carried(form, operands, [a.play for a in operands])
    compare(result, np.asarray(exact), each=each, terms=terms)


def normed(result, a):
    """`norm` adds in float64 too, but by logarithms, whose rounding grows with their size."""
    exact = np.sqrt((a.x**2).sum())
    digits = a.x.size + 4 * abs(np.log2(size(exact) or 1)) + 8
    compare(result, np.asarray(exact), each=digits * U64 * size(exact) + norm(a.play))


def from_lower(k):
    """The symmetric matrix that `cholesky` reads in `k`."""
    return np.tril(k.x) + np.tril(k.x, -1).T


def factored(result, k, tol=None):
    """`cholesky` meets its `tol`, and is else as accurate as LAPACK in K's dtype."""
    exact, low, n = from_lower(k), result.x, len(k.x)
    result.tol = tol or k.tol
    if tol and k.tol and result.array.tol == k.tol < tol:  # A nugget has tightened both.
        result.tol = k.tol
    assert np.isfinite(exact).all(), "NaN or inf was factored"
    assert not np.triu(low, 1).any(), "L is not triangular"
    assert (low.diagonal() > 0).all(), "L's diagonal is not positive"
    roundoff = U32 if k.computed.dtype == np.float32 and not result.tol else U64
    allowed = 2 * (n + 2) * roundoff * norm(size(low) @ size(low).T)
    if result.tol and not result.warned:
        allowed = result.tol * norm(exact)
    missed = norm(low @ low.T - exact) - 2 * norm(k.play) - 2 * norm(result.play) * norm(low)
    assert missed <= allowed, f"the error is {missed / allowed:.3g} times that allowed"
    logs = 2 * np.log(low.diagonal())
    slack = 4 * (U32 if result.computed.dtype == np.float32 else U64) * (n + 2) * (1 + size(logs))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "tol may move a log-likelihood")
        assert abs(result.factor.logdet() - logs.sum()) <= slack.sum(), "logdet() is not L's"


def solved(result, factor, k, b, rtol=None, trans=None):
    """Solves leave the residual of substitution in the dtype of their result, or meet `rtol`."""
    lazy = [hasattr(x.array, "compute") for x in (result, b)]
    assert (lazy[0], result.tiled) == (lazy[1], b.tiled), "x is not of b's kind"
    assert result.x.shape == b.x.shape, f"the shape is {result.x.shape}, not {b.x.shape}"
    low, x, rhs = factor.x, *(v.x if v.x.ndim == 2 else v.x[:, None] for v in (result, b))
    sides = [low, low.T] if trans is None else [low.T if trans else low]
    good, limits = np.isfinite(rhs).all(0), np.finfo(result.computed.dtype)
    assert not np.isfinite(x[:, ~good]).all(0).any(), "NaN or inf in b left no trace"
    x, rhs = x[:, good], rhs[:, good]
    if not np.isfinite(x).all():  # That is right only where x or a step towards it overflows.
        largest = size(rhs).max()
        for side in sides:
            largest *= max(1, len(low) * np.abs(np.linalg.inv(side.astype(float))).max())
        assert not largest < limits.max / 2, "x is not finite"
        return
    image, terms = x, size(x) + limits.tiny / limits.eps
    for side in [from_lower(k)] if rtol else sides[::-1]:
        image, terms = side @ image, size(side) @ terms + limits.tiny / limits.eps
    missed, terms, lengths = (np.sqrt((y**2).sum(0)) for y in (image - rhs, terms, rhs))
    allowed = (len(low) + 8) * limits.eps * terms + norm(b.play)
    allowed += 2 * norm(factor.play) * norm(low) ** (len(sides) - 1) * norm(x)
    if rtol:
        allowed += np.inf if result.warned else rtol * lengths + 2 * norm(k.play) * norm(x)
    assert (missed <= allowed).all(), f"the residual is {max(missed / allowed):.3g} times too large"


def with_dask_arrays(operands, form, widen=False):
    """What `form` gives when each MixedArray is a plain dask array, or None if Dask refuses it."""
    plain = [da.from_array(a.computed, a.array.chunks) if a.tiled else a.array for a in operands]
    if "flip" in form:  # Dask loses rows when it reverses an axis that has an empty chunk.
        plain = [da.from_array(a.computed, -1) if a.tiled else a.array for a in operands]
    plain = [x.astype(float) if widen else x for x in plain]
    try:
        lazy = eval(form.format(*"ab"), dict(zip("ab", plain, strict=False), da=da, np=np))
        return np.asarray(lazy.compute(scheduler="sync", optimize_graph=False))
    except Exception:
        return None


def delegated(result, *operands, form, adds):
    """Dask's functions give what they give for dask arrays. One that `adds` may round otherwise."""
    if (expected := with_dask_arrays(operands, form)) is None:
        return
    if result.computed.dtype != expected.dtype and (least_tol(*operands) or 1) < 1e-6:
        expected = with_dask_arrays(operands, form, widen=True)  # float32 would miss that tol.
    if result.tiled:
        result.tol = result.array.tol
    assert hasattr(result.array, "compute"), "the result is not lazy"
    play = sum(norm(a.play) for a in operands)
    # `da.diff` subtracts slices by our operator, which may round within a remembered tol.
    rounds = 2 * (result.tol or 0) * norm(operands[0].x) * ("da.diff" in form)
    if not adds and not play and not rounds:
        np.testing.assert_array_equal(result.computed, expected, strict=True)
        return
    assert result.computed.dtype == expected.dtype, f"the dtype is not {expected.dtype}"
    count, norms = operands[0].x.size + 2, [norm(a.x) for a in operands]
    terms = np.sqrt(count) * (np.prod(norms) if adds else sum(norms))
    total = 2 * count * np.finfo(expected.dtype).eps * terms + rounds
    exact = expected.astype(np.longdouble)
    compare(result, exact, total=total, terms=np.full_like(exact, terms), keeps_inf=False)


def may_raise(error, contract, *operands, **options):
    """Whether `error` is the right outcome of a step."""
    if contract == "delegated":
        return with_dask_arrays(operands, options["form"]) is None
    if "int8 cannot hold" in str(error):
        return may_not_be_finite(contract, operands, options)
    if isinstance(error, OverflowError):
        return reaches_the_integer_limit(contract, operands, options)
    if contract != "factored" or not isinstance(error, np.linalg.LinAlgError):
        return False
    k = from_lower(operands[0])
    if not np.isfinite(k).all():
        before = k[: np.isfinite(np.tril(k)).all(1).argmin()]
        return "NaN or inf" in str(error) or not is_definite(before)
    return not is_definite(k)


def may_not_be_finite(contract, operands, options):
    """Whether an operand has NaN or inf, or the step's terms overflow float32."""
    if not all(np.isfinite(a.x).all() for a in operands):
        return True
    return largest_terms(contract, operands, options) > np.finfo(np.float32).max / 2


def reaches_the_integer_limit(contract, operands, options):
    """Whether the operands are integers, and the magnitudes of some entry's terms reach 2**53."""
    if any((a.x != np.round(a.x)).any() for a in operands):
        return False
    return largest_terms(contract, operands, options) >= 2**53


def largest_terms(contract, operands, options):
    """The largest sum of the magnitudes of one entry's terms."""
    a, *others = (size(x.x) for x in operands)
    if contract == "product":
        terms = abs(options.get("alpha", 1)) * (a @ others[0])
        terms = terms + abs(options.get("beta", 1)) * sum(others[1:])
    else:
        form = options.get("form", "{}").replace(" - ", " + ")
        terms = eval(form.format(*"ab"), dict(zip("ab", [a, *others], strict=False)))
    return np.abs(terms).max(initial=0)


def is_definite(rows):
    """Whether Cholesky in float64 is sure to get through the leading square of `rows`."""
    k = rows[:, : len(rows)]
    if not (k.diagonal() > 0).all():
        return False
    scales = np.sqrt(k.diagonal())
    unit = np.clip(k / scales / scales[:, None], -2, 2).astype(float)
    return np.linalg.eigvalsh(unit).min(initial=1) > 4 * (len(k) + 2) ** 2 * U64
