"""Runs the tests that take `device` in Triton's interpreter, which has to be chosen at import."""

import re
from pathlib import Path

import pytest
from helpers import run_python

HERE = Path(__file__).parent


def run_interpreted(name, speed):
    selection = f"interpreted and {speed}"
    arguments = "-m", "pytest", HERE / f"test_triton_{name}.py", "-m", selection, "-x"
    output = run_python(*arguments, timeout=7200, TRITON_INTERPRET=1)
    assert re.search(r"\d+ passed", output)
    assert "skipped" not in output


@pytest.mark.parametrize("name", ["contract", "edges", "barrier", "commands"])
def test_in_the_interpreter(name):
    run_interpreted(name, "not slow")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["contract", "barrier", "commands"])
def test_in_the_interpreter_at_length(name):
    run_interpreted(name, "slow")
