"""Puts the attention of a long prompt on our kernel, on this thread alone."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from ...aten._attention import attend_in_inference
from ...runtime import internals

_FEWEST_TOKENS = 192  # which repay the microseconds that a mode adds to every other call


class _OurAttention(internals.TransparentFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.scaled_dot_product_attention and set(types) <= {Tensor}:
            func = attend_in_inference
        return func(*args, **(kwargs or {}))


def attention_for(inputs: Any) -> AbstractContextManager[Any]:
    """Returns the context in which to read tokens, embeddings or the features of some audio."""
    is_long = isinstance(inputs, Tensor) and max(inputs.shape[1:], default=0) >= _FEWEST_TOKENS
    return _OurAttention() if is_long else nullcontext()
