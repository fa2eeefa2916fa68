"""Runs the code in `docs/transformers.md` as it stands."""

import copy
import re

import pytest
import torch
import transformers as hf
from helpers import ROOT, ran
from sentence_transformers import SentenceTransformer
from sentence_transformers.base.modules import Dense

import opforge

WORDS = "[PAD] [UNK] [CLS] [SEP] [MASK] the capital of france is paris in where . ?"
VOCABULARY = {word: index for index, word in enumerate(WORDS.split())}
SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
SIZES |= {"num_hidden_layers": 1, "vocab_size": len(VOCABULARY), "num_labels": 1}
STAND_INS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": hf.LlamaForCausalLM,
    "sentence-transformers/all-MiniLM-L6-v2": hf.BertModel,
    "cross-encoder/ms-marco-MiniLM-L6-v2": hf.BertForSequenceClassification,
}


def write_stand_ins():
    """Makes folders with the models' names, which transformers prefers to a download."""
    tokenizer = hf.BertTokenizer(VOCABULARY, model_input_names=["input_ids", "attention_mask"])
    for name, kind in STAND_INS.items():
        kind(kind.config_class(**SIZES)).save_pretrained(name)
        tokenizer.save_pretrained(name)


@pytest.mark.parametrize("is_real", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_recipes(is_real, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if not is_real:
        write_stand_ins()
    page = (ROOT / "docs/transformers.md").read_text(encoding="utf-8")
    results = []
    for recipe in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        results.append(names := {})
        with opforge.explain() as calls:
            exec(recipe, names)
        assert "linear_int8" in ran(calls) or len(results) == 1  # the first only saves
    check_results(*results, is_real)


def test_a_calibrated_sentence_transformer_with_a_dense_module_loads_again(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_stand_ins()
    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    model.append(Dense(64, 64))
    plain = opforge.freeze(copy.deepcopy(model), "int4")
    texts = ["Where is Paris?", "Paris is in France."]
    opforge.freeze(model, "int4", calibration=[model.preprocess(texts * 100)])
    model.save_pretrained("dense")
    vectors = model.encode(texts)
    assert (SentenceTransformer("dense", device="cpu").encode(texts) == vectors).all()
    assert (vectors != plain.encode(texts)).any()


@torch.no_grad()  # since a pass that records gradients may round differently
def check_results(saving, loading, training, embedding, is_real):
    tokens = training["tokens"]
    base = saving["model"](tokens).logits
    assert torch.equal(loading["model"](tokens).logits, base)
    assert torch.equal(loading["generate"].model(tokens).logits, base)
    assert not is_real or "Paris" in loading["answer"][0]["generated_text"]
    adapted = training["model"](tokens).logits
    assert torch.equal(adapted, training["trained"].eval()(tokens).logits)
    assert not torch.equal(adapted, base)
    texts = embedding["texts"]
    assert (embedding["vectors"] == embedding["embedder"].encode(texts)).all()
    assert (embedding["scores"] == embedding["reranker"].predict([texts])).all()
