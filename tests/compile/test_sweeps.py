"""Seeded random programs give eager's results, gradients, layouts and effects on their inputs."""

import random

import pytest
import torch
import torch.nn.functional as F
from compiled import compiled

FLOATS, INTEGERS = (torch.float32,), (torch.int64, torch.int32)

# {a} is any tensor, and {b} broadcasts with it. {f} has floats, {i} integers and {m} booleans.
STATEMENTS = """
{a} + {b}; {a} - {b}; {a} * {b}; {a} / ({b}.abs() + 1); torch.maximum({a}, {b})
{a}.add({b}, alpha=2)
{a} > {b}; {a} == {b}; {a} <= 1; torch.where({a} > 0, {a}, {b}); {a}.masked_fill({b} < 0, 3)
{f}.tanh(); {f}.sigmoid(); F.gelu({f}); F.silu({f}); {a}.relu(); {f}.erf(); {f}.sin(); -{a}; 2 - {a}
({f} * {f} + 1).log(); ({f}.abs() + 1).rsqrt(); {f}.clamp(-2, 2).exp(); {a}.clamp(-3, 3) ** 3
{a} * {a}.size({d})
~{m}; {m} & ({m}.flip({d})); {m} | {m}; {i} ^ 5; {i} // 2; {a}.float(); {i}.int(); {i}.long()
{a}.bool(); {i} * 0.5
{a}.sum({d}); {a}.sum(-1, keepdim=True); {f}.mean(-1, keepdim=True); {f}.amax(-1); {a}.sum()
{f}.mean((-2, -1))
{f} - {f}.mean(-1, keepdim=True); {f}.softmax({d}); F.layer_norm({f}, {f}.shape[-1:], eps=0.1)
{a}.cumsum({d})
{a}.transpose({d}, -1); {a}.unsqueeze({d}); {a}.flatten(); {a}.reshape(-1, {a}.size(-1))
{a}.contiguous(); {a}.clone()
{a}[1:]; {a}[..., ::2]; {a}[..., :0]; {a}[-1]; {a}[..., -2:]; {a}[None].expand(2, *{a}.shape)
{a}.chunk(2, {d})[0]
{a}.diagonal(); {a}.unfold(-1, 2, 1); {a}.detach(); {a}.unbind({d})[0]; {a}.flip({d})
torch.cat([{a}, {b}], {d}); torch.stack([{a}, {a}], {d}); {f} @ {f}.mT
F.linear({f}, {f}[:3]).relu()
{a}[torch.arange({a}.size(0)) - 1]; {a}.index_select({d}, torch.arange(2))
{a}.gather(-1, ({a} > 0).long())
torch.ones_like({a}); torch.zeros({a}.shape); torch.full_like({a}, 2)
{a} + torch.arange({a}.size(-1))
{a}.add_({b}); {a}.mul_(2); {a}[1:].zero_(); {a}[..., 0].add_(1); {a}.copy_({b}); {a}.relu_()
"""
STATEMENTS = [each.strip() for each in STATEMENTS.replace("\n", ";").split(";") if each.strip()]


def inputs_of(seed, rows, columns, trains):
    """Floats are multiples of a quarter, so that most comparisons are exact."""
    generator = torch.Generator().manual_seed(seed)

    def drawn(*shape):
        return torch.randint(-8, 9, shape, generator=generator)

    floats = drawn(3, rows, columns) / 4, drawn(columns, rows).T / 4, drawn(columns + 1)[1:] / 4
    return [
        *(each.requires_grad_(trains) for each in floats),
        drawn(rows, columns),
        drawn(rows, 1) > 0,
    ]


def program(seed, trains):
    """Each statement is kept only if eager can run it, and no rounding decides its result."""
    rng, lines = random.Random(seed), []
    values = {f"v{at}": each for at, each in enumerate(inputs_of(seed, 5, 19, trains))}
    arguments, inexact = ", ".join(values), set()
    while len(lines) < 14:
        recent = [*values][-3:] * 3 + [*values]
        kinds = {"a": None, "b": None, "f": FLOATS, "i": INTEGERS, "m": (torch.bool,)}
        names = {
            key: rng.choice([it for it in recent if not dtypes or values[it].dtype in dtypes])
            for key, dtypes in kinds.items()
        }
        template, name = rng.choice(STATEMENTS), f"v{len(values)}"
        is_inexact = any(f"{{{key}}}" in template and names[key] in inexact for key in names)
        if is_inexact and any(
            each in template
            for each in ("<", ">", "==", "bool", "max", "relu", "abs", "clamp", "_(")
        ):
            continue
        statement = template.format(d=rng.choice([0, 1, -1]), **names)
        try:
            result = eval(statement, {"torch": torch, "F": F}, values)
        except (RuntimeError, IndexError):
            continue
        is_shared = "_(" in template and any(
            0 in each.stride() or each._base is result._base is not None
            for each in [result]
            if 0 in each.stride()
        )
        if is_shared or result.numel() > 20_000:
            continue
        if is_inexact or any(
            each in template
            for each in (
                "/",
                "tanh",
                "sig",
                "lu(",
                "erf",
                "sin",
                "log",
                "sqrt",
                "exp(",
                "mean",
                "soft",
                "norm",
            )
        ):
            inexact.add(name)
        values[name] = result
        lines.append(f"    {name} = {statement}")
    results = ", ".join([*values][-2:] + rng.sample([*values], 3))
    return "\n".join([f"def f({arguments}):", *lines, f"    return {results}"])


def outcome(function, inputs):
    results = function(*inputs)
    live = [each for each in results if each.requires_grad]
    loss = sum((each * torch.arange(each.numel()).view(each.shape).cos()).sum() for each in live)
    grads = torch.autograd.grad(loss, inputs[:3], materialize_grads=True) if live else ()
    return results, [*inputs, *grads]


def check(seed):
    trains, is_dynamic = seed % 2 == 1, seed % 4 >= 2
    exec(source := program(seed, trains), scope := {"torch": torch, "F": F})
    print(source)
    run, control = (
        compiled(scope["f"], dynamic=is_dynamic),
        torch.compile(scope["f"], backend="aot_eager", dynamic=is_dynamic),
    )
    for size in [(5, 19), (7, 70)][: 1 + is_dynamic]:
        try:
            expected = outcome(scope["f"], inputs_of(seed, *size, trains))
        except (RuntimeError, IndexError):
            continue  # such as for a saved tensor that was written to
        try:
            found = outcome(run, inputs_of(seed, *size, trains))
        except Exception:
            with pytest.raises(Exception):  # noqa: B017  (what PyTorch's tracing refuses for any back end)
                outcome(control, inputs_of(seed, *size, trains))
            continue
        for own, stock in zip([*found[0], *found[1]], [*expected[0], *expected[1]], strict=True):
            scale = (
                float(stock.detach().abs().max())
                if stock.numel() and stock.is_floating_point()
                else 0
            )
            torch.testing.assert_close(
                own,
                stock,
                rtol=0,
                atol=2e-5 * max(scale, 1) if scale else 2e-5 * stock.is_floating_point(),
            )
        for own, stock in zip(found[0], expected[0], strict=True):
            assert own.is_contiguous() or not stock.is_contiguous()


@pytest.mark.parametrize(
    "seed", [*range(24), *(pytest.param(each, marks=pytest.mark.slow) for each in range(24, 400))]
)
def test_random_program(seed):
    check(seed)
