"""`npu_fusion_attention` against one head at a time in float64. It needs no device."""

import itertools
import math

import pytest
import torch
from helpers import DTYPES, assert_close

from opforge.ops import _npu_dropout  # noqa: F401

attention = torch.ops.opforge.npu_fusion_attention
gen_mask = torch.ops.opforge._npu_dropout_gen_mask
B, N, SHARED, ROWS, COLUMNS, D = 2, 4, 2, 3, 5, 8
SCORES = B, N, ROWS, COLUMNS
LAYOUTS = {
    "BNSD": lambda x: x,
    "BSND": lambda x: x.transpose(1, 2),
    "BSH": lambda x: x.transpose(1, 2).flatten(2),
    "SBH": lambda x: x.permute(2, 0, 1, 3).flatten(2),
    "TND": lambda x: x.transpose(1, 2).flatten(0, 1),
}
TOTALS = {"actual_seq_qlen": [ROWS, 2 * ROWS], "actual_seq_kvlen": [COLUMNS, 2 * COLUMNS]}


def inputs(dtype=torch.float32):
    shapes = (B, N, ROWS, D), (B, SHARED, COLUMNS, D), (B, SHARED, COLUMNS, D + 1)
    return [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]


def oracle(q, k, v, scale=1.0, pse=0, hidden=False, noise=1, sink=None):
    """Returns the output, the peaks and the sums."""
    group = torch.arange(q.shape[1]) // (q.shape[1] // k.shape[1])
    scores = scale * (torch.einsum("bnqd,bnkd->bnqk", q.double(), k.double()[:, group]) + pse)
    weights = torch.where(torch.as_tensor(hidden), 0, scores.exp())
    total = weights.sum(-1, keepdim=True) + (0 if sink is None else sink.exp()[:, None, None])
    peak = weights.amax(-1, keepdim=True)
    output = (weights / total * noise) @ v.double()[:, group]
    return output, *(each.expand(-1, -1, -1, 8) for each in (peak.log(), total / peak))


def with_grads(output, leaves):
    return output, torch.autograd.grad(output.double().sin().sum(), leaves)


@pytest.mark.parametrize(("layout", "dtype"), list(itertools.product(LAYOUTS, DTYPES)))
def test_layouts(layout, dtype):
    leaves, arrange = inputs(dtype), LAYOUTS[layout]
    results = attention(*map(arrange, leaves), N, layout, scale=0.3, **TOTALS)
    output, *statistics = oracle(*leaves, 0.3)
    assert results[0].dtype is dtype and results[0].is_contiguous()
    assert_close(with_grads(results[0], leaves), with_grads(arrange(output), leaves), dtype)
    shape = (B * ROWS, N, 8) if layout == "TND" else (B, N, ROWS, 8)
    assert_close(results[1:3], [each.reshape(shape) for each in statistics])
    assert results[3].numel() == 0 and results[4:] == (0, 0, math.prod(SCORES))


@pytest.mark.parametrize(
    ("options", "is_visible"),
    [
        ({"sparse_mode": 1, "next_tockens": 0}, lambda row, column: column != 1),
        ({"next_tockens": 1, "pre_tockens": 0}, lambda row, column: column in {row, row + 1} - {1}),
        ({"sparse_mode": 2}, lambda row, column: column <= row),
        ({"sparse_mode": 3}, lambda row, column: column <= row + 2),
        (
            {"sparse_mode": 4, "pre_tockens": 1, "next_tockens": 0},
            lambda row, column: column in (row + 1, row + 2),
        ),
    ],
)
def test_masks(options, is_visible):
    leaves, mask = inputs(), (torch.arange(COLUMNS) == 1).expand(ROWS, -1)
    hidden = [[not is_visible(row, column) for column in range(COLUMNS)] for row in range(ROWS)]
    for given in mask, mask.byte():
        found = attention(*leaves, N, "BNSD", atten_mask=given, **options)[0]
        assert_close(found, oracle(*leaves, hidden=hidden)[0])
    assert_close(attention(*leaves, N, "BNSD", **options)[0], oracle(*leaves)[0])


def test_a_row_with_nothing_visible_is_zero():
    leaves, mask = inputs(), (torch.arange(ROWS) == 1)[:, None].expand(-1, COLUMNS)
    output, grads = with_grads(attention(*leaves, N, "BNSD", atten_mask=mask)[0], leaves)
    assert not output[:, :, 1].any() and all(grad.isfinite().all() for grad in grads)


