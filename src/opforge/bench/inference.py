"""Encoders of text, images and speech, beside the runtimes that people leave PyTorch for."""

import copy
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import freeze
from ..aten import accelerate
from . import exporting, pretrained, runtimes
from .benchmarks import Benchmark, Case, Contender, Loss
from .building import inferring, label, through_backend
from .models import DEEP_ERROR

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
_MINILM_ONNX = "Xenova/all-MiniLM-L6-v2"
VIT = "google/vit-base-patch16-224"
_WHISPER = "openai/whisper-tiny"
_TRANSCRIBED_TOKENS = 40


def _cosine_loss(found: Tensor, expected: Tensor) -> float:
    return 1 - float(F.cosine_similarity(found.double().mean(1), expected.double().mean(1)).min())


COSINE = Loss("1 - worst cosine", _cosine_loss, 0.1)


@cache
def minilm_files() -> dict[str, bytes]:
    """Returns the published graph, and the best that ONNX Runtime's own tools make of it."""
    from huggingface_hub import hf_hub_download
    from onnx import TensorProto
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model

    with tempfile.TemporaryDirectory() as folder:
        paths = {name: Path(folder, name) for name in ("fused", "int8")}
        paths["plain"] = Path(hf_hub_download(_MINILM_ONNX, "onnx/model.onnx"))
        fused = optimize_model(str(paths["plain"]), "bert", opt_level=0)
        fused.save_model_to_file(str(paths["fused"]))
        options = {"DefaultTensorType": TensorProto.FLOAT}
        quantize_dynamic(
            paths["fused"],
            paths["int8"],
            per_channel=True,
            reduce_range=True,
            extra_options=options,
        )
        return {name: path.read_bytes() for name, path in paths.items()}


def minilm_peers(weights: str | None, tokens: Tensor) -> list[Contender]:
    if runtimes.missing():
        return []
    inputs = {
        "input_ids": tokens,
        "attention_mask": torch.ones_like(tokens),
        "token_type_ids": torch.zeros_like(tokens),
    }
    feed = {name: tensor.numpy() for name, tensor in inputs.items()}
    files = minilm_files()
    settings = feed, torch.get_num_threads(), "last_hidden_state"
    if weights:
        return [
            replace(peer, name="ORT int8")
            for peer in runtimes.on_onnxruntime(files["int8"], *settings)
        ]
    return [
        *runtimes.on_onnxruntime(files["fused"], *settings),
        *runtimes.on_openvino(files["plain"], *settings),
    ]


def _minilm(weights: str | None, is_compiled: bool, batch: int, length: int) -> Benchmark:
    stock = pretrained.load(MINILM, "").eval()
    frozen = freeze(copy.deepcopy(stock), weights)
    tokens = pretrained.text(MINILM, batch, length)
    mask = torch.ones_like(tokens)

    def embed(model: Any) -> Tensor:
        return model(tokens, attention_mask=mask).last_hidden_state

    peers = [Contender("stock", inferring(embed, stock)), *minilm_peers(weights, tokens)]
    if is_compiled:
        ours = Contender("opforge", inferring(embed, through_backend(frozen)))
    else:
        ours = Contender("opforge", inferring(embed, frozen), accelerate)
    return Benchmark(
        ours,
        peers,
        inferring(embed, stock),
        tolerance=DEEP_ERROR,
        losses=[COSINE] if weights else (),
    )


def _beside_exported(
    stock: nn.Module, function: Callable[..., Tensor], *tensors: Tensor
) -> Benchmark:
    part = exporting.Part(stock, function).eval()
    ours = Contender("opforge", inferring(through_backend(freeze(copy.deepcopy(part))), *tensors))
    peers = [
        Contender("stock", inferring(part, *tensors)),
        *exporting.on_runtimes(part, tensors, is_transformer=True),
    ]
    return Benchmark(ours, peers, inferring(part, *tensors), tolerance=DEEP_ERROR)


def _vit() -> Benchmark:
    stock = pretrained.load(VIT, "ImageClassification")
    return _beside_exported(stock, lambda model, x: model(x).logits, torch.randn(1, 3, 224, 224))


def _whisper_encoder() -> Benchmark:
    stock = pretrained.load(_WHISPER, "SpeechSeq2Seq").model.encoder
    return _beside_exported(
        stock, lambda model, x: model(x).last_hidden_state, torch.randn(1, 80, 3000)
    )


def _whisper_step() -> Benchmark:
    """Builds one token's step, from the cached keys and values of the audio and the text."""
    from transformers import DynamicCache, EncoderDecoderCache

    stock = pretrained.load(_WHISPER, "SpeechSeq2Seq")
    layers = stock.config.decoder_layers
    audio = torch.randn(1, 1500, stock.config.d_model)

    def step(model: Any, token: Tensor, audio: Tensor, *past: Tensor) -> Tensor:
        cache = EncoderDecoderCache(DynamicCache(), DynamicCache())
        for at, own in enumerate((cache.self_attention_cache, cache.cross_attention_cache)):
            for layer in range(layers):
                keys, values = past[2 * (at * layers + layer) :][:2]
                own.update(keys[:, :, :0], values[:, :, :0], layer)
                own.layers[layer].keys, own.layers[layer].values = keys, values
                cache.is_updated[layer] = True
        found = model.model.decoder(token, encoder_hidden_states=audio, past_key_values=cache)
        return model.proj_out(found.last_hidden_state)

    past = [torch.randn(1, 6, length, 64) for length in (20, 1500) for _ in range(2 * layers)]
    return _beside_exported(stock, step, torch.tensor([[50258]]), audio, *past)


def _transcription() -> Benchmark:
    """Builds a transcription of noise, which is made to go on for a fixed number of tokens."""
    stock = pretrained.load(_WHISPER, "SpeechSeq2Seq").eval()
    sound = torch.randn(1, 80, 3000)
    ours = freeze(copy.deepcopy(stock))
    ours.forward = through_backend(ours.forward)
    ours.model.encoder.forward = torch.compile(ours.model.encoder.forward, backend="opforge")

    def transcribe(model: Any) -> Tensor:
        lengths = {"min_new_tokens": _TRANSCRIBED_TOKENS, "max_new_tokens": _TRANSCRIBED_TOKENS}
        return model.generate(sound, language="en", **lengths).float()

    expected = inferring(transcribe, stock)
    return Benchmark(
        Contender("opforge", inferring(transcribe, ours)), [Contender("stock", expected)], expected
    )


def cases() -> Iterator[Case]:
    if pretrained.missing():
        return
    yield Case("eager-MiniLM-int8", "16x128", partial(_minilm, "int8", False, 16, 128))
    for suffix, weights in ("", None), ("-int8", "int8"):
        for size in (1, 16), (1, 50), (1, 128), (16, 128):
            yield Case(
                f"compiled-MiniLM{suffix}", label(size), partial(_minilm, weights, True, *size)
            )
    yield Case("compiled-ViT", "B/16, one image", _vit)
    yield Case("compiled-whisper", "encoder", _whisper_encoder)
    yield Case("compiled-whisper", "one token", _whisper_step)
    yield Case("compiled-transcription", f"{_TRANSCRIBED_TOKENS} tokens", _transcription)
