"""Quantised models through transformers' `from_pretrained` and `save_pretrained`."""

import copy
import json
import pickle
import re
from pathlib import Path
from unittest.mock import Mock

import peft
import pytest
import safetensors.torch
import torch
import transformers as hf
from helpers import ROOT, ran, run_python

import opforge
from opforge.hf import OpforgeConfig, _adapters
from opforge.nn import _safetensors
from opforge.runtime import memory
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


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_weights_begin_at_cache_lines(saved):
    model = hf.AutoModelForCausalLM.from_pretrained(saved)
    assert {weight.data_ptr() % 64 for weight in model.parameters()} == {0}


def test_a_mapped_model_can_be_changed_and_saved_over_its_folder(saved):
    changed, other = (hf.AutoModelForCausalLM.from_pretrained(saved) for _ in range(2))
    files = contents(saved)
    before = other(TOKENS).logits
    with torch.no_grad():
        changed.lm_head.weight.copy_(torch.randn(99, 64))
        changed.model.norm.weight.mul_(2)
    after = changed(TOKENS).logits
    memory.evict_files(lambda mapping: mapping.path.startswith(str(saved)))
    assert contents(saved) == files and not torch.equal(after, before)
    for shard_size in "1GB", "10KB", "20KB", "1GB":
        changed.save_pretrained(saved, max_shard_size=shard_size)
        assert torch.equal(hf.AutoModelForCausalLM.from_pretrained(saved)(TOKENS).logits, after)
    assert contents(saved).keys() == files.keys()
    float_folder("Llama", saved)
    assert torch.equal(changed(TOKENS).logits, after) and torch.equal(other(TOKENS).logits, before)


def test_saving_spares_other_files_and_a_failure_spares_all(saved, monkeypatch):
    model = hf.AutoModelForCausalLM.from_pretrained(saved)
    (saved / "model.onnx").write_text("the user's")
    model.save_pretrained(saved, variant="v2", max_shard_size="10KB")
    files = contents(saved)
    model.save_pretrained(saved)
    assert contents(saved).keys() == files.keys() > {"model.onnx", "model.safetensors"}
    assert formats(hf.AutoModelForCausalLM.from_pretrained(saved, variant="v2")) == formats(model)
    files = contents(saved)
    monkeypatch.setattr(_safetensors, "_write", Mock(side_effect=OSError("the disk is full")))
    model.config.rms_norm_eps = 0.5
    with pytest.raises(OSError, match="full"):
        model.save_pretrained(saved)
    assert contents(saved) == files


def test_what_goes_to_the_hub_has_checksums(saved, monkeypatch):
    model = hf.AutoModelForCausalLM.from_pretrained(saved)
    uploads = {}

    def upload(folder, repo_id, *args, **options):
        uploads[repo_id] = contents(Path(folder))

    monkeypatch.setattr(model, "_upload_modified_files", upload)
    monkeypatch.setattr(hf.utils.hub, "create_and_tag_model_card", Mock())
    api = Mock(create_repo=lambda repo_id, **options: Mock(repo_id=repo_id))
    monkeypatch.setattr(hf.utils.hub, "hf_api", lambda: api)
    model.save_pretrained(saved, push_to_hub=True, repo_id="own/llama")
    assert uploads == {"own/llama": contents(saved)}


def test_a_new_head_and_an_adapter_train_on_a_saved_base(saved):
    model = hf.AutoModelForSequenceClassification.from_pretrained(saved, num_labels=40)
    assert "score.weight" not in formats(model) and len(formats(model)) == 8
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS"))
    model(TOKENS, labels=torch.tensor([7])).loss.backward()
    trained = [name for name, weight in model.named_parameters() if weight.grad is not None]
    assert any("score" in name for name in trained) and any("lora_B" in name for name in trained)


