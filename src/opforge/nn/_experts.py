"""The mixtures of experts in transformers: which weights are stacks, and a forward pass on those.

A weight's shape does not say which of its axes a product sums over, so only known layers count.
Most are made by that library's decorator `use_experts_implementation`, which states their layout.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ..ops.pointwise._activations import swiglu
from ..runtime import internals
from ._quantised import is_stack, times_chosen
from ._stand_ins import StandIn

_DECORATOR_MODULE = "transformers.integrations.moe"
# What the decorator's `__init__` closes over. An option beyond these may change the formula.
_KNOWN_OPTIONS = frozenset(
    [
        "original_init",
        "has_bias",
        "has_gate",
        "has_post_expert_norm",
        "is_concatenated",
        "is_transposed",
    ]
)
_SAME_FORMULA = None, "auto", "eager", "batched_mm", "grouped_mm"  # of `experts_implementation`
_USUAL_GATE = "_default_apply_gate"  # activates the first half, and multiplies it by the second
_SILUS = "SiLU", "SiLUActivation"
_PROJECTIONS = "gate_up_proj", "up_proj", "down_proj"
# The layers without the decorator, and whether their matrices are (inputs, outputs).
_OTHERS = {"Llama4TextExperts": True, "JetMoeParallelExperts": False, "InklingSharedExperts": False}


def _is_decorated(module: Module) -> bool:
    defined_in = getattr(type(module).forward, "__globals__", {}).get("__name__")
    return defined_in == _DECORATOR_MODULE and "is_transposed" in vars(module)


def stacks_of(module: Module) -> dict[str, Tensor]:
    """Returns the module's own weights that have a matrix for each expert, by name."""
    kind = type(module)
    is_other = kind.__name__ in _OTHERS and kind.__module__.startswith("transformers.")
    return {
        name: weight
        for name, weight in module.named_parameters(recurse=False, remove_duplicate=False)
        if (is_other or (name in _PROJECTIONS and _is_decorated(module))) and weight.dim() == 3
    }


def is_transposed(module: Module) -> bool:
    """Returns whether the matrices of a module that has stacks are (inputs, outputs)."""
    return (
        vars(module)["is_transposed"] if _is_decorated(module) else _OTHERS[type(module).__name__]
    )


def can_stand_in(module: Module) -> bool:
    """Returns whether it has quantised stacks, and a formula that `FrozenExperts` knows."""
    if not (_is_decorated(module) and any(map(is_stack, stacks_of(module).values()))):
        return False
    constructors = (vars(kind).get("__init__") for kind in type(module).__mro__)
    return any(
        _KNOWN_OPTIONS.issuperset(constructor.__code__.co_freevars)  # type: ignore[union-attr]
        for constructor in constructors
        if getattr(constructor, "__globals__", {}).get("__name__") == _DECORATOR_MODULE
    )


def _activated(layer: Any, inner: Tensor) -> Tensor:
    """Applies the layer's gate or activation. The usual SwiGLU takes one pass on our kernel."""
    if not layer.has_gate:
        return layer.act_fn(inner)
    has_usual_gate = getattr(layer._apply_gate, "__name__", None) == _USUAL_GATE
    if has_usual_gate and type(layer.act_fn).__name__ in _SILUS:
        is_watched = internals.forward_hooks(layer.act_fn) or internals.has_global_forward_hooks()
        if not is_watched:
            return swiglu(inner, -1)
    return layer._apply_gate(inner)


def _on_stacks(layer: Any, hidden: Tensor, indices: Tensor, shares: Tensor) -> Tensor | None:
    """Returns the layer's result, or None if it needs its own forward, as with LoRA on a stack."""
    names = "gate_up_proj" if layer.has_gate else "up_proj", "down_proj"
    up, down = (getattr(layer, name) for name in names)
    if not all(
        is_stack(stack) and stack.is_transposed == layer.is_transposed for stack in (up, down)
    ):
        return None
    if hidden.dim() != 2 or indices.dim() != 2 or shares.shape != indices.shape:
        return None
    dtype = up.dtype
    up_bias, down_bias = (
        getattr(layer, name + "_bias").to(dtype) if layer.has_bias else None for name in names
    )
    indices = indices.long()
    inner = times_chosen(up, hidden.to(dtype).unsqueeze(1), indices, up_bias).flatten(0, 1)
    inner = _activated(layer, inner)
    outputs = times_chosen(down, inner.to(dtype).unflatten(0, indices.shape), indices, down_bias)
    if getattr(layer, "has_post_expert_norm", False):
        outputs = layer._apply_post_expert_norm(outputs.flatten(0, 1), indices.flatten())
        outputs = outputs.unflatten(0, indices.shape)
    return torch.bmm(shares.to(outputs.dtype).unsqueeze(1), outputs).squeeze(1).to(hidden.dtype)


class FrozenExperts(StandIn):
    """Runs each projection in one launch, which finds every expert's tokens for itself."""

    def __init__(self, module: Module) -> None:
        super().__init__(module)
        self.originals = (type(module).forward,)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        layer = self.module()
        is_usual = (
            len(args) == 3
            and not kwargs
            and type(layer).forward in self.originals
            and layer.config._experts_implementation in _SAME_FORMULA
            and not getattr(layer, "_is_expert_parallel", False)
        )
        result = _on_stacks(layer, *args) if is_usual else None
        return type(layer).forward(layer, *args, **kwargs) if result is None else result

    def thawed_state(self) -> dict[str, Any]:
        """Has a pickle frozen again as it loads, since its weights need opforge anyway."""
        return super().thawed_state() | {"_opforge_refreezing": _Refreezing(self.module())}


class _Refreezing:
    def __init__(self, module: Module) -> None:
        self._module = module

    def __reduce__(self) -> tuple[Any, ...]:
        return refreeze, (self._module,)


def refreeze(module: Module) -> None:
    """Gives a module that is being unpickled its stand-in. Pickles name this function."""
    FrozenExperts(module).attach()