def test_the_bias_is_scaled_and_the_sink_is_not():
    leaves = [
        *inputs(),
        torch.randn(1, N, ROWS, COLUMNS).requires_grad_(),
        torch.randn(N).requires_grad_(),
    ]
    options = {"scale": 0.5, "pse": leaves[3], "sink": leaves[4]}
    found, expected = attention(*leaves[:3], N, "BNSD", **options), oracle(*leaves[:3], **options)
    assert_close(with_grads(found[0], leaves), with_grads(expected[0], leaves), torch.float32)


def test_sequences_of_different_lengths():
    q, k, v = torch.randn(3, 7, N, D)
    totals = dict.fromkeys(TOTALS, (2, 2, 7))
    options = {"atten_mask": torch.ones(1, 1).bool(), "sparse_mode": 3, "softmax_layout": "TND"}
    found = attention(q, k, v, N, "TND", **totals, **options)
    for span in slice(0, 2), slice(2, 7):
        own = [each[span].transpose(0, 1)[None] for each in (q, k, v)]
        expected = oracle(*own, hidden=torch.ones(len(q[span]), len(q[span])).triu(1).bool())
        assert_close([each[span] for each in found[:3]], list(map(LAYOUTS["TND"], expected)))


def test_dropout_uses_the_mask_of_its_seed_and_offset():
    leaves = inputs()
    torch.manual_seed(1)
    output, *_, seed, offset, numel = attention(*leaves, N, "BNSD", keep_prob=0.75)
    bits = gen_mask(output, SCORES, 0.25, seed, offset)
    kept = torch.tensor([bits[at // 8] >> at % 8 & 1 for at in range(numel)]).view(SCORES)
    assert bits.shape == (16,) and 0.6 < kept.float().mean() < 0.9
    expected = oracle(*leaves, noise=kept.double() / 0.75)[0]
    assert_close(with_grads(output, leaves), with_grads(expected, leaves), torch.float32)
    assert not torch.equal(attention(*leaves, N, "BNSD", keep_prob=0.75)[0], output)
    torch.manual_seed(1)
    for replay in {"seed": seed, "offset": offset}, {"dropout_mask": bits}, {}:
        assert torch.equal(attention(*leaves, N, "BNSD", keep_prob=0.75, **replay)[0], output)
    assert not gen_mask(output, [999], 1.0, 1, 2).any()


def test_it_compiles():
    leaves, mask = inputs(), torch.rand(ROWS, COLUMNS) < 0.3

    def function(*leaves):
        return attention(*leaves, N, "BNSD", atten_mask=mask)[0]

    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    assert_close(with_grads(compiled(*leaves), leaves), with_grads(function(*leaves), leaves))


@pytest.mark.parametrize(
    "bad",
    [
        {"input_layout": "NBSD"},
        {"head_num": 3},
        {"keep_prob": 0.0},
        {"sparse_mode": 5},
        {"prefix": [1]},
        {"softmax_layout": "BSH"},
        {"padding_mask": torch.ones(1)},
        {"key": torch.ones(B, SHARED, COLUMNS, D + 1)},
        {"key": torch.ones(B, 3, COLUMNS, D)},
        {"value": torch.ones(B, SHARED, COLUMNS + 1, D)},
        {"value": torch.ones(B, SHARED, COLUMNS, D).half()},
        {"pse": torch.ones(ROWS, ROWS)},
        {"sink": torch.ones(N + 1)},
        {"atten_mask": torch.ones(ROWS, COLUMNS)},
        {"atten_mask": torch.ones(ROWS, ROWS).bool()},
        {"dropout_mask": torch.ones(2).byte()},
        {"actual_seq_qlen": [4, 3], "input_layout": "TND"},
        {"actual_seq_kvlen": None, "input_layout": "TND"},
    ],
)
def test_a_bad_argument_is_named_before_the_generator_moves(bad):
    arrange = LAYOUTS.get(bad.get("input_layout"), LAYOUTS["BNSD"])
    valid = dict(zip(("query", "key", "value"), map(arrange, inputs()), strict=True))
    valid |= {"head_num": N, "input_layout": "BNSD", "keep_prob": 0.5, **TOTALS}
    state = torch.get_rng_state()
    with pytest.raises(RuntimeError, match=next(iter(bad))):
        attention(**valid | bad)
    assert torch.equal(state, torch.get_rng_state())
