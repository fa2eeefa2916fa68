"""Runs a program for a caller that has no guards of its own, such as one that has loaded it."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from ..dispatch import routing
from ..dispatch.planning import settings
from ..runtime import internals
from ..runtime.plans import Layout
from .expressions import evaluate
from .programs import Program
from .records import Measure
from .runners import MOST_BINDINGS, Binding, Runner
from .strided import has_strides, is_ordinary


class GuardError(ValueError):
    """The inputs are not among those that the program was made for."""


class PinnedRun:
    """Runs a program on the present values of the same inputs, without reading their addresses.

    One thread at a time may call it, without gradients and without autocast. If any other code has
    run since the last call, the caller must first ask whether the memory `has_moved`.
    """

    def __init__(self, run: Callable[[list[Any]], Any], tensors: list[Any], inputs: int) -> None:
        self._run = run
        self._tensors = tensors
        self._count = inputs
        self._others = tensors[inputs:]
        storages = [x.untyped_storage() for x in tensors[:inputs] if isinstance(x, Tensor)]
        self._read_addresses = internals.address_reader(storages)
        self._addresses = self._read_addresses()

    def has_moved(self) -> bool:
        """Returns whether a storage has other memory, as after `share_memory_` or `resize_`."""
        return not torch.equal(self._read_addresses(), self._addresses)

    def __call__(self) -> Any:
        self._tensors[self._count :] = self._others
        return self._run(self._tensors)


class GuardedRunner:
    """A program as a function of its inputs, which it checks. Autograd records nothing of it."""

    def __init__(self, program: Program | Runner) -> None:
        self._runner = program if isinstance(program, Runner) else Runner(program)
        self.program = program = self._runner.program
        self._bind = lru_cache(MOST_BINDINGS)(self._runner.bind)
        self._layouts = lru_cache(MOST_BINDINGS, typed=True)(self._expected_layouts)
        self._views = program.input_views
        self._measured = [guard for guard in program.guards if type(guard.subject) is Measure]

    def __call__(self, *inputs: Any) -> Any:
        binding = self._bind(self._checked_symbols(inputs), settings())
        with torch.no_grad(), internals.without_autocast():
            return self._run(binding, self._runner.prepare(binding, inputs))

    def pinned(self, inputs: Sequence[Any]) -> "PinnedRun":
        """Checks some inputs once, and binds the program to their memory."""
        symbols = self._checked_symbols(inputs)
        # An alias keeps its storage and its layout, whatever is assigned to the tensor.
        aliases = [value.detach() if isinstance(value, Tensor) else value for value in inputs]
        binding = self._runner.bind(symbols, settings(), aliases)
        return PinnedRun(
            partial(self._run, binding), self._runner.prepare(binding, aliases), len(aliases)
        )

    def _run(self, binding: Binding, tensors: list[Any]) -> Any:
        outputs = self._runner.run(binding, tensors)
        for buffer in self.program.written_inputs:
            torch.autograd.graph.increment_version(tensors[buffer])
        return outputs

    def _expected_layouts(self, *symbols: Any) -> list[Layout]:
        """Checks the guards that depend on the symbols alone, and returns the inputs' layouts."""
        for value, (source, example) in zip(symbols, self.program.symbols, strict=True):
            if type(value) is not type(example):
                raise GuardError(f"{source} must be a number like {example}, but got {value!r}")
        for guard in self.program.guards:
            if guard not in self._measured and evaluate(guard.subject, symbols) != guard.expected:
                raise GuardError(f"the program needs {guard}, but its symbols are {symbols}")

        def numbers(sizes: Sequence[Any]) -> tuple[int, ...]:
            return tuple(evaluate(size, symbols) for size in sizes)

        return [
            Layout(numbers(view.shape), numbers(view.strides), view.dtype) for view in self._views
        ]

    def _checked_symbols(self, inputs: Sequence[Any]) -> tuple[Any, ...]:
        if len(inputs) != self.program.inputs:
            raise GuardError(f"expected {self.program.inputs} inputs, but got {len(inputs)}")
        if internals.is_transformed():
            raise GuardError(f"a program cannot run while {routing.TRANSFORMED}")
        for view in self._views:
            tensor = inputs[view.buffer]
            is_plain = type(tensor) in routing.PLAIN_TYPES and is_ordinary(tensor)
            if not is_plain or tensor.dim() != len(view.shape):
                wanted = f"a plain, strided CPU tensor of {len(view.shape)} axes"
                raise GuardError(f"%{view.buffer} must be {wanted}, but is {tensor!r:.80}")
        symbols = self._runner.symbols_of(inputs)
        for view, layout in zip(self._views, self._layouts(*symbols), strict=True):
            tensor = inputs[view.buffer]
            is_alike = tensor.shape == layout.shape and tensor.dtype is layout.dtype
            if not (is_alike and has_strides(tensor, layout.strides)):
                raise GuardError(f"%{view.buffer} must be {layout}, but is {Layout.of(tensor)}")
        for guard in self._measured:
            source: Any = guard.subject
            if source.of(inputs) != evaluate(guard.expected, symbols):
                raise GuardError(f"the program needs {guard}, but got {source.of(inputs)}")
        return symbols
