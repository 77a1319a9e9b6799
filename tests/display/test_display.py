"""HTML reprs and plots."""

import base64
import io
import re
import sys
from pathlib import Path
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
from matplotlib import pyplot
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

import dask_gemm_mp as mp
from dask_gemm_mp.cli import cases
from dask_gemm_mp.display import bench_plots, html, legend, text
from dask_gemm_mp.tile import formats, maps
from dask_gemm_mp.tile.table import TileTable
from support import ALL_SIX, FORMATS

COLOURS = {f.name: f.colour.lower() for f in formats.FORMATS}
MIXES = ["100D:0S", "80D:20S", "0D:100S"]


@pytest.fixture(autouse=True)
def _no_windows():
    matplotlib.use("agg")
    yield
    pyplot.close("all")


def table_rows(markup):
    """The cells of every row by its first. Parsing as XML also shows that all tags close."""
    rows = ElementTree.fromstring(markup).iter("tr")
    cells = [["".join(cell.itertext()).strip() for cell in row] for row in rows]
    return {first: rest for first, *rest in cells}


def pixel_colours(markup):
    (data,) = re.findall(r'base64,([^"]+)"', markup)
    return np.apply_along_axis(
        to_hex, 2, pyplot.imread(io.BytesIO(base64.b64decode(data)))[5::10, 5::10]
    )


def test_array_shows_shares_and_bytes_without_computing(no_compute):
    A = mp.standard_normal((1024, 1024), chunks=256, precision="25D:75H")
    rows = table_rows(A._repr_html_())
    assert rows["Bytes"] == ["3.50 MiB", "512.00 KiB"]
    assert rows["Against FP64"] == ["43.8% of 8.00 MiB"]
    assert rows["Shape"] == ["(1024, 1024)", "(256, 256)"]
    assert rows["float64"] == ["25.0%", "4", "2.00 MiB"]
    assert rows["float16"] == ["75.0%", "12", "1.50 MiB"]
    assert "float32" not in rows


def test_factored_tiles_show_their_ranks_and_real_bytes():
    factors = np.zeros((2, 2, 4), np.int32)
    factors[0, 1], factors[1, 0] = (1, 2, 0, 1), (0, 5, 0, 0)
    codes = maps.codes_of(mp.PrecisionMap([list("DD"), list("SZ")]))
    markup = html.array(TileTable(((10, 10), (10, 10)), codes, factors=factors), "float64", 1)
    rows = table_rows(markup)
    assert rows["Factors"] == ["2 of 4 tiles, rank 4 to 5, mean 4.5"]
    assert rows["float64"] == ["25.0%", "1", "800 B"]
    assert rows["rank 1–4"] == ["25.0%", "1", f"{17 * 20 + 4 * 8} B"]
    assert rows["rank 5–8"] == ["25.0%", "1", f"{20 * 20 + 5 * 8} B"]
    assert rows["Bytes"] == [text.size(800 + 372 + 440), "800 B"]
    assert "float32" not in rows
    labels = ["float64", "rank 1–4", "rank 5–8", "zero"]
    drawn = pixel_colours(markup)[::10, ::10].ravel().tolist()
    assert drawn == [legend.colour(label).lower() for label in labels]
    assert len(set(drawn)) == 4


def test_reprs_plans_and_profiles_show_ranks():
    x = np.random.default_rng(0).standard_normal((128, 128))
    x[:64, 64:] = x[:64, :3] @ x[:3, :64]
    A, B = mp.asarray(x, chunks=64, tol=1e-10), mp.standard_normal((128, 192), chunks=64)
    assert repr(A).endswith(", factored=1/4, ranks=3..3>")
    plan = mp.plan(A, B)
    with mp.profile() as profile:
        (A @ B).compute()
    for shown, label, value in [
        (plan, "left factors", "1 of 4 tiles, rank 3 to 3, mean 3.0"),
        (mp.plan(B.T, A), "right factors", "1 of 4 tiles, rank 3 to 3, mean 3.0"),
        (plan, "from factors", "3 of 12 tile products (25.0%)"),
        (profile, "from factors", "3 tile products, at mean rank 3.0"),
    ]:
        assert re.search(f"{label} +{re.escape(value)}", repr(shown))
        assert table_rows(shown._repr_html_())[label.capitalize()] == [value]
    assert "factor" not in repr(B) + B._repr_html_() + repr(mp.plan(B, B.T))


