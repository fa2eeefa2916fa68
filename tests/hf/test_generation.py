"""`generate()` of a frozen model gives stock's outputs, by replaying a recorded step."""

import copy
import gc
import pickle
import random
import signal
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest
import torch
import transformers as hf
from generating import REPLAYED, assert_alike, compare, generate, prompt, small, twins
from helpers import ran

import opforge
from opforge.hf._generation import holding, programs, rows
from opforge.runtime import memory
from opforge.testing.tolerance import relative_error

SLOW = (
    "qwen2 qwen3 gemma gemma3_text phi phi3 gpt_neox gptj falcon codegen gpt_bigcode starcoder2"
    " stablelm olmo2 cohere granite qwen3_moe smollm3 xglm biogpt llama4_text glm4 marian mbart"
    " pegasus mt5 umt5 m2m_100 blenderbot longt5"
)
QUICK = "llama gpt2 opt bloom mistral gemma2 mixtral gpt_oss t5 bart"
ARCHITECTURES = [
    *((name, {}) for name in QUICK.split()),
    ("llama", {"attn_implementation": "eager"}),
    ("deepseek_v3", {"num_key_value_heads": 4, "head_dim": 8}),
    *(pytest.param(name, {}, marks=pytest.mark.slow) for name in SLOW.split()),
]


@pytest.mark.parametrize(("architecture", "options"), ARCHITECTURES)
def test_architectures(architecture, options):
    stock, frozen = twins(architecture, **options)
    compare(stock, frozen, **prompt(stock, 27), max_new_tokens=45)  # which outgrows a capacity
    compare(stock, frozen, **prompt(stock, batch=1), num_beams=3, num_return_sequences=2)


@pytest.mark.parametrize("architecture", ["llama", "t5"])
def test_a_step_is_one_program_that_copies_no_cache(architecture):
    frozen = twins(architecture)[1]
    inputs = prompt(frozen)
    generate(frozen, **inputs)

    def launches(tokens):
        with opforge.explain() as calls:
            frozen.generate(**inputs, max_new_tokens=tokens, eos_token_id=None)
        return [call for call in calls if call.op != "generate"]

    step = launches(5)[len(launches(4)) :]
    assert {call.op for call in step if call.backend != "cpu"} <= {"all"}
    names = [call.op for call in step]
    assert "cache_rows" not in names
    assert names.count("decoding_attention") == (4 if architecture == "t5" else 2)


def test_new_lengths_and_copies_of_a_model_need_no_new_recording(monkeypatch):
    stock, frozen = twins("t5")
    compare(stock, frozen, **prompt(stock))
    monkeypatch.setattr(programs, "record_step", Mock(side_effect=AssertionError))
    compare(stock, copy.deepcopy(frozen), **prompt(stock, 90), max_new_tokens=70)


def test_sizes_beyond_those_that_were_recorded(monkeypatch):
    monkeypatch.setattr(programs, "_USUAL_LARGEST", programs.Sizes(67, 11))
    stock, frozen = twins("t5", d_ff=80)
    compare(stock, frozen, **prompt(stock), max_new_tokens=70)
    compare(stock, frozen, **prompt(stock, 20))


@pytest.mark.parametrize("architecture", ["llama", "t5"])
def test_long_prompts_attend_on_our_kernel(architecture):
    stock, frozen = twins(architecture)
    with opforge.explain() as calls:
        compare(stock, frozen, **prompt(stock, 200))
    assert "scaled_dot_product_attention" in ran(calls)


@pytest.mark.parametrize("architecture", ["llama", "bart"])
def test_options_of_beam_search(architecture):
    stock, frozen = twins(architecture, vocab_size=700)
    choose = random.Random(0).choice
    for _ in range(12):
        options = {
            "num_beams": 3,
            "num_return_sequences": choose([1, 3]),
            "eos_token_id": [*range(3, choose([4, 40, 120]))],
            "pad_token_id": choose([0, 2]),
            "early_stopping": choose([False, True, "never"]),
            "length_penalty": choose([-1.0, 0.0, 1.0, 2.0]),
            "no_repeat_ngram_size": choose([0, 2]),
            "do_sample": choose([False, False, True]),
            "max_new_tokens": 14,
            **prompt(stock),
        }
        results = []
        for model in frozen, stock:
            torch.manual_seed(0)
            results.append(generate(model, **options)[0])
        assert_alike(*results)


