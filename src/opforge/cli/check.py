"""`opforge check`: every kernel against float64, on this machine."""

from argparse import Namespace
from collections.abc import Callable
from functools import partial

import torch

from .. import jit
from ..dispatch.routing import KERNEL_DTYPES
from ..testing.elements import DATA, PRODUCTS, element_error
from ..testing.entries import STOCK_ENTRIES, entries_for
from ..testing.graphs import GRAPHS, attempt_graph, attempt_packed_linear
from ..testing.rounding import HAZARDS, error_under, errors_of_layers
from ..testing.tolerance import ELEMENT_LIMIT, INT8_INPUT_ERROR, LIMITS, ROUNDED_ROW_LIMIT
from ..testing.trials import ContractEntry, Trial
from . import machine


def _heading(title: str) -> None:
    names = "".join(f"{str(dtype).removeprefix('torch.'):>14}" for dtype in KERNEL_DTYPES)
    print(f"\n{title:38}{names}")


def _cell(error: float, is_missed: bool = False) -> str:
    return f"{'MISS ' * is_missed + f'{error:.1e}':>14}"


def _row(name: str, attempt: Callable[[torch.dtype], list[Trial]]) -> int:
    """Prints the worst error in each dtype, and returns how many of them are misses."""
    print(f"{name:38}", end="")
    misses = 0
    for dtype in KERNEL_DTYPES:
        trials = attempt(dtype)
        worst = max((max(trial.errors.values()) for trial in trials), default=0.0)
        is_missed = any(trial.misses() for trial in trials)
        misses += is_missed
        print(_cell(worst, is_missed) if trials else f"{'PyTorch':>14}", end="", flush=True)
    print()
    return misses


def count_misses(backend: str, device: str) -> int:
    """Prints each entry's errors over the cases that ran a kernel, and counts the misses."""

    def attempt(entry: ContractEntry, dtype: torch.dtype) -> list[Trial]:
        cases = entry.cases_for(backend)
        trials = [entry.attempt(Trial(dtype, device=device), case, backend) for case in cases]
        return [trial for trial in trials if any(call.backend != "torch" for call in trial.calls)]

    is_stock = backend == "auto"
    _heading("stock calls under accelerate()" if is_stock else "relative RMS error")
    entries = STOCK_ENTRIES if is_stock else entries_for(backend)
    misses = sum(_row(name, partial(attempt, entry)) for name, entry in entries.items())
    print(f"{'limit':38}" + "".join(_cell(LIMITS[dtype]) for dtype in KERNEL_DTYPES))
    if backend == "cpu":
        print(f"Quantised layers round their input, and may add {INT8_INPUT_ERROR:.0e} to that.")
    return misses


def count_graph_misses() -> int:
    """Prints the errors of the kernels that only graphs run, and counts the misses."""
    _heading("kernels of compiled and loaded graphs")
    misses = sum(_row(name, partial(attempt_graph, function)) for name, function in GRAPHS.items())
    return misses + _row("packed weights", attempt_packed_linear)


def count_element_misses() -> int:
    """Prints the error of the worst element of products on hard data, and counts the misses."""
    _heading("worst element, over its own terms")
    misses = 0
    for name, data in DATA.items():
        errors = [
            max(element_error(product, data, dtype) for product in PRODUCTS.values())
            for dtype in KERNEL_DTYPES
        ]
        misses += sum(error > ELEMENT_LIMIT for error in errors)
        print(f"{name:38}" + "".join(_cell(error, error > ELEMENT_LIMIT) for error in errors))
    print(f"{'limit':38}" + _cell(ELEMENT_LIMIT) * len(KERNEL_DTYPES))
    return misses


def count_rounding_misses() -> int:
    """Prints the error of the worst row of products in int16, and counts the misses."""
    title = 'products at "high" precision'
    print(f"\n{title:38}{'worst row':>14}")
    errors = {hazard: error_under(hazard) for hazard in HAZARDS} | errors_of_layers()
    for hazard, error in errors.items():
        print(f"{hazard:38}{_cell(error, error > ROUNDED_ROW_LIMIT)}")
    print(f"{'limit':38}{_cell(ROUNDED_ROW_LIMIT)}")
    return sum(error > ROUNDED_ROW_LIMIT for error in errors.values())


def main(arguments: Namespace) -> int:
    on_cpu = arguments.device == "cpu"
    facts = machine.describe(arguments.device)
    if on_cpu:
        facts["cache"] = jit.describe_cache()
    machine.show(facts)
    backends = ("cpu", "auto") if on_cpu else ("triton",)
    misses = sum(count_misses(backend, arguments.device) for backend in backends)
    if on_cpu:
        misses += count_graph_misses() + count_element_misses() + count_rounding_misses()
    print(f"\n{misses} results are beyond the limit." if misses else "\nEvery kernel passed.")
    return 1 if misses else 0
