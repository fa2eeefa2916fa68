"""A frozen model answers as its unfrozen twin, and every tool treats the two alike."""

import copy
import functools
import gc
import io
import pickle
import sys
import warnings
import weakref

import pytest
import torch
import torch._dynamo.testing
import torch.nn.functional as F
from helpers import DTYPES, assert_close, ran, run_python, torchscript
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.optim.sgd import sgd
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

import opforge
from opforge.dispatch import costs

pytestmark = pytest.mark.filterwarnings("ignore:.*(deprecated|jit|trace)")

OURS = {"gru", "npu_linear"}
SIZES = (1, 1), (6, 8), (2, 130)  # (steps, batch): either side of where weights are packed


class Model(nn.Module):
    """The linear layer is large enough for our kernel by default, at any of `SIZES`."""

    def __init__(self):
        super().__init__()
        self.gru, self.cell = nn.GRU(6, 9, 2, bidirectional=True), nn.GRUCell(18, 64)
        self.linear = nn.Linear(64, 7000)

    def forward(self, x):
        return self.linear(self.cell(self.gru(x)[0][-1]))


def assert_current(model, operators=OURS):
    """The model answers from the weights that it has now, on a first call and on a repeated one."""
    exact, dtype = Model().double(), model.linear.weight.dtype
    exact.load_state_dict(model.state_dict())
    for size in SIZES * 2:
        x = torch.randn(*size, 6).to(dtype)
        with torch.no_grad(), opforge.explain() as calls:
            found = model(x)
        assert_close(found, exact(x.double()))
        assert ran(calls) == operators


@pytest.fixture
def frozen():
    model = Model()
    keys, text = list(model.state_dict()), repr(model)
    assert opforge.freeze(model) is model
    assert not model.training and list(model.state_dict()) == keys and repr(model) == text
    assert [type(each) for each in model.children()] == [nn.GRU, nn.GRUCell, nn.Linear]
    assert_current(model)
    return model


def to_each(edit):
    return functools.wraps(edit)(lambda model: [edit(each) for each in model.parameters()])


@to_each
def add_through_data(parameter):
    parameter.data += torch.randn_like(parameter) / 8


@to_each
def assign_data(parameter):
    parameter.data = parameter.data.flip(0)


@to_each
def assign_transposed_data(parameter):
    parameter.data = (-parameter.data).t().contiguous().t()


@to_each
def write_through_numpy(parameter):
    parameter.detach().numpy()[:] *= -1


@to_each
def average(parameter):
    torch._foreach_lerp_([parameter.data], [torch.randn_like(parameter)], 0.05)


@to_each
def free_and_refill_storage(parameter):
    """As FSDP does between uses."""
    values, storage = -parameter.detach(), parameter.untyped_storage()
    size = storage.nbytes()
    storage.resize_(0)
    storage.resize_(size)
    parameter.data.copy_(values)


@to_each
def swap_tensors(parameter):
    if parameter.dim() == 2 and parameter.shape[1] == 64:  # a GRU holds weak references to its own
        torch.utils.swap_tensors(parameter, nn.Parameter(-parameter.detach()))


def step_and_clear_gradients(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, fused=True)
    optimizer.register_step_post_hook(lambda *_: optimizer.zero_grad())
    model(torch.randn(4, 3, 6)).sum().backward()
    optimizer.step()


@torch.no_grad()
def step_functionally(model):
    params = list(model.parameters())
    grads = [torch.randn_like(each) for each in params]
    options = {"weight_decay": 0, "momentum": 0, "dampening": 0, "nesterov": False}
    sgd(params, grads, [None] * len(params), fused=True, lr=0.1, maximize=False, **options)


def replace_parameters(model):
    model.gru.weight_hh_l0 = nn.Parameter(torch.randn(27, 9) / 3)
    model.cell.bias_hh = nn.Parameter(torch.randn(192))
    model.linear.weight = nn.Parameter(torch.randn(7000, 64))


