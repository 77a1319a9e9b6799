"""Task names, spans, metrics, reports and the live page."""

import itertools
import math
import os
import re
import shlex
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import distributed
import numpy as np
import pytest
from click.testing import CliRunner
from dask.utils import key_split
from playwright.sync_api import expect, sync_playwright

import dask_gemm_mp as mp
from dask_gemm_mp import dashboard
from dask_gemm_mp.backend import cpu, meter, methods
from dask_gemm_mp.cli import main
from dask_gemm_mp.dashboard import colours
from dask_gemm_mp.display import legend, text
from dask_gemm_mp.runtime import events, reporter
from dask_gemm_mp.tile import formats
from support import normal, stock_cluster

QUIET_CHROMIUM = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
]


def stop_pages(dask_scheduler):
    """Stop the updates of every page of the dashboard that has been opened."""
    for server in dask_scheduler.http_application.applications:
        for path in getattr(server, "app_paths", ()):
            for session in server.get_sessions(path):
                for callback in session.document.session_callbacks:
                    session.document.remove_periodic_callback(callback)


@pytest.fixture
def client(client):
    """The shared cluster, whose pages stop with the test.

    Bokeh goes on updating a page for some seconds after its visitor has left. Dask turns Bokeh's
    validation off for each update, and that switch belongs to the whole process. Another test's
    scheduler, on its own thread, cannot build Dask's status page while the switch is off.
    """
    yield client
    client.run_on_scheduler(stop_pages)


def operand(seed):
    A = mp.standard_normal((256, 256), chunks=64, precision="40D:60S", seed=seed).persist()
    distributed.wait(A)
    return A


def fetch(url):
    with build_opener(ProxyHandler({})).open(url, timeout=30) as response:
        return response.read().decode()


def eventually(read, expected):
    """Metrics come with heartbeats."""
    deadline = time.monotonic() + 30
    while (found := read()) != expected and time.monotonic() < deadline:
        time.sleep(0.05)
    assert found == expected


def on_scheduler(client, function):
    return client.run_on_scheduler(lambda dask_scheduler: function(dask_scheduler))


def flops_by_span(client, outer):
    """The flops by format of each span that is directly inside the latest one named `outer`."""

    def read(scheduler):
        spans = scheduler.extensions["spans"]
        # The metrics page starts with this, which fails if any span is left without tasks.
        assert spans.merge_all().cumulative_worker_metrics
        return [
            {
                activity.removeprefix("flops-"): amount
                for (*_, activity, unit), amount in span.cumulative_worker_metrics.items()
                if unit == "flops"
            }
            for span in spans.spans_search_by_name[outer,][-1].children
            if span.name[-1].startswith("gemm-")
        ]

    return sorted(on_scheduler(client, read), key=len)


def planned(A, B, **options):
    return {name: n for name, n in mp.plan(A, B, **options).flops.items() if n}


def threaded_cluster(workers=2, **options):
    options = {"threads_per_worker": 1, "dashboard_address": "127.0.0.1:0", **options}
    return mp.cluster(workers, processes=False, memory_limit=None, **options)


@pytest.mark.parametrize(
    ("compute", "prefix"),
    [("float64", "gemm_fp64"), ("float32", "gemm_fp32"), (None, "gemm_mixed")],
)
def test_task_stream_separates_formats(client, compute, prefix):
    A = operand(1)
    with distributed.get_task_stream(client) as stream:
        mp.gemm(A, A, compute=compute).compute()
    assert prefix in {key_split(task["key"]) for task in stream.data}


@pytest.mark.parametrize("finish", [lambda C: C, lambda C: C.to_dask().sum()], ids=["own", "dask"])
def test_a_product_is_a_span_with_its_flops(client, finish):
    A = operand(2)
    # A default span ends only once all of its tasks have.
    eventually(lambda: any(client.processing().values()), False)
    finish(A @ A).compute()
    eventually(lambda: flops_by_span(client, "default"), [planned(A, A)])


