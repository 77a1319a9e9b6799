import pickle

import ml_dtypes
import numpy as np
import pytest

import dask_gemm_mp as mp
from dask_gemm_mp import PrecisionMap
from support import FORMATS, normal


def stored(precision, seed=0):
    return mp.asarray(np.ones((10, 10)), 1, precision, seed=seed).precision


@pytest.mark.parametrize("mix", ["80D:20S", "80d:20s", "80D : 20S", "20S:80D", "80fp64:20%fp32"])
def test_spellings_of_a_mix(mix):
    assert stored(mix) == PrecisionMap.random((10, 10), "80D:20S")
    assert stored(mix).shares == {"float64": 0.8, "float32": 0.2}


@pytest.mark.parametrize(
    ("spec", "name"),
    [
        *((s, "float32") for s in ("FP32", "s", "Single", np.float32, np.dtype(">f4"), "0D:100S")),
        *((s, "bfloat16") for s in ("BF16", ml_dtypes.bfloat16)),
        *((s, "float8_e4m3fn") for s in ("q", "e4m3", "FP8", ml_dtypes.float8_e4m3fn)),
        *((s, "float16") for s in ("H", "fp16", "half")),
        *((s, "float8_e5m2") for s in ("E", "e5m2")),
        *((s, "float64") for s in ("D", "fp64", "double", float)),
    ],
)
def test_spellings_of_a_format(spec, name):
    assert stored(spec).shares == {name: 1.0}


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ("80D:30S", "sum to 110"),
        ("50D:50X", "unknown format 'X'"),
        ("50D:50D", "twice"),
        ("50D:50Z", "drop tiles"),
        ("-20D:120S", "not a share"),
        ("D:S", "not a share"),
        ("float128", "unknown format"),
        ("float8_e4m3", "unknown format"),  # In ml_dtypes this is another type than float8_e4m3fn.
        (np.int32, "unknown format"),
        (32, "unknown format"),
        (["D", "S"], "2-D"),
        (PrecisionMap.uniform((2, 2), "D"), r"\(2, 2\).*\(10, 10\)"),
    ],
)
def test_bad_precision_names_the_cause(spec, cause):
    with pytest.raises(ValueError, match=cause):
        stored(spec)


def test_shares_round_by_largest_remainder():
    names = PrecisionMap.random((1, 7), "45D:35S:20H").names
    assert [(names == f).sum() for f in FORMATS[:3]] == [3, 3, 1]


def test_the_seed_places_formats_but_precision_does_not_change_draws():
    assert stored("50D:50S", 1) == stored("50D:50S", 1) != stored("50D:50S", 2)
    wide, narrow = (mp.standard_normal((9, 9), 4, p, seed=3).compute() for p in "DS")
    np.testing.assert_array_equal(narrow, wide.astype(np.float32))
    assert len(np.unique(wide)) == 81
    assert not np.isin(wide, mp.standard_normal((9, 9), 4, seed=4).compute()).any()


def test_draws_are_standard_normal():
    x = mp.standard_normal((500, 400), 128).compute()
    assert abs(x.mean()) < 0.01
    assert abs(x.std() - 1) < 0.01


def test_maps_are_immutable_values():
    banded = PrecisionMap.banded((5, 5), ["D", "S", "Q"], width=[1, 2])
    assert banded.names[0].tolist() == ["float64", *["float32"] * 2, *["float8_e4m3fn"] * 2]
    assert banded == banded.T == pickle.loads(pickle.dumps(banded)) == PrecisionMap(banded.names)
    assert len({banded, banded.T}) == 1
    with pytest.raises(ValueError, match="read-only"):
        banded.names[0, 0] = "float16"
    with pytest.raises(AttributeError):
        banded.names = None


@pytest.mark.parametrize("fmt", FORMATS)
def test_input_in_a_tiles_format_is_kept(fmt):
    x = (normal(6, 6) * np.logspace(-3, 1, 6)).astype(fmt)
    for array in (mp.asarray(x, 4), mp.asarray(x, 4, fmt)):
        assert array.precision.shares == {fmt: 1.0}
        assert array.nbytes == x.nbytes
        assert array.dtype == (np.float64 if fmt == "float64" else np.float32)
        np.testing.assert_array_equal(array.compute(), x.astype(array.dtype), strict=True)
        np.testing.assert_array_equal(array.with_precision("D").compute(), x.astype(float))
