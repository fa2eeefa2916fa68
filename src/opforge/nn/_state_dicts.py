"""Saves quantised weights as plain tensors, and loads them. Pickles name these two hooks.

A weight's key holds its bytes, and that key with `_format` holds (version, the number of the
weight format, rows, depth, whether the weight is their transpose). In version 1, a convolution's
taps along each axis follow. Version 2 is a stack of such matrices, whose number follows. A weight
that layers share is saved once, by the first.
"""

import math
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from ..backends.reference.quantised import check_stored
from ..runtime import internals
from ..spec.quantised import FORMATS_BY_NUMBER, VERSION, QuantisedForm, format_name
from ..spec.stacks import STACK_VERSION
from ._quantised import Quantised, ReadOnly, become, check_version, with_values
from ._vocabularies import takes_any_format

FORMAT_SUFFIX = "_format"
_TIED = (
    'the model ties it to "{}", for which the state dict has other values. Give the two layers'
    " weights of their own before you freeze the model, as in the one that was saved"
)


@dataclass
class _Saved:
    """Which layer last put a weight's bytes in a state dict, and under which key."""

    holder: tuple[int, str]
    weight_id: int
    key: str


@dataclass
class _Loading:
    """What one call of `load_state_dict` has done to a weight, which several layers may hold."""

    errors: list[str]  # one list for the whole call, so it identifies that
    source: str | None  # the key that the present bytes were stored under, perhaps in another shard
    displaced: str | None = None  # the source whose bytes this call has replaced with others
    loaded: str | None = None  # the key that this call has loaded
    floats: "weakref.ref[Tensor] | None" = None  # its entry, unless that was quantised
    absent: set[str] = field(default_factory=set)  # the keys for which it had no entry


# By the weight's bytes, since PyTorch cannot swap a parameter that has a weak reference.
_saved = WeakTensorKeyDictionary()
_loadings = WeakTensorKeyDictionary()


def _parameters(module: torch.nn.Module) -> list[tuple[str, Tensor]]:
    return list(module.named_parameters(recurse=False, remove_duplicate=False))


def _format(weight: Quantised) -> list[int]:
    """Returns the fields that are stored beside the weight's bytes."""
    rows, depth, bits = weight.form.numbers()
    others = [weight.stack_size] if weight.stack_size else weight.window
    return [weight.version, bits, rows, depth, int(weight.is_transposed), *others]


def _window_and_stack(fields: list[int]) -> tuple[list[int], list[int]]:
    """Returns the sizes of the axes after a weight's matrix, and of those before it."""
    return ([], fields[5:]) if fields[0] == STACK_VERSION else (fields[5:], [])