def test_whisper():
    sizes = {"d_model": 64, "encoder_ffn_dim": 96, "decoder_ffn_dim": 96, "vocab_size": 120}
    sizes |= {"encoder_attention_heads": 4, "decoder_attention_heads": 4, "init_std": 0.15}
    sizes |= {"encoder_layers": 1, "decoder_layers": 2, "max_source_positions": 20}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
    config = hf.WhisperConfig(**sizes, **tokens, suppress_tokens=[5, 7], begin_suppress_tokens=[9])
    stock = hf.WhisperForConditionalGeneration(config).eval()
    frozen = opforge.freeze(copy.deepcopy(stock))
    compare(stock, frozen, input_features=torch.randn(2, 80, 40), num_beams=3, eos_token_id=2)


class Streamer:
    def __init__(self, interrupts_at=None):
        self.seen = []
        self.interrupts_at = interrupts_at

    def put(self, tokens):
        if len(self.seen) == self.interrupts_at:
            raise KeyboardInterrupt
        self.seen.append(tokens.tolist())

    def end(self):
        self.seen.append("end")


def test_streamers_criteria_processors_and_padding():
    stock, frozen = twins()
    inputs = prompt(stock)
    first = generate(stock, **inputs)[0].sequences[0, -5]
    options = inputs | {
        "logits_processor": [lambda tokens, scores: scores + 1e-3 * tokens.shape[1]],
        "stopping_criteria": [lambda tokens, scores: torch.tensor([False, len(scores) == 7])],
        "eos_token_id": int(first),
        "output_logits": True,
    }
    streamers = Streamer(), Streamer()
    found, reason = generate(frozen, **options, streamer=streamers[0])
    assert_alike(found, generate(stock, **options, streamer=streamers[1])[0])
    assert reason == REPLAYED
    assert streamers[0].seen == streamers[1].seen
    assert found.sequences[0, -1] == 0


def test_stop_strings():
    stock, frozen = twins(vocab_size=90)
    vocabulary = {chr(33 + index): index for index in range(90)}
    tokenizer = hf.GPT2Tokenizer(vocabulary, [], unk_token="!", bos_token="!", eos_token="!")
    inputs = {"input_ids": torch.randint(3, 90, (1, 7))}
    middle = generate(stock, **inputs)[0].sequences[0, 9:12]
    text = "".join(tokenizer.convert_ids_to_tokens(middle))
    options = {"stop_strings": [text], "tokenizer": tokenizer}
    assert compare(stock, frozen, **inputs, **options).sequences.shape[1] <= 12


def test_sampling_replays_from_the_seed():
    frozen = opforge.freeze(small("llama", intermediate_size=88), "int8")
    options = prompt(frozen) | {"do_sample": True, "top_p": 0.9, "num_return_sequences": 2}

    def sampled(seed):
        torch.manual_seed(seed)
        outputs = generate(frozen, **options, output_logits=True)[0]
        return torch.cat([outputs.sequences, *outputs.logits], 1)

    assert torch.equal(sampled(1), sampled(1))  # only the first of these records
    assert not torch.equal(sampled(1), sampled(2))
    assert len(sampled(1).unique(dim=0)) == 4


def test_embeddings_and_inference_mode():
    stock, frozen = twins()
    with torch.inference_mode():
        frozen = copy.deepcopy(frozen)
        compare(stock, frozen, inputs_embeds=torch.randn(3, 5, 64))


def chat(model, turns):
    cache = hf.DynamicCache(config=model.config)
    tokens = torch.empty(1, 0, dtype=torch.int64)
    for turn in turns:
        outputs, reason = generate(model, input_ids=torch.cat([tokens, turn], 1), cache=cache)
        assert outputs.cache is cache
        tokens = outputs.sequences
        yield outputs, reason


@pytest.mark.parametrize("architecture", ["llama", "mistral"])
def test_a_chat_grows_its_cache_in_place(architecture):
    stock, frozen = twins(architecture)
    turns = [torch.randint(3, 120, (1, length)) for length in (5, 3, 1, 60)]
    addresses = []
    for (found, reason), (expected, _) in zip(chat(frozen, turns), chat(stock, turns), strict=True):
        assert_alike(found, expected)
        assert reason == REPLAYED
        addresses.append(found.cache.layers[0].keys.untyped_storage().data_ptr())
    assert addresses[0] == addresses[2] != addresses[3]


