"""Each operator beside eager PyTorch, at the sizes of BERT-base and of a few other models."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import functional, ops
from ...overrides import accelerate
from .races import Case, Contender, Race

aten = torch.ops.aten
Shape = tuple[int, ...]


def _race(
    ours: Callable[..., Any], eager: Callable[..., Any], *inputs: Tensor, **options: Any
) -> Race:
    """The expected answer is eager's in float64."""
    peers = [Contender("eager", partial(eager, *inputs)), *options.pop("peers", ())]
    exact = [each.double() if each.is_floating_point() else each for each in inputs]
    mine = Contender("opforge", partial(ours, *inputs))
    return Race(mine, peers, partial(eager, *exact), inputs[0].dtype, **options)


def _random(*shapes: Shape, dtype: torch.dtype = torch.float32) -> list[Tensor]:
    return [torch.randn(shape).to(dtype) for shape in shapes]


def _fused_forward(shape: Shape) -> Race:
    """Masks differ, so the probabilities are what is compared."""

    def eager(scores: Tensor, bias: Tensor) -> Tensor:
        probabilities = torch.add(bias, scores, alpha=0.125).softmax(-1)
        F.dropout(probabilities, 0.1)
        return probabilities

    def ours(scores: Tensor, bias: Tensor) -> Tensor:
        return ops.npu_dropout_with_add_softmax(scores, bias, 0.125, 0.1, -1)[1]

    return _race(ours, eager, *_random(shape, (shape[0], 1, 1, shape[-1])))


def _fused_backward(shape: Shape) -> Race:
    grad, scores = _random(shape, shape)
    mask, probabilities, _ = ops.npu_dropout_with_add_softmax(scores, scores, 0.125, 0.1, -1)
    noise = mask[: grad.numel()].view(shape).double() / 0.9  # what stock dropout saves

    def eager(grad: Tensor, probabilities: Tensor, noise: Tensor) -> Any:
        grad_bias = aten._softmax_backward_data(grad * noise, probabilities, -1, grad.dtype)
        return 0.125 * grad_bias, grad_bias

    def ours(grad: Tensor, probabilities: Tensor, _: Tensor) -> Any:
        return ops.npu_dropout_with_add_softmax_backward(grad, mask, probabilities, 0.125, 0.1, -1)

    return _race(ours, eager, grad, probabilities, noise.float())


def _dropout(shape: Shape) -> Race:
    """Another stream again, so the check is that survivors are scaled as stock scales them."""
    (x,) = _random(shape)
    with accelerate():
        torch.manual_seed(0)
        kept = F.dropout(x, 0.1) != 0

    def run() -> Tensor:
        torch.default_generator.manual_seed(0)
        return F.dropout(x, 0.1)

    eager = Contender("eager", run, answers_alike=False)
    return Race(Contender("opforge", run, accelerate), [eager], lambda: x.double() * kept / 0.9)


def _softmax(name: str, shape: Shape, dim: int) -> Race:
    ours, eager = (partial(getattr(each, name), dim=dim) for each in (functional, F))
    return _race(ours, eager, *_random(shape))


