"""Attention on (batch, heads, sequence, features). `opforge.spec.attention` defines the arguments.

Both schemas end in the label for `explain()`, and the fields of `Operands` and of `Options`.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...backends import Backend
from ...dispatch import checks as check
from ...dispatch.declaring import declare
from ...dispatch.derivatives import grads_via_reference
from ...spec.attention import HEADS_FIRST, Operands, Options

_PARAMETERS = (
    "str name, Tensor query, Tensor key, Tensor value, Tensor? bias, Tensor? sink, Tensor? hidden,"
    " Tensor? seed, Tensor? bits, float scale, float bias_scale, float p, int before, int after,"
    " bool from_end, int[] query_ends, int[] key_ends, int[] order, bool widens"
)


def _split(args: Sequence[Any]) -> tuple[Operands, Options]:
    count = len(Operands._fields)
    return Operands(*args[:count]), Options(*args[count:])


def check_heads(query: Tensor, key: Tensor, value: Tensor) -> None:
    check.alike(query=query, key=key, value=value)
    check.rank(4, query=query, key=key, value=value)
    batch, heads, _, width = query.shape
    shared = key.shape[1]
    if not shared or heads % shared:
        raise check.ArgumentError(f"the {shared} heads of key must divide the {heads} of query")
    if (key.shape[0], key.shape[3]) != (batch, width) or value.shape[:3] != key.shape[:3]:
        shapes = ", ".join(str(tuple(tensor.shape)) for tensor in (query, key, value))
        raise check.ArgumentError(
            f"query, key and value do not fit together. As (batch, heads, sequence, features), "
            f"they are {shapes}"
        )


def check_ends(tokens: int, **totals: Sequence[int] | None) -> None:
    for name, given in totals.items():
        ends = [0, *(given or ())]
        if not given or ends != sorted(ends) or ends[-1] != tokens:
            raise check.ArgumentError(
                f"{name} must be running totals that end at {tokens}, but got {given}"
            )


def score_shapes(query: Tensor, key: Tensor, options: Options) -> list[tuple[int, ...]]:
    """Returns the shape of the whole batch's scores, or one shape for each packed sequence."""
    if not options.query_ends:
        return [(*query.shape[:3], key.shape[2])]
    return [(*query.shape[:2], *lengths) for lengths in options.lengths()]


def check_covers(shapes: Sequence[Sequence[int]], corner: bool, **masks: Tensor) -> None:
    """Checks that the masks broadcast to the scores.

    With `corner` a mask may have more rows and columns, and each sequence takes its top left.
    """
    batch = len(shapes) if corner else shapes[0][0]
    shape = (batch, shapes[0][1], *(max(scores[axis] for scores in shapes) for axis in (2, 3)))
    for name, mask in masks.items():
        used = torch.atleast_2d(mask)[..., : shape[2], : shape[3]] if corner else mask
        if not check.covers(shape, used):
            raise check.ArgumentError(
                f"{name} of shape {tuple(mask.shape)} does not broadcast to the scores' {shape}"
            )


