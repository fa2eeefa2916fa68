"""Makes a quantised transformers model save and measure itself truly, without importing that.

`save_pretrained` writes the model's state dict, whose format `_state_dicts.py` describes, and its
configuration, whose `quantization_config` is what `settings` returns. `_safetensors.py` describes
the checksums.
"""

import itertools
import json
import os
import re
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from torch.nn import Module

from . import _safetensors
from ._quantised import Quantised

METHOD = "opforge"
FOLDER_VERSION = 1

# transformers only warns of a method that it does not know, and may then make up random weights.
# But it refuses a configuration that names no safetensors file here, and quotes what it found.
# `opforge.hf` takes the entry out before that.
WEIGHTS_ENTRY = "transformers_weights"
NEEDS_IMPORT = "this model was quantised by opforge, so import opforge.hf before you load it"

# A file of weights, a shard or an index. The groups give its checkpoint's name and variant.
_WEIGHTS_FILE = re.compile(
    r"(model|adapter_model)(?:(\.[^.]+?)?(?:-\d{5}-of-\d{5})?\.safetensors"
    r"|\.safetensors\.index(\.[^.]+)?\.json)"
)
_HUB_OPTIONS = "commit_message", "create_pr", "max_shard_size", "private", "revision", "token"


def settings(weights: str, skip: Sequence[str]) -> dict[str, Any]:
    return {"quant_method": METHOD, "version": FOLDER_VERSION, "weights": weights, "skip": [*skip]}


def memory_footprint(model: Module, return_buffers: bool = True) -> int:
    """Returns the bytes that the model's tensors take. Pickles name this function."""
    tensors = itertools.chain(model.parameters(), model.buffers() if return_buffers else ())
    return sum(getattr(tensor, "packed", tensor).nbytes for tensor in tensors)


def _checkpoint_of(path: Path) -> str | None:
    """Returns the name of the checkpoint that a file is part of, such as "model" or "model.v2"."""
    match = _WEIGHTS_FILE.fullmatch(path.name)
    return match and "".join(match.groups(""))


def requires_import(path: Path) -> bool:
    return path.is_file() and NEEDS_IMPORT.encode() in path.read_bytes()


def require_import(path: Path) -> None:
    config = json.loads(path.read_text(encoding="utf-8")) | {WEIGHTS_ENTRY: NEEDS_IMPORT}
    path.write_text(json.dumps(config, indent=2, sort_keys=True) + "\n", encoding="utf-8")


def _move_files(drafts: Path, folder: Path) -> None:
    """Moves a checkpoint in, and then deletes what is left of the one that it replaces."""
    names = [path.relative_to(drafts) for path in drafts.rglob("*") if path.is_file()]
    checkpoints = set(map(_checkpoint_of, drafts.iterdir())) - {None}
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (drafts / name).replace(folder / name)
    for path in folder.iterdir():
        if _checkpoint_of(path) in checkpoints and Path(path.name) not in names:
            path.unlink()


def save_pretrained(
    model: Any, save_directory: str | os.PathLike[str], *, push_to_hub: bool = False, **options: Any
) -> None:
    """Saves as transformers does, with checksums. Pickles name this function.

    Files are replaced only once all are complete, and never written in place. So a failure leaves
    the folder as it was, and a model that is mapped from it keeps its weights.
    """
    folder = Path(save_directory)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=folder) as name:
        type(model).save_pretrained(model, name, **options)
        drafts = Path(name)
        _safetensors.add_checksums([*filter(_checkpoint_of, drafts.glob("*.safetensors"))])
        if (drafts / "config.json").exists():  # as it does not for an adapter
            require_import(drafts / "config.json")
        _move_files(drafts, folder)
    if push_to_hub and options.get("is_main_process", True):
        hub_options = {option: options[option] for option in _HUB_OPTIONS if option in options}
        model.push_to_hub(options.get("repo_id", folder.name), **hub_options)


def _is_pretrained(module: Module) -> bool:
    return any(kind.__name__ == "PreTrainedModel" for kind in type(module).__mro__)


def adapt(model: Module, weights: str, skip: Sequence[str]) -> None:
    """Adapts each transformers model in `model` that has quantised weights."""
    for module in model.modules():
        if _is_pretrained(module) and Quantised in map(type, module.parameters()):
            own: Any = module
            if getattr(own.config, "quantization_config", None) is None:
                own.config.quantization_config = settings(weights, skip)
            # Saving would otherwise split and transpose bytes into an older checkpoint's layout.
            own._weight_conversions = []
            own.get_memory_footprint = partial(memory_footprint, module)
            own.save_pretrained = partial(save_pretrained, module)


def is_adapted(model: Module) -> bool:
    return getattr(vars(model).get("save_pretrained"), "func", None) is save_pretrained


def restore(model: Module) -> None:
    """Undoes `adapt`, for a model whose weights are floats again."""
    for module in filter(is_adapted, model.modules()):
        own: Any = module
        vars(own.config).pop("quantization_config", None)
        del own._weight_conversions, own.get_memory_footprint, own.save_pretrained


def _held_by(model: Module, is_holder: Callable[[Module], bool]) -> set[Module]:
    return {held for holder in filter(is_holder, model.modules()) for held in holder.modules()}


def _is_from_sentence_transformers(module: Module) -> bool:
    return any(
        kind.__module__.startswith("sentence_transformers.") for kind in type(module).__mro__
    )


def rebuilt_in_float(model: Module) -> set[Module]:
    """Returns the modules that sentence-transformers saves itself, and can load only as floats."""
    return _held_by(model, _is_from_sentence_transformers) - _held_by(model, _is_pretrained)


def import_hf_for(model: Module, is_quantised: bool) -> None:
    """Loads `opforge.hf` if the model may need it, unless its transformers is too old for that.

    A model needs it to generate quickly, or to be saved as a part of one that we cannot see.
    """
    may_be_part = is_quantised and "transformers.modeling_utils" in sys.modules
    if may_be_part or any(
        _is_pretrained(own) and hasattr(own, "generate") for own in model.modules()
    ):
        with suppress(ImportError):
            import_module("..hf", __package__)