def _log_softmax_backward(shape: Shape, dim: int) -> Race:
    grad, logits = _random(shape, shape)

    def using(op: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return lambda grad, output: op(grad, output, dim, grad.dtype)

    pair = using(ops._log_softmax_backward_data), using(aten._log_softmax_backward_data)
    return _race(*pair, grad, logits.log_softmax(dim))


def _layer_norm(shape: Shape) -> Race:
    def using(layer_norm: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return lambda x, weight, bias: layer_norm(x, shape[-1:], weight, bias)

    pair = using(functional.layer_norm), using(F.layer_norm)
    return _race(*pair, *_random(shape, shape[-1:], shape[-1:]))


def _layer_norm_backward(op: Callable[..., Any], shape: Shape) -> Race:
    grad, x, weight = _random(shape, shape, shape[-1:])
    _, mean, rstd = torch.native_layer_norm(x, shape[-1:], weight, weight, 1e-5)

    def using(op: Callable[..., Any]) -> Callable[..., Any]:
        return lambda grad, x, mean, rstd, w: op(grad, x, shape[-1:], mean, rstd, w, w)

    eager = partial(aten.native_layer_norm_backward, output_mask=[True] * 3)
    return _race(using(op), using(eager), grad, x, mean, rstd, weight)


def _linear(dtype: torch.dtype, shape: Shape) -> Race:
    rows, depth, columns = shape
    inputs = _random((rows, depth), (columns, depth), (columns,), dtype=dtype)
    peers = []
    if dtype is torch.float32 and torch.backends.mkldnn.is_available():
        peers.append(
            Contender(
                "oneDNN", partial(torch.ops.mkldnn._linear_pointwise, *inputs, "none", [], "")
            )
        )
    return _race(ops.npu_linear, F.linear, *inputs, peers=peers, flops=2 * rows * depth * columns)


def _linear_backward(rows: int, depth: int, columns: int) -> Race:
    def eager(grad: Tensor, x: Tensor, weight: Tensor) -> Any:
        return grad @ weight, grad.t() @ x

    inputs = _random((rows, columns), (rows, depth), (columns, depth))
    return _race(ops.npu_linear_backward, eager, *inputs, flops=4 * rows * depth * columns)


def _npu_gru(backward: bool, steps: int, batch: int, hidden: int) -> Race:
    """Beside stock `nn.GRU`, which keeps its gates too when it records for autograd."""
    stock, (x, hx, grad) = (
        torch.nn.GRU(hidden, hidden),
        _random(*[(n, batch, hidden) for n in (steps, 1, steps)]),
    )
    w_ih, w_hh, *biases = (each.detach() for each in stock.parameters())
    params, lengths = [w_ih.t().contiguous(), w_hh.t().contiguous(), *biases], torch.tensor([steps])
    forward = partial(ops.npu_gru, x, hx, *params, lengths, True, 1, 0.0, True, False, False)
    flops = 12 * steps * batch * hidden * hidden
    if not backward:
        eager = Contender("eager", lambda: stock(x, hx)[0])
        return Race(Contender("opforge", lambda: forward()[0]), [eager], eager.run, flops=flops)
    saved, leaf = forward(), x.clone().requires_grad_()
    y, leaves = stock(leaf, hx)[0], [leaf, *stock.parameters()]
    eager = Contender("eager", lambda: torch.autograd.grad(y, leaves, grad, retain_graph=True)[0])
    ours = Contender(
        "opforge", lambda: ops.npu_gru_backward(grad, None, x, *params, lengths, hx, *saved)[2]
    )
    return Race(ours, [eager], eager.run, flops=2 * flops)


_ATTENTION = (8, 12, 128, 128), (2, 12, 512, 512), (16, 8, 77, 77)
_NORMS = (1024, 768), (4096, 1024), (20658, 33)
_LOGITS = ((1024, 30522), 1), ((4096, 1000), 1), ((8, 21, 128, 128), 1)
_LINEAR = (
    (1024, 768, 768),
    (1024, 768, 3072),
    (1024, 3072, 768),
    (4096, 128, 384),
    (128, 768, 768),
    (16, 768, 3072),
    (1, 768, 3072),
)
_GRUS = (128, 16, 128), (50, 32, 256)


def _label(shape: Shape) -> str:
    return "x".join(map(str, shape))


def cases() -> Iterator[Case]:
    layer_norm_backward = partial(ops.native_layer_norm_backward, output_mask=[True] * 3)
    by_shape: list[tuple[str, Callable[[Shape], Race], Any]] = [
        ("add-softmax-dropout", _fused_forward, _ATTENTION),
        ("add-softmax-dropout-backward", _fused_backward, _ATTENTION),
        ("dropout", _dropout, _NORMS[:2]),
        ("softmax", lambda shape: _softmax("softmax", shape, -1), _ATTENTION),
        ("layer-norm", _layer_norm, _NORMS),
        ("layer-norm-backward", partial(_layer_norm_backward, layer_norm_backward), _NORMS),
        ("npu-layernorm-grad", partial(_layer_norm_backward, ops.npu_layernorm_grad), _NORMS[:1]),
        ("linear", partial(_linear, torch.float32), _LINEAR),
        ("linear-backward", lambda shape: _linear_backward(*shape), _LINEAR),
        ("linear-bfloat16", partial(_linear, torch.bfloat16), _LINEAR[4:]),
        ("linear-float16", partial(_linear, torch.float16), _LINEAR[4:]),
        ("npu-gru", lambda shape: _npu_gru(False, *shape), _GRUS),
        ("npu-gru-backward", lambda shape: _npu_gru(True, *shape), _GRUS),
    ]
    for group, build, shapes in by_shape:
        for shape in shapes:
            yield Case(group, _label(shape), partial(build, shape))
    for group, build_along in (
        ("log-softmax", partial(_softmax, "log_softmax")),
        ("log-softmax-backward", _log_softmax_backward),
    ):
        for shape, dim in _LOGITS:
            yield Case(group, _label(shape), partial(build_along, shape, dim))
