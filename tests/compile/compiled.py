"""What the tests of the compile back end share."""

import math
from contextlib import contextmanager
from dataclasses import dataclass, field
from unittest.mock import patch

import torch
from helpers import guarded
from torch.utils._pytree import tree_leaves

import opforge
from opforge.compile import running
from opforge.compile.running import Compiled
from opforge.program.stages import NativeStage
from opforge.runtime import memory
from opforge.testing.tolerance import LIMITS, relative_error


def compiled(function, **options):
    return torch.compile(function, backend="opforge", **options)


def explained(function, *args, **kwargs):
    """The result, the names of our steps, and the names of what ran on PyTorch."""
    with opforge.explain() as calls:
        result = function(*args, **kwargs)
    steps = [call.op for call in calls if call.reason == "compiled"]
    return result, steps, [call.op for call in calls if call.backend == "torch"]


@dataclass
class Ran:
    programs: list = field(default_factory=list)
    inputs: list = field(default_factory=list)  # of each program
    native_calls: int = 0
    steps: list[str] = field(default_factory=list)
    operators: list[str] = field(default_factory=list)  # those called between the native calls
    refusals: list[str] = field(default_factory=list)  # why PyTorch ran a whole graph


@contextmanager
def watched():
    """Records what compiled graphs run. Unlike `explain()`, it leaves each native call whole."""
    ran = Ran()
    run_graph = Compiled._run
    run_on_torch = running.run_on_torch

    def watch_refusal(module, args, reason):
        ran.refusals.append(reason)
        return run_on_torch(module, args, reason)

    def watch_graph(self, args):
        refusals = len(ran.refusals)
        inputs = list(args)
        results = run_graph(self, args)
        if len(ran.refusals) == refusals:
            ran.programs.append(self.runner.program)
            ran.inputs.append(inputs)
            for stage in self.runner.stages:
                if isinstance(stage, NativeStage):
                    ran.native_calls += 1
                    ran.steps += stage.names
                else:
                    ran.operators.append(stage.call.name)
        return results

    with (
        patch.object(Compiled, "_run", watch_graph),
        patch.object(running, "run_on_torch", watch_refusal),
        patch("opforge.compile.run_on_torch", watch_refusal),
    ):
        yield ran


@contextmanager
def guard_pages(at_end=True):
    """Makes results and arenas start as NaN, and touch an unreadable page at one end."""

    def allocate(shape, dtype, strides=()):
        tensor = guarded(shape, dtype, strides, at_end)
        return tensor.fill_(math.nan if dtype.is_floating_point else 0x55)

    def workspace(floats):
        return allocate((floats + -floats % 16,), torch.float32)  # aligned to a cache line

    with patch.multiple(memory, allocation=lambda *layout: (allocate, layout), workspace=workspace):
        yield


def significant_strides(tensor):
    """Returns the strides of the axes that have several elements."""
    strides = zip(tensor.shape, tensor.stride(), strict=True)
    return [stride for size, stride in strides if size > 1 and tensor.numel()]


def assert_same(found, expected, times=1):
    """As stock's results: in kind and in layout exactly, and in value by the usual policy."""
    for own, stock in zip(tree_leaves(found), tree_leaves(expected), strict=True):
        if not isinstance(stock, torch.Tensor):
            assert own == stock
            continue
        assert (own.dtype, own.shape) == (stock.dtype, stock.shape)
        assert significant_strides(own) == significant_strides(stock)
        if stock.is_floating_point():
            assert relative_error(own, stock) <= times * LIMITS[stock.dtype]
        else:
            assert torch.equal(own, stock)


def assert_elements_close(own, stock, limit):
    """Checks that each element is within `limit` of the largest finite one, or of 1."""
    is_float = stock.is_floating_point() or stock.is_complex()
    if not (is_float and stock.numel()):
        return torch.testing.assert_close(own, stock, rtol=0, atol=0)
    scale = max(float(stock.detach().abs().nan_to_num(0, 0, 0).max()), 1)
    torch.testing.assert_close(own, stock, rtol=0, atol=limit * scale, equal_nan=True)
