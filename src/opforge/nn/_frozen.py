"""The forward passes that `freeze` gives a model's layers.

They keep no weight: every call reads the parameters as they are, so no way of writing to them can
go unseen. A module keeps its class too, since tools pick layers by exact type. Its forward is
replaced through an attribute of the instance.
"""

import copy
import inspect
import operator
import sys
import weakref
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from ..dispatch import costs, explaining, routing
from ..dispatch.planning import planned, settings
from ..dispatch.takeovers import TAKE_OVERS
from ..ops.gemm import _linear
from ..runtime import gate, internals
from ..runtime.errors import KernelError
from . import _attention, _dynamo, _modules, _recurrent
from ._quantised import Quantised

# The attributes that a frozen module gains, and the methods of `_Frozen` that they hold. All but
# the first keep a copy of the module from calling the original's forward.
_ATTRIBUTES = {
    "forward": "forward",
    "__getstate__": "thawed_state",
    "__deepcopy__": "frozen_copy",
    "__prepare_scriptable__": "scriptable",
    "_replicate_for_data_parallel": "replica",
}


_CONVOLUTION = TAKE_OVERS["convolution"]


def _is_ours(attribute: Any) -> bool:
    return isinstance(getattr(attribute, "__self__", None), _Frozen)


def _thaw(state: dict[str, Any]) -> None:
    """Another library may have wrapped our forward in its own, which stays."""
    for name in _ATTRIBUTES:
        if _is_ours(state.get(name)):
            del state[name]


def _release(
    state: dict[str, Any], _: Any, is_exiting: Callable[[], bool] = sys.is_finalizing
) -> None:
    """Runs when a frozen module dies. At exit, this file's globals may be gone by then."""
    if not is_exiting():
        _thaw(state)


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
        self._reference = weakref.ref(module, partial(_release, self._state))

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


def _is_left_to_torch(input: Tensor, weight: Tensor) -> bool:
    """Under `accelerate()`, PyTorch's own call is the quickest way to our kernel."""
    is_taken = explaining.is_accelerated and not routing.forcing
    return is_taken or type(weight) not in routing.PLAIN_TYPES or input.is_nested


def _is_small(input: Tensor, weight: Tensor) -> bool:
    return costs.is_small_linear(input, weight) and not (routing.forcing and routing.is_forced())


def _note_stock(layer: str, reason: str | None) -> None:
    if explaining.recorders:
        explaining.note(f"A frozen {layer} ran on PyTorch: {reason}.")


