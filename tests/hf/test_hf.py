"""Quantised models through transformers' `from_pretrained` and `save_pretrained`."""

import copy
import json
import pickle
import re
from pathlib import Path

import peft
import pytest
import safetensors.torch
import torch
import transformers as hf
from helpers import ROOT, ran, run_python

import opforge
from opforge.hf import OpforgeConfig
from opforge.testing.tolerance import INT8_INPUT_ERROR, relative_error

STORED = ROOT / "tests/stored/folder-v1"
TOKENS = torch.tensor([[3, 1, 4, 1, 5, 9, 2, 6]])
TEXT = {"vocab_size": 99, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
LAYER = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
LAYER |= {"num_hidden_layers": 1}
T5 = {"d_model": 64, "d_kv": 32, "d_ff": 128, "num_heads": 2, "num_layers": 1}
MODELS = {
    "BERT": (hf.BertForMaskedLM, TEXT | LAYER, {"input_ids": TOKENS}),
    "Llama": (hf.LlamaForCausalLM, TEXT | LAYER, {"input_ids": TOKENS}),
    "T5": (
        hf.T5ForConditionalGeneration,
        TEXT | T5,
        {"input_ids": TOKENS, "decoder_input_ids": TOKENS},
    ),
    "ViT": (
        hf.ViTModel,
        LAYER | {"image_size": 8, "patch_size": 4},
        {"pixel_values": torch.linspace(-1, 1, 192).view(1, 3, 8, 8)},
    ),
}


def float_folder(name, folder, dtype=torch.float32, **options):
    kind, settings, inputs = MODELS[name]
    kind(kind.config_class(**settings)).to(dtype).save_pretrained(folder, **options)
    return kind, inputs


@pytest.fixture
def saved(tmp_path):
    """A folder with a quantised Llama."""
    kind, settings, _ = MODELS["Llama"]
    opforge.freeze(kind(kind.config_class(**settings)), "int8").save_pretrained(tmp_path)
    return tmp_path


def formats(model):
    named = model.named_parameters(remove_duplicate=False)
    return {name: weight.form.format.name for name, weight in named if hasattr(weight, "form")}


@pytest.mark.parametrize(
    ("name", "weights", "dtype"),
    [
        ("BERT", "int4", torch.float32),
        ("Llama", "int8", torch.bfloat16),
        ("T5", "int8", torch.float16),
        ("ViT", "int4", torch.float32),
    ],
)
def test_loading_quantises_as_freeze_does_and_both_save(name, weights, dtype, tmp_path):
    kind, inputs = float_folder(name, tmp_path / "float", dtype, max_shard_size="40KB")
    frozen = opforge.freeze(kind.from_pretrained(tmp_path / "float"), weights)
    loaded = kind.from_pretrained(tmp_path / "float", quantization_config=OpforgeConfig(weights))
    frozen.save_pretrained(tmp_path / "frozen", max_shard_size="10KB")
    loaded.save_pretrained(tmp_path / "loaded")
    models = [loaded]
    for folder in "frozen", "loaded":
        model, report = kind.from_pretrained(tmp_path / folder, output_loading_info=True)
        assert not any(report.values())
        models.append(model)
    for model in *models, copy.deepcopy(loaded), pickle.loads(pickle.dumps(frozen)):
        with opforge.explain() as calls:
            assert torch.equal(model(**inputs)[0], frozen(**inputs)[0])
        assert f"linear_{weights}" in ran(calls) and formats(model) == formats(frozen)
        stored = sum(tensor.nbytes for tensor in set(model.state_dict().values()))
        assert model.get_memory_footprint(False) == pytest.approx(stored, rel=0.02)


def test_a_saved_file_is_mapped(saved):
    weight = hf.AutoModelForCausalLM.from_pretrained(saved).lm_head.weight
    if not (maps := Path("/proc/self/maps")).exists():
        pytest.skip("only Linux lists its mappings")
    bounds = re.findall(rf"^(\w+)-(\w+) .*{saved}", maps.read_text(), re.MULTILINE)
    assert any(int(start, 16) <= weight.data_ptr() < int(stop, 16) for start, stop in bounds)


def test_a_new_head_and_an_adapter_train_on_a_saved_base(saved):
    model = hf.AutoModelForSequenceClassification.from_pretrained(saved, num_labels=40)
    assert "score.weight" not in formats(model) and len(formats(model)) == 8
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS"))
    model(TOKENS, labels=torch.tensor([7])).loss.backward()
    trained = [name for name, weight in model.named_parameters() if weight.grad is not None]
    assert any("score" in name for name in trained) and any("lora_B" in name for name in trained)


def test_skip_leaves_modules_and_their_ties_in_float(tmp_path):
    kind, _ = float_folder("BERT", tmp_path)
    skip = ["decoder", "layer.*.attention"]
    frozen = opforge.freeze(kind.from_pretrained(tmp_path), "int8", skip=skip)
    loaded = kind.from_pretrained(tmp_path, quantization_config=OpforgeConfig("int8", skip))
    assert formats(frozen) == formats(loaded) and len(formats(loaded)) == 4
    assert not [name for name in formats(loaded) if re.search("attention|word_|decoder", name)]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (("int8", ["lm_haed"]), ValueError, "'lm_haed', which matches no module"),
        (("int8", "lm_head"), TypeError, "skip must be a list"),
        (("int3",), ValueError, "weights must be"),
    ],
)
def test_bad_settings(arguments, error, message, tmp_path):
    kind, _ = float_folder("Llama", tmp_path)
    with pytest.raises(error, match=message):
        kind.from_pretrained(tmp_path, quantization_config=OpforgeConfig(*arguments))
    with pytest.raises(error, match=message):
        opforge.freeze(model := kind.from_pretrained(tmp_path), *arguments)
    assert not formats(model)