def tie_weights(model):
    model.gru.weight_hh_l1 = model.gru.weight_hh_l0
    model.cell.bias_ih = model.cell.bias_hh
    model.cell.weight_hh.data = model.linear.weight.data[5:197]
    assert_current(model)
    model.linear.weight.data.neg_()


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.load_state_dict(Model().state_dict()),
        lambda model: model.load_state_dict(Model().state_dict(), assign=True),
        lambda model: model.to(torch.bfloat16).float(),
        lambda model: add_through_data(model.share_memory()),
        lambda model: add_through_data(model.train()),
        add_through_data,
        assign_data,
        assign_transposed_data,
        write_through_numpy,
        average,
        free_and_refill_storage,
        swap_tensors,
        step_and_clear_gradients,
        step_functionally,
        replace_parameters,
        tie_weights,
    ],
)
def test_any_change_of_weights_is_followed(frozen, change):
    change(frozen)
    assert_current(frozen)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_one_element_of_any_parameter_is_followed_at_the_next_call(dtype):
    model, x = opforge.freeze(Model().to(dtype)), torch.randn(3, 16, 6).to(dtype)
    assert_current(model)
    for parameter in model.parameters():
        values, place = parameter.data.view(-1), torch.randint(parameter.numel(), ())
        before, values[place] = values[place].item(), torch.nan
        with torch.no_grad():
            assert model(x).isnan().any()
            values[place] = before
            assert not model(x).isnan().any()


def test_a_model_of_inference_tensors():
    with torch.inference_mode():
        model = opforge.freeze(Model())
        assert_current(model)
        add_through_data(model)
        assert_current(model)


def test_a_freed_storage_raises(frozen):
    for layer, x in (frozen.cell, torch.randn(1, 18)), (frozen.gru, torch.randn(1, 1, 6)):
        with torch.no_grad():
            layer(x)
            next(layer.parameters()).untyped_storage().resize_(0)
            with pytest.raises(RuntimeError, match="freed"):
                layer(x)


def test_float64_runs_on_pytorch(frozen):
    assert_current(frozen.double(), operators=set())


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_no_tensor_is_kept(dtype):
    def storages():
        tensors = [each for each in gc.get_objects() if type(each) in (torch.Tensor, nn.Parameter)]
        return {id(each) for each in tensors}

    model = Model().to(dtype)
    assert_current(opforge.freeze(copy.deepcopy(model)))  # grows the thread's scratch
    gc.collect()
    before = storages()
    assert_current(opforge.freeze(model))
    assert storages() <= before


def test_a_deleted_model_is_freed_at_once():
    gc.disable()
    try:
        model = opforge.freeze(Model())
        assert_current(model)
        weights = [weakref.ref(each) for each in model.parameters()]
        del model
        assert not any(each() is not None for each in weights)
    finally:
        gc.enable()


def test_a_forward_outlives_its_module():
    stock, x = nn.GRU(3, 4), torch.randn(2, 1, 3)
    forward = opforge.freeze(copy.deepcopy(stock)).forward
    assert_close(forward(x), stock(x))


def test_dropout_after_train_is_the_twins():
    stock, x = nn.GRU(3, 4, 2, dropout=0.5), torch.randn(5, 2, 3)
    results = []
    for model in stock, opforge.freeze(copy.deepcopy(stock)).train():
        torch.manual_seed(1)
        results.append(model(x))
    assert_close(*results)


@pytest.mark.parametrize("kind", [nn.Linear, opforge.nn.Linear])
@pytest.mark.parametrize(
    ("leading", "depth", "columns"),
    [((), 700, 901), ((2, 5), 3, 24), ((600,), 300, 333), ((2, 2), 9000, 7), ((2, 0), 4, 5)],
)
def test_linear_sizes(kind, leading, depth, columns):
    model, x = opforge.freeze(kind(depth, columns)), torch.randn(*leading, depth)
    with torch.no_grad(), opforge.backend("cpu"), opforge.explain() as calls:
        assert_close(model(x), F.linear(x.double(), model.weight.double(), model.bias.double()))
    assert ran(calls) == {"npu_linear"}


def test_what_a_linear_layer_leaves_to_pytorch(frozen):
    layer, x = frozen.linear, torch.randn(3, 64)
    with opforge.explain() as calls:
        assert layer(x).requires_grad
        with torch.no_grad():
            with torch.autocast("cpu"):
                assert layer(x).dtype is torch.bfloat16
            with pytest.raises(RuntimeError, match="cannot be multiplied"):
                layer(torch.randn(3, 65))
            with pytest.raises(RuntimeError, match="same dtype"):
                layer(x.half())
            layer.bias = nn.Parameter(torch.randn(3, 1))
            assert_close(layer(x), x @ layer.weight.T + layer.bias)
    assert not calls


def python_calls(layer, x):
    """Returns how many Python functions a call enters, and how many of them are the cost model."""
    files = []
    sys.setprofile(
        lambda frame, event, _: event == "call" and files.append(frame.f_code.co_filename)
    )
    try:
        layer(x)
    finally:
        sys.setprofile(None)
    return len(files), files.count(costs.__file__)


