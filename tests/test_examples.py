"""The examples that take a pretrained model, most of them on a tiny one from a folder."""

import os
import re
import signal
import string
import subprocess
import sys

import numpy as np
import pytest
import soundfile
import transformers as hf
from helpers import ROOT, run_python
from scipy.signal import resample_poly

from opforge.bench import speech, words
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


def test_an_adapter_is_tuned_merged_and_saved(model, tmp_path):
    options = "--rate", 1e-2, "--steps", 10, "--length", 32
    output = run_python(EXAMPLES / "finetune.py", tmp_path / "tuned", *model, *options)
    before, after = map(float, re.search(r"loss: (\S+) before, (\S+) after", output).groups())
    assert (
        after < 0.9 * before and '"opforge"' in (tmp_path / "tuned/merged/config.json").read_text()
    )


@pytest.mark.slow
def test_embedding_finds_stocks_sentence(model):
    stock, ours = re.findall(r"score (\S+): (.*)", run_python(EXAMPLES / "embed.py", *model))
    assert stock[1] == ours[1] and float(stock[0]) == pytest.approx(float(ours[0]), abs=2e-3)


@pytest.mark.slow
def test_an_exported_embedder_is_served_from_its_folder(tmp_path):
    assert "Our train" in run_python(EXAMPLES / "export.py", tmp_path, "--weights", "int8")
    assert "the violin" in run_python(EXAMPLES / "export.py", tmp_path, "Who was playing?")


@pytest.mark.slow
def test_chat_answers_each_question_and_keeps_its_cache():
    output = run_python(EXAMPLES / "chat.py", "--tokens", 3, "Tell me a story.", "Another one.")
    first, second = map(int, re.findall(r"\[3 tokens at .* after (\d+) cached", output))
    assert first == 0 and second > 20


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="Windows sends Ctrl-C to a whole console")
def test_chat_goes_on_after_ctrl_c(model):
    command = sys.executable, "-u", EXAMPLES / "chat.py", *model, "--tokens", "1000000"
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
    ) as chat:
        try:
            for question in b"hello\n", b"again\n":
                assert chat.stdout.read(2) == b"> "
                chat.stdin.write(question)
                chat.stdout.read(1)  # this model never ends an answer itself
                chat.send_signal(signal.SIGINT)
                assert any(b"tokens at" in line for line in chat.stdout)
            chat.stdin.close()
            assert chat.wait(60) == 0
        finally:
            chat.kill()


@pytest.mark.slow
@pytest.mark.skipif(not speech.recordings(), reason=f"there is no {speech.ABSENT}")
def test_transcribing_a_long_stereo_file_of_another_rate(tmp_path):
    paths = speech.recordings() * 2
    samples = np.concatenate([soundfile.read(path)[0] for path in paths])
    resampled = resample_poly(samples, 44_100, 16_000)
    soundfile.write(tmp_path / "speech.wav", np.stack([resampled] * 2, 1), 44_100, "PCM_24")
    arguments = tmp_path / "speech.wav", "--model", "openai/whisper-tiny"
    output = run_python(EXAMPLES / "transcribe.py", *arguments)
    said = " ".join(speech.transcripts(paths))
    assert len(samples) > 30 * 16_000
    assert words.error_rate(output.splitlines()[:1], [said]) < 0.3
