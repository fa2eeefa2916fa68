"""Attention."""

import itertools
import math

import torch
from torch import Tensor

from ... import ops
from ...backends.reference.dropout import draw_mask, unpack_mask
from ...ops.attention import _cached_attention, _decoding
from ...spec.attention import Operands, Options
from ..trials import Trial
from .table import Shape, entry

_SCALE = 0.3
_KEEP = 0.75
_SEED = 5, 7
_LAYOUTS = {
    "BNSD": lambda x: x,
    "BSND": lambda x: x.transpose(1, 2),
    "BSH": lambda x: x.transpose(1, 2).flatten(2),
    "SBH": lambda x: x.permute(2, 0, 1, 3).flatten(2),
    "TND": lambda x: x[0].transpose(0, 1),
}


def _formula(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    extras: dict[str, Tensor],
    hidden: Tensor,
    noise: Tensor,
) -> Tensor:
    owners = torch.arange(query.shape[1]) // (query.shape[1] // key.shape[1])
    scores = _SCALE * (query @ key[:, owners].mT + extras.get("pse", 0))
    weights = scores.exp().masked_fill(hidden, 0)
    total = weights.sum(-1, keepdim=True)
    if "sink" in extras:
        total = total + extras["sink"].exp()[:, None, None]
    return (weights / total.masked_fill(total == 0, 1) * noise) @ value[:, owners]


