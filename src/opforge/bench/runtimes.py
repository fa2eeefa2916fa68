"""ONNX Runtime and OpenVINO, where they are installed, and a GRU or an LSTM for them."""

import io
from collections.abc import Iterator, Sequence
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from .benchmarks import Contender

# For each kind: where ONNX's gates are among torch's, the states, and the attributes.
_KINDS: dict[str, tuple[list[int], str, dict[str, Any]]] = {
    "GRU": ([1, 0, 2], "h", {"linear_before_reset": 1}),
    "LSTM": ([0, 3, 1, 2], "hc", {}),
}


def missing() -> list[str]:
    return [
        name
        for name in ("onnx", "onnxruntime", "onnxscript", "openvino")
        if find_spec(name) is None
    ]


def _onnx_model(rnn: torch.nn.RNNBase, x: Tensor) -> bytes:
    """Returns a graph of static shapes and constant weights, which reshapes only between layers."""
    from onnx import TensorProto, helper, numpy_helper

    directions = 1 + rnn.bidirectional
    hidden = rnn.hidden_size
    order, states, attributes = _KINDS[rnn.mode]
    nodes = []
    constants = []
    inputs: list[Any] = []
    outputs: list[Any] = []

    def declare(values: list[Any], name: str, *shape: int) -> str:
        values.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, shape))
        return name

    def constant(name: str, tensor: Tensor) -> str:
        constants.append(numpy_helper.from_array(tensor.detach().numpy(), name))
        return name

    def reordered(rows: Tensor) -> Tensor:
        return rows.unflatten(0, (len(order), -1))[order].flatten(0, 1)

    steps, batch, _ = x.shape
    current = declare(inputs, "x", *x.shape)
    for layer in range(rnn.num_layers):
        if layer:
            shape = constant(f"shape{layer}", torch.tensor([steps, batch, -1]))
            if directions > 1:
                axes = [0, 2, 1, 3]
                nodes.append(helper.make_node("Transpose", [current], [f"t{layer}"], perm=axes))
                current = f"t{layer}"
            nodes.append(helper.make_node("Reshape", [current, shape], [f"x{layer}"]))
            current = f"x{layer}"
        own = rnn.all_weights[layer * directions : (layer + 1) * directions]
        w, r, *biases = (
            torch.stack([reordered(weights[at]) for weights in own]) for at in range(4)
        )
        names = [
            constant(f"{name}{layer}", tensor)
            for name, tensor in (("w", w), ("r", r), ("b", torch.cat(biases, 1)))
        ]
        initials, finals = (
            [declare(values, f"{kind}{name}{layer}", directions, batch, hidden) for name in states]
            for values, kind in ((inputs, ""), (outputs, "final_"))
        )
        nodes.append(
            helper.make_node(
                rnn.mode,
                [current, *names, "", *initials],
                [f"y{layer}", *finals],
                hidden_size=hidden,
                direction="bidirectional" if rnn.bidirectional else "forward",
                **attributes,
            )
        )
        current = f"y{layer}"
    declare(outputs, current, steps, directions, batch, hidden)
    graph = helper.make_graph(nodes, rnn.mode, inputs, outputs, constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 14)], ir_version=8)
    return model.SerializeToString()


def on_onnxruntime(
    model: bytes, feed: dict[str, Any], threads: int, final: str
) -> Iterator[Contender]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    yield Contender("ONNX Runtime", lambda: session.run(names, feed)[names.index(final)])

    # The same with inputs and outputs bound once, which saves allocating and converting them.
    binding = session.io_binding()
    results = dict(zip(names, session.run(names, feed), strict=True))
    for name, array in feed.items():
        binding.bind_cpu_input(name, array)
    for name, array in results.items():
        array.fill(0)
        binding.bind_output(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)
    yield Contender("ONNX Runtime", lambda: session.run_with_iobinding(binding) or results[final])


def on_openvino(
    model: bytes, feed: dict[str, Any], threads: int, final: str
) -> Iterator[Contender]:
    import openvino

    core = openvino.Core()
    settings = {
        "INFERENCE_PRECISION_HINT": "f32",
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        "ENABLE_CPU_PINNING": False,  # it would pin the calling thread for every later contender
    }
    compiled = core.compile_model(core.read_model(io.BytesIO(model)), "CPU", settings)
    request = compiled.create_infer_request()
    request.infer(feed)  # later calls reuse these inputs, without a copy
    infer = partial(request.infer, share_outputs=True)
    result = request.get_tensor(final).data
    yield Contender("OpenVINO", lambda: (infer(), result)[1])


def contenders(rnn: torch.nn.RNNBase, x: Tensor, states: Sequence[Tensor]) -> list[Contender]:
    """Returns contenders for the last layer's final h. One thread may be faster, and runs too."""
    absent = missing()
    if "onnx" in absent:
        return []
    feed = {
        f"{name}{layer}": part.numpy()
        for name, state in zip("hc", states, strict=False)
        for layer, part in enumerate(state.chunk(rnn.num_layers))
    }
    model = _onnx_model(rnn, x)
    return [
        contender
        for name, runtime in (("onnxruntime", on_onnxruntime), ("openvino", on_openvino))
        if name not in absent
        for threads in {1, torch.get_num_threads()}
        for contender in runtime(
            model, feed | {"x": x.numpy()}, threads, f"final_h{rnn.num_layers - 1}"
        )
    ]
