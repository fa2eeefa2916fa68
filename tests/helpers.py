import ctypes
import itertools
import math
import mmap
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils._pytree import tree_leaves

import opforge
from opforge import jit
from opforge.runtime import memory
from opforge.testing.tolerance import LIMITS, relative_error

ROOT = Path(__file__).parents[1]
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def slow(*values):
    """Parameters that run only with `-m slow`."""
    return pytest.param(*values, marks=pytest.mark.slow)


def sampled(*axes):
    """The product of some parameters. CI runs one diagonal, which has each of their values."""
    longest = max(map(len, axes))
    diagonal = {tuple(step % len(axis) for axis in axes) for step in range(longest)}
    product = []
    for places in itertools.product(*(range(len(axis)) for axis in axes)):
        values = [axis[place] for axis, place in zip(axes, places, strict=True)]
        product.append(pytest.param(*values) if places in diagonal else slow(*values))
    return product


def torchscript():
    """`torch.jit`, unless this torch has dropped it."""
    if not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")
    return torch.jit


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
    paths = variables.get("PYTHONPATH"), str(ROOT / "tests/startup")
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=900)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def guarded(shape, dtype, strides=(), at_end=True):
    """A tensor that touches an unreadable page, at its end or at its start."""
    size = math.prod(shape) * dtype.itemsize
    if not size:
        return torch.empty(shape, dtype=dtype)
    page = mmap.PAGESIZE
    inside = -(-size // page) * page
    region = mmap.mmap(-1, inside + 2 * page)
    address = ctypes.addressof(ctypes.c_char.from_buffer(region))
    for guard in address, address + page + inside:
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(guard), ctypes.c_size_t(page), 0) == 0
    start = page + (inside - size if at_end else 0)
    flat = torch.frombuffer(region, dtype=dtype, count=math.prod(shape), offset=start)
    return flat.as_strided(shape, strides or memory.dense_strides(shape)).detach()


def launch(planner, *args, **constants):
    """Runs a kernel, or a function of the CPU back end."""
    return jit.bind(planner, *args, **constants)()


def packed(x, lengths, is_sorted=False):
    return pack_padded_sequence(x, torch.tensor(lengths), enforce_sorted=is_sorted)
