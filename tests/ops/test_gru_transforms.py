"""What stock's GRU refuses: one node in a graph, a dynamic length, and vmap."""

import copy

import pytest
import torch
from helpers import assert_close, ran, run_python
from torch._dynamo.testing import CompileCounterWithBackend
from torch.func import functional_call, grad, stack_module_state, vmap
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

import opforge

pytestmark = pytest.mark.filterwarnings("ignore")
LAYOUTS = {
    "plain": {},
    "stacked": {"num_layers": 2, "bidirectional": True, "batch_first": True},
    "no bias": {"bias": False},
}
every_layout = pytest.mark.parametrize("options", LAYOUTS.values(), ids=LAYOUTS)


def twins(options, name="GRU"):
    ours = getattr(opforge.nn, name)(5, 6, **options)
    exact = getattr(torch.nn, name)(5, 6, **options).double()
    exact.load_state_dict(ours.state_dict())
    return ours, exact


def with_grads(model, call, x):
    y, final = call(x := x.detach().requires_grad_())
    return y, final, torch.autograd.grad(y.sin().sum() + final.sum(), [x, *model.parameters()])


@pytest.fixture
def on_kernels():
    with opforge.explain() as calls:
        yield calls
    assert {call.backend for call in calls} == {"cpu"}


def gru_nodes(graph):
    return [node for node in graph.nodes if "gru" in str(node.target)]


@every_layout
def test_one_node_and_one_compilation_for_any_length_and_batch(options, on_kernels):
    torch.compiler.reset()
    (ours, exact), counter = twins(options), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(ours, backend=counter, fullgraph=True, dynamic=True)
    for shape in (7, 3, 5), (20, 4, 5), (2, 9, 5):
        x = torch.randn(shape)
        with torch._dynamo.config.patch(error_on_recompile=True):
            assert_close(with_grads(ours, compiled, x), with_grads(exact, exact, x.double()))
    assert len(gru_nodes(counter.graphs[-1].graph)) == 1
    assert ran(on_kernels) == {"gru", "gru_backward"}


def test_compiling_a_cell_a_frozen_model_and_a_packed_sequence(on_kernels):
    torch.compiler.reset()
    compile = torch.compile(backend="aot_eager", fullgraph=True)
    (cell, exact_cell), (gru, exact), x = twins({}, "GRUCell"), twins({}), torch.randn(4, 3, 5)
    assert_close(compile(cell)(x[0]), exact_cell(x[0].double()))
    packed, hx = pack_padded_sequence(x, [2, 4, 1], enforce_sorted=False), torch.randn(1, 3, 6)
    found = torch.compile(gru, backend="aot_eager")(packed, hx)
    expected = exact(packed.double(), hx.double())
    assert_close((found[0].data, found[1]), (expected[0].data, expected[1]))
    with torch.no_grad():
        assert_close(compile(opforge.freeze(gru))(x), exact(x.double()))


def test_dynamo_may_be_imported_later_and_still_leaves_stock_grus_out():
    run_python(
        code="""
        import sys, pytest, torch, opforge
        ours, x = opforge.nn.GRU(3, 4), torch.ones(5, 2, 3)
        assert "torch._dynamo" not in sys.modules and isinstance(ours, torch.nn.GRU)
        compile = torch.compile(backend="eager", fullgraph=True)
        assert torch.equal(compile(ours)(x)[0], ours(x)[0])
        stock = torch.nn.GRU(3, 4)
        with pytest.raises(torch._dynamo.exc.Unsupported):
            compile(lambda x: stock(x))(x)
        """
    )


@every_layout
@pytest.mark.parametrize("strict", [False, True])
def test_export_with_a_dynamic_length_and_batch(options, strict, tmp_path, on_kernels):
    ours, exact = twins(options)
    dims = {0: torch.export.Dim("first"), 1: torch.export.Dim("second")}
    program = torch.export.export(
        ours, (torch.randn(7, 3, 5),), dynamic_shapes=[dims], strict=strict
    )
    assert len(gru_nodes(program.graph)) == 1
    torch.export.save(program, tmp_path / "gru.pt2")
    x = torch.randn(11, 4, 5)
    for each in torch.export.load(tmp_path / "gru.pt2"), program.run_decompositions():
        assert_close(each.module()(x), exact(x.double()))


def looped(function, *batches):
    results = [function(*each) for each in zip(*batches, strict=True)]
    return torch.utils._pytree.tree_map(lambda *each: torch.stack(each), *results)


@every_layout
def test_vmap_over_inputs_is_one_launch_a_layer(options, on_kernels):
    (ours, exact), xs = twins(options), torch.randn(4, 7, 3, 5)
    found = with_grads(ours, vmap(ours), xs)
    assert len(on_kernels) == 2 * ours.num_layers
    assert_close(found, with_grads(exact, lambda xs: looped(exact, xs), xs.double()))


