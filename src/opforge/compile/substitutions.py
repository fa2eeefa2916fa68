"""The pass before autograd, which replaces calls that we differentiate better as a whole.

Each substitute runs once, on fake tensors, and leaves what it cannot take to the stock function.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule, Node

from ..aten._attention import bias_and_hidden, options_for, order_of_axes
from ..dispatch import costs, routing
from ..dispatch.checks import ArgumentError
from ..dispatch.planning import Declined
from ..nn import _transformer
from ..ops.attention import _attention
from ..ops.gemm import _grouped
from ..ops.pointwise import _bit_dropout
from ..ops.rnn import _rnn
from ..ops.rnn._arguments import FORMS, Form, aten_name, parse
from ..ops.rows import _cross_entropy
from ..program.strided import is_strided_on_cpu
from ..runtime import internals
from ..spec import philox
from ..spec.attention import SEQUENCE_FIRST, Operands
from ..spec.recurrent import CELLS, Cell
from . import heads, layers, tracing
from .grouped_queries import calls_method, share_heads
from .sizes import hint, specialised

_STOCK_TARGET = "opforge_stock_target"  # a key in a node's metadata


def _are_plain(*tensors: Tensor | None) -> bool:
    """Returns whether our operators can be traced on these. None stands for an absent tensor."""
    return not internals.is_transformed() and all(
        is_strided_on_cpu(tensor)
        and not tracing.is_wrapper(tensor)
        and hint(tensor.numel()) not in (0, None)  # None if it depends on data
        for tensor in tensors
        if tensor is not None
    )


def _are_plain_floats(*tensors: Tensor) -> bool:
    return _are_plain(*tensors) and all(x.dtype in routing.KERNEL_DTYPES for x in tensors)


def _attend(
    order: Any,
    dtype: torch.dtype,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Stands in for `F.scaled_dot_product_attention`.

    The result has this `order` of axes in memory, and this `dtype`, which autocast may have chosen.
    """
    inputs = query, key, value
    dropout_p, scale = map(specialised, (dropout_p, scale))
    is_usual = (
        _are_plain_floats(*inputs)
        and _are_plain(attn_mask)
        and all(x.dim() == 4 for x in inputs)
        and (enable_gqa or query.shape[1] == key.shape[1])
        and type(dropout_p) in (int, float)
        and 0 <= dropout_p < 1
        and type(scale) in (int, float, type(None))
        and not (is_causal and attn_mask is not None)
    )
    if is_usual and not costs.loses_to_torch(dtype, 0):
        bias, hidden = bias_and_hidden(attn_mask)
        if bias is not None and torch.is_autocast_enabled("cpu"):
            bias = bias.to(dtype)
        options = options_for(query, dropout_p, is_causal, scale, order)
        operands = Operands(query.to(dtype), key.to(dtype), value.to(dtype), bias, None, hidden)
        try:
            _attention.check_forward(operands, options)
        except ArgumentError:
            pass
        else:
            operands = operands._replace(seed=philox.new_seed(query.device) if dropout_p else None)
            return _attention.attention("scaled_dot_product_attention", *operands, *options)[0]
    return F.scaled_dot_product_attention(
        *inputs, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )


def _attention_for(node: Node) -> Any:
    """Returns the substitute for one call of attention.

    Its result lies as stock's does, unless the model would at once copy it to join the heads.
    """
    result = node.meta.get("example_value")
    if not isinstance(result, Tensor) or result.dim() != 4:
        return node.target
    strides = [hint(stride) for stride in result.stride()]
    if None in strides or strides[3] != 1:
        return node.target
    is_joined = all(
        calls_method(user, "transpose")
        and user.args[1:] == (1, 2)
        and all(calls_method(copy, "contiguous") for copy in user.users)
        for user in node.users
    )
    order = SEQUENCE_FIRST if is_joined else order_of_axes(strides)
    attend: Any = partial(_attend, order, result.dtype)
    attend.__name__ = attend.__qualname__ = "attend"  # FX writes its code with these
    attend.__module__ = __name__
    return attend