def test_products_are_separate_spans_inside_a_users_own(client):
    A = operand(3)
    with distributed.span("two products"):
        (mp.gemm(A, A, compute="float32") + A @ A).compute()
    expected = [planned(A, A, compute="float32"), planned(A, A)]
    eventually(lambda: flops_by_span(client, "two products"), expected)


def test_fine_metrics_have_times_by_format(client):
    A = operand(4)
    (A @ A).compute()
    expected = {
        ("execute", "gemm_mixed", f"{quantity}-float{bits}", "seconds")
        for bits in (32, 64)
        for quantity in ("kernel", "convert")
    }
    eventually(lambda: expected - set(on_scheduler(client, metric_keys)), set())


def test_a_factors_compression_ranks_error_and_traffic_are_shown(client, page):
    url, K = dashboard.install(client), mp.testing.covariance(512, chunks=128, tol=1e-10).persist()
    distributed.wait(K)
    with mp.profile() as profile:
        factor = mp.linalg.cholesky(K, tol=1e-8)
    assert profile.errors == [factor.error]
    assert profile.bytes_moved > 8 * 128**2

    def units():
        keys = on_scheduler(client, metric_keys)
        return {key[-2:] for key in keys if key[-2] in ("ranks-products", "convert-compression")}

    eventually(units, {("ranks-products", "count"), ("convert-compression", "seconds")})
    page.goto(url)
    shows(page, "Error", f"{factor.error:.1e}")
    shows(page, "Bytes moved", text.size(profile.bytes_moved))
    expect(fact(page, "From factors")).to_contain_text("tile products, at mean rank")
    wait_for_bars(page, "loads", ["float64", "compression", "checks", "waiting for tiles"])
    assert_times_add_up(page, 2)


def test_screening_and_redoing_are_shown_apart(client, page):
    x, url = normal(1024, 256), dashboard.install(client)
    with mp.profile() as profile:
        assert mp.pairs(x, metric="cosine", above=0.22).nnz > 0
    assert re.search(r"screening +[\d.]+ s\nredoing +[\d.]+ s", repr(profile))
    page.goto(url)
    shows(page, "Flops", text.flops(sum(profile.flops.values())))
    for chart in ("loads", "tasks"):
        wait_for_bars(page, chart, ["screening", "redoing"])
    assert_times_add_up(page, 2)
    expect(page.get_by_role("combobox")).to_contain_text(": pairs")


def test_the_compression_of_a_products_result_is_shown(client, page):
    x, url = mp.testing.points(512)[:, :1], dashboard.install(client)
    K = mp.from_kernel(lambda p, q: 1 / (2 + p + q.T), x, chunks=128, tol=1e-10).persist()
    distributed.wait(K)
    with mp.profile() as profile:
        assert mp.gemm(K, 3 * K, tol=1e-8).persist().ranks.max() > 0
    page.goto(url)
    shows(page, "Error", f"{profile.error:.1e}")
    wait_for_bars(page, "loads", ["float64", "compression", "checks"])
    assert_times_add_up(page, 2)


def metric_keys(scheduler):
    return list(scheduler.cumulative_worker_metrics)


def test_report_has_the_products_of_its_own_block_only(client, tmp_path):
    A, path = operand(5), tmp_path / "report.html"
    dashboard.install(client)
    mp.gemm(A, A, compute="float64").compute()
    with distributed.performance_report(path):
        mp.gemm(A, A, compute="float32").compute()
    assert path.read_text().count(text.flops(2 * 256**3)) == 2  # In all, and in float32.


def test_install_is_idempotent_and_links_the_page(client):
    url = dashboard.install(client)
    assert url == dashboard.install(client) == client.dashboard_link.replace("/status", "/gemm")
    assert fetch(client.dashboard_link).count('href="gemm"') == 1


def test_page_appears_by_itself_under_the_schedulers_prefix():
    with stock_cluster(processes=False, scheduler_kwargs={"http_prefix": "/a/b"}) as client:
        url = f"http://127.0.0.1:{client.scheduler_info()['services']['dashboard']}/a/b/"
        assert 'href="gemm"' not in fetch(url + "status")
        operand(0)
        assert 'href="gemm"' in fetch(url + "gemm")
        assert dashboard.install(client) == url + "gemm"


