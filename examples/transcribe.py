"""Transcribes a WAV file of any length and rate, with Whisper in int8."""

import argparse
import time

import soundfile
import torch
from scipy.signal import resample_poly
from transformers import AutoModelForSpeechSeq2Seq, AutoProcessor

from opforge.hf import OpforgeConfig


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=argparse.FileType("rb"))
    parser.add_argument("--model", default="openai/whisper-small")
    parser.add_argument("--language", help="such as en; by default, Whisper detects it")
    parser.add_argument("--beams", type=int, default=1)
    options = parser.parse_args()

    channels, file_rate = soundfile.read(options.file, dtype="float32", always_2d=True)
    processor = AutoProcessor.from_pretrained(options.model)
    model = AutoModelForSpeechSeq2Seq.from_pretrained(
        options.model, dtype=torch.float32, quantization_config=OpforgeConfig("int8")
    )

    start = time.perf_counter()
    rate = processor.feature_extractor.sampling_rate
    samples = resample_poly(channels.mean(axis=1), rate, file_rate)
    inputs = processor(
        samples,
        sampling_rate=rate,
        truncation=False,
        return_attention_mask=True,
        return_tensors="pt",
    )
    # Whisper hears 30 seconds at a time, and its timestamps tell where to go on from.
    tokens = model.generate(
        **inputs, language=options.language, num_beams=options.beams, return_timestamps=True
    )
    print(processor.decode(tokens[0], skip_special_tokens=True).strip())
    print(f"[{len(samples) / rate:.1f} s of sound in {time.perf_counter() - start:.1f} s]")


if __name__ == "__main__":
    main()
