"""Programs that follow the manual of a released version keep working.

data/released_api.json lists the names, signatures, flags and settings that such a manual shows.
After a release, run this file as a script, and keep those of the new lines that the manual shows.
"""

import inspect
import json
import re
from pathlib import Path

import click
import dask
import dask.array as da
import pytest

import dask_gemm_mp as mp
from dask_gemm_mp import dashboard, gaussian_process
from dask_gemm_mp.cli import main

RECORD = Path(__file__).parent / "data" / "released_api.json"
RELEASED = json.loads(RECORD.read_text()) if RECORD.exists() else {}
#: Python, NumPy and Dask call these hooks. Programs do not, and the manual does not show them.
HOOKS = re.compile(
    r"__(init|module|reduce|annotate_func|replace|setattr|delattr|hash|bool|array_\w+|dask_\w+)__"
)


def parameters(value):
    """[name, kind, default] for each parameter of a function, and None for anything else."""
    if not inspect.isroutine(value):
        return None
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(value).parameters.values()
    ]


def python_names():
    found = {"dashboard.install": dashboard.install, "Array.mp_matmul": da.Array.mp_matmul}
    for module in (mp, mp.linalg, mp.testing, gaussian_process):
        prefix = f"{module.__name__}.".partition(".")[2]
        for name in module.__all__:
            found[prefix + name] = value = getattr(module, name)
            if inspect.isclass(value) and not issubclass(value, Warning):
                ours = [c for c in value.__mro__ if c.__module__.startswith("dask_gemm_mp")]
                members = [member for c in ours for member in vars(c)]
                members += getattr(value, "__dataclass_fields__", ())
                # Of what a class inherits from Dask, only what we released is ours to keep.
                members += [m for m in dir(value) if f"{name}.{m}" in RELEASED.get("python", ())]
                for member in {m for m in members if not HOOKS.fullmatch(m)}:
                    own = getattr(value, member, None)
                    special = member.startswith("__") and inspect.isfunction(own)
                    if special or not member.startswith("_"):
                        found[f"{name}.{member}"] = own
    found |= {f"Profile.{name}": None for name in vars(mp.Profile()) if name[0] != "_"}
    return {name: parameters(value) for name, value in found.items()}


def flags():
    found = {}
    for command in (main, *main.commands.values()):
        for option in command.params:
            choices = list(option.type.choices) if isinstance(option.type, click.Choice) else []
            for flag in option.opts:
                found[f"{command.name} {flag}"] = [option.nargs, option.required, *choices]
    return found


def current():
    return {"python": python_names(), "flags": flags(), "settings": dask.config.get("gemm-mp")}


def accepts(now, then):
    """Whether every call that fitted the parameters `then` fits those of `now`."""
    ordered = [p for p in then if p[1].startswith("POSITIONAL")]
    added = [p for p in now if p not in then]
    optional = all(default is not None or kind.startswith("VAR") for _, kind, default in added)
    return now[: len(ordered)] == ordered and all(p in now for p in then) and optional


def test_released_names_and_signatures():
    now = python_names()
    assert RELEASED["python"].keys() <= now.keys()
    changed = [k for k, then in RELEASED["python"].items() if then and not accepts(now[k], then)]
    assert changed == []


def test_released_flags_and_settings():
    now = flags()
    for flag, then in RELEASED["flags"].items():
        assert now[flag][: len(then)] == then
    assert RELEASED["settings"].items() <= dask.config.get("gemm-mp").items()


@pytest.mark.parametrize(
    ("now", "fits"),
    [
        (lambda a, b=1, c=2, *, d=0, e=3: 0, True),
        (lambda a, c=2, b=1, *, d=0: 0, False),
        (lambda a, b=2, *, d=0: 0, False),
        (lambda a, b=1: 0, False),
        (lambda a, b=1, *, d=0, e: 0, False),
    ],
)
def test_a_break_is_told_from_an_addition(now, fits):
    assert accepts(parameters(now), parameters(lambda a, b=1, *, d=0: 0)) == fits


if __name__ == "__main__":
    sections = (
        f' "{section}": {{\n'
        + ",\n".join(f'  "{k}": {json.dumps(v)}' for k, v in sorted(entries.items()))
        + "\n }"
        for section, entries in current().items()
    )
    RECORD.write_text("{\n" + ",\n".join(sections) + "\n}\n")
