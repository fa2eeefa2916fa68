"""`npu_fusion_attention`, and the dropout mask that it shares with `_npu_dropout_gen_mask`."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import philox, routing
from ..reference.dropout import unpack_mask
from ..reference.fusion_attention import attention_forward
from . import _checks as check
from ._add_softmax_dropout import covers
from ._npu_dropout import gen_mask
from ._registry import composite, primitive

_UNLIMITED = 2147483647
_LAYOUTS = "BSH", "SBH", "BSND", "BNSD", "TND"
_REPEATS = 8  # of each statistic, which fills one of the chip's 32-byte blocks


@primitive(
    "_attention(Tensor query, Tensor key, Tensor value, Tensor? bias, Tensor? hidden, Tensor? sink,"
    " Tensor? kept, float scale, float boost) -> (Tensor, Tensor, Tensor)"
)
def _attention(*args: Any) -> tuple[Tensor, Tensor, Tensor]:
    """As one operator, it keeps its arguments for the backward pass, and not the scores."""
    if not routing.is_pinned():
        routing.record("npu_fusion_attention", "reference", "it has no kernel")
    return attention_forward(*args)


class _Call(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    head_num: int
    input_layout: str
    pse: Tensor | None = None
    padding_mask: Tensor | None = None
    atten_mask: Tensor | None = None
    scale: float = 1.0
    keep_prob: float = 1.0
    pre_tockens: int = _UNLIMITED
    next_tockens: int = _UNLIMITED
    inner_precise: int = 0
    prefix: Sequence[int] | None = None
    actual_seq_qlen: Sequence[int] | None = None
    actual_seq_kvlen: Sequence[int] | None = None
    sparse_mode: int = 0
    gen_mask_parallel: bool = True
    sync: bool = False
    softmax_layout: str = ""
    sink: Tensor | None = None
    dropout_mask: Tensor | None = None
    seed: int = 0
    offset: int = 0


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
    query, key, value = (each.permute(_order(layout)) for each in tensors)
    (batch, heads, _, width), shared = query.shape, key.shape[1]
    if heads != call.head_num or not shared or heads % shared:
        raise check.ArgumentError(
            f"head_num is {call.head_num}, which must be the {heads} heads of query, "
            f"and a multiple of the {shared} of key"
        )
    if (key.shape[0], key.shape[3]) != (batch, width) or value.shape[:3] != key.shape[:3]:
        shapes = ", ".join(str(tuple(each.shape)) for each in call[:3])
        raise check.ArgumentError(f"query, key and value do not fit together as {layout}: {shapes}")
    return [query, key, value]


def _order(layout: str) -> list[int]:
    """Where B, N, S and D lie, once H is split and T has a batch axis before it."""
    axes = layout.replace("H", "ND").replace("T", "BS")
    return [axes.index(axis) for axis in "BNSD"]


def _spans(name: str, totals: Sequence[int] | None, tokens: int) -> list[slice]:
    ends = [0, *(totals or ())]
    if not totals or ends != sorted(ends) or ends[-1] != tokens:
        raise check.ArgumentError(
            f"{name} must be running totals that end at {tokens}, but got {totals}"
        )
    return list(itertools.starmap(slice, itertools.pairwise(ends)))


def _sequences(call: _Call, query: Tensor, key: Tensor, value: Tensor) -> list[list[Tensor]]:
    if call.input_layout != "TND":
        return [[query, key, value]]
    rows = _spans("actual_seq_qlen", call.actual_seq_qlen, query.shape[2])
    columns = _spans("actual_seq_kvlen", call.actual_seq_kvlen, key.shape[2])
    if len(rows) != len(columns):
        raise check.ArgumentError("actual_seq_qlen and actual_seq_kvlen must have one length")
    return [
        [query[:, :, own], key[:, :, seen], value[:, :, seen]]
        for own, seen in zip(rows, columns, strict=True)
    ]


def _check_fits(shape: Sequence[int], **tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        if not covers(shape, tensor):
            raise check.ArgumentError(
                f"{name} of shape {tuple(tensor.shape)} does not broadcast to "
                f"the scores' {tuple(shape)}"
            )


def _hidden(call: _Call, shape: Sequence[int]) -> Tensor | None:
    """Which keys each query may not see."""
    mask, mode, (rows, columns) = call.atten_mask, call.sparse_mode, shape[2:]
    if mask is None:
        return None
    is_given = mode < 2
    if is_given:
        if call.input_layout == "TND" and mask.dim() > 1:  # it is as large as the longest needs
            mask = mask[..., :rows, :columns]
        _check_fits(shape, atten_mask=mask)
    before, after = (call.pre_tockens, call.next_tockens) if mode in (0, 4) else (_UNLIMITED, 0)
    if mode == 1 or (mode == 0 and before >= rows and after >= columns):
        return mask.bool()
    shift = columns - rows if mode > 2 else 0  # to the bottom right
    own = torch.arange(shift, rows + shift, device=mask.device)[:, None]
    ahead = torch.arange(columns, device=mask.device) - own
    outside = (ahead > after) | (ahead < -before)
    return outside | mask.bool() if is_given else outside


def _kept(call: _Call, numel: int) -> tuple[Tensor | None, int, int]:
    """Which scores survive dropout, in one row, with the seed and the offset behind that."""
    seed, offset, bits = call.seed, call.offset, call.dropout_mask
    if call.keep_prob == 1:
        return None, seed, offset
    if bits is None:
        if not (seed or offset):
            seed, offset = philox.new_seed(call.query.device).tolist()
        bits = gen_mask(call.query, [numel], 1 - call.keep_prob, seed, offset)
    check.buffer("dropout_mask", bits, torch.uint8, (numel + 7) // 8, call.query)
    return unpack_mask(bits.flatten(), torch.Size([numel])), seed, offset


def _statistic(call: _Call, parts: Sequence[Tensor]) -> Tensor:
    """`parts` has a (B, N, S, 1) for each sequence."""
    joined = parts[0]
    if call.input_layout == "TND":
        ordered = (each.transpose(1, 2) if call.softmax_layout else each for each in parts)
        joined = torch.cat([each.flatten() for each in ordered]).view(*call.query.shape[:2], 1)
    return joined.detach().expand(*joined.shape[:-1], _REPEATS).contiguous()


@composite(
    "npu_fusion_attention(Tensor query, Tensor key, Tensor value, int head_num, str input_layout,"
    " Tensor? pse=None, Tensor? padding_mask=None, Tensor? atten_mask=None, float scale=1.,"
    f" float keep_prob=1., int pre_tockens={_UNLIMITED}, int next_tockens={_UNLIMITED},"
    " int inner_precise=0, int[]? prefix=None, int[]? actual_seq_qlen=None,"
    " int[]? actual_seq_kvlen=None, int sparse_mode=0, bool gen_mask_parallel=True,"
    ' bool sync=False, str softmax_layout="", Tensor? sink=None, Tensor? dropout_mask=None,'
    " int seed=0, int offset=0) -> (Tensor, Tensor, Tensor, Tensor, int, int, int)",
    torch.Tag.nondeterministic_seeded,
)
def npu_fusion_attention(*args: Any) -> tuple[Any, ...]:
    call = _Call(*args)
    call = call._replace(input_layout=call.input_layout.upper())
    _check_options(call)
    sequences = _sequences(call, *_heads_first(call))
    shapes = [(*query.shape[:3], key.shape[2]) for query, key, _ in sequences]
    _check_fits(shapes[0], **check.present(pse=call.pse))
    hidden = [_hidden(call, shape) for shape in shapes]
    sizes = [math.prod(shape) for shape in shapes]
    kept, seed, offset = _kept(call, sum(sizes))

    results, start = [], 0
    for tensors, shape, size, unseen in zip(sequences, shapes, sizes, hidden, strict=True):
        own = None if kept is None else kept[start : start + size].view(shape)
        options = call.pse, unseen, call.sink, own, call.scale, 1 / call.keep_prob
        results.append(_attention(*tensors, *options))
        start += size
    outputs, peaks, totals = zip(*results, strict=True)

    order = _order(call.input_layout)
    output = torch.cat([each.movedim([0, 1, 2, 3], order) for each in outputs], order[2])
    if call.input_layout == "TND":
        output = output[0]
    elif call.input_layout.endswith("H"):
        output = output.flatten(2)
    statistics = _statistic(call, peaks), _statistic(call, totals)
    return output.contiguous(), *statistics, call.query.new_empty(0), seed, offset, sum(sizes)
