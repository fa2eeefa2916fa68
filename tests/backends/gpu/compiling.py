"""Compiles for a GPU that is not there, and reads the result. This uses Triton's internals."""

import re
import subprocess
import tempfile
from collections import Counter
from contextlib import contextmanager
from functools import cached_property
from types import SimpleNamespace
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from opforge.backends.gpu import devices
from opforge.backends.gpu.devices import Capacity

# An A100, an RTX 3090 and an H100.
CAPACITIES = {
    80: Capacity(108, 163 << 10),
    86: Capacity(82, 99 << 10),
    90: Capacity(132, 227 << 10),
}


class Compiled:
    def __init__(self, kernel, arguments):
        self.kernel, self.ptx, self.shared = kernel, kernel.asm["ptx"], kernel.metadata.shared
        self.plan = next((each for each in arguments if hasattr(each, "_fields")), None)

    def __repr__(self):
        return f"{self.kernel.name} {self.plan}: {self.usage}, {self.shared} bytes shared"

    def _read(self, tool, option):
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(self.kernel.asm["cubin"])
            file.flush()
            command = [tool.path, option, file.name]
            return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    @cached_property
    def usage(self):
        """Spills show as STACK. The worst of them come with few registers."""
        report = self._read(triton.knobs.nvidia.cuobjdump, "-res-usage")
        return {name: int(count) for name, count in re.findall(r"(REG|STACK):(\d+)", report)}

    @cached_property
    def instructions(self):
        """The machine code's mnemonics, in order."""
        code = self._read(triton.knobs.nvidia.nvdisasm, "-c")
        return re.findall(r"^\s+/\*\w+\*/\s+(?:@\S+\s+)?([A-Z][\w.]*)", code, re.MULTILINE)

    def count(self, prefix):
        return Counter(each for each in self.instructions if each.startswith(prefix))


@contextmanager
def compiled_for(capability):
    """Launches compile, specialised as usual, and run nothing. Yields the distinct kernels."""
    driver = SimpleNamespace(
        get_current_device=lambda: f"sm_{capability}",
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    warmup, kernels = JITFunction.warmup, []

    def compile_only(function, *arguments, **options):
        kernel = warmup(function, *arguments, **options)
        if all(each.kernel is not kernel for each in kernels):
            kernels.append(Compiled(kernel, arguments))
        return {options["grid"]: lambda *_: None}

    with (
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(JITFunction, "warmup", compile_only),
        mock.patch.object(devices, "capacity_of", lambda device: CAPACITIES[capability]),
    ):
        yield kernels
