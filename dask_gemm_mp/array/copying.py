"""Copying a user's function at the call, with all that it reads, as its tiles are made later."""

from __future__ import annotations

import functools
import io
import pickle
import pkgutil
import sys
import sysconfig
from collections.abc import Callable
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle  # type: ignore[import-untyped]
import numpy as np
from dask.tokenize import tokenize


class CopiedFunction:
    """A function as it was when this was made. It travels as a pickle, which nothing can change."""

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        stream = io.BytesIO()
        buffers: list[pickle.PickleBuffer] = []
        try:
            _Pickler(stream, buffers.append).dump(function)
            self._pickled = stream.getvalue()
            # The copy's arrays are views of these, so their entries are held only once.
            self._buffers = [np.array(buffer.raw()) for buffer in buffers]
            self.token: str = tokenize(self._pickled, self._buffers)
            self._function: Callable[..., Any] | None = self._load()
        except Exception as error:
            raise TypeError(
                f"{name} cannot be copied ({error}), but its tiles are made later, from a copy. "
                "Make locks and open files inside it, or give its values to asarray"
            ) from error

    def _load(self) -> Any:
        return _Unpickler(io.BytesIO(self._pickled), buffers=self._buffers).load()

    def __call__(self, *args: Any) -> Any:
        if self._function is None:
            self._function = self._load()
        return self._function(*args)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_function": None}


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A pickler that takes the user's own modules by value, as cloudpickle takes a script.

    By name, their variables would be read when a tile is made, and from the worker's own import.
    """

    def __init__(self, stream: io.BytesIO, on_buffer: Callable[[Any], None]) -> None:
        super().__init__(stream, protocol=5, buffer_callback=on_buffer)
        #: By their ids, the full names of the variables of the user's modules that have been met.
        self._names: dict[int, str] = {}
        self._modules: set[str] = set()

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, ModuleType):
            if self._note_if_users(obj):
                return ModuleType, (obj.__name__,), _variables(obj)
        elif isinstance(obj, FunctionType):
            if self._note_if_users(sys.modules.get(obj.__module__)):
                return self._dynamic_function_reduce(obj)
        elif isinstance(obj, type):
            if self._note_if_users(sys.modules.get(obj.__module__)):
                return cloudpickle.cloudpickle._dynamic_class_reduce(obj)
        elif id(obj) in self._names and not _can_pickle(obj):
            # A module's lock, connection or C library is made by each process that imports it.
            return pkgutil.resolve_name, (self._names[id(obj)],)
        return super().reducer_override(obj)

    def _note_if_users(self, module: ModuleType | None) -> bool:
        """Whether `module` is the user's own. If so, note the names of its variables."""
        if module is None or not _is_users_module(module.__name__, vars(module).get("__file__")):
            return False
        if module.__name__ not in self._modules:
            self._modules.add(module.__name__)
            for name, value in _variables(module).items():
                self._names[id(value)] = f"{module.__name__}:{name}"
        return True


class _Unpickler(pickle.Unpickler):
    """An unpickler that makes new classes, where cloudpickle would overwrite the user's own."""

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if name != "_make_skeleton_class":
            return found

        def make_new_class(*args: Any) -> Any:
            # The fifth argument is the id by which cloudpickle would find the original class.
            return found(*args[:4], None, *args[5:])

        return make_new_class


@functools.cache
def _is_users_module(name: str, file: str | None) -> bool:
    """Whether a module is Python source that is neither installed, nor the script, nor ours."""
    if file is None or name.partition(".")[0] in ("__main__", "__mp_main__", "dask_gemm_mp"):
        return False
    path = Path(file)
    installed = {"site-packages", "dist-packages"} & set(path.parts)
    standard = path.is_relative_to(sysconfig.get_path("stdlib"))
    return path.suffix == ".py" and not installed and not standard


def _variables(module: ModuleType) -> dict[str, Any]:
    """Return what a module holds, without what the import system and other tools keep in it."""
    return {
        name: value
        for name, value in vars(module).items()
        if name.isidentifier() and name not in ("__builtins__", "__loader__", "__spec__")
    }


def _can_pickle(value: Any) -> bool:
    try:
        cloudpickle.dumps(value, protocol=5, buffer_callback=lambda buffer: None)
    except Exception:
        return False
    return True
