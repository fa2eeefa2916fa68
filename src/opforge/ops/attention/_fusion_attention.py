"""`npu_fusion_attention`: its layouts, its modes of masking, and the form of its results."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...dispatch import checks as check
from ...dispatch import explaining, routing
from ...dispatch.declaring import declare
from ...spec import philox
from ...spec.attention import UNLIMITED, Operands, Options
from . import _attention, _stock_attention
from ._head_layouts import heads_first, in_layout, order_of

_NAME = "npu_fusion_attention"
_LAYOUTS = "BSH", "SBH", "BSND", "BNSD", "TND"
_REPEATS = 8  # of each statistic, which fills one of the chip's 32-byte blocks


class FusionArguments(NamedTuple):
    """The arguments of `npu_fusion_attention`, spelled as in its schema."""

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


def _check_options(call: FusionArguments) -> None:
    check.alike(query=call.query, key=call.key, value=call.value)
    check.floats(query=call.query, **check.present(pse=call.pse, sink=call.sink))
    is_packed = call.input_layout == "TND"
    modes = (*range(5), *((6, 7, 8) if is_packed else (5, 6)))
    for name, is_valid, expected in (
        ("input_layout", call.input_layout in _LAYOUTS, f"one of {', '.join(_LAYOUTS)}"),
        ("head_num", call.head_num > 0, "positive"),
        ("keep_prob", 0 < call.keep_prob <= 1, "in (0, 1]"),
        ("sparse_mode", call.sparse_mode in modes, f"one of {modes} in this layout"),
        ("softmax_layout", call.softmax_layout in ("", "TND"), "empty or TND"),
        ("padding_mask", call.padding_mask is None, "None"),
        (
            "prefix",
            bool(call.prefix) == (call.sparse_mode in (5, 6)),
            "given in modes 5 and 6 alone",
        ),
        ("pse", call.pse is None or not is_packed, "None in the TND layout"),
        ("softmax_layout", is_packed or not call.softmax_layout, "empty outside the TND layout"),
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


def _heads_first(call: FusionArguments) -> list[Tensor]:
    """Returns the query, the key and the value as (B, N, S, D)."""
    layout = call.input_layout
    query = heads_first("query", call.query, layout, call.head_num, "head_num")
    if "H" in layout:
        shared = call.key.shape[-1] // max(query.shape[3], 1)
    else:
        shared = call.key.shape[layout.index("N")]
    key, value = (
        heads_first(name, getattr(call, name), layout, shared, "key") for name in ("key", "value")
    )
    _attention.check_heads(query, key, value)
    return [query, key, value]


def band(mode: int, before: int, after: int) -> dict[str, Any]:
    """Returns the fields of `Options` that a `sparse_mode` up to 4 stands for."""
    reaches = {1: (UNLIMITED, UNLIMITED), 2: (UNLIMITED, 0), 3: (UNLIMITED, 0)}
    before, after = reaches.get(mode, (before, after))
    return {"before": before, "after": after, "from_end": mode > 2}


def _hidden_by_sequence(call: FusionArguments, lengths: Sequence[tuple[int, int]]) -> Tensor:
    """Returns the (sequences, 1, S, S) mask of modes 5 to 8, where each sequence has its own."""
    count = len(lengths)
    modes = {7: [3] * (count - 1) + [4], 8: [4] + [2] * (count - 1)}.get(
        call.sparse_mode, [3] * count
    )
    prefixes = call.prefix or [0] * count
    if len(prefixes) != count or not all(
        0 <= prefix <= keys for prefix, (_, keys) in zip(prefixes, lengths, strict=True)
    ):
        raise check.ArgumentError(
            f"prefix must count some keys of each of {count} sequences, but got {call.prefix}"
        )
    queries, keys = (
        torch.arange(max(counts), device=call.query.device) for counts in zip(*lengths, strict=True)
    )
    masks = []
    for mode, prefix, (rows, columns) in zip(modes, prefixes, lengths, strict=True):
        before, after, from_end = band(mode, call.pre_tockens, call.next_tockens).values()
        ahead = keys - queries[:, None] - (columns - rows) * from_end
        masks.append(((ahead > after) | (ahead < -before)) & (keys >= prefix))
    return torch.stack(masks)[:, None]


def _check_whole(name: str, given: Sequence[int] | None, x: Tensor) -> None:
    """Checks that a list of lengths only repeats the shape, as it must outside the TND layout."""
    length = x.shape[2]
    if given and not all(found in (length, length * count) for count, found in enumerate(given, 1)):
        raise check.ArgumentError(
            f"{name} needs the TND layout, since here each sequence has {length} tokens, "
            f"but got {list(given)}"
        )


def _options(call: FusionArguments, query: Tensor, key: Tensor) -> Options:
    options = Options(call.scale, call.scale, 1 - call.keep_prob, order=order_of(call.input_layout))
    if call.atten_mask is not None and call.sparse_mode <= 4:
        options = options._replace(**band(call.sparse_mode, call.pre_tockens, call.next_tockens))
    if call.input_layout != "TND":
        _check_whole("actual_seq_qlen", call.actual_seq_qlen, query)
        _check_whole("actual_seq_kvlen", call.actual_seq_kvlen, key)
        return options
    unlisted = () if query.shape[2] or key.shape[2] else (0,)  # without tokens, no list is needed
    query_ends = call.actual_seq_qlen or unlisted
    key_ends = call.actual_seq_kvlen or unlisted
    _attention.check_ends(query.shape[2], actual_seq_qlen=query_ends)
    _attention.check_ends(key.shape[2], actual_seq_kvlen=key_ends)
    if len(query_ends) != len(key_ends):
        raise check.ArgumentError("actual_seq_qlen and actual_seq_kvlen must have one length")
    return options._replace(query_ends=query_ends, key_ends=key_ends)


def _statistic(call: FusionArguments, options: Options, statistic: Tensor) -> Tensor:
    """Gives a (B, N, S, 1) statistic the form in which the operator returns it."""
    statistic = statistic.detach().float()
    if call.input_layout == "TND":
        if call.softmax_layout:
            statistic = statistic[0].transpose(0, 1)
        else:  # each sequence in turn, by heads
            parts = [statistic[0, :, own].flatten() for own, _ in options.spans()]
            statistic = torch.cat(parts).view(*call.query.shape[:2], 1)
    return statistic.expand(*statistic.shape[:-1], _REPEATS).contiguous()


def statistic_by_heads(
    name: str, given: Tensor, call: FusionArguments, operands: Operands, options: Options
) -> Tensor:
    """Returns, as (B, N, S, 1), a statistic that the operator gave. This undoes `_statistic`."""
    batch, heads, rows, _ = operands.query.shape
    is_packed = call.input_layout == "TND"
    check.shape(
        (rows, heads, _REPEATS) if is_packed else (batch, heads, rows, _REPEATS), **{name: given}
    )
    first = given[..., :1]
    if not is_packed or call.softmax_layout:
        return first.transpose(0, 1)[None] if is_packed else first
    parts = [first[own].reshape(heads, own.stop - own.start, 1) for own, _ in options.spans()]
    return torch.cat(parts, 1)[None]


def prepared(call: FusionArguments) -> tuple[FusionArguments, Operands, Options]:
    """Checks a call, and turns all of it but its dropout mask into the back ends' terms."""
    call = call._replace(input_layout=call.input_layout.upper())
    _check_options(call)
    query, key, value = _heads_first(call)
    options = _options(call, query, key)
    is_packed = call.input_layout == "TND"
    hidden = None
    if call.atten_mask is not None and call.sparse_mode <= 1:
        hidden = call.atten_mask.bool()
    elif call.atten_mask is not None and call.sparse_mode > 4 and len(query):
        lengths = options.lengths() or [(query.shape[2], key.shape[2])] * len(query)
        hidden = _hidden_by_sequence(call, lengths)
    shapes = _attention.score_shapes(query, key, options)
    _attention.check_covers(shapes, is_packed, **check.present(pse=call.pse, atten_mask=hidden))
    return call, Operands(query, key, value, call.pse, call.sink, hidden), options


