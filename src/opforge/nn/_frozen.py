"""`freeze`: modules that pack their weights once, and again whenever torch changes them."""

import copy
import copyreg
import weakref
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple, Self, TypeVar

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from .. import internals, routing
from ..ops import _linear, _rnn
from ..ops._checks import ArgumentError
from ..ops._rnn_layer import PARAMETER_NAMES, check_params
from ..recurrent import GRU, grouped
from . import _dynamo, _modules

Model = TypeVar("Model", bound=torch.nn.Module)


class _Packed(NamedTuple):
    weights: Sequence[Tensor]
    stamp: list[tuple[Any, ...]]
    sources: list[Tensor]  # aliases, which keep the stamped addresses from being reused


class _Frozen(_modules.Scriptable):
    _thawed: Any  # the class that the module had
    _names: Any
    _cache: Any = None

    def _pack(self, params: Sequence[Tensor]) -> Sequence[Tensor]:
        raise NotImplementedError

    def _current(self) -> tuple[list[Any], Sequence[Tensor]] | None:
        """The parameters and their packed form, or None if this call must not use that."""
        if self.training or torch.compiler.is_compiling():
            return None
        parameters, cache, params = self._parameters, self._cache, []
        try:
            for name in self._names:
                if type(param := parameters[name]) is torch.nn.Parameter:
                    params.append(param)
                elif param is not None:
                    return None
            stamp = internals.stamp(params)
        except (KeyError, RuntimeError):  # computed by a hook, or with no version to watch
            return None
        if cache is None or cache.stamp != stamp:
            # Weights that are being trained would be packed anew for every call, and never used.
            if internals.needs_grad(*params) or not routing.may_bypass_dispatcher(*params):
                return None
            sources = [param.detach() for param in params]
            cache = self._cache = _Packed(self._pack(sources), stamp, sources)
            _watch_optimizers().add(self)
        return params, cache.weights

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        self._cache = None  # the stamp would notice too, but the old weights would stay in memory
        return super()._apply(*args, **kwargs)

    def train(self, mode: bool = True) -> Self:
        if mode:
            self._cache = None
        return super().train(mode)

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__().items()
        return {name: value for name, value in state if name not in _modules.FROZEN_ATTRIBUTES}

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """Packed weights suit one CPU, so a pickle holds the module as it was before freezing."""
        return copyreg._reconstructor, (self._thawed, object, None), self.__getstate__()  # type: ignore[attr-defined]

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = type(self).__new__(type(self))
        twin.__setstate__(copy.deepcopy(_Frozen.__getstate__(self), memo))
        twin._thawed, twin._names = self._thawed, self._names
        return twin


@cache
def _watch_optimizers() -> weakref.WeakSet[_Frozen]:
    """The modules to unpack after a step that may change them: a fused one bumps no version."""
    watched: weakref.WeakSet[_Frozen] = weakref.WeakSet()

    def after_step(*_: Any) -> None:
        for module in list(watched):
            if any(param.grad is not None for param in module.parameters()):
                module._cache = None

    register_optimizer_step_post_hook(after_step)
    return watched


def _pack_layers(
    params: Sequence[Tensor], module: Any, layers: int, directions: int
) -> list[Tensor]:
    state = params[0].new_empty(layers * directions, 0, module.hidden_size)
    has_biases = len(params) == 4 * layers * directions
    try:
        check_params(GRU, params, has_biases, state, module.input_size, layers)
    except ArgumentError:
        return []  # the call will run unpacked, or say what is wrong
    return [
        routing.cpu().pack_rnn(GRU, grouped(own, has_biases))
        for own in _rnn.by_layer(params, layers)
    ]


class FrozenGRU(_Frozen, _modules.GRU):
    def _pack(self, params: Sequence[Tensor]) -> Sequence[Tensor]:
        return _pack_layers(params, self, self.num_layers, 1 + self.bidirectional)

    def forward(self, input: Any, hx: Tensor | None = None) -> Any:
        current = self._current()
        return self._run(input, hx, *current) if current else super().forward(input, hx)


class FrozenGRUCell(_Frozen, _modules.GRUCell):
    def _pack(self, params: Sequence[Tensor]) -> Sequence[Tensor]:
        return _pack_layers(params, self, 1, 1)

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        current = self._current()
        return self._run(input, hx, *current) if current else super().forward(input, hx)


class FrozenLinear(_Frozen, torch.nn.Linear):
    def _pack(self, params: Sequence[Tensor]) -> Sequence[Tensor]:
        return _linear.pack(params[0])

    def forward(self, input: Tensor) -> Tensor:
        is_small = type(input) is Tensor and _linear.is_small(
            input.numel() // max(self.in_features, 1), self.weight
        )
        current = None if is_small and not routing.is_forced() else self._current()
        output = _linear.run_packed(input, *current) if current else None
        return super().forward(input) if output is None else output


_FROZEN: dict[type, type[_Frozen]] = {
    torch.nn.GRU: FrozenGRU,
    torch.nn.GRUCell: FrozenGRUCell,
    torch.nn.Linear: FrozenLinear,
    _modules.GRU: FrozenGRU,
    _modules.GRUCell: FrozenGRUCell,
    _modules.Linear: FrozenLinear,
}


def _parameter_names(module: Any) -> list[str]:
    if isinstance(module, torch.nn.GRU):
        return internals.flat_weight_names(module)
    if isinstance(module, torch.nn.GRUCell):
        return list(PARAMETER_NAMES)
    return ["weight", "bias"]


def freeze(model: Model) -> Model:
    """Puts `model` in eval mode and packs its GRU, GRUCell and Linear weights, in place.

    Calls that need no gradient then skip the packing. Loading a state dict, `.to`, `.train()`,
    optimizers and in-place operations lead to a new packing. Writes through `.data` or NumPy cannot
    be seen: call `freeze` again after them.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, but got {type(model).__name__}")
    for module in model.eval().modules():
        # Exact types only: a subclass may have its own idea of `forward`.
        if (frozen := _FROZEN.get(thawed := type(module))) is not None:
            _dynamo.allow(_modules.GRU)
            module.__class__ = frozen
            module._thawed = thawed  # type: ignore[assignment]
        if isinstance(module, _Frozen):
            module._names, module._cache = _parameter_names(module), None
            with torch.no_grad():
                module._current()
    return model
