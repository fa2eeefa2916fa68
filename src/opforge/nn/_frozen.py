"""The forward passes that `freeze` gives a model's layers.

They keep no weight: every call reads the parameters as they are, so no way of writing to them can
go unseen.
"""

import inspect
from collections.abc import Hashable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..backends import Backend
from ..dispatch import costs, explaining, routing, takeovers
from ..dispatch.declaring import declare
from ..dispatch.operators import OPERATORS
from ..dispatch.planning import settings
from ..ops.gemm import _linear
from ..runtime import internals
from ..runtime.errors import KernelError
from . import _dynamo, _experts, _modules, _recurrent, _transformer
from ._quantised import Quantised
from ._stand_ins import StandIn, is_frozen

_CONVOLUTION = OPERATORS["aten::convolution"]
_MOST_STOCK_CALLS = 256  # that one layer remembers


@declare("internal::frozen_linear", label="npu_linear")
def _linear_if_it_gains(
    backend: Backend, input: Tensor, weight: Tensor, bias: Tensor | None
) -> Tensor:
    if input.dim() == 1:
        return _linear.linear.body(backend, input[None], weight, bias)[0]
    return _linear.linear.body(backend, input, weight, bias)


def _is_left_to_torch(input: Tensor, weight: Tensor) -> bool:
    """Returns whether to call PyTorch, with no reason to tell.

    Under `accelerate()`, PyTorch's own call is the quickest way to our kernel.
    """
    if explaining.is_accelerated and not routing.forcing:
        return True
    if not (input.is_cpu or explaining.recorders or routing.forcing):
        return True
    return type(weight) not in routing.PLAIN_TYPES or input.is_nested or internals.is_tracing()


def _obstacle(input: Tensor, weight: Tensor, bias: Tensor | None) -> str | None:
    """Returns why a layer of any size has to call PyTorch, if it has to."""
    if internals.needs_grad(input, weight, bias):
        return "it needs gradients; call the model under torch.no_grad()"
    if torch.is_autocast_enabled("cpu"):
        return routing.AUTOCAST
    if internals.is_observed() or internals.has_function_mode() or not inspect.isbuiltin(F.linear):
        return "something follows the operators that run"
    return None


def _note_stock(layer: str, reason: str) -> None:
    if explaining.recorders:
        explaining.note(f"A frozen {layer} ran on PyTorch: {reason}.")


def _is_small_linear(input: Tensor, weight: Tensor) -> bool:
    return costs.is_small_linear(input, weight) and not (routing.forcing and routing.is_forced())


