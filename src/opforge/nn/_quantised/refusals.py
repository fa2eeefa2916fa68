"""What a quantised weight refuses, with the cause and the way out."""

import sys
from types import FrameType

_WEIGHT = "a weight that opforge.freeze has quantised"

NO_WRITE = (
    f"{{}} cannot change {_WEIGHT}, or a view of one. Replace all of it with weight.copy_(values)"
    " or load_state_dict, or change the model before you freeze it. Merge an adapter into the float"
    " model, and then freeze that. If the model's own code writes to a layer, name that in skip"
)
NO_GRADIENT = (
    f"{_WEIGHT} has no gradient. Train the model before you freeze it, or train an adapter beside"
    " the weight"
)
NO_MEMORY = (
    f"{{}} needs the memory of a tensor, but {_WEIGHT} holds no floats. weight.clone() gives a copy"
    " of its values"
)
STRAY = (
    f"this tensor has no values, since {_WEIGHT} was assigned to its .data. Assign weight.clone()"
    " instead, or make the weight itself the layer's parameter"
)
NO_REBUILDING = (
    f"{_WEIGHT} cannot be rebuilt by calling its type, as accelerate does to offload or place a"
    " parameter. Keep the model in memory, move it with model.to(), and fill it with"
    " load_state_dict. To offload it, leave its weights in float"
)
NO_SHARDING = (
    f"{_WEIGHT} cannot be sharded, since its shards would be floats. Shard the float model, or"
    " leave this weight out, as with fully_shard's ignored_params"
)
NO_MERGING = (
    f"PEFT cannot change {_WEIGHT}, since rounding it again would lose part of the adapter. Merge"
    " into the float model and then freeze that, or leave the adapter unmerged"
)
TOO_SMALL = (
    f"the new values are so close to those of {_WEIGHT} that rounding them to int{{}} would lose"
    " the change. Change the float model, as by merging an adapter into it, and then freeze that"
)

# Whose frames lie between a caller and our handlers, unless they are running a module or a graph.
_PASSING_ON = "opforge.", "torch.", "copy."
_RUNNING = "torch.nn.modules.", "torch.autograd"


def is_called_by(*packages: str) -> bool:
    """Returns whether the running operator was called by code in one of these packages.

    Sharding and merging are made of ordinary reads and writes, so nothing else tells them apart.
    """
    prefixes = tuple(package + "." for package in packages)
    frame: FrameType | None = sys._getframe()
    while frame:
        module = f"{frame.f_globals.get('__name__')}."
        if module.startswith(prefixes):
            return True
        if module.startswith(_RUNNING) or not module.startswith(_PASSING_ON):
            return False
        frame = frame.f_back
    return False
