"""PyTorch's features give stock's results, through each of the ways into opforge."""

import copy
import functools
import io

import pytest
import torch
from helpers import assert_close, ran, run_python, search_path, torchscript
from models import WAYS, batch, entered
from torch import nn
from torch.autograd import forward_ad
from torch.nn.utils import parametrizations
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import opforge

pytestmark = pytest.mark.filterwarnings("ignore")
every_way = pytest.mark.parametrize("way", WAYS)
USES = {}


def use(function):
    USES[function.__name__] = function


def with_grads(model, x, call=None):
    y = (model if call is None else call)(x)
    return y, torch.autograd.grad(y.sin().sum(), list(model.parameters()))


@use
def training(model, x):
    return with_grads(model, x)


@use
def double_backward(model, x):
    (grad,) = torch.autograd.grad(model(x.requires_grad_()).sin().sum(), x, create_graph=True)
    return torch.autograd.grad(grad.square().sum(), list(model.parameters()))


@use
def forward_mode(model, x):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(model(forward_ad.make_dual(x, x.cos()))))


@use
def batched_gradients(model, x):
    return torch.autograd.functional.jacobian(lambda x: model(x)[0, :, 0], x, vectorize=True)


@use
def func_grad(model, x):
    def loss(params):
        return torch.func.functional_call(model, params, x).sin().sum()

    return torch.func.grad(loss)({name: each.detach() for name, each in model.named_parameters()})


@use
def func_grad_of_grad(model, x):
    inner = torch.func.grad(lambda x: model(x).sin().sum())
    return torch.func.grad(lambda x: inner(x).square().sum())(x)


@use
def func_jacobians(model, x):
    def corner(x):
        return model(x)[0, :, 0]

    return torch.func.jacrev(corner)(x), torch.func.jvp(model, (x,), (x.cos(),))


@use
def func_hessian(model, x):
    return torch.func.hessian(lambda scale: model(x * scale).sin().sum())(x[0, 0])


@use
def checkpointing(model, x):
    grads = []
    for reentrant in False, True:
        model.zero_grad()
        checkpoint(model, x.requires_grad_(), use_reentrant=reentrant).sin().sum().backward()
        grads.append([each.grad for each in model.parameters()])
    return grads


@use
def inference_mode(model, x):
    with torch.inference_mode():
        return model(x), model(x.clone())


@use
def in_place_on_outputs(model, x):
    model.norm.register_forward_hook(lambda module, args, y: y.mul_(2))
    model.cell.register_forward_hook(lambda module, args, y: y.add_(1))
    return with_grads(model, x)


@use
def hooks(model, x):
    seen = []
    model.cell.register_forward_pre_hook(lambda module, args: (2 * args[0], args[1]))
    model.norm.register_full_backward_hook(lambda module, grads, _: seen.append(grads[0]))
    model.gru.weight_hh_l1.register_hook(lambda grad: 3 * grad)
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
        return with_grads(model, x), seen


@use
def parametrized(model, x):
    parametrizations.weight_norm(model.gru, "weight_hh_l0")
    parametrizations.weight_norm(model.cell, "weight_ih")
    parametrizations.spectral_norm(model.linear)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    model(x).sin().sum().backward()
    optimizer.step()
    return with_grads(model, x)


class Tagged(torch.Tensor):
    pass


@use
def function_subclass(model, x):
    y, grads = with_grads(model, x.as_subclass(Tagged))
    assert type(y) is Tagged
    return y, grads


@use
def dispatch_subclass(model, x):
    """Without the GRU, whose stock form gets this subclass wrong."""
    with torch.no_grad():
        y = model.classify(
            model.attend(model.norm(pair := TwoTensor(x, x.cos())), pair[:, None, :, 0])
        )
    return y.a, y.b


@use
def dispatch_mode(model, x):
    with FlopCounterMode(display=False):
        return with_grads(model, x)


@use
def meta_device(model, x):
    return torch.tensor(model.to("meta")(x.to("meta")).shape).float()


@use
def copies(model, x):
    torch.save(model, file := io.BytesIO())
    file.seek(0)
    return copy.deepcopy(model)(x), torch.load(file, weights_only=False)(x)


@use
def compiled(model, x):
    torch.compiler.reset()
    return with_grads(model, x, torch.compile(model, backend="aot_eager"))


@use
def exported(model, x):
    program = torch.export.export(model, (x,))
    return program.module()(2 * x), program.run_decompositions().module()(2 * x)


@use
def traced(model, x):
    torchscript().save(torchscript().trace(model, x), file := io.BytesIO())
    file.seek(0)
    return with_grads(loaded := torch.jit.load(file), 2 * x), loaded(batch(steps=9))


def in_onnx_runtime(file, x):
    session = pytest.importorskip("onnxruntime").InferenceSession(file)
    return torch.from_numpy(session.run(None, {session.get_inputs()[0].name: x.numpy()})[0])


