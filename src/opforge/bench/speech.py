"""The plain `generate()` of whisper-small in int8 on real speech, beside CTranslate2.

Both sides start from the spectrograms, which always have the same length. The encoder takes much of
the time, so that is not divided by the tokens; the check bounds the difference in their number.
The word error rates are against the folder's `transcription`, which is in CMU Sphinx's format, or
against float32's transcripts if there is none.
"""

import itertools
import os
import re
import wave
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from . import checkpoints, ctranslate, pretrained, words
from .benchmarks import Benchmark, Case, Contender, Loss, seconds_of

_NAME = "openai/whisper-small"
_TASK = "SpeechSeq2Seq"
_PROMPT = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
_RATE = 16_000
_LONGEST_SECONDS = 30
_MOST_RECORDINGS = 5
_ERROR_MARGIN = 0.1  # beyond float32's word error rate, and its number of tokens

_VARIABLE = "OPFORGE_BENCH_SPEECH"
_DEBIANS_FOLDER = "/usr/share/pocketsphinx/test/data/librivox"
ABSENT = (
    "speech for Whisper (install Debian's pocketsphinx-testdata,"
    f" or set {_VARIABLE} to a folder of 16 kHz WAV files in English)"
)


def recordings() -> list[Path]:
    return sorted(Path(os.environ.get(_VARIABLE, _DEBIANS_FOLDER)).glob("*.wav"))[:_MOST_RECORDINGS]


def _samples(path: Path) -> Any:
    with wave.open(str(path)) as file:
        form = file.getframerate(), file.getnchannels(), file.getsampwidth()
        if form != (_RATE, 1, 2) or not 0 < file.getnframes() <= _LONGEST_SECONDS * _RATE:
            raise ValueError(f"{path} must be 16-bit mono at 16 kHz, and last at most 30 seconds")
        frames = bytearray(file.readframes(file.getnframes()))
    return (torch.frombuffer(frames, dtype=torch.int16) / 2**15).numpy()


def transcripts(paths: list[Path]) -> list[str] | None:
    """Returns what is said in each recording, if the folder tells that for all of them."""
    listing = paths[0].with_name("transcription")
    lines = re.findall(r"<s>(.*)</s> \((.*)\)", listing.read_text() if listing.exists() else "")
    said = {stem: text for text, stem in lines}
    return [said[path.stem] for path in paths] if all(path.stem in said for path in paths) else None


def _in_transformers(model: Any, features: Tensor, beams: int) -> Tensor:
    # CTranslate2 also stops once it has as many whole transcripts as beams.
    search = {"num_beams": beams, "early_stopping": True} if beams > 1 else {}
    return model.generate(features, language="en", task="transcribe", **search)


def _transcribed(model: Any, features: Any, beams: int) -> list[list[int]]:
    from ctranslate2 import StorageView

    results = model.generate(
        StorageView.from_array(features), [_PROMPT] * len(features), beam_size=beams
    )
    return [result.sequences_ids[0] for result in results]


def _in_ctranslate(server: Any, features: Tensor, beams: int, padding: int) -> Tensor:
    return words.padded(server(_transcribed, features.numpy(), beams), padding)


def _losses(tokenizer: Any, in_float: Tensor, said: list[str] | None) -> list[Loss]:
    decode = partial(tokenizer.batch_decode, skip_special_tokens=True)
    special = torch.tensor(tokenizer.all_special_ids)

    def error_rate(found: Tensor, expected: Tensor) -> float:
        return words.error_rate(decode(found), said or decode(expected))

    def miscount(found: Tensor, expected: Tensor) -> float:
        own, other = (
            int(torch.isin(rows, special, invert=True).sum()) for rows in (found, expected)
        )
        return abs(own - other) / max(other, 1)

    floats = error_rate(in_float, in_float)
    return [
        Loss(f"word error rate (float32: {floats:.1e})", error_rate, floats + _ERROR_MARGIN),
        Loss("difference from float32's token count", miscount, _ERROR_MARGIN),
    ]


def _contender(name: str, transcribe: Callable[[], Tensor]) -> Contender:
    return Contender(name, partial(seconds_of, transcribe), answer=transcribe, times_itself=True)


def _benchmark(beams: int, paths: list[Path]) -> Benchmark:
    from transformers import AutoProcessor

    processor = AutoProcessor.from_pretrained(_NAME)
    audio = [_samples(path) for path in paths]
    features = processor(
        audio, sampling_rate=_RATE, return_tensors="pt"
    ).input_features.contiguous()
    transcribe = partial(_in_transformers, features=features, beams=beams)
    question = [path.read_bytes() for path in paths], beams
    in_float = checkpoints.float_answer(_NAME, _TASK, question, transcribe)
    peer = ctranslate.Server(_NAME, "Whisper")
    padding = processor.tokenizer.eos_token_id
    return Benchmark(
        _contender("opforge", partial(transcribe, checkpoints.load(_NAME, _TASK, "int8"))),
        [_contender(ctranslate.NAME, partial(_in_ctranslate, peer, features, beams, padding))],
        lambda: in_float,
        losses=_losses(processor.tokenizer, in_float, transcripts(paths)),
    )


def cases() -> Iterator[Case]:
    paths = recordings()
    if pretrained.missing() or not (ctranslate.is_installed() and paths):
        return
    for beams, batch in itertools.product((1, 5), sorted({1, len(paths)})):
        label = f"whisper-small int8, beams {beams}, batch {batch}"
        yield Case("generate-speech", label, partial(_benchmark, beams, paths[:batch]))
