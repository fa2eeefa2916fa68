"""Attention, with all of its scores in memory. `opforge.spec.attention` defines the arguments."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ...spec import philox
from ...spec.attention import UNLIMITED, DecodingStep, KeyValueCache, Operands, Options
from .dropout import draw_mask, dropped, unpack_mask
from .precision import product, rounded, widened

__all__ = ["attention_backward", "attention_forward", "cache_rows", "decoding_attention"]


def hidden_keys(operands: Operands, options: Options) -> Tensor | None:
    """Returns which keys the mask and the band together hide from each query of one sequence."""
    hidden = operands.hidden
    rows = operands.query.shape[2]
    columns = operands.key.shape[2]
    if min(options.before, options.after) >= UNLIMITED:
        return hidden
    shift = columns - rows if options.from_end else 0
    device = operands.query.device
    positions = torch.arange(rows, device=device)[:, None] + shift
    ahead = torch.arange(columns, device=device) - positions
    outside = (ahead > options.after) | (ahead < -options.before)
    return outside if hidden is None else outside | hidden


def _corner(mask: Tensor | None, sequence: int, rows: int, columns: int) -> Tensor | None:
    """Returns the top left corner of a mask or a bias, which is what a packed sequence takes."""
    if mask is not None and mask.dim() == 4 and mask.shape[0] > 1:
        mask = mask[sequence, None]
    return None if mask is None else torch.atleast_2d(mask)[..., :rows, :columns]


def sequences(operands: Operands, options: Options) -> list[Operands]:
    """Returns the operands of each packed sequence, or else just these."""
    if not options.query_ends:
        return [operands]
    parts = zip(options.spans(), options.lengths(), strict=True)
    return [
        Operands(
            query=operands.query[:, :, queries],
            key=operands.key[:, :, keys],
            value=operands.value[:, :, keys],
            bias=_corner(operands.bias, sequence, *sizes),
            sink=operands.sink,
            hidden=_corner(operands.hidden, sequence, *sizes),
        )
        for sequence, ((queries, keys), sizes) in enumerate(parts)
    ]


def _unpaged(pool: Tensor, pages: Tensor, options: Options) -> Tensor:
    """Gathers the sequences from their pages and lays them end to end: (1, heads, keys, width)."""
    rows = []
    for table, (_, keys) in zip(pages, options.lengths(), strict=True):
        page_count = -(-keys // pool.shape[2])
        rows.append(pool[table[:page_count]].transpose(0, 1).flatten(1, 2)[:, :keys])
    return torch.cat(rows, 1)[None]


def _without_cache(
    operands: Operands, options: Options, cache: KeyValueCache
) -> tuple[Operands, Options]:
    """Returns a plain call with the same results, in which no spare row of the cache is left."""
    options = options._replace(key_ends=cache.lengths.cumsum(0).tolist())
    key, value = (_unpaged(pool, cache.pages, options) for pool in operands[1:3])
    return operands._replace(key=key, value=value), options


def _with_dropout(operands: Operands, options: Options) -> Iterator[tuple[Operands, Tensor | None]]:
    """Yields each sequence, and which of its scores dropout keeps."""
    parts = sequences(operands, options)
    bits = operands.bits
    start = 0
    shapes = [torch.Size((*part.query.shape[:3], part.key.shape[2])) for part in parts]
    sizes = [shape[0] * shape[1] * shape[2] * shape[3] for shape in shapes]  # may be symbolic
    if bits is None and operands.seed is not None:
        bits = draw_mask(operands.seed, sum(sizes), options.p)
    kept = None if bits is None else unpack_mask(bits.flatten(), torch.Size([sum(sizes)]))
    for part, shape, size in zip(parts, shapes, sizes, strict=True):
        yield part, None if kept is None else kept[start : start + size].view(shape)
        start += size


def _for_each_head(shared: Tensor, query: Tensor) -> Tensor:
    """Repeats each head of the keys or the values for the query heads that share it."""
    return widened(shared).repeat_interleave(query.shape[1] // shared.shape[1], 1)


def probabilities(operands: Operands, options: Options) -> tuple[Tensor, Tensor, Tensor]:
    """Returns one sequence's softmax, each row's peak, and its sum of exp(score - peak)."""
    query, key, _, bias, sink = operands[:5]
    scores = product(options.scale * widened(query), _for_each_head(key, query).mT)
    if bias is not None:
        scores = scores + options.bias_scale * bias.to(scores.dtype)
    if (hidden := hidden_keys(operands, options)) is not None:
        scores = scores.masked_fill(hidden, -torch.inf)
    # A sink of -inf is none at all.
    extra = scores.new_full((), -torch.inf) if sink is None else sink.to(scores)[:, None, None]
    scores = torch.cat([scores, extra.expand(*scores.shape[:-1], 1)], -1)
    peak = scores.detach().amax(-1, keepdim=True)
    weights = (scores - peak.masked_fill(peak.isneginf(), 0)).exp()
    total = weights.sum(-1, keepdim=True)
    return weights[..., :-1] / total.masked_fill(total == 0, 1), peak, total.detach()


def _dropped(value: Tensor, kept: Tensor | None, options: Options) -> Tensor:
    return value if kept is None else dropped(value, kept, philox.boost(options.p))


def joined(parts: Sequence[Tensor], dtype: torch.dtype, order: Sequence[int]) -> Tensor:
    """Lays the sequences end to end, in a new tensor whose axes lie in this order in memory."""
    laid_out = rounded(torch.cat(list(parts), 2).permute(*order), dtype)
    return laid_out.permute(*map(order.index, range(4))).clone()


def attention_forward(
    operands: Operands,
    options: Options,
    as_logarithm: bool = False,
    cache: KeyValueCache | None = None,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Returns the output, and each row's peak and total as (B, N, queries, 1), not rounded.

    A row with nothing visible gives zeros, a peak of -inf and a total of 0. With `as_logarithm`,
    the peak is the row's log-sum-exp, or 0 for such a row, and there is no total.
    """
    if cache is not None:
        operands, options = _without_cache(operands, options, cache)
    results = []
    for part, kept in _with_dropout(operands, options):
        weights, peak, total = probabilities(part, options)
        output = product(_dropped(weights, kept, options), _for_each_head(part.value, part.query))
        results.append((output, peak, total))
    outputs, peaks, totals = zip(*results, strict=True)
    output = joined(outputs, options.output_dtype(operands.query), options.order)
    peak, total = torch.cat(peaks, 2).contiguous(), torch.cat(totals, 2).contiguous()
    if as_logarithm:
        return output, (peak + total.log()).masked_fill(total == 0, 0), None
    return output, peak, total