def test_a_float_weight_of_another_shape_is_refused(tmp_path):
    kind, _ = float_folder("Llama", tmp_path)
    with pytest.raises(RuntimeError, match="mismatch"):
        kind.from_pretrained(tmp_path, quantization_config=OpforgeConfig(), intermediate_size=192)


def truncate(folder):
    file = folder / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])


def with_state(change):
    def damage(folder):
        state = safetensors.torch.load((folder / "model.safetensors").read_bytes())
        change(state)
        safetensors.torch.save_file(state, folder / "model.safetensors", {"format": "pt"})

    return damage


def with_config(change):
    def damage(folder):
        change(config := json.loads((folder / "config.json").read_text()))
        (folder / "config.json").write_text(json.dumps(config))

    return damage


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (truncate, "model.safetensors is truncated or damaged"),
        (with_state(lambda state: state["lm_head.weight"].fill_(255)), "lm_head.*not finite"),
        (with_state(lambda state: state.pop("lm_head.weight")), 'lacks "lm_head.weight"'),
        (with_state(lambda state: state.pop("lm_head.weight_format")), "lacks.*weight_format"),
        (with_state(lambda state: state["lm_head.weight_format"][0].add_(1)), "has version 2"),
        (with_config(lambda config: config["quantization_config"].update(version=2)), "version 2"),
        (with_config(lambda config: config.update(vocab_size=100)), r"shape \(99, 64\)"),
    ],
)
def test_a_damaged_folder_names_the_cause(saved, damage, message):
    damage(saved)
    with pytest.raises(ValueError, match=message):
        hf.AutoModelForCausalLM.from_pretrained(saved)


def test_version_1_of_the_folder_opens():
    model = hf.AutoModelForCausalLM.from_pretrained(STORED)
    error = relative_error(model(TOKENS).logits, torch.load(STORED / "logits.pt"))
    assert error < 2 * INT8_INPUT_ERROR and set(formats(model).values()) == {"int8", "int4"}


def test_a_program_needs_the_import_or_opforge_run(tmp_path):
    program = tmp_path / "program.py"
    program.write_text(
        "from transformers import AutoModel\n"
        f"print(AutoModel.from_pretrained({str(STORED)!r}).wte.weight.form.format.name)"
    )
    assert "MISMATCH" in run_python(program, status=1)
    assert "int8" in run_python("-m", "opforge", "run", program)


def test_the_recipes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    float_folder("Llama", tmp_path / "HuggingFaceTB/SmolLM2-135M-Instruct")
    page = (ROOT / "docs/transformers.md").read_text(encoding="utf-8")
    first, second = ({} for _ in range(2))
    recipes = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    for recipe, names in zip(recipes, (first, second), strict=True):
        exec(recipe, names)
    assert formats(first["model"]) == formats(second["model"]) != {}
