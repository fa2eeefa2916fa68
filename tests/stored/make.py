"""Writes what a release stores, for `test_stored.py` to open with later code.

The files in `0.1.0/` were made by commit df26d5f with torch 2.13, and must never be made again:

    git archive df26d5f | tar -x -C RELEASE
    PYTHONPATH=RELEASE/src:RELEASE/tests python tests/stored/make.py tests/stored/0.1.0

A later release gets a folder of its own.
"""

import copy
import io
import sys
import zipfile
from pathlib import Path

import samples
import surface
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import opforge

# The constructor's arguments, and the input's shape.
LAYERS = {
    "GRU": ((3, 4, 2, True, True, 0.0, True), (2, 5, 3)),
    "GRUCell": ((3, 4), (2, 3)),
    "LayerNorm": ((5,), (2, 5)),
    "Linear": ((3, 4), (2, 3)),
}


def pickled_modules():
    """By name: a module that has run, an input, and a stock module's answer in float64."""
    assert set(LAYERS) == set(opforge.nn.__all__)
    stored = {}
    for name, (arguments, shape) in LAYERS.items():
        stock, ours = (getattr(each, name)(*arguments) for each in (nn, opforge.nn))
        for parameter in stock.parameters():
            nn.init.normal_(parameter)
        ours.load_state_dict(stock.state_dict())
        x = torch.randn(shape)
        for label, module in {
            f"opforge.nn.{name}": ours,
            f"frozen opforge.nn.{name}": opforge.freeze(copy.deepcopy(ours)),
            f"frozen torch.nn.{name}": opforge.freeze(copy.deepcopy(stock)),
        }.items():
            with torch.no_grad(), opforge.backend("cpu"):
                module(x)
                stored[label] = module, x, copy.deepcopy(stock).double()(x.double())
    return stored


class Model(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.gru, self.cell = layers.GRU(3, 4), layers.GRUCell(4, 5)
        self.norm, self.linear = layers.LayerNorm(5), layers.Linear(5, 6)

    def forward(self, x):
        return self.linear(self.norm(self.cell(self.gru(x)[0][-1])))


def exported_models():
    """Yields a name, a program, and inputs of another length with the answer in float64."""
    stock, ours = Model(nn), Model(opforge.nn)
    ours.load_state_dict(stock.state_dict())
    example, x = torch.randn(4, 2, 3), torch.randn(7, 2, 3)
    answer = copy.deepcopy(stock).double()(x.double()).detach()
    for name, model in ("modules", ours), ("frozen", opforge.freeze(stock)):
        length = {0: torch.export.Dim("length")}
        program = torch.export.export(model, (example,), dynamic_shapes=[length])
        yield name, program, ((x,), answer)
        if model is ours:
            yield "decomposed", program.run_decompositions(), ((x,), answer)


def _copied(tree):
    return tree_map_only(torch.Tensor, lambda each: each.detach().clone(), tree)


class Recorder(TorchDispatchMode):
    """Keeps the first call of each of our operators that reaches the dispatcher's end."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "opforge":
            self.calls.setdefault(op, _copied((args, kwargs or {})))
        return op(*args, **kwargs or {})


def _differentiate(function, /, *args, **kwargs):
    def leaf(tensor):
        return tensor.clone().requires_grad_(tensor.is_floating_point())

    args, kwargs = tree_map_only(torch.Tensor, leaf, (args, kwargs))
    results = [each for each in tree_leaves(function(*args, **kwargs)) if torch.is_tensor(each)]
    if results[0].requires_grad:
        results[0].backward(torch.randn_like(results[0]))


def one_call_of_each_operator():
    """Public operators get the tests' samples, and private ones what the public ones pass them."""
    ops, calls, x = torch.ops.opforge, {}, torch.randn(2, 2, 3, 8)
    with Recorder() as recorder:
        for name in samples.VALID:
            arguments, packet = samples.filled(name), getattr(ops, name)
            overload = next(each for each in ("out", *packet.overloads()) if hasattr(packet, each))
            calls[getattr(packet, overload)] = (), arguments
            if name == "npu_cross_entropy_loss":  # whose weight has no derivative
                _differentiate(packet, arguments["input"], arguments["target"])
            elif overload != "out" and "backward" not in name and "grad" not in name:
                _differentiate(packet, **arguments)
        _differentiate(opforge.functional.add_softmax_dropout, x, x[0], p=0.25)
        _differentiate(opforge.functional.softmax, x, -1)
        _differentiate(opforge.functional.log_softmax, x, -1)
        _differentiate(opforge.functional.layer_norm, x, [8])
    arguments = samples.filled("gru")
    del arguments["batch_first"], arguments["input"]
    calls[ops.gru.data] = (torch.randn(6, 5), torch.tensor([3, 2, 1])), arguments
    seed = recorder.calls[ops._draw_and_apply_mask.default][0][1]
    calls[ops._dropout.default] = (x, seed, 0.25), {}
    calls[ops._dropout_backward.default] = (x, torch.rand_like(x) < 0.5, 2.0), {}
    return recorder.calls | calls


class Calls(nn.Module):
    def __init__(self, calls):
        super().__init__()
        self.calls = calls

    def forward(self, *tensors):
        given, results = iter(tensors), {}
        for op, arguments in self.calls.items():
            args, kwargs = tree_map_only(torch.Tensor, lambda _: next(given), arguments)
            found = tree_leaves(op(*args, **kwargs))
            results[str(op)] = [each for each in found if torch.is_tensor(each)]
        return results


def exported_operators():
    """A program with a node for each schema, and its inputs with what the release answered."""
    calls = one_call_of_each_operator()
    # That one overload only raises, to ask for `out`.
    left_out = set(surface.schemas()) - {str(op._schema) for op in calls}
    assert [each.partition("(")[0] for each in left_out] == ["opforge::npu_apply_adam_w"], left_out
    inputs = tuple(each for each in tree_leaves(list(calls.values())) if torch.is_tensor(each))
    program = torch.export.export(Calls(calls), _copied(inputs))
    torch.manual_seed(0)
    return "operators", program, (inputs, program.module()(*_copied(inputs)))


def save_program(program, path):
    """Compressed, and without the stack traces, which name this machine's folders."""
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    torch.export.save(program, plain := io.BytesIO())
    with zipfile.ZipFile(plain) as source, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as copy:
        for name in source.namelist():
            copy.writestr(name, source.read(name))


def main(folder):
    torch.manual_seed(0)
    folder.mkdir()
    for listing in surface.schemas, surface.names:
        (folder / f"{listing.__name__}.txt").write_text("\n".join(listing()) + "\n")
    torch.save(pickled_modules(), folder / "modules.pt")
    answers = {}
    for name, program, answers[name] in *exported_models(), exported_operators():
        save_program(program, folder / f"{name}.pt2")
    torch.save(answers, folder / "answers.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
