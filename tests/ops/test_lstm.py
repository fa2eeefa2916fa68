"""Stock LSTMs under `accelerate()`, and `npu_lstm`."""

import copy
import math
import re

import pytest
import torch
from helpers import assert_close, assert_refused, packed, ran
from samples import FLAGS
from torch import nn
from torch.nn.utils.rnn import PackedSequence
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.checkpoint import checkpoint

import opforge
from opforge import ops

R = torch.randn


def pair(*shape):
    return R(shape), R(shape)


def floats_of(result):
    return [each for each in tree_leaves(result) if each is not None and each.is_floating_point()]


def widened(args):
    return tree_map_only(torch.Tensor, lambda x: x.double() if x.is_floating_point() else x, args)


def accelerated(function, *args, backend="cpu"):
    with opforge.accelerate(), opforge.explain() as calls:
        result = function(*args)
    assert {call.backend for call in calls if call.op.startswith("lstm")} == {backend}
    return result


USES = {
    "plain": ({}, lambda: (R(6, 5, 7),)),
    "stacked, both ways": (
        {"num_layers": 3, "bidirectional": True},
        lambda: (R(6, 5, 7), pair(6, 5, 9)),
    ),
    "batch first": ({"batch_first": True, "num_layers": 2}, lambda: (R(5, 6, 7), pair(2, 5, 9))),
    "one tensor for both states": ({}, lambda: (R(6, 5, 7), (R(1, 5, 9),) * 2)),
    "strided memory": ({}, lambda: (R(6, 5, 7), (R(1, 5, 9), R(1, 9, 5).mT))),
    "no bias": ({"bias": False}, lambda: (R(6, 5, 7),)),
    "unbatched": ({"bidirectional": True}, lambda: (R(6, 7), pair(2, 9))),
    "unsorted": (
        {"num_layers": 2, "bidirectional": True},
        lambda: (packed(R(12, 5, 7), [2, 12, 1, 4, 3]), pair(4, 5, 9)),
    ),
    "empty batch": ({}, lambda: (R(4, 0, 7),)),
    "cell": ({"cell": True}, lambda: (R(5, 7), pair(5, 9))),
    "cell, no state or bias": ({"cell": True, "bias": False}, lambda: (R(40, 7),)),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("training", [False, True])
def test_uses(use, training):
    options, inputs = USES[use]
    options = dict(options)
    model = (nn.LSTMCell if options.pop("cell", False) else nn.LSTM)(7, 9, **options)
    is_small = training and isinstance(model, nn.LSTMCell)
    for _ in range(3):  # the later calls are replays, on new tensors
        args = inputs()
        with torch.inference_mode(not training), opforge.backend("cpu" if is_small else "auto"):
            found, expected = floats_of(accelerated(model, *args)), floats_of(model(*args))
        assert_close(found, expected)
        if found[0].numel():
            assert [each.stride() for each in found] == [each.stride() for each in expected]
        if training:
            losses = (sum(each.sin().sum() for each in results) for results in (found, expected))
            assert_close(*(torch.autograd.grad(loss, list(model.parameters())) for loss in losses))


@pytest.mark.parametrize(("result", "wanted"), [(0, 2), (1, 1), (2, 0), (2, 4), (0, 6)])
def test_one_gradient_from_one_result(result, wanted):
    model, tensors = nn.LSTM(7, 9).requires_grad_(False), [R(1, 5, 7), *pair(1, 5, 9)]
    leaf, grad = [*tensors, *model.parameters()][wanted].requires_grad_(), R(1, 5, 9)

    def gradient():
        return torch.autograd.grad(floats_of(model(tensors[0], tensors[1:]))[result], leaf, grad)

    assert_close(accelerated(gradient), gradient())


def test_the_state_of_a_frozen_cell_may_be_changed_before_backward():
    def gradient():
        h, c = torch.ones(2, 3, 6).unbind()
        h = h.clone()
        new_h, _ = cell(x, (h, c))
        h.copy_(new_h.detach())
        return torch.autograd.grad(new_h.sum(), x)

    cell, x = nn.LSTMCell(5, 6).requires_grad_(False), R(3, 5, requires_grad=True)
    with opforge.backend("cpu"):
        assert_close(accelerated(gradient), gradient())


def penalty(model, x):
    (grad,) = torch.autograd.grad(model(x)[0].sin().sum(), x, create_graph=True)
    return torch.autograd.grad(grad.square().sum(), model.weight_hh_l0)


def checkpointed(model, x):
    return torch.autograd.grad(checkpoint(model, x, use_reentrant=False)[1][1].sum(), x)


def batched_gradients(model, x):
    y = model(x)[0]
    return torch.autograd.grad(y, x, torch.stack([y, y.cos()]).detach(), is_grads_batched=True)


def compiled(model, x):
    return torch.compile(lambda x: model(2 * x)[0].sin(), backend="aot_eager")(x)


@pytest.mark.parametrize("use", [penalty, checkpointed, batched_gradients, compiled])
def test_what_stock_allows_goes_on_working(use):
    model, x = nn.LSTM(7, 9, 2), R(6, 5, 7)
    expected = use(copy.deepcopy(model).double(), x.double().requires_grad_())
    with opforge.accelerate(), opforge.explain() as calls:
        assert_close(use(model, x.requires_grad_()), expected)
    assert "lstm" in ran(calls)


def test_calls_that_pytorch_starts_sooner_stay_with_it():
    accelerated(nn.LSTMCell(7, 9), R(5, 7), backend="torch")
    accelerated(nn.LSTMCell(512, 512), R(2, 512))
    model, x = nn.LSTM(7, 9), packed(R(3, 2, 7), [3, 2])
    accelerated(model, x)
    accelerated(torch.no_grad()(model), x, backend="torch")


def test_dropout_comes_between_layers():
    model, x = nn.LSTM(7, 9, 2, dropout=1.0), R(6, 5, 7)
    assert_close(accelerated(model, x), model(x))


@pytest.mark.filterwarnings("ignore")
def test_what_has_no_kernel_is_left_to_pytorch():
    projected, model, x = nn.LSTM(7, 9, proj_size=4), nn.LSTM(7, 9), R(6, 5, 7)

    lowered = torch.autocast("cpu")(model)

    for function in (
        projected,
        lambda x: copy.deepcopy(model).double()(x.double()),
        lambda x: lowered(x.bfloat16()),
        lambda x: floats_of(lowered(packed(x.bfloat16(), [6] * 5))),
        torch.func.grad(lambda x: model(x)[0].sum()),
    ):
        assert_close(accelerated(function, x, backend="torch"), function(x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("lengths", [[6, 3, 1], None], ids=str)
def test_autocast_gives_stocks_dtypes(lengths, dtype):
    model, x = (nn.LSTM if lengths else nn.LSTMCell)(7, 9), R(6, 3, 7).to(dtype)
    x = packed(x, lengths) if lengths else x[0]
    with torch.autocast("cpu"):
        expected = floats_of(model(x))
        with opforge.accelerate(), opforge.backend("cpu"):
            found = floats_of(model(x))
    assert [each.dtype for each in found] == [each.dtype for each in expected]
    assert_close(found, expected, torch.bfloat16)


@pytest.mark.parametrize("states", [[R(1, 5, 9)], [R(1, 5, 9)] * 3, [R(1, 5, 9), R(1, 4, 9)]])
def test_wrong_states_get_stocks_errors(states):
    arguments = R(8, 7), torch.tensor([5, 3]), states, nn.LSTM(7, 9).all_weights[0]

    def call():
        return torch.lstm(*arguments, True, 1, 0.0, False, False)

    with pytest.raises((RuntimeError, IndexError)) as stock:
        call()
    with opforge.accelerate(), pytest.raises(stock.type, match=re.escape(str(stock.value))):
        call()


def test_huge_values_saturate_and_nan_stays_in_its_row():
    model, x, (h, c) = nn.LSTM(7, 9), R(6, 5, 7), pair(1, 5, 9)
    x[:, 0] *= 1e30
    x[2, 1, 3], x[1, 2, 0], c[0, 3] = math.nan, math.inf, 1e4
    expected = copy.deepcopy(model).double()(*widened((x, (h, c))))
    assert_close(accelerated(model, x, (h, c)), expected)


def test_a_long_bfloat16_memory_is_not_rounded_at_each_step():
    model = nn.LSTM(1, 8).bfloat16().requires_grad_(False)
    for parameter in model.parameters():
        parameter.zero_()
    model.bias_ih_l0[8:24] = 30  # nothing is forgotten, and half is added
    x = PackedSequence(torch.zeros(1000, 1).bfloat16(), torch.ones(1000, dtype=torch.int64))
    assert accelerated(model, x)[1][1].unique().tolist() == [500]  # in bfloat16 it stalls at 128


LENGTHS = torch.tensor([4, 0, 2])
MASK = torch.arange(4)[:, None] < LENGTHS


def arguments(dtype=torch.float32, **changes):
    torch.manual_seed(0)
    shapes = {"input": (4, 3, 5), "weight": (11, 24), "bias": (24,), "h": (3, 6), "c": (1, 3, 6)}
    tensors = {name: (R(shape) / 2).to(dtype) for name, shape in shapes.items()}
    return tensors | {"seq_mask": LENGTHS, **FLAGS, "flag_seq": True, "direction": False} | changes


FLOATS = "input", "weight", "bias", "h", "c"


def of_floats(**changes):
    """The operator as a function of its floating-point tensors, with three results."""
    others = {name: each for name, each in arguments(**changes).items() if name not in FLOATS}
    return lambda *tensors: ops.npu_lstm(**others, **dict(zip(FLOATS, tensors, strict=True)))[:3]


def leaves(dtype=torch.float32):
    return [arguments(dtype)[name].requires_grad_() for name in FLOATS]


@pytest.mark.parametrize("direction", [False, True])
def test_npu_lstm_is_a_direction_of_stocks(direction, backend):
    given, model = arguments(direction=direction), nn.LSTM(5, 6, bidirectional=True)
    given["seq_mask"] = torch.tensor([4, 1, 2])
    with torch.no_grad():
        w_ih, w_hh, b_ih, b_hh = model.all_weights[direction]
        given["weight"], given["bias"] = torch.cat([w_ih.T, w_hh.T]), b_ih + b_hh
        states = [given[name].view(1, 3, 6).expand(2, 3, 6) for name in "hc"]
        y, finals = model(packed(given["input"], [4, 1, 2]), states)
    found, *steps = ops.npu_lstm(**given)[:3]
    assert_close(found, nn.utils.rnn.pad_packed_sequence(y)[0].chunk(2, -1)[direction])
    assert_close([each[direction - 1] for each in steps], [each[int(direction)] for each in finals])


@pytest.mark.parametrize("mask", [MASK, MASK.int(), MASK[..., None].expand(4, 3, 6).half()])
def test_a_mask_stands_for_lengths(mask):
    results = ops.npu_lstm(**arguments(seq_mask=mask)), ops.npu_lstm(**arguments())
    assert all(map(torch.equal, *results))


def test_seq_mask_is_read_only_with_flag_seq_and_the_other_flags_never():
    others = {"has_biases": False, "num_layers": 3, "bidirectional": True, "batch_first": True}
    found = ops.npu_lstm(**arguments(flag_seq=False, seq_mask=R(()), **others))
    assert all(map(torch.equal, found, ops.npu_lstm(**arguments(seq_mask=torch.full([3], 4)))))


def test_nothing_past_a_rows_length_is_read(backend):
    x, *others = leaves()
    spoiled = x.detach().where(MASK[..., None], math.nan).requires_grad_()
    results = []
    for tensors in [spoiled, *others], [x, *others]:
        outputs = of_floats()(*tensors)
        results.append((outputs, torch.autograd.grad(sum(map(torch.sum, outputs)), tensors)))
    assert_close(*results)


def test_results_have_the_dtype_of_the_bias_and_gradients_their_own():
    tensors = [*leaves(torch.bfloat16)[:2], *leaves()[2:]]
    exact = [each.detach().double().requires_grad_() for each in tensors]
    results = [of_floats()(*each) for each in (tensors, exact)]
    grads = [
        torch.autograd.grad(sum(each.sin().sum() for each in outputs), inputs)
        for outputs, inputs in zip(results, (tensors, exact), strict=True)
    ]
    assert {each.dtype for each in results[0]} == {torch.float32}
    assert_close(*results)
    assert_close(*grads)


def test_only_three_results_are_differentiable_and_none_shares_memory():
    results = ops.npu_lstm(**arguments(input=leaves()[0], flag_seq=False))
    assert [each.requires_grad for each in results] == [True] * 3 + [False] * 5
    assert len({each.untyped_storage().data_ptr() for each in results}) == 8


def test_frozen_weights_get_no_gradient_from_the_memory_alone():
    def gradient(dtype):
        x, *others = leaves(dtype)
        memories = of_floats(flag_seq=False)(x, *map(torch.detach, others))[2]
        return torch.autograd.grad(memories.sin().sum(), x)

    assert_close(gradient(torch.float32), gradient(torch.float64))


@pytest.mark.parametrize("direction", [False, True])
def test_derivatives_against_finite_differences(direction):
    function, tensors = of_floats(direction=direction), leaves(torch.float64)
    assert torch.autograd.gradcheck(function, tensors, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, tensors, fast_mode=True)


def test_transforms_and_compile():
    def loss(x, weight, bias, h, c):
        results = ops.npu_lstm(x, weight, bias, LENGTHS, h, c, *FLAGS.values(), True, False)
        return sum(each.sin().sum() for each in results[:3])

    tensors = leaves()
    expected = torch.autograd.grad(loss(*tensors), tensors)
    stacked = [torch.stack([each.detach(), -each.detach()]) for each in tensors]
    found = torch.vmap(torch.func.grad(loss, (0, 1, 2, 3, 4)))(*stacked)
    assert_close([each[0] for each in found], expected)
    run = torch.compile(loss, fullgraph=True, dynamic=True, backend="aot_eager")
    with opforge.explain() as calls:
        assert_close(torch.autograd.grad(run(*tensors), tensors), expected)
    assert ran(calls) == {"npu_lstm", "npu_lstm_backward"}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"input": R(0, 3, 5)}, "input must have at least one step"),
        ({"seq_mask": torch.tensor([1, 5, 2])}, "seq_mask must be in [0, 4]"),
        ({"seq_mask": torch.tensor([1, -1, 2])}, "seq_mask must be in [0, 4]"),
        ({"seq_mask": LENGTHS.float()}, "seq_mask must be 3 integer lengths, or a mask"),
        ({"seq_mask": MASK.T}, "seq_mask must be 3 integer lengths, or a mask"),
        ({"seq_mask": None}, "seq_mask must be a tensor"),
        ({"seq_mask": MASK.flip(0)}, "seq_mask must be 1 for each row's first steps"),
        ({"seq_mask": MASK / 2}, "seq_mask must be 1 for each row's first steps"),
        ({"seq_mask": torch.ones(4, 3, 6).tril()}, "seq_mask must be 1 for each row's first steps"),
    ],
)
def test_bad_arguments(changes, message):
    assert_refused(ops.npu_lstm, re.escape(message), **arguments(**changes))
