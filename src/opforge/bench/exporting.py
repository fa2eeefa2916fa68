"""A model on ONNX Runtime and OpenVINO, by way of PyTorch's own exporter."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from . import runtimes
from .benchmarks import Contender


class Part(nn.Module):
    """A function of a model and some tensors, as a module that can be exported."""

    def __init__(self, model: nn.Module, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.model = model
        self.function = function

    def forward(self, *tensors: Tensor) -> Tensor:
        return self.function(self.model, *tensors)


def on_runtimes(
    part: nn.Module, tensors: Sequence[Tensor], is_transformer: bool = False
) -> Iterator[Contender]:
    """Yields the runtimes' contenders for a part, which is exported with static shapes.

    A transformer also goes through ONNX Runtime's optimiser for transformers.
    """
    if runtimes.missing():
        return
    from onnxruntime.transformers.optimizer import optimize_model

    program: Any = torch.onnx.export(part, tuple(tensors), verbose=False, output_names=["result"])
    plain = program.model_proto
    feed = {
        port.name: tensor.numpy() for port, tensor in zip(plain.graph.input, tensors, strict=True)
    }
    settings = feed, torch.get_num_threads(), "result"
    yield from runtimes.on_onnxruntime(plain.SerializeToString(), *settings)
    yield from runtimes.on_openvino(plain.SerializeToString(), *settings)
    if is_transformer:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "model.onnx")
            path.write_bytes(plain.SerializeToString())
            fused = optimize_model(str(path), "vit", opt_level=0).model
        feed = {port.name: feed[port.name] for port in fused.graph.input}
        yield from runtimes.on_onnxruntime(fused.SerializeToString(), feed, *settings[1:])
