"""`npu_fusion_attention`: its layouts, its modes of masking, and the form of its results."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..dispatch import checks as check
from ..dispatch import explaining, routing
from ..dispatch.operators import composite
from ..spec import philox
from ..spec.attention import UNLIMITED, Operands, Options
from . import _attention, _stock_attention

_NAME = "npu_fusion_attention"
_LAYOUTS = "BSH", "SBH", "BSND", "BNSD", "TND"
_REPEATS = 8  # of each statistic, which fills one of the chip's 32-byte blocks


class _Call(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    head_num: int
    input_layout: str
    pse: Tensor | None
    padding_mask: Tensor | None
    atten_mask: Tensor | None
    scale: float
    keep_prob: float
    pre_tockens: int
    next_tockens: int
    inner_precise: int
    prefix: Sequence[int] | None
    actual_seq_qlen: Sequence[int] | None
    actual_seq_kvlen: Sequence[int] | None
    sparse_mode: int
    gen_mask_parallel: bool
    sync: bool
    softmax_layout: str
    sink: Tensor | None
    dropout_mask: Tensor | None
    seed: int
    offset: int


def _check_options(call: _Call) -> None:
    check.alike(query=call.query, key=call.key, value=call.value)
    check.floats(query=call.query, **check.present(pse=call.pse, sink=call.sink))
    for name, is_valid, expected in (
        ("input_layout", call.input_layout in _LAYOUTS, f"one of {', '.join(_LAYOUTS)}"),
        ("head_num", call.head_num > 0, "positive"),
        ("keep_prob", 0 < call.keep_prob <= 1, "in (0, 1]"),
        ("sparse_mode", 0 <= call.sparse_mode <= 4, "from 0 to 4"),
        ("softmax_layout", call.softmax_layout in ("", "TND"), "empty or TND"),
        ("padding_mask", call.padding_mask is None, "None"),
        ("prefix", not call.prefix, "None"),
        ("pse", call.pse is None or call.input_layout != "TND", "None in the TND layout"),
    ):
        if not is_valid:
            found = getattr(call, name)
            shown = "a tensor" if isinstance(found, Tensor) else repr(found)
            raise check.ArgumentError(f"{name} must be {expected}, but got {shown}")
    check.rank(len(call.input_layout), query=call.query, key=call.key, value=call.value)
    check.shape((call.head_num,), **check.present(sink=call.sink))
    if (mask := call.atten_mask) is not None:
        check.same_device("atten_mask", mask, "query", call.query)
        if mask.dtype not in (torch.bool, torch.uint8):
            raise check.ArgumentError(f"atten_mask must be bool or uint8, but got {mask.dtype}")


def _split_heads(name: str, tensor: Tensor, heads: int) -> Tensor:
    if heads < 1 or tensor.shape[-1] % heads:
        raise check.ArgumentError(
            f"{name} of shape {tuple(tensor.shape)} does not divide into the heads of head_num"
        )
    return tensor.unflatten(-1, (heads, tensor.shape[-1] // heads))


def _heads_first(call: _Call) -> list[Tensor]:
    """The three as (B, N, S, D). TND is a batch of one."""
    layout, tensors = call.input_layout, list(call[:3])
    if layout.endswith("H"):
        query = _split_heads("query", call.query, call.head_num)
        heads = call.key.shape[-1] // max(query.shape[-1], 1)
        key, value = _split_heads("key", call.key, heads), _split_heads("value", call.value, heads)
        tensors = [query, key, value]
    if layout == "TND":
        tensors = [each[None] for each in tensors]
    query, key, value = (each.permute(_axes(layout)) for each in tensors)
    if query.shape[1] != call.head_num:
        raise check.ArgumentError(
            f"head_num is {call.head_num}, but query has {query.shape[1]} heads"
        )
    _attention.check_heads(query, key, value)
    return [query, key, value]


def _axes(layout: str) -> list[int]:
    """Where B, N, S and D lie, once H is split and T has a batch axis before it."""
    axes = layout.replace("H", "ND").replace("T", "BS")
    return [axes.index(axis) for axis in "BNSD"]


def _options(call: _Call, query: Tensor, key: Tensor) -> Options:
    order = sorted(range(4), key=_axes(call.input_layout).__getitem__)
    options = Options(call.scale, call.scale, 1 - call.keep_prob, order=order)
    if call.atten_mask is not None and (mode := call.sparse_mode) != 1:
        before, after = (call.pre_tockens, call.next_tockens) if mode in (0, 4) else (UNLIMITED, 0)
        options = options._replace(before=before, after=after, from_end=mode > 2)
    if call.input_layout != "TND":
        return options
    query_ends, key_ends = call.actual_seq_qlen or (), call.actual_seq_kvlen or ()
    _attention.check_ends(query.shape[2], actual_seq_qlen=query_ends)
    _attention.check_ends(key.shape[2], actual_seq_kvlen=key_ends)
    if len(query_ends) != len(key_ends):
        raise check.ArgumentError("actual_seq_qlen and actual_seq_kvlen must have one length")
    return options._replace(query_ends=query_ends, key_ends=key_ends)


def _statistic(call: _Call, options: Options, statistic: Tensor) -> Tensor:
    """Takes (B, N, S, 1)."""
    statistic = statistic.detach().float()
    if call.input_layout == "TND":
        if call.softmax_layout:
            statistic = statistic[0].transpose(0, 1)
        else:  # each sequence in turn, by heads
            parts = [statistic[0, :, own].flatten() for own, _ in options.spans()]
            statistic = torch.cat(parts).view(*call.query.shape[:2], 1)
    return statistic.expand(*statistic.shape[:-1], _REPEATS).contiguous()


def _suits_stock(call: _Call) -> bool:
    """PyTorch's kernels have no sinks, and draw another dropout mask."""
    return (
        call.query.is_cuda and call.keep_prob == 1 and call.sink is None and routing.is_automatic()
    )