def _attempt_linear(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | str:
    """Returns what `F.linear` would, from our kernel, or else the reason to leave it to PyTorch."""
    if _is_left_to_torch(input, weight):
        return ""
    if _is_small_linear(input, weight):
        reason: str | None = costs.TOO_SMALL
    elif not (reason := _obstacle(input, weight, bias)):
        try:
            if (output := _linear_if_it_gains.planned.attempt(input, weight, bias)) is not None:
                return output
        except KernelError as error:  # with a forced back end, which must not break a stock call
            routing.give_up(error)
    reason = reason or "PyTorch is the faster for its tensors, or our kernels cannot take them"
    _note_stock("linear layer", reason)
    return reason


def _project(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Returns what `F.linear` does, from our kernel if that gains."""
    result = _attempt_linear(input, weight, bias)
    return F.linear(input, weight, bias) if isinstance(result, str) else result


class _FrozenProduct(StandIn):
    """A layer that multiplies by a weight, and that should lose no time if it is left to PyTorch.

    Between two layers the caches are cold, so each Python call and each query of a tensor takes a
    microsecond or two. Asking the cost model would take 30 us, which is a tenth of the time of a
    MobileNet's layer (Zen 1). So a layer remembers the calls that were PyTorch's, and passes a
    repeat on in about the time that PyTorch's forward takes to find its parameters.
    """

    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__(module)
        self._stock_calls: set[Hashable] = set()  # not used under `backend()` or `explain()`

    def _remember(self, call: Hashable) -> None:
        if len(self._stock_calls) >= _MOST_STOCK_CALLS:
            self._stock_calls.pop()
        self._stock_calls.add(call)


class _FrozenLinear(_FrozenProduct):
    originals: tuple[Any, ...] = torch.nn.Linear.forward, _modules.Linear.forward
    _is_transposed = False  # the weight is (inputs, outputs)

    def forward(self, input: Tensor) -> Tensor:
        layer: Any = self._reference() or self.module()
        original = type(layer).forward
        if is_dynamo_compiling() or type(input) is not Tensor or original not in self.originals:
            return original(layer, input)
        weight, bias = internals.linear_weights(layer)
        if self._is_transposed:
            weight = weight.t()
        if type(weight) in routing.PLAIN_TYPES:
            sizes = input.numel(), weight.numel(), input.dtype
            if sizes not in self._stock_calls or explaining.recorders or routing.forcing:
                result = _attempt_linear(input, weight, bias)
                if not isinstance(result, str):
                    return result
                if result is costs.TOO_SMALL:
                    self._remember(sizes)
        return F.linear(input, weight, bias)


class _FrozenTransposedLinear(_FrozenLinear):
    """The `Conv1D` of transformers, which is GPT-2's linear layer."""

    _is_transposed = True

    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__(module)
        self.originals = (type(module).forward,) if _has_original_class(module) else ()

    def forward(self, x: Tensor) -> Tensor:  # a caller may pass it by this name
        return _FrozenLinear.forward(self, x)


class _FrozenConvolution(_FrozenProduct):
    originals = torch.nn.Conv1d.forward, torch.nn.Conv2d.forward

    def forward(self, input: Tensor) -> Tensor:
        layer: Any = self._reference() or self.module()
        original = type(layer).forward
        if (
            is_dynamo_compiling()
            or type(input) is not Tensor
            or original not in self.originals
            or layer.padding_mode != "zeros"
        ):
            return original(layer, input)
        weight, bias = internals.linear_weights(layer)
        if type(weight) in routing.PLAIN_TYPES and type(layer.padding) is not str:
            sizes = input.numel() * weight.numel()  # a layer's work is in proportion to this
            if sizes not in self._stock_calls or explaining.recorders or routing.forcing:
                result = self._attempt(layer, input, weight, bias, sizes)
                if result is not None:
                    return result
        stock = F.conv2d if original is self.originals[1] else F.conv1d
        return stock(input, weight, bias, layer.stride, layer.padding, layer.dilation, layer.groups)

    def _attempt(
        self, layer: Any, input: Tensor, weight: Tensor, bias: Tensor | None, sizes: int
    ) -> Tensor | None:
        """Returns the result of our kernel, or None to leave the call to PyTorch.

        A small call is remembered by its `sizes` alone. The verdict on any other also depends on
        its layout and on the settings, but such a call takes long enough to repay reading those.
        """
        if _is_left_to_torch(input, weight):
            return None
        call = sizes, input.stride(), input.dtype, weight.stride(), settings()
        is_watched = explaining.recorders or routing.forcing
        if call in self._stock_calls and not is_watched:
            return None
        steps = layer.stride, layer.padding, layer.dilation
        if int in map(type, steps):  # assigned after the layer was made; only stock expands these
            return None
        is_small = costs.is_small_convolution(input, weight, in_python=True)
        if is_small and input.dim() == weight.dim():
            self._remember(sizes)
        if not (reason := _obstacle(input, weight, bias)):
            arguments = input, weight, bias, *steps, False, (0,), layer.groups
            result = takeovers.attempt(_CONVOLUTION, arguments, {}, is_small)
            if type(result) is not str:
                return result
            if result and not (is_small or is_watched):
                self._remember(call)
            reason = result or routing.UNUSUAL
        _note_stock("convolution", reason)
        return None


class _FrozenWithAttention(_FrozenProduct):
    def _attention_of(self, layer: Any) -> Any:
        """Returns the `nn.MultiheadAttention` whose size decides, or None if there is none."""
        return layer

    def _gains_apart(self, input: Any, layer: Any) -> bool:
        """Returns whether to take the products out of the one operator that PyTorch would run."""
        if is_dynamo_compiling() or type(input) is not Tensor:
            return False
        sizes = input.numel(), input.dtype
        if sizes in self._stock_calls and not (explaining.recorders or routing.forcing):
            return False
        attention = self._attention_of(layer)
        if attention is None or torch.compiler.is_compiling():
            return False
        weight = attention.out_proj.weight
        if type(weight) is Quantised:
            return True
        if _is_left_to_torch(input, weight):
            return False
        if _is_small_linear(input, weight):
            self._remember(sizes)
            reason: str | None = costs.TOO_SMALL
        else:
            reason = _obstacle(input, weight, None)
        if reason:
            _note_stock("attention layer", reason)
        return not reason


class _FrozenAttention(_FrozenWithAttention):
    originals = (torch.nn.MultiheadAttention.forward,)
    _substitutes = _transformer.Substitutes(linear=_project)

    def forward(self, query: Tensor, *args: Any, **kwargs: Any) -> Any:
        module = self.module()
        original = type(module).forward
        if original in self.originals and self._gains_apart(query, module):
            layer = _transformer.layer_of(module, self._substitutes)
            if result := layer.attempt(query, *args, **kwargs):
                return result
        return original(module, query, *args, **kwargs)


class _FrozenEncoderLayer(_FrozenWithAttention):
    """An encoder layer that calls the layers within it, which PyTorch's skips in inference."""

    originals = (torch.nn.TransformerEncoderLayer.forward,)

    def _attention_of(self, layer: Any) -> Any:
        return layer.self_attn if type(layer.self_attn) is torch.nn.MultiheadAttention else None

    def forward(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        layer = self.module()
        original = type(layer).forward
        masking = src_mask, src_key_padding_mask, is_causal
        if not (original in self.originals and self._gains_apart(src, layer)):
            return original(layer, src, *masking)
        attend, feed_forward = internals.encoder_blocks(layer)
        blocks = (lambda x: attend(x, *masking), layer.norm1), (feed_forward, layer.norm2)
        return _transformer.encoder_layer(src, blocks, layer.norm_first)


def _is_intercepted() -> bool:
    """Returns whether a mode, such as `FlopCounterMode`, has to see PyTorch's operators."""
    if torch.compiler.is_compiling():
        return False
    return internals.has_dispatch_mode() or internals.has_function_mode()


def _is_frozen_gru(module: torch.nn.Module) -> bool:
    return isinstance(module, torch.nn.GRU) and is_frozen(module)


class _FrozenGRU(StandIn):
    originals = (torch.nn.GRU.forward,)

    def attach(self) -> None:
        _dynamo.allow(_is_frozen_gru)
        super().attach()

    def forward(self, input: Any, hx: Tensor | None = None) -> Any:
        module = self.module()
        original = type(module).forward
        drops = module.training and module.num_layers > 1 and module.dropout  # by stock's masks
        if drops or original not in self.originals or _is_intercepted():
            return original(module, input, hx)
        return _recurrent.gru(module, input, hx)


class _FrozenGRUCell(StandIn):
    originals = (torch.nn.GRUCell.forward,)

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        module = self.module()
        original = type(module).forward
        if original not in self.originals or _is_intercepted():
            return original(module, input, hx)
        return _recurrent.gru_cell(module, input, hx)


class _FrozenLSTM(StandIn):
    originals: tuple[Any, ...] = (torch.nn.LSTM.forward,)
    _attempt: Any = staticmethod(_recurrent.attempt_lstm)

    def forward(self, input: Any, hx: Any = None) -> Any:
        module = self.module()
        original = type(module).forward
        is_ours = original in self.originals and not _is_intercepted()
        return (is_ours and self._attempt(module, input, hx)) or original(module, input, hx)


class _FrozenLSTMCell(_FrozenLSTM):
    originals = (torch.nn.LSTMCell.forward,)
    _attempt = staticmethod(_recurrent.attempt_lstm_cell)


CONVOLUTIONS = torch.nn.Conv1d, torch.nn.Conv2d
# Exact types only: a subclass may have its own idea of the parameters. Our own recurrent modules
# have nothing to gain.
STAND_INS: dict[type, type[StandIn]] = {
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
_TRANSFORMERS_MODULE = "transformers.pytorch_utils"


def is_transposed_linear(module: torch.nn.Module) -> bool:
    """Returns whether it is the `Conv1D` of transformers, which need not be installed."""
    return (type(module).__module__, type(module).__name__) == (_TRANSFORMERS_MODULE, "Conv1D")


def stand_in_for(module: torch.nn.Module) -> type[StandIn] | None:
    if _experts.can_stand_in(module):
        return _experts.FrozenExperts
    return _FrozenTransposedLinear if is_transposed_linear(module) else STAND_INS.get(type(module))


def _has_original_class(module: torch.nn.Module) -> bool:
    """Returns False once anyone has replaced the class's forward, even before our import."""
    defined_in = getattr(type(module).forward, "__globals__", {}).get("__name__", "")
    return defined_in.startswith(("torch.nn.", __package__, _TRANSFORMERS_MODULE))


def has_original_forward(module: torch.nn.Module) -> bool:
    return "forward" not in vars(module) and _has_original_class(module)