def test_uneven_tiles_are_drawn_to_scale_in_their_colours():
    names = [["float64", "float32"], ["bfloat16", "float8_e5m2"]]
    A = mp.asarray(np.ones((20, 10)), chunks=((15, 5), (2, 8)), precision=names)
    expected = np.vectorize(COLOURS.get)(names).repeat((15, 5), 0).repeat((2, 8), 1)
    np.testing.assert_array_equal(pixel_colours(A._repr_html_()), expected)


def test_dropped_tiles_are_grey_and_take_no_bytes():
    markup = mp.eye(4, chunks=2)._repr_html_()
    assert table_rows(markup)["zero"] == ["50.0%", "2", "0 B"]
    assert pixel_colours(markup)[0, -1] == COLOURS["zero"]


@pytest.mark.parametrize("tiles", [100, 1000])
def test_reprs_stay_small(tiles):
    precision = mp.PrecisionMap.random((tiles, tiles), ALL_SIX)
    whole = html.array(TileTable(((1024,) * tiles,) * 2, maps.codes_of(precision)), "float64", 1)
    for markup in (whole, precision._repr_html_()):
        assert len(markup) < 32_000
        assert set(FORMATS) <= set(table_rows(markup))


@pytest.mark.parametrize("shape", [(0, 0), (0, 5), (5, 0), (1, 1), (10**6, 2), (2, 10**6)])
def test_any_shape_has_a_visible_picture(shape, no_compute):
    markup = mp.standard_normal(shape, chunks=10**4)._repr_html_()
    assert table_rows(markup)["Shape"][0] == str(shape)
    frame = ElementTree.fromstring(markup).find(".//div[@title]").get("style")
    assert [20 <= int(n) <= 200 for n in re.findall(r"(?:width|height): (\d+)px", frame)] == [
        True
    ] * 2
    assert ("<img" in markup) == (0 not in shape)


def test_outlines_part_tiles_and_hide_none():
    A = mp.asarray(
        np.ones((200, 200)), chunks=((100, 1, 99), (200,)), precision=[["D"], ["S"], ["D"]]
    )
    (data,) = re.findall(r'base64,([^"]+)"', A._repr_html_())
    column = pyplot.imread(io.BytesIO(base64.b64decode(data)))[:, 0]
    assert np.flatnonzero(column[:, 3] < 1).tolist() == [101]
    assert to_hex(column[100]) == COLOURS["float32"]


# The part that we use of what JupyterLab allows, from its packages/apputils/src/sanitizer.ts.
SAFE_TAGS = {"div", "span", "img", "table", "thead", "tbody", "tr", "th", "td"}
SAFE_ATTRIBUTES = {"img": {"alt", "src", "width", "height"}, "td": {"colspan"}, "th": {"colspan"}}
LENGTH = r"(0|-?[\d.]+(px|em|%))"
SAFE_STYLES = {
    "background": "#[0-9A-F]{6}",
    "border|border-bottom": r"1px solid #\d+",
    "border-collapse": "collapse",
    "box-sizing": "content-box",
    "display": "block|inline-block|flex",
    "line-height": r"[\d.]+",
    "margin|padding": f"({LENGTH} ?){{1,4}}",
    "margin-right|margin-top|padding-left|font-size|height|max-width": LENGTH,
    "width|table-layout|overflow-x": f"auto|{LENGTH}",
    "text-align": "left|right|center",
    "vertical-align": f"top|middle|{LENGTH}",
    "white-space": "nowrap",
}


def test_reprs_survive_in_an_untrusted_notebook():
    A = mp.standard_normal((8, 8), chunks=4, precision="50D:50S")
    with mp.profile() as profile:
        (A @ A).compute()
    lost = set()
    for shown in (A, A.precision, mp.plan(A, A), profile):
        for element in ElementTree.fromstring(shown._repr_html_()).iter():
            assert element.tag in SAFE_TAGS
            assert set(element.attrib) <= {"style", "title", *SAFE_ATTRIBUTES.get(element.tag, ())}
            for name, value in re.findall(r"([\w-]+): ([^;]+)", element.get("style", "")):
                rules = (rule for names, rule in SAFE_STYLES.items() if name in names.split("|"))
                if not any(re.fullmatch(rule, value) for rule in rules):
                    lost.add(name)
    # Without these, text inherits its colour and a zoomed picture is smoothed.
    assert lost == {"color", "image-rendering"}


