"""`npu_fusion_attention` against one head at a time in float64."""

import itertools
import math

import pytest
import torch
from helpers import DTYPES, assert_close, ran
from hypothesis import given
from hypothesis import strategies as st

import opforge
from opforge.backends.reference.dropout import philox_words
from opforge.ops.attention import _fusion_attention
from opforge.runtime import memory
from opforge.spec import philox

attention = opforge.ops.npu_fusion_attention
gen_mask = opforge.ops._npu_dropout_gen_mask
B, N, SHARED, ROWS, COLUMNS, D = 2, 4, 2, 3, 5, 8
SCORES = B, N, ROWS, COLUMNS
LAYOUTS = {
    "BNSD": lambda x: x,
    "BSND": lambda x: x.transpose(1, 2),
    "BSH": lambda x: x.transpose(1, 2).flatten(2),
    "SBH": lambda x: x.permute(2, 0, 1, 3).flatten(2),
    "TND": lambda x: x.transpose(1, 2).flatten(0, 1),
}
TOTALS = {"actual_seq_qlen": [ROWS, 2 * ROWS], "actual_seq_kvlen": [COLUMNS, 2 * COLUMNS]}


def inputs(dtype=torch.float32):
    shapes = (B, N, ROWS, D), (B, SHARED, COLUMNS, D), (B, SHARED, COLUMNS, D + 1)
    return [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]


def oracle(q, k, v, scale=1.0, pse=0, hidden=False, noise=1, sink=None):
    """Returns the output, the peaks and the sums."""
    group = torch.arange(q.shape[1]) // (q.shape[1] // k.shape[1])
    scores = scale * (torch.einsum("bnqd,bnkd->bnqk", q.double(), k.double()[:, group]) + pse)
    weights = torch.where(torch.as_tensor(hidden), 0, scores.exp())
    total = weights.sum(-1, keepdim=True) + (0 if sink is None else sink.exp()[:, None, None])
    peak = weights.amax(-1, keepdim=True)
    output = (weights / total * noise) @ v.double()[:, group]
    return output, *(each.expand(-1, -1, -1, 8) for each in (peak.log(), total / peak))


def with_grads(output, leaves):
    return output, torch.autograd.grad(output.double().sin().sum(), leaves)


@pytest.mark.parametrize(("layout", "dtype"), list(itertools.product(LAYOUTS, DTYPES)))
def test_layouts(layout, dtype, backend):
    leaves, arrange = inputs(dtype), LAYOUTS[layout]
    results = attention(*map(arrange, leaves), N, layout, scale=0.3, **TOTALS)
    output, *statistics = oracle(*leaves, 0.3)
    assert results[0].dtype is dtype and results[0].is_contiguous()
    assert_close(with_grads(results[0], leaves), with_grads(arrange(output), leaves), dtype)
    shape = (B * ROWS, N, 8) if layout == "TND" else (B, N, ROWS, 8)
    assert_close(results[1:3], [each.reshape(shape) for each in statistics])
    assert results[3].numel() == 0 and results[4:] == (0, 0, math.prod(SCORES))


@pytest.mark.parametrize(
    ("options", "is_visible"),
    [
        ({"sparse_mode": 1, "next_tockens": 0}, lambda row, column: column != 1),
        ({"next_tockens": 1, "pre_tockens": 0}, lambda row, column: column in {row, row + 1} - {1}),
        ({"sparse_mode": 2}, lambda row, column: column <= row),
        ({"sparse_mode": 3}, lambda row, column: column <= row + 2),
        (
            {"sparse_mode": 4, "pre_tockens": 1, "next_tockens": 0},
            lambda row, column: column in (row + 1, row + 2),
        ),
    ],
)
def test_masks(options, is_visible, backend):
    leaves, mask = inputs(), (torch.arange(COLUMNS) == 1).expand(ROWS, -1)
    hidden = [[not is_visible(row, column) for column in range(COLUMNS)] for row in range(ROWS)]
    for each in mask, mask.byte():
        found = attention(*leaves, N, "BNSD", atten_mask=each, **options)[0]
        assert_close(found, oracle(*leaves, hidden=hidden)[0])
    assert_close(attention(*leaves, N, "BNSD", **options)[0], oracle(*leaves)[0])


def test_a_row_with_nothing_visible_is_zero(backend):
    leaves, mask = inputs(), (torch.arange(ROWS) == 1)[:, None].expand(-1, COLUMNS)
    output, grads = with_grads(attention(*leaves, N, "BNSD", atten_mask=mask)[0], leaves)
    assert not output[:, :, 1].any() and all(grad.isfinite().all() for grad in grads)


