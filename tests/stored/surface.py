"""What a program can name: every operator's schema, and every public name with its signature."""

import inspect
from importlib import import_module

import torch

import opforge

_MODULES = "opforge", "opforge.functional", "opforge.nn", "opforge.npu", "opforge.ops"


def schemas():
    every = torch._C._jit_get_all_schemas()
    return sorted(str(each) for each in every if each.name.startswith("opforge::"))


def _signature(function):
    """Without annotations, which no call depends on."""
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))


def _describe(name, value):
    if inspect.ismodule(value) or name.startswith("opforge.ops."):
        yield name
    else:
        yield name + _signature(value.__init__ if inspect.isclass(value) else value)
    if inspect.isclass(value):
        yield f"{name}.forward{_signature(value.forward)}"


def names():
    with opforge.explain() as calls:
        opforge.functional.softmax(torch.zeros(1), 0)
    records = {"opforge.explain()[0]": calls[0], "opforge.memory_stats()": opforge.memory_stats()}
    lines = [f"{name}.{field}" for name, record in records.items() for field in record._fields]
    for module in map(import_module, _MODULES):
        for name in module.__all__:
            lines += _describe(f"{module.__name__}.{name}", getattr(module, name))
    return sorted(lines)
