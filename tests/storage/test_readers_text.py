"""CSV, TSV and Matrix Market files: the right values, or a refusal that says where and why."""

import bz2
import csv
import gzip
import io
import itertools
import lzma
import os
import re

import numpy as np
import pandas as pd
import pytest
import scipy.io
from click.testing import CliRunner
from numpy.testing import assert_array_equal
from scipy import sparse

import dask_gemm_mp as mp
from dask_gemm_mp.array.labels import labels_of
from dask_gemm_mp.cli import main
from dask_gemm_mp.storage.load import open_any
from dask_gemm_mp.storage.readers import Labels

X = [[1.5, -2], [3, 4.25]]


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        (tmp_path / "m.npy").write_bytes(content.encode() if isinstance(content, str) else content)
        return mp.load(tmp_path / "m.npy", **options).compute()

    return read


def assert_refused(read, content, cause, **options):
    with pytest.raises(ValueError, match=cause) as caught:
        read(content, **options)
    assert "m.npy: " in str(caught.value)
    assert "\n" not in str(caught.value)
    assert "damaged" not in str(caught.value)


@pytest.mark.parametrize(
    "content",
    [
        "1.5,-2\r3,4.25",
        "1.5, \t-2\n3,\t4.25\n",
        "1,5;-2\n3;4,25\n",
        "1,5\t-2\n3\t4,25\n",
        "1,5 -2\n3 4,25\n",
        "1.5|−2\n3|0.425D1\n",
        '"1,5","-2"\n"3","4,25"\n',
        "sep=:\n1.5:-2\n3:4.25\n",
        "# made by\n# savetxt 2\n  1.5e0 \t -2\n  3  4.25 \n# end\n",
        "Run 7 of 2024,,\n,,\na,b,\n1.5,-2,\n\n3,4.25,\n\n",
        "2024 results\nlength,width\nm,m\n1.5,-2\n3,4.25\n",
        ",,\n,a,b\n,1.5,-2\n,3,4.25\n",
        '"two\nlines","a;b"\n1.5,-2\n3,4.25\n',
        "first row,1.5,-2\n# of cases,3,4.25\n",
        "day,a,b\n2024-01-01 10:00,1.5,-2\n2024-01-02 10:00,3,4.25\n",
        ",0,1\n0,1.5,-2\n1,3,4.25\n",
        "\t0\t1\n17\t1.5\t-2\n4\t3\t4.25\n",
        ",a,b\n0.1,1.5,-2\n0.2,3,4.25\n",
        "Unnamed: 0,a,b\n0,1.5,-2\n1,3,4.25\n",
        ",Unnamed: 0,a,b\n0,0,1.5,-2\n1,1,3,4.25\n",
        "Unnamed: 0.1,Unnamed: 0,0,1\n0,7,1.5,-2\n1,9,3,4.25\n",
        "Unnamed: 0,0,1\n7,1.5,-2\n9,3,4.25\n",
        *(
            f"{mark}{names}\n1.5,-2\n3,4.25\n# 終\n".encode(encoding)
            for mark, names in [("", "a,名前"), ("\ufeff", "一,名前"), ("\ufeff", "Имя,Значение")]
            for encoding in ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le")
        ),
        "index,0,1\n0,1.5,-2\n1,3,4.25\n",
        "id,a,b\n1,1.5,-2\n2,3,4.25\n",
        ";2020;2021\nx;1,5;-2\ny;3;4,25\n",
        '"","V1","V2"\n"1",1.5,-2\n"2",3,4.25\n',
        '"V1" "V2"\n"1" 1.5 -2\n"2" 3 4.25\n',
        '"1" 1.5 -2\n"2" 3 4.25\n',
        "V1 V2\n1 1.5 -2\n2 3 4.25\n",
        "a,b\n1,1.5,-2\n2,3,4.25\n",
        '"400","450"\n1.5,-2\n3,4.25\n',
        '"","400","450"\n"7",1.5,-2\n"9",3,4.25\n',
        ",,a,b\n0,0,1.5,-2\n0,1,3,4.25\n",
        "# ,a\n1.5,-2\n3,4.25\n",
        "Title,,\n,,\nx,1.5,-2\ny,3,4.25\n",
        "21-7,1.5,-2\nB12,3,4.25\n",
        "3B,1.5,-2\nB12,3,4.25\n",
        "plot,a,b\n21-7,1.5,-2\n22-1,3,4.25\n",
        "id,a,b\n217,1.5,-2\nB12,3,4.25\n",
        "rs1, A, G, 1.5, -2\nrs2, C, T, 3, 4.25\n",
        "snp a1 a2 x y\nrs1 A G 1.5 -2\nrs2 C T 3 4.25\n",
        ",name,a,b\n0,x,1.5,-2\n1,y,3,4.25\n",
        ",x,1.5,-2\n,,,\n,y,3,4.25\n",
        "一,名前\n1.5,-2\n3,4.25\n",
        "Größe;Maß\n1,5;-2\n3;4,25\n".encode("cp1252"),
        *("1.5\t-2\r\n3\t4.25\r\n".encode(e) for e in ("utf-16-le", "utf-16-be", "utf-32")),
        gzip.compress(b"1.5,-2\n3,4.25\n", mtime=0),
        bz2.compress(b"1.5,-2\n3,4.25\n"),
        lzma.compress(b"1.5,-2\n3,4.25\n"),
    ],
    ids=lambda content: ascii(content[:30]),
)
def test_spellings_of_one_table(read, content):
    assert_array_equal(read(content), X)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("7", [[7]]),
        ("Run 3\n1\n2\n", [[1], [2]]),
        ("a,1\nb,2\n3rd,4\n", [[1], [2], [4]]),
        ("－１．５,2\n", [[-1.5, 2]]),
        ("1,2,3\n", [[1, 2, 3]]),
        ("1,2\n3,4\n", [[1, 2], [3, 4]]),
        ("1,2,3,4\n5,6,7,8\n", [[1, 2, 3, 4], [5, 6, 7, 8]]),
        ("0,1\n1,0\n", [[0, 1], [1, 0]]),
        ("0,1,2\n1,0,1.5\n2,1.5,0\n", [[0, 1, 2], [1, 0, 1.5], [2, 1.5, 0]]),
        ("age,height\n23,1.8\n35,1.7\n", [[23, 1.8], [35, 1.7]]),
        ("bid,ask\n23,24\n35,37\n", [[23, 24], [35, 37]]),
        ("NA,NA\n1,2\n", [[np.nan, np.nan], [1, 2]]),
        ("a,NA,NA\nb,1,2\n", [[np.nan, np.nan], [1, 2]]),
        ('"V1" "V2"\n"1" NA 1\n"2" 2 NA\n', [[np.nan, 1], [2, np.nan]]),
        ("region,EU,NA\nEU,1,5\nNA,2,7\nAS,3,9\n", [[1, 5], [2, 7], [3, 9]]),
        ("x\n1.234\n5.678\n", [[1.234], [5.678]]),
        ("sep=;\nx\n1,05\n2\n", [[1.05], [2]]),
        ("sep=,\n1,05\n2,10\n", [[1, 5], [2, 10]]),
        ("nan,inf\n-Infinity,NaN\n", [[np.nan, np.inf], [-np.inf, np.nan]]),
        ('"1,234.5","1,000"\n', [[1234.5, 1000]]),
        ("1.234,5;1.000\n", [[1234.5, 1000]]),
        ("1\xa0234,5\t2 000\n", [[1234.5, 2000]]),
        ("1\xa0234,5;2\n".encode("cp1252"), [[1234.5, 2]]),
        ("−1.6|−0.7\n−0.8|2.5\n", [[-1.6, -0.7], [-0.8, 2.5]]),
        ("1,234;0,567\n", [[1.234, 0.567]]),
        ("1,2340;5,678\n", [[1.234, 5.678]]),
        ("0e0,1\n1,0\n", [[0, 1], [1, 0]]),
        ("rs1, A, G, 0, 1, 2\n", [[0, 1, 2]]),
        ("rs1,A,G,NA,NA\nrs2,C,T,2,1\n", [[np.nan, np.nan], [2, 1]]),
        ("0,1,2\n0.5,1.5,2.5\n", [[0.5, 1.5, 2.5]]),
        ("0,1\n0.5,1.0\n", [[0.5, 1]]),
        ("land,1990,2000\nx,1.5,2.5\n", [[1.5, 2.5]]),
        ("My matrix\n1 2 3\n2 5 6\n", [[1, 2, 3], [2, 5, 6]]),
    ],
)
def test_tables(read, content, expected):
    assert_array_equal(read(content), np.array(expected, float), strict=True)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("1,2,3\n\n4,5\n", "ragged: line 3 has 2 values.*line 1 has 3"),
        ("1,2\n3,4,5\n", "ragged: line 2"),
        ("1,,3\n4,5,6\n", "line 1, column 2 is empty.*nan"),
        (",2,3\n4,5,6\n", "line 1, column 1 is empty"),
        ("a,b\n,1\n,2\n", "line 2, column 1 is empty"),
        ('x\n1.5\n""\n2.5\n', "line 3, column 1 is empty"),
        ("a,b,c\n1,2,\n3,4,\n", "line 2, column 3 is empty"),
        ("a,b\n1,5,2,5\n", "header on line 1 has 2 cells"),
        ("1,oops,3\n4,5,6\n", "line 1, column 2 is 'oops'"),
        ("oops,2\n4,5\n", "line 1, column 1 is 'oops'"),
        ("oops,2,3\n", "line 1, column 1 is 'oops'"),
        ("1.5x\n2\n3\n", "line 1, column 1 is '1.5x'"),
        ("x\noops\n3\n", "line 2 has 'oops'"),
        ("#N/A,1\n1,2\n", "line 1, column 1 is '#N/A'"),
        ("1 kg,2 kg\n3,4\n", "line 1, column 1 is '1 kg'"),
        ("1;2;3\n4,5,6\n7,8,9\n", "line 1"),
        ("1,2\n3,1_0\n", "line 2, column 2 is '1_0'"),
        ("1,2\n3,4\nx,y\n5,6\n", "line 3, column 1 is 'x'"),
        ("1,(2+3j)\n", r"'\(2\+3j\)', which is not a real number"),
        ("1,5;2,5\n3.5;4\n", "line 2, column 1 is '3.5', with another decimal mark"),
        ("7;1,234\n8;9\n", "line 1 has '1,234', which is ambiguous: 1.234 or 1234"),
        ('7,"1,234"\n', "'1,234', which is ambiguous"),
        ("7;1.234\n", "'1.234', which is ambiguous"),
        ("1,5\n2,05\n", "line 2 is '2,05'.*sep=;"),
        ("1,5\t\n2,5\t\n", "line 1 is '1,5'.*sep=;"),
        ("x\n1,5\n2,5\n", "line 2 is '1,5'.*sep=;"),
        ("4 5 2\n1 2 7\n4 5 9\n", "without its banner.*%%MatrixMarket"),
        ("% a note\n4 5 2\n1 2\n4 5\n", "without its banner"),
        ("2 1\n1.5\n2.5\n", "without its banner"),
        ("a,1,7\nb,3,4\nTotal,4,11\n", "line 3 is labelled 'Total'"),
        ('1,2\n"3,4\n5,6\n', "line 2.*quotation"),
        ("a,b\n7,1.5,2\n9,3,4\n", "has 2 cells.*index=True"),
        ("x,USD 5,1\ny,USD 7,2\n", "column 2 is 'USD 5'.*index=2"),
        ("x,a,b\nr1,A,n/a\nr2,C,2\n", "line 2, column 3 is 'n/a'"),
        ("r1,,\n\nr2,1,2\n", "line 1, column 2 is empty"),
        ("5%,1\n6%,2\npending,3\n", "column 1 is '5%'"),
        ("Имя,Значение\n1,2\n".encode("utf-16-le"), "unknown format"),
        ("一,名前\n1,2\n".encode("utf-16-be"), "unknown format|no row of numbers"),
        ("a,b\n", "no row of numbers"),
    ],
)
def test_doubtful_tables_are_refused(read, content, cause):
    assert_refused(read, content, cause)