def test_a_returned_cache_can_be_copied_cropped_and_branched():
    stock, frozen = twins()
    first = compare(stock, frozen, input_ids=torch.randint(3, 120, (1, 6)))
    held = first.cache.layers[0].keys
    before = held.clone()
    shallow = copy.copy(first.cache)
    shallow.layers = list(map(copy.copy, shallow.layers))
    cropped = copy.deepcopy(shallow)
    cropped.layers = list(map(copy.copy, shallow.layers))
    cropped.crop(-3)
    assert held.untyped_storage().nbytes() == 64 * held[:, :, 0].nbytes  # all that a pickle has
    pickled = pickle.loads(pickle.dumps(first.cache))
    branches = []
    for cache in first.cache, shallow, cropped, pickled:
        kept = first.sequences[:, : cache.get_seq_length()]
        tokens = torch.cat([kept, torch.randint(3, 120, (1, 2))], 1)
        branches.append((generate(frozen, input_ids=tokens, cache=cache)[0], tokens))
    for found, tokens in branches:
        assert_alike(found, generate(stock, input_ids=tokens)[0])
    assert torch.equal(held, before)


def test_the_pool_knows_that_a_part_of_a_block_is_in_use():
    block = memory.empty((2, 1 << 18), torch.float32)
    part = rows._with_own_storage(block[1]).fill_(7.0)
    del block
    memory.empty((2, 1 << 18), torch.float32).zero_()
    assert (part == 7.0).all()


def test_beams_leave_the_tensors_of_a_passed_cache_alone():
    frozen = twins()[1]
    first = generate(frozen, input_ids=torch.randint(3, 120, (2, 6)))[0]
    keys = first.cache.layers[0].keys
    before = keys.clone()
    found = generate(frozen, input_ids=first.sequences[:1].int(), cache=first.cache, num_beams=2)[0]
    assert torch.equal(keys, before)
    assert found.sequences.dtype is torch.int64


@pytest.mark.skipif(not hasattr(signal, "SIGUSR1"), reason="this system has no such signal")
def test_a_signal_waits_for_a_recording(monkeypatch):
    stock, frozen = twins(intermediate_size=72)
    record_step = programs.record_step

    def signalled(*args):
        signal.raise_signal(signal.SIGUSR1)
        return record_step(*args)

    monkeypatch.setattr(programs, "record_step", signalled)
    previous = signal.signal(signal.SIGUSR1, Mock(side_effect=TimeoutError))
    try:
        with pytest.raises(TimeoutError):
            generate(frozen, **prompt(stock))
    finally:
        signal.signal(signal.SIGUSR1, previous)
    monkeypatch.setattr(programs, "record_step", record_step)
    compare(stock, frozen, **prompt(stock))


def test_a_window_that_only_the_cache_knows():
    stock, frozen = twins("xglm", sliding_window=9)
    compare(stock, frozen, "sliding window", **prompt(stock, 5), max_new_tokens=12)


def halve_values(model, cache):
    cache.layers[0].values = cache.layers[0].values / 2


def look_ahead(model, cache):
    model(torch.tensor([[5]]), cache=cache)
    cache.crop(-1)


@pytest.mark.parametrize(
    ("use", "says"),
    [
        (lambda _, cache: cache.layers[1].keys.mul_(0.9), REPLAYED),
        (lambda _, cache: copy.deepcopy(cache).crop(-1), REPLAYED),
        (lambda model, _: model.share_memory(), "moved the memory"),
        (halve_values, "a callback has changed"),
        (look_ahead, "a callback has changed"),
    ],
)
def test_a_callback_may_use_the_cache(use, says):
    tokens = torch.randint(3, 120, (1, 6))

    def run(model):
        def process(input_ids, scores):
            if input_ids.shape[1] > 7:
                use(model, cache)
            return scores

        cache = hf.DynamicCache()
        return generate(model, input_ids=tokens, cache=cache, logits_processor=[process])

    (expected, _), (found, reason) = map(run, twins())
    assert_alike(found, expected)
    assert reason == says if says is REPLAYED else says in reason


