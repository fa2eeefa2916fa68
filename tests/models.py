"""One model in each of the ways into opforge, and its twin in stock PyTorch."""

from contextlib import ExitStack, contextmanager

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import opforge
from opforge import functional, ops

WIDTH = 16


class Stock(nn.Module):
    parts = nn

    def __init__(self, p=0.0):
        super().__init__()
        self.p = p
        self.gru = self.parts.GRU(WIDTH, WIDTH, 2, batch_first=True, dropout=p)
        self.cell = self.parts.GRUCell(WIDTH, WIDTH)
        self.norm, self.linear = self.parts.LayerNorm(WIDTH), self.parts.Linear(WIDTH, 7)

    def forward(self, x):
        y, final = self.recur(x)
        y = self.norm(y + self.cell(y[:, 0], final[0])[:, None])
        return self.classify(self.attend(y, x[:, None, :, 0]))

    def recur(self, x):
        return self.gru(x)

    def attend(self, y, bias):
        p = self.p * self.training
        head = y[:, None]
        return F.scaled_dot_product_attention(head, head, head, bias[:, None], p, scale=0.25)[:, 0]

    def classify(self, y):
        return F.log_softmax(self.linear(y), -1)


class Modules(Stock):
    parts = opforge.nn

    def attend(self, y, bias):
        weights = functional.add_softmax_dropout(
            y @ y.transpose(1, 2), bias, scale=0.25, p=self.p, training=self.training
        )
        return weights @ y

    def classify(self, y):
        return functional.log_softmax(self.linear(y), -1)


class Operators(Stock):
    """Operators have no autocast rule, so this casts as their callers have to."""

    def recur(self, x):
        names = [name for layer in self.gru._all_weights for name in layer]
        params = [getattr(self.gru, name) for name in names]
        hx = x.new_zeros(2, x.shape[0], WIDTH)
        return ops.gru(x, hx, params, True, 2, self.p, self.training, False, True)

    def attend(self, y, bias):
        scores, p = y @ y.transpose(1, 2), self.p * self.training
        return ops.npu_dropout_with_add_softmax(scores, bias.to(scores.dtype), 0.25, p, -1)[2] @ y

    def classify(self, y):
        weight, bias = (each.to(y.dtype) for each in (self.linear.weight, self.linear.bias))
        return F.log_softmax(ops.npu_linear(y, weight, bias), -1)


WAYS = {"accelerate": Stock, "modules": Modules, "operators": Operators}


@contextmanager
def entered(way, p=0.0):
    """Yields the model. Under `accelerate()` the size thresholds are off."""
    torch.manual_seed(0)
    with ExitStack() as stack:
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))  # the fused one has no forward mode
        if way == "accelerate":
            stack.enter_context(opforge.accelerate())
            stack.enter_context(opforge.backend("cpu"))
        yield WAYS.get(way, Stock)(p)


def batch(rows=3, steps=5):
    return torch.randn(rows, steps, WIDTH, generator=torch.Generator().manual_seed(rows + steps))