@pytest.mark.parametrize(
    ("text_above", "numbers", "option"),
    [
        ("Sample,m1,m2\n", "1087120,0,1\n1085618,2,1\n", "index"),
        ("", "1087120,1,0\n1085618,2,1\n", "index"),
        ("user_id,x\n", "17,5\n4,6\n", "index"),
        ("year,x\n", "1990,5\n2000,6\n", "index"),
        ("", "0,1.5\n1,2.5\n", "index"),
        ("", "7,1.5\n8,2\n9,3\n10,1\n", "index"),
        ("", "400,450,500\n0.5,0.25,0.75\n", "header"),
        ("", "400,450,500\n0.5,0,0.75\n", "header"),
        ("", "400,450,500\n12,15,11\n", "header"),
        ("", "4000,3998,3996\n0.5,0.25,0.75\n", "header"),
        ("", "0,1,2\n5,6,7\n", "header"),
        ("", "0,1\n0.1,0.995\n", "header"),
        ("", "2019,2020\n5,3\n", "header"),
        ("", "0\n0.5\n", "header"),
        ("", "1,2,3,4\n.5,.5,.5,.5\n", "header"),
        ("light,light,dark\n", "400,450,500\n0.5,0.25,0.75\n", "header"),
        ("Trial\n", "1,2,3,4\n0,2,1,0\n", "header"),
        ("# my spectra\n", "400,450,500\n0.5,0.25,0.75\n", "header"),
    ],
)
def test_numbers_that_may_be_labels_need_an_option(read, text_above, numbers, option):
    content = text_above + numbers
    table = np.loadtxt(io.StringIO(numbers), delimiter=",", ndmin=2)
    assert_refused(read, content, f"{option}=True .--{option}.*{option}=False .--no-{option}")
    skipped = table[1:] if option == "header" else table[:, 1:]
    assert_array_equal(read(content, **{option: True}), skipped, strict=True)
    assert_array_equal(read(content, **{option: False}), table, strict=True)


