"""Makes Triton's interpreter a stricter and quicker stand-in for a GPU. This uses its internals."""

import multiprocessing
import time
from contextlib import contextmanager
from unittest import mock

import numpy as np
import torch
from torch.utils._pytree import tree_leaves
from triton.runtime import interpreter

_builder = interpreter.interpreter_builder
_Function = interpreter.InterpretedFunction
_extents = []  # the addresses of the tensors of the launch at hand


def _tensors(arguments):
    return [each for each in tree_leaves(arguments) if isinstance(each, torch.Tensor)]


def _within_bounds(access, mask_place):
    """A GPU reads and writes past a tensor without a word, since allocations are large."""

    def checked(pointers, *others):
        addresses = pointers.data[np.broadcast_to(others[mask_place].data, pointers.data.shape)]
        if addresses.size:
            low, high = addresses.min(), addresses.max()
            assert any(start <= low and high < stop for start, stop in _extents), "out of bounds"
        return access(pointers, *others)

    return checked


def _with_tf32(dot):
    """Tensor cores see the top 11 bits of a float32. The interpreter would use all 24."""

    def high(values):
        return (values.view(np.int32) & -(1 << 13)).view(np.float32)

    def modelled(left, right, total, precision, *others):
        a, b = left.data, right.data
        if a.dtype != np.float32 or precision.name == "IEEE":
            return dot(left, right, total, precision, *others)
        product = high(a) @ high(b)
        if precision.name == "TF32x3":
            product += high(a - high(a)) @ high(b) + high(a) @ high(b - high(b))
        return interpreter.TensorHandle(total.data + product, total.dtype)

    return modelled


def install():
    run, patch_language, patched = _Function.run, interpreter._patch_lang, set()

    def noting_tensors(kernel, *arguments, **options):
        tensors = _tensors(arguments)
        assert all(each.is_contiguous() for each in tensors)
        _extents[:] = [(each.data_ptr(), each.data_ptr() + each.nbytes) for each in tensors]
        patched.clear()
        return run(kernel, *arguments, **options)

    def patch_once(function):
        """Every call of a helper patches the whole language again, which takes most of the time."""
        names = function.__module__.partition(".")[0]
        if names not in patched:
            patched.add(names)
            return patch_language(function)

    _Function.run, interpreter._patch_lang = noting_tensors, patch_once
    object.__setattr__(_builder.options, "sanitize_overflow", False)  # whose verdicts it discards
    _builder.create_masked_load = _within_bounds(_builder.create_masked_load, 0)
    _builder.create_masked_store = _within_bounds(_builder.create_masked_store, 1)
    _builder.create_dot = _with_tf32(_builder.create_dot)


@contextmanager
def scheduled_by(schedule):
    """Gives each launch to `schedule(run_program, programs, arguments, options)`."""
    run = _Function.run

    def scheduled(kernel, *arguments, grid, **options):
        def run_program(program):
            def take_place(*_):
                _builder.grid_idx = program, 0, 0

            with mock.patch.object(_builder, "set_grid_idx", take_place):
                run(kernel, *arguments, grid=(1,), **options)

        schedule(run_program, grid[0], arguments, options)

    with mock.patch.object(_Function, "run", scheduled):
        yield


def in_turn(run_program, programs, *_):
    for program in range(programs):
        run_program(program)


def in_processes(run_program, programs, arguments, _):
    """One for each program, on shared memory. They start apart, and each dawdles at other times."""
    for tensor in _tensors(arguments):
        tensor.share_memory_()

    def work(program):
        add, pauses = _builder.create_atomic_rmw, np.random.default_rng(program)

        def dawdling(*arguments):
            found = add(*arguments)
            time.sleep(0.1 if pauses.random() < 0.1 else 0.02)
            return found

        _builder.create_atomic_rmw = dawdling
        time.sleep(0.03 * program)
        run_program(program)

    fork = multiprocessing.get_context("fork")
    workers = [fork.Process(target=work, args=[each], daemon=True) for each in range(programs)]
    try:
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join(600)
            assert worker.exitcode == 0, "a program failed, or never left the barrier"
    finally:
        for worker in workers:
            if worker.is_alive():
                worker.kill()
