"""The trials of the suite, which make inputs and compare the results with the oracle's."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..aten import accelerate
from ..dispatch import routing
from ..dispatch.explaining import Call, explain
from .tolerance import LIMITS, relative_error


def _stepped(tensor: Tensor) -> Tensor:
    """Returns a copy in every other element of each axis, at an odd address, with NaN between."""
    padded = tensor.new_full([2 * size + 1 for size in tensor.shape], torch.nan)
    return padded[(slice(1, None, 2),) * tensor.dim()].copy_(tensor)


def _padded(tensor: Tensor) -> Tensor:
    """Returns a copy that is adjacent along the last axis, with NaN on both sides of each row."""
    if tensor.dim() == 0:
        return tensor
    return torch.nn.functional.pad(tensor, (1, 2), value=torch.nan)[..., 1:-2]


def _transposed(tensor: Tensor) -> Tensor:
    order = tuple(reversed(range(tensor.dim())))
    return tensor.permute(order).contiguous().permute(order)


def _expanded(tensor: Tensor) -> Tensor:
    """Repeats one slice with a stride of 0, except along a long axis, whose sums would cancel."""
    return tensor[:1].expand(tensor.shape) if tensor.dim() > 1 and len(tensor) < 256 else tensor


LAYOUTS: dict[str, Callable[[Tensor], Tensor]] = {
    "contiguous": torch.clone,
    "stepped": _stepped,
    "padded": _padded,
    "transposed": _transposed,
    "expanded": _expanded,
}


@dataclass
class Trial:
    """One run of a case in one dtype and layout, and the errors that it has found."""

    dtype: torch.dtype
    layout: Callable[[Tensor], Tensor] = torch.clone
    device: str = "cpu"
    allowance: float = 0.0  # beyond the limit of the dtype
    errors: dict[str, float] = field(default_factory=dict)
    calls: list[Call] = field(default_factory=list)
    generator: torch.Generator = field(default_factory=lambda: torch.Generator().manual_seed(0))

    def tensor(self, *shape: int, scale: float = 1.0, dtype: torch.dtype | None = None) -> Tensor:
        values = scale * torch.randn(
            shape, generator=self.generator, dtype=torch.float64, device="cpu"
        )
        return self.layout(values.to(dtype or self.dtype).to(self.device))

    def compare(
        self, name: str, actual: Tensor, expected: Tensor, dtype: torch.dtype | None = None
    ) -> None:
        """Records the error of `actual`, which must have `dtype`, or by default the trial's."""
        right_dtype = actual.dtype is (dtype or self.dtype)
        error = relative_error(actual, expected) if right_dtype else math.inf
        self.errors[name] = max(error, self.errors.get(name, 0.0))

    def exact_grads(
        self, formula: Callable[..., Any], inputs: Sequence[Tensor], grads: Sequence[Tensor]
    ) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        """Returns the oracle's results, and its gradients given those of the first results."""
        leaves = [tensor.detach().double().requires_grad_() for tensor in inputs]
        results = _as_sequence(formula(*leaves))
        cotangents = [grad.double() for grad in grads]
        return results, torch.autograd.grad(results[: len(grads)], leaves, cotangents)

    def both_ways(
        self,
        run: Callable[..., Any],
        formula: Callable[..., Any],
        *inputs: Tensor,
        differentiable: int = 1,
        dtype: torch.dtype | None = None,
    ) -> None:
        """Compares results, and the gradients that flow from the `differentiable` first ones."""
        leaves = [x if x.requires_grad else x.detach().requires_grad_() for x in inputs]
        originals = [x.detach().double() for x in inputs]  # in case `run` overwrites any
        results = _as_sequence(run(*leaves))
        grads = [self.tensor(*y.shape, dtype=y.dtype) for y in results[:differentiable]]
        found = torch.autograd.grad(results[:differentiable], leaves, grads)
        exact_results, exact_grads = self.exact_grads(formula, originals, grads)
        for index, pair in enumerate(zip(results, exact_results, strict=True)):
            self.compare(f"result {index}", *pair, dtype)
        for index, (grad, exact, input) in enumerate(zip(found, exact_grads, inputs, strict=True)):
            self.compare(f"gradient {index}", grad, exact, input.dtype)

    def inference(
        self, run: Callable[..., Any], formula: Callable[..., Any], *inputs: Tensor
    ) -> None:
        """Compares the results of a call that saves nothing for a backward pass."""
        with torch.no_grad():
            exact = formula(*(tensor.double() for tensor in inputs))
            results = run(*inputs)
        for index, pair in enumerate(zip(*map(_as_sequence, (results, exact)), strict=True)):
            self.compare(f"inference {index}", *pair)

    def misses(self) -> dict[str, float]:
        limit = LIMITS[self.dtype] + self.allowance
        return {name: error for name, error in self.errors.items() if error > limit}


def _as_sequence(results: Any) -> Sequence[Tensor]:
    return [results] if isinstance(results, Tensor) else results


Case = tuple[Any, ...]


class Large(tuple[Any, ...]):
    """A case that takes Triton's interpreter seconds or minutes."""


@dataclass(frozen=True)
class ContractEntry:
    """An operator's test, `run`, and its cases, which are tuples of arguments for that.

    `triton_cases` add the edges of Triton's tiles, and are None where Triton has no kernel.
    """

    run: Callable[..., None]
    cases: Sequence[Case]
    triton_cases: Sequence[Case] | None = ()
    operators: Sequence[str] = ()

    def cases_for(self, backend: str, *, large: bool = True) -> list[Case]:
        cases = *self.cases, *((backend == "triton" and self.triton_cases) or ())
        return [case for case in cases if large or not isinstance(case, Large)]

    def attempt(self, trial: Trial, case: Case, backend: str) -> Trial:
        """Runs a case on a forced back end, or for "auto" as a user does, under `accelerate()`.

        Only "auto" caches checks and launches, so it runs the case again, on other values.
        """
        gpus = range(torch.cuda.device_count()) if trial.device != "cpu" else ()
        routed = accelerate() if backend == "auto" else routing.backend(backend)
        with routed, torch.random.fork_rng(gpus), explain() as calls:
            torch.manual_seed(0)
            for _ in range(2 if backend == "auto" else 1):
                self.run(trial, *case)
        trial.calls += calls
        if backend != "auto" and {call.backend for call in calls} != {backend}:
            raise AssertionError(f"expected the {backend} back end alone, but got\n{calls}")
        return trial