@use
def onnx(model, x):
    pytest.importorskip("onnxscript")
    program = torch.onnx.export(model.eval(), (x[:, :2],), verbose=False)
    return in_onnx_runtime(program.model_proto.SerializeToString(), 2 * x[:, :2])


@use
def onnx_by_tracing(model, x):
    torch.onnx.export(model.eval(), (x,), file := io.BytesIO(), dynamo=False)
    return in_onnx_runtime(file.getvalue(), 2 * x)


@functools.cache
def on_stock(name):
    with entered("stock") as model:
        return USES[name](model, batch())


@every_way
@pytest.mark.parametrize("name", USES)
def test_a_feature_gives_stocks_results(name, way):
    expected = on_stock(name)
    with entered(way) as model:
        assert_close(USES[name](model, batch()), expected)


@every_way
def test_training_runs_on_the_kernels(way):
    with entered(way, p=0.2) as model, opforge.explain() as calls:
        with_grads(model, batch())
    assert {"gru", "gru_backward"} <= ran(calls)
    assert any("softmax_backward" in op or "dropout_backward" in op for op in ran(calls))
    assert not ran(calls, "reference")


@every_way
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_draws_the_same_masks(way, reentrant):
    results = []
    for wrap in (
        lambda model: model,
        lambda m: functools.partial(checkpoint, m, use_reentrant=reentrant),
    ):
        with entered(way, p=0.3) as model:
            y = wrap(model)(batch().requires_grad_())
            y.sin().sum().backward()
        results.append([y, *(each.grad for each in model.parameters()), torch.get_rng_state()])
    assert all(map(torch.equal, *results))


@every_way
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_gives_stocks_dtypes(way, dtype):
    def run(way):
        with entered(way) as model, opforge.explain() as calls:
            with torch.autocast("cpu", dtype):
                y, state = model(x := batch()), model.recur(x)[1]
            grads = torch.autograd.grad(y.float().sum() + state.sum(), list(model.parameters()))
        return [y, state], [each.dtype for each in (y, state, *grads)], calls

    (expected, dtypes, _), (found, our_dtypes, calls) = run("stock"), run(way)
    assert our_dtypes == dtypes
    assert_close(found, expected, torch.bfloat16)
    assert "gru" in ran(calls)


@pytest.mark.parametrize("name", ["GRU", "GRUCell", "Linear", "LayerNorm"])
@pytest.mark.parametrize("given", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_each_module_under_autocast(name, given):
    sizes, x = (6,) if name == "LayerNorm" else (6, 8), torch.randn(4, 6).to(given)
    stock, ours = getattr(nn, name)(*sizes), getattr(opforge.nn, name)(*sizes)
    ours.load_state_dict(stock.state_dict())
    with torch.autocast("cpu"):
        try:
            expected = stock(x)
        except RuntimeError:
            pytest.skip("stock refuses these dtypes")
        with opforge.accelerate(), opforge.backend("cpu"):
            accelerated = stock(x)
        for found in ours(x), accelerated, opforge.freeze(ours)(x.detach()):
            assert found[0].dtype is expected[0].dtype
            assert_close(found, expected, torch.bfloat16)


@every_way
def test_the_profiler_names_our_operators(way):
    with entered(way, p=0.1) as model, torch.profiler.profile() as profile:
        with_grads(model, batch())
        with torch.no_grad():
            model.eval()(batch()), model(batch())
    names = [event.name for event in profile.events()]
    assert names.count("opforge::cpu::gru_backward") >= 2
    assert names.count("opforge::cpu::gru") >= names.count("opforge::cpu::gru_backward") + 2
    assert {"opforge::cpu::addmm", "opforge::cpu::npu_linear"} & set(names)


def test_distributed_data_parallel(tmp_path):
    script = tmp_path / "ranks.py"
    script.write_text(f"""
import sys, torch, torch._dynamo, torch.distributed as dist

def rank_main(rank):
    from helpers import assert_close, ran
    from models import WAYS, batch, entered
    import opforge

    dist.init_process_group("gloo", init_method="file://{tmp_path}/store", rank=rank, world_size=2)
    with entered("stock") as whole:
        whole(batch(4)).sin().mean().backward()
    for way in WAYS:
        with entered(way) as model, opforge.explain() as calls:
            parallel = torch.nn.parallel.DistributedDataParallel(model)
            for _ in range(3):  # the second step rebuilds the buckets
                model.zero_grad()
                parallel(batch(4).chunk(2)[rank]).sin().mean().backward()
        assert "gru_backward" in ran(calls)
        assert_close(*([each.grad for each in m.parameters()] for m in (model, whole)))
    dist.destroy_process_group()

if __name__ == "__main__":
    method = "fork" if sys.platform == "linux" else "spawn"  # forks share the imports above
    torch.multiprocessing.start_processes(rank_main, nprocs=2, start_method=method)
""")
    run_python(script, GLOO_SOCKET_IFNAME="lo", PYTHONPATH=search_path())