def _described(fields: list[int]) -> str:
    bits, rows, depth, is_transposed = fields[1:5]
    window, stack = _window_and_stack(fields)
    shape = (depth, rows) if is_transposed else (rows // math.prod(window), depth, *window)
    return f"{format_name(bits)} of shape {(*stack, *shape)}"


def _is_in(state: dict[str, Any], packed: Tensor, holder: tuple[int, str]) -> bool:
    """Returns whether the state dict already has these bytes.

    It searches only for shared bytes, whose key another hook may have changed.
    """
    if (saved := _saved.get(packed)) is None:
        return False
    if state.get(saved.key) is packed:
        return True
    return saved.holder != holder and any(entry is packed for entry in state.values())


def save(module: torch.nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    """Replaces the module's quantised weights in a state dict with their bytes and formats."""
    for name, weight in _parameters(module):
        key = prefix + name
        if not isinstance(weight, ReadOnly) or key not in state:
            continue
        if type(weight) is not Quantised or not weight.is_whole():  # the format has no views
            state[key] = weight.clone()
            continue
        holder = id(module), name
        if not _is_in(state, weight.packed, holder):
            state[key] = weight.packed
            _saved[weight.packed] = _Saved(holder, id(weight), key)
        elif _saved[weight.packed].weight_id == id(weight):
            del state[key]
            continue
        else:  # two parameters share their data, as they will not in the model that loads this
            state[key] = weight.packed.clone()
        state[key + FORMAT_SUFFIX] = torch.tensor(_format(weight), device="cpu")


def _parsed(format: Tensor) -> list[int]:
    fields = [int(number) for number in format.flatten().tolist()]
    check_version(fields[0] if fields else 0)
    is_valid = (
        len(fields) >= 5 and fields[1] in FORMATS_BY_NUMBER and min(fields[2:4] + fields[5:]) > 0
    )
    window, stack = _window_and_stack(fields)
    if not is_valid or fields[2] % math.prod(window) or len(stack) != (fields[0] == STACK_VERSION):
        raise ValueError(f"its format has version {fields[0]}, for which {fields} is not valid")
    return fields


def _stored(
    entry: Tensor,
    fields: list[int],
    dtype: torch.dtype,
    copies: bool = True,
    is_verified: bool = False,
) -> Quantised:
    """Checks an entry's bytes, and returns a weight with them or with a copy."""
    bits, rows, depth, is_transposed = fields[1:5]
    window, stack = _window_and_stack(fields)
    form = QuantisedForm.from_numbers(rows, depth, bits)
    size = math.prod(stack) * form.nbytes
    if (entry.dtype, entry.shape) != (torch.uint8, (size,)):
        raise ValueError(f"it must be {size} elements of torch.uint8")
    with torch.inference_mode(False):
        packed = entry.clone(memory_format=torch.contiguous_format) if copies else entry
        for matrix in () if is_verified or packed.is_meta else packed.split(form.nbytes):
            check_stored(matrix, form)
        layout = bool(is_transposed), None, tuple(window), False, sum(stack)
        return Quantised.around(packed, form, dtype, *layout)


def mapped(entry: Tensor, format: Tensor, dtype: torch.dtype, is_verified: bool) -> Quantised:
    """Returns a weight that reads a file's bytes in place, unless they are misaligned there.

    They are searched for bad values unless a checksum has verified them.
    """
    return _stored(entry, _parsed(format), dtype, entry.data_ptr() % 4 != 0, is_verified)


def _loadable_formats(weight: Quantised, takes_any: bool) -> list[list[int]]:
    """Returns the weight's fields with each version of its weight format, its own first."""
    version, own, *others = _format(weight)
    numbers = [n for n in FORMATS_BY_NUMBER if takes_any or format_name(n) == format_name(own)]
    return [[version, number, *others] for number in dict.fromkeys([own, *numbers])]


def _check_format(fields: list[int], loadable: list[list[int]]) -> None:
    if fields not in loadable:
        raise ValueError(f"it is {_described(fields)}, but the model has {_described(loadable[0])}")


def _format_of_bytes(weight: Quantised, size: int, loadable: list[list[int]]) -> list[int]:
    """Returns the loadable format that has this size, or else the weight's own."""
    for fields in loadable:
        form = weight.form._replace(format=FORMATS_BY_NUMBER[fields[1]])
        if form.nbytes * (weight.stack_size or 1) == size:
            return fields
    return loadable[0]


def _is_bytes(entry: Any) -> bool:
    return isinstance(entry, Tensor) and entry.dtype is torch.uint8 and entry.dim() == 1


def _are_equal(first: Tensor, second: Tensor) -> bool:
    return first.is_meta or second.is_meta or torch.equal(*with_values([first, second]))


def _load_entry(
    weight: Quantised,
    key: str,
    entry: Tensor,
    fields: list[int] | None,
    loading: _Loading,
    assigns: bool,
) -> None:
    """Loads bytes or floats into a weight, or checks them against what a tied layer has loaded."""
    is_stored = fields is not None
    if fields is not None:
        entry = _stored(entry, fields, weight.dtype)
    elif entry.shape != weight.shape or not entry.is_floating_point():
        raise ValueError(f"it is neither floats of shape {tuple(weight.shape)}, nor bytes")
    if loading.loaded:
        earlier = loading.floats() if loading.floats else None
        if not _are_equal(entry, weight if earlier is None else earlier):
            raise ValueError(_TIED.format(loading.loaded))
        return
    if is_stored and loading.source not in (None, key) and not _are_equal(entry, weight):
        loading.displaced = loading.source
    loading.loaded = key
    loading.source = key if is_stored else None
    loading.floats = None if isinstance(entry, ReadOnly) else weakref.ref(entry)
    if is_stored and type(entry) is Quantised and entry.form != weight.form:  # another version
        device = entry.device if assigns or weight.is_meta else weight.device
        become(weight, entry.with_bytes(entry.packed.to(device), weight.dtype))
    elif assigns:
        weight.data = entry
    elif weight.is_meta:
        weight.data = entry if is_stored else entry.to(weight.dtype, copy=True)
    else:
        weight.copy_(entry)


def _load_weight(
    weight: Quantised,
    key: str,
    state: dict[str, Any],
    loadable: list[list[int]],
    assigns: bool,
    errors: list[str],
) -> None:
    """Loads a weight and puts it in the place of its entry, which leaves PyTorch nothing to do."""
    loading = _loadings.get(weight.packed)
    if loading is None or loading.errors is not errors:
        loading = _Loading(errors, loading.source if loading else None)
    entry = state.get(key)
    format = state.pop(key + FORMAT_SUFFIX, None)
    if isinstance(entry, Tensor) or loading.loaded:
        state[key] = weight
    try:
        fields = None if format is None else _parsed(format)
        if fields and not loading.loaded:
            _check_format(fields, loadable)
        if isinstance(entry, Tensor):
            if fields is None and _is_bytes(entry):  # its format is checked in another shard
                fields = _format_of_bytes(weight, len(entry), loadable)
            _load_entry(weight, key, entry, fields, loading, assigns)
        else:
            loading.absent.add(key)
        if loading.displaced in loading.absent:
            other = loading.loaded if key == loading.displaced else loading.displaced
            loading.displaced = None
            raise ValueError(_TIED.format(other))
    finally:
        _loadings[weight.packed] = loading


def _format_by_size(weight: Tensor, size: int) -> list[int] | None:
    """Finds the format of a linear layer's bytes, for when that is in another shard."""
    for bits in FORMATS_BY_NUMBER if weight.dim() == 2 else ():
        rows, depth = weight.shape
        if QuantisedForm.from_numbers(rows, depth, bits).nbytes == size:
            return [VERSION, bits, rows, depth, False]
    return None


def _decode_entry(weight: Tensor, key: str, state: dict[str, Any]) -> None:
    """Lets a weight that was left in float load from a model in which it was quantised."""
    format = state.pop(key + FORMAT_SUFFIX, None)
    fields = None if format is None else _parsed(format)
    if fields is None and _is_bytes(state.get(key)) and weight.is_floating_point():
        fields = _format_by_size(weight, len(state[key]))
    if fields and key in state:
        state[key] = _stored(state[key], fields, weight.dtype).clone()


def quantised_keys(keys: Iterable[str]) -> set[str]:
    """Returns the keys that have a format beside them."""
    present = set(keys)
    return {key for key in present if key + FORMAT_SUFFIX in present}


def decode_for_floats(model: torch.nn.Module, state: dict[str, Any], prefix: str) -> None:
    """Turns the quantised entries of all the model's float weights into floats."""
    if keys := {key for key in quantised_keys(state) if _is_bytes(state[key])}:
        for key, weight in model.named_parameters(prefix[:-1], remove_duplicate=False):
            if key in keys and type(weight) is not Quantised and weight.is_floating_point():
                _decode_entry(weight, key, state)


@torch.no_grad()
def load(
    module: torch.nn.Module,
    state: dict[str, Any],
    prefix: str,
    metadata: dict[str, Any],
    strict: bool,
    missing: list[str],
    unexpected: list[str],
    errors: list[str],
) -> None:
    """Loads the module's quantised weights before PyTorch loads the rest."""
    assigns = metadata.get("assign_to_params_buffers", False)
    for name, weight in _parameters(module):
        key = prefix + name
        try:
            if type(weight) is not Quantised:
                _decode_entry(weight, key, state)
                continue
            if _is_bytes(state.get(key)) and key + FORMAT_SUFFIX not in state:
                missing.append(key + FORMAT_SUFFIX)
            loadable = _loadable_formats(weight, takes_any_format(module))
            _load_weight(weight, key, state, loadable, assigns, errors)
        except (ValueError, RuntimeError) as error:
            errors.append(f'The quantised weight "{key}" cannot be loaded: {error}.')


def attach(module: torch.nn.Module) -> None:
    if save not in internals.state_dict_hooks(module):
        module.register_state_dict_post_hook(save)
        module.register_load_state_dict_pre_hook(load)


def attach_all(model: torch.nn.Module) -> None:
    """Gives the hooks to each module that holds a quantised weight."""
    for module in model.modules():
        if Quantised in map(type, module.parameters(recurse=False)):
            attach(module)
