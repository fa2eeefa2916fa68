"""The forward pass that `compile_blocks` gives a block."""

import threading
from collections.abc import Callable, Hashable
from functools import cached_property, wraps
from types import FunctionType, MethodType
from typing import Any
from weakref import WeakSet, WeakValueDictionary

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ...dispatch import explaining
from ...runtime import internals
from .._stand_ins import StandIn
from . import caches
from .finding import kind_of

# One kind needs a trace for each mode, with and without a mask, and for a batch of one.
_MOST_TRACES = 32
_CHECKPOINT = "_gradient_checkpointing_func"
_HAS_CACHE = "it reads a key-value cache, which a call with use_cache=False would not have"
_SKIPPED = "Dynamo has left it alone; TORCH_LOGS=graph_breaks,recompiles says why"


def _call(forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return forward(*args, **kwargs)


def _outline(value: Any) -> Any:
    """Returns the most of what makes Dynamo trace again for an argument."""
    if isinstance(value, Tensor) and not value.is_nested:
        kind = value.dtype, value.requires_grad, internals.is_view(value), value.is_contiguous()
        return *kind, *[size > 1 for size in value.shape]
    return tuple(map(_outline, value)) if type(value) in (tuple, list) else type(value)


def _checkpoints_itself(block: torch.nn.Module) -> bool:
    """Returns whether it is a layer of transformers whose `forward` is about to checkpoint."""
    state = vars(block)
    is_enabled = state.get("gradient_checkpointing") and _CHECKPOINT in state
    is_in_forward = type(block).__call__ is torch.nn.Module.__call__  # and not around it
    return bool(is_enabled) and is_in_forward and block.training and torch.is_grad_enabled()


def _lacks_gradient(input: Any, block: torch.nn.Module) -> bool:
    """Returns whether it is the first block to be trained, as it is above a frozen embedding."""
    if not torch.is_grad_enabled() or type(input) is not Tensor or input.requires_grad:
        return False
    is_plain = input.is_floating_point() and not (input.is_inference() or input.is_nested)
    return is_plain and any(weight.requires_grad for weight in block.parameters())


class _WithGradient(torch.autograd.Function):
    """Makes an input ask for a gradient, which is dropped, so that its block shares a trace."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, input: Tensor) -> Tensor:
        return input.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None]:
        return None, None


class _SharedCode:
    """The compiled code of one kind of block."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._outlines: set[Hashable] = set()
        self.reads_cache = False
        self.blocks: WeakSet[torch.nn.Module] = WeakSet()

    @cached_property
    def _compiled(self) -> Callable[..., Any]:
        # Dynamo keeps its traces, and counts them, by the code object.
        own = FunctionType(_call.__code__.replace(), globals())
        return torch.compile(own, backend="opforge", dynamic=True)

    def __call__(self, forward: Any, is_training: bool, args: Any, kwargs: Any) -> Any:
        modes = is_training, torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")
        outline = modes, _outline(args), *map(_outline, kwargs.values())
        if outline in self._outlines:
            return self._compiled(forward, args, kwargs)
        with self._lock, internals.tracing_once(_MOST_TRACES):  # or each thread would trace
            result = self._compiled(forward, args, kwargs)
        self._outlines.add(outline)
        return result


_shared: "WeakValueDictionary[Hashable, _SharedCode]" = WeakValueDictionary()


class CompiledBlock(StandIn):
    """Compiles a block's `forward`. Its hooks, such as those of FSDP, stay outside."""

    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__(module)
        self._code = _shared.setdefault(kind_of(module), _SharedCode())
        self._code.blocks.add(module)
        before = getattr(self._state.get("forward"), "__self__", None)
        self._frozen: Any = before._frozen if type(before) is CompiledBlock else before

    def attach(self) -> None:
        @wraps(self._kind.forward)  # Trainer picks a batch's columns by the signature
        def forward(stand_in: CompiledBlock, *args: Any, **kwargs: Any) -> Any:
            return stand_in._forward(args, kwargs)

        self.detach()
        self._state["forward"] = MethodType(forward, self)
        super().attach()

    def frozen_copy(self, memo: dict[int, Any]) -> Any:
        if self._frozen is None:
            return super().frozen_copy(memo)
        CompiledBlock(twin := self._frozen.frozen_copy(memo)).attach()
        return twin

    def _forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        block = self.module()
        forward = self._frozen.forward if self._frozen else type(block).forward.__get__(block)
        if is_compiling() or internals.is_observed():  # which then sees the block's own operators
            return forward(*args, **kwargs)
        if _checkpoints_itself(block):
            return self._run_checkpointed(args, kwargs)
        real = next(filter(caches.is_cache, (*args, *kwargs.values())), None)
        if real is None:
            return self._run(forward, args, kwargs)
        if not self._code.reads_cache and caches.is_being_filled(real):
            try:
                return self._run_filling(real, forward, args, kwargs)
            except caches.ReadsCache:
                self._code.reads_cache = True
        explaining.record(self._label, "torch", _HAS_CACHE)
        return forward(*args, **kwargs)

    @property
    def _label(self) -> str:
        return f"the block {self._kind.__name__}"

    def _run(self, forward: Any, args: Any, kwargs: Any) -> Any:
        is_training = self._state["training"]
        if len(self._code.blocks) > 1 and args and _lacks_gradient(args[0], self.module()):
            args = (
                _WithGradient.apply(torch.empty(0, device="cpu", requires_grad=True), args[0]),
                *args[1:],
            )
        if not explaining.recorders:
            return self._code(forward, is_training, args, kwargs)
        with explaining.explain() as calls:
            result = self._code(forward, is_training, args, kwargs)
        if not any(call.reason == "compiled" or call.op == "a whole graph" for call in calls):
            explaining.record(self._label, "torch", _SKIPPED)
        return result

    def _run_checkpointed(self, args: Any, kwargs: Any) -> Any:
        """Compiles only what is within the checkpoint, since Dynamo cannot trace transformers'."""
        twin = self.thawed()
        checkpoint = getattr(twin, _CHECKPOINT)

        def with_compiled(function: Any, *operands: Any, **options: Any) -> Any:
            return checkpoint(lambda *a, **k: self._run(function, a, k), *operands, **options)

        setattr(twin, _CHECKPOINT, with_compiled)
        return twin.forward(*args, **kwargs)

    def _run_filling(self, real: Any, forward: Any, args: Any, kwargs: Any) -> Any:
        noting = caches.noting(real)
        args = tuple([noting if value is real else value for value in args])
        kwargs = {name: noting if value is real else value for name, value in kwargs.items()}
        result = self._run(forward, args, kwargs)
        if any(part is noting for part in (result if type(result) is tuple else [result])):
            raise caches.ReadsCache
        caches.apply(noting, real)
        return result
