"""Seeded random programs, which must give eager's results, gradients, layouts and aliases."""

import random
import string
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from compiled import (
    assert_elements_close,
    compiled,
    guard_pages,
    significant_strides,
    watched,
)
from helpers import guarded

from opforge.program import files
from opforge.testing.tolerance import LIMITS

HALVES = torch.bfloat16, torch.float16
# {a} is any tensor, and {b} broadcasts with it. {f} has floats, {i} integers and {m} booleans.
# {d} is an axis. `z` is a 0-d tensor that 16 bits cannot hold, and `s` is a Python float.
DTYPES = {
    "a": None,
    "b": None,
    "f": (torch.float32, *HALVES),
    "i": (torch.int64, torch.int32),
    "m": (torch.bool,),
}


def statements(text):
    return [each.strip() for each in text.replace("\n", ";").split(";") if each.strip()]


# Given the same operands, these give the same bits everywhere.
EXACT = statements("""
{a} + {b}; {a} - {b}; {a} * {b}; {a}.add({b}, alpha=2); -{a}; 2 - {a}; {a} * {a}.size({d})
~{m}; {m} & ({m}.flip({d})); {m} | {m}; {i} ^ 5; {i} // 2; {a}.float(); {i}.int(); {i}.long()
{i} * 0.5; {f} * z; z * {f}; {f} + z; {f} * s; s - {f}; {f} * {m}.sum(); {a} + {b}.flatten()[0]
{a}.sum({d}); {a}.sum(-1, keepdim=True); {a}.sum(); {a}.cumsum({d})
{a}.transpose({d}, -1); {a}.unsqueeze({d}); {a}.flatten(); {a}.reshape(-1, {a}.size(-1))
{a}.contiguous(); {a}.clone(); {a}.chunk(2, {d})[0]; {a}.clone().unsafe_chunk(2, {d})[0]
{a}[1:]; {a}[..., ::2]; {a}[..., :0]; {a}[-1]; {a}[..., -2:]; {a}[None].expand(2, *{a}.shape)
{a}.diagonal(); {a}.unfold(-1, 2, 1); {a}.detach(); {a}.unbind({d})[0]; {a}.flip({d})
{a}.flatten().clone()[1:].as_strided((2,), (1,), 0); {a}.clone().fill_diagonal_(1)
torch.cat([{a}, {b}], {d}); torch.stack([{a}, {a}], {d}); {f} @ {f}.mT
{a}[torch.arange({a}.size(0)) - 1]; {a}.index_select({d}, torch.arange(2))
torch.ones_like({a}); torch.zeros({a}.shape); torch.full_like({a}, 2)
{a} + torch.arange({a}.size(-1))
{a}[..., : {a}.size(-1) // 4]; {a}[..., : {a}.size(-1) % 3]; {a}[: max(1, {a}.size(0) // 4)] * 2
{a} * {a}[..., : {a}.size(-1) // 4].sum(0); {a} - {a}[..., ::7]; {a}[:: 4] + {a}
({a}[..., : max(1, {a}.size(-1) - 9)] + 1).sum(-1)
{a}.new_ones(2, max(1, {a}.size(-1) // 8)).cumsum(1)
{a} + {a}.size(-1) % 4; {a}[torch.arange({a}.size(0) // 4)[:, None], torch.arange(2)]
""")
# These may round differently from stock.
ROUNDED = statements("""
{f}.tanh(); {f}.sigmoid(); F.gelu({f}); F.silu({f}); {f}.erf(); {f}.sin();
{f}.atan(); ({f} * {f} + 1).log()
{a} / ({b} * {b} + 1); {f} / z; {f} / s; {f} / ({m}.sum() + 1); ({f} * {f} + 1).rsqrt()
{f}.mean(-1, keepdim=True); {f}.mean((-2, -1)); {f} - {f}.mean(-1, keepdim=True); {f}.softmax({d})
F.layer_norm({f}, {f}.shape[-1:], eps=0.1); F.group_norm({f}, 1, torch.ones({f}.size(1)), eps=0.1)
F.layer_norm({f}, {f}.shape[-1:], torch.ones({f}.size(-1)), eps=0.1)
{f} * F.avg_pool1d({f}, 4).sigmoid(); F.avg_pool2d({f}, 3); {f} + F.avg_pool2d({f}, 4)
F.conv1d({f}, {f}.new_ones(2, {f}.size(-2), 3), stride=4)
(({f}[None] @ {f}[None].mT / 64).softmax(-1) @ {f}[None])[0]
""")
# A rounding error could decide the results of these, so their operands must have none.
DISCONTINUOUS = statements("""
{a} > {b}; {a} == {b}; {a} <= 1; torch.where({a} > 0, {a}, {b}); {a}.masked_fill({b} < 0, 3)
torch.maximum({a}, {b}); {a}.relu(); {a}.abs(); {a}.clamp(-3, 3) ** 2; {f}.amax(-1); {a}.bool()
{f}.bfloat16(); {f}.bfloat16(); {f}.half(); F.linear({f}, {f}[:3]).relu(); F.max_pool2d({f}, 3)
{a}.gather(-1, ({a} > 0).long()); {f}.detach().topk(max(1, {f}.size(-1) // 4)).values.sum(-1)
{a}.add_({b}); {a}.mul_(2); {a}[1:].zero_(); {a}[..., 0].add_(1); {a}.copy_({b}); {a}.relu_()
{a}.index_copy_({d}, torch.arange(2), {a}.narrow({d}, 1, 2) * 2); {a}[-1].copy_({a}[0])
{a}.index_put_((torch.arange(2) - 1,), {a}[1].clone()); {a}.mT[:2].fill_(3)
""")

