"""Runs the tests that take `device` in Triton's interpreter, which has to be chosen at import."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import run_python


def command(speed, *names):
    files = [Path(__file__).with_name(f"test_triton_{name}.py") for name in names]
    return "-m", "pytest", *files, "-m", f"interpreted and {speed}"


def test_in_the_interpreter():
    output = run_python(*command("not slow", "contract", "edges", "commands"), TRITON_INTERPRET=1)
    assert "skipped" not in output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "speed"),
    [
        ("barrier", "not slow"),
        *((name, "slow") for name in ("contract", "edges", "barrier", "commands")),
    ],
)
def test_in_the_interpreter_at_length(name, speed):
    variables = os.environ | {"TRITON_INTERPRET": "1"}
    arguments = sys.executable, *command(speed, name)
    done = subprocess.run(arguments, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "skipped" not in done.stdout