@pytest.mark.parametrize(
    "content",
    [
        "snp,a1,a2,1,2,3\nrs1,A,G,2,0,1\n",
        "Sample,0.5,1.5,2.5\nx,2,0,1\n",
        "Spectra\nnm 400 450 500\nx 2 0 1\n",
    ],
)
def test_numbers_that_may_name_the_columns_of_labelled_rows(read, content):
    assert_refused(read, content, "may be a header or data.*header=True")
    assert_array_equal(read(content, header=True), [[2, 0, 1]])


def test_a_pivot_table_with_years_below_its_first_header(read):
    long = pd.DataFrame({"land": list("xxyy"), "year": [1990, 2000] * 2, "rain": np.ravel(X)})
    content = long.pivot(index="land", columns="year").to_csv()
    assert_refused(read, content, "line 3, column 2 is empty.*empty='skip'")
    assert_array_equal(read(content, empty="skip"), X)


def test_identifiers_beside_an_index(read):
    content = pd.DataFrame({"user_id": [17, 4], "x": [1.5, 2.5]}).to_csv()
    assert_refused(read, content, "'user_id' may be labels.*index=2 .--index-columns 2.*index=True")
    assert_array_equal(read(content, index=2), [[1.5], [2.5]])
    assert_array_equal(read(content, index=True), [[17, 1.5], [4, 2.5]])


