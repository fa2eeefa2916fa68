"""The `torch_npu` names: which there are, and what the operators among them refuse."""

import importlib
import importlib.metadata
import pkgutil
import re
from pathlib import Path

import pytest
import torch
import torch_npu
from calling import on_npu, refuses
from helpers import assert_close, ran
from samples import ADAM, VALID, filled
from torch.utils._pytree import tree_leaves
from torch_npu.contrib import function, module

import opforge
from opforge.npu.catalog.declaring import catalog

CUSTOM = [name for name in VALID if "npu_" in name]


def test_the_table_of_names_is_true():
    page = (Path(__file__).parents[3] / "docs/npu.md").read_text()
    rows = re.findall(r"^\| `(torch_npu[\w.]*)` \| (.*) \|$", page, re.MULTILINE)
    listed = {"torch_npu": {re.match(r"\w+", formula.text)[0] for formula in catalog()}}
    for name, cell in rows:
        listed.setdefault(name, set()).update(re.findall(r"`(\w+)`", cell))
    for name, names in listed.items():
        assert names == set(importlib.import_module(name).__all__), name
    for found in pkgutil.walk_packages(torch_npu.__path__, "torch_npu."):
        parent, _, own = found.name.rpartition(".")
        is_part = parent in (
            "torch_npu.npu",
            "torch_npu.contrib.function",
            "torch_npu.contrib.module",
        )
        assert is_part or found.ispkg or found.name in listed or own == "transfer_to_npu"


def test_metadata():
    assert importlib.metadata.version("torch_npu") == torch_npu.__version__
    assert torch_npu.__version__.split(".")[:2] == torch.__version__.split(".")[:2]


def test_names_that_projects_read():
    from torch_npu.utils import get_cann_version

    assert re.fullmatch(r"\d+\.\d+\.\d+", torch.version.cann)
    assert get_cann_version() == torch_npu.npu.utils.get_cann_version("CANN") == torch.version.cann
    x = torch.ones(2, device=torch.npu.native_device)
    storage = x.untyped_storage()
    users = torch_npu._C._storage_Use_Count(storage._cdata)
    view = x[1:]
    assert view.is_npu and torch_npu._C._storage_Use_Count(storage._cdata) == users + 1


@pytest.mark.parametrize("owner", [torch_npu, torch.npu, torch.npu.amp, torch_npu.profiler, module])
def test_a_missing_name_says_so(owner):
    assert not hasattr(owner, "npu_unheard_of")
    with pytest.raises(AttributeError, match=r"opforge's torch_npu does not provide .*unheard_of"):
        _ = owner.npu_unheard_of


def schema(namespace, name):
    packet = getattr(namespace, name)
    return getattr(packet, packet.overloads()[0])._schema


@pytest.mark.parametrize("name", CUSTOM)
def test_operators_are_ours_both_ways(name):
    def run(owner, move):
        torch.manual_seed(0)
        arguments = move(filled(name))
        leaves = [] if "adam" in name else [next(iter(arguments.values())).requires_grad_()]
        torch.manual_seed(0)
        with opforge.explain() as calls:
            results = tree_leaves(getattr(owner, name)(**arguments))
            live = [each for each in results if torch.is_tensor(each) and each.requires_grad]
            grads = torch.autograd.grad(live[0].square().sum(), leaves) if live else ()
        return [*results, *grads], ran(calls)

    (found, kernels), (expected, own) = run(torch_npu, on_npu), run(opforge.ops, dict)
    assert kernels == own
    for ours, theirs in zip(found, expected, strict=True):
        is_tensor = torch.is_tensor(ours)
        assert (ours.is_npu and torch.equal(ours.cpu(), theirs)) if is_tensor else ours == theirs
    texts = {str(schema(each, name)) for each in (torch.ops.npu, torch.ops.opforge)}
    assert len({text.partition("::")[2] for text in texts}) == 1


