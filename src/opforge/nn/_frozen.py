"""`freeze`: runs a model's linear and GRU layers on our kernels, and leaves the model as it is.

Nothing is derived from the weights: every call reads the parameters where they lie, so no way of
writing to them can go unseen. A module keeps its class too, since tools pick layers by exact type.
Its forward is replaced through an attribute of the instance.
"""

import copy
import inspect
import operator
import weakref
from functools import partial
from typing import Any, ClassVar, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from ..dispatch import costs, explaining, routing
from ..dispatch.planning import planned
from ..ops import _linear
from ..runtime import internals
from ..runtime.errors import KernelError
from . import _dynamo, _modules, _recurrent

Model = TypeVar("Model", bound=torch.nn.Module)

# The attributes that a frozen module gains, and the methods of `_Frozen` that they hold. All but
# the first keep a copy of the module from calling the original's forward.
_ATTRIBUTES = {
    "forward": "forward",
    "__getstate__": "thawed_state",
    "__deepcopy__": "frozen_copy",
    "__prepare_scriptable__": "scriptable",
    "_replicate_for_data_parallel": "replica",
}


def _is_ours(attribute: Any) -> bool:
    return isinstance(getattr(attribute, "__self__", None), _Frozen)


def _thaw(state: dict[str, Any], *_: Any) -> None:
    """Another library may have wrapped our forward in its own, which stays."""
    for name in _ATTRIBUTES:
        if _is_ours(state.get(name)):
            del state[name]


def _thawed(kind: type, state: dict[str, Any]) -> Any:
    """An unfrozen module with the same parameters and hooks."""
    twin: Any = object.__new__(kind)
    vars(twin).update(state)
    _thaw(vars(twin))
    return twin


class _Frozen:
    """The owner of a frozen module's forward."""

    forwards: ClassVar[tuple[Any, ...]]  # those that it can stand in for

    def __init__(self, module: torch.nn.Module) -> None:
        self._kind, self._state = type(module), vars(module)
        # A cycle would keep a deleted model's weights until the garbage collector's next full pass.
        self._reference = weakref.ref(module, partial(_thaw, self._state))

    def attach(self) -> None:
        for name, method in _ATTRIBUTES.items():
            self._state.setdefault(name, getattr(self, method))

    def module(self) -> Any:
        """A caller that kept only `module.forward` gets a twin of the module that it let go."""
        module = self._reference()
        return _thawed(self._kind, self._state) if module is None else module

    def thawed(self) -> Any:
        module = self.module()
        return _thawed(type(module), vars(module))

    def thawed_state(self) -> dict[str, Any]:
        """A pickle holds the module as it was before freezing, and so loads without opforge."""
        return self.thawed().__getstate__()

    def frozen_copy(self, memo: dict[int, Any]) -> Any:
        module = self.module()
        twin = memo[id(module)] = object.__new__(type(module))
        # The unfrozen class's `__getstate__`, since a parametrized one's raises.
        twin.__setstate__(copy.deepcopy(self._kind.__getstate__(self.thawed()), memo))
        type(self)(twin).attach()
        return twin

    def scriptable(self) -> Any:
        twin = self.thawed()
        return twin.__prepare_scriptable__() if isinstance(twin, _modules.Scriptable) else twin

    def replica(self) -> Any:
        return self.thawed()._replicate_for_data_parallel()

    # These two are reached when a wrapper holds our forward, as Hugging Face's hooks do.

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Frozen":
        return type(self)(copy.deepcopy(self.module(), memo))

    def __reduce__(self) -> tuple[Any, ...]:
        """Unpickles as the module, whose class's forward the wrapper then gets."""
        return operator.getitem, ([self.module()], 0)