def _lengths(tokens: int, layout: str) -> list[int]:
    return [tokens // 3, 0, tokens - tokens // 3] if layout == "TND" else [tokens]


# (layout, (B, N, key heads), queries, keys, D, E, flags)
@entry(
    ("BSH", (2, 4, 2), 37, 45, 20, 12, "mask dropout pse sink"),
    ("BNSD", (1, 2, 1), 2, 70, 16, 16, ""),  # too few rows to pack for
    ("BSND", (2, 3, 3), 1, 210, 7, 9, "mask dropout"),
    ("SBH", (2, 1, 1), 70, 33, 33, 3, "causal dropout"),  # the first rows see nothing
    ("TND", (1, 4, 2), 50, 77, 8, 49, "causal dropout sink"),
    ("TND", (1, 2, 2), 20, 31, 3, 8, "mask"),
    ("BNSD", (1, 2, 1), 290, 410, 5, 4, "band dropout pse"),  # several chunks, blocks and parts
    ("BNSD", (1, 2, 1), 1, 3100, 16, 16, "mask"),  # threads share the keys
    ("BNSD", (0, 2, 1), 3, 4, 5, 6, ""),
    ("BSND", (1, 2, 1), 0, 4, 5, 6, "dropout"),
    ("BSND", (1, 2, 1), 3, 0, 5, 6, "dropout"),
    triton=None,
)
def npu_fusion_attention(
    trial: Trial,
    layout: str,
    counts: tuple[int, int, int],
    queries: int,
    keys: int,
    width: int,
    value_width: int,
    flags: str,
) -> None:
    batch, heads, key_heads = counts
    arrange = _LAYOUTS[layout]
    shapes: dict[str, Shape] = {
        "query": (batch, heads, queries, width),
        "key": (batch, key_heads, keys, width),
        "value": (batch, key_heads, keys, value_width),
    }
    extra_shapes = {"pse": (heads, queries, keys), "sink": (heads,)}
    shapes |= {name: shape for name, shape in extra_shapes.items() if name in flags}
    rows, columns = _lengths(queries, layout), _lengths(keys, layout)
    mode = 3 if "causal" in flags else 4 if "band" in flags else 1
    mask = trial.tensor(batch, 1, queries, keys) > (0.5 if "mask" in flags else math.inf)
    options = {
        "atten_mask": mask if flags else None,
        "scale": _SCALE,
        "keep_prob": _KEEP if "dropout" in flags else 1.0,
        "pre_tockens": 230,
        "next_tockens": 3,
        "actual_seq_qlen": list(itertools.accumulate(rows)),
        "actual_seq_kvlen": list(itertools.accumulate(columns)),
        "sparse_mode": mode,
        "seed": _SEED[0],
        "offset": _SEED[1],
    }

    def run(*tensors: Tensor) -> Tensor:
        extras = dict(zip(list(shapes)[3:], tensors[3:], strict=True))
        return ops.npu_fusion_attention(
            *map(arrange, tensors[:3]), heads, layout, **extras, **options
        )[0]

    def formula(query: Tensor, key: Tensor, value: Tensor, *others: Tensor) -> Tensor:
        sizes = [
            batch * heads * height * length for height, length in zip(rows, columns, strict=True)
        ]
        bits = draw_mask(torch.tensor(_SEED), sum(sizes) * ("dropout" in flags), 1 - _KEEP)
        noise = torch.ones(sum(sizes), dtype=torch.float64)
        if "dropout" in flags:
            noise *= unpack_mask(bits, noise.shape).double() / _KEEP
        extras = dict(zip(list(shapes)[3:], others, strict=True))
        outputs = []
        parts = query.split(rows, 2), key.split(columns, 2), value.split(columns, 2)
        for q, k, v, keep in zip(*parts, noise.split(sizes), strict=True):
            height, length = q.shape[2], k.shape[2]
            ahead = torch.arange(length) - torch.arange(length - height, length)[:, None]
            hidden = {1: mask[..., :height, :length], 3: ahead > 0, 4: (ahead > 3) | (ahead < -230)}
            keep = keep.view(batch, heads, height, length)
            outputs.append(_formula(q, k, v, extras, hidden[mode], keep))
        return arrange(torch.cat(outputs, 2))

    trial.both_ways(run, formula, *(trial.tensor(*shape) for shape in shapes.values()))


# (the queries and the keys of each sequence, the size of a page, (N, key heads), D)
@entry(
    (((1, 37), (0, 5), (29, 70), (1, 0)), 16, (4, 2), 20),
    (((2, 1300),), 128, (2, 1), 32),  # threads share the keys
    (((1, 37), (1, 0), (1, 900)), 24, (2, 1), 32),  # each sequence has one query
    (((3, 9), (2, 4)), 1, (1, 1), 3),
    triton=None,
)
def paged_attention(
    trial: Trial,
    lengths: tuple[tuple[int, int], ...],
    size: int,
    heads: tuple[int, int],
    width: int,
) -> None:
    rows, columns = zip(*lengths, strict=True)
    count = -(-max(columns) // size)
    table = torch.randperm(len(rows) * count, generator=trial.generator).view(-1, count)
    query = trial.tensor(1, heads[0], sum(rows), width)
    pools = [trial.tensor(table.numel(), heads[1], size, width) for _ in range(2)]
    bias = trial.tensor(len(rows), 1, max(rows), max(columns))
    outputs = []
    for index, (q, length) in enumerate(zip(query.double().split(rows, 2), columns, strict=True)):
        keys = torch.arange(length)
        height = q.shape[2]
        seen = [
            pool[table[index, keys // size], :, keys % size].transpose(0, 1)[None].double()
            for pool in pools
        ]
        hidden = keys > torch.arange(length - height, length)[:, None]
        extras = {"pse": bias[index, :, :height, :length].double()}
        outputs.append(_formula(q, seen[0], seen[1], extras, hidden, torch.ones(())))
        table[index, -(-length // size) :] = 1 << 40  # which is never to be read
    query_ends, key_ends = (tuple(itertools.accumulate(sizes)) for sizes in (rows, columns))
    options = Options(
        _SCALE, _SCALE, after=0, from_end=True, query_ends=query_ends, key_ends=key_ends
    )
    operands = Operands(query, pools[0], pools[1], bias)
    found = _cached_attention.attend("paged_attention", operands, options, table)[0]
    trial.compare("result", found, torch.cat(outputs, 2))


def _cache(trial: Trial, shape: Shape, seen: slice, flags: str) -> Tensor:
    """Returns a view into a larger buffer, which is NaN outside the `seen` rows."""
    batch, heads, capacity, width = shape
    buffer = torch.full((batch, heads + 1, capacity + 2, width + 3), math.nan, dtype=trial.dtype)
    if "half" in flags and buffer.dtype is torch.float32:
        buffer = buffer.half()
    rows = buffer[:, :heads, 1:-1, :width]
    rows[:, :, seen] = trial.tensor(*shape)[:, :, seen]
    return rows


# ((B, R, key heads, group, Q), capacity, length or None, (D, E), window, flags)
@entry(
    ((2, 1, 3, 3, 1), 40, 10, (64, 64), 0, "mask half"),
    ((1, 1, 3, 3, 1), 1500, 1300, (64, 64), 0, "mask half"),  # threads share a head
    ((2, 1, 1, 2, 4), 300, 299, (20, 7), 150, "mask pse"),  # more rows than a tile has
    ((2, 5, 2, 1, 1), 171, None, (16, 80), 0, "mask pse"),
    ((1, 1, 3, 3, 1), 1, 0, (64, 64), 0, "mask half"),
    triton=None,
)
def decoding_attention(
    trial: Trial,
    counts: tuple[int, int, int, int, int],
    capacity: int,
    length: int | None,
    widths: tuple[int, int],
    window: int,
    flags: str,
) -> None:
    batch, beams, key_heads, group, queries = counts
    stop = capacity if length is None else length + 1
    seen = slice(stop - window if window else 0, stop)
    query = trial.tensor(batch * beams, key_heads * group, queries, widths[0])
    caches = [_cache(trial, (batch, key_heads, capacity, width), seen, flags) for width in widths]
    expected = [rows.clone() for rows in caches]
    appended: list[Tensor | None] = [None] * 3
    if length is not None:
        new = [trial.tensor(batch, key_heads, 1, width) for width in widths]
        appended = [*new, torch.tensor(length)]
        for rows, row in zip(expected, new, strict=True):
            rows[:, :, length, None] = row
    bias = trial.tensor(*query.shape[1:3], capacity) if "pse" in flags else None
    mask = trial.tensor(len(query), 1, 1, capacity) > 0.5 if "mask" in flags else None
    failed = torch.tensor(0)
    found = _decoding.decoding_attention(
        failed, query, *caches, *appended, bias, mask, _SCALE, window
    )

    key, value = (rows[:, :, seen].double().repeat_interleave(beams, 0) for rows in expected)
    extras = {} if bias is None else {"pse": bias[..., seen].double() / _SCALE}
    hidden = torch.tensor(False) if mask is None else mask[..., seen]
    output = _formula(query.double(), key, value, extras, hidden, torch.ones(()))
    trial.compare("result", found, output)
    assert not failed
    torch.testing.assert_close(caches, expected, rtol=0, atol=0, equal_nan=True)


# ((B, heads, capacity, D), length or None, repeats, window, flags)
@entry(
    ((2, 3, 150, 20), 140, 1, 70, "half"),
    ((2, 2, 9, 64), None, 3, 0, ""),
    ((1, 1, 1, 3), 0, 2, 0, ""),
    triton=None,
)
def cache_rows(
    trial: Trial, shape: Shape, length: int | None, repeats: int, window: int, flags: str
) -> None:
    first = length + 1 - window if length and window else 0
    rows = _cache(trial, shape, slice(first, length), flags)
    new = trial.tensor(*shape[:2], 1, shape[3])
    expected = rows.clone()
    appended: tuple[Tensor | None, ...] = None, None
    if length is not None:
        appended = new, torch.tensor(length)
        expected[:, :, length, None] = new
    failed = torch.tensor(0)
    found = _decoding.cache_rows(failed, rows, *appended, repeats, new.dtype, window)
    trial.compare("result", found, expected.nan_to_num().double().repeat_interleave(repeats, 0))
    assert not failed
    torch.testing.assert_close(rows, expected, rtol=0, atol=0, equal_nan=True)
