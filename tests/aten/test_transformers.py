"""Unmodified Hugging Face models, small and randomly initialised."""

import copy
from contextlib import nullcontext

import pytest
import torch
from helpers import assert_close, ran

import opforge
from opforge.testing.tolerance import relative_error

transformers = pytest.importorskip("transformers")


def small_bert(words, dropout):
    config = transformers.BertConfig(
        vocab_size=words,
        hidden_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        intermediate_size=256,
        hidden_dropout_prob=dropout,
        attention_probs_dropout_prob=dropout,
    )
    return transformers.BertForMaskedLM(config)


def batch(step):
    """Counting, with a padded end and every fifth number hidden."""
    generator = torch.Generator().manual_seed(step)
    tokens = (torch.randint(90, (8, 1), generator=generator) + torch.arange(48)) % 90 + 2
    visible = torch.arange(48) < torch.randint(30, 49, (8, 1), generator=generator)
    hidden = torch.rand(tokens.shape, generator=generator) < 0.2
    inputs = tokens.masked_fill(hidden, 1).masked_fill(~visible, 0)
    return {"input_ids": inputs, "attention_mask": visible, "labels": tokens.where(visible, -100)}


def train(model, steps):
    # With Adam's usual eps, a gradient that is rounding noise would move its weight by a full step.
    optimizer, losses = torch.optim.AdamW(model.train().parameters(), 1e-3, eps=1e-5), []
    for step in range(steps):
        loss = model(**batch(step)).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses)


def flat(model):
    return torch.nn.utils.parameters_to_vector(model.parameters())


def test_losses_and_weights_follow_stocks():
    stock = small_bert(100, 0.0)
    ours, start = copy.deepcopy(stock), flat(stock)
    expected = train(stock, 40)
    with opforge.accelerate(), opforge.backend("cpu"), opforge.explain() as calls:
        found = train(ours, 40)
    assert {"addmm", "mm", "native_layer_norm_backward"} <= ran(calls)
    assert {"npu_cross_entropy_loss_backward", "scaled_dot_product_attention_backward"} <= ran(
        calls
    )
    assert expected[-1] < 0.6 * expected[0]
    assert_close(found, expected)
    assert relative_error(flat(ours) - start, flat(stock) - start) < 1e-3


@pytest.mark.parametrize("autocast", [False, True])
def test_checkpointing_with_dropout_gives_the_same_gradients(autocast):
    model, grads = small_bert(100, 0.1).train(), []
    for _ in range(2):
        torch.manual_seed(1)
        with opforge.accelerate(), opforge.explain() as calls:
            with torch.autocast("cpu") if autocast else nullcontext():
                loss = model(**batch(0)).loss
            grads.append(torch.autograd.grad(loss, list(model.parameters())))
        model.gradient_checkpointing_enable({"use_reentrant": False})
    assert {"scaled_dot_product_attention_backward", "native_dropout"} <= ran(calls)
    assert all(map(torch.equal, *grads))
