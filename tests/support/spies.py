"""Watching the calls of a function that the package would copy, with its counters."""

import pkgutil
import uuid


def uncopied(function):
    """`function`, but its copies in this process are the function itself."""
    name = f"spy_{uuid.uuid4().hex}"
    globals()[name] = function
    return _ByName(name)


class _ByName:
    def __init__(self, name):
        self.name = name

    def __call__(self, *args):
        return globals()[self.name](*args)

    def __reduce__(self):
        return pkgutil.resolve_name, (f"{__name__}:{self.name}",)