# Of rows and columns. With the small ones, derived sizes are 0 or 1.
SIZES = (5, 19), (7, 70), (4, 7), (7, 6), (9, 3)
LENGTH = 10  # of a program, in statements
# The `dynamic` of a program, and whether it trains. The kinds that trace slowly are the rarer.
KINDS = [
    *[(False, False), (False, True), (True, False)] * 4,
    *[(False, False), (False, True), (None, False), (True, True)],
]
NAMES = {"torch": torch, "F": F}


class Call(NamedTuple):
    rows: int
    columns: int
    offset: int  # of every input in its storage
    scalar: float


class Case:
    """One program, how it is compiled, and the calls that it gets."""

    def __init__(self, seed):
        self.seed = seed
        self.dynamic, self.trains = KINDS[seed % len(KINDS)]
        self.autocasts = seed % 3 == 0
        self.guards_end = seed % 5 != 0
        rng = random.Random(seed)
        first, second = rng.sample(SIZES, 2)
        self.calls = [Call(*first, 2 if self.dynamic else 0, 0.5)]
        if self.dynamic is False:
            self.calls.append(Call(*first, 3, 0.5))
        else:
            self.calls.append(Call(*second, 3, rng.choice([0.5, 2.25])))
        with self.autocast():
            self._write(rng)

    def autocast(self):
        return torch.autocast("cpu", enabled=self.autocasts, cache_enabled=False)

    def inputs(self, call):
        """Floats are multiples of a quarter, so that most arithmetic is exact."""
        generator = torch.Generator().manual_seed(self.seed)

        def drawn(dtype, *shape):
            values = torch.randint(-8, 9, shape, generator=generator)
            values = (
                values / 4
                if dtype.is_floating_point
                else values > 0
                if dtype is torch.bool
                else values
            )
            storage = guarded((call.offset + values.numel(),), dtype, at_end=self.guards_end)
            return storage[call.offset :].view(shape).copy_(values).detach()

        floats = [
            drawn(torch.float32, 3, call.rows, call.columns),
            drawn(torch.float32, call.columns, call.rows).T.detach(),
            drawn(torch.float32, call.columns),
        ]
        return [
            *(each.requires_grad_(self.trains) for each in floats),
            drawn(torch.int64, call.rows, call.columns),
            drawn(torch.bool, call.rows, 1),
        ]

    def _write(self, rng):
        """Keeps a statement only if eager can run it, and no rounding decides its result."""
        values = {f"v{at}": each for at, each in enumerate(self.inputs(self.calls[0]))}
        lines = [f"def f({', '.join(values)}, z, s):"]
        scalars = {"z": _zero_dimensional(), "s": self.calls[0].scalar}
        inexact = set()
        while len(lines) <= LENGTH:
            template = rng.choice(EXACT + ROUNDED + DISCONTINUOUS)
            fields = {field for _, field, _, _ in string.Formatter().parse(template)}
            recent = [*values][-3:] * 3 + [*values]
            operands = {
                field: rng.choice([it for it in recent if not dtypes or values[it].dtype in dtypes])
                for field, dtypes in DTYPES.items()
                if field in fields
            }
            has_inexact = not inexact.isdisjoint(operands.values())
            is_repeated = any(0 in values[name].stride() for name in operands.values())
            if template in DISCONTINUOUS and (has_inexact or ("_(" in template and is_repeated)):
                continue
            statement = template.format(d=rng.choice([0, 1, -1]), **operands)
            try:
                result = eval(statement, NAMES | scalars, values)
            except (RuntimeError, IndexError, ValueError):
                continue
            if result.numel() > 20_000:
                continue
            name = f"v{len(values)}"
            if has_inexact or template in ROUNDED:
                inexact.add(name)
            values[name] = result
            lines.append(f"    {name} = {statement}")
        results = [*values][-2:] + rng.sample([*values], 4)
        self.source = "\n".join([*lines, f"    return {', '.join(results)}"])
        self.has_halves = any(each.dtype in HALVES for each in values.values())
        self.rounds_halves = any(values[name].dtype in HALVES for name in inexact)

    def outcome(self, function, call):
        """Returns the results, the inputs as the call left them, and the gradients."""
        inputs = self.inputs(call)
        with self.autocast():
            results = function(*inputs, _zero_dimensional(), call.scalar)
        live = [each for each in results if each.requires_grad]
        loss = sum(
            (each * torch.arange(each.numel()).view(each.shape).cos()).sum() for each in live
        )
        grads = torch.autograd.grad(loss, inputs[:3], materialize_grads=True) if live else ()
        return [*results, *inputs], grads

    def assert_agree(self, found, expected):
        for part, is_coarse in enumerate([self.rounds_halves, self.has_halves]):
            limit = 4 * LIMITS[torch.bfloat16 if is_coarse else torch.float32]
            for own, stock in zip(found[part], expected[part], strict=True):
                assert_elements_close(own, stock, limit)
        for own, stock in zip(found[0], expected[0], strict=True):
            assert significant_strides(own) == significant_strides(stock), "the strides differ"
        assert _aliases(found[0]) == _aliases(expected[0]), "other results share memory"


