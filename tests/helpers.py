import os
import subprocess
import sys
import textwrap

import pytest
import torch
from torch.utils._pytree import tree_leaves

import opforge
from opforge.testing.tolerance import LIMITS, relative_error

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def assert_close(actual, expected, dtype=None):
    """Nested results agree, by the suite's policy for `dtype` or for their own."""
    for found, wanted in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        if wanted is None:
            assert found is None
        else:
            assert relative_error(found, wanted) <= LIMITS[dtype or found.dtype]


def assert_refused(function, message, /, *args, **kwargs):
    """The call raises before it launches anything or draws a seed."""
    state = torch.get_rng_state()
    with opforge.explain() as calls, pytest.raises(RuntimeError, match=message):
        function(*args, **kwargs)
    assert not calls
    assert torch.equal(state, torch.get_rng_state())


def ran(calls, backend="cpu"):
    return {call.op for call in calls if call.backend == backend}


def search_path():
    """A `PYTHONPATH` with which a fresh interpreter can import the tests' modules."""
    return os.pathsep.join([os.path.dirname(__file__), *filter(None, [os.getenv("PYTHONPATH")])])


def run_python(*arguments, code=None, status=0, **environment):
    """Runs a fresh interpreter, and returns all that it printed."""
    command = [
        sys.executable,
        *(["-c", textwrap.dedent(code)] if code else []),
        *map(str, arguments),
    ]
    variables = os.environ | {name: str(value) for name, value in environment.items()}
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=900)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr
