"""The loops that decode with a `Decoder`. Each takes the stock loop and its arguments."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from transformers.generation import GenerateDecoderOnlyOutput, GenerateEncoderDecoderOutput

from . import caches
from .choosing import Chooser
from .decoder import Decoder
from .processors import quickened
from .stopping import Stopper


def sample(
    stock: Callable[..., Any],
    decoder: Decoder,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    synced_gpus: bool = False,
    streamer: Any = None,
    **arguments: Any,
) -> Any:
    """Decodes greedily or by sampling, with few calls of PyTorch between two steps."""
    config = generation_config
    returns_dict = config.return_dict_in_generate
    scores: Any = () if returns_dict and config.output_scores else None
    all_logits: Any = () if returns_dict and config.output_logits else None
    choose = Chooser(logits_processor, config.do_sample, keeps_scores=scores is not None)
    stops = Stopper(stopping_criteria, len(input_ids))
    pads = any(hasattr(criterion, "eos_token_id") for criterion in stopping_criteria)
    finished = [False] * len(input_ids)

    name = caches.name_in(arguments)

    logits = decoder.prefill(input_ids, config, arguments)
    while True:
        logits = logits[:, -1].float()
        if all_logits is not None:
            all_logits += (logits.clone(),)
        tokens, processed = choose(input_ids, logits)
        if scores is not None:
            scores += (processed,)
        if pads and any(finished):
            tokens = tokens.masked_fill(
                tokens.new_tensor(finished).bool(), config._pad_token_tensor
            )
        input_ids = torch.cat([input_ids, tokens[:, None]], -1)
        stopped = stops(input_ids, tokens.tolist(), scores)
        finished = [before or now for before, now in zip(finished, stopped, strict=True)]
        if streamer is not None:
            streamer.put(tokens)
        if all(finished):
            break
        logits = decoder.step(input_ids)

    if streamer is not None:
        streamer.end()
    if not returns_dict:
        return input_ids
    is_pair = decoder.model.config.is_encoder_decoder
    kind = GenerateEncoderDecoderOutput if is_pair else GenerateDecoderOnlyOutput
    return kind(sequences=input_ids, scores=scores, logits=all_logits, **{name: decoder.cache})


class _SearchedModel:
    """Gives transformers' beam search the model's attributes, and a decoder's steps."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder

    def __getattr__(self, name: str) -> Any:
        return getattr(self._decoder.model, name)

    def _prefill(self, input_ids: Tensor, config: Any, arguments: dict[str, Any], **_: Any) -> Any:
        return SimpleNamespace(logits=self._decoder.prefill(input_ids, config, dict(arguments)))

    def _update_model_kwargs_for_generation(self, _: Any, arguments: Any, **__: Any) -> Any:
        return arguments

    def prepare_inputs_for_generation(self, input_ids: Tensor, **_: Any) -> dict[str, Tensor]:
        return {"input_ids": input_ids}

    def __call__(self, input_ids: Tensor, **_: Any) -> Any:
        return SimpleNamespace(logits=self._decoder.step(input_ids))

    def _reorder_cache(self, _: Any, parents: Tensor) -> Any:
        self._decoder.reorder(parents)
        return self._decoder.cache


def beam_search(
    stock: Callable[..., Any],
    decoder: Decoder,
    input_ids: Tensor,
    logits_processor: Any,
    **arguments: Any,
) -> Any:
    """Runs transformers' own search on the decoder's steps."""
    processor = quickened(logits_processor)
    return stock(_SearchedModel(decoder), input_ids, logits_processor=processor, **arguments)
