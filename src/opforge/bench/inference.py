"""Frozen and quantised models beside the runtimes that people leave PyTorch for."""

import copy
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import freeze
from ..aten import accelerate
from ..testing.tolerance import relative_error
from . import llama, pretrained, runtimes
from .benchmarks import Benchmark, Case, Contender, Loss
from .building import label

_MINILM, _MINILM_ONNX = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
_SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
_PROMPT_TOKENS, _SHORT_PROMPT, _NEW_TOKENS, _SCORED_TOKENS = 128, 8, 64, 384
_UNCACHED_BYTES = 600 << 20  # of weights, which no cache holds


def _cosine_loss(found: Tensor, expected: Tensor) -> float:
    return 1 - float(F.cosine_similarity(found.mean(1), expected.mean(1)).min())


def _divergence(found: Tensor, expected: Tensor) -> float:
    logarithms = found.log_softmax(-1), expected.log_softmax(-1)
    return float(F.kl_div(*logarithms, reduction="batchmean", log_target=True))


_ERROR, _COSINE = (
    Loss("relative error", relative_error, 0.2),
    Loss("1 - worst cosine", _cosine_loss, 0.1),
)
_DIVERGENCE = Loss("KL divergence", _divergence, 1.5)


def _text(name: str, batch: int, length: int) -> Tensor:
    """Tokens of real English: a page of Python's own reference."""
    import transformers

    words = " ".join(topics["types"].split())
    tokens = transformers.AutoTokenizer.from_pretrained(name)(words, return_tensors="pt").input_ids
    return tokens[0, : batch * length].view(batch, length)


def _inferring(function: Callable[..., Any], *args: Any) -> Callable[[], Any]:
    return torch.inference_mode()(partial(function, *args))


