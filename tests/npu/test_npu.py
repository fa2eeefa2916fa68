"""The ways in. The device is permanent, so everything that installs it runs in a child."""

import importlib.metadata
import importlib.util
import os
import re
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch
from helpers import run_python

import opforge.npu
from opforge.cli import main
from opforge.npu._install import metadata_folder
from opforge.npu.bindings import _abi

HERE = Path(__file__).parent
# Gloo would otherwise pick its interface by the machine's name.
TWO_DEVICES = {"ASCEND_RT_VISIBLE_DEVICES": "0,1", "GLOO_SOCKET_IFNAME": "lo"}
PYTEST = "-m", "pytest", "-p", "_opforge_pytest", "-p", "no:cacheprovider"
ON_DEVICE = *PYTEST, "--npu", HERE / "on_device"
installs = pytest.mark.skipif(
    not metadata_folder().exists(), reason="the device refuses this torch"
)


@installs
def test_on_the_device():
    output = run_python(*ON_DEVICE, **TWO_DEVICES)
    assert re.search(r"\d+ passed", output) and "skipped" not in output


@pytest.mark.slow
@installs
def test_on_the_device_at_length():
    command = sys.executable, *ON_DEVICE, "-m", "slow"
    assert subprocess.run(command, env=os.environ | TWO_DEVICES).returncode == 0


@installs
def test_the_llama_example_learns_as_its_twin_does():
    example = HERE.parents[1] / "examples/llama.py"
    command = "run", "--npu", "--strict", "--explain", example, "--steps", 21
    output = run_python("-m", "opforge", *command)
    first, *_, last = map(float, re.findall(r"^ +\d+ +(\S+)", output, re.MULTILINE))
    assert last < 0.6 * first
    assert float(re.search(r"largest difference: (\S+)", output)[1]) < 1e-4
    assert re.search(r"npu_fusion_attention_backward +cpu +42", output)
    assert "reference" not in output


@installs
def test_two_ranks_match_one_process():
    torchrun = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
    program = "--nproc-per-node=2", HERE / "programs/two_ranks.py"
    output = run_python("-m", "opforge", "run", "--npu", *torchrun, *program, **TWO_DEVICES)
    assert output.count("matches on rank") == 6


@installs
def test_a_cuda_program_is_transferred(tmp_path):
    program = HERE / "programs/for_cuda.py", tmp_path / "store"
    output = run_python("-m", "opforge", "run", "--npu", *program, **TWO_DEVICES)
    assert "back end: hccl" in output and "transfer_to_npu: torch.cuda" in output


@installs
def test_children_inherit_the_device_whatever_they_import_first():
    code = """
        import subprocess, sys, opforge.npu
        opforge.npu.install(devices=3, strict=True)
        opforge.npu.install()
        report = '''
        import importlib.metadata, torch
        print(torch.npu.device_count(), importlib.metadata.version("torch_npu"), end=" ")
        print(torch.ones(1).npu().double().dtype)
        '''
        for first in "opforge", "torch_npu":
            subprocess.run([sys.executable, "-c", f"import {first}{report}"], check=True)
    """
    assert run_python(code=code).count(f"3 {metadata_folder().name}.0+opforge torch.float32") == 2


@installs
def test_mps_is_hidden():
    code = """
        import torch, opforge.npu
        torch._C._has_mps, torch._C._mps_is_available = True, lambda: True
        assert torch.backends.mps.is_available() and torch.mps.is_available()
        opforge.npu.install()
        assert not (torch.backends.mps.is_available() or torch.mps.is_available())
        assert torch.accelerator.current_accelerator().type == "npu"
    """
    run_python(code=code)


def test_pytest_imports_nothing_without_the_flag(tmp_path):
    (tmp_path / "test_it.py").write_text(
        "import sys\ndef test(): assert not {'torch', 'opforge'} & set(sys.modules)"
    )
    assert "1 passed" in run_python(*PYTEST, "--rootdir", tmp_path, tmp_path)


@pytest.fixture
def _nothing_installed():
    path, variables = list(sys.path), dict(os.environ)
    yield
    assert (sys.path, os.environ.get("PYTHONPATH")) == (path, variables.get("PYTHONPATH"))
    assert not hasattr(torch, "npu")


@pytest.mark.usefixtures("_nothing_installed")
class TestRefusals:
    def test_nothing_is_importable_until_asked(self):
        assert importlib.util.find_spec("torch_npu") is None
        with pytest.raises(importlib.metadata.PackageNotFoundError):
            importlib.metadata.version("torch_npu")

    def test_beside_the_real_package(self, tmp_path):
        (tmp_path / "torch_npu.py").touch()
        with pytest.MonkeyPatch.context() as patch:
            patch.syspath_prepend(tmp_path)
            with pytest.raises(RuntimeError, match="another torch_npu"):
                opforge.npu.install()

    def test_beside_a_mock(self, monkeypatch):
        monkeypatch.setitem(sys.modules, "torch_npu", types.ModuleType("torch_npu"))
        with pytest.raises(RuntimeError, match="another torch_npu"):
            opforge.npu.install()

    @installs
    def test_beside_cuda(self, monkeypatch):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        with pytest.raises(RuntimeError, match="CUDA_VISIBLE_DEVICES"):
            opforge.npu.install()

    @installs
    def test_beside_another_spare_device(self, monkeypatch):
        monkeypatch.setattr(
            torch.accelerator, "current_accelerator", lambda: torch.device("privateuseone")
        )
        with pytest.raises(RuntimeError, match="already 'privateuseone'"):
            opforge.npu.install()

    @installs
    @pytest.mark.parametrize(
        ("name", "value", "part"),
        [
            ("HOOKS", "_gone", "symbol _gone"),
            ("TABLE_WORDS", 8, "virtual methods"),
            ("_HEADERS", {name: {"type": 1} for name in _abi._HEADERS}, "virtual methods"),
            ("_ALLOCATOR_FIELD", 1, "fields of a storage"),
        ],
    )
    def test_where_a_layout_differs(self, name, value, part, monkeypatch):
        monkeypatch.setattr(_abi, name, value)
        with pytest.raises(RuntimeError, match=f"differs from the tested one in the {part}"):
            opforge.npu.install()

    def test_on_another_torch(self, monkeypatch, capsys):
        monkeypatch.setattr(torch, "__version__", "2.130.0")
        for name in "CUDA_VISIBLE_DEVICES", "THP_MEM_ALLOC_ENABLE":
            monkeypatch.setenv(name, "0")
        assert main(["run", "--npu", __file__]) == 2
        assert "this is torch 2.130.0" in capsys.readouterr().err
        assert os.environ["CUDA_VISIBLE_DEVICES"] == ""

    @pytest.mark.parametrize("bad", [{"devices": 0}, {"devices": "2"}, {"strict": "no"}])
    def test_bad_arguments(self, bad):
        with pytest.raises((TypeError, ValueError), match=next(iter(bad))):
            opforge.npu.install(**bad)

    def test_strict_alone(self, capsys):
        assert main(["run", "--strict", __file__]) == 2
        assert "--strict needs --npu" in capsys.readouterr().err


def test_a_checkpoint_opens_without_opforge():
    code = """
        import sys, torch
        state = torch.load(sys.argv[1], map_location="cpu", weights_only=True)
        assert "opforge" not in sys.modules and len(state) == 6
        assert torch.equal(state.pop("nz_row"), state["nz"][1])
        for x in state.values():
            assert x.flatten().tolist() == [at % 120 + 1 for at in range(x.numel())]
    """
    run_python(HERE / "formats-v1.pt", code=code)
