"""Runs `opforge check` in float32, and fails if any CPU kernel was in no plan."""

import gc
import importlib
import pkgutil

import torch

from opforge import jit
from opforge.backends import cpu
from opforge.backends.cpu.rnn.forward import ForwardResults
from opforge.cli import check, main

launched = set()
time_loops = set()  # (whether it saves values, its number of states)
call = jit.kernel.__call__


def watched(kernel, threads, *arguments, **constants):
    launched.add(kernel)
    for results in arguments:
        if type(results) is ForwardResults:
            time_loops.add((bool(results.saved), len(results.final_states)))
    call(kernel, threads, *arguments, **constants)


jit.kernel.__call__ = watched
check.KERNEL_DTYPES = [torch.float32]
assert main(["check"]) == 0

for module in pkgutil.walk_packages(cpu.__path__, f"{cpu.__name__}."):
    importlib.import_module(module.name)
kernels = {each for each in gc.get_objects() if type(each) is jit.kernel}
missed = kernels - launched
missed -= set() if cpu.tuning.is_fast("int16") else {cpu.gemm.packed_weights._round_kernel}
if cpu.generated.loops._formula_kernel.specialisations:  # whose launches need no recording
    missed -= {cpu.generated.loops._formula_kernel}
assert len(kernels) > 20 and not missed, [kernel.body.__name__ for kernel in missed]

# The time loop runs for training and for inference, with a second state (an LSTM's) and without.
assert len(time_loops) == 4