def test_the_bias_is_scaled_and_the_sink_is_not(backend):
    leaves = [
        *inputs(),
        torch.randn(1, N, ROWS, COLUMNS).requires_grad_(),
        torch.randn(N).requires_grad_(),
    ]
    options = {"scale": 0.5, "pse": leaves[3], "sink": leaves[4]}
    found, expected = attention(*leaves[:3], N, "BNSD", **options), oracle(*leaves[:3], **options)
    assert_close(with_grads(found[0], leaves), with_grads(expected[0], leaves), torch.float32)


def test_sequences_of_different_lengths(backend):
    q, k, v = torch.randn(3, 7, N, D)
    totals = dict.fromkeys(TOTALS, (2, 2, 7))
    options = {"atten_mask": torch.ones(1, 1).bool(), "sparse_mode": 3, "softmax_layout": "TND"}
    found = attention(q, k, v, N, "TND", **totals, **options)
    for span in slice(0, 2), slice(2, 7):
        own = [each[span].transpose(0, 1)[None] for each in (q, k, v)]
        expected = oracle(*own, hidden=torch.ones(len(q[span]), len(q[span])).triu(1).bool())
        assert_close([each[span] for each in found[:3]], list(map(LAYOUTS["TND"], expected)))


def test_dropout_uses_the_mask_of_its_seed_and_offset(backend):
    leaves = inputs()
    torch.manual_seed(1)
    output, *_, seed, offset, numel = attention(*leaves, N, "BNSD", keep_prob=0.75)
    bits = gen_mask(output, SCORES, 0.25, seed, offset)
    kept = torch.tensor([bits[at // 8] >> at % 8 & 1 for at in range(numel)]).view(SCORES)
    assert bits.shape == (16,) and 0.6 < kept.float().mean() < 0.9
    expected = oracle(*leaves, noise=kept.double() / 0.75)[0]
    assert_close(with_grads(output, leaves), with_grads(expected, leaves), torch.float32)
    assert not torch.equal(attention(*leaves, N, "BNSD", keep_prob=0.75)[0], output)
    torch.manual_seed(1)
    for replay in {"seed": seed, "offset": offset}, {"dropout_mask": bits}, {}:
        assert torch.equal(attention(*leaves, N, "BNSD", keep_prob=0.75, **replay)[0], output)
    assert not gen_mask(output, [999], 1.0, 1, 2).any()


@st.composite
def calls(draw):
    """Any sizes, with masks that broadcast in any way and hide little or nearly everything."""
    pick = lambda *choices: draw(st.sampled_from(choices))  # noqa: E731
    batch, shared, group = pick(1, 2), pick(1, 2), pick(1, 3)
    rows, columns, width = pick(1, 3, 9, 33, 70, 530), pick(7, 24, 65, 200, 450), pick(1, 16, 40)
    scores = batch, shared * group, rows, columns

    def noise():
        return torch.rand([pick(1, size) for size in scores][pick(0, 0, 1, 2, 3, 4) :])

    shapes = (*scores[:3], width), (batch, shared, columns, width), (batch, shared, columns, 9)
    options = {
        "atten_mask": pick(None, noise() < pick(0.2, 0.97)),
        "pse": pick(None, noise().where(noise() > pick(0, 0.5, 0.97), -math.inf)),
        "sink": pick(None, torch.randn(scores[1])),
        "sparse_mode": pick(0, 1, 2, 3, 4),
        "pre_tockens": pick(2**31 - 1, 60, 5, -1),
        "next_tockens": pick(0, 3, 40, -2),
        "keep_prob": pick(1.0, 0.7),
        "dropout_mask": pick(None, torch.randint(256, [-(-math.prod(scores) // 8)]).byte()),
        "scale": 0.3,
        "seed": 5,
    }
    return [torch.randn(shape) for shape in shapes], options, pick(1, 2, 5)


@given(calls())
def test_the_kernels_agree_with_the_reference(call):
    tensors, options, threads = call
    torch.set_num_threads(threads)

    def run(backend, dtype):
        leaves = [each.detach().to(dtype).requires_grad_() for each in tensors]
        with opforge.backend(backend):
            output, *statistics = attention(*leaves, len(leaves[0][0]), "BNSD", **options)[:3]
            grads = with_grads(output, leaves)[1]
        # As one, since a row that sees a single key has gradients that cancel to exactly 0.
        return output, statistics, torch.cat([each.flatten() for each in grads])

    assert_close(run("cpu", torch.float32), run("reference", torch.float64))


def test_peaks_that_keep_rising_and_scores_that_would_overflow():
    query, value = torch.ones(1, 1, 20, 1), torch.randn(1, 1, 1000, 4)
    key = (1e4 + torch.arange(1000) / 4).view(1, 1, -1, 1)
    for keys in key, key.flip(2), -key:
        expected = (query @ keys.mT).double().softmax(-1) @ value.double()
        assert_close(attention(query, keys, value, 1, "BNSD")[0], expected)


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_gradients_of_rows_with_one_high_score_survive_16_bits(dtype):
    key = torch.eye(COLUMNS, D).expand(B, SHARED, -1, -1)
    query, value = 9 * key[:, :1, :ROWS].repeat(1, N, 1, 1), torch.randn(key.shape)
    leaves = [each.to(dtype).requires_grad_() for each in (query, key, value)]
    outputs = attention(*leaves, N, "BNSD")[0], oracle(*leaves)[0]
    assert_close(*(torch.autograd.grad(each.sum(), leaves) for each in outputs))


def test_a_row_under_the_most_negative_bias_is_uniform_in_both_passes():
    leaves, pse = inputs(), torch.full((ROWS, COLUMNS), torch.finfo().min)
    found = with_grads(attention(*leaves, N, "BNSD", pse=pse)[0], leaves[2:])
    assert_close(found, with_grads(oracle(*leaves, scale=0)[0], leaves[2:]))


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_bad_number_spoils_only_what_depends_on_it(bad):
    query, key, value = (each.detach() for each in inputs())
    expected = oracle(query, key, value, hidden=(hidden := torch.arange(COLUMNS)[None] == 3))[0]
    query[0, 1, 2, 0] = key[:, :, 3] = bad
    expected[0, 1, 2] = math.nan
    assert_close(attention(query, key, value, N, "BNSD", atten_mask=hidden)[0], expected)


def test_memory_is_linear_in_the_length(monkeypatch):
    sizes = []
    for name in "empty", "workspace":

        def counted(shape, *dtype, allocate=getattr(memory, name)):  # noqa: B008
            sizes.append(torch.tensor(shape).prod())
            return allocate(shape, *dtype)

        monkeypatch.setattr(memory, name, counted)
    x = torch.randn(1, 1, 4096, 8, requires_grad=True)
    options = {"atten_mask": torch.ones(1).bool(), "sparse_mode": 2, "keep_prob": 0.9}
    with torch.profiler.profile(profile_memory=True) as profile:
        attention(x, x, x, 1, "BNSD", **options)[0].sum().backward()
    assert max(*sizes, *(each.cpu_memory_usage / 4 for each in profile.events())) < 4096**2 / 8


def test_second_derivatives_and_transforms():
    leaves = [*inputs(), torch.randn(N, requires_grad=True)]

    def penalised(function):
        grads = torch.autograd.grad(function(*leaves).sin().sum(), leaves, create_graph=True)
        return torch.autograd.grad(sum(each.square().sum() for each in grads), leaves)

    def ours(*tensors):
        return attention(*tensors[:3], N, "BNSD", sink=tensors[3], scale=0.3)[0]

    def exact(*tensors):
        return oracle(*tensors[:3], sink=tensors[3].double(), scale=0.3)[0]

    assert_close(penalised(ours), penalised(exact))
    stacked = [torch.stack([each, -each]).detach() for each in leaves]
    assert_close(torch.vmap(ours)(*stacked), torch.vmap(exact)(*stacked))
    point, direction = zip(*stacked, strict=True)
    assert_close(*(torch.func.jvp(each, point, direction)[1] for each in (ours, exact)))


def test_opcheck():
    operands = *inputs(), torch.randn(ROWS, COLUMNS, requires_grad=True), None, None
    options = torch.tensor([1, 2]), None, 0.5, 1.0, 0.2, 9, 0, True, [], [], [2, 0, 1, 3], False
    torch.library.opcheck(torch.ops.opforge._attention, ("attention", *operands, *options))


@pytest.mark.parametrize(
    ("layout", "options"),
    [
        ("BSH", {}),
        ("BNSD", {"atten_mask": torch.ones(1).bool(), "sparse_mode": 2}),
        ("SBH", {"atten_mask": torch.ones(1).bool(), "sparse_mode": 3, "pse": torch.randn(SCORES)}),
        ("TND", {"atten_mask": torch.ones(ROWS, COLUMNS).triu().bool(), **TOTALS}),
    ],
)
def test_the_path_that_a_gpu_takes(layout, options, monkeypatch):
    leaves = inputs()

    def run():
        results = attention(*map(LAYOUTS[layout], leaves), N, layout, scale=0.3, **options)
        assert results[0].is_contiguous()
        return with_grads(results[0], leaves), results[1:3]

    expected = run()
    monkeypatch.setattr(_fusion_attention, "_suits_stock", lambda _: True)
    with opforge.explain() as calls:
        assert_close(run(), expected)
    assert ran(calls, "torch") == {"npu_fusion_attention"} and not ran(calls)


@pytest.mark.slow
def test_more_than_2_to_the_32_scores():
    length = 66_000
    query, value = torch.zeros(1, 1, length, 1), torch.randn(1, 1, length, 8)
    found = attention(query, query, value, 1, "BNSD", keep_prob=0.5, seed=1)[0]
    counters = torch.arange((length - 1) * length // 8, length**2 // 8)
    words = philox_words(counters, torch.tensor(1), torch.tensor(0))
    kept = torch.stack([words & 0xFFFF, words >> 16], -1).flatten() >= philox.threshold(0.5)
    assert_close(found[0, 0, -1], 2 / length * kept.double() @ value[0, 0].double())


def test_it_compiles():
    leaves, mask = inputs(), torch.rand(ROWS, COLUMNS) < 0.3

    def function(*leaves):
        return attention(*leaves, N, "BNSD", atten_mask=mask)[0]

    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    assert_close(with_grads(compiled(*leaves), leaves), with_grads(function(*leaves), leaves))


@pytest.mark.parametrize(
    "bad",
    [
        {"input_layout": "NBSD"},
        {"head_num": 3},
        {"keep_prob": 0.0},
        {"sparse_mode": 7},
        {"prefix": [1, 99], "sparse_mode": 5, "atten_mask": torch.ones(1).bool()},
        {"prefix": [1]},
        {"softmax_layout": "BSH"},
        {"padding_mask": torch.ones(1)},
        {"key": torch.ones(B, SHARED, COLUMNS, D + 1)},
        {"key": torch.ones(B, 3, COLUMNS, D)},
        {"value": torch.ones(B, SHARED, COLUMNS + 1, D)},
        {"value": torch.ones(B, SHARED, COLUMNS, D).half()},
        {"pse": torch.ones(ROWS, ROWS)},
        {"sink": torch.ones(N + 1)},
        {"atten_mask": torch.ones(ROWS, COLUMNS)},
        {"atten_mask": torch.ones(ROWS, ROWS).bool()},
        {"dropout_mask": torch.ones(2).byte()},
        {"actual_seq_qlen": [4, 3], "input_layout": "TND"},
        {"actual_seq_kvlen": None, "input_layout": "TND"},
    ],
)
def test_a_bad_argument_is_named_before_the_generator_moves(bad):
    arrange = LAYOUTS.get(bad.get("input_layout"), LAYOUTS["BNSD"])
    valid = dict(zip(("query", "key", "value"), map(arrange, inputs()), strict=True))
    valid |= {"head_num": N, "input_layout": "BNSD", "keep_prob": 0.5, **TOTALS}
    state = torch.get_rng_state()
    with pytest.raises(RuntimeError, match=next(iter(bad))):
        attention(**valid | bad)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("options", "seen"),
    [
        ({"sparse_mode": 6, "prefix": [2, 0]}, ["110 111", "1100 1110 1111"]),
        ({"sparse_mode": 6, "prefix": [3, 3]}, ["111 111", "1110 1110 1111"]),
        ({"sparse_mode": 7, "pre_tockens": 1, "next_tockens": 0}, ["110 111", "1100 0110 0011"]),
        ({"sparse_mode": 8, "pre_tockens": 0, "next_tockens": 0}, ["010 001", "1000 1100 1110"]),
    ],
)
def test_modes_with_a_mask_for_each_sequence(options, seen, backend):
    """With equal scores, and a feature for each key, the output shows which keys were seen."""
    query, key, value = (
        torch.zeros(5, 1, 2),
        torch.zeros(7, 1, 2),
        torch.eye(4)[[0, 1, 2, 0, 1, 2, 3], None],
    )
    totals = {
        "actual_seq_qlen": [2, 5],
        "actual_seq_kvlen": [3, 7],
        "atten_mask": torch.ones(1).bool(),
    }
    found = attention(query, key, value, 1, "TND", **totals, **options)[0][:, 0] > 0
    rows = [row.ljust(4, "0") for each in seen for row in each.split()]
    assert found.tolist() == [[digit == "1" for digit in row] for row in rows]
    if "prefix" in options:
        batch = (
            each[-size:].expand(2, -1, -1, -1) for each, size in ((query, 3), (key, 4), (value, 4))
        )
        options = options | {"atten_mask": totals["atten_mask"], "sparse_mode": 5}
        own = attention(*batch, 1, "BSND", **options)[0]
        assert torch.equal(own[1, :, 0] > 0, found[2:])
