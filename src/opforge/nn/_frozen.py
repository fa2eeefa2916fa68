"""`freeze`: modules that pack their weights once, and again whenever torch changes them."""

import copy
import copyreg
from collections.abc import Sequence
from typing import Any, NamedTuple, Self, TypeVar

import torch
from torch import Tensor

from .. import internals, routing
from ..ops import _gru, _linear
from ..ops._gru_layer import check_params, grouped
from . import _modules

Model = TypeVar("Model", bound=torch.nn.Module)


class _Packed(NamedTuple):
    weights: Sequence[Tensor]
    stamp: list[tuple[int, int]]  # the address and the version of each parameter
    sources: list[Tensor]  # aliases, which keep those addresses from being reused


class _Frozen(torch.nn.Module):
    _thawed: type[torch.nn.Module]  # the class that the module had
    _names: Sequence[str]
    _cache: _Packed | None = None

    def _pack(self, params: Sequence[Tensor]) -> Sequence[Tensor]:
        raise NotImplementedError

    def _current(self) -> tuple[list[Any], Sequence[Tensor]] | None:
        """The parameters and their packed form, or None if this call must not use that."""
        if self.training or torch.compiler.is_compiling():
            return None
        parameters, cache = self._parameters, self._cache
        try:
            params: list[Any] = [parameters[name] for name in self._names]
            for param in params:
                if type(param) is not torch.nn.Parameter:
                    return None
            stamp = internals.stamp(params)
        except (KeyError, RuntimeError):  # pruned or normalised by a hook, or without storage
            return None
        if cache is None or cache.stamp != stamp:
            # Weights that are being trained would be packed anew for every call, and never used.
            if internals.needs_grad(*params) or not routing.may_bypass_dispatcher(*params):
                return None
            sources = [param.detach() for param in params]
            cache = self._cache = _Packed(self._pack(sources), stamp, sources)
        return params, cache.weights

    # Inference tensors have no version, so the stamp alone would miss some of these changes.

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._cache = None
        super()._load_from_state_dict(*args, **kwargs)

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        self._cache = None
        return super()._apply(*args, **kwargs)

    def train(self, mode: bool = True) -> Self:
        if mode:
            self._cache = None
        return super().train(mode)

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        return {name: value for name, value in state.items() if name not in _OWN_ATTRIBUTES}

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """Packed weights suit one CPU, so a pickle holds the module as it was before freezing."""
        return copyreg._reconstructor, (self._thawed, object, None), self.__getstate__()  # type: ignore[attr-defined]

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = type(self).__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        twin._thawed, twin._names = self._thawed, self._names
        return twin


_OWN_ATTRIBUTES = "_thawed", "_names", "_cache"


def _pack_layers(
    params: Sequence[Tensor], module: Any, layers: int, directions: int
) -> list[Tensor]:
    state = params[0].new_empty(layers * directions, 0, module.hidden_size)
    check_params(params, module.bias, state, module.input_size, layers)
    return [
        routing.cpu().pack_gru(grouped(own, module.bias)) for own in _gru.by_layer(params, layers)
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
        return _linear.pack(*params)

    def forward(self, input: Tensor) -> Tensor:
        current = self._current()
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
        return ["weight_ih", "weight_hh", "bias_ih", "bias_hh"][: 4 if module.bias else 2]
    return ["weight"] if module.bias is None else ["weight", "bias"]


def freeze(model: Model) -> Model:
    """Puts `model` in eval mode and packs its GRU, GRUCell and Linear weights, in place.

    Calls that need no gradient then skip the packing. Loading a state dict, `.to`, `.train()` and
    in-place operations all lead to a new packing. Writes through `.data` or NumPy cannot be seen:
    call `freeze` again after them.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, but got {type(model).__name__}")
    for module in model.eval().modules():
        # Exact types only: a subclass may have its own idea of `forward`.
        if (frozen := _FROZEN.get(thawed := type(module))) is not None:
            module.__class__ = frozen
            module._thawed = thawed  # type: ignore[assignment]
        if isinstance(module, _Frozen):
            module._names, module._cache = _parameter_names(module), None
            with torch.no_grad():
                module._current()
    return model
