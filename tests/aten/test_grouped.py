"""`F.grouped_mm` under `accelerate()` and in the compile back end."""

import itertools

import machines
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from helpers import assert_close, ran

import opforge
from opforge import jit
from opforge.backends.cpu.gemm import grouped
from opforge.backends.cpu.gemm.matrices import Extent
from opforge.jit import Int, Pointer, Team, Variable, kernel, loop
from opforge.ops.rows import _experts
from opforge.testing.rounding import precision
from opforge.testing.tolerance import LIMITS, ROUNDED_ROW_LIMIT, relative_error

R, OFFS = torch.randn, torch.tensor([3, 3, 40, 48], dtype=torch.int32)


def looped(x, weight, offs):
    return torch.cat(
        [own @ it for own, it in zip(x.tensor_split(offs[:-1].tolist()), weight, strict=True)]
    )


def with_grads(function, *tensors):
    output = function(*(leaves := [each.detach().requires_grad_() for each in tensors]))
    return output, *torch.autograd.grad(output.square().sum(), leaves)


@pytest.mark.parametrize("is_turned", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_both_passes_under_accelerate(dtype, is_turned):
    x, weight = (
        R(48, 16).to(dtype),
        R(4, 24, 16).to(dtype).mT if is_turned else R(4, 16, 24).to(dtype),
    )
    stock = with_grads(lambda *operands: F.grouped_mm(*operands, offs=OFFS), x, weight)
    with opforge.accelerate(), opforge.explain() as calls:
        found = with_grads(lambda *operands: F.grouped_mm(*operands, offs=OFFS), x, weight)
    assert [(each.op, each.backend) for each in calls] == [("grouped_mm", "cpu")] * 3
    assert_close(
        found, with_grads(lambda *operands: looped(*operands, OFFS), x.double(), weight.double())
    )
    assert [each.stride() for each in found] == [each.stride() for each in stock]


def test_odd_calls_stay_stocks():
    x, weight, backwards = R(48, 16), R(4, 16, 24), torch.tensor([40, 3, 44, 48], dtype=torch.int32)
    expected = F.grouped_mm(x, weight, offs=backwards)
    with opforge.accelerate():
        assert_close(F.grouped_mm(x, weight, offs=backwards), expected)
        with pytest.raises(RuntimeError, match="multiple of 16 bytes"):
            F.grouped_mm(R(48, 15), R(4, 15, 24), offs=OFFS)
        with pytest.raises(RuntimeError, match="int32"):
            F.grouped_mm(x, weight, offs=OFFS.long())


def test_high_precision():
    x, weight, offs = R(900, 256), R(3, 256, 256), torch.tensor([2, 30, 900], dtype=torch.int32)
    with machines.forcing(int16=True), opforge.accelerate(), precision("high"):
        found = F.grouped_mm(x, weight, offs=offs)
    assert (
        LIMITS[torch.float32]
        < relative_error(found, looped(x.double(), weight.double(), offs))
        < ROUNDED_ROW_LIMIT
    )


def test_a_compiled_graph_checks_the_offsets():
    x, weight = R(48, 16).bfloat16(), R(4, 16, 24).bfloat16()
    run = torch.compile(
        lambda offs: F.grouped_mm(x, weight, offs=offs), backend="opforge", fullgraph=True
    )
    with opforge.explain() as calls:
        assert_close(run(OFFS), looped(x.double(), weight.double(), OFFS))
    assert ran(calls) == {"grouped_mm"}
    for bad in OFFS + 1, OFFS.flip(0), OFFS - 4:
        with pytest.raises(RuntimeError, match="offs"):
            run(bad)


@pytest.mark.parametrize("way", ["accelerate", "compile"])
def test_a_mixture_of_experts(way):
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 16,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
    }
    config = hf.MixtralConfig(
        vocab_size=50, num_hidden_layers=1, experts_implementation="grouped_mm", **sizes
    )
    block, x = hf.MixtralModel(config).layers[0].mlp, R(2, 30, 32)

    def step(run):
        return (output := run(x)), *torch.autograd.grad(output.square().sum(), block.parameters())

    expected = step(block)
    run = (
        torch.compile(block, backend="opforge")
        if way == "compile"
        else opforge.accelerate() and block
    )
    with opforge.explain() as calls:
        assert_close(step(run), expected)
    assert sum(each.op == "grouped_mm" and each.backend == "cpu" for each in calls) == 5


@kernel
def _work_kernel(
    team: Team, ends: Pointer, work: Pointer, count: Int, rows: Int, columns: Int, threads: Int
):
    """The multiply-adds for each term that each of so many threads would have."""
    for index in loop(0, threads):
        total = Variable(0)
        groups = grouped.Groups(ends, count, count * 0)
        extent, granules = Extent(rows, columns, rows), Extent(4, 16, 1)
        for own in grouped.own_partitions(
            Team(index, threads), groups, extent, granules, grouped._COSTS
        ):
            total += (own.rows[1] - own.rows[0]) * (own.columns[1] - own.columns[0])
        work[index] = total.get()


@pytest.mark.parametrize("threads", [4, 16, 128])
@pytest.mark.parametrize(
    "sizes", [[8192], [0] * 60 + [4000, 0, 30, 4000], [*range(40, 104)], [1] * 8 + [0] * 56]
)
def test_threads_share_uneven_groups_evenly(sizes, threads):
    ends, work = (
        torch.tensor([*itertools.accumulate(sizes)]),
        torch.zeros(threads, dtype=torch.int64),
    )
    jit.bind(_work_kernel, 1, ends, work, len(sizes), sum(sizes), 2048, threads)()
    assert work.sum() == sum(sizes) * 2048 and work.max() <= 1.15 * work.float().mean()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_results_that_are_streamed_past_the_caches(dtype):
    """Their rows begin at every alignment."""
    x, weights, experts = R(8400, 1001).to(dtype), R(8400, 2), torch.randint(9, (8400, 2))
    weights[0, 0] = torch.tensor(0x7FFFFFFF, dtype=torch.int32).view(torch.float32)

    def there_and_back(x, weights):
        rows, places = _experts.permute(x, experts, experts.numel())
        return _experts.unpermute(rows, places.view(experts.shape), weights)

    exact = with_grads(
        lambda x, weights: x * weights.sum(1, keepdim=True), x.double(), weights.double()
    )
    assert_close(with_grads(there_and_back, x, weights), exact, dtype)
