"""An entry for each operator, with sizes around vector widths, tiles and blocks."""

from importlib import import_module
from pkgutil import iter_modules

from .stock import STOCK_ENTRIES
from .table import ENTRIES, entries_for

for _module in iter_modules(__path__):
    import_module(f".{_module.name}", __name__)