def test_every_kind_of_task_has_a_colour_of_its_own():
    sources = "".join(path.read_text() for path in Path(mp.__file__).parent.rglob("*.py"))
    kinds = set(re.findall(r'key\(\s*"(gemm_\w+)"', sources))
    chosen = colours.task_colours()
    assert {"gemm_sum", "gemm_block"} <= kinds <= set(chosen)
    assert {"gemm_mixed", "gemm_factors", "cholesky_row", "cholesky_column"} <= set(chosen)
    assert 'survey"' in sources
    assert chosen["survey"] == legend.ACTIVITIES["compression"]
    for fmt in formats.FORMATS:
        assert chosen[f"gemm_{methods.in_format(fmt).name}"] == fmt.colour
    for a, b in itertools.combinations(chosen, 2):
        assert math.dist(*(bytes.fromhex(chosen[kind][1:]) for kind in (a, b))) > 35, (a, b)


def test_a_new_method_gets_a_shade_of_its_format(monkeypatch):
    new = methods.Method()
    new.code, new.name, new.format = len(methods.METHODS), "new", formats.FLOAT64
    monkeypatch.setattr(colours, "METHODS", (methods.in_format(formats.FLOAT64), new))
    chosen = colours.task_colours()
    assert (chosen["gemm_fp64"], chosen["gemm_new"]) == ("#0072B2", "#00446B")


def test_no_dashboard_means_no_page_and_a_profile_outlives_its_cluster():
    with mp.profile() as profile, threaded_cluster(dashboard_address=None) as client:
        assert dashboard.install(client) is None
        A = operand(0)
        (A @ A).compute()
    # The cluster has closed, so it cannot be asked for its last reports.
    assert profile.flops == planned(A, A)
    assert profile.bytes_moved >= mp.plan(A, A, grid=(1, 2)).bytes_moved > 0


def test_reprs_import_no_plotting_and_products_run_without_bokeh():
    program = """
import sys
import dask_gemm_mp as mp
from dask_gemm_mp import dashboard
mp.eye(2)._repr_html_()
assert not {"matplotlib", "bokeh"} & set(sys.modules)
sys.modules["bokeh"] = None
with mp.cluster(1, processes=False, dashboard_address="127.0.0.1:0") as client:
    print((mp.eye(4, 2) @ mp.eye(4, 2)).compute().trace(), dashboard.install(client))
"""
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert run.stdout.split() == ["4.0", "None"], run.stderr
    assert "Traceback" not in run.stderr


def test_nested_timers_count_each_moment_once():
    with mp.profile() as profile, events.measure_task("task"), meter.timed("check", "outer"):
        time.sleep(0.01)
        with meter.timed("kernel", "float64"):
            time.sleep(0.05)
    assert profile.kernel_time >= 0.05
    assert 0.01 <= profile.check_time <= profile.wall_time - profile.kernel_time


def test_workers_batch_their_reports_and_profiles_miss_nothing(client):
    def short_task(n):
        with events.measure_task(("short", n)):
            meter.count("flops", "float32", 1)

    def reports():
        return on_scheduler(client, lambda s: s._broker._topics[reporter.TOPIC].count)

    client.submit(short_task, -1).result()
    with mp.profile() as outer:
        before = reports()
        client.gather(client.map(short_task, range(200)))
        assert outer.flops == {"float32": 200}
        with mp.profile() as inner:
            client.submit(short_task, 200).result()
    assert (outer.flops, inner.flops) == ({"float32": 201}, {"float32": 1})
    # Each of two workers reports twice a second, and when a profile asks.
    assert reports() - before <= 2 * (2 * outer.wall_time + 6)


