"""Programs from `opforge.load` beside ONNX Runtime and OpenVINO, and the wait for their start."""

import copy
import json
import tempfile
from collections.abc import Callable, Iterator
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim

from .. import freeze, load
from . import exporting, gru, inference, lstm, mobilenet, pretrained, runtimes, starting, vision
from .benchmarks import Benchmark, Case, Contender
from .building import inferring
from .models import DEEP_ERROR
from .recurrent import RecurrentShape

_QUERY_TOKENS = 8, 16, 32, 64, 128

# Each prints its seconds, and then its answer. Its clock starts once torch or NumPy is imported.
_OUR_START = """
import json, sys, time, torch
start = time.perf_counter()
import opforge
tokens = torch.tensor([json.loads(sys.argv[2])])
answer = opforge.load(sys.argv[1])(tokens, torch.ones_like(tokens))
print([time.perf_counter() - start, answer.tolist()])
"""
_PEER_START = """
import json, sys, time, numpy
start = time.perf_counter()
import onnxruntime
tokens = numpy.array([json.loads(sys.argv[2])])
feed = dict(input_ids=tokens, attention_mask=tokens * 0 + 1, token_type_ids=tokens * 0)
answer = onnxruntime.InferenceSession(sys.argv[1]).run(None, feed)[0]
print([time.perf_counter() - start, answer.tolist()])
"""


def _hidden_states(model: Any, tokens: Tensor, mask: Tensor) -> Tensor:
    return model(tokens, attention_mask=mask).last_hidden_state


@cache
def _minilm_program(weights: str | None) -> Any:
    model = pretrained.load(inference.MINILM, "", add_pooling_layer=False)
    part = exporting.Part(freeze(model, weights), _hidden_states)
    tokens = pretrained.text(inference.MINILM, 2, 9)
    sizes = {0: Dim("batch"), 1: Dim("length", max=512)}
    return torch.export.export(part, (tokens, tokens.clone()), dynamic_shapes=((sizes, sizes),))


def _minilm(weights: str | None, length: int) -> Benchmark:
    tokens = pretrained.text(inference.MINILM, 1, length)
    inputs = tokens, torch.ones_like(tokens)
    stock = inferring(_hidden_states, pretrained.load(inference.MINILM, ""), *inputs)
    return Benchmark(
        Contender("opforge", partial(load(_minilm_program(weights)), *inputs)),
        [Contender("stock", stock), *inference.minilm_peers(weights, tokens)],
        stock,
        tolerance=DEEP_ERROR,
        losses=[inference.COSINE] if weights else (),
    )


def _start(has_cache: bool) -> Benchmark:
    tokens = pretrained.text(inference.MINILM, 1, 12)
    folder = tempfile.TemporaryDirectory()  # which lasts as long as `contender` does

    def contender(name: str, program: str, file_name: str, has_cache: bool = True) -> Contender:
        def start() -> Any:
            arguments = Path(folder.name, file_name), json.dumps(tokens[0].tolist())
            return starting.run_program(program, arguments, has_cache)

        return starting.contender(name, start)

    torch.export.save(_minilm_program(None), Path(folder.name, "model.pt2"))
    peers = []
    if not runtimes.missing():
        Path(folder.name, "model.onnx").write_bytes(inference.minilm_files()["fused"])
        peers.append(contender("ONNX Runtime", _PEER_START, "model.onnx"))
    ours = contender("opforge", _OUR_START, "model.pt2", has_cache)
    stock = pretrained.load(inference.MINILM, "")
    expected = inferring(_hidden_states, stock, tokens, torch.ones_like(tokens))
    return Benchmark(ours, peers, expected, tolerance=DEEP_ERROR)


def _recurrent(kind: type[nn.RNNBase], layer: RecurrentShape) -> Benchmark:
    model = layer.make(kind).eval()
    x, h = layer.tensors()
    states = (h, torch.randn_like(h)) if kind is nn.LSTM else (h,)

    def final(model: Any, x: Tensor, *states: Tensor) -> Tensor:
        last = model(x, states)[1][0] if kind is nn.LSTM else model(x, *states)[1]
        return last if layer.layers == 1 else last[-layer.directions :]

    program = load(torch.export.export(model, (x, states if kind is nn.LSTM else h)))
    exact = copy.deepcopy(model).double(), *(tensor.double() for tensor in (x, *states))
    stock = Contender("stock", partial(final, model, x, *states), torch.inference_mode)
    return Benchmark(
        Contender("opforge", partial(final, program, x, *states), torch.inference_mode),
        [stock, *runtimes.contenders(model, x, states)],
        inferring(final, *exact),
    )


def _classifier(name: str) -> nn.Module:
    return exporting.Part(pretrained.load(name, "ImageClassification"), vision.logits)


_CLASSIFIERS: dict[str, Callable[[], nn.Module]] = {
    "ResNet-50": partial(_classifier, "microsoft/resnet-50"),
    "ViT-B/16": partial(_classifier, inference.VIT),
    "MobileNetV3": mobilenet.large,
}


def _image(name: str, weights: str | None) -> Benchmark:
    """Builds the classification of one image. The peers stay in float32."""
    model = _CLASSIFIERS[name]().eval()
    image = vision.photographs(1)
    program = load(torch.export.export(freeze(copy.deepcopy(model), weights), (image,)))
    stock = Contender("stock", inferring(model, image))
    return Benchmark(
        Contender("opforge", partial(program, image)),
        [stock, *exporting.on_runtimes(model, [image], is_transformer="ViT" in name)],
        stock.run,
        tolerance=DEEP_ERROR,
        losses=vision.LOSSES if weights else (),
    )


def cases() -> Iterator[Case]:
    for kind, models in (nn.GRU, gru.MODELS), (nn.LSTM, lstm.MODELS):
        for name, layer in models.items():
            yield Case(
                f"loaded-{kind.__name__}", f"{layer} ({name})", partial(_recurrent, kind, layer)
            )
    if pretrained.missing():
        return
    for has_cache, state in (True, "warm"), (False, "empty"):
        yield Case("loaded-start", f"MiniLM, {state} kernel cache", partial(_start, has_cache))
    for suffix, weights in ("", None), ("-int8", "int8"):
        for length in _QUERY_TOKENS:
            yield Case(f"loaded-MiniLM{suffix}", f"1x{length}", partial(_minilm, weights, length))
        for name in _CLASSIFIERS if find_spec("skimage") else ():
            yield Case(f"loaded-image{suffix}", name, partial(_image, name, weights))