@torch.no_grad()
@pytest.mark.parametrize(
    ("stock", "small", "large"),
    [
        (nn.Linear(256, 256), [(1, 256), (2, 256)], (2000, 256)),
        (nn.Conv2d(64, 64, 3), [(1, 64, 4, 4), (1, 64, 5, 5)], (2, 64, 30, 30)),
        (nn.Conv1d(64, 64, 3), [(1, 64, 4), (2, 64, 5)], (2, 64, 1000)),
    ],
    ids=["linear", "conv2d", "conv1d"],
)
def test_small_calls_cost_no_more_than_stock_and_others_are_still_weighed(stock, small, large):
    layer, inputs = opforge.freeze(copy.deepcopy(stock)), [*map(torch.randn, small)]
    for x in inputs:
        assert torch.equal(layer(x), stock(x))
    for x in inputs:
        calls, of_cost_model = python_calls(layer, x)
        assert calls <= python_calls(stock, x)[0]
        assert not of_cost_model
    with opforge.backend("cpu"), opforge.explain() as calls:
        layer(inputs[0])
    assert ran(calls)
    assert python_calls(layer, torch.randn(large))[1]


@torch.no_grad()
def test_named_padding_goes_straight_to_pytorch():
    stock, x = nn.Conv2d(4, 4, 3, padding="same"), torch.randn(1, 4, 5, 5)
    layer = opforge.freeze(copy.deepcopy(stock))
    assert torch.equal(layer(x), stock(x))
    assert python_calls(layer, x) < python_calls(stock, x)


# Copies


def test_a_deep_copy_is_frozen_and_independent(frozen):
    twin = copy.deepcopy(frozen)
    add_through_data(twin)
    assert_current(twin)
    assert_current(frozen)


@pytest.mark.parametrize("protocol", [0, 2, pickle.HIGHEST_PROTOCOL])
def test_a_pickle_holds_the_stock_modules(frozen, protocol):
    saved = pickle.dumps(frozen, protocol)
    assert b"opforge" not in saved
    loaded = pickle.loads(saved)
    assert [set(vars(each)) for each in loaded.modules()] == [
        set(vars(each)) for each in Model().modules()
    ]
    assert_current(loaded, operators=set())
    assert_current(opforge.freeze(loaded))


@pytest.mark.parametrize("shallow", [copy.copy, lambda each: each._replicate_for_data_parallel()])
def test_a_shallow_copy_uses_its_own_parameters(frozen, shallow):
    twin, x = shallow(frozen.linear), torch.randn(3, 64)
    twin._parameters = {"weight": torch.randn(7000, 64), "bias": None}
    with torch.no_grad():
        assert_close(twin(x), x @ twin.weight.T)


def doubled(module, x):
    return 2 * module.inner(x)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_wrapper_of_forward_is_kept_and_copied(duplicate):
    """Hugging Face's hooks are made so."""
    layer, x = opforge.freeze(nn.Linear(4, 5)), torch.randn(3, 4)
    layer.inner, layer.forward = layer.forward, functools.partial(doubled, layer)
    twin = duplicate(opforge.freeze(layer))
    add_through_data(twin)
    for each in layer, twin:
        assert_close(each(x), 2 * F.linear(x, each.weight, each.bias))


# Tools


@pytest.mark.parametrize(
    "rewrite",
    [
        lambda layer, name: prune.random_unstructured(layer, name, 0.5),
        parametrizations.weight_norm,
    ],
)
def test_weights_that_hooks_compute(frozen, rewrite):
    stock, x = pickle.loads(pickle.dumps(frozen)), torch.randn(4, 3, 6)
    for model in stock, frozen:
        torch.manual_seed(1)
        for layer, name in zip(
            model.children(), ("weight_hh_l0", "weight_ih", "weight"), strict=True
        ):
            rewrite(layer, name)
    for _ in range(2):
        for model in stock, frozen:
            torch.manual_seed(2)
            add_through_data(model)
        with torch.no_grad(), opforge.explain() as calls:
            assert_close(frozen(x), stock(x))
            assert_close(copy.deepcopy(frozen)(x), stock(x))
        assert ran(calls) == OURS


def test_functional_call(frozen):
    other, x = Model(), torch.randn(4, 3, 6)
    with torch.no_grad():
        found = torch.func.functional_call(frozen, dict(other.named_parameters()), x)
    assert_close(found, other(x))
    assert_current(frozen)


