"""Makes `torch_npu` importable, here and in child processes, unless that would do harm."""

import os
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import torch

from .bindings import _abi
from .device._settings import MOST_DEVICES, settings

_BUILT_IN = "npu", "cuda", "mps", "xpu"  # any other accelerator has taken the spare device
_SITE = Path(__file__).resolve().with_name("site")  # holds `torch_npu`
# Libraries expect the version of `torch_npu` to follow torch's. So each minor version that the
# device was tested with has a folder of package metadata.
_TESTED_TORCH = sorted(folder.name for folder in (_SITE / "versions").iterdir())


def _minor_version() -> str:
    return ".".join(torch.__version__.split(".")[:2])


def metadata_folder() -> Path:
    return _SITE / "versions" / _minor_version()


def _is_foreign(name: str) -> bool:
    """Returns whether importing `name` would give something that is not ours, such as a mock."""
    spec = getattr(sys.modules[name], "__spec__", None) if name in sys.modules else find_spec(name)
    if spec is None:
        return name in sys.modules
    return spec.origin is not None and not Path(spec.origin).resolve().is_relative_to(_SITE)


def refuse_if_harmful() -> None:
    if _is_foreign("torch_npu"):
        reason = "another torch_npu is installed or imported, and torch has room for only one"
    elif _minor_version() not in _TESTED_TORCH:
        reason = (
            f"it relies on internals of torch that were tested in {', '.join(_TESTED_TORCH)} only, "
            f"and this is torch {torch.__version__}"
        )
    elif (other := torch.accelerator.current_accelerator()) and other.type not in _BUILT_IN:
        reason = f"torch has room for one more device, which is already {other.type!r}"
    elif os.name != "posix":
        reason = "it relies on how C++ calls functions on Linux and macOS"
    elif part := _abi.mismatch():
        reason = f"this build of torch {torch.__version__} differs from the tested one in {part}"
    elif torch.cuda.is_available():
        reason = (
            "a CUDA device is usable, and libraries would abandon it for the npu. "
            "Hide it with CUDA_VISIBLE_DEVICES=''"
        )
    else:
        return
    raise RuntimeError(f"opforge cannot install the npu device: {reason}")


def add_to_childrens_path(folder: Path) -> None:
    """Puts `folder` on the path, so that a child's `import torch` calls its entry points."""
    if str(folder) not in sys.path:  # a spawned child takes this over, in place of its own
        sys.path.append(str(folder))
    inherited = os.environ.get("PYTHONPATH", "")
    if str(folder) not in inherited.split(os.pathsep):
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (inherited, str(folder))))


def install(devices: int = 1, strict: bool = False) -> None:
    """Gives torch an `npu` device, backed by host memory, and makes `import torch_npu` work.

    That lasts as long as the process, and its children inherit it. `strict` also enforces the
    chip's documented limits. A later call can add devices or strictness, and takes neither away.
    """
    if type(devices) is not int or not 1 <= devices <= MOST_DEVICES:
        raise ValueError(f"devices must be an int from 1 to {MOST_DEVICES}, but got {devices!r}")
    if not isinstance(strict, bool):
        raise TypeError(f"strict must be a bool, but got {strict!r}")
    refuse_if_harmful()
    add_to_childrens_path(_SITE)
    import_module("torch_npu")
    settings.extend(devices, strict)


def install_for_command(strict: bool) -> None:
    """Serves `--npu`: hides CUDA, and makes as many devices as Ascend's own variable lists."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    install(len(os.environ.get("ASCEND_RT_VISIBLE_DEVICES", "0").split(",")), strict)