@pytest.mark.parametrize("header", [None, True, False])
@pytest.mark.parametrize("delimiter", [",", " ", "\t"])
@pytest.mark.parametrize(
    ("x", "fmt", "names"),
    [
        (X, "%.18e", "a b"),
        (X, "%g", "400 450"),
        ([[0, 1], [7, 3]], "%d", "a b"),
        ([[7]], "%g", "a"),
    ],
)
def test_numpy_writes_its_header_as_a_comment(read, header, delimiter, x, fmt, names):
    file = io.StringIO()
    np.savetxt(file, x, fmt, delimiter, header="Run\n" + names.replace(" ", delimiter))
    assert_array_equal(read(file.getvalue(), header=header), x)


@pytest.mark.parametrize(
    "content",
    ["# a note\n1.5,-2\n3,4.25\n", "A note\n1.5,-2\n3,4.25\n", "# a note\n400 450\n0.5 0.25\n"],
)
def test_a_stated_header_that_could_be_either_of_two_lines(read, content):
    with pytest.raises(ValueError, match=r"header may be line 1 .* or line 2 .*header=False"):
        read(content, header=True)


def with_gaps(x):
    """`x`, and copies of it with NaN in a row, a column or a corner."""
    yield x
    for gap in np.s_[0], np.s_[1], np.s_[-1], np.s_[:, 0], np.s_[:, -1], np.s_[0, 0]:
        copy = x.astype(float)
        copy[gap] = np.nan
        if not np.isnan(copy).all():
            yield copy