def check_forward(operands: Operands, options: Options) -> None:
    query, key, value, bias, sink, hidden, seed, bits = operands
    check_heads(query, key, value)
    check.floats(query=query, **check.present(bias=bias, sink=sink))
    check.shape(query.shape[1:2], **check.present(sink=sink))
    check.probability("p", options.p)
    if tuple(sorted(options.order)) != HEADS_FIRST or options.order[3] != 3:
        raise check.ArgumentError(f"order must list four axes and end in 3, but is {options.order}")
    if is_packed := bool(options.query_ends):
        check_ends(query.shape[2], query_ends=options.query_ends)
        check_ends(key.shape[2], key_ends=options.key_ends)
        if len(options.query_ends) != len(options.key_ends) or len(query) != 1 or bias is not None:
            raise check.ArgumentError("query_ends needs as many key_ends, one batch, and no bias")
    shapes = score_shapes(query, key, options)
    if hidden is not None:
        check.buffer("hidden", hidden, torch.bool, 0, query)
    check_covers(shapes, is_packed, **check.present(bias=bias, hidden=hidden))
    if seed is not None:
        check.seed(seed, query)
    if bits is not None:
        check.buffer("bits", bits, torch.uint8, (count_scores(shapes) + 7) // 8, query)


def count_scores(shapes: Sequence[Sequence[int]]) -> int:
    return sum(batch * heads * rows * columns for batch, heads, rows, columns in shapes)


def check_backward(
    grad: Tensor, results: Sequence[Any], operands: Operands, options: Options
) -> None:
    check_forward(operands, options)
    output, peak, total = results
    query, _, value = operands[:3]
    statistics = check.present(peak=peak, total=total)
    check.alike(query=query, grad=grad)
    check.floats(query=query, output=output)
    check.dtype_of("query", query, or_float32=True, output=output)
    check.shape((*query.shape[:3], value.shape[3]), grad=grad, output=output)
    check.shape((*query.shape[:3], 1), **statistics)
    for name, statistic in statistics.items():
        check.buffer(name, statistic, torch.promote_types(query.dtype, torch.float32), 0, query)


@declare(
    f"opforge::_attention({_PARAMETERS}) -> (Tensor, Tensor, Tensor)",
    label=lambda name, *_: name,
    cpu_only=True,
)
def attention(backend: Backend, name: str, *args: Any) -> tuple[Tensor, Tensor, Tensor | None]:
    """Returns the output, and each row's peak and its sum of exp(score - peak)."""
    operands, options = _split(args)
    check_forward(operands, options)
    return backend.attention_forward(operands, options)


@declare(
    "opforge::_attention_backward(Tensor grad, Tensor output, Tensor peak, Tensor total,"
    f" bool needs_scores, {_PARAMETERS}) -> (Tensor, Tensor, Tensor, Tensor)",
    label=lambda *args: f"{args[5]}_backward",
    cpu_only=True,
)
def _backward(
    backend: Backend,
    grad: Tensor,
    output: Tensor,
    peak: Tensor,
    total: Tensor,
    needs_scores: bool,
    name: str,
    *args: Any,
) -> tuple[Tensor | None, ...]:
    """Returns the gradients of the query, the key, the value and, if needed, the scores."""
    results = output, peak, total
    operands, options = _split(args)
    if needs_scores and options.query_ends:
        raise check.ArgumentError("needs_scores must be false for packed sequences")
    check_backward(grad, results, operands, options)
    return backend.attention_backward(grad, results, operands, options, needs_scores)


@declare("internal::attention_backward_of_part", label=lambda name, *_: name, cpu_only=True)
def backward_of_part(
    backend: Backend, name: str, grad: Tensor, results: Any, operands: Operands, options: Options
) -> tuple[Tensor | None, ...]:
    """Returns the gradients for some of the keys that `results` cover, as in ring attention."""
    check_backward(grad, results, operands, options)
    return backend.attention_backward(
        grad, results, operands, options, operands.bias is not None, True
    )


def _laid_out(shape: Sequence[int], options: Options, like: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.empty_permuted(shape, [*options.order], dtype=dtype, device=like.device)


@attention.register_fake
def _results_like(name: str, *args: Any) -> tuple[Tensor, ...]:
    operands, options = _split(args)
    check_forward(operands, options)
    query = operands.query
    dtype = options.output_dtype(query)
    output = _laid_out((*query.shape[:3], operands.value.shape[3]), options, query, dtype)
    wide = torch.promote_types(query.dtype, torch.float32)
    return output, *(query.new_empty(*query.shape[:3], 1, dtype=wide) for _ in range(2))


@_backward.register_fake
def _grads_like(grad: Tensor, *args: Any) -> tuple[Tensor | None, ...]:
    output, peak, total, needs_scores, _, *fields = args
    operands, options = _split(fields)
    check_backward(grad, (output, peak, total), operands, options)
    grads = [_laid_out(tensor.shape, options, tensor, grad.dtype) for tensor in operands[:3]]
    wide = torch.promote_types(grad.dtype, torch.float32)
    scores = *grad.shape[:3], operands.key.shape[2]
    return *grads, grad.new_empty(scores, dtype=wide) if needs_scores else None


def sink_grad(grad: Tensor, results: Sequence[Tensor], sink: Tensor) -> Tensor:
    """Returns the gradient of the sinks. A sink is a score like any other, whose value is 0."""
    output, peak, total = results
    share = ((sink[:, None, None] - peak).exp() / total).masked_fill(total == 0, 0)
    return -(share * grad * output).sum((0, 2, 3))


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, name: str, *args: Any) -> Any:
        operands, ctx.options = _split(args)
        output, *statistics = attention(name, *operands, *ctx.options._replace(widens=True))
        ctx.save_for_backward(output, *statistics, *operands)
        ctx.mark_non_differentiable(*statistics)
        ctx.set_materialize_grads(False)
        ctx.label = name
        return output.to(ctx.options.output_dtype(operands.query)), *statistics

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *_: Any) -> Any:
        needs = ctx.needs_input_grad
        saved = ctx.saved_tensors
        results = saved[:3]
        operands = Operands(*saved[3:])
        args = ctx.label, *operands, *ctx.options
        if grad is None or torch.is_grad_enabled():
            return grads_via_reference(attention.run, args, needs, [grad])
        needs_bias, needs_sink = needs[4:6]
        bias, sink = operands.bias, operands.sink
        *grads, grad_scores = _backward(grad, *results, needs_bias, *args)
        grad_bias = grad_sink = None
        if needs_bias and bias is not None:
            grad_bias = grad_scores.sum_to_size(bias.shape) * ctx.options.bias_scale
        if needs_sink and sink is not None:
            grad_sink = sink_grad(grad, results, sink)
        return None, *grads, grad_bias, grad_sink, *[None] * (len(args) - 6)


attention.register_autograd(_Attention.apply)