def _dropout(input: Tensor, p: Any = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    p = specialised(p)
    drops = training and type(p) is float and 0 < p < 1 and not inplace
    if drops and _are_plain_floats(input) and input.is_contiguous():
        return _bit_dropout.draw_and_apply_mask(input, philox.new_seed(input.device), p)[0]
    return F.dropout(input, p, training, inplace)


def _cross_entropy_loss(input: Tensor, target: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    given = {"ignore_index": -100, "reduction": "mean", "label_smoothing": 0.0} | kwargs
    is_usual = (
        not args
        and all(given.get(name) is None for name in ("weight", "size_average", "reduce"))
        and type(given["label_smoothing"]) is float
        and _are_plain_floats(input)
        and _are_plain(target)
        and (input.dim(), target.dim(), target.dtype) == (2, 1, torch.int64)
        and (input.dtype is torch.float32 or not torch.is_autocast_enabled("cpu"))
    )
    if is_usual and hint(input.numel()) >= costs.least_size("cross_entropy", costs.WITH_AUTOGRAD):
        reduction = _cross_entropy.REDUCTIONS.index(given["reduction"])
        options = reduction, given["ignore_index"], given["label_smoothing"], False
        return _cross_entropy.cross_entropy(input, target, None, *options)[0]
    return F.cross_entropy(input, target, *args, **kwargs)


def _attend_tokens_outermost(query: Tensor, *args: Any) -> Tensor:
    """Attends into (queries, batch, heads, features), which the output product reads in place."""
    return _attend((2, 0, 1, 3), query.dtype, query, *args)


_WITHIN_ATTENTION = _transformer.Substitutes(None, _dropout, _attend_tokens_outermost)


def _multi_head_attention(*args: Any, **kwargs: Any) -> Any:
    """Stands in for `F.multi_head_attention_forward`, which Dynamo does not look into."""
    tensors = [arg for arg in (*args, *kwargs.values()) if isinstance(arg, Tensor)]
    has_sizes = all(hint(tensor.numel()) is not None for tensor in tensors)
    result = has_sizes and _transformer.attempt_functional(_WITHIN_ATTENTION, *args, **kwargs)
    return result or F.multi_head_attention_forward(*args, **kwargs)


def grouped_mm(
    mat_a: Tensor, mat_b: Tensor, offs: Any = None, bias: Any = None, out_dtype: Any = None
) -> Tensor:
    is_usual = offs is not None and bias is None and out_dtype is None and mat_a.dim() == 2
    is_usual = is_usual and _are_plain_floats(mat_a, mat_b) and _are_plain(offs)
    if is_usual and not costs.product_loses_to_torch(mat_a.dtype, 0):
        return _grouped.grouped_product(mat_a, mat_b, offs)
    return F.grouped_mm(mat_a, mat_b, offs=offs, bias=bias, out_dtype=out_dtype)


def _grouped_loop(input: Tensor, weight: Tensor, offs: Tensor) -> Tensor:
    """Stands in for the loop that transformers traces, as PyTorch's operator needs bfloat16."""
    if _are_plain_floats(input, weight) and not costs.product_loses_to_torch(input.dtype, 0):
        return _grouped.grouped_product(input, weight, offs)
    return torch.ops.transformers.grouped_mm_fallback(input, weight, offs)


def _encoder_layer(src: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    is_usual = not kwargs and _are_plain_floats(src) and not torch.is_autocast_enabled("cpu")
    return (layers.encoder_layer if is_usual else tracing.ENCODER_LAYER)(src, *args, **kwargs)


def _self_attention(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
    is_usual = (
        query is key is value and _are_plain_floats(query) and not torch.is_autocast_enabled("cpu")
    )
    attend: Any = layers.self_attention if is_usual else tracing.SELF_ATTENTION
    return attend(query, key, value, *args, **kwargs)


def _substitute_for(node: Node) -> Any:
    if str(node.target) == "transformers.grouped_mm_fallback":
        return _grouped_loop
    if node.target is F.scaled_dot_product_attention:
        share_heads(node)
        return _attention_for(node)
    return _SUBSTITUTES.get(node.target, node.target)


_SUBSTITUTES: dict[Any, Any] = {
    F.dropout: _dropout,
    F.grouped_mm: grouped_mm,
    tracing.GROUPED_MM: grouped_mm,
    tracing.ENCODER_LAYER: _encoder_layer,
    tracing.SELF_ATTENTION: _self_attention,
    F.cross_entropy: _cross_entropy_loss,
    F.multi_head_attention_forward: _multi_head_attention,
}


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Stands in for `F.linear`, which multiplies a strided input by a batch of the weight."""
    is_usual = _are_plain_floats(input, weight) and input.dim() > 2 and weight.dim() == 2
    return F.linear(input.contiguous() if is_usual else input, weight, bias)


def _recurrence(cell: Cell, form: Form, stock: Any, *args: Any) -> Any:
    """Stands in for a recurrent layer or cell, which tracing would unroll."""
    with suppress(Declined, ArgumentError):
        call = parse(cell, form, *args)
        if _are_plain_floats(*call.tensors) and not torch.is_autocast_enabled("cpu"):
            return _rnn.run(*call)
    return stock(*args)


_RECURRENCES = {
    aten_name(cell, form): (cell, form)
    for cell in CELLS.values()
    for form in FORMS
    if form != "data"
}
_EXPORTED_SUBSTITUTES: dict[str, Any] = {
    "aten::linear": _linear,
    "aten::_grouped_mm": grouped_mm,
    "aten::_native_multi_head_attention": _self_attention,
    "aten::_transformer_encoder_layer_fwd": _encoder_layer,
    "transformers::grouped_mm_fallback": _grouped_loop,
}


def for_exported(function: Any, strides: Sequence[int], dtype: torch.dtype) -> Any:
    """Returns what to trace for a node of `torch.export`, given how its example result lay."""
    name = function.name() if isinstance(function, tracing.Overload) else ""
    if name == "aten::scaled_dot_product_attention" and strides[3:] == [1]:
        return partial(_attend, order_of_axes(strides), dtype)
    if name in _RECURRENCES:
        return partial(_recurrence, *_RECURRENCES[name], function)
    return _EXPORTED_SUBSTITUTES.get(name, function)


def _retarget(module: GraphModule, target_for: Callable[[Node], Any]) -> None:
    for submodule in module.modules():
        if isinstance(submodule, GraphModule):
            for node in submodule.graph.nodes:
                if node.op == "call_function":
                    node.target = target_for(node)
            submodule.recompile()


def substitute(module: GraphModule) -> None:
    """Puts the substitutes in Dynamo's graph, and in those within it, such as a checkpoint's."""

    def noted(node: Node) -> Any:
        node.meta.setdefault(_STOCK_TARGET, node.target)
        return _substitute_for(node)

    heads.fuse_heads(module.graph)
    _retarget(module, noted)


def restore(module: GraphModule) -> None:
    """Undoes `substitute`."""
    _retarget(module, lambda node: node.meta.get(_STOCK_TARGET, node.target))
