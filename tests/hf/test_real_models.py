"""Published models give the same bits after they were quantised, saved, and loaded elsewhere."""

import pytest
import torch
import transformers as hf
from helpers import ran, run_python

import opforge
from opforge.hf import OpforgeConfig

TOKENS = torch.tensor([[101, 1996, 3007, 1997, 2605, 2003, 103, 102]])
TEXT = {"input_ids": TOKENS}
IMAGE = {"pixel_values": torch.linspace(0, 999, 3 * 224 * 224).sin().view(1, 3, 224, 224)}
SPEECH = {"input_features": torch.linspace(0, 999, 80 * 3000).sin().view(1, 80, 3000)}
DECODED = {"decoder_input_ids": TOKENS}
MODELS = {
    "google-bert/bert-base-uncased": ("AutoModelForMaskedLM", TEXT),
    "openai-community/gpt2": ("AutoModelForCausalLM", TEXT),
    "google/flan-t5-small": ("AutoModelForSeq2SeqLM", TEXT | DECODED),
    "HuggingFaceTB/SmolLM2-135M-Instruct": ("AutoModelForCausalLM", TEXT),
    "openai/whisper-tiny": ("AutoModelForSpeechSeq2Seq", SPEECH | DECODED),
    "google/vit-base-patch16-224": ("AutoModelForImageClassification", IMAGE),
    "microsoft/resnet-50": ("AutoModelForImageClassification", IMAGE),
}
LOAD_AGAIN = """
    import sys
    from pathlib import Path

    import torch
    import transformers

    import opforge.hf

    torch.set_num_threads(2)
    torch.set_grad_enabled(False)
    for folder in map(Path, sys.argv[1:]):
        kind, inputs = torch.load(folder / "call.pt")
        model, report = getattr(transformers, kind).from_pretrained(
            folder, output_loading_info=True
        )
        assert not any(report.values()), report
        torch.save((model(**inputs).logits, model.get_memory_footprint()), folder / "found.pt")
"""


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_a_round_trip(name, tmp_path, monkeypatch):
    monkeypatch.undo()  # so that this process plans for the same machine as the other
    kind, inputs = MODELS[name]
    load = getattr(hf, kind).from_pretrained
    models = {
        tmp_path / "loaded": load(name, quantization_config=OpforgeConfig("int8")),
        tmp_path / "frozen": opforge.freeze(load(name), "int4"),
    }
    for folder, model in models.items():
        model.save_pretrained(folder, max_shard_size="50MB")
        torch.save((kind, inputs), folder / "call.pt")
    run_python(*models, code=LOAD_AGAIN)
    for folder, model in models.items():
        logits, footprint = torch.load(folder / "found.pt")
        with opforge.explain() as calls:
            assert torch.equal(logits, model(**inputs).logits)
        assert ran(calls) & {"linear_int8", "linear_int4"}
        assert footprint == model.get_memory_footprint()
