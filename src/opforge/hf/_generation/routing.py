"""Sends the decoding loops of frozen models to ours, and leaves all other calls to transformers.

transformers looks a loop up on the model's class, so that is where we step in. Its public hook,
`custom_generate`, loses the streamer and the tokenizer, and would need each model to be changed.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.generation import GenerationMixin

from ...dispatch import routing
from ...dispatch.planning import Declined
from ...nn._quantised import Quantised
from ...nn._stand_ins import is_frozen
from ...runtime import internals
from . import beams, caches, sampling
from .attention import attention_for
from .decoder import Decoder, explain_refusal
from .holding import end_stale_hold
from .originals import has_general_methods, is_original

_LOOPS = {"_sample": sampling.decode, "_beam_search": beams.decode}
_ENCODE = "_prepare_text_encoder_decoder_kwargs_for_generation"
# The helpers of those loops, which ours do without.
_HELPERS = (
    *("_has_unfinished_sequences", "_beam_search_has_unfinished_sequences"),
    *("_get_top_k_continuations", "_get_running_beams_for_next_iteration"),
    *("_update_finished_beams", "_check_early_stop_heuristic"),
)
# transformers leaves these in place once it has been asked for hidden states, and they then rest.
_RESTING_HOOKS = "transformers.utils.output_capturing"
_FEWEST_TOKENS = 3  # for which replaying can repay its checks


def _is_frozen(module: torch.nn.Module) -> bool:
    return is_frozen(module) or Quantised in map(type, module.parameters(recurse=False))


def _is_ours(model: Any) -> bool:
    return not torch.compiler.is_compiling() and any(map(_is_frozen, model.modules()))


def _check_layers(model: torch.nn.Module) -> None:
    """Declines a model whose layers, when they are called, run more than their own `forward`."""
    if internals.has_global_forward_hooks():
        raise Declined("a forward hook is registered for all modules")
    for module in model.modules():
        for hook in internals.forward_hooks(module):
            if getattr(hook, "__module__", None) != _RESTING_HOOKS:
                raise Declined(f"a {type(module).__name__} has a forward hook")
        if ("forward" in vars(module) and not is_frozen(module)) or internals.is_compiled(module):
            raise Declined(f"the forward of a {type(module).__name__} is replaced or compiled")


def _is_brief(input_ids: Tensor, config: Any) -> bool:
    return config.max_length - input_ids.shape[1] < _FEWEST_TOKENS


def _check_call(model: Any, input_ids: Tensor, arguments: dict[str, Any]) -> None:
    """Declines a call that needs anything which our loops do not do."""
    config = arguments["generation_config"]
    if routing.cpu_mode() is None:
        raise Declined(routing.failure or "another back end is forced")
    if not (input_ids.is_cpu and len(input_ids)) or arguments.get("synced_gpus"):
        raise Declined("its tokens are not on one CPU")
    if torch.is_autocast_enabled("cpu"):
        raise Declined(routing.AUTOCAST)
    if internals.is_observed() or internals.has_function_mode():
        raise Declined("something follows the operators that run")
    if config.output_attentions or config.output_hidden_states:
        raise Declined("it has to return its attentions or its hidden states")
    if config.is_assistant or config.low_memory or hasattr(model, "_reorder_cache"):
        raise Declined("another loop manages its cache")
    if not has_general_methods(model, _HELPERS):
        raise Declined("its decoding loop is not the one that we know")
    if not arguments.get("use_cache"):
        raise Declined("use_cache is off")
    cache = arguments[caches.name_in(arguments)]
    end_stale_hold(cache)
    caches.check_kind(cache)
    if not _is_brief(input_ids, config):
        _check_layers(model)


def _has_callbacks(arguments: dict[str, Any]) -> bool:
    """Returns whether any code but transformers' own may run between two steps."""
    members = *arguments["logits_processor"], *arguments["stopping_criteria"]
    return arguments.get("streamer") is not None or not all(
        is_original(type(member).__call__) and not any(map(callable, vars(member).values()))
        for member in members
    )


def _decode(
    decode: Callable[..., Any], model: Any, input_ids: Tensor, arguments: dict[str, Any]
) -> Any:
    config = arguments["generation_config"]
    cache = arguments[caches.name_in(arguments)]
    arguments.pop("tokenizer", None)  # which is for the stop strings, and no model reads
    repeats = max(config.num_beams, config.num_return_sequences)
    decoder = Decoder(model, repeats, _has_callbacks(arguments))
    if _is_brief(input_ids, config):
        decoder.refuse(f"it makes fewer than {_FEWEST_TOKENS} tokens")
    try:
        return decode(decoder, input_ids, **arguments)
    finally:
        is_seen = config.return_dict_in_generate or getattr(cache, "_is_user_defined", False)
        decoder.leave_cache(expands=is_seen)


def _routed(stock: Callable[..., Any], decode: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def loop(model: Any, input_ids: Tensor, *args: Any, **arguments: Any) -> Any:
        if not args and _is_ours(model):
            try:
                _check_call(model, input_ids, arguments)
            except Declined as declined:
                explain_refusal(declined.reason)
            else:
                return _decode(decode, model, input_ids, arguments)
        return stock(model, input_ids, *args, **arguments)

    return loop


def _encoding(stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def encode(model: Any, inputs_tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        with attention_for(inputs_tensor if _is_ours(model) else None):
            return stock(model, inputs_tensor, *args, **kwargs)

    return encode


def install() -> None:
    """Puts our loops in front of transformers', unless those are missing or patched."""
    loops = [getattr(GenerationMixin, method, None) for method in _LOOPS]
    if all(map(is_original, loops)) and hasattr(GenerationMixin, "_prefill"):
        for theirs, ours in _LOOPS.items():
            setattr(GenerationMixin, theirs, _routed(getattr(GenerationMixin, theirs), ours))
    if stock := getattr(GenerationMixin, _ENCODE, None):
        setattr(GenerationMixin, _ENCODE, _encoding(stock))