@pytest.mark.parametrize("name", CUSTOM)
def test_operators_refuse_what_the_chip_would(name):
    op, valid = getattr(torch_npu, name), on_npu(VALID[name])
    with pytest.raises(RuntimeError, match="must be on the npu, but is on cpu"):
        op(**VALID[name])
    for argument in schema(torch.ops.npu, name).arguments:
        if isinstance(value := valid.get(argument.name), torch.Tensor):
            for device in ("cpu", "npu:1") * (sum(map(torch.is_tensor, valid.values())) > 1):
                with pytest.raises(RuntimeError, match="Expected all tensors to be on the same"):
                    op(**valid | {argument.name: value.to(device)})
            if str(argument.type) == "Tensor":
                with pytest.raises(RuntimeError, match=f"{argument.name}"):
                    op(**valid | {argument.name: None})


def test_formats_are_for_npu_tensors_only():
    for op in torch_npu.get_npu_format, lambda x: torch_npu.npu_format_cast(x, 29):
        with pytest.raises(RuntimeError, match="self must be on the npu"):
            op(torch.ones(2, 2))


def test_the_first_argument_has_its_python_names():
    x = torch.ones(2, 2).npu()
    assert torch.equal(torch_npu.npu_linear(input_=x, weight=x), x + x)
    assert torch_npu.get_storage_size(torch_npu.npu_format_cast(input=x, acl_format=29)) == 256


def test_pythons_own_forms():
    x = torch.randn(4)
    assert_close(torch_npu.npu_gelu(x.npu(), "tanh"), opforge.ops.npu_gelu(x, approximate="tanh"))
    assert_close(torch_npu.fast_gelu(input=x.npu()), opforge.ops.npu_fast_gelu(x))
    state = torch.rand(3, 4)
    on_device = state.npu()
    torch_npu.npu_apply_adam_w(**ADAM | {"grad": x.npu()}, out=on_device.unbind())
    opforge.ops.npu_apply_adam_w(**ADAM | {"grad": x}, out=state.unbind())
    assert_close(on_device, state)


def test_operators_compile():
    def function(x, weight):
        return torch_npu.npu_linear(x, torch_npu.npu_format_cast(weight, 29)).sin()

    x, weight = torch.randn(2, 3).npu().requires_grad_(), torch.randn(4, 3).npu()
    results = [run(x, weight) for run in (torch.compile(function, fullgraph=True), function)]
    assert_close(*[(each, torch.autograd.grad(each.sum(), x)) for each in results])


def test_operators_under_torch_func():
    x, weight = torch.randn(5, 2, 3).npu(), torch.randn(4, 3).npu()
    gradient = torch.func.grad(
        lambda x: torch_npu.npu_linear(torch_npu.npu_format_cast(x, 29), weight).sum()
    )
    assert_close(torch.func.vmap(gradient)(x), weight.sum(0).expand(5, 2, 3))
    gru = on_npu(VALID["npu_gru"])
    gradient = torch.func.grad(lambda hx: torch_npu.npu_gru(**gru | {"hx": hx})[0][0].sum())
    assert gradient(gru["hx"]).unique().tolist() == [0.5]  # zero weights keep half of the state


def test_float64_is_kept_unless_strict():
    assert torch.ones(2).npu().double().repeat_interleave(2).dtype is torch.float64


def test_strict_mode_moves_float64_but_does_not_compute_with_it(strict):
    double = torch.ones(2, dtype=torch.float64).npu()
    assert "1., 1." in str(double) and double.float().sum().item() == 2
    assert (double.float() * torch.tensor(0.5, dtype=torch.float64)).tolist() == [0.5, 0.5]
    with pytest.warns(UserWarning, match="float32 instead"):
        assert double.float().to(torch.float64).dtype is torch.float32
    for attempt in (
        lambda: double.repeat_interleave(2),
        lambda: double + 1,
        lambda: double.float().sum(dtype=torch.float64),
        lambda: torch.arange(2, dtype=torch.float64, device="npu"),
        lambda: torch_npu.npu_linear(double[None], double[None]),
    ):
        with pytest.raises(RuntimeError, match=r"strict mode.*float64"):
            attempt()


def ones(*shape):
    return torch.ones((), device="npu").expand(shape)


def fused_softmax(shape, bias=None, dim=-1):
    return torch_npu.npu_dropout_with_add_softmax(ones(*shape), ones(*bias or shape), 1, 0, dim)


def attention(mask, **options):
    x = ones(1, 1, 4, 8)
    return torch_npu.npu_fusion_attention(x, x, x, 1, "BNSD", atten_mask=ones(*mask) < 0, **options)


