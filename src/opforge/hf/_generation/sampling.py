"""Greedy search and sampling, with few calls of PyTorch between two steps."""

from typing import Any

import torch
from torch import Tensor
from transformers.generation import GenerateDecoderOnlyOutput, GenerateEncoderDecoderOutput

from . import caches
from .choosing import Chooser
from .decoder import Decoder
from .stopping import Stopper


def decode(
    decoder: Decoder,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    synced_gpus: bool = False,
    streamer: Any = None,
    **arguments: Any,
) -> Any:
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
