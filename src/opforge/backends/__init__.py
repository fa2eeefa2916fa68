"""The back ends, and the protocols that mypy holds them and their callers to.

A back end is a package of functions. A protocol's members are the reference's own functions, so
each signature is written there, and another back end must match it, parameter names included. Each
back end ends in an assignment of itself to its protocol, where mypy reports any difference.
"""

# mypy asks for a declared type on each member of a protocol, but infers and checks these.
# mypy: disable-error-code="misc"

from collections.abc import Sequence
from typing import Any, Protocol

from torch import Tensor

from ..runtime.plans import Launch, Layout, Place
from ..spec.convolution import Convolution
from ..spec.epilogues import Epilogue
from ..spec.formulas import Formula
from ..spec.recurrent import Cell, Layer, Weights
from . import reference


class TritonBackend(Protocol):
    """The functions that Triton has. On a GPU, the reference stands in for all others."""

    linear_forward = staticmethod(reference.linear_forward)
    linear_backward = staticmethod(reference.linear_backward)
    matmul = staticmethod(reference.matmul)

    softmax_forward = staticmethod(reference.softmax_forward)
    softmax_backward = staticmethod(reference.softmax_backward)
    log_softmax_forward = staticmethod(reference.log_softmax_forward)
    log_softmax_backward = staticmethod(reference.log_softmax_backward)
    masked_softmax_forward = staticmethod(reference.masked_softmax_forward)
    masked_softmax_backward = staticmethod(reference.masked_softmax_backward)
    add_softmax_dropout_forward = staticmethod(reference.add_softmax_dropout_forward)
    add_softmax_dropout_backward = staticmethod(reference.add_softmax_dropout_backward)
    cross_entropy_forward = staticmethod(reference.cross_entropy_forward)
    cross_entropy_backward = staticmethod(reference.cross_entropy_backward)
    layer_norm_forward = staticmethod(reference.layer_norm_forward)
    layer_norm_backward = staticmethod(reference.layer_norm_backward)

    draw_mask = staticmethod(reference.draw_mask)
    apply_mask = staticmethod(reference.apply_mask)
    dropout_forward = staticmethod(reference.dropout_forward)
    dropout_backward = staticmethod(reference.dropout_backward)

    rnn_forward = staticmethod(reference.rnn_forward)
    rnn_backward = staticmethod(reference.rnn_backward)


class Backend(TritonBackend, Protocol):
    """The functions that any body may call."""

    converted = staticmethod(reference.converted)
    zeros_like = staticmethod(reference.zeros_like)

    grouped_product = staticmethod(reference.grouped_product)
    column_statistics = staticmethod(reference.column_statistics)
    encode_panels = staticmethod(reference.encode_panels)
    quantised_linear = staticmethod(reference.quantised_linear)
    quantised_linear_backward = staticmethod(reference.quantised_linear_backward)
    quantised_experts = staticmethod(reference.quantised_experts)
    quantised_rows = staticmethod(reference.quantised_rows)

    attention_forward = staticmethod(reference.attention_forward)
    attention_backward = staticmethod(reference.attention_backward)
    decoding_attention = staticmethod(reference.decoding_attention)
    cache_rows = staticmethod(reference.cache_rows)

    convolution_forward = staticmethod(reference.convolution_forward)
    convolution_backward = staticmethod(reference.convolution_backward)
    quantised_convolution = staticmethod(reference.quantised_convolution)
    batch_norm_forward = staticmethod(reference.batch_norm_forward)
    batch_norm_backward = staticmethod(reference.batch_norm_backward)
    batch_norm_affine = staticmethod(reference.batch_norm_affine)
    max_pool = staticmethod(reference.max_pool)
    channel_means = staticmethod(reference.channel_means)

    activation_forward = staticmethod(reference.activation_forward)
    activation_backward = staticmethod(reference.activation_backward)
    gated_forward = staticmethod(reference.gated_forward)
    gated_backward = staticmethod(reference.gated_backward)
    rotary_product = staticmethod(reference.rotary_product)
    rotary_table_terms = staticmethod(reference.rotary_table_terms)

    embedding_backward = staticmethod(reference.embedding_backward)
    sorted_places = staticmethod(reference.sorted_places)
    is_one_to_one = staticmethod(reference.is_one_to_one)
    combine_rows = staticmethod(reference.combine_rows)
    spread_rows = staticmethod(reference.spread_rows)

    draw_tokens = staticmethod(reference.draw_tokens)
    penalise_repeats = staticmethod(reference.penalise_repeats)
    ban_repeated_ngrams = staticmethod(reference.ban_repeated_ngrams)


class CpuBackend(Backend, Protocol):
    """Adds the functions that have no reference, for the bodies that only ever make plans."""

    def repays_waking(self, shares: int) -> bool: ...

    def column_sums(self, matrix: Tensor) -> Tensor: ...

    def group_norm(
        self,
        x: Tensor,
        gain: Tensor | None,
        shift: Tensor | None,
        groups: int,
        eps: float,
        layout: Layout,
        epilogue: Epilogue,
    ) -> Tensor: ...

    def packed_shape(self, depth: int, columns: int) -> tuple[int, int, int]: ...

    def packed_weights(self, right: Tensor) -> Tensor: ...

    def packed_matmul(
        self,
        left: Tensor,
        panels: Tensor,
        columns: int,
        bias: Tensor | None,
        epilogue: Epilogue,
        residual: Tensor | None,
    ) -> Tensor: ...

    def packed_convolution(
        self,
        x: Tensor,
        panels: Tensor,
        bias: Tensor | None,
        how: Convolution,
        layout: Layout,
        epilogue: Epilogue,
        residual: Tensor | None,
    ) -> Tensor: ...

    def packed_rnn_size(self, cell: Cell, inputs: int, hidden: int) -> int: ...

    def packed_rnn_weights(self, cell: Cell, directions: Sequence[Weights]) -> Tensor: ...

    def exchange(
        self,
        target: Tensor,
        indices: Sequence[Tensor | None],
        values: Tensor,
        wraps: bool,
        failed: Tensor,
    ) -> Tensor: ...

    def rnn_inference(
        self, stack: Layer, params: Sequence[Sequence[Tensor]], keeps_output: bool
    ) -> tuple[Tensor, ...]: ...

    def evaluate(
        self, formula: Formula, layout: Sequence[int], failed: Any, *tensors: Any
    ) -> None: ...

    def formula_launch(
        self,
        formula: Formula,
        layout: Sequence[int],
        dtypes: Sequence[Any],
        places: Sequence[Place | None],
    ) -> tuple[Launch, ...]: ...