@pytest.mark.parametrize("has_names", [False, True])
@pytest.mark.parametrize("width", [1, 2, 4])
def test_what_pandas_saves_is_read_whole_or_refused(tmp_path, has_names, width):
    path = tmp_path / "m.csv"
    rng = np.random.default_rng(0)
    decimals = rng.standard_normal((3, width))
    tables = [*with_gaps(decimals), rng.integers(3, 99, (3, width))]
    for x, header, index, delimiter in itertools.product(tables, *[(False, True)] * 2, ",\t"):
        frame = pd.DataFrame(x)
        if has_names:
            frame = pd.DataFrame(x, list("xyz"), list("abcd")[:width])
        frame.to_csv(path, header=header, index=index, sep=delimiter)
        text = path.read_text()

        stated = open_any(path, labels=Labels(header, index, "nan"))
        assert_array_equal(stated.in_memory.values, x, err_msg=text)

        try:
            assert_array_equal(open_any(path).in_memory.values, x, err_msg=text)
        except ValueError as error:
            assert re.search("header=|index=|empty=", str(error)), text  # noqa: PT017
            has_bare_numbers = not has_names and (index != header)
            assert np.isnan(x).any() or (has_bare_numbers and (index or x is not decimals)), text


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        ("gene,7,x\n11,1.5,-2\n5,3,4.25\n", {"header": True, "index": True}, X),
        ("a,b\n1.5,-2\n3,4.25\n", {"header": True}, X),
        ("first name second name\n1.5 -2\n3 4.25\n", {"header": True}, X),
        ("a,b\n11,1.5,-2\n5,3,4.25\n", {"index": True}, X),
        ("x,1.5,-2\nTotal,3,4.25\n", {"index": True}, X),
        ("1,rs1,7,1.5,-2\n1,rs2,9,3,4.25\n", {"index": 3}, X),
        ("1,,3\n", {"empty": "nan"}, [[1, np.nan, 3]]),
        ("id,a\n1,5\n2,7\n", {"index": False}, [[1, 5], [2, 7]]),
        ("4 5 2\n1 2 7\n4 5 9\n", {"header": False}, [[4, 5, 2], [1, 2, 7], [4, 5, 9]]),
    ],
)
def test_options_overrule_the_content(read, content, options, expected):
    assert_array_equal(read(content, **options), expected)


def test_options_that_make_no_sense(read):
    with pytest.raises(TypeError, match="header must be True, False or None, not 0"):
        read("1,2\n", header=0)
    with pytest.raises(TypeError, match=r"index must be .*, not 1"):
        read("1,2\n", index=1)
    with pytest.raises(ValueError, match="empty must be 'nan', 'skip' or None, not 0"):
        read("1,2\n", empty=0)
    with pytest.raises(ValueError, match="no row of numbers below the header"):
        read("1,2\n", header=True)
    with pytest.raises(ValueError, match="no column of numbers beside the index"):
        read("1\n2\n", index=True)


@pytest.mark.parametrize("command", ["info", "plan", "multiply"])
def test_the_commands_take_the_options(tmp_path, client, command):
    path, output = str(tmp_path / "m.csv"), str(tmp_path / "c.npy")
    (tmp_path / "m.csv").write_text("9,7,8\n11,1.5,-2\n5,3,4.25\n")
    where = ["--scheduler", client.scheduler.address]
    rest = {"info": [], "plan": [path], "multiply": [path, "-o", output, *where]}[command]
    result = CliRunner().invoke(main, [command, path, *rest, "--header", "--index"])
    assert result.exit_code == 0, result.stderr
    assert re.search("2 ?[x×] ?2", result.stdout)
    if command == "multiply":
        assert_array_equal(np.load(output), np.matmul(X, X))


