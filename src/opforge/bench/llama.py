"""A Llama of transformers in llama.cpp, if `llama-cpp-python` has built that for this machine."""

import ctypes
import logging
import weakref
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from . import pretrained

_CONTEXT = 4096
_BATCH = 512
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


class Llama:
    """A GGUF file that llama.cpp has loaded, with a cache for `context` tokens."""

    def __init__(self, path: Path, flash_attention: bool = False, context: int = _CONTEXT) -> None:
        llama_cpp = library()
        loaded = llama_cpp.llama_model_load_from_file(
            bytes(path), llama_cpp.llama_model_default_params()
        )
        if not loaded:
            raise RuntimeError(f"llama.cpp could not load {path}")
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx = context
        settings.n_batch = settings.n_ubatch = _BATCH
        settings.n_threads = settings.n_threads_batch = torch.get_num_threads()
        settings.flash_attn_type = int(flash_attention)
        self._vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(loaded))
        self._context = llama_cpp.llama_init_from_model(loaded, settings)
        self._batch = llama_cpp.llama_batch_init(_BATCH, 0, 1)
        self._seen: list[int] = []
        weakref.finalize(self, _free, self._context, self._batch, loaded)

    def logits(self, tokens: list[int], start: int = 0, rows: int = 1) -> Tensor:
        """Reads `tokens` from position `start` on, and returns the logits of the last `rows`.

        They lie in llama.cpp's own memory, which the next call overwrites.
        """
        if len(tokens) > _BATCH:
            raise ValueError(f"one call reads at most {_BATCH} tokens, but got {len(tokens)}")
        llama_cpp = library()
        batch = self._batch
        llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(self._context), 0, start, -1)
        self._seen[start:] = tokens
        batch.n_tokens = len(tokens)
        for at, token in enumerate(tokens):
            batch.token[at] = token
            batch.pos[at] = start + at
            batch.logits[at] = at >= len(tokens) - rows
            batch.n_seq_id[at] = 1
            batch.seq_id[at][0] = 0
        if llama_cpp.llama_decode(self._context, batch):
            raise RuntimeError("llama.cpp could not decode the tokens")
        address = ctypes.addressof(llama_cpp.llama_get_logits(self._context).contents)
        floats = (ctypes.c_float * (rows * self._vocabulary)).from_address(address)
        return torch.frombuffer(floats, dtype=torch.float32).view(rows, -1)

    def generate(self, tokens: list[int], count: int) -> list[int]:
        """Adds `count` greedy tokens to the list, and reads only those that its cache lacks."""
        start = len(self._seen) if self._seen == tokens[:-1] else 0
        for _ in range(count):
            tokens.append(int(self.logits(tokens[start:], start).numpy().argmax()))
            start = len(tokens) - 1
        return tokens