def test_formats_stand_apart_from_activities_whose_times_add_up():
    amounts = {
        "flops": {"float64": 1e9, "float32": 3e9},
        "kernel": {"float64": 1, "float32": 2},
        "convert": {"float32": 0.25, "float16": 0.125, "result": 0.5, "compression": 0.125},
        "check": {"probes": 4},
        "bytes": {"float16": 2048},
        "worker": {"busy": 8.5, "waiting": 1, "idle": 0.5, "sent": 4096},
    }
    flat = {(q, label): n for q, own in amounts.items() for label, n in own.items()}
    tables = ElementTree.fromstring(html.profile(flat, 5, 1e-9)).iter("table")
    facts, times, by_format = (table_rows(ElementTree.tostring(table)) for table in tables)
    assert (facts["Bytes moved"], facts["Error"]) == (["4.00 KiB"], ["1.0e-09"])
    assert times == {
        "Activity": ["Share of time", "All threads"],
        "float64": ["10.0%", "1.000 s"],
        "float32": ["20.0%", "2.000 s"],
        "conversion": ["8.8%", "0.875 s"],
        "compression": ["1.2%", "0.125 s"],
        "checks": ["40.0%", "4.000 s"],
        "other work": ["5.0%", "0.500 s"],
        "waiting for tiles": ["10.0%", "1.000 s"],
        "idle": ["5.0%", "0.500 s"],
    }
    assert by_format == {
        "Format": ["Share of flops", "Flops", "Gflop/s a thread", "Sent in panels"],
        "float64": ["25.0%", "1.00 Gflop", "1.0", ""],
        "float32": ["75.0%", "3.00 Gflop", "1.5", ""],
        "float16": ["0.0%", "0 flop", "", "2.00 KiB"],
    }


def test_the_manual_explains_every_activity():
    manual = (Path(__file__).parents[2] / "docs" / "profiling.md").read_text()
    assert [name for name in legend.ACTIVITIES if f"| {name} |" not in manual] == []


def test_plan_shows_formats_skipped_flops_and_notes(no_compute):
    A = mp.standard_normal((64, 64), chunks=32, precision="float32")
    rows = table_rows(mp.plan(mp.eye(64, chunks=32), A, grid=(2, 2))._repr_html_())
    assert rows["float64"] == rows["skipped"] == ["50.0%", "262.14 kflop"]
    assert rows["Grid"] == ["2 x 2 on 4 workers (cpu)"]
    assert "symmetric" in mp.plan(A, A.T)._repr_html_()
    assert COLOURS["tf32"] in mp.plan(A, A, compute="tf32", device="gpu")._repr_html_().lower()


def test_profile_shows_what_ran():
    A = mp.standard_normal((100, 100), precision="float32")
    with mp.profile() as profile:
        assert "float32" not in table_rows(profile._repr_html_())
        (A @ A).compute()
    rows = table_rows(profile._repr_html_())
    assert rows["float32"][:2] == ["100.0%", "2.00 Mflop"]
    assert rows["Wall time"] == [f"{profile.wall_time:.3f} s"]


def test_text_is_escaped():
    tag, codes = "<b>&</b>", np.full((1, 1), formats.FLOAT64.code, np.uint8)
    for markup in (
        html.array(TileTable(((1,), (1,)), codes), tag, 1),
        html.plan([(tag, tag)], {tag: 1}, codes, [(1,), (1,)]),
    ):
        assert "<b>" not in markup
        assert tag in "".join(ElementTree.fromstring(markup).itertext())


def test_reprs_take_their_text_colour_from_the_theme_and_need_no_scripts():
    A = mp.standard_normal((8, 8), chunks=4)
    for shown in (A, A.precision, mp.plan(A, A), mp.Profile()):
        markup = shown._repr_html_()
        assert re.findall(r"\bcolor: ([^;\"]+)", markup) == [
            "var(--jp-content-font-color1, inherit)"
        ]
        assert not re.search("<script|<style|http", markup)