@planned("npu_linear")
def _linear_if_it_gains(backend: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if input.dim() == 1:
        return _linear.linear.body(backend, input[None], weight, bias)[0]
    return _linear.linear.body(backend, input, weight, bias)


def _why_not_ours(input: Tensor, weight: Tensor, bias: Tensor | None) -> str | None:
    """Unless it is too small, why a linear layer has to call `F.linear`, if it has to."""
    if internals.needs_grad(input, weight, bias):
        return "it needs gradients; call the model under torch.no_grad()"
    if torch.is_autocast_enabled("cpu"):
        return routing.AUTOCAST
    if internals.is_observed() or internals.has_function_mode() or not inspect.isbuiltin(F.linear):
        return "something follows the operators that run"
    return None


class _FrozenLinear(_Frozen):
    forwards = torch.nn.Linear.forward, _modules.Linear.forward

    def forward(self, input: Tensor) -> Tensor:
        module = self.module()
        own = type(module).forward
        if torch.compiler.is_compiling() or type(input) is not Tensor or own not in self.forwards:
            return own(module, input)
        weight, bias = internals.linear_weights(module)
        # Under `accelerate()`, PyTorch's own call is the quickest way to our kernel.
        is_taken = explaining.is_accelerated and not routing.forcing
        if is_taken or type(weight) not in routing.PLAIN_TYPES or input.is_nested:
            return F.linear(input, weight, bias)
        if costs.is_small_linear(input, weight) and not (routing.forcing and routing.is_forced()):
            reason: str | None = costs.TOO_SMALL
        elif not (reason := _why_not_ours(input, weight, bias)):
            try:
                if (output := _linear_if_it_gains.attempt(input, weight, bias)) is not None:
                    return output
            except (
                KernelError
            ) as error:  # with a forced back end, which must not break a stock call
                routing.give_up(error)
            reason = "PyTorch is the faster for its tensors, or our kernels cannot take them"
        if explaining.recorders:
            explaining.note(f"A frozen linear layer ran on PyTorch: {reason}.")
        return F.linear(input, weight, bias)


def _is_intercepted() -> bool:
    """Whether a mode, such as `FlopCounterMode`, would look for PyTorch's operators in vain."""
    if torch.compiler.is_compiling():
        return False
    return internals.has_dispatch_mode() or internals.has_function_mode()


class _FrozenGRU(_Frozen):
    forwards = (torch.nn.GRU.forward,)

    def attach(self) -> None:
        _dynamo.allow(_is_frozen)
        super().attach()

    def forward(self, input: Any, hx: Tensor | None = None) -> Any:
        module = self.module()
        own = type(module).forward
        drops = module.training and module.num_layers > 1 and module.dropout  # by stock's masks
        if drops or own not in self.forwards or _is_intercepted():
            return own(module, input, hx)
        return _recurrent.gru(module, input, hx)


class _FrozenGRUCell(_Frozen):
    forwards = (torch.nn.GRUCell.forward,)

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        module = self.module()
        own = type(module).forward
        if own not in self.forwards or _is_intercepted():
            return own(module, input, hx)
        return _recurrent.gru_cell(module, input, hx)


# Exact types only: a subclass may have its own idea of the parameters. Our own recurrent modules
# have nothing to gain.
_FROZEN: dict[type, type[_Frozen]] = {
    torch.nn.GRU: _FrozenGRU,
    torch.nn.GRUCell: _FrozenGRUCell,
    torch.nn.Linear: _FrozenLinear,
    _modules.Linear: _FrozenLinear,
}


def _is_frozen(module: torch.nn.Module) -> bool:
    return _is_ours(vars(module).get("forward"))


def _has_original_forward(module: torch.nn.Module) -> bool:
    """False once anyone has replaced it: on the instance, or on the class before our import."""
    kind = type(module)
    defined_in = getattr(kind.forward, "__globals__", {}).get("__name__", "")
    return "forward" not in vars(module) and defined_in.startswith(("torch.nn.", __package__))


def freeze(model: Model) -> Model:
    """Puts `model` in eval mode, and its GRU, GRUCell and Linear layers on our kernels, in place.

    The layers keep their types and their parameters, which may be changed afterwards in any way.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, but got {type(model).__name__}")
    for module in model.eval().modules():
        if (frozen := _FROZEN.get(type(module))) and _has_original_forward(module):
            frozen(module).attach()
    return model