@pytest.mark.parametrize("part", ["model", "model.layers", "lm_head"])
@pytest.mark.parametrize("is_tied", [False, True])
def test_a_model_of_which_a_part_is_frozen_loads_again(part, is_tied, tmp_path):
    kind, settings, _ = MODELS["Llama"]
    model = kind(kind.config_class(**settings, tie_word_embeddings=is_tied))
    opforge.freeze(model.get_submodule(part), "int4")
    model.save_pretrained(tmp_path)
    loaded = kind.from_pretrained(tmp_path)
    assert formats(loaded) == formats(model) != {} and needs_import(tmp_path)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert torch.equal(loaded(TOKENS).logits, opforge.freeze(model)(TOKENS).logits)


def needs_import(folder):
    return "import opforge.hf" in (folder / "config.json").read_text()


def test_saving_the_configuration_again_keeps_the_need_for_the_import(saved):
    hf.AutoConfig.from_pretrained(saved).save_pretrained(saved)
    assert needs_import(saved)
    float_folder("Llama", saved)
    assert not needs_import(saved)


@pytest.mark.parametrize("options", [{}, {"quantization_config": OpforgeConfig()}])
def test_a_float_configuration_never_gives_random_weights(saved, options):
    kind, settings, _ = MODELS["Llama"]
    options = options | {"config": kind.config_class(**settings), "ignore_mismatched_sizes": True}
    with pytest.raises(ValueError, match="quantised by opforge"):
        kind.from_pretrained(saved, **options)
    if "quantization_config" not in options:
        state = safetensors.torch.load_file(saved / "model.safetensors")
        with pytest.raises(ValueError, match="quantised by opforge"):
            kind.from_pretrained(None, state_dict=state, **options)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    (
        "targets",
        "is_tied",
    ),  # transformers cannot load an adapter of a tied embedding, even in float
    [(["q_proj"], False), (["q_proj"], True), (["q_proj", "embed_tokens"], False)],
)
@torch.no_grad()
def test_an_adapter_with_embeddings_loads_on_either_base(targets, is_tied, tmp_path):
    kind, settings, _ = MODELS["Llama"]
    kind(kind.config_class(**settings, tie_word_embeddings=is_tied)).save_pretrained(tmp_path)
    bases = {"float": {}, "int8": {"quantization_config": OpforgeConfig()}}
    for source, source_options in bases.items():
        base = kind.from_pretrained(tmp_path, **source_options)
        base.model.embed_tokens.weight.copy_(torch.randn(99, 64) / 50)
        config = peft.LoraConfig(target_modules=targets, init_lora_weights=False)
        trained = peft.get_peft_model(base, config).eval()
        trained.save_pretrained(adapter := tmp_path / source, save_embedding_layers=True)
        for target, options in bases.items():
            models = [kind.from_pretrained(tmp_path, **options) for _ in range(2)]
            models[0].load_adapter(adapter)
            models[1] = peft.PeftModel.from_pretrained(models[1], adapter)
            for model in *models, hf.AutoModelForCausalLM.from_pretrained(adapter, **options):
                error = relative_error(model(TOKENS).logits, trained(TOKENS).logits)
                assert error <= (0 if source == target else 0.05), (source, target, type(model))
                assert len(formats(model)) == (9 if options else 0)


def test_an_adapter_cannot_replace_a_quantised_weight_under_another_name(saved, monkeypatch):
    model = hf.AutoModelForCausalLM.from_pretrained(saved)
    weight = model.lm_head.weight
    monkeypatch.setattr(_adapters, "parameter_name", lambda *_: None)
    state = {"lm_head.weight": torch.randn(99, 64)}
    with pytest.raises(ValueError, match="under another name"):
        model.load_adapter(peft_config=peft.LoraConfig(), adapter_state_dict=state)
    assert model.lm_head.weight is weight


def test_trainer_evaluates_and_trains_a_float_head(saved):
    model = hf.AutoModelForSequenceClassification.from_pretrained(saved)
    head = model.score.weight.clone()
    data = [{"input_ids": TOKENS[0], "labels": 1}]
    arguments = hf.TrainingArguments(saved / "run", max_steps=2, use_cpu=True, learning_rate=0.01)
    with pytest.raises(ValueError, match="attach trainable adapters"):
        hf.Trainer(hf.AutoModelForCausalLM.from_pretrained(saved), arguments)
    trainer = hf.Trainer(model, arguments, train_dataset=data, eval_dataset=data)
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < before and not torch.equal(model.score.weight, head)
    loaded = hf.AutoModelForSequenceClassification.from_pretrained(saved / "run/checkpoint-2")
    assert torch.equal(loaded(TOKENS).logits, model(TOKENS).logits)