@torch.no_grad()
def test_whatever_replaces_a_layers_arithmetic_is_called(frozen, monkeypatch):
    class Negated(nn.Linear):
        def forward(self, x):
            return -super().forward(x)

    class Negating(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            return -result if function is F.linear else result

    layer, x = frozen.linear, torch.randn(3, 64)
    expected, linear, forward = -layer(x), F.linear, nn.Linear.forward
    with Negating():
        assert_close(layer(x), expected)
    with monkeypatch.context() as patch:
        patch.setattr(F, "linear", lambda *args: -linear(*args))
        assert_close(layer(x), expected)
    with monkeypatch.context() as patch:
        patch.setattr(nn.Linear, "forward", lambda *args: -forward(*args))
        assert_close(layer(x), expected)
    with torch.device("cpu"):  # a mode too, but a harmless one
        assert_current(frozen)
    layer.__class__ = Negated
    assert_close(layer(x), expected)


@torch.no_grad()
def test_quantize_dynamic(frozen):
    stock, x = pickle.loads(pickle.dumps(frozen)), torch.randn(4, 3, 6)
    found, expected = map(torch.ao.quantization.quantize_dynamic, (frozen, stock))
    assert all("quantized" in type(each).__module__ for each in found.children())
    assert torch.equal(found(x), expected(x))


@torch.no_grad()
def test_flop_counter(frozen):
    counts = []
    for model in frozen, Model():
        with FlopCounterMode(display=False) as counter:
            model(torch.randn(3, 16, 6))
        counts.append(counter.get_flop_counts())
    assert counts[0] == counts[1] and len(counts[0]) == 5


def test_symbolic_trace(frozen):
    traced = torch.fx.symbolic_trace(frozen)
    assert traced.code == torch.fx.symbolic_trace(Model()).code
    add_through_data(frozen)
    assert_current(traced)
    x = torch.randn(3, 64)
    assert_close(torch.fx.symbolic_trace(frozen.linear)(x), frozen.linear(x))


@torch.no_grad()
@pytest.mark.parametrize(
    "convert",
    [lambda model, _: torchscript().script(model), lambda *args: torchscript().trace(*args)],
)
def test_torchscript(frozen, convert):
    frozen.linear = opforge.freeze(opforge.nn.Linear(64, 7000))
    torchscript().save(convert(frozen, torch.randn(3, 16, 6)), file := io.BytesIO())
    loaded, x = torch.jit.load(io.BytesIO(file.getvalue())), torch.randn(3, 16, 6)
    assert "opforge::" not in str(loaded.inlined_graph)
    assert_close(loaded(x), frozen(x))


@pytest.mark.parametrize("strict", [False, True])
def test_export(frozen, strict):
    x, length = torch.randn(4, 3, 6), {0: torch.export.Dim("length")}
    program = torch.export.export(frozen, (x,), dynamic_shapes=[length], strict=strict)
    assert list(program.state_dict) == list(frozen.state_dict())
    x = torch.randn(7, 3, 6)
    assert_close(program.module()(x), frozen(x))


@torch.no_grad()
def test_compile_makes_one_graph_that_follows_the_weights(frozen):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2}
    llama = LlamaForCausalLM(LlamaConfig(vocab_size=7000, num_hidden_layers=1, **sizes))
    cases = [
        (opforge.freeze(llama), torch.randint(7000, (1, 5)), {"use_cache": False}),
        (frozen, torch.randn(4, 3, 6), {}),
        (frozen.linear, torch.randn(3, 64), {}),
    ]
    torch.compiler.reset()
    for model, x, options in cases:
        counter = torch._dynamo.testing.CompileCounter()
        compiled = torch.compile(model, backend=counter, fullgraph=True)
        for _ in range(2):
            with warnings.catch_warnings(action="error"):
                assert_close(compiled(x, **options), model(x, **options))
            add_through_data(model)
        assert counter.frame_count == 1


def test_a_frozen_model_is_silent_at_exit():
    """Python empties the modules that outlive `sys.modules`, and ours before the program's."""
    code = """
        import sys, torch, opforge
        sys.survivors = sys.modules["__main__"], opforge
        model = opforge.freeze(torch.nn.Linear(8, 8))
        model(torch.randn(2, 8))
    """
    assert run_python(code=code) == ""


@pytest.mark.parametrize("stride", [2, [2, 2]])
@torch.no_grad()
def test_a_convolution_may_be_given_its_stride_in_any_form(stride):
    stock, x = nn.Conv2d(16, 16, 3), torch.randn(1, 16, 64, 64)
    frozen = opforge.freeze(copy.deepcopy(stock))
    stock.stride = frozen.stride = stride
    with opforge.backend("reference"):  # so that the call is ours on any machine
        assert_close(frozen(x), stock(x))
