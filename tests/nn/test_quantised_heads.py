"""Small heads and routers stay in float, so that a classifier trains on a quantised model."""

import copy

import peft
import pytest
import torch
import transformers as hf
from quantised_models import TOKENS, R, both, is_quantised
from torch import nn

import opforge
from opforge.hf import OpforgeConfig

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

TASKS = {
    "SEQ_CLS": hf.AutoModelForSequenceClassification,
    "TOKEN_CLS": hf.AutoModelForTokenClassification,
    "QUESTION_ANS": hf.AutoModelForQuestionAnswering,
}


def classifier(outputs=20):
    return nn.Sequential(nn.Linear(256, 512), nn.Linear(512, 256), nn.Linear(256, outputs))


def floats(model):
    layers = opforge.freeze(model, "int8").named_modules()
    return [name for name, x in layers if type(x) is nn.Linear and not is_quantised(x.weight)]


def test_only_small_heads_and_routers_stay_in_float():
    assert floats(classifier()) == ["2"]
    assert floats(classifier(100)) == []  # a tenth of the model
    assert floats(nn.Linear(256, 20)) == []
    wide = nn.Sequential(nn.Embedding(30000, 64), nn.Linear(64, 1100))
    assert floats(wide) == []
    tied = nn.Sequential(nn.Embedding(20, 256), classifier())
    tied[1][2].weight = tied[0].weight
    assert floats(tied) == []

    def block():
        experts = nn.ModuleList(nn.Linear(128, 128) for _ in range(8))
        key = nn.Linear(128, 16)
        return nn.ModuleDict({"key": key, "gate": nn.Linear(128, 8), "experts": experts})

    assert floats(nn.Sequential(block(), block())) == ["0.gate", "1.gate"]


@both
@pytest.mark.parametrize("is_sharded", [False, True])
def test_a_state_dict_with_a_quantised_head_loads(weights, is_sharded):
    source = classifier()
    opforge.freeze(source[2], weights)
    state = opforge.freeze(source, weights).state_dict()
    assert is_quantised(source[2].weight)
    model = opforge.freeze(classifier(), weights)
    for shard in [{key: entry} for key, entry in state.items()] if is_sharded else [state]:
        assert not model.load_state_dict(shard, strict=not is_sharded).unexpected_keys
    assert not is_quantised(model[2].weight) and torch.equal(model[2].weight, source[2].weight)
    x = R(2, 256)
    assert torch.equal(model[:2](x), source[:2](x))


def test_a_loaded_model_takes_a_quantised_head_too(tmp_path):
    config = hf.DistilBertConfig(vocab_size=96, dim=64, n_layers=1, n_heads=2, num_labels=9)
    source = hf.DistilBertForTokenClassification(config)
    source.save_pretrained(tmp_path)
    model = type(source).from_pretrained(tmp_path, quantization_config=OpforgeConfig("int8"))
    opforge.freeze(source.classifier, "int8")
    model.load_state_dict(opforge.freeze(source, "int8").state_dict())
    assert torch.equal(model.classifier.weight, source.classifier.weight)


@pytest.mark.parametrize(
    ("task", "family", "way"),
    [
        ("SEQ_CLS", "roberta", "freeze"),
        ("SEQ_CLS", "distilbert", "load"),
        ("SEQ_CLS", "roberta", "reload"),
        ("SEQ_CLS", "llama", "reload"),
        ("TOKEN_CLS", "bert", "freeze"),
        ("TOKEN_CLS", "bert", "load"),
        ("QUESTION_ANS", "distilbert", "reload"),
    ],
)
def test_an_adapter_with_a_head_trains_saves_and_loads(task, family, way, tmp_path):
    """RoBERTa and DistilBERT have a square layer in their heads, of which PEFT trains a copy."""
    sizes = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes["hidden_dim" if family == "distilbert" else "intermediate_size"] = 128
    labels = 2 if task == "QUESTION_ANS" else 9
    config = hf.AutoConfig.for_model(
        family, **sizes, vocab_size=96, pad_token_id=1, num_labels=labels
    )
    auto = TASKS[task]
    base = auto.from_config(config)
    if way != "load":
        opforge.freeze(base, "int8")
    base.save_pretrained(tmp_path / "base")

    def quantised():
        options = {"quantization_config": OpforgeConfig("int8")} if way == "load" else {}
        if way == "freeze":
            return copy.deepcopy(base)
        return auto.from_pretrained(tmp_path / "base", **options)

    (head,) = (weight for weight in quantised().parameters() if weight.shape == (labels, 64))
    assert not is_quantised(head)
    targets = ["q_lin"] if family == "distilbert" else None
    model = peft.get_peft_model(
        quantised(), peft.LoraConfig(task_type=task, target_modules=targets)
    )
    before = model.eval()(TOKENS)[0].detach()
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    model(TOKENS)[0].square().sum().backward()
    assert all(weight.grad.any() for name, weight in trained.items() if "lora_A" not in name)
    torch.optim.SGD(trained.values(), 0.1).step()
    after = model(TOKENS)[0]
    assert not torch.allclose(after, before, atol=1e-3)
    with model.disable_adapter():
        assert torch.allclose(model(TOKENS)[0], before, atol=1e-2)

    model.save_pretrained(tmp_path / "adapter")
    for is_trainable in False, True:
        loaded = peft.PeftModel.from_pretrained(
            quantised(), tmp_path / "adapter", is_trainable=is_trainable
        )
        assert torch.allclose(loaded.eval()(TOKENS)[0], after, atol=1e-5)
