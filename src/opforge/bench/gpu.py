"""The Triton kernels beside eager PyTorch, Inductor, cuDNN and Liger-Kernel."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import functional, nn, ops
from .benchmarks import Benchmark, Case, Contender
from .building import Shape, beside_eager, compiled, label
from .recurrent import RecurrentShape

Function = Callable[..., Tensor]
_SAMPLED = 1 << 20  # elements of a result that are checked, since that is done on the CPU

_TF32 = "cuDNN, TF32"


class ShapeSet(NamedTuple):
    attention: Sequence[Shape]
    norms: Sequence[Shape]
    logits: Sequence[Shape]
    products: Sequence[Shape]
    layers: Sequence[RecurrentShape]


# Row kernels get about 2^27 elements: far more than L2 holds, and more time than Python takes.
_SIZES = ShapeSet(
    attention=((512, 12, 128, 128), (32, 16, 512, 512), (2, 16, 2048, 2048), (1024, 16, 77, 77)),
    norms=((131072, 768), (32768, 4096), (16384, 8192), (8192, 16384)),
    logits=((131072, 1000), (4096, 32000), (2048, 50257), (1024, 128256), (64, 21, 256, 256)),
    products=((8192, 768, 3072), (16, 4096, 4096)),
    layers=[
        RecurrentShape(256, batch, hidden, hidden, directions=directions)
        for hidden in (64, 128, 256, 512, 1024)
        for batch, directions in ((1, 1), (16, 1), (64, 1), (32, 2))
    ],
)


def _random(device: str, dtype: torch.dtype, *shapes: Shape) -> list[Tensor]:
    return [torch.randn(shape, device=device, dtype=dtype) for shape in shapes]


def _pass(part: str, run: Callable[[], Tensor], leaves: Sequence[Tensor], grad: Tensor) -> Any:
    """Returns what to time for the "forward" pass, the "backward" one, or "training" (both)."""
    if part == "forward":
        return lambda: [run()]
    if part == "training":
        return lambda: torch.autograd.grad(run(), leaves, grad)
    torch.manual_seed(0)
    return partial(torch.autograd.grad, run(), leaves, grad, retain_graph=True)


def _sampled(run: Callable[[], Sequence[Tensor]]) -> list[Tensor]:
    torch.manual_seed(0)
    return [result.detach().flatten()[:: result.numel() // _SAMPLED | 1] for result in run()]


def _timing(part: str, whole: Contender, leaves: Sequence[Tensor], grad: Tensor) -> Contender:
    """Returns a contender for one part, from `whole`, which runs the forward pass."""
    run = _pass(part, whole.run, leaves, grad)
    return replace(whole, run=run, answer=partial(_sampled, run))


def _liger(module: str, name: str, *arguments: Any) -> list[Contender]:
    if find_spec("liger_kernel") is None or not arguments[0].is_cuda:
        return []
    function = getattr(import_module(f"liger_kernel.ops.{module}"), name)
    return [Contender("Liger", partial(function.apply, *arguments))]


def _rows(
    part: str,
    ours: Function,
    stock: Function,
    leaves: Sequence[Tensor],
    traffic: tuple[float, float],
    others: Sequence[Contender] = (),
    exact: Function | None = None,
) -> Benchmark:
    """Builds a case of a row kernel.

    `traffic` is how many tensors like the first leaf must move, forward and backward.
    `exact` is our formula, where stock's is another.
    """
    x = leaves[0]
    alike = exact is None
    for leaf in leaves:
        leaf.requires_grad_()
    grad = torch.randn_like(stock(*leaves))
    contenders = [
        Contender("opforge", partial(ours, *leaves)),
        Contender("eager", partial(stock, *leaves), answers_alike=alike),
        *compiled(stock, *leaves, answers_alike=alike),
        *others,
    ]

    def expected() -> list[Tensor]:
        wide = [leaf.detach().double().requires_grad_() for leaf in leaves]
        return _sampled(_pass(part, partial(exact or stock, *wide), wide, grad.double()))

    mine, *peers = (_timing(part, whole, leaves, grad) for whole in contenders)
    moved = int(traffic[part == "backward"] * x.nbytes)
    return Benchmark(mine, peers, expected, x.dtype, moved_bytes=moved, device=x.device.type)


def _fused(part: str, device: str, dtype: torch.dtype, shape: Shape) -> Benchmark:
    scores, bias = _random(device, dtype, shape, (shape[0], 1, 1, shape[-1]))

    def ours(scores: Tensor) -> Tensor:
        return functional.add_softmax_dropout(scores, bias, scale=0.125, p=0.1)

    def probabilities(scores: Tensor) -> Tensor:
        return torch.add(bias, scores, alpha=0.125).softmax(-1)

    def exact(wide: Tensor) -> Tensor:
        torch.manual_seed(0)
        kept = functional.add_softmax_dropout(torch.zeros_like(scores), p=0.1) != 0
        return probabilities(wide) * kept / 0.9

    moved = 3 + 1 / (8 * dtype.itemsize)  # and a bit for each element
    return _rows(
        part, ours, lambda x: F.dropout(probabilities(x), 0.1), [scores], (moved, moved), (), exact
    )


def _softmax(
    name: str, dim: int, part: str, device: str, dtype: torch.dtype, shape: Shape
) -> Benchmark:
    (x,) = _random(device, dtype, shape)
    ours, stock = getattr(functional, name), getattr(F, name)
    liger = _liger("softmax", "LigerSoftmaxFunction", x) if name == "softmax" else []
    return _rows(part, lambda x: ours(x, dim), lambda x: stock(x, dim), [x], (2, 3), liger)


def _layer_norm(part: str, device: str, dtype: torch.dtype, shape: Shape) -> Benchmark:
    def using(layer_norm: Function) -> Function:
        return lambda x, weight, bias: layer_norm(x, shape[-1:], weight, bias, 1e-5)

    leaves = _random(device, dtype, shape, shape[-1:], shape[-1:])
    liger = _liger("layer_norm", "LigerLayerNormFunction", *leaves, 1e-5)
    return _rows(part, using(functional.layer_norm), using(F.layer_norm), leaves, (2, 3), liger)


def _masked_softmax(part: str, device: str, dtype: torch.dtype, shape: Shape) -> Benchmark:
    (scores,) = _random(device, dtype, shape)
    mask = torch.rand(shape[0], 1, 1, shape[-1], device=device) < 0.2

    def stock(scores: Tensor) -> Tensor:
        return (scores * 0.125).masked_fill(mask, -10000.0).softmax(-1)

    ours = partial(ops.npu_scaled_masked_softmax, mask=mask, scale=0.125)
    return _rows(part, ours, stock, [scores], (2, 3))


def _rms_norm(part: str, device: str, dtype: torch.dtype, shape: Shape) -> Benchmark:
    def stock(x: Tensor, weight: Tensor) -> Tensor:
        return F.rms_norm(x, shape[-1:], weight, 1e-6)

    leaves = _random(device, dtype, shape, shape[-1:])
    liger = _liger("rms_norm", "LigerRMSNormFunction", *leaves, 1e-6, 0.0, "gemma", False)
    return _rows(part, lambda *inputs: ops.npu_rms_norm(*inputs)[0], stock, leaves, (2, 3), liger)


def _cross_entropy(part: str, device: str, dtype: torch.dtype, shape: Shape) -> Benchmark:
    (logits,) = _random(device, dtype, shape)
    target = torch.randint(shape[1], shape[:1], device=device)

    def ours(logits: Tensor) -> Tensor:
        return ops.npu_cross_entropy_loss(logits, target, None, "none")[0]

    stock = partial(F.cross_entropy, target=target, reduction="none")
    return _rows(part, ours, lambda logits: stock(logits), [logits], (2, 2))


def _linear(device: str, dtype: torch.dtype, shape: Shape) -> Benchmark:
    rows, depth, columns = shape
    inputs = _random(device, dtype, (rows, depth), (columns, depth), (columns,))
    return beside_eager(functional.linear, F.linear, *inputs, device=device)


def _gru(part: str, device: str, dtype: torch.dtype, layer: RecurrentShape) -> Benchmark:
    """Builds a GRU beside cuDNN, which PyTorch does not call in bfloat16.

    In float32, cuDNN runs as users get it, in TF32, and also held to float32 as we are.
    """
    stock, ours = (layer.make(kind).to(device, dtype) for kind in (torch.nn.GRU, nn.GRU))
    ours.load_state_dict(stock.state_dict())
    sizes = layer.inputs, layer.directions * layer.hidden
    x, grad = _random(device, dtype, *[(layer.steps, layer.batch, size) for size in sizes])

    def contender(name: str, model: Any, x: Tensor = x, grad: Tensor = grad) -> Contender:
        x = x.detach().requires_grad_(part == "training")
        model.requires_grad_(part == "training").train(part == "training")
        flags = partial(torch.backends.cudnn.flags, enabled=True, allow_tf32=name == _TF32)
        whole = Contender(name, lambda: model(x)[0], flags, answers_alike=name != _TF32)
        return _timing(part, whole, [x, *model.parameters()], grad)

    def expected() -> list[Tensor]:
        wide = contender("exact", copy.deepcopy(stock).double(), x.double(), grad.double())
        with wide.context():
            return _sampled(wide.run)

    peers = [contender(name, stock) for name in ("cuDNN", *[_TF32] * (dtype is torch.float32))]
    return Benchmark(contender("opforge", ours), peers, expected, dtype, device=device)


def cases(device: str = "cuda", sizes: ShapeSet = _SIZES) -> Iterator[Case]:
    rows: list[tuple[str, Callable[..., Benchmark], Sequence[Shape]]] = [
        ("add-softmax-dropout", _fused, sizes.attention),
        ("softmax", partial(_softmax, "softmax", -1), sizes.attention),
        ("masked-softmax", _masked_softmax, sizes.attention),
        ("layer-norm", _layer_norm, sizes.norms),
        ("rms-norm", _rms_norm, sizes.norms),
        ("log-softmax", partial(_softmax, "log_softmax", 1), sizes.logits),
        ("cross-entropy", _cross_entropy, [shape for shape in sizes.logits if len(shape) == 2]),
    ]
    groups: list[tuple[str, Callable[..., Benchmark], Sequence[Any], torch.dtype]] = [
        (name + suffix, partial(build, part), shapes, torch.bfloat16)
        for name, build, shapes in rows
        for suffix, part in (("", "forward"), ("-backward", "backward"))
    ]
    groups += [
        ("linear", _linear, sizes.products, torch.bfloat16),
        ("gru-inference", partial(_gru, "forward"), sizes.layers, torch.float16),
        ("gru-training", partial(_gru, "training"), sizes.layers, torch.float16),
    ]
    for name, build, shapes, half in groups:
        for dtype in half, torch.float32:
            group = f"{name}-{str(dtype).removeprefix('torch.')}"
            for shape in shapes:
                text = str(shape) if isinstance(shape, RecurrentShape) else label(shape)
                yield Case(group, text, partial(build, device, dtype, shape))
