"""All that lies between a step's logits and the next token, against transformers' own classes."""

import functools
import math

import pytest
import torch
from helpers import ran
from transformers.generation import logits_process as lp
from transformers.generation import stopping_criteria as sc

import opforge
from opforge.hf._generation.choosing import Chooser
from opforge.hf._generation.processors import quickened
from opforge.hf._generation.stopping import Stopper

VOCABULARY = 300
DRAWS = 20_000
HISTORY = torch.tensor([[7, 3, 7, 299, 40, 3]])
Temperature, TopK = lp.TemperatureLogitsWarper, lp.TopKLogitsWarper
TopP, MinP = lp.TopPLogitsWarper, lp.MinPLogitsWarper
Penalty = lp.RepetitionPenaltyLogitsProcessor


def listed(*processors):
    return lp.LogitsProcessorList(processors)


def same_bits(left, right):
    return torch.equal(left.view(torch.int32), right.view(torch.int32))


def some_logits(has_ties=False):
    logits = 2 * torch.randn(1, VOCABULARY, generator=torch.Generator().manual_seed(1))
    logits[0, [3, 7]] = 5.0
    logits[0, 100:130] = -math.inf
    return logits.round() if has_ties else logits


def drawn(processors, logits, count=DRAWS):
    chooser = Chooser(processors, do_sample=True, keeps_scores=False)
    return chooser(HISTORY.expand(count, -1), logits.repeat(count, 1))[0]


def misfit(tokens, probabilities):
    """Returns Pearson's statistic as a normal deviate, or inf if a token was impossible."""
    counts = tokens.bincount(minlength=VOCABULARY).double()
    if counts[probabilities == 0].any():
        return math.inf
    expected = probabilities * len(tokens)
    is_rare = expected < 10
    counts, expected = (
        torch.cat([side[~is_rare], side[is_rare].sum(0, keepdim=True)])
        for side in (counts, expected)
    )
    statistic = float(((counts - expected) ** 2 / expected).nansum())
    freedom = max(int((expected > 0).sum()) - 1, 1)
    variance = 2 / (9 * freedom)  # of the cube root, by Wilson and Hilferty
    return ((statistic / freedom) ** (1 / 3) - 1 + variance) / math.sqrt(variance)


def exact(processors, logits):
    return processors(HISTORY, logits.double()).softmax(-1)[0]


SETTINGS = {
    "plain": listed(),
    "usual": listed(Penalty(1.3), Temperature(0.7), TopK(50), TopP(0.9)),
    "top-k": listed(Temperature(3.0), TopK(12)),
    "top-p": listed(Temperature(1.5), TopP(0.8)),
    "least kept": listed(TopP(0.05, min_tokens_to_keep=9)),
    "min-p": listed(TopP(0.97), MinP(0.04), lp.LogitNormalization()),
    "another order": listed(TopP(0.8), Temperature(2.0), TopK(400)),
    "other options": listed(TopK(5, filter_value=1.0), MinP(0.9, min_tokens_to_keep=4)),
}


