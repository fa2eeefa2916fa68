"""`opforge check`: every kernel against float64, on this machine."""

from argparse import Namespace

from .. import jit
from ..dispatch.routing import KERNEL_DTYPES
from ..testing.entries import STOCK_ENTRIES, entries_for
from ..testing.rounding import HAZARDS, error_under, errors_of_layers
from ..testing.tolerance import INT8_INPUT_ERROR, LIMITS, ROUNDED_ROW_LIMIT
from ..testing.trials import Trial
from . import machine


def count_misses(backend: str, device: str) -> int:
    """Prints each entry's worst error in each dtype, over the cases that ran a kernel."""
    is_stock = backend == "auto"
    title = "stock calls under accelerate()" if is_stock else "relative RMS error"
    names = "".join(f"{str(dtype).removeprefix('torch.'):>14}" for dtype in KERNEL_DTYPES)
    print(f"\n{title:38}{names}")
    misses = 0
    for name, entry in (STOCK_ENTRIES if is_stock else entries_for(backend)).items():
        print(f"{name:38}", end="")
        for dtype in KERNEL_DTYPES:
            cases = entry.cases_for(backend)
            trials = [entry.attempt(Trial(dtype, device=device), case, backend) for case in cases]
            ours = [each for each in trials if any(call.backend != "torch" for call in each.calls)]
            worst = max((max(trial.errors.values()) for trial in ours), default=0.0)
            misses += (is_missed := any(trial.misses() for trial in ours))
            text = "MISS " * is_missed + f"{worst:.1e}" if ours else "PyTorch"
            print(f"{text:>14}", end="", flush=True)
        print()
    print(f"{'limit':38}" + "".join(f"{LIMITS[dtype]:14.1e}" for dtype in KERNEL_DTYPES))
    if backend == "cpu":
        print(f"Quantised layers round their input, and may add {INT8_INPUT_ERROR:.0e} to that.")
    return misses


def count_rounding_misses() -> int:
    title = 'products at "high" precision'
    print(f"\n{title:38}{'worst row':>14}")
    errors = {hazard: error_under(hazard) for hazard in HAZARDS} | errors_of_layers()
    for hazard, error in errors.items():
        print(f"{hazard:38}{'MISS ' * (error > ROUNDED_ROW_LIMIT) + f'{error:.1e}':>14}")
    print(f"{'limit':38}{ROUNDED_ROW_LIMIT:14.1e}")
    return sum(error > ROUNDED_ROW_LIMIT for error in errors.values())


def main(arguments: Namespace) -> int:
    facts, on_cpu = machine.describe(arguments.device), arguments.device == "cpu"
    machine.show(facts | {"cache": jit.describe_cache()} if on_cpu else facts)
    backends = ("cpu", "auto") if on_cpu else ("triton",)
    misses = sum(count_misses(backend, arguments.device) for backend in backends)
    misses += count_rounding_misses() if on_cpu else 0
    print(f"\n{misses} results are beyond the limit." if misses else "\nEvery kernel passed.")
    return 1 if misses else 0