def test_dequantize_gives_a_float_model(tmp_path):
    kind, _ = float_folder("BERT", tmp_path)
    model = kind.from_pretrained(tmp_path, quantization_config=OpforgeConfig())
    values = {name: weight.clone() for name, weight in model.named_parameters()}
    model.dequantize().save_pretrained(tmp_path)
    assert "opforge" not in (tmp_path / "config.json").read_text()
    for floats in model, kind.from_pretrained(tmp_path):
        assert not formats(floats)
        torch.testing.assert_close(dict(floats.named_parameters()), values, rtol=0, atol=0)


def test_the_configuration_says_where_to_calibrate():
    with pytest.raises(TypeError, match=r"opforge\.freeze"):
        OpforgeConfig("int4", calibration=[TOKENS])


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


def with_bytes(key, change):
    """Damages one tensor where it lies in the file."""

    def damage(folder):
        file = folder / "model.safetensors"
        stored = safetensors.torch.load(file.read_bytes())[key].view(torch.uint8)
        start = file.read_bytes().index(stored.numpy().tobytes())
        whole = torch.frombuffer(bytearray(file.read_bytes()), dtype=torch.uint8)
        change(whole[start : start + len(stored)])
        file.write_bytes(whole.numpy().tobytes())

    return damage


def swap_lines(stored):
    stored[512:640] = stored[512:640].roll(64)


def with_header(old, new):
    def damage(folder):
        file = folder / "model.safetensors"
        file.write_bytes(file.read_bytes().replace(old, new, 1))

    return damage


def with_shards(change):
    def damage(folder):
        model = hf.AutoModelForCausalLM.from_pretrained(folder)
        model.save_pretrained(folder, max_shard_size="10KB")
        index = json.loads((folder / "model.safetensors.index.json").read_text())
        change(model, folder, index["weight_map"])
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))

    return damage


def mix_saves(model, folder, files):
    model.model.norm.weight.data.mul_(2)
    model.save_pretrained(folder / "later", max_shard_size="10KB")
    (folder / "later" / files["model.norm.weight"]).replace(folder / files["model.norm.weight"])


def forget_a_shard(model, folder, files):
    for key in [key for key in files if files[key] == files["model.norm.weight"]]:
        del files[key]


def with_state(change):
    """Writes the file again as another tool would, without checksums."""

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


BAD_HEAD = 'model.safetensors is damaged: "lm_head.weight" does not match its checksum'


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (truncate, "model.safetensors is truncated or damaged"),
        (with_bytes("lm_head.weight", lambda stored: stored[999].bitwise_xor_(1)), BAD_HEAD),
        (with_bytes("lm_head.weight", lambda stored: stored[512:1024].zero_()), BAD_HEAD),
        (with_bytes("lm_head.weight", swap_lines), BAD_HEAD),
        (with_bytes("model.norm.weight", lambda stored: stored[0].add_(1)), 'norm.weight" does'),
        (with_header(b'"F32"', b'"I32"'), "does not match its checksum"),
        (with_header(b'"model.norm.weight"', b'"model.norm.weighs"'), 'lacks "model.norm.weight"'),
        (with_header(b'checksums":"{', b'checksums":"['), "checksums cannot be read"),
        (with_shards(mix_saves), "not saved together"),
        (with_shards(forget_a_shard), "a shard is missing"),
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
        f"model = AutoModel.from_pretrained({str(STORED)!r}, ignore_mismatched_sizes=True)\n"
        "print(model.wte.weight.form.format.name)"
    )
    assert "import opforge.hf before you load it" in run_python(program, status=1)
    assert "int8" in run_python("-m", "opforge", "run", program)
