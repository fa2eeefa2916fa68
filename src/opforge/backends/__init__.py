"""The back ends. Each offers the functions that its modules list in `__all__`."""

from importlib import import_module
from pkgutil import walk_packages
from typing import Any


def functions_of(package: str) -> dict[str, Any]:
    found = walk_packages(import_module(package).__path__, f"{package}.")
    modules = [import_module(each.name) for each in found]
    return {name: getattr(each, name) for each in modules for name in getattr(each, "__all__", ())}