def _project(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear`, on our kernel if that gains."""
    if _is_left_to_torch(input, weight):
        return F.linear(input, weight, bias)
    if _is_small(input, weight):
        reason: str | None = costs.TOO_SMALL
    elif not (reason := _why_not_ours(input, weight, bias)):
        try:
            if (output := _linear_if_it_gains.attempt(input, weight, bias)) is not None:
                return output
        except KernelError as error:  # with a forced back end, which must not break a stock call
            routing.give_up(error)
        reason = "PyTorch is the faster for its tensors, or our kernels cannot take them"
    _note_stock("linear layer", reason)
    return F.linear(input, weight, bias)


class _FrozenLinear(_Frozen):
    forwards = torch.nn.Linear.forward, _modules.Linear.forward

    def forward(self, input: Tensor) -> Tensor:
        module = self.module()
        own = type(module).forward
        if torch.compiler.is_compiling() or type(input) is not Tensor or own not in self.forwards:
            return own(module, input)
        return _project(input, *internals.linear_weights(module))


class _FrozenConv1D(_Frozen):
    """The linear layer of GPT-2 in transformers, whose weight is (inputs, outputs)."""

    def forward(self, x: Tensor) -> Tensor:
        module = self.module()
        if not torch.compiler.is_compiling() and type(x) is Tensor and is_conv1d(module):
            weight, bias = internals.linear_weights(module)
            is_ours = has_original_class(module) and not _is_left_to_torch(x, weight)
            if is_ours and not _is_small(x, weight):
                return _project(x, weight.t(), bias)
            if is_ours:
                _note_stock("linear layer", costs.TOO_SMALL)
        return type(module).forward(module, x)


class _FrozenConvolution(_Frozen):
    """Remembers its last call that was left to PyTorch, and so passes a repeat on at once.

    Between layers Python's caches are cold. Asking again would then take 30 us, which is a tenth of
    the time of a MobileNet's layer (Zen 1).
    """

    forwards = torch.nn.Conv1d.forward, torch.nn.Conv2d.forward
    _declined: Hashable = None

    def forward(self, input: Tensor) -> Tensor:
        layer = self.module()
        own = type(layer).forward
        if torch.compiler.is_compiling() or type(input) is not Tensor or own not in self.forwards:
            return own(layer, input)
        if layer.padding_mode != "zeros" or type(layer.padding) is str or internals.is_tracing():
            return own(layer, input)
        weight, bias = internals.linear_weights(layer)
        steps = layer.stride, layer.padding, layer.dilation
        call = input.shape, input.stride(), input.dtype, weight.stride(), steps, settings()
        if (call != self._declined or gate.closers.value) and _may_take(input, weight, bias):
            arguments = input, weight, bias, *steps, False, (0,), layer.groups
            is_small = costs.is_small_convolution(input, weight, in_python=True)
            if type(found := _CONVOLUTION.attempt(arguments, {}, is_small)) is not str:
                return found
            self._declined = None if gate.closers.value else call
            _note_stock("convolution", found or routing.UNUSUAL)
        stock = F.conv2d if own is self.forwards[1] else F.conv1d
        return stock(input, weight, bias, *steps, layer.groups)


def _may_take(input: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    if _is_left_to_torch(input, weight):
        return False
    if reason := _why_not_ours(input, weight, bias):
        _note_stock("convolution", reason)
    return not reason


def _gains_apart(input: Any, attention: Any) -> bool:
    """Whether to take a layer's products out of the one operator that PyTorch has for it."""
    if torch.compiler.is_compiling() or type(input) is not Tensor:
        return False
    weight = attention.out_proj.weight
    if type(weight) is Quantised:
        return True
    if _is_left_to_torch(input, weight):
        return False
    reason = costs.TOO_SMALL if _is_small(input, weight) else _why_not_ours(input, weight, None)
    if reason:
        _note_stock("attention layer", reason)
    return not reason


class _FrozenAttention(_Frozen):
    forwards = (torch.nn.MultiheadAttention.forward,)

    def forward(self, query: Tensor, *args: Any, **kwargs: Any) -> Any:
        module = self.module()
        own = type(module).forward
        is_ours = own in self.forwards and _gains_apart(query, module)
        found = _attention.attend(_project, module, query, *args, **kwargs) if is_ours else None
        return found or own(module, query, *args, **kwargs)


class _FrozenEncoderLayer(_Frozen):
    """In inference, PyTorch's forward would pass over the layers within."""

    forwards = (torch.nn.TransformerEncoderLayer.forward,)

    def forward(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        layer, masks = self.module(), (src_mask, src_key_padding_mask, is_causal)
        own = type(layer).forward
        is_usual = own in self.forwards and type(layer.self_attn) is torch.nn.MultiheadAttention
        if not (is_usual and _gains_apart(src, layer.self_attn)):
            return own(layer, src, *masks)
        attend, feed_forward = internals.encoder_blocks(layer)
        if layer.norm_first:
            x = src + attend(layer.norm1(src), *masks)
            return x + feed_forward(layer.norm2(x))
        x = layer.norm1(src + attend(src, *masks))
        return layer.norm2(x + feed_forward(x))


def _is_intercepted() -> bool:
    """Whether a mode, such as `FlopCounterMode`, would look for PyTorch's operators in vain."""
    if torch.compiler.is_compiling():
        return False
    return internals.has_dispatch_mode() or internals.has_function_mode()


def _is_frozen_gru(module: torch.nn.Module) -> bool:
    return isinstance(module, torch.nn.GRU) and is_frozen(module)


class _FrozenGRU(_Frozen):
    forwards = (torch.nn.GRU.forward,)

    def attach(self) -> None:
        _dynamo.allow(_is_frozen_gru)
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


class _FrozenLSTM(_Frozen):
    forwards = (torch.nn.LSTM.forward,)

    def forward(self, input: Any, hx: Any = None) -> Any:
        module = self.module()
        own = type(module).forward
        is_ours = own in self.forwards and not _is_intercepted()
        return (is_ours and _recurrent.lstm(module, input, hx)) or own(module, input, hx)


class _FrozenLSTMCell(_Frozen):
    forwards = (torch.nn.LSTMCell.forward,)

    def forward(self, input: Tensor, hx: Any = None) -> Any:
        module = self.module()
        own = type(module).forward
        is_ours = own in self.forwards and not _is_intercepted()
        return (is_ours and _recurrent.lstm_cell(module, input, hx)) or own(module, input, hx)


CONVOLUTIONS = torch.nn.Conv1d, torch.nn.Conv2d
# Exact types only: a subclass may have its own idea of the parameters. Our own recurrent modules
# have nothing to gain.
KINDS: dict[type, type[_Frozen]] = {
    **dict.fromkeys(CONVOLUTIONS, _FrozenConvolution),
    torch.nn.GRU: _FrozenGRU,
    torch.nn.GRUCell: _FrozenGRUCell,
    torch.nn.LSTM: _FrozenLSTM,
    torch.nn.LSTMCell: _FrozenLSTMCell,
    torch.nn.Linear: _FrozenLinear,
    _modules.Linear: _FrozenLinear,
    torch.nn.MultiheadAttention: _FrozenAttention,
    torch.nn.TransformerEncoderLayer: _FrozenEncoderLayer,
}
_CONV1D = "transformers.pytorch_utils", "Conv1D"


def is_conv1d(module: torch.nn.Module) -> bool:
    return (type(module).__module__, type(module).__name__) == _CONV1D


def stand_in(module: torch.nn.Module) -> type[_Frozen] | None:
    return _FrozenConv1D if is_conv1d(module) else KINDS.get(type(module))


def is_frozen(module: torch.nn.Module) -> bool:
    return _is_ours(vars(module).get("forward"))


def has_original_class(module: torch.nn.Module) -> bool:
    """False once anyone has replaced the class's forward, be it before our import."""
    defined_in = getattr(type(module).forward, "__globals__", {}).get("__name__", "")
    return defined_in.startswith(("torch.nn.", __package__, _CONV1D[0]))


def has_original_forward(module: torch.nn.Module) -> bool:
    return "forward" not in vars(module) and has_original_class(module)