def test_the_commands_take_empty_cells_and_several_label_columns(tmp_path):
    (tmp_path / "m.csv").write_text("7,9,1.5,\n8,3,4.25,\n")
    line = ["info", str(tmp_path / "m.csv"), "--index-columns", "2"]
    assert "--empty nan" in CliRunner().invoke(main, line).stderr
    assert "2 x 2" in CliRunner().invoke(main, [*line, "--empty", "nan"]).stdout
    assert "2 x 1" in CliRunner().invoke(main, [*line, "--empty", "skip"]).stdout
    assert "cannot go with --no-index" in CliRunner().invoke(main, [*line, "--no-index"]).stderr


@pytest.mark.parametrize(
    ("content", "line", "axis", "position"),
    [
        ("1.5,-2\n,\n3,4.25\n", 2, 0, 1),
        ("\t\n1.5\t-2\n3\t4.25\n", 1, 0, 0),
        ('a;b\n"";""\n1.5;-2\n3;4.25\n', 2, 0, 0),
        ("a,b\n1.5,-2\n3,4.25\n,\n", 4, 0, 2),
        (",a,b\nx,,\ny,1.5,-2\nz,3,4.25\n", 2, 0, 0),
        (",1.5,-2\n,3,4.25\n", 1, 1, 0),
        ("1.5,-2,\n3,4.25,\n", 1, 1, 2),
    ],
)
def test_an_empty_row_or_column_may_be_nan(read, content, line, axis, position):
    assert_refused(read, content, f"line {line}, column . is empty.*empty='nan'.*empty='skip'")
    assert_array_equal(read(content, empty="skip"), X)
    assert_array_equal(read(content, empty="nan"), np.insert(X, position, np.nan, axis))


@pytest.mark.parametrize("entries", ["1 2 7\n2 3 9", "1 2 7\n2 3"])
def test_a_pattern_with_a_third_column(read, entries):
    content = f"%%MatrixMarket matrix coordinate pattern general\n2 3 2\n{entries}\n"
    assert_refused(read, content, "'pattern', but line 3 has a third column; write 'real'")


@pytest.mark.parametrize(
    ("content", "rows", "columns"),
    [
        (",a,b\nx,1.5,-2\ny,3,4.25\n", ("x", "y"), ("a", "b")),
        ('"a" "b"\n"x" 1.5 -2\n"y" 3 4.25\n', ("x", "y"), ("a", "b")),
        ("# a,b\n1.5,-2\n3,4.25\n", None, ("a", "b")),
        ("length,width\nm,m\n1.5,-2\n3,4.25\n", None, ("length", "width")),
        (",kind,name,a,b\n0,u,x,1.5,-2\n1,u,y,3,4.25\n", ("x", "y"), ("a", "b")),
        (",0,1\n17,1.5,-2\n4,3,4.25\n", (17, 4), range(2)),
        (",0,1\n0,1.5,-2\n1,3,4.25\n", range(2), range(2)),
        ('"","V1","V2"\n"1",1.5,-2\n"2",3,4.25\n', range(1, 3), None),
    ],
)
def test_only_real_names_are_labels(tmp_path, content, rows, columns):
    (tmp_path / "m.csv").write_text(content)
    assert labels_of(mp.load(tmp_path / "m.csv")) == (rows, columns)
    assert labels_of(mp.load(tmp_path / "m.csv", precision="float32")) == (rows, columns)


@pytest.fixture
def labelled_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    weights = pd.DataFrame([[1.0, 10.0]], index=["mix"], columns=["a", "b"])
    prices = pd.DataFrame([[2.0], [1.0]], index=["b", "a"], columns=["cost"])
    weights.to_csv("weights.csv")
    prices.to_csv("prices.csv")
    prices.T.to_csv("prices_across.csv")
    prices.rename(index={"a": "c"}).to_csv("others.csv")
    return weights, prices


