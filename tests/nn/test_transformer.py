"""The one formula of multi-head attention gives what PyTorch's function does."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from opforge.nn import _transformer

QUERIES, KEYS, BATCH, HEADS, WIDTH = 5, 7, 3, 2, 8


@pytest.fixture
def attempts(monkeypatch):
    """Has modules call our formula, and lists whether it took each call."""
    stock, taken = F.multi_head_attention_forward, []

    def ours(*args, **kwargs):
        result = _transformer.attempt_functional(_transformer.Substitutes(), *args, **kwargs)
        taken.append(result is not None)
        return result or stock(*args, **kwargs)

    def start():
        monkeypatch.setattr(F, "multi_head_attention_forward", ours)
        return taken

    return start


def hidden(*shape):
    return (torch.rand(shape) < 0.3).index_fill(-1, torch.tensor(0), False)


@pytest.mark.parametrize("batch", [(), (BATCH,)], ids=["unbatched", "batched"])
@pytest.mark.parametrize(
    "options",
    [{}, {"kdim": 3, "vdim": 4, "bias": False}, {"add_bias_kv": True}, {"add_zero_attn": True}],
    ids=str,
)
def test_results_and_gradients_are_stocks(options, batch, attempts):
    layer = nn.MultiheadAttention(WIDTH, HEADS, dropout=0.25, **options).double()
    for parameter in layer.parameters():
        nn.init.normal_(parameter)
    query = torch.randn(QUERIES, *batch, WIDTH).double()
    key, value = (torch.randn(KEYS, *batch, size).double() for size in (layer.kdim, layer.vdim))
    padding = hidden(*batch, KEYS)
    per_head = torch.randn(HEADS * (batch or [1])[0], QUERIES, KEYS).double()
    causal = {"attn_mask": torch.ones(QUERIES, KEYS).triu(1).bool(), "is_causal": True}
    masks = [{}, {"attn_mask": per_head}, causal, causal | {"key_padding_mask": padding}]
    calls = [((query, key, value), mask) for mask in masks]
    if layer.kdim == WIDTH:
        calls += [((query, query, query), {}), ((query, key, key), {"average_attn_weights": False})]

    def results():
        torch.manual_seed(0)
        for inputs, given in calls:
            for need_weights in False, True:
                output, weights = layer(*inputs, need_weights=need_weights, **given)
                yield (
                    output,
                    weights,
                    torch.autograd.grad(output.sin().sum(), [*layer.parameters()]),
                )

    expected = list(results())
    taken = attempts()
    torch.testing.assert_close(list(results()), expected)
    assert taken == [True] * len(expected)


@pytest.mark.parametrize(
    "wrong",
    [
        {"key": torch.ones(KEYS, 1, WIDTH)},
        {"value": torch.ones(KEYS, BATCH, WIDTH + 1)},
        {"key_padding_mask": torch.ones(1, KEYS)},
        {"attn_mask": torch.ones(1, KEYS)},
        {"attn_mask": torch.ones(HEADS, QUERIES, KEYS)},
        {"attn_mask": torch.ones(QUERIES, KEYS).double()},
        {"is_causal": True},
    ],
)
def test_a_wrong_call_is_left_to_pytorch(wrong, attempts):
    memory = torch.ones(KEYS, BATCH, WIDTH)
    call = {"query": torch.ones(QUERIES, BATCH, WIDTH), "key": memory, "value": memory} | wrong
    taken = attempts()
    with pytest.raises((AssertionError, RuntimeError)):
        nn.MultiheadAttention(WIDTH, HEADS)(**call)
    assert taken == [False]


@pytest.mark.parametrize("shape", [(WIDTH,), (1, WIDTH)])
def test_a_learnt_token_may_have_fewer_axes(shape, attempts):
    layer = nn.MultiheadAttention(WIDTH, HEADS, add_bias_kv=True)
    layer.bias_k, layer.bias_v = (nn.Parameter(torch.randn(shape)) for _ in range(2))
    x = torch.randn(QUERIES, BATCH, WIDTH)
    expected = layer(x, x, x)
    taken = attempts()
    torch.testing.assert_close(layer(x, x, x), expected)
    assert taken == [True]