@composite(
    "npu_fusion_attention(Tensor query, Tensor key, Tensor value, int head_num, str input_layout,"
    " Tensor? pse=None, Tensor? padding_mask=None, Tensor? atten_mask=None, float scale=1.,"
    f" float keep_prob=1., int pre_tockens={UNLIMITED}, int next_tockens={UNLIMITED},"
    " int inner_precise=0, int[]? prefix=None, int[]? actual_seq_qlen=None,"
    " int[]? actual_seq_kvlen=None, int sparse_mode=0, bool gen_mask_parallel=True,"
    ' bool sync=False, str softmax_layout="", Tensor? sink=None, Tensor? dropout_mask=None,'
    " int seed=0, int offset=0) -> (Tensor, Tensor, Tensor, Tensor, int, int, int)",
    torch.Tag.nondeterministic_seeded,
    is_public=True,
)
def npu_fusion_attention(*args: Any) -> tuple[Any, ...]:
    call = _Call(*args)
    call = call._replace(input_layout=call.input_layout.upper())
    _check_options(call)
    query, key, value = _heads_first(call)
    options, is_packed = _options(call, query, key), call.input_layout == "TND"
    hidden = None if call.atten_mask is None or call.sparse_mode > 1 else call.atten_mask.bool()
    shapes = _attention.score_shapes(query, key, options)
    _attention.check_covers(shapes, is_packed, **check.present(pse=call.pse, atten_mask=hidden))

    operands = Operands(query, key, value, call.pse, call.sink, hidden)
    scores, stream = _attention.count_scores(shapes), [call.seed, call.offset]
    if call.keep_prob < 1 and call.dropout_mask is not None:
        check.buffer("dropout_mask", call.dropout_mask, torch.uint8, (scores + 7) // 8, query)
        operands = operands._replace(bits=call.dropout_mask)
    elif call.keep_prob < 1 and any(stream):
        operands = operands._replace(seed=philox.given_seed(call.seed, call.offset, query.device))
    elif call.keep_prob < 1:
        seed = philox.new_seed(query.device)
        operands, stream = operands._replace(seed=seed), seed.tolist()

    if _suits_stock(call):
        explaining.record(_NAME, "torch", "PyTorch has a fused kernel for this GPU")
        output, *statistics = _stock_attention.attention(operands, options)
    else:
        output, *statistics = _attention.attention(_NAME, *operands, *options)
    output = output.permute(*options.order)
    output = (
        output[0] if is_packed else output.flatten(2) if call.input_layout.endswith("H") else output
    )
    peak, total = (_statistic(call, options, each) for each in statistics)
    return output, peak, total, query.new_empty(0), *stream, scores