def test_tables_are_paired_by_their_labels(labelled_files):
    weights, prices = labelled_files
    assert_array_equal((mp.load("weights.csv") @ mp.load("prices.csv")).compute(), [[21]])
    assert_array_equal(mp.gemm(weights, mp.load("prices.csv")).compute(), [[21]])
    assert_array_equal(mp.gemm(mp.load("weights.csv"), prices).compute(), [[21]])
    by_position = mp.load("weights.csv", header=False) @ mp.load("prices.csv")
    assert_array_equal(by_position.compute(), [[12]])
    with pytest.raises(ValueError, match="'a' meets 'b'"):
        mp.load("weights.csv") @ mp.load("others.csv")
    with pytest.raises(ValueError, match="'a' meets 'b'"):
        mp.load("weights.csv") + mp.load("prices_across.csv")


def test_labels_that_count_are_aligned_with_the_same_numbers_in_another_order(tmp_path):
    pd.DataFrame([[1.5, 10.5]], ["x"], [1, 2]).to_csv(tmp_path / "a.csv")
    pd.DataFrame([[2.0], [1.0]], [2, 1], ["y"]).to_csv(tmp_path / "b.csv")
    a, b = (mp.load(tmp_path / name, header=True, index=True) for name in ("a.csv", "b.csv"))
    assert_array_equal((a @ b).compute(), [[22.5]])


@pytest.mark.parametrize("second", [["prices.csv"], ["prices_across.csv", "--transpose-b"]])
def test_the_command_pairs_tables_by_their_labels(labelled_files, client, second):
    where = ["--scheduler", client.scheduler.address]
    result = CliRunner().invoke(main, ["multiply", "weights.csv", *second, "-o", "c.npy", *where])
    assert result.exit_code == 0, result.stderr
    assert_array_equal(np.load("c.npy"), [[21]])
    assert float(re.search(r"error +(\S+)", result.stdout)[1]) < 1e-14


@pytest.mark.parametrize(
    "files", [["weights.csv", "others.csv"], ["prices.csv", "weights.csv", "--c", "square.csv"]]
)
def test_the_command_refuses_labels_that_disagree(labelled_files, client, files):
    pd.DataFrame(np.eye(2), ["a", "b"], ["a", "b"]).to_csv("square.csv")
    where = ["--scheduler", client.scheduler.address]
    result = CliRunner().invoke(main, ["multiply", *files, "-o", "c.npy", *where])
    assert result.exit_code != 0
    assert re.search("labels of .* different orders: '.' meets '.'", result.stderr)
    assert not os.path.exists("c.npy")


def export(rng, x, typo=False):
    """`x` as some spreadsheet might save it."""
    delimiter, mark = str(rng.choice(list(",;\t"))), str(rng.choice(list(".,")))
    rows = [[repr(value).replace(".", mark) for value in row] for row in x.tolist()]
    if typo:
        rows[rng.integers(len(x))][rng.integers(x.shape[1])] += "x"
    has_labels, has_header, has_title, has_gap, is_padded = rng.random(5) < 0.5
    if has_labels:
        rows = [[f"row {index}", *row] for index, row in enumerate(rows)]
    if has_header:
        rows.insert(0, [f"col {index}" for index in range(len(rows[0]))])
    if has_gap:
        rows.insert(rng.integers(len(rows)), [])
    if has_title:
        rows[:0] = [["Trial 3, final"], []]
    width = max(map(len, rows)) + 1 if is_padded else 0
    text = io.StringIO()
    quoting = int(rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))
    writer = csv.writer(text, delimiter=delimiter, quoting=quoting)
    writer.writerows(row + [""] * (width - len(row)) for row in rows)
    return text.getvalue().encode(str(rng.choice(["utf-8", "utf-8-sig", "utf-16"])))


def test_random_exports_read_back_and_no_typo_passes(read):
    rng = np.random.default_rng(0)
    for _ in range(200):
        x = rng.standard_normal((rng.integers(2, 6), rng.integers(1, 6))) * 10.0 ** rng.integers(
            -9, 9
        )
        assert_array_equal(read(export(rng, x), empty="skip"), x)
        assert_refused(read, export(rng, x, typo=True), "line", empty="skip")


