"""The examples in the README and the manual run, each page from top to bottom."""

import ast
import inspect
import re
import sys
from pathlib import Path

import pytest

import dask_gemm_mp as mp
from dask_gemm_mp import gaussian_process
from dask_gemm_mp.tile import devices
from support.mpi import run_mpi

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"(?:<!-- needs: (\w+) -->\s*)?^```python\n(.*?)^```", re.M | re.S)
REFERENCE = (ROOT / "docs" / "api.md").read_text()
MODULES = mp, mp.linalg, mp.testing, gaussian_process
PUBLIC = {name: getattr(module, name) for module in MODULES for name in module.__all__}


@pytest.mark.parametrize(
    "page", [p for p in PAGES if EXAMPLE.search(p.read_text())], ids=lambda page: page.name
)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    for needs, code in EXAMPLE.findall(page.read_text()):
        program = compile(code, page.name, "exec")
        if needs == "mpi":
            Path("example.py").write_text(code)
            done = run_mpi([sys.executable, "example.py"], cwd=tmp_path)
            assert done.returncode == 0, done.stderr
        elif needs != "gpu" or devices.gpu_available():
            exec(program, names)


def anchors(page):
    """The anchors that GitHub gives to a page's headings."""
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)
    headings = re.findall(r"^#+ (.*)", prose, re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []


def test_the_reference_has_every_public_name_and_member():
    code = " ".join(re.findall(r"`+([^`]+)`+", REFERENCE))
    classes = filter(inspect.isclass, PUBLIC.values())
    members = {name for cls in classes for name in vars(cls) if not name.startswith("_")}
    assert {*PUBLIC, *members} - set(re.findall(r"\w+", code)) == set()


def documented_parameters(name):
    """Each parameter's name and kind, from the first signature of `name` in the reference."""
    found = re.search(rf"(?:^|`){name}(\([^)]*\))", REFERENCE, re.M)
    assert found, f"docs/api.md has no signature of {name}"
    # Defaults are written for readers, as in dtype=float64, so they are not evaluated.
    arguments = ast.parse(f"def f{found[1]}: pass").body[0].args
    kinds = inspect.Parameter
    return [
        (argument.arg, kind)
        for kind, group in [
            (kinds.POSITIONAL_ONLY, arguments.posonlyargs),
            (kinds.POSITIONAL_OR_KEYWORD, arguments.args),
            (kinds.VAR_POSITIONAL, [arguments.vararg]),
            (kinds.KEYWORD_ONLY, arguments.kwonlyargs),
            (kinds.VAR_KEYWORD, [arguments.kwarg]),
        ]
        for argument in filter(None, group)
    ]


@pytest.mark.parametrize(
    "name", [*(n for n in PUBLIC if inspect.isfunction(PUBLIC[n])), *gaussian_process.__all__]
)
def test_the_reference_has_each_functions_signature(name):
    actual = [(p.name, p.kind) for p in inspect.signature(PUBLIC[name]).parameters.values()]
    # The reference says that plan takes the arguments of gemm.
    assert documented_parameters("gemm" if name == "plan" else name) == actual
