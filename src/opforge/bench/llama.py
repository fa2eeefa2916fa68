"""A Llama of transformers in llama.cpp, if `llama-cpp-python` has built that for this machine."""

import ctypes
import tempfile
import weakref
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

_CONTEXT = 4096
_BATCH = 512


def is_installed() -> bool:
    return all(map(find_spec, ("gguf", "llama_cpp")))


def _write(model: Any, kind: str, path: Path) -> None:
    """Writes a GGUF file. The embedding stays in Q8_0, as llama.cpp's own tool would leave it."""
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
        own = gguf.GGMLQuantizationType[
            "F32" if weight.dim() == 1 else "Q8_0" if "embed" in name else kind
        ]
        packed = gguf.quantize(weight.detach().numpy(), own)
        writer.add_tensor(names.get_name(name, (".weight",)), packed, raw_dtype=own)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@cache
def _library() -> Any:
    import llama_cpp

    llama_cpp._logger.set_verbose(False)
    llama_cpp.llama_backend_init()
    return llama_cpp


class Llama:
    """A model that llama.cpp has loaded, with its weights in a `kind` of format such as "Q8_0"."""

    def __init__(self, model: Any, kind: str, flash_attention: bool) -> None:
        self._library = library = _library()
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "model.gguf")
            _write(model, kind, path)
            loaded = library.llama_model_load_from_file(
                bytes(path), library.llama_model_default_params()
            )
        settings = library.llama_context_default_params()
        settings.n_ctx = _CONTEXT
        settings.n_batch = settings.n_ubatch = _BATCH
        settings.n_threads = settings.n_threads_batch = torch.get_num_threads()
        settings.flash_attn_type = int(flash_attention)
        self._vocabulary = model.config.vocab_size
        self._context = library.llama_init_from_model(loaded, settings)
        self._batch = library.llama_batch_init(_BATCH, 0, 1)
        self._seen: list[int] = []
        weakref.finalize(self, library.llama_model_free, loaded)
        weakref.finalize(self, library.llama_free, self._context)

    def logits(self, tokens: list[int], start: int = 0, rows: int = 1) -> Tensor:
        """Reads `tokens` from position `start` on, and returns the logits of the last `rows`."""
        library = self._library
        batch = self._batch
        library.llama_memory_seq_rm(library.llama_get_memory(self._context), 0, start, -1)
        self._seen[start:] = tokens
        batch.n_tokens = len(tokens)
        for at, token in enumerate(tokens):
            batch.token[at] = token
            batch.pos[at] = start + at
            batch.logits[at] = at >= len(tokens) - rows
            batch.n_seq_id[at] = 1
            batch.seq_id[at][0] = 0
        if library.llama_decode(self._context, batch):
            raise RuntimeError("llama.cpp could not decode the tokens")
        address = ctypes.addressof(library.llama_get_logits(self._context).contents)
        floats = (ctypes.c_float * (rows * self._vocabulary)).from_address(address)
        return torch.frombuffer(floats, dtype=torch.float32).view(rows, -1)

    def generate(self, tokens: list[int], count: int) -> list[int]:
        """Adds `count` greedy tokens to the list, and reads only those that its cache lacks."""
        start = len(self._seen) if self._seen == tokens[:-1] else 0
        for _ in range(count):
            tokens.append(int(self.logits(tokens[start:], start).numpy().argmax()))
            start = len(tokens) - 1
        return tokens