@pytest.mark.parametrize("layout", [np.asarray, sparse.coo_array])
@pytest.mark.parametrize("symmetry", ["general", "symmetric", "skew-symmetric"])
@pytest.mark.parametrize("dtype", ["f8", "i8"])
def test_matrix_market_as_scipy_writes_it(read, layout, symmetry, dtype):
    x = np.random.default_rng(0).integers(-3, 4, (5, 5)).astype(dtype)
    x = {"general": x[:3], "symmetric": x + x.T, "skew-symmetric": x - x.T}[symmetry]
    file = io.BytesIO()
    scipy.io.mmwrite(file, layout(x), comment="a note", symmetry=symmetry)
    assert_array_equal(read(file.getvalue()), x.astype(float), strict=True)
    assert_array_equal(read(gzip.compress(file.getvalue())), x)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("coordinate pattern symmetric\n2 2 2\n2 1\n2 2", [[0, 1], [1, 1]]),
        ("COORDINATE Real General\r\n\r\n1 2 2\r\n1 2 +1.5D+03\r\n1 2 1\r\n", [[0, 1501]]),
        ("coordinate real general\n1 2 0\n", [[0, 0]]),
        ("array real general\n0 2\n", np.empty((0, 2))),
    ],
)
def test_matrix_market_by_hand(read, body, expected):
    assert_array_equal(read(f"\ufeff%%MatrixMarket matrix {body}"), expected)


def test_a_sparse_file_stays_sparse(tmp_path):
    path = tmp_path / "m.mtx"
    path.write_text("%%MatrixMarket matrix coordinate real general\n1000000 1000000 1\n9 8 2.5\n")
    matrix = mp.load(path, chunks=((10, 10**6 - 10),) * 2)
    assert matrix.shape == (10**6, 10**6)
    assert_array_equal(matrix[8:9, 6:8].compute(), [[0, 2.5]])


@pytest.mark.parametrize(("name", "pack"), [("m.gz", bytes), ("m.xz", gzip.compress)])
def test_the_extension_does_not_decide_the_compression(tmp_path, name, pack):
    (tmp_path / name).write_bytes(pack(b"1.5,-2\n3,4.25\n"))
    assert_array_equal(mp.load(tmp_path / name).compute(), X)


@pytest.mark.parametrize("pack", [bytes, bz2.compress])
def test_a_long_file_whose_only_wide_character_is_at_its_end(read, pack):
    x = np.random.default_rng(0).random((600, 100))
    text = "".join(",".join(map(repr, row)) + "\n" for row in x.tolist()) + ",".join(["−1"] * 100)
    assert_array_equal(read(pack(text.encode())), np.vstack([x, -np.ones(100)]))


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("coordinate complex general\n1 1 1\n1 1 1 1\n", "complex"),
        ("coordinate real\n1 1 0\n", "banner"),
        ("coordinate real general\n1 1\n", "line 2"),
        ("coordinate real general\n2 2 3\n1 1 2\n1 2 1,5\n2 2 3\n", "line 4 is '1 2 1,5'"),
        ("coordinate integer general\n1 1 1\n1 1 1.5\n", "line 3"),
        ("coordinate real general\n1 1 1\n0 0 1\n", r"\(0, 0\) is outside"),
        ("coordinate real general\n9 9 99999999999\n1 1 1\n", "claims 99999999999 entries"),
        ("coordinate real general\n99999999999 9 1\n1 1 1\n", "claims the shape"),
        ("coordinate real symmetric\n2 2 2\n1 2 1\n2 1 1\n", "both"),
        ("array real general\n9999999 9999999\n1\n", "holds 1"),
        ("array real symmetric\n2 2\n1\n2\n", "claims 3 entries"),
        ("array real symmetric\n2 1\n1\n2\n", "marked symmetric"),
    ],
)
def test_bad_matrix_market_is_refused(read, body, cause):
    assert_refused(read, f"%%MatrixMarket matrix {body}", cause)