def _zero_dimensional():
    return torch.tensor(4099 / 2048)


def _aliases(tensors):
    """Returns, for each tensor that has elements, the place of the first with its storage."""
    storages = [each.untyped_storage().data_ptr() for each in tensors if each.numel()]
    return [storages.index(each) for each in storages]


def check(seed):
    """Raises for a fault of ours. Otherwise returns who ran the program, or why none could."""
    case = Case(seed)
    print(f"dynamic={case.dynamic}, autocast={case.autocasts}, {case.calls}\n{case.source}")
    exec(case.source, scope := dict(NAMES))
    expected = {}
    for call in case.calls:
        try:
            expected[call] = case.outcome(scope["f"], call)
        except (RuntimeError, IndexError, ValueError):
            continue  # such as for a saved tensor that was written to, or sizes that do not fit

    def try_all(run):
        for call, wanted in expected.items():
            case.assert_agree(case.outcome(run, call), wanted)

    try:
        with guard_pages(case.guards_end), watched() as ran:
            try_all(compiled(scope["f"], dynamic=case.dynamic))
    except Exception:
        torch.compiler.reset()
        try:
            try_all(torch.compile(scope["f"], backend="aot_eager", dynamic=case.dynamic))
        except Exception:
            return "aot_eager fails too"
        raise
    with tempfile.TemporaryDirectory() as folder:
        for program in ran.programs:
            files.save(program, path := Path(folder, "program.json"))
            assert files.load(path) == program
    if not expected:
        return "eager fails"
    return f"on PyTorch: {ran.refusals[0]}" if ran.refusals else "passed"
