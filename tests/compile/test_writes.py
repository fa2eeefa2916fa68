"""Compiled functions that change their inputs write only the changed part, and do so once."""

import math

import pytest
import torch
import transformers as hf
from compiled import assert_same, compiled, explained, guard_pages, watched
from helpers import guarded

from opforge.program.expressions import evaluate
from opforge.program.records import BufferView, Step

R = torch.randn
CAPACITY = 50  # so that the part is far smaller than the cache


def operands(dtype=torch.float32, positions=(7, 3)):
    """Returns a cache that ends at an unreadable page, new values for it, and their positions."""
    generator = torch.Generator().manual_seed(0)
    cache, x = (torch.randint(99, (2, 3, n, 19), generator=generator) for n in (CAPACITY, 2))
    return guarded(cache.shape, dtype).copy_(cache), x.to(dtype), torch.tensor(positions)


def largest_buffer(program):
    """Returns the most elements of any buffer that is no input."""
    examples = [symbol.example for symbol in program.symbols]
    made = [view for view in program.buffers[program.inputs :] if type(view) is BufferView]
    return max((math.prod(evaluate(n, examples) for n in view.shape) for view in made), default=0)


def assert_in_place(function, make=operands, calls=(), **options):
    own, stock = make(), make()
    run = compiled(function, **options)
    for _ in range(2):
        with guard_pages(), watched() as ran:
            assert_same([run(*own), own], [function(*stock), stock])
    (program,) = ran.programs
    assert program.written_inputs
    assert largest_buffer(program) <= own[0].numel() // 10, str(program)
    assert set(ran.operators) == set(calls), str(program)


def every_spelling(cache, x, positions):
    cache.index_copy_(2, positions, x)
    cache[:, :, positions + 10] = x * 2
    cache[:, :, 20:22] = x
    cache[1, :, 5] = 3.0
    cache[0, :, 30:34:2].copy_(x[1, :1])
    cache[1].index_copy_(1, positions[0] + 30, x[0, :, :1])
    cache.narrow(2, 40, 2).add_(x)
    cache[:, 1, -1].zero_()
    cache[:, 2, -1].fill_(2)
    return cache[:, :, positions].sum(-1)


def through_other_shapes(cache, x, positions):
    cache.view(-1, 19)[positions] = x[0, 0]
    cache[1].view(-1, 19)[-positions] = x[1, 1]
    cache.transpose(1, 2)[:, 9] = x[:, :, 0]
    cache[positions % 2, :, positions] = x[:, :, 1]
    cache[:, positions[:, None] % 3, positions + 20] = x[:, :2]
    cache[:, 0, 44, positions] = x[0, 0, :, :2]
    return cache[:, :, 9] * 2


def reading_old_values(cache, x, positions):
    picked = cache[:, :, positions] * 2
    before = cache.clone()
    product = cache[0, 0, :9] @ x[0, 0].T
    cache[:, :, positions] = x
    cache[0, 0, :4] = cache[0, 0, 5:9]
    return picked + x, before[:, :, 7] - cache[:, :, 7], product + cache[0, 0, :9, :2].clone()


@pytest.mark.parametrize("function", [every_spelling, through_other_shapes, reading_old_values])
def test_only_the_changed_part_is_written(function):
    assert_in_place(function, calls=["remainder"] * (function is through_other_shapes))


def append(cache, x, positions):
    cache.index_copy_(2, positions, x)
    cache[:, :, 0] = x[:, :, 0]
    return cache[:, :, positions]


def test_any_dtype_is_written_in_place():
    assert_in_place(append, lambda: operands(torch.bfloat16))
    assert_in_place(append, lambda: operands(torch.int8), calls=["index", "clone", "copy_"])


def test_a_cache_may_be_part_of_a_larger_tensor():
    def make():
        cache, x, positions = operands()
        return cache[:, 1:, 2:], x[:, 1:], positions

    assert_in_place(append, make)


def test_the_last_of_equal_indices_wins_or_they_accumulate():
    def f(cache, x, positions):
        cache[:, :, positions] = x
        cache[0, 0].index_put_((positions + 1,), x[0, 0], accumulate=True)

    assert_in_place(f, lambda: operands(positions=(4, 4)), calls=["index", "index_put_"])


def test_a_number_may_be_copied_and_a_scalar_indexed():
    def f(row, rows, scalar, index):
        row.copy_(3)
        rows[1].copy_(4)
        scalar.index_copy_(0, index, rows[0, 0])

    own = R(4), R(3, 4), R(()), torch.tensor([0])
    stock = [tensor.clone() for tensor in own]
    with watched() as ran:
        assert_same([compiled(f)(*own), own], [f(*stock), stock])
    assert not ran.refusals


def test_a_graph_may_both_write_and_have_an_effect():
    def f(matrix):
        matrix[0] += 1
        return torch.linalg.inv(matrix)  # whose check for errors is an effect

    own, stock = torch.eye(4), torch.eye(4)
    assert_same([compiled(f)(own), own], [f(stock), stock])


def test_a_position_may_be_a_dynamic_number():
    def f(cache, x, start):
        cache[:, :, start : start + x.size(2)] = x
        return cache[:, :, : start + x.size(2)]

    run = compiled(f, dynamic=True)
    own, stock = operands()[0], operands()[0]
    for start, length in (4, 5), (9, 4), (13, 6):
        x = R(2, 3, length, 19)
        with watched() as ran:
            found = run(own, x, start)
        assert_same([found, own], [f(stock, x, start), stock])
        assert found.data_ptr() == own.data_ptr() and not largest_buffer(ran.programs[0])


