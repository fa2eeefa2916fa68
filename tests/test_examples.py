"""The examples that take a pretrained model, on a tiny one from a folder."""

import re
import string

import pytest
import transformers as hf
from helpers import ROOT, run_python

from opforge.npu._install import metadata_folder

EXAMPLES = ROOT / "examples"


@pytest.fixture
def model(tmp_path):
    letters = string.ascii_lowercase
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{it}" for it in letters)]
    tokenizer = hf.BertTokenizer({word: at for at, word in enumerate(words)})
    tokenizer.chat_template = "{% for each in messages %}{{ each.content }} {% endfor %}"
    tokenizer.model_input_names = ["input_ids", "attention_mask"]
    tokenizer.save_pretrained(tmp_path)
    sizes = {
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_hidden_layers": 1,
        "eos_token_id": None,
    }
    config = hf.LlamaConfig(
        vocab_size=len(words),
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.2,
        **sizes,
    )
    hf.LlamaForCausalLM(config).save_pretrained(tmp_path)
    return "--model", tmp_path


@pytest.mark.skipif(not metadata_folder().exists(), reason="the device refuses this torch")
def test_serving_on_the_npu_chooses_transformers_tokens(model):
    command = "run", "--npu", "--strict", EXAMPLES / "serve.py", *model, "--tokens", 10
    output = run_python("-m", "opforge", *command, "a " * 125, "short")  # the first fills a page
    assert int(re.search(r"chooses (\d+) of these 20", output)[1]) >= 17


@pytest.mark.slow
def test_embedding_finds_stocks_sentence(model):
    stock, ours = re.findall(r"score (\S+): (.*)", run_python(EXAMPLES / "embed.py", *model))
    assert stock[1] == ours[1] and float(stock[0]) == pytest.approx(float(ours[0]), abs=2e-3)


@pytest.mark.slow
def test_chat_answers_each_question(model):
    output = run_python(EXAMPLES / "chat.py", *model, "--tokens", 5, "hello", "again")
    assert output.count("[5 tokens at") == 2