def inference(name, mask, rows=4):
    x = ones(1, rows, 8)
    return getattr(torch_npu, name)(x, x, x, atten_mask=ones(*mask) < 0, sparse_mode=3)


def attention_grad(mask):
    x = ones(1, 1, 4, 8)
    results = {"softmax_max": x, "softmax_sum": x, "attention_in": x}
    options = {"atten_mask": ones(*mask) < 0, "sparse_mode": 3}
    return torch_npu.npu_fusion_attention_grad(x, x, x, x, 1, "BNSD", **results, **options)


LIMITS = [
    (lambda: fused_softmax((4, 8, 128, 100)), "self must be"),
    (lambda: fused_softmax((4, 7, 128, 128)), "multiple of 32"),
    (lambda: fused_softmax((4, 8, 128, 128), (4, 1, 1, 128)), "x1 must have"),
    (lambda: fused_softmax((4, 8, 128, 128), dim=2), "dim must be -1"),
    (lambda: torch_npu.npu_linear(ones(2, 2, 2), ones(2, 2)), "input must be a matrix"),
    (lambda: attention((1, 1, 1, 4)), "atten_mask must have shape"),
    (lambda: attention((4, 4), sparse_mode=3), "2048"),
    (lambda: attention_grad((4, 4)), "2048"),
    (lambda: inference("npu_fused_infer_attention_score", (4, 4)), "2048"),
    (lambda: inference("npu_prompt_flash_attention", (2, 2048, 2048)), "2048"),
    (lambda: torch_npu.npu_format_cast(torch_npu.npu_format_cast(ones(2, 2) + 1, 3), 29), "family"),
]


@pytest.mark.parametrize(("attempt", "message"), LIMITS)
def test_only_strict_mode_has_the_chips_limits(attempt, message, request):
    attempt()
    request.getfixturevalue("strict")
    with pytest.raises(RuntimeError, match=f"strict mode.*{message}"):
        attempt()


def test_strict_mode_allows_what_the_chip_does(strict):
    assert fused_softmax((4, 8, 128, 128))[2].sum().item() == 4 * 8 * 128
    for output, *_ in attention((4, 4)), attention((2048, 2048), sparse_mode=3):
        assert_close(output, torch.ones(1, 1, 4, 8))
    for mask, rows in ((1, 1, 2048, 2048), 4), ((1, 1), 1):
        assert_close(inference("npu_prompt_flash_attention", mask, rows), torch.ones(1, rows, 8))


@pytest.mark.parametrize(
    ("name", "argument", "value"),
    [
        ("npu_cross_entropy_loss", "lse_square_scale_for_zloss", 1e-4),
        ("npu_cross_entropy_loss", "return_zloss", True),
        ("npu_fusion_attention", "actual_seq_qlen", [0]),
        ("npu_fusion_attention", "actual_seq_kvlen", [0]),
        ("npu_fusion_attention", "softmax_layout", "TND"),
    ],
)
def test_an_argument_that_would_be_ignored_is_refused(name, argument, value):
    refuses(name, argument, **VALID[name] | {argument: value})


@pytest.mark.parametrize(("shape", "factor"), [((4, 8, 128, 128), 1), ((2, 2, 5, 5), 3)])
def test_contrib_fuses_where_the_chip_can(shape, factor):
    mask, scores = torch.randn(2, *shape)
    found = function.fuse_add_softmax_dropout(False, lambda x: 3 * x, mask.npu(), scores.npu(), 16)
    assert_close(found, factor * (scores.double() / 4 + mask).softmax(-1))


def test_contrib_dropout_and_product():
    x, dropout = torch.ones(40, 40).npu(), module.DropoutWithByteMask(0.75)
    for dropped in dropout(x), function.dropout_with_byte_mask(x, 0.75):
        assert dropped.unique().tolist() == [0, 4] and abs(dropped.mean().item() - 1) < 0.2
    assert torch.equal(dropout.eval()(x), x)
    for bad in {"p": 1.5}, {"inplace": True}:
        with pytest.raises(ValueError, match=next(iter(bad))):
            module.DropoutWithByteMask(**bad)
    assert function.matmul_transpose(x[:2], x[:3]).tolist() == [[40] * 3] * 2
