"""With sample inputs, `freeze` rounds the weights so that the layers' outputs change less."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
import transformers
from quantised_models import TOKENS, Model, R, both, is_quantised
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from transformers.pytorch_utils import Conv1D

import opforge
from opforge.nn import _calibration
from opforge.nn._calibration import moments, rounding
from opforge.testing.tolerance import WEIGHT_ERROR, relative_error


def correlated(depth):
    """Returns a source of rows that lie near a few directions, as real activations do."""
    directions = R(12, depth) * R(depth).mul(0.5).exp()
    return lambda *leading: R(*leading, 12) @ directions + 0.1 * R(*leading, depth)


def frozen(model, calibration, weights="int4"):
    return opforge.freeze(copy.deepcopy(model), weights, calibration=calibration)


def have_same_bytes(first, second):
    pairs = zip(first.state_dict().values(), second.state_dict().values(), strict=True)
    return all(torch.equal(*pair) for pair in pairs)


@both
@pytest.mark.parametrize("kind", [lambda: nn.Linear(1100, 70), lambda: Conv1D(70, 1100)])
def test_errors_fall_on_other_inputs(weights, kind, monkeypatch):
    """The depth makes two spans and a short group, and the rows make two chunks."""
    monkeypatch.setattr(rounding, "_CHUNK_ROWS", 48)
    stock, draw = kind(), correlated(1100)
    plain = frozen(stock, None, weights)
    calibrated = frozen(stock, (draw(4, 200) for _ in range(3)), weights)
    x = draw(100)

    def error(layer):
        change = layer.weight.clone() - stock.weight
        return (x @ (change.T if isinstance(stock, nn.Linear) else change)).norm()

    assert error(calibrated) < 0.6 * error(plain)
    assert relative_error(calibrated.weight, stock.weight) < 2 * WEIGHT_ERROR[weights]
    plain.load_state_dict(calibrated.state_dict())
    assert have_same_bytes(plain, calibrated)


def test_layers_whose_inputs_are_not_seen_are_rounded_without_data():
    stock = Model()
    stock.unused = nn.Linear(72, 72)
    plain, calibrated = frozen(stock, None), frozen(stock, [TOKENS])
    changed = {
        name
        for name, weight in calibrated.named_parameters()
        if is_quantised(weight) and not torch.equal(weight.packed, plain.get_parameter(name).packed)
    }
    layers = "embedding", "conv", "encoder.linear1", "encoder.linear2"
    assert changed == {"encoder.self_attn.in_proj_weight", *(f"{name}.weight" for name in layers)}
    assert calibrated.head.weight is calibrated.embedding.weight
    *found, exact = (
        model.eval().encoder(model.conv(model.embedding(TOKENS)))
        for model in (calibrated, plain, stock)
    )
    assert relative_error(found[0], exact) < 1.1 * relative_error(found[1], exact)


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right, self.last = (nn.Linear(200, 200) for _ in range(3))

    def forward(self, x, attention_mask=None):
        return self.last(
            F.dropout(self.left(x) * self.right(x), training=self.training).flatten(0, -2)
        )


def test_every_form_of_batch_gives_the_same_bytes():
    stock, x = Masked(), correlated(200)(4, 9)
    expected = frozen(stock, [x])
    for calibration in [(x,)], iter([{"x": x}]), DataLoader(TensorDataset(x), 4):
        assert have_same_bytes(frozen(stock, calibration), expected)
    with torch.inference_mode():
        assert have_same_bytes(frozen(opforge.freeze(copy.deepcopy(stock)), [x.clone()]), expected)


def test_padding_does_not_count():
    stock, x = Masked(), correlated(200)(4, 9)
    mask = torch.arange(9) < torch.tensor([9, 3, 0, 5])[:, None]
    spoilt = x.masked_fill(~mask[..., None], torch.nan)
    expected = frozen(stock, [(x, mask)])
    assert have_same_bytes(frozen(stock, [{"x": spoilt, "attention_mask": mask.long()}]), expected)
    assert not have_same_bytes(frozen(stock, [x]), expected)
    with pytest.raises(ValueError, match="calibration has no tokens"):
        frozen(stock, [(x, mask & False)])


def test_a_large_model_takes_several_passes_over_a_generator(monkeypatch):
    stock, batches = Masked(), correlated(200)(2, 30)
    expected = frozen(stock, list(batches))
    monkeypatch.setattr(_calibration, "_MOST_BYTES", moments.moments_bytes(200))
    calls, buffer = [], torch.empty(30, 200)
    stock.register_forward_pre_hook(lambda *_: calls.append(1))
    assert have_same_bytes(frozen(stock, (buffer.copy_(batch) for batch in batches)), expected)
    assert len(calls) == 2 * len(batches)  # since `left` and `right` share their moments


def test_an_encoder_decoder_in_bfloat16():
    sizes = {"d_model": 64, "d_ff": 192, "d_kv": 16, "num_heads": 4, "num_layers": 1}
    config = transformers.T5Config(vocab_size=90, decoder_start_token_id=0, **sizes)
    stock = transformers.T5ForConditionalGeneration(config).bfloat16()
    mask = torch.arange(8) < torch.tensor([8, 3, 5])[:, None]
    labels = TOKENS[:, :6].masked_fill(~mask[:, :6], -100)
    batch = {"input_ids": TOKENS, "attention_mask": mask, "labels": labels}
    model = frozen(stock, [batch])
    assert have_same_bytes(frozen(stock, [batch | {"input_ids": TOKENS * mask}]), model)
    expected = stock.eval()(**batch).logits
    assert relative_error(model(**batch).logits, expected) < 0.2
    with pytest.raises(ValueError, match="batch 0 of calibration"):
        frozen(stock, [TOKENS])


def interrupted():
    yield R(3, 200)
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("calibration", "error", "message"),
    [
        (lambda: R(3, 200), TypeError, "put this Tensor in a list"),
        (lambda: {"x": R(3, 200)}, TypeError, "put this dict in a list"),
        (lambda: "some text", TypeError, "iterable of the model's inputs"),
        (lambda: 3, TypeError, "iterable of the model's inputs"),
        (lambda: [R(3, 200), "some text"], TypeError, "batch 1 .* tokenizer"),
        (lambda: iter([]), ValueError, "no batches"),
        (lambda: [R(3, 200), R(3, 7)], RuntimeError, "batch 1 of calibration"),
        (lambda: [R(3, 200) / 0], ValueError, "left.weight cannot be quantised: .* not finite"),
        (interrupted, KeyboardInterrupt, None),
    ],
)
def test_a_failure_leaves_the_model_as_it_was(calibration, error, message):
    model = Masked()
    model.right.eval()
    before = pickle.dumps(model)
    with pytest.raises(error, match=message):
        opforge.freeze(model, "int4", calibration=calibration())
    assert pickle.dumps(model) == before


def test_calibration_needs_float_weights_to_quantise():
    batches = [R(3, 200)]
    with pytest.raises(ValueError, match="so it needs weights"):
        opforge.freeze(Masked(), calibration=batches)
    with pytest.raises(ValueError, match="already quantised"):
        frozen(opforge.freeze(Masked(), "int4"), batches)
    with pytest.raises(ValueError, match="meta device"):
        frozen(Masked().to("meta"), batches)


def test_zeros():
    stock = Masked()
    assert torch.equal(
        *(frozen(stock, given).left.weight.packed for given in (None, [torch.zeros(3, 200)]))
    )
    stock.left.weight.data.zero_()
    stock.right.weight.data[:, 7] = stock.right.weight.data[3] = 0
    model = frozen(stock, [R(3, 200)])
    assert not (
        model.left.weight.any() or model.right.weight[:, 7].any() or model.right.weight[3].any()
    )
