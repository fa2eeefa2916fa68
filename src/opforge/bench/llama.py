"""A Llama of transformers in llama.cpp, if `llama-cpp-python` has built that for this machine."""

import ctypes
import itertools
import logging
import operator
import weakref
from collections.abc import Iterator
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from . import pretrained

_CONTEXT = 4096
_BATCH = 512
KINDS = {"int8": "Q8_0", "int4": "Q4_0"}  # its fastest counterpart of each of our formats
_FLOAT_KINDS = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}


def is_installed() -> bool:
    return all(map(find_spec, ("gguf", "llama_cpp")))


@cache
def library() -> Any:
    import llama_cpp

    # Its quantiser warns of each matrix, and the binding takes warnings for errors.
    logging.getLogger("llama-cpp-python").setLevel(logging.CRITICAL)
    llama_cpp.llama_backend_init()
    return llama_cpp


def _write_floats(model: Any, path: Path) -> None:
    """Writes a GGUF file whose matrices keep their dtype, as llama.cpp's converter would."""
    import gguf

    config = model.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if "q_proj" in name or "k_proj" in name:  # it rotates neighbours, and not halves
            halves = weight.unflatten(0, (-1, 2, config.head_dim // 2))
            weight = halves.transpose(1, 2).flatten(0, 2)
        weight = weight.float() if weight.dim() == 1 else weight
        writer.add_tensor(
            names.get_name(name, (".weight",)),
            weight.detach().view(torch.uint8).numpy(),
            raw_dtype=gguf.GGMLQuantizationType[_FLOAT_KINDS[weight.dtype]],
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def float_file(name: str) -> Path:
    """Returns the GGUF file of a model's own floats, which is written on first use."""
    return pretrained.kept(
        name,
        "floats.gguf",
        lambda path: _write_floats(pretrained.load(name, "CausalLM", "auto"), path),
    )


def quantise(source: Path, kind: str, path: Path) -> None:
    """Runs llama.cpp's own quantiser, which gives some matrices more bits than `kind` has."""
    settings = library().llama_model_quantize_default_params()
    settings.ftype = getattr(library(), f"LLAMA_FTYPE_MOSTLY_{kind}")
    settings.nthread = torch.get_num_threads()
    if library().llama_model_quantize(bytes(source), bytes(path), ctypes.byref(settings)):
        raise RuntimeError(f"llama.cpp could not quantise {source} to {kind}")


def quantised_file(name: str, kind: str) -> Path:
    """Returns a model's GGUF file in a `kind` such as "Q4_K_M", which is written on first use."""
    return pretrained.kept(
        name,
        f"{kind}-{library().__version__}.gguf",
        lambda path: quantise(float_file(name), kind, path),
    )


def _free(context: Any, batch: Any, model: Any) -> None:
    library().llama_free(context)
    library().llama_batch_free(batch)
    library().llama_model_free(model)


def _sampler(vocabulary: int, text: list[int], settings: dict[str, Any]) -> Any:
    """Returns llama.cpp's chain for the settings of transformers' `generate`."""
    llama_cpp = library()
    chain = llama_cpp.llama_sampler_chain_init(llama_cpp.llama_sampler_chain_default_params())
    penalty = settings["repetition_penalty"]
    for link in (
        llama_cpp.llama_sampler_init_penalties(vocabulary, _CONTEXT, penalty, 0.0, 0.0),
        llama_cpp.llama_sampler_init_top_k(settings["top_k"]),
        llama_cpp.llama_sampler_init_temp(settings["temperature"]),
        llama_cpp.llama_sampler_init_top_p(settings["top_p"], 1),
        llama_cpp.llama_sampler_init_dist(0),
    ):
        llama_cpp.llama_sampler_chain_add(chain, link)
    for token in text:
        llama_cpp.llama_sampler_accept(chain, token)
    return chain


class Llama:
    """A GGUF file that llama.cpp has loaded, with a cache for `context` tokens in all."""

    def __init__(
        self, path: Path, flash_attention: bool = False, context: int = _CONTEXT, sequences: int = 1
    ) -> None:
        llama_cpp = library()
        loaded = llama_cpp.llama_model_load_from_file(
            bytes(path), llama_cpp.llama_model_default_params()
        )
        if not loaded:
            raise RuntimeError(f"llama.cpp could not load {path}")
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx = context
        settings.n_seq_max = sequences
        settings.n_batch = settings.n_ubatch = _BATCH
        settings.n_threads = settings.n_threads_batch = torch.get_num_threads()
        settings.flash_attn_type = int(flash_attention)
        self._vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(loaded))
        self._context = llama_cpp.llama_init_from_model(loaded, settings)
        self._batch = llama_cpp.llama_batch_init(_BATCH, 0, 1)
        self._cached: list[list[int]] = [[] for _ in range(sequences)]
        weakref.finalize(self, _free, self._context, self._batch, loaded)

    def _decode(self, entries: list[tuple[int, int]], rows: int) -> Tensor:
        """Appends each (sequence, token), and returns the logits of the last `rows` of them.

        They lie in llama.cpp's own memory, which the next call overwrites.
        """
        if len(entries) > _BATCH:
            raise ValueError(f"one call reads at most {_BATCH} tokens, but got {len(entries)}")
        batch = self._batch
        batch.n_tokens = len(entries)
        for at, (sequence, token) in enumerate(entries):
            batch.token[at] = token
            batch.pos[at] = len(self._cached[sequence])
            batch.logits[at] = at >= len(entries) - rows
            batch.n_seq_id[at] = 1
            batch.seq_id[at][0] = sequence
            self._cached[sequence].append(token)
        if library().llama_decode(self._context, batch):
            raise RuntimeError("llama.cpp could not decode the tokens")
        address = ctypes.addressof(library().llama_get_logits(self._context).contents)
        floats = (ctypes.c_float * (rows * self._vocabulary)).from_address(address)
        return torch.frombuffer(floats, dtype=torch.float32).view(rows, -1)

    def _crop(self, sequence: int, length: int) -> None:
        memory = library().llama_get_memory(self._context)
        library().llama_memory_seq_rm(memory, sequence, length, -1)
        del self._cached[sequence][length:]

    def logits(self, tokens: list[int], rows: int = 1) -> Tensor:
        """Reads a text from its start, and returns the logits of its last `rows` tokens."""
        self._crop(0, 0)
        return self._decode([(0, token) for token in tokens], rows)

    def step(self, tokens: list[int]) -> Tensor:
        """Appends one token to each sequence, and returns their logits."""
        return self._decode(list(enumerate(tokens)), len(tokens))

    def read(self, texts: list[list[int]]) -> None:
        """Makes the cache hold these texts, and reads only the tokens that it lacks."""
        for sequence, text in enumerate(texts):
            matches = map(operator.eq, self._cached[sequence], text)
            shared = sum(itertools.takewhile(bool, matches))
            self._crop(sequence, shared)
            for start in range(shared, len(text), _BATCH):
                self._decode([(sequence, token) for token in text[start : start + _BATCH]], 1)

    def save_cache(self, text: list[int], path: Path) -> None:
        """Reads a text, and writes its keys and values to a file."""
        self.read([text])
        tokens = (ctypes.c_int32 * len(text))(*text)
        if not library().llama_state_seq_save_file(
            self._context, bytes(path), 0, tokens, len(text)
        ):
            raise RuntimeError(f"llama.cpp could not write {path}")

    def load_cache(self, path: Path) -> None:
        tokens = (ctypes.c_int32 * _CONTEXT)()
        count = ctypes.c_size_t()
        if not library().llama_state_seq_load_file(
            self._context, bytes(path), 0, tokens, len(tokens), ctypes.byref(count)
        ):
            raise RuntimeError(f"llama.cpp could not load {path}")
        self._cached[0] = tokens[: count.value]

    def sample(
        self, prompts: list[list[int]], count: int, settings: dict[str, Any]
    ) -> Iterator[list[int]]:
        """Yields the next token of each prompt, `count` times."""
        self.read([prompt[:-1] for prompt in prompts])
        chains = [_sampler(self._vocabulary, prompt, settings) for prompt in prompts]
        tokens = [prompt[-1] for prompt in prompts]
        try:
            for _ in range(count):
                self.step(tokens)
                tokens = [
                    library().llama_sampler_sample(chain, self._context, row)
                    for row, chain in enumerate(chains)
                ]
                yield tokens
        finally:
            for chain in chains:
                library().llama_sampler_free(chain)