def test_a_small_share_does_not_read_as_none():
    shares = 0, 1e-6, 0.5, 1 - 1e-6, 1
    assert [text.percent(s) for s in shares] == ["0.0%", "<0.1%", "50.0%", ">99.9%", "100.0%"]


def test_map_plot_has_the_colour_of_each_tile():
    precision = mp.PrecisionMap.random((5, 8), ALL_SIX)
    ax = precision.plot()
    drawn = np.apply_along_axis(to_hex, 2, ax.images[0].get_array().data / 255)
    np.testing.assert_array_equal(drawn, np.vectorize(COLOURS.get)(precision.names))
    assert [label.get_text().split()[0] for label in ax.get_legend().get_texts()] == FORMATS
    assert pyplot.get_fignums() == [ax.figure.number]
    ax.figure.canvas.draw()


def test_plots_on_given_axes_make_no_figure():
    A, axes = mp.standard_normal((8, 8), chunks=4), Figure().subplots(1, 3)
    assert A.precision.plot(axes[0]) is axes[0]
    assert mp.plan(A, A).plot(axes[1:]) == tuple(axes[1:])
    assert not pyplot.get_fignums()
    with pytest.raises(ValueError, match="pair of axes"):
        mp.plan(A, A).plot(axes[0])


def test_plan_plot_agrees_with_the_plan(no_compute):
    A = mp.standard_normal((512, 512), chunks=64, precision="30D:70S")
    plan = mp.plan(A, A, grid=(2, 3))
    shares, loads = plan.plot()
    drawn = {to_hex(bar.get_facecolor()): bar.get_width() for bar in shares.patches}
    assert drawn == pytest.approx(
        {COLOURS[name]: 100 * plan.flops[name] / (2 * 512**3) for name in ("float64", "float32")}
    )
    np.testing.assert_allclose(1e9 * sum(bars.datavalues for bars in loads.containers), plan.loads)


def test_a_plan_without_work_shows_and_plots():
    plan = mp.plan(np.ones((4, 0)), np.ones((0, 4)))
    assert "Tasks" in table_rows(plan._repr_html_())
    shares, loads = plan.plot()
    shares.figure.canvas.draw()
    assert not shares.patches
    assert not loads.patches


@pytest.mark.parametrize("sizes", [[512], [1, 2, 3, 4, 5]])
def test_bench_figure_has_a_panel_for_each_size(sizes):
    rows = [{"size": n, "mix": mix, "gflops": 10.0 * n} for n in sizes for mix in MIXES]
    figure = bench_plots.bench_figure(
        rows, {n: 20.0 * n for n in sizes}, {mix: cases.find_shares(mix) for mix in MIXES}
    )
    figure.savefig(io.BytesIO(), dpi=30)
    assert [ax.get_title() for ax in figure.axes] == [f"n = {n}" for n in sizes]
    for ax, n in zip(figure.axes, sizes, strict=True):
        assert [label.get_text() for label in ax.get_xticklabels()] == MIXES
        assert [bar.get_height() / n for bar in ax.patches] == pytest.approx([10, 8, 2, 10])
        assert ax.lines[0].get_ydata()[0] == 20 * n < ax.get_ylim()[1]


def test_bench_figure_takes_any_label_and_no_baseline():
    rows = [{"size": 8, "mix": mix, "gflops": 1.0} for mix in ("bf16", "dask.array")]
    (ax,) = bench_plots.bench_figure(rows, {}, {"bf16": cases.find_shares("bf16")}).axes
    colours = [to_hex(bar.get_facecolor()) for bar in ax.patches]
    assert colours == [COLOURS["bfloat16"], COLOURS["zero"]]
    assert not ax.lines


def test_plots_without_matplotlib_name_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match=r"dask-gemm-mp\[plot\]"):
        mp.PrecisionMap.uniform((2, 2), "D").plot()


def test_int8_has_its_colour_and_follows_the_floats():
    A = mp.standard_normal((8, 8), 4, "25I:25H:50D")
    assert re.search(f"(?si)float64.*float16.*{formats.INT8.colour}.*int8", A._repr_html_())
    patches = A.precision.plot().get_legend().legend_handles
    colours = [to_hex(patch.get_facecolor()) for patch in patches]
    assert colours == [COLOURS[name] for name in ("float64", "float16", "int8")]