def test_waiting_is_the_time_without_a_task_while_an_input_is_in_transit(client):
    def slow_tile():
        class Slow:
            def __reduce__(self):
                time.sleep(0.3)
                return int, ()

        return Slow()

    here, there = client.scheduler_info()["workers"]
    tiles = [client.submit(slow_tile, workers=there, pure=False) for _ in range(2)]
    distributed.wait(tiles)
    with mp.profile() as stalled:
        client.submit(id, tiles[0], workers=here).result()
    assert 0.3 <= stalled.waiting_time <= stalled.wall_time
    assert f"waiting      {stalled.waiting_time:.3f} s" in repr(stalled)

    started, release = distributed.Event(), distributed.Event()
    busy = client.submit(lambda a, b: (a.set(), b.wait(60)), started, release, workers=here)
    started.wait(60)
    with mp.profile() as overlapped:
        used = client.submit(id, tiles[1], workers=here)
        eventually(lambda: len(client.who_has([tiles[1]])[tiles[1].key]), 2)
    release.set()
    distributed.wait([busy, used])
    assert overlapped.waiting_time == 0


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    if chromium is None:
        (pytest.fail if "CI" in os.environ else pytest.skip)("needs chromium on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=QUIET_CHROMIUM)
        yield browser
        browser.close()


@pytest.fixture
def page(browser):
    """It fails the test if a script raises an error, or anything comes from another host."""
    page, errors, requests = browser.new_page(), [], []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: requests.append(request.url))
    yield page
    page.close()
    assert not errors
    assert all(r.startswith(("http://127.0.0.1:", "data:", "file:")) for r in requests)


def boxes(page, chart):
    """What the browser has drawn in a chart."""
    data = page.evaluate(
        """chart => Object.fromEntries(
            Object.entries(Bokeh.documents[0].get_model_by_name(chart).data)
                .map(([name, column]) => [name, [...column]]))""",
        chart,
    )
    return [dict(zip(data, box, strict=True)) for box in zip(*data.values(), strict=True)]


def wait_for_bars(page, chart, names):
    eventually(lambda: set(names) - {box["activity"] for box in boxes(page, chart)}, set())


def fact(page, label):
    return page.locator(f"th:text-is('{label}') + td")


def shows(page, label, value):
    expect(fact(page, label)).to_have_text(value, timeout=30_000)


def assert_times_add_up(page, workers):
    """Each worker's bar is as long as the run, and has the table's activities in its colours."""
    whole, bars = float(fact(page, "Wall time").text_content()[:-2]), boxes(page, "loads")
    lengths = np.zeros(workers)
    for box in bars:
        lengths[round(box["top"])] += box["right"] - box["left"]
    np.testing.assert_allclose(lengths, whole, atol=1e-3)
    table = page.get_by_text("Share of time").locator("xpath=ancestor::table").inner_html()
    for box in bars:
        assert f'{box["colour"]}"></span>{box["activity"]}<' in table
    assert sum(map(float, re.findall(r">([\d.]+) s<", table))) == pytest.approx(
        workers * whole, rel=0.02, abs=0.01
    )


def test_a_long_task_shows_while_it_runs_and_then_has_its_own_split(page, monkeypatch):
    release, gemm = threading.Event(), cpu.gemm

    def held(*arguments):
        release.wait(60)
        gemm(*arguments)

    with threaded_cluster(1) as client:
        for url in (client.dashboard_link, client.dashboard_link.replace("/status", "/gemm")):
            assert 'href="gemm"' in fetch(url)
        page.goto(url)
        shows(page, "Flops", "0 flop")
        A = operand(6)
        product = A @ A
        monkeypatch.setattr(cpu, "gemm", held)
        running = client.compute(product)
        try:
            eventually(
                lambda: any(
                    box["activity"].startswith("float") and box["right"] - box["left"] > 0.6
                    for box in boxes(page, "loads")
                ),
                True,
            )
            assert any(box["tip"].startswith("gemm_mixed") for box in boxes(page, "tasks"))
            assert not running.done()
        finally:
            release.set()
        running.result()
        shows(page, "Flops", text.flops(2 * 256**3))
        for chart in ("rates", "loads", "tasks"):
            wait_for_bars(page, chart, ["float64", "float32"])
        split = r"gemm_mixed [\d ]+: float64 [\d.]+ s, float32 [\d.]+ s, conversion"
        assert any(re.match(split, box["tip"]) for box in boxes(page, "tasks"))