def _layers(weights: str, rows: int, depth: int, columns: int) -> Benchmark:
    """With a few rows it runs enough copies of the layer for their weights to come from memory."""
    stock, x = nn.Linear(depth, columns), torch.randn(rows, depth)
    ours = freeze(copy.deepcopy(stock), weights)
    size = sum(each.nbytes for each in ours.state_dict().values())
    count = _UNCACHED_BYTES // size if rows <= 8 else 1

    def contender(name: str, layer: nn.Module, copies: int) -> Contender:
        layers = [copy.deepcopy(layer) for _ in range(copies)]
        return Contender(
            name, _inferring(lambda: [each(x) for each in layers].pop()), share=1 / copies
        )

    fewer = max(count // 4, 1)
    peers = [contender("eager", stock, fewer), contender("our float32", freeze(stock), fewer)]
    ours_alone = contender("opforge", ours, count)
    if count == 1:
        return Benchmark(
            ours_alone, peers, _inferring(stock, x), flops=2 * rows * depth * columns, loss=_ERROR
        )
    peers = [replace(each, share=each.share * count) for each in peers]
    return Benchmark(
        replace(ours_alone, share=1),
        peers,
        _inferring(stock, x),
        read_bytes=count * size,
        loss=_ERROR,
    )


@cache
def _minilm_files() -> dict[str, bytes]:
    """The published graph, and what ONNX Runtime's own tools make of it at their best settings."""
    from huggingface_hub import hf_hub_download
    from onnx import TensorProto
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model

    with tempfile.TemporaryDirectory() as folder:
        paths = {name: Path(folder, name) for name in ("fused", "int8")}
        paths["plain"] = Path(hf_hub_download(_MINILM_ONNX, "onnx/model.onnx"))
        optimize_model(str(paths["plain"]), "bert", opt_level=0).save_model_to_file(
            str(paths["fused"])
        )
        options = {"DefaultTensorType": TensorProto.FLOAT}
        quantize_dynamic(
            paths["fused"],
            paths["int8"],
            per_channel=True,
            reduce_range=True,
            extra_options=options,
        )
        return {name: path.read_bytes() for name, path in paths.items()}


def _minilm_peers(weights: str | None, tokens: Tensor) -> list[Contender]:
    if runtimes.missing():
        return []
    inputs = {
        "input_ids": tokens,
        "attention_mask": torch.ones_like(tokens),
        "token_type_ids": torch.zeros_like(tokens),
    }
    feed, files = {name: each.numpy() for name, each in inputs.items()}, _minilm_files()
    settings = feed, torch.get_num_threads(), "last_hidden_state"
    if weights:
        return [
            replace(each, name="ORT int8")
            for each in runtimes.on_onnxruntime(files["int8"], *settings)
        ]
    return [
        *runtimes.on_onnxruntime(files["fused"], *settings),
        *runtimes.on_openvino(files["plain"], *settings),
    ]


def _minilm(weights: str | None, batch: int, length: int) -> Benchmark:
    stock, tokens = pretrained.load(_MINILM, "").eval(), _text(_MINILM, batch, length)
    frozen, mask = freeze(copy.deepcopy(stock), weights), torch.ones_like(tokens)

    def embed(model: Any) -> Tensor:
        return model(tokens, attention_mask=mask).last_hidden_state

    peers = [Contender("stock", _inferring(embed, stock)), *_minilm_peers(weights, tokens)]
    ours = Contender("opforge", _inferring(embed, frozen), accelerate)
    return Benchmark(ours, peers, _inferring(embed, stock), loss=_COSINE)


def _smollm(weights: str, is_prompt: bool) -> Benchmark:
    stock, text = pretrained.load(_SMOLLM, "CausalLM").eval(), _text(_SMOLLM, 1, _SCORED_TOKENS)
    prompt = text[:, : _PROMPT_TOKENS if is_prompt else _SHORT_PROMPT]
    lengths = {"min_new_tokens": _NEW_TOKENS, "max_new_tokens": _NEW_TOKENS}

    def work(model: Any) -> Any:
        if is_prompt:
            return model(prompt, logits_to_keep=1).logits
        return model.generate(
            prompt, attention_mask=torch.ones_like(prompt), do_sample=False, **lengths
        )

    def contender(name: str, model: Any, **options: Any) -> Contender:
        answer = _inferring(lambda: model(text).logits[0])
        return Contender(name, _inferring(work, model), answer=answer, **options)

    peers, kind, tokens = [contender("stock", stock)], f"Q{weights[-1]}_0", prompt[0].tolist()
    for flash_attention in (False, True) if llama.is_installed() else ():
        peer = llama.Llama(stock, kind, flash_attention)
        run = (
            partial(peer.logits, tokens)
            if is_prompt
            else partial(peer.generate, tokens, _NEW_TOKENS)
        )
        peers.append(
            Contender(
                f"llama.cpp {kind}",
                run,
                answer=partial(peer.logits, text[0].tolist(), rows=_SCORED_TOKENS),
            )
        )
    ours = contender("opforge", freeze(copy.deepcopy(stock), weights), context=accelerate)
    return Benchmark(ours, peers, _inferring(lambda: stock(text).logits[0]), loss=_DIVERGENCE)


def cases() -> Iterator[Case]:
    for weights in "int8", "int4":
        for shape in (1, 576, 49152), (1, 4096, 4096), (4, 2048, 8192), (8, 2048, 8192):
            yield Case(f"streamed-{weights}", label(shape), partial(_layers, weights, *shape))
        for shape in (16, 384, 1536), (128, 576, 1536), (333, 517, 1001), (2048, 1536, 384):
            yield Case(f"linear-{weights}", label(shape), partial(_layers, weights, *shape))
    if pretrained.missing():
        return
    for size in (1, 16), (16, 128):
        yield Case("eager-MiniLM-int8", label(size), partial(_minilm, "int8", *size))
    for weights in "int8", "int4":
        for name, is_prompt in (
            (f"prompt of {_PROMPT_TOKENS}", True),
            (f"generate {_NEW_TOKENS}", False),
        ):
            yield Case(f"eager-SmolLM2-{weights}", name, partial(_smollm, weights, is_prompt))
