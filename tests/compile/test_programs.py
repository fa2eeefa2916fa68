"""A program is one value that prints, compares, survives the disk, and needs no front end."""

import json
import math
from pathlib import Path

import pytest
import torch
from compiled import assert_same, compiled, watched
from helpers import run_python

from opforge.program import files
from opforge.program.expressions import SizeExpression, SizeTable, evaluate, symbol
from opforge.program.files import ProgramFileError
from opforge.program.guarded import GuardedRunner, GuardError

R = torch.randn
STORED = Path(__file__).parents[1] / "stored" / "program-v1"


def program_of(function, *args, **options):
    torch.compiler.reset()
    with watched() as ran:
        compiled(function, fullgraph=True, **options)(*args)
    (program,) = ran.programs
    return program


def reloaded(program, folder):
    files.save(program, folder / "program.json")
    return files.load(folder / "program.json")


def test_a_program_prints_its_buffers_guards_and_work():
    def f(cache, x):
        cache[1] = x.sum(0).atan()
        return x[1:]

    torch._dynamo.mark_dynamic(x := R(5, 4), 0, min=3, max=99)
    assert str(program_of(f, R(9, 4), x)).splitlines() == [
        "symbol s0 = %0, such as 5",
        "guard s0 >= 3",
        "guard s0 <= 99",
        "input %0",
        "input %1: float32[s0, 4] strides (4, 1)",
        "input %2: float32[9, 4] strides (4, 1)",
        "buffer %3: float32[4] strides (1,)",
        "%3 = step graph::column_sums(%1, 1)  # sum",
        "buffer %4: float32[4] strides (1,)",
        "%4 = call aten::atan(%3)  # atan",
        "%2+(4) = step formula(<load>, [4, 1, 1], failed, [%4]) writes %2  # copy_",
        "return [%1+(4)[-1 + s0, 4] strides (4, 1)]",
    ]


def test_programs_are_equal_exactly_if_they_do_the_same(tmp_path):
    def scaled(factor, constant=1.0):
        return program_of(lambda x: x.cumsum(0).fmod(factor) * torch.tensor([constant] * 9), R(9))

    programs = [*map(scaled, (0.0, -0.0, 0, math.nan)), scaled(0.0, math.nan)]
    assert len(set(programs)) == len(programs)
    assert scaled(0.0) == programs[0]
    assert [reloaded(program, tmp_path) for program in programs] == programs


def test_every_kind_of_size_is_computed_as_python_would(tmp_path):
    def sizes(x):
        n, m = x.shape
        integers = n * m - 3, -n // 4, n % m, 2**n, torch.sym_max(n, 9), torch.sym_min(n, m), n & 6
        floats = (
            n / m,
            math.ceil(n / 4),
            math.floor(n / 3),
            int(n * 0.7),
            round(n / 3),
            math.sqrt(m),
        )
        return x + 1, *integers, *floats, n > m, torch.sym_ite(n > m, n, m + 1), abs(m - n)

    run = compiled(sizes, dynamic=True, fullgraph=True)
    with watched() as ran:
        for x in R(5, 7), R(14, 3):
            assert_same(run(x), sizes(x))
    (program,) = set(ran.programs)
    assert_same(GuardedRunner(reloaded(program, tmp_path))(*ran.inputs[-1])[0], x + 1)


def test_a_table_of_sizes_keeps_integers_and_floats_apart():
    sizes = [SizeExpression("*", symbol(0), factor) for factor in (2, 2.0)]
    table = SizeTable(1)
    getter = table.getter([*sizes, 1, 1.0, True])
    assert repr(getter(table.evaluate([3]))) == "(6, 6.0, 1, 1.0, True)"
    assert repr([evaluate(size, [3]) for size in sizes]) == "[6, 6.0]"


def test_a_stored_program_runs_without_dynamo_or_sympy():
    run_python(
        code=f"""
        import sys, torch
        from opforge.program import files, guarded
        run = guarded.GuardedRunner(files.load({str(STORED / "program.json")!r}))
        calls = torch.load({str(STORED / "calls.pt")!r})
        found = [run(*inputs) for inputs, _, _ in calls]
        assert not {{"sympy", "torch._dynamo", "opforge.compile"}} & sys.modules.keys()
        for own, (inputs, outputs, cache) in zip(found, calls, strict=True):
            torch.testing.assert_close((own, inputs[4]), (outputs, cache), rtol=1e-4, atol=1e-5)
        """
    )


def test_inputs_that_fail_a_guard_are_refused():
    def f(x, y):
        return (x * 2 if x.size(0) % 2 else x * 3) + y.as_strided((4,), (1,), 0)

    torch._dynamo.mark_dynamic(x := R(5, 4), 0)
    run = GuardedRunner(program_of(f, x, y := R(4)))
    assert_same(run(7, x := R(7, 4), y), [f(x, y)])
    wrong = {
        "expected 3 inputs": (x, y),
        r"needs \(s0 % 2\)": (6, R(6, 4), y),
        "needs s0 >= 2": (1, R(1, 4), y),
        "must be a number": (7.0, x, y),
        r"must be float32\[9, 4\]": (9, x, y),
        r"strides \(1, 7\)": (7, R(4, 7).T, y),
        "is float16": (7, x.half(), y),
        "must be a plain, strided CPU tensor": (7, x.to("meta"), y),
        "of 1 axes": (7, x, None),
        "storage_offset": (7, x, R(5)[1:]),
    }
    for message, inputs in wrong.items():
        with pytest.raises(GuardError, match=message):
            run(*inputs)


def _with_header(**changes):
    return lambda text: json.dumps(json.loads(text) | changes)


def _rewritten(old, new):
    """Changes the program, and gives it the right checksum."""

    def change(text):
        assert old in text
        document = json.loads(text.replace(old, new))
        return json.dumps(document | {"sha256": files._checksum(document["program"])})

    return change


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: "", "damaged"),
        (lambda text: text[:-500], "damaged"),
        (lambda text: text.replace("16", "17", 1), "checksum"),
        (lambda text: "[1, 2]", "not an opforge program"),
        (_with_header(version=None), "damaged"),
        (_with_header(version=files.VERSION + 1), "upgrade opforge"),
        (_rewritten("aten::cumsum", "mine::cumsum"), "needs mine::cumsum"),
        (_rewritten("aten::cumsum", "aten::cumsum.overloads"), "needs aten::cumsum.overloads"),
        (_rewritten("graph::linear", "graph::newer"), "needs graph::newer"),
        (_rewritten('{"window"', '{"print"'), "damaged"),
        (_rewritten('"torch.float64"', '"torch.load"'), "damaged"),
        (_rewritten('["//"', '["print"'), "damaged"),
    ],
)
def test_a_file_that_we_cannot_run_says_why(change, message, tmp_path):
    (path := tmp_path / "program.json").write_text(change((STORED / "program.json").read_text()))
    with pytest.raises(ProgramFileError, match=f"cannot load .*program.json: .*{message}"):
        files.load(path)


def test_a_program_that_holds_code_is_not_saved(tmp_path):
    program = program_of(lambda x: torch.cond(x.sum() > 0, torch.neg, torch.abs, [x]), R(3))
    with pytest.raises(ProgramFileError, match="not plain data"):
        files.save(program, tmp_path / "program.json")
    assert not list(tmp_path.iterdir()) and "call cond(" in str(program)