def test_a_task_that_waits_for_tiles_is_not_busy_even_before_it_ends(client, page):
    def wait_for_panels(release):
        with events.measure_task("gemm_fp64"), meter.timed("wait", "panels"):
            release.wait(60)

    def seconds(chart, activity):
        found = (box for box in boxes(page, chart) if box["activity"] == activity)
        return sum(box["right"] - box["left"] for box in found)

    url, release = dashboard.install(client), distributed.Event()
    with mp.profile():
        pass
    page.goto(url)
    page.get_by_role("button", name="Reset", exact=True).click()
    shows(page, "Flops", "0 flop")
    with mp.profile() as profile:
        running = client.submit(wait_for_panels, release)
        try:
            eventually(lambda: seconds("loads", "waiting for tiles") > 0.4, True)
            other_work = seconds("loads", "other work")
            eventually(lambda: seconds("loads", "waiting for tiles") > other_work + 0.4, True)
            assert seconds("loads", "other work") == pytest.approx(other_work, abs=0.2)
            assert seconds("tasks", "waiting for tiles") > 0.4
            assert profile.waiting_time > 0.4
            assert not running.done()
        finally:
            release.set()
        running.result()
    assert f"waiting      {profile.waiting_time:.3f} s" in repr(profile)


def test_time_inside_tasks_counts_once():
    timed = {("screen", "pairs"): 1, ("redo", "pairs"): 2, ("wait", "panels"): 4}
    amounts = {**timed, ("worker", "busy"): 15, ("worker", "waiting"): 16}
    expected = {"screening": 1, "redoing": 2, "other work": 8, "waiting for tiles": 20}
    assert legend.activities(amounts) == expected


def test_one_run_can_be_seen_alone_in_a_small_window(client, page):
    page.set_viewport_size({"width": 640, "height": 600})
    A, flops = operand(8), 2 * 256**3
    with mp.profile():
        pass
    page.goto(dashboard.install(client))
    page.get_by_role("button", name="Reset", exact=True).click()
    shows(page, "Flops", "0 flop")
    for B, compute in (A, "float64"), (A[:, :128], "float32"):
        with mp.profile():
            mp.gemm(A, B, compute=compute).compute()
    shows(page, "Flops", text.flops(flops / 2))
    assert "float64" not in {box["activity"] for box in boxes(page, "loads")}
    page.get_by_role("combobox").select_option("Everything since the reset")
    shows(page, "Flops", text.flops(1.5 * flops))
    page.get_by_role("combobox").select_option(index=3)
    shows(page, "Flops", text.flops(flops))
    expect(page.locator("tr", has_text="Mflop").last).to_contain_text("KiB")
    charts = [chart.bounding_box() for chart in page.locator(".bk-Figure").all()]
    upper, _, lower = sorted(charts, key=lambda chart: chart["y"])
    assert all(c["height"] >= 200 and 250 <= c["width"] <= 640 - c["x"] for c in charts)
    assert upper["y"] + upper["height"] <= lower["y"] + 1


def test_32_workers_account_for_all_of_their_time_even_after_one_retires(page):
    with threaded_cluster(32) as client:
        A = mp.standard_normal((32, 32), chunks=(1, 32), precision="40D:60S")
        B = mp.standard_normal((32, 4)).persist()
        with mp.profile() as profile:
            mp.gemm(A, B, grid=(32, 1)).compute()
        page.goto(dashboard.install(client))
        shows(page, "Flops", text.flops(2 * 32 * 32 * 4))
        assert_times_add_up(page, 32)
        assert len({round(box["top"]) for box in boxes(page, "tasks")}) == 32
        waiting = page.locator("tr", has_text="waiting for tiles")
        expect(waiting).to_contain_text(f"{profile.waiting_time:.3f} s")

        before = boxes(page, "loads")
        client.retire_workers(names=[1])
        page.wait_for_function(
            """[...Bokeh.documents[0].all_models].some(
                model => model.major_label_overrides?.get(1) == "1 (left)")"""
        )
        assert boxes(page, "loads") == before