def attention_backward(
    grad: Tensor,
    results: tuple[Tensor, Tensor, Tensor | None],
    operands: Operands,
    options: Options,
    needs_scores: bool,
    is_part: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Returns the gradients of the query, the key, the value and, not rounded, the scores.

    The forward pass's `results` spare a kernel work. Here, that work has to be differentiable, so
    they are read only if these keys are a part of those that the results cover.
    """
    grads = []
    sizes = [part.query.shape[2] for part in sequences(operands, options)]
    given = (tensor.split_with_sizes(sizes, 2) for tensor in (grad, *(results if is_part else ())))
    for (part, kept), dy, *whole in zip(_with_dropout(operands, options), *given, strict=True):
        query, key, value = part[:3]
        weights, peak, total = probabilities(part, options)
        if is_part:
            weights = weights * ((peak - whole[1]).exp() * total / whole[2]).where(total != 0, 0)
        grad_weights = _dropped(product(dy, _for_each_head(value, query).mT), kept, options)
        terms = widened(dy) * whole[0] if is_part else weights * grad_weights
        grad_scores = weights * (grad_weights - terms.sum(-1, keepdim=True))
        grad_query = options.scale * product(grad_scores, _for_each_head(key, query))
        grad_key = options.scale * product(grad_scores.mT, query)
        grad_value = product(_dropped(weights, kept, options).mT, dy)
        groups = len(key), key.shape[1], query.shape[1] // key.shape[1]
        shared = [full.reshape(*groups, *full.shape[2:]).sum(2) for full in (grad_key, grad_value)]
        grads.append([grad_query, *shared])
    grad_query, grad_key, grad_value = (
        joined(parts, grad.dtype, options.order) for parts in zip(*grads, strict=True)
    )
    return grad_query, grad_key, grad_value, grad_scores.contiguous() if needs_scores else None


def _append(rows: Tensor, new: Tensor, length: Tensor, failed: Tensor) -> None:
    """Writes `new` to the row `length`, and sets `failed` if it overflows or has no place."""
    row = int(length)
    if not 0 <= row < rows.shape[2]:
        failed.fill_(1)
        return
    rows[:, :, row, None] = new
    failed.bitwise_or_((rows[:, :, row, None].isinf() & new.isfinite()).any())


def _seen_rows(length: Tensor, window: int) -> slice:
    stop = max(int(length) + 1, 0)
    return slice(max(stop - window, 0) if window else 0, stop)


def decoding_attention(step: DecodingStep, failed: Tensor) -> Tensor:
    seen = slice(None)
    if step.length is not None:
        assert step.new_key is not None and step.new_value is not None
        _append(step.keys, step.new_key, step.length, failed)
        _append(step.values, step.new_value, step.length, failed)
        seen = _seen_rows(step.length, step.window)
    beams = len(step.query) // max(len(step.keys), 1)
    key, value = (rows[:, :, seen].repeat_interleave(beams, 0) for rows in (step.keys, step.values))
    scores = *step.query.shape[:3], step.keys.shape[2]
    bias, hidden = (
        None if mask is None else mask.expand(scores)[..., seen]
        for mask in (step.bias, step.hidden)
    )
    operands = Operands(step.query, key, value, bias, hidden=hidden)
    return attention_forward(operands, Options(step.scale))[0]


def cache_rows(
    rows: Tensor,
    new: Tensor | None,
    length: Tensor | None,
    repeats: int,
    dtype: torch.dtype,
    window: int,
    failed: Tensor,
) -> Tensor:
    if new is not None and length is not None:
        _append(rows, new, length, failed)
        seen = _seen_rows(length, window)
        rows, cache = torch.zeros_like(rows), rows
        rows[:, :, seen] = cache[:, :, seen]
    return rounded(rows.repeat_interleave(repeats, 0), dtype)
