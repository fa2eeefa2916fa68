"""`opforge run` reaches the processes that a program starts."""

import re

import pytest
from helpers import run_python

PROGRAM = """
import sys, torch

def work(*_):
    torch.ones(512, 512).softmax(1)
    print("precision", torch.get_float32_matmul_precision())

if __name__ == "__main__":
    torch.multiprocessing.spawn(work) if "spawn" in sys.argv else work()
"""
TORCHRUN = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"


@pytest.mark.parametrize("launcher", ["spawn", "torchrun"])
def test_workers_are_accelerated(tmp_path, launcher):
    # Under torchrun the worker's `import torch` comes in the middle of `import opforge`.
    first, before = ("import opforge", TORCHRUN) if launcher == "torchrun" else ("", ())
    (program := tmp_path / "program.py").write_text(first + PROGRAM)
    options = "--explain", "--precision", "high"
    output = run_python("-m", "opforge", "run", *options, *before, program, launcher)
    assert "precision high\n" in output
    assert re.search(r"In process \d+:\noperator.*\n_softmax +cpu +1", output)