def test_vmap_over_states_unbatched_inputs_and_nested_axes(on_kernels):
    (ours, exact), x, states = twins({}), torch.randn(7, 3, 5), torch.randn(4, 1, 3, 6)
    expected = looped(lambda hx: exact(x.double(), hx), states.double())
    assert_close(vmap(ours, (None, 2))(x, states.movedim(0, 2)), expected)
    xs = torch.randn(2, 3, 7, 5)
    assert_close(vmap(vmap(ours))(xs), looped(lambda xs: looped(exact, xs), xs.double()))


def test_vmap_over_a_cell_packed_sequences_and_the_operator(on_kernels):
    (cell, exact_cell), (ours, exact), xs = twins({}, "GRUCell"), twins({}), torch.randn(4, 7, 5)
    assert_close(vmap(cell)(xs), looped(exact_cell, xs.double()))

    def ragged(model):
        return lambda data: model(PackedSequence(data, torch.tensor([3, 3, 1])))[0].data

    assert_close(vmap(ragged(ours))(xs), looped(ragged(exact), xs.double()))
    flags, params = (True, 1, 0.0, False, False, False), list(ours.parameters())
    found = vmap(lambda x: opforge.ops.gru(x[:, None], torch.zeros(1, 1, 6), params, *flags))(xs)
    assert_close(found, looped(exact, xs[:, :, None].double()))


@every_layout
def test_vmap_over_stacked_weights(options, on_kernels):
    (models, exact), x = zip(*(twins(options) for _ in range(3)), strict=True), torch.randn(7, 3, 5)
    params, base = stack_module_state(models)[0], copy.deepcopy(models[0]).to("meta")
    y, _ = vmap(lambda params: functional_call(base, params, x))(params)
    y.sin().sum().backward()
    expected = torch.stack([model(x.double())[0] for model in exact])
    expected.sin().sum().backward()
    assert_close(y, expected)
    for name, stacked in params.items():
        assert_close(stacked.grad, torch.stack([getattr(each, name).grad for each in exact]))


@every_layout
def test_per_sample_gradients(options, on_kernels):
    (ours, exact), xs = twins(options), torch.randn(4, 7, 5)

    def loss(params, x):
        return functional_call(ours, params, x)[0].sin().sum()

    def exact_grads(x):
        grads = torch.autograd.grad(
            exact(x.requires_grad_())[0].sin().sum(), [*exact.parameters(), x]
        )
        return list(grads)

    params = {name: each.detach() for name, each in ours.named_parameters()}
    expected = looped(exact_grads, xs.double())
    assert_close(vmap(grad(loss), (None, 0))(params, xs), expected[:-1])
    assert_close(vmap(grad(loss, 1), (None, 0))(params, xs), expected[-1])
    assert "gru_backward" in ran(on_kernels)


def test_vmap_of_dropout_between_layers_follows_its_randomness_flag():
    model, xs = opforge.nn.GRU(5, 6, 2, dropout=0.5), torch.randn(7, 3, 5).expand(2, -1, -1, -1)
    assert torch.allclose(*vmap(model, randomness="same")(xs)[0], atol=1e-6)
    assert not torch.allclose(*vmap(model, randomness="different")(xs)[0], atol=1e-3)
    with pytest.raises(RuntimeError, match="randomness"):
        vmap(model)(xs)


def in_place_residual(model, x):
    def loss(x):
        x = x * 1
        x += model(x)[0][..., :5]
        return x.sin().sum()

    return grad(loss)(x)


def forward_over_reverse(model, x):
    return torch.func.jacfwd(torch.func.vjp(lambda x: model(x)[0].sum(), x)[1])(x.new_ones(()))


def traced_gradient(model, x):
    return make_fx(grad(lambda x: model(x)[0].sum()))(x)(2 * x)


def symbolic_trace(model, x):
    return torch.fx.symbolic_trace(torch.nn.Sequential(model))(x)


@pytest.mark.parametrize(
    "use", [in_place_residual, forward_over_reverse, traced_gradient, symbolic_trace]
)
def test_what_stock_allows_goes_on_working(use):
    (ours, exact), x = twins({"batch_first": True}), torch.randn(3, 2, 5)
    assert_close(use(ours, x), use(exact, x.double()))


def test_vmap_over_nothing_and_inside_an_export():
    class Mapped(torch.nn.Sequential):
        def forward(self, xs):
            return vmap(self[0])(xs)[0]

    (ours, exact), xs = twins({}), torch.randn(2, 3, 4, 5)
    assert Mapped(ours)(xs[:0]).shape == (0, 3, 4, 6)
    found = torch.export.export(Mapped(ours), (xs,)).module()(xs)
    assert_close(found, looped(exact, xs.double())[0])
