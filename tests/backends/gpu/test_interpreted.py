"""Runs the tests that take `device` in Triton's interpreter, which has to be chosen at import."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


def run_interpreted(name, speed):
    file, variables = Path(__file__).with_name(f"test_triton_{name}.py"), {"TRITON_INTERPRET": "1"}
    command = [sys.executable, "-m", "pytest", file, "-m", f"interpreted and {speed}"]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "skipped" not in done.stdout


@pytest.mark.parametrize(
    "name", ["contract", "edges", "commands", pytest.param("barrier", marks=pytest.mark.slow)]
)
def test_in_the_interpreter(name):
    run_interpreted(name, "not slow")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["contract", "barrier", "commands"])
def test_in_the_interpreter_at_length(name):
    run_interpreted(name, "slow")