def is_on_top(element):
    """Whether a pointer reaches all four corners of an element."""
    element.scroll_into_view_if_needed()
    return element.evaluate(
        """element => {
            const box = element.getBoundingClientRect();
            const reaches = (x, y) => {
                let found = document.elementFromPoint(x, y);
                while (found?.shadowRoot) {
                    const inner = found.shadowRoot.elementFromPoint(x, y);
                    if (inner === found) break;
                    found = inner;
                }
                return element.contains(found);
            };
            return [box.left + 3, box.right - 3].every(
                x => [box.top + 3, box.bottom - 3].every(y => reaches(x, y)));
        }"""
    )


def test_the_navigation_leaves_the_controls_free_at_any_width(client, page):
    page.goto(dashboard.install(client))
    controls = page.get_by_role("combobox"), page.get_by_role("button", name="Reset", exact=True)
    expect(controls[0]).to_be_visible(timeout=30_000)
    for width in (640, 801, 900, 1080, 1400):
        page.set_viewport_size({"width": width, "height": 700})
        assert all(map(is_on_top, controls)), width


def test_the_menu_says_what_each_run_was(client, page):
    url, A = dashboard.install(client), operand(9)
    with mp.profile():
        (A @ A).compute()
    with mp.profile():
        operand(10)
    page.goto(url)
    options = page.locator("option")
    expect(options.nth(2)).to_contain_text("making or fetching tiles", timeout=30_000)
    flops = text.flops(2 * 256**3)
    expect(options.nth(3)).to_contain_text(f": product, {flops} in ", timeout=30_000)
    shows(page, "Flops", flops)


def test_a_reports_section_and_long_lines_of_code_can_both_be_read(client, page, tmp_path):
    dashboard.install(client)
    report = distributed.performance_report(tmp_path / "report.html", mode="inline")
    report.__enter__()
    (mp.eye(8, 4) @ mp.eye(8, 4)).compute()
    client.sync(report.__aexit__, None, None, None, code=f"long_line = {'1 + ' * 60}1\n" * 40)
    page.goto((tmp_path / "report.html").as_uri())
    code, section = page.get_by_text("long_line"), page.locator(".gemm-mp")
    expect(section).to_contain_text("Share of time", timeout=30_000)
    for width in (900, 1400):
        page.set_viewport_size({"width": width, "height": 700})
        ours, theirs = section.bounding_box(), code.bounding_box()
        assert ours["y"] + ours["height"] <= theirs["y"]
        assert page.get_by_text("Calling Code").bounding_box()["y"] > ours["y"]
        assert is_on_top(page.get_by_text("Sent in panels"))


@pytest.fixture
def open_report(page, client, tmp_path, monkeypatch):
    """Runs a command, opens its report offline, finds the command there, and returns its output."""

    def run(*words):
        path = tmp_path / "<b>&amp; report.html"
        words = [*words, "--report", str(path), "--scheduler", client.scheduler.address]
        monkeypatch.setattr(sys, "argv", ["__main__.py", *words])
        result = CliRunner().invoke(main, words)
        assert result.exit_code == 0, result.output
        page.route(re.compile("^http"), lambda route: route.abort())
        page.goto(path.as_uri())
        command = page.get_by_text(shlex.join(["dask-gemm-mp", *words]))
        expect(command).to_be_visible(timeout=30_000)
        return result.stdout

    return run


def test_a_commands_report_opens_offline_with_our_section(page, open_report, tmp_path):
    np.save(path := str(tmp_path / "A.npy"), np.ones((8, 8)))
    open_report("multiply", path, path, "-o", str(tmp_path / "C.npy"))
    expect(page.get_by_text("Mixed-precision products")).to_be_visible()
    table = page.get_by_text("Sent in panels").locator("xpath=ancestor::div[1]")
    assert table.evaluate("box => box.scrollWidth <= box.clientWidth")


def test_a_benchmarks_report_has_its_table_and_no_totals(page, open_report):
    printed = open_report("bench", "--size", "8", "--mix", "100D:0S")
    shown = page.get_by_text("of ideal")
    assert "\n".join(printed.splitlines()[-3:]) in shown.text_content()
    assert shown.evaluate("text => text.getBoundingClientRect().right") <= 1280
    assert page.get_by_text("Mixed-precision products").count() == 0
