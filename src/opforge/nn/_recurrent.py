"""The forward passes of recurrent layers and cells, for our modules and for frozen stock ones."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy
from torch.nn.utils.rnn import PackedSequence

from ..dispatch import explaining, routing, takeovers
from ..dispatch.checks import ArgumentError
from ..dispatch.operators import OPERATORS
from ..ops.rnn import _arguments, _autocast, _gru, _rnn
from ..runtime import internals
from ..spec.recurrent import GRU
from ._quantised import Quantised


def _bad_ranks(input: Tensor, hx: Tensor | None, batched: int) -> str | None:
    """Returns a reason to let PyTorch raise its own error, which callers may rely on."""
    if input.dim() in (batched, batched - 1) and (hx is None or hx.dim() == input.dim()):
        return None
    return "the input or the state has an unusual rank"


def _as_leaf(module: torch.nn.Module, input: Any, hx: Any) -> Any:
    """Gives torch.fx one node for the module, as it makes by itself for those of `torch.nn`."""
    path = input.tracer.path_of_module(module)
    return input.tracer.create_proxy("call_module", path, (input, hx), {})


def _for_kernels(
    op: str, reason: str | None, input: Tensor, hx: Tensor | None, *params: Tensor
) -> bool:
    """Returns whether a recurrent call is ours. Under torch.func it is, as stock has no vmap."""
    if reason is None and not torch.compiler.is_compiling() and internals.is_transformed():
        return True
    return not routing.hands_over(op, input, hx, *params, reason=reason)


def gru(module: torch.nn.GRU, input: Any, hx: Tensor | None) -> Any:
    if isinstance(input, Proxy):
        return _as_leaf(module, input, hx)
    params = internals.refresh_flat_weights(module)
    if type(params[0]) is Quantised:  # which takes PyTorch's own call over
        return torch.nn.GRU.forward(module, input, hx)
    return _run_layers(module, input, hx, params)


def _run_layers(module: torch.nn.GRU, input: Any, hx: Tensor | None, params: Any) -> Any:
    is_packed = isinstance(input, PackedSequence)
    batch_first = module.batch_first and not is_packed
    flags = _rnn.StackOptions(
        module.bias,
        module.num_layers,
        # Left unread if unused: Dynamo would take it for a symbol, and then start again.
        module.dropout if module.training and module.num_layers > 1 else 0.0,
        module.training,
        module.bidirectional,
        batch_first,
    )
    if hx is not None and not is_packed and not torch.compiler.is_compiling():
        done = _gru.attempt_inference((input, hx, *params), flags)
        if done is not None:
            return done

    data, batch_sizes, order, inverse = input if is_packed else (input, None, None, None)
    reason = None if is_packed else _bad_ranks(data, hx, batched=3)
    if not _for_kernels("gru", reason, data, hx, *params):
        return torch.nn.GRU.forward(module, input, hx)
    if not is_packed and data.dim() == 2:
        batch_axis = 0 if batch_first else 1
        hx = None if hx is None else hx.unsqueeze(1)
        y, final = _run_layers(module, data.unsqueeze(batch_axis), hx, params)
        return y.squeeze(batch_axis), final.squeeze(1)
    if hx is None:
        hx = data.new_zeros(module.get_expected_hidden_size(data, batch_sizes))
        return _run_layers(module, input, hx, params)

    module.check_forward_args(data, hx, batch_sizes)
    cast = _autocast.recurrent((data, module.permute_hidden(hx, order), *params))
    if cast is None:
        explaining.record("gru", "torch", routing.AUTOCAST)
        return torch.nn.GRU.forward(module, input, hx)
    if torch.compiler.is_compiling():
        y, final = _gru.as_one_node(cast[0], batch_sizes, cast[1], cast[2:], flags)
    else:
        y, final = _rnn.run(GRU, batch_sizes, cast, flags)
    if is_packed:
        return PackedSequence(y, batch_sizes, order, inverse), module.permute_hidden(final, inverse)
    return y, final


def gru_cell(module: torch.nn.GRUCell, input: Tensor, hx: Tensor | None) -> Tensor:
    if isinstance(input, Proxy):
        return _as_leaf(module, input, hx)
    params = internals.cell_weights(module)
    if type(params[0]) is Quantised:
        return torch.nn.GRUCell.forward(module, input, hx)
    return _run_cell(module, input, hx, params)


def _run_cell(module: torch.nn.GRUCell, input: Tensor, hx: Tensor | None, params: Any) -> Tensor:
    if hx is not None and not torch.compiler.is_compiling():
        done = _gru.attempt_inference((input, hx, *params), None)
        if done is not None:
            return done
    reason = _arguments.ONE_BIAS if len(params) == 3 else _bad_ranks(input, hx, batched=2)
    if not _for_kernels("gru_cell", reason, input, hx, *params):
        return torch.nn.GRUCell.forward(module, input, hx)
    if hx is None:
        hx = input.new_zeros(*input.shape[:-1], module.hidden_size)
        return _run_cell(module, input, hx, params)
    if input.dim() == 1:
        return _run_cell(module, input[None], hx[None], params)[0]
    cast = _autocast.recurrent((input, hx, *params))
    if cast is None:
        explaining.record("gru_cell", "torch", routing.AUTOCAST)
        return torch.nn.GRUCell.forward(module, input, hx)
    try:
        return _gru.gru_cell(cast)
    except ArgumentError:  # PyTorch has its own words for it
        return torch.nn.GRUCell.forward(module, input, hx)


def _as_accelerated(name: str, x: Any, *others: Any) -> Any:
    """Returns what `accelerate()` would give for an operator, or None if it would decline."""
    if not x.is_cpu or internals.is_more_than_arithmetic(x, *others):
        return None
    operator = OPERATORS[name]
    result = takeovers.attempt(operator, (x, *others), {})
    if type(result) is not str:
        return result
    explaining.record(operator.__name__, "torch", result)
    return None


def _is_ours(x: Any, rank: int, hx: Any) -> bool:
    """Returns whether to try an LSTM's call. Under `accelerate()`, PyTorch's own reaches us."""
    if explaining.is_accelerated or torch.compiler.is_compiling() or type(x) is not Tensor:
        return False
    return x.dim() == rank and (hx is None or [type(state) for state in hx] == [Tensor, Tensor])


def attempt_lstm(module: torch.nn.LSTM, input: Any, hx: Any) -> Any:
    """Returns what `nn.LSTM.forward` does, or None for a call that is PyTorch's."""
    is_packed = isinstance(input, PackedSequence)
    data, batch_sizes, order, inverse = input if is_packed else (input, None, None, None)
    if not _is_ours(data, 2 if is_packed else 3, hx):
        return None
    params = internals.refresh_flat_weights(module)
    if type(params[0]) is Quantised:
        return None
    if hx is None:
        hx = [data.new_zeros(module.get_expected_hidden_size(data, batch_sizes))] * 2
    elif is_packed:
        module.check_forward_args(data, hx, batch_sizes)
        hx = module.permute_hidden(hx, order)
    flags = module.bias, module.num_layers, module.dropout, module.training, module.bidirectional
    if not is_packed:
        found = _as_accelerated("aten::lstm.input", data, hx, params, *flags, module.batch_first)
        return found and (found[0], tuple(found[1:]))
    if not (found := _as_accelerated("aten::lstm.data", data, batch_sizes, hx, params, *flags)):
        return None
    finals = module.permute_hidden(tuple(found[1:]), inverse)
    return PackedSequence(found[0], batch_sizes, order, inverse), finals


def attempt_lstm_cell(module: torch.nn.LSTMCell, input: Tensor, hx: Any) -> Any:
    """Returns what `nn.LSTMCell.forward` does, or None for a call that is PyTorch's."""
    if not _is_ours(input, 2, hx) or type(module.weight_ih) is Quantised:
        return None
    hx = hx or [input.new_zeros(len(input), module.hidden_size)] * 2
    params = module.weight_ih, module.weight_hh, module.bias_ih, module.bias_hh
    found = _as_accelerated("aten::lstm_cell", input, hx, *params)
    return found and tuple(found)
