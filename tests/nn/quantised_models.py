"""What the tests of quantised weights share."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves
from transformers.pytorch_utils import Conv1D

from opforge.testing.tolerance import INT8_INPUT_ERROR, relative_error

R = torch.randn
both = pytest.mark.parametrize("weights", ["int8", "int4"])


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.conv = nn.Embedding(90, 72, padding_idx=0), Conv1D(72, 72)
        self.encoder = nn.TransformerEncoderLayer(72, 3, 100, activation="gelu", batch_first=True)
        self.gru, self.lstm = nn.GRU(72, 36, bidirectional=True), nn.LSTM(72, 72)
        self.head = nn.Linear(72, 90)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        x = self.encoder(self.conv(self.embedding(tokens)))
        return self.head(self.lstm(self.gru(x)[0])[0])


TOKENS = torch.arange(24).view(3, 8) * 7 % 90


def exact_twin(stock, frozen):
    """In float64, with the values that the quantised weights stand for."""
    twin = copy.deepcopy(stock).double().eval()
    for own, other in zip(twin.parameters(), frozen.parameters(), strict=True):
        own.data.copy_(other)
    return twin


def assert_near(found, expected, layers=1):
    for pair in zip(tree_leaves(found), tree_leaves(expected), strict=True):
        assert pair[0] is pair[1] or relative_error(*pair) < INT8_INPUT_ERROR * layers**0.5


def is_quantised(weight):
    return hasattr(weight, "packed")


def reloaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)
