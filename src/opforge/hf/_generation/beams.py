"""Beam search with the results of transformers' own, and its bookkeeping in plain Python."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers.generation import GenerateBeamDecoderOnlyOutput, GenerateBeamEncoderDecoderOutput

from ...functional import log_softmax
from . import caches
from .decoder import Decoder
from .processors import quickened
from .stopping import Stopper

_DEAD = -1e9  # transformers' score for a beam that does not count
_GROUPS = 512  # whose maxima bound the best scores


class _Candidate(NamedTuple):
    """A beam with one more token."""

    score: float
    row: int  # among the candidates of all prompts
    parents: tuple[int, ...]  # the beam that it continued at each step
    stops: bool


class _Hypothesis(NamedTuple):
    score: float  # with the length penalty
    tokens: Tensor
    parents: tuple[int, ...]


def _highest(scores: Tensor, count: int) -> tuple[list[float], list[int]]:
    """Returns the values and the places of `topk` over each row, in one list each."""
    values: list[float] = []
    places: list[int] = []
    for row in scores.numpy():
        above = np.empty(0, dtype=np.int64)
        if count <= _GROUPS <= len(row):
            maxima = row[: len(row) - len(row) % _GROUPS].reshape(-1, _GROUPS).max(0)
            above = np.flatnonzero(~(row < np.partition(maxima, -count)[-count]))
        if count <= len(above) <= _GROUPS and not np.isnan(row[above]).any():
            best = above[np.argsort(-row[above], kind="stable")[:count]]
        else:
            best = torch.from_numpy(row).topk(count).indices.numpy()
        values += row[best].tolist()
        places += best.tolist()
    return values, places


def _drawn(scores: Tensor, count: int) -> tuple[list[float], list[int]]:
    """Returns the same as `_highest`, for places that are drawn without replacement."""
    places = torch.multinomial(scores.softmax(-1), count)
    values, order = scores.gather(1, places).sort(descending=True)
    return values.flatten().tolist(), places.gather(1, order).flatten().tolist()


def _with_dead(candidates: list[_Candidate], beams: int) -> list[_Candidate]:
    """Returns the next beams when some must be dead. Those tie, so `topk` picks, as in stock."""
    scores = [candidate.score + _DEAD * candidate.stops for candidate in candidates]
    best = torch.tensor(scores, dtype=torch.float32, device="cpu").topk(beams)
    pairs = zip(best.indices.tolist(), best.values.tolist(), strict=True)
    return [candidates[index]._replace(score=score) for index, score in pairs]


class _Search:
    """The finished hypotheses of one prompt."""

    def __init__(self, config: Any, prompt: Tensor) -> None:
        self._config = config
        self._most_steps = config.max_length - len(prompt)
        self.hypotheses = [_Hypothesis(_DEAD, prompt, ())] * config.num_beams  # the best first
        self.may_improve = True

    @property
    def stops_early(self) -> bool:
        return self._config.early_stopping is True and self.hypotheses[-1].score > _DEAD

    def advance(self, candidates: list[_Candidate], sequences: Tensor) -> list[_Candidate]:
        """Takes the candidates in descending order, and returns those that go on as beams."""
        config = self._config
        beams = config.num_beams
        steps = len(candidates[0].parents)
        if self.may_improve and not self.stops_early:
            for score, row, parents, stops in candidates[:beams]:
                if stops:
                    penalised = score / steps**config.length_penalty
                    self.hypotheses.append(_Hypothesis(penalised, sequences[row], parents))
            self.hypotheses.sort(key=lambda hypothesis: -hypothesis.score)
            del self.hypotheses[beams:]

        running = [candidate for candidate in candidates if not candidate.stops]
        if len(running) < beams or running[beams - 1].score <= _DEAD:
            running = _with_dead(candidates, beams)
        if config.early_stopping == "never" and config.length_penalty > 0:
            steps = self._most_steps
        hoped = running[0].score / steps**config.length_penalty
        self.may_improve = self.may_improve and hoped > self.hypotheses[-1].score
        return running[:beams]


def _padded(rows: list[Tensor], filler: int) -> Tensor:
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=filler)


def _filler(config: Any) -> int:
    """Returns the token that follows a short hypothesis. transformers passes over a pad of 0."""
    ends = config._eos_token_tensor
    return -1 if ends is None else int(config._pad_token_tensor or ends[0])


def decode(
    decoder: Decoder,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    synced_gpus: bool = False,
    **arguments: Any,
) -> Any:
    config = generation_config
    input_ids = input_ids.long()
    beams = config.num_beams
    returns_dict = config.return_dict_in_generate
    all_scores: Any = () if returns_dict and config.output_scores else None
    all_logits: Any = () if returns_dict and config.output_logits else None
    searches = [_Search(config, prompt) for prompt in input_ids[::beams]]
    # So many candidates leave enough beams, even if each beam ends with every possible end token.
    ends = config._eos_token_tensor
    count = beams * (1 + max(0 if ends is None else len(ends), 1))
    process = quickened(logits_processor)
    pick = _drawn if config.do_sample else _highest
    stopper = Stopper(stopping_criteria, len(searches) * count)
    running = [
        _Candidate(_DEAD * bool(row % beams), row, (), False) for row in range(len(input_ids))
    ]
    name = caches.name_in(arguments)

    logits = decoder.prefill(input_ids, config, arguments)
    totals = logits.new_empty(len(logits), logits.shape[-1], dtype=torch.float32)
    while True:
        logits = logits[:, -1].float()
        scores = process(input_ids, log_softmax(logits, -1))
        if all_logits is not None:
            all_logits += (logits.clone(),)
        if all_scores is not None:
            all_scores += (scores.clone(),)
        torch.add(scores, totals.new_tensor([[beam.score] for beam in running]), out=totals)
        values, places = pick(totals.view(len(searches), -1), count)

        vocabulary = scores.shape[1]
        parents = [row // count * beams + place // vocabulary for row, place in enumerate(places)]
        tokens = [place % vocabulary for place in places]
        extended = input_ids.new_tensor([parents, tokens])
        sequences = torch.cat([input_ids.index_select(0, extended[0]), extended[1, :, None]], 1)
        stops = stopper(sequences, tokens, all_scores)
        candidates = [
            _Candidate(values[row], row, (*running[parent].parents, parent), stops[row])
            for row, parent in enumerate(parents)
        ]
        running = [
            beam
            for index, search in enumerate(searches)
            for beam in search.advance(candidates[index * count : (index + 1) * count], sequences)
        ]
        decoder.reorder([beam.parents[-1] for beam in running])
        is_hopeless = not any(search.may_improve for search in searches)
        if is_hopeless or all(stops) or all(search.stops_early for search in searches):
            break
        input_ids = sequences.index_select(0, input_ids.new_tensor([beam.row for beam in running]))
        logits = decoder.step(input_ids)

    best = [one for search in searches for one in search.hypotheses[: config.num_return_sequences]]
    sequences = _padded([one.tokens for one in best], _filler(config))
    if not returns_dict:
        return sequences
    is_pair = decoder.model.config.is_encoder_decoder
    kind = GenerateBeamEncoderDecoderOutput if is_pair else GenerateBeamDecoderOnlyOutput
    return kind(
        sequences=sequences,
        sequences_scores=None
        if all_scores is None
        else totals.new_tensor([one.score for one in best]),
        scores=all_scores,
        logits=all_logits,
        beam_indices=_padded([input_ids.new_tensor(one.parents).int() for one in best], -1),
        **{name: decoder.cache},
    )