def test_whole_inputs_may_be_swapped_or_accumulated():
    def f(a, b, total):
        kept = a.clone()
        a.copy_(b)
        b.copy_(kept)
        total += a.sum()
        return kept + 1

    own = R(40), R(40), R(())
    stock = [tensor.clone() for tensor in own]
    found, steps, others = explained(compiled(f), *own)
    assert_same([found, own], [f(*stock), stock])
    assert steps.count("copy_") == 3 and not others


@pytest.mark.parametrize("overlaps_when_traced", [False, True])
def test_inputs_may_share_memory(overlaps_when_traced):
    def f(written, read):
        written[1] += 5
        return read * 2

    def outcome(function, first):
        storage = torch.arange(40.0).view(10, 4)
        return function(storage[:4], storage[first : first + 4]), storage

    run = compiled(f)
    for first in [1] if overlaps_when_traced else [4, 1, 5]:
        with watched() as ran:
            assert_same(outcome(run, first), outcome(f, first))
        assert bool(ran.refusals) == (first == 1 and not overlaps_when_traced)


def counted(cache, x, positions, picks, between):
    cache[:, :, positions] += x
    cache[:, :, 0] += 1
    positions += 1
    return between(cache[0, 0, positions])[picks]


@pytest.mark.parametrize("between", [torch.relu, torch.atan], ids=["one segment", "several"])
def test_an_index_out_of_range_leaves_the_inputs_as_they_were(between):
    run = compiled(counted)
    own, stock = operands(), operands()
    good, bad = torch.tensor([1, 0]), torch.tensor([1, 2])
    for watching in lambda *args: args[0](*args[1:]), explained:
        with pytest.raises(
            IndexError, match="index 2 is out of bounds for dimension 0 with size 2"
        ):
            watching(run, *own, bad, between)
        assert_same(own, stock)
        assert_same([run(*own, good, between), own], [counted(*stock, good, between), stock])


@pytest.mark.parametrize("wrong", [CAPACITY, -1, 1 << 60])
def test_a_write_out_of_range_raises_and_writes_nothing(wrong):
    own = operands(positions=(3, wrong))
    with pytest.raises(IndexError, match=f"index {wrong} is out of bounds"):
        compiled(append)(*own)
    assert torch.equal(own[0], operands()[0])


@torch.library.custom_op("opforge_tests::misdeclared", mutates_args=())
def misdeclared(x: torch.Tensor) -> torch.Tensor:
    return x.double()


misdeclared.register_fake(torch.empty_like)


def test_pytorch_starts_over_from_the_old_values():
    def f(cache, x, positions):
        cache[:, :, positions] += x
        return misdeclared(cache[:, :, 7]) + 1

    own, stock = operands(), operands()
    with watched() as ran:
        assert_same([compiled(f)(*own), own], [f(*stock), stock])
    assert ran.refusals


def _polynomial(x, queue):
    """Its backward pass would rather save the queue itself than both coefficients."""
    return x[:, None] * (queue * 2) + x[:, None].square() * (queue + 1)


def scaled_by_old(queue, x):
    y = _polynomial(x, queue)
    queue[:2] = x.detach()
    return y


def scaled_by_new(queue, x):
    queue[:2] += x.detach()
    return _polynomial(x, queue)


def written_with_gradient(queue, x):
    queue[:2] = x * 2
    return queue.square()


@pytest.mark.parametrize("function", [scaled_by_old, scaled_by_new, written_with_gradient])
def test_gradients_use_the_values_of_their_own_call(function):
    def outcome(run):
        queue = start.clone()
        results = [run(queue, x), run(queue.detach() if queue.grad_fn else queue, x * 3)]
        return (
            results,
            queue,
            torch.autograd.grad(results[function is written_with_gradient].sum(), x),
        )

    start, x = R(30, 8), R(2, 8, requires_grad=True)
    with watched() as ran:
        assert_same(outcome(compiled(function)), outcome(function))
    assert not ran.refusals


def test_a_training_step_writes_in_place_too():
    def f(queue, x):
        y = x * queue[:2].exp()
        queue[:2] += x.detach()
        return y

    assert_in_place(f, lambda: (torch.ones(30, 8), torch.ones(2, 8, requires_grad=True)))


def test_autograd_notices_a_write_to_what_it_saved():
    cache, x, positions = operands()
    loss = (cache * R(19, requires_grad=True)).sum()
    compiled(append)(cache, x, positions)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@torch.no_grad()
def test_a_static_cache_of_transformers_is_never_copied():
    config = hf.LlamaConfig(
        vocab_size=60,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
    )
    model = hf.LlamaForCausalLM(config).eval()
    own, stock = (hf.StaticCache(config=config, max_cache_len=128) for _ in range(2))
    for cache in own, stock:
        model(torch.tensor([[5, 6, 7]]), past_key_values=cache)
    run = compiled(model, fullgraph=True)
    with watched() as ran:
        for token in torch.arange(8, 12).view(-1, 1, 1):
            found = run(token, past_key_values=own).logits
            assert_same(found, model(token, past_key_values=stock).logits, 10)
    assert_same(*([(layer.keys, layer.values) for layer in c.layers] for c in (own, stock)), 10)

    (program,) = set(ran.programs)
    assert not ran.operators
    assert largest_buffer(program) < own.layers[0].keys.numel() // 4
    caches = {buffer for buffer in program.written_inputs if program.buffers[buffer].shape[1:]}
    users = [
        step.name
        for step in program.work
        if isinstance(step, Step) and caches & {view.buffer for view in step.views}
    ]
    assert users == ["index_copy_", "index_copy_", "scaled_dot_product_attention"] * 2
