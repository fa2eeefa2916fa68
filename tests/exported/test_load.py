"""`opforge.load`: its answers, its checks, its files and its cache."""

import collections
import copy
import dataclasses
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from helpers import ROOT, run_python
from torch import nn
from torch.export import Dim
from torch.utils._pytree import tree_leaves, tree_map_only

import opforge
from opforge import jit
from opforge.exported import compiling, variants
from opforge.testing.rounding import precision

R = torch.randn
ANY = Dim.DYNAMIC


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


class Model(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            (self.register_buffer if type(part) is torch.Tensor else self.__setattr__)(name, part)

    def forward(self, *args):
        return self.function(self, *args)


def exported(model, *args, dynamic=None):
    shapes = dynamic and ((tuple(dynamic),) if isinstance(model, Model) else dynamic)
    return torch.export.export(model.eval(), args, dynamic_shapes=shapes)


def loaded(model, *args, dynamic=None):
    return opforge.load(exported(model, *args, dynamic=dynamic))


def assert_exact(program, model, *args, limit=2e-5):
    """Compares with the model in float64, and returns the count of each kernel and the rest."""
    wide = tree_map_only(torch.Tensor, lambda x: x.double() if x.is_floating_point() else x, args)
    expected = copy.deepcopy(model).double()(*wide)
    with opforge.explain() as calls:
        explained = program(*args)
    for found in explained, program(*args):
        for own, exact in zip(tree_leaves(found), tree_leaves(expected), strict=True):
            torch.testing.assert_close(own, exact, rtol=limit, atol=limit, check_dtype=False)
    steps = collections.Counter(call.op for call in calls if call.reason == "compiled")
    return steps, {call.op: call.reason for call in calls if call.backend == "torch"}


@pytest.fixture
def traces(monkeypatch):
    """Lists the sizes of each trace, and keeps other tests' programs out of the cache."""
    seen, trace = [], compiling.compiled
    monkeypatch.setattr(compiling, "compiled", lambda *args: seen.append(args[-1]) or trace(*args))
    monkeypatch.setattr(variants.sources, "digest_of_package", lambda: None)
    return seen


def bert():
    sizes = {"hidden_size": 64, "intermediate_size": 80, "num_attention_heads": 2}
    config = hf.BertConfig(vocab_size=50, num_hidden_layers=2, max_position_embeddings=40, **sizes)
    return hf.BertModel(config).eval()


def words(batch, length):
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[-1, length // 2 + 1 :] = 0
    return torch.randint(50, (batch, length)), mask


def test_bert_is_joined_and_packed_and_traced_once_for_each_class_of_sizes(traces):
    model, sizes = bert(), {0: Dim("batch"), 1: Dim("length", max=40)}
    program = loaded(model, *words(2, 5), dynamic=[sizes, sizes])
    for size in (1, 7), (1, 40), (3, 9), (2, 2), (1, 2):
        steps, others = assert_exact(program, model, *words(*size))
        products = {name: count for name, count in steps.items() if "linear" in name}
        plain = {"packed_linear": 2, "packed_linear+gelu": 2, "packed_linear+residual": 4}
        assert products == plain | {"packed_linear+tanh": 1} and not others
    assert traces == [(1, 7), (3, 9)]
    # Each matrix is held once, and comes back for a call that PyTorch runs.
    assert not [name for name in program._weights._stored if name.endswith("query.weight")]
    with opforge.backend("reference"):
        assert assert_exact(program, model, *words(2, 3))[1] == {"a whole graph": "forced"}
    with pytest.raises(IndexError):
        program(torch.full((1, 3), 50), torch.ones(1, 3, dtype=torch.int64))


@pytest.mark.parametrize("isa", sorted({jit.target().name, "generic"}))
@pytest.mark.parametrize("columns", [16, 50, 200])
def test_packed_products_of_any_size(columns, isa):
    def forward(self, x):
        return F.gelu(self.first(x)), x @ self.second

    model = Model(forward, first=nn.Linear(1100, columns), second=R(1100, columns) / 30)
    with jit.use_target(jit.TARGETS[isa] if isa == "generic" else jit.target()):
        program = loaded(model, R(2, 1100), dynamic=[{0: ANY}])
        for rows, threads in (2, 1), (13, 3), (300, 2), (5, 16):
            torch.set_num_threads(threads)
            steps, _ = assert_exact(program, model, R(rows, 1100))
            assert steps == {"packed_linear+gelu": 1, "packed_linear": 1}
        with precision("high"):
            assert_exact(program, model, R(600, 1100), limit=2e-3)
    with opforge.backend("reference"):
        assert_exact(program, model, R(3, 1100))


def test_a_network_folds_its_norms_and_packs_its_filters():
    def unit(*sizes, **options):
        norm = nn.BatchNorm2d(sizes[1])
        norm.running_mean, norm.running_var = R(sizes[1]), torch.rand(sizes[1]) + 0.5
        return nn.Conv2d(*sizes, **options), norm, nn.Hardswish(inplace=True)

    weight_normed = nn.utils.parametrizations.weight_norm(nn.Conv2d(32, 20, 3, 2))
    layers = unit(3, 32, 5, 2), unit(32, 32, 3, 1, 1), unit(32, 32, 3, groups=32), unit(32, 32, 1)
    model = nn.Sequential(*sum(layers, ()), weight_normed)
    program = loaded(model, R(2, 3, 30, 30), dynamic=[{0: ANY, 2: ANY, 3: ANY}])
    for shape in (2, 3, 41, 29), (5, 3, 24, 33):
        steps, others = assert_exact(program, model, R(shape))
        fused = "convolution+batch_norm+hardswish"
        assert steps == {f"packed_{fused}": 2, fused: 2, "packed_convolution": 1} and not others
    with opforge.backend("reference"):
        assert_exact(program, model, R(shape))


@pytest.mark.parametrize(
    ("make", "shape", "launches"),
    [
        (lambda: nn.GRU(10, 40, 2, batch_first=True, bidirectional=True), (3, 6, 10), 2),
        (lambda: nn.LSTM(33, 20, bias=False), (6, 3, 33), 1),
        (lambda: nn.LSTMCell(8, 17), (3, 8), 1),
        (lambda: opforge.freeze(nn.GRUCell(8, 17)), (3, 8), 1),
    ],
)
@pytest.mark.filterwarnings("ignore:The tensor attributes")
def test_recurrent_layers_are_packed(make, shape, launches):
    model = make()
    steps, others = assert_exact(loaded(model, R(shape)), model, R(shape))
    assert steps["packed_gru"] + steps["packed_lstm"] == launches and not others


def test_every_kind_of_argument_and_of_result():
    pair = collections.namedtuple("Pair", "total count")
    torch.utils._pytree._register_namedtuple(pair, serialized_type_name="test.Pair")

    class Nested(nn.Module):
        def forward(self, x, others, count, mode="sum", *, scale=None):
            return {
                "pair": pair(x[::2] + others["y"][0], count + 1),
                "rest": [x[:count], mode, None],
            }

    half = Dim("half", min=3, max=9)
    shapes = {"x": {0: 2 * half}, "others": {"y": [{0: half}]}, "count": ANY, "mode": None}
    program = torch.export.export(
        Nested(),
        (R(8), {"y": [R(4)]}, 3, "sum"),
        {"scale": 2.0},
        dynamic_shapes=shapes | {"scale": None},
    )
    run, good = (
        opforge.load(program),
        {"others": {"y": [R(5)]}, "count": 4, "mode": "sum", "scale": 2},
    )
    found = run(x := R(20)[::2], **good)
    assert torch.equal(found["pair"].total, x[::2] + good["others"]["y"][0])
    assert found["pair"].count == 5 and found["rest"][1:] == ["sum", None]
    for changes, error, message in [
        ({"x": R(9)}, ValueError, r"x.shape\[0\] must be a multiple of 2"),
        ({"x": R(20)}, ValueError, r"x.shape\[0\] must be at most 18"),
        ({"x": R(4)}, ValueError, r"x.shape\[0\] must be at least 6"),
        ({"x": R(12)}, ValueError, r"others\['y'\]\[0\].shape\[0\] must be 6, to suit x"),
        ({"x": R(10, 1)}, ValueError, "x must have 1 axes"),
        ({"x": R(10).double()}, TypeError, "x was exported as torch.float32"),
        ({"x": R(10, device="meta")}, ValueError, "x must be a dense tensor on the CPU"),
        ({"x": [1.0]}, TypeError, "x must be a tensor"),
        ({"others": {"z": [x]}}, TypeError, r"others must be a dict with the keys \['y'\]"),
        ({"count": 4.0}, TypeError, "count must be an int"),
        ({"mode": "mean"}, ValueError, "mode was exported as 'sum'"),
        ({"extra": 1}, TypeError, "got extra as well"),
    ]:
        with pytest.raises(error, match=message):
            run(**{"x": x} | good | changes)
    with pytest.raises(TypeError, match="others is missing"):
        run(x)


def test_what_export_has_assumed_is_checked():
    model = Model(lambda _, x: x + 1 if x.shape[0] % 3 == 1 else x - 1)
    program = loaded(model, R(4), dynamic=[{0: Dim.AUTO}])
    assert_exact(program, model, R(7))
    with pytest.raises(ValueError, match=r"exported only for inputs with .*args.*shape"):
        program(R(5))


def test_arguments_that_export_took_for_one_have_to_be_equal():
    program = loaded(Model(lambda _, a, b: a - 2 * b), *[x := R(3)] * 2)
    assert torch.equal(program(x, x.clone()), -x)
    with pytest.raises(ValueError, match="args_0 and args_1 were exported with one example"):
        program(x, x + 1)
    assert torch.equal(loaded(Model(lambda _, a, b: -b), R(3), R(3))(x + 1, x), -x)


def test_a_result_of_an_unknown_class_has_its_fields(tmp_path, monkeypatch):
    @dataclasses.dataclass
    class Result:
        first: torch.Tensor
        second: torch.Tensor

    torch.export.register_dataclass(Result, serialized_type_name="test.Result")
    torch.export.save(exported(Model(lambda _, x: Result(x + 1, x * 2)), R(3)), tmp_path / "a.pt2")
    assert type(opforge.load(tmp_path / "a.pt2")(R(3))) is Result
    monkeypatch.delitem(torch.utils._pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE, "test.Result")
    torch.utils._pytree.treespec_loads.cache_clear()
    found = opforge.load(tmp_path / "a.pt2")(x := R(3))
    assert found.second is found["second"] is found[1] and torch.equal(found[0], x + 1)


@pytest.mark.parametrize("is_decomposed", [False, True])
def test_state_and_inputs_are_written_and_weights_are_owned(is_decomposed):
    def forward(self, x):
        self.total.add_(x.sum(0))
        x[0].mul_(2)
        return self.total * self.gain.exp(), self.total, self.gain, self.gain.cos()[1:]

    model = Model(forward, total=torch.zeros(4), gain=R(4))
    twin, program = copy.deepcopy(model), exported(model, R(3, 4))
    program = opforge.load(program.run_decompositions({}) if is_decomposed else program)
    model.gain.zero_()
    for x in R(3, 4), R(4, 3).T, R(3, 4):
        other = x.clone()
        copy.deepcopy(program)(x.clone())
        program = copy.deepcopy(program) if x.is_contiguous() else program
        found = program(x)
        torch.testing.assert_close((found, x), (twin(other), other))
        for result in found:
            result.fill_(torch.nan)


def test_pytorch_runs_what_we_cannot_and_says_why():
    def branching(_, x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))

    for function in branching, lambda _, x: x[x > 0]:
        program = loaded(model := Model(function), R(5))
        for x in R(5).abs(), -R(5).abs():
            assert "depends on the values" in assert_exact(program, model, x)[1]["a whole graph"]
    program = loaded(model := nn.Linear(4, 20), R(2, 4))
    assert not assert_exact(program, model, R(2, 4))[1]
    with torch.enable_grad():
        program(x := R(2, 4, requires_grad=True)).sum().backward()
    torch.testing.assert_close(x.grad, model.weight.sum(0).expand(2, 4))
    with torch.autocast("cpu"), torch.inference_mode():
        assert program(R(2, 4)).dtype is torch.float32


def test_empty_and_wrong_sizes_leave_the_program_usable():
    model = Model(lambda self, x, y: self.layer(x) * y, layer=nn.Linear(4, 20))
    program = loaded(model, R(2, 4), R(2, 20), dynamic=[{0: ANY}, {0: ANY}])
    assert program(R(0, 4), R(0, 20)).shape == (0, 20)
    with pytest.raises(ValueError, match="to suit"):
        program(R(2, 4), R(3, 20))
    assert not assert_exact(program, model, R(3, 4), R(3, 20))[1]


def test_threads_share_a_program_and_its_trace(traces):
    model = nn.Sequential(nn.Linear(30, 60), nn.ReLU(), nn.Linear(60, 20))
    program = loaded(model, R(2, 30), dynamic=[{0: ANY}])
    inputs = [R(2 + index % 9, 30) for index in range(200)]
    with ThreadPoolExecutor(8) as pool:
        torch.testing.assert_close(list(pool.map(program, inputs)), list(map(model, inputs)))
    assert len(traces) == 1


def test_damage_is_found_in_every_part_of_a_file(tmp_path):
    torch.export.save(exported(nn.Linear(40, 20), R(2, 40)), path := tmp_path / "model.pt2")
    data = path.read_bytes()
    with zipfile.ZipFile(path) as archive:
        parts = [
            archive.read(name) for name in archive.namelist() if "weight" in name or ".json" in name
        ]
    flipped = [data.replace(part, part[:-1] + bytes([part[-1] ^ 1])) for part in parts]
    for damaged in b"", data[:-30], data[: len(data) // 2], *flipped:
        path.write_bytes(damaged)
        with pytest.raises(
            ValueError, match=r"cannot load .*model\.pt2: it is (damaged|truncated)"
        ):
            opforge.load(path)
    torch.save({}, path)
    with pytest.raises(ValueError, match=r"no program from torch\.export\.save"):
        opforge.load(path)
    with pytest.raises(FileNotFoundError):
        opforge.load(tmp_path / "absent.pt2")
    with pytest.raises(TypeError, match="a path or an ExportedProgram"):
        opforge.load(nn.ReLU())


_SERVE = """
import sys, torch, opforge
inputs, expected = torch.load(sys.argv[1] + ".answer")
found = opforge.load(sys.argv[1])(*inputs).last_hidden_state
slow_imports = {"sympy", "torch._dynamo", "transformers"} & {*sys.modules}
print(bool((found - expected).abs().max() < 0.1), *slow_imports)
"""


def test_a_new_process_uses_the_cache_only_for_the_same_graph(tmp_path, monkeypatch):
    def entries():
        return sorted((tmp_path / "cache").glob("program.*"))

    def save(weights):
        model, inputs = opforge.freeze(bert(), weights), words(1, 6)
        torch.export.save(exported(model, *inputs), path)
        torch.save((inputs, model(*inputs)[0]), f"{path}.answer")
        return inputs, model(*inputs)[0]

    path = tmp_path / "model.pt2"
    monkeypatch.setenv("OPFORGE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(opforge.runtime.machine, "current", opforge.runtime.machine.host)
    inputs, expected = save(None)
    program = opforge.load(path)
    save(None)  # with other weights
    torch.testing.assert_close(program(*inputs)[0], expected)
    (entry,) = entries()
    entry.write_bytes((whole := entry.read_bytes())[:-9])
    opforge.load(path)(*inputs)
    assert entry.read_bytes() == whole
    save("int8")
    opforge.load(path)(*inputs)
    assert len(entries()) == 2
    assert run_python(path, code=_SERVE) == "True\n"


@pytest.mark.parametrize(
    "path", sorted((ROOT / "tests/stored").glob("*/*.pt2")), ids=lambda path: path.stem
)
def test_stored_programs_run(path):
    program = torch.export.load(path)
    args, kwargs = program.example_inputs
    results = []
    for run in program.module(), opforge.load(path):
        torch.manual_seed(0)
        results.append(run(*copy.deepcopy(args), **kwargs))
    torch.testing.assert_close(*results, rtol=2e-2, atol=2e-2)