def test_an_interrupt_leaves_the_model_and_its_cache_usable():
    stock, frozen = twins()
    tokens = torch.randint(3, 120, (1, 6))
    cache = hf.DynamicCache()
    with pytest.raises(KeyboardInterrupt):
        generate(frozen, input_ids=tokens, cache=cache, streamer=Streamer(interrupts_at=6))
    expected = generate(stock, input_ids=tokens, max_new_tokens=14)[0].sequences
    assert {type(layer) for layer in cache.layers} == {hf.DynamicLayer}
    resumed = generate(frozen, input_ids=expected[:, :12], cache=cache)[0]
    assert torch.equal(resumed.sequences, expected)


def test_threads():
    stock, frozen = twins(intermediate_size=80)
    prompts = [prompt(stock, length) for length in range(4, 12)]
    options = {"max_new_tokens": 9, "eos_token_id": None}
    with ThreadPoolExecutor(4) as pool, opforge.explain() as calls:
        found = list(pool.map(lambda inputs: frozen.generate(**inputs, **options), prompts))
    assert {call.reason for call in calls if call.op == "generate"} == {REPLAYED}
    for tokens, inputs in zip(found, prompts, strict=True):
        assert torch.equal(tokens, stock.generate(**inputs, **options))


def test_nothing_keeps_a_model_or_a_cache_alive():
    frozen = twins()[1]
    outputs, reason = generate(frozen, **prompt(frozen))
    assert reason == REPLAYED
    references = weakref.ref(frozen), weakref.ref(frozen.lm_head.weight.untyped_storage())
    gc.collect()
    handed_back = len(holding._handed_back)
    del frozen, outputs
    assert [reference() for reference in references] == [None, None]
    assert len(holding._handed_back) == handed_back - 1


def test_beyond_the_positions_is_as_in_stock():
    stock, frozen = twins("gpt2", n_positions=12)
    inputs = prompt(stock)
    for model in stock, frozen:
        with pytest.raises(IndexError, match="index out of range in self"):
            generate(model, **inputs)
    compare(stock, frozen, **inputs, max_new_tokens=5)


@pytest.mark.parametrize(
    ("rotary", "says"),
    [
        ({"rope_type": "dynamic"}, "another branch"),
        ({"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [3.0] * 8}, REPLAYED),
    ],
)
def test_rotary_frequencies_that_change_with_the_length(rotary, says):
    rotary = rotary | {"factor": 2.0, "rope_theta": 100.0, "original_max_position_embeddings": 14}
    stock, frozen = twins(max_position_embeddings=14, rope_parameters=rotary)
    compare(stock, frozen, says, **prompt(stock), max_new_tokens=14)
    compare(stock, frozen, **prompt(stock), max_new_tokens=5)


@pytest.mark.parametrize(
    ("architecture", "dtype"),
    [("llama", torch.float32), ("t5", torch.float32), ("mixtral", torch.bfloat16)],
)
def test_quantised_models(architecture, dtype):
    model = opforge.freeze(small(architecture).to(dtype), "int8")
    inputs = prompt(model)
    found, reason = generate(model, **inputs)
    assert reason == REPLAYED
    stored = torch.float16 if dtype is torch.float32 else dtype
    assert next(iter(found.cache))[0].dtype is stored
    tokens = found.sequences[:, :-1]
    if architecture == "t5":
        inputs["decoder_input_ids"] = tokens
    else:
        mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 7), value=1)
        inputs = {"input_ids": tokens, "attention_mask": mask}
    with torch.no_grad():
        expected = model(**inputs).logits[:, -8:]
    assert relative_error(torch.stack(found.scores, 1), expected) < 0.08


def test_tiny_keys_stay_in_float32():
    model = small("llama")
    model.model.layers[1].self_attn.k_proj.weight.data.mul_(1e-7)
    found, reason = generate(opforge.freeze(model, "int8"), **prompt(model))
    assert reason == REPLAYED
    assert found.cache.layers[1].keys.dtype is torch.float32


@pytest.mark.parametrize("first_step", [0, 4])
def test_values_beyond_float16_widen_the_cache(first_step):
    model = opforge.freeze(small("llama", attention_bias=True), "int8")
    bias = model.model.layers[1].self_attn.v_proj.bias.data

    def enlarge(tokens, scores):
        bias.fill_(1e5 * (tokens.shape[1] - 7 >= first_step))
        return scores

    found = generate(model, **prompt(model), logits_processor=[enlarge])[0]
    assert torch.stack(found.scores).isfinite().all()
    assert found.cache.layers[1].values[:, :, -1].min() > 9e4
