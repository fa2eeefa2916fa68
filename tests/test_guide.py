"""The architecture guide's example works as it is printed."""

import dataclasses
import re
import shutil
from pathlib import Path

import torch
from forking import run_forked
from helpers import ROOT

import opforge
from opforge import jit
from opforge.backends.cpu.gemm.microkernels import table
from opforge.backends.cpu.gemm.microkernels.int8 import multiply_int8_tiles
from opforge.spec.quantised import INT8_WEIGHTS

PROGRAM = """
    import torch, opforge
    from opforge.testing.entries import ENTRIES
    from opforge.testing.trials import LAYOUTS, Trial

    entry = ENTRIES["normalize"]
    for backend in "cpu", "reference":
        for case in entry.cases:
            trial = entry.attempt(Trial(torch.float32, LAYOUTS["transposed"]), case, backend)
            assert trial.errors and not trial.misses()
    x = torch.randn(3, 5, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(opforge.ops.normalize, x)
    assert opforge.ops.normalize(x.to("meta")).shape == x.shape
    assert torch.allclose(torch.vmap(opforge.ops.normalize)(x), opforge.ops.normalize(x))
"""


def test_a_new_operator_takes_three_files_and_a_test_case(tmp_path):
    guide = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    files = dict(re.findall(r"```python\n# (\S+\.py)\n(.*?)```", guide, re.DOTALL))
    assert len(files) == 6
    package = shutil.copytree(Path(opforge.__file__).parent, tmp_path / "opforge")
    for name, source in files.items():
        assert (package / name).exists() == name.endswith("__init__.py")
        with (package / name).open("a") as file:
            file.write(source)
    run_forked(code=PROGRAM, PYTHONPATH=tmp_path, OPFORGE_CACHE_DIR=tmp_path / "cache")


def test_a_new_instruction_takes_one_file_and_one_row(monkeypatch):
    guide = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    section = guide.partition("### Adding a micro-kernel")[2]
    source, row = re.findall(r"```python\n(.*?)```", section, re.DOTALL)[:2]
    names = dict(vars(table))
    exec(source, names)
    monkeypatch.setattr(table, "TABLE", (eval(row, names), *table.TABLE))
    neon = jit.TARGETS["neon"]
    with jit.use_target(dataclasses.replace(neon, features=neon.features + ",+i8mm")):
        kernel = table.for_weights(INT8_WEIGHTS)
        dtypes = torch.int32, None, None, torch.uint8, torch.float32, torch.float32, torch.uint8
        assembly = multiply_int8_tiles.assembly(dtypes, (("kernel", kernel),))
    assert assembly.count("usdot\t") >= 64


def test_the_program_prints_as_shown(tmp_path, monkeypatch, capsys):
    guide = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    section = guide.partition("\n## A program\n")[2]
    source, listing = re.findall(r"```\w*\n(.*?)```", section, re.DOTALL)[:2]
    monkeypatch.chdir(tmp_path)
    exec(source, {})
    assert capsys.readouterr().out == listing
