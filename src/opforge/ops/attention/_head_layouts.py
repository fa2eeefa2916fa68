"""The layouts in which `torch_npu` passes attention's tensors, named by their axes.

B is the batch, N the heads, S the sequence and D the features. H is N and D as one axis, and T
holds packed sequences, which count as a batch of one.
"""

from torch import Tensor

from ...dispatch import checks as check


def order_of(layout: str) -> list[int]:
    """Returns the axes of (B, N, S, D) in the order that this layout has them."""
    return ["BNSD".index(axis) for axis in layout.replace("H", "ND").replace("T", "BS")]


def heads_first(name: str, x: Tensor, layout: str, heads: int, counter: str) -> Tensor:
    """Returns a view as (B, N, S, D). `counter` names the argument that gave the `heads`."""
    check.rank(len(layout), **{name: x})
    if "H" in layout and heads > 0 and x.shape[-1] % heads == 0:
        x = x.unflatten(-1, (heads, x.shape[-1] // heads))
    elif "H" in layout or x.shape[layout.index("N")] != heads:
        raise check.ArgumentError(
            f"{name} of shape {tuple(x.shape)} does not have the {heads} heads of {counter}"
        )
    x = x.unsqueeze(layout.index("T")) if "T" in layout else x
    return x.permute([order_of(layout).index(axis) for axis in range(4)])


def in_layout(x: Tensor, layout: str) -> Tensor:
    """Returns a (B, N, S, D) tensor in this layout, which undoes `heads_first`."""
    x = x.permute(order_of(layout))
    if "H" in layout:
        return x.flatten(2)
    return x.squeeze(layout.index("T")) if "T" in layout else x