def _suits_stock(call: FusionArguments) -> bool:
    """Returns whether to use PyTorch's GPU kernels, which lack sinks and our dropout mask."""
    return (
        call.query.is_cuda and call.keep_prob == 1 and call.sink is None and routing.is_automatic()
    )


@declare(
    "opforge::npu_fusion_attention(Tensor query, Tensor key, Tensor value, int head_num,"
    " str input_layout, Tensor? pse=None, Tensor? padding_mask=None, Tensor? atten_mask=None,"
    f" float scale=1., float keep_prob=1., int pre_tockens={UNLIMITED},"
    f" int next_tockens={UNLIMITED}, int inner_precise=0, int[]? prefix=None,"
    " int[]? actual_seq_qlen=None, int[]? actual_seq_kvlen=None, int sparse_mode=0,"
    " bool gen_mask_parallel=True,"
    ' bool sync=False, str softmax_layout="", Tensor? sink=None, Tensor? dropout_mask=None,'
    " int seed=0, int offset=0) -> (Tensor, Tensor, Tensor, Tensor, int, int, int)",
    is_composite=True,
    tags=[torch.Tag.nondeterministic_seeded],
)
def npu_fusion_attention(*args: Any) -> tuple[Any, ...]:
    call, operands, options = prepared(FusionArguments(*args))
    query = operands.query
    stream = [call.seed, call.offset]
    scores = _attention.count_scores(_attention.score_shapes(query, operands.key, options))
    if call.keep_prob < 1 and call.dropout_mask is not None:
        check.buffer("dropout_mask", call.dropout_mask, torch.uint8, (scores + 7) // 8, query)
        operands = operands._replace(bits=call.dropout_mask)
    elif call.keep_prob < 1 and any(stream):
        operands = operands._replace(seed=philox.given_seed(call.seed, call.offset, query.device))
    elif call.keep_prob < 1:
        seed = philox.new_seed(query.device)
        operands = operands._replace(seed=seed)
        stream = seed.tolist()

    if _suits_stock(call):
        explaining.record(_NAME, "torch", "PyTorch has a fused kernel for this GPU")
        output, *statistics = _stock_attention.attention(operands, options)
    else:
        output, *statistics = _attention.attention(_NAME, *operands, *options)
    peak, total = (_statistic(call, options, statistic) for statistic in statistics)
    return in_layout(output, call.input_layout), peak, total, query.new_empty(0), *stream, scores