@pytest.mark.parametrize("has_ties", [False, True])
@pytest.mark.parametrize("name", SETTINGS)
def test_draws_have_stocks_distribution(name, has_ties):
    logits = some_logits(has_ties)
    with opforge.explain() as calls:
        tokens = drawn(SETTINGS[name], logits, DRAWS // 4 if has_ties else DRAWS)
    assert "draw_tokens" in ran(calls)
    assert misfit(tokens, exact(SETTINGS[name], logits)) < 4


@pytest.mark.parametrize(
    "wrong",
    [
        listed(Penalty(1.2), Temperature(0.7), TopK(50), TopP(0.9)),
        listed(Penalty(1.3), Temperature(0.75), TopK(50), TopP(0.9)),
        listed(Penalty(1.3), Temperature(0.7), TopK(30), TopP(0.9)),
        listed(Penalty(1.3), Temperature(0.7), TopK(50), TopP(0.89)),
    ],
)
def test_the_statistic_catches_a_slightly_wrong_setting(wrong):
    logits = some_logits()
    assert misfit(drawn(wrong, logits), exact(SETTINGS["usual"], logits)) > 4


@pytest.mark.parametrize("probabilities", [[0.1] * 10, [0.5, 0.2, 0.15, 0.1, 0.05]])
@pytest.mark.parametrize("warper", [TopP, MinP])
def test_a_threshold_that_falls_on_a_token_keeps_what_stock_keeps(probabilities, warper):
    logits = torch.tensor([probabilities]).log() + 3
    for twentieths in range(21):
        processors = listed(warper(twentieths / 20))
        kept = processors(HISTORY, logits)[0].isfinite().nonzero()[:, 0]
        assert torch.equal(drawn(processors, logits, 150).unique(), kept), twentieths


@pytest.mark.parametrize("name", SETTINGS)
def test_a_seed_gives_the_same_tokens_and_kept_scores_are_stocks(name):
    logits = (2 * torch.randn(24, 3000)).bfloat16().float()
    history = HISTORY.expand(24, -1)
    found = []
    for keeps_scores, threads in (False, 1), (False, 3), (True, 2):
        torch.set_num_threads(threads)
        torch.manual_seed(5)
        given = logits.clone()
        tokens, scores = Chooser(SETTINGS[name], True, keeps_scores)(history, given)
        given.zero_()
        found.append((tokens.tolist(), torch.rand(()).item()))
    torch.manual_seed(5)
    torch.rand(24, dtype=torch.float64)
    assert found == [(tokens.tolist(), torch.rand(()).item())] * 3
    assert same_bits(scores, SETTINGS[name](history, logits))
    assert scores.gather(1, tokens[:, None]).isfinite().all()


@pytest.mark.parametrize("name", ["plain", "usual", "top-p"])
@pytest.mark.parametrize(("columns", "value"), [(299, math.nan), (0, math.inf), (..., -math.inf)])
def test_a_row_without_a_distribution_raises(name, columns, value, backend):
    logits = torch.randn(3, VOCABULARY)
    logits[1, columns] = value
    with pytest.raises(RuntimeError, match="probability tensor contains"):
        Chooser(SETTINGS[name], True, False)(HISTORY.expand(3, -1), logits)


def test_greedy_choice_is_stocks(backend):
    processors = listed(Penalty(2.0), lp.SuppressTokensLogitsProcessor([0]))
    chooser = Chooser(processors, do_sample=False, keeps_scores=False)
    for rows in 200, 4:
        logits = torch.randn(rows, 2 * VOCABULARY).round()[:, ::2]
        logits[1, [200, 90]] = math.nan
        logits[2] = -math.inf
        logits[3].clamp_(max=0.0)[1] = -0.0
        history = torch.randint(VOCABULARY, (rows, 200))
        expected = processors(history, logits).argmax(-1)
        tokens, scores = chooser(history, logits)
        assert torch.equal(tokens, expected) and scores is None


PROCESSORS = {
    "penalty": lambda: Penalty(1.3),
    "penalty after a prompt": lambda: Penalty(0.8, prompt_ignore_length=3),
    "penalty after padding": lambda: Penalty(1.1, prompt_ignore_length=torch.tensor([0, 4, 99])),
    "unigrams": lambda: lp.NoRepeatNGramLogitsProcessor(1),
    "trigrams": lambda: lp.NoRepeatNGramLogitsProcessor(3),
    "suppressed": lambda: lp.SuppressTokensLogitsProcessor([-1, 2, 2, 5, 77]),
    "none suppressed": lambda: lp.SuppressTokensLogitsProcessor([]),
    "at the beginning": lambda: lp.SuppressTokensAtBeginLogitsProcessor([1, 4], 2),
    "length": lambda: lp.MinLengthLogitsProcessor(3, torch.tensor(4)),
    "new tokens": lambda: lp.MinNewTokensLengthLogitsProcessor(1, 2, [0, 3]),
    "bad words": lambda: lp.NoBadWordsLogitsProcessor([[1], [4]]),
    "bad phrases": lambda: lp.NoBadWordsLogitsProcessor([[1], [2, 3]]),
    "forced": lambda: lp.ForcedBOSTokenLogitsProcessor(2),
}


@pytest.mark.parametrize("names", [*([name] for name in PROCESSORS), [*PROCESSORS]], ids=",".join)
def test_processors_give_stocks_bits(names):
    ours = quickened(listed(*(PROCESSORS[name]() for name in names)))
    theirs = listed(*(PROCESSORS[name]() for name in names))
    tokens = torch.randint(8, (3, 160))  # some are beyond the vocabulary
    for length in 0, 1, 2, 3, 4, 80:
        history = tokens[:, : 2 * length : 2]
        scores = torch.randn(3, 6)
        scores[0, :4] = torch.tensor([-0.0, math.inf, -math.inf, math.nan])
        assert same_bits(ours(history, scores.clone()), theirs(history, scores))


@pytest.mark.parametrize("name", ["penalty", "unigrams"])
def test_a_negative_token_raises_as_in_stock(name, backend):
    with pytest.raises(RuntimeError, match="out of bounds"):
        quickened(listed(PROCESSORS[name]()))(torch.tensor([[1, -100]]), torch.randn(1, 6))


def test_other_processors_get_stocks_arguments_and_keep_their_tensors():
    seen = []
    constant = torch.arange(6.0).repeat(2, 1)

    def own(input_ids, scores):
        seen.append((input_ids.view(-1), scores))
        return constant

    processors = listed(lp.SuppressTokensLogitsProcessor([0]), own, Penalty(9.0))
    logits = torch.ones(2, 6)
    tokens, _ = Chooser(processors, False, False)(torch.tensor([[5, 0], [1, 0]])[:, :1], logits)
    logits.zero_()
    assert tokens.tolist() == [4, 5]
    assert seen[0][0].tolist() == [5, 1] and seen[0][1].tolist() == [[-math.inf] + [1] * 5] * 2
    assert torch.equal(constant[0], torch.arange(6.0))

    class Shift:
        def __call__(self, input_ids, scores, shift):
            return scores + shift

    process = quickened(listed(Shift()))
    assert process(HISTORY, torch.zeros(1, 1), shift=2).item() == 2
    with pytest.raises(ValueError, match="shift"):
        process(HISTORY, torch.zeros(1, 1))


@pytest.mark.parametrize("kind", [Penalty, Temperature, lp.LogitsProcessorList])
@pytest.mark.parametrize("is_patched", [False, True])
def test_subclasses_and_patched_classes_are_called(kind, is_patched, monkeypatch):
    @functools.wraps(kind.__call__)
    def only_five(self, input_ids, scores):
        return scores.masked_fill(torch.arange(VOCABULARY) != 5, -math.inf)

    if is_patched:
        monkeypatch.setattr(kind, "__call__", only_five)
    else:
        kind = type("Own", (kind,), {"__call__": only_five})
    processors = kind() if issubclass(kind, list) else listed(kind(1.5))
    assert drawn(processors, some_logits(), 9).tolist() == [5] * 9
    assert quickened(processors)(HISTORY, some_logits()).isfinite().sum() == 1


def test_changes_between_steps_are_followed():
    processors = listed(suppressed := lp.SuppressTokensLogitsProcessor([9]), top := TopK(9))
    chooser = Chooser(processors, True, False)

    def possible():
        return set(chooser(HISTORY.expand(99, -1), torch.arange(10.0).repeat(99, 1))[0].tolist())

    assert {7, 8} < possible()
    top.top_k = 1
    assert possible() == {8}
    suppressed.suppress_tokens[0] = 8
    assert possible() == {9}
    processors.insert(0, lp.SuppressTokensLogitsProcessor([9]))
    assert possible() == {7}


@pytest.mark.parametrize(
    "own",
    [
        lambda input_ids, scores: input_ids.view(3, -1)[:, -1] == scores[0],
        lambda input_ids, scores: input_ids.shape[1] == 3,
        lambda input_ids, scores: torch.tensor([input_ids.shape[1] == 2]),
        sc.MaxTimeCriteria(1e9),
    ],
)
def test_stopping_gives_stocks_verdicts_and_warning(own, monkeypatch):
    warned = []
    monkeypatch.setattr(sc.logger, "warning_once", warned.append)
    criteria = [sc.MaxLengthCriteria(7, 5), sc.EosTokenCriteria([1, 2]), own]
    criteria = sc.StoppingCriteriaList(criteria)
    stopper = Stopper(criteria, 3)
    tokens = torch.randint(6, (3, 8))
    for length in range(1, 9):
        history = tokens[:, :length]
        warned.clear()
        stops = stopper(history, history[:, -1].tolist(), (4,))
        assert len(warned) == (length == 6)
        assert stops == criteria(history, (4,)).tolist()
