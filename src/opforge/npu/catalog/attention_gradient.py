"""The gradient of `npu_fusion_attention`, as an operator of its own."""

from typing import Annotated, Any

import torch
from torch import Tensor

from ...dispatch import checks as check
from ...ops.attention import _attention, _fusion_attention
from ...ops.attention._head_layouts import heads_first, in_layout
from ...spec import philox
from ...spec.attention import UNLIMITED
from .declaring import FLOAT, device_operator, require


@device_operator(
    f"""npu_fusion_attention_grad(Tensor query, Tensor key, Tensor value, Tensor dy, int head_num,
    str input_layout, *, Tensor? pse=None, Tensor? padding_mask=None, Tensor? atten_mask=None,
    Tensor? softmax_max=None, Tensor? softmax_sum=None, Tensor? softmax_in=None,
    Tensor? attention_in=None, float scale_value=1., float keep_prob=1.,
    int pre_tockens={UNLIMITED}, int next_tockens={UNLIMITED}, int inner_precise=0, int seed=0,
    int offset=0, int numels=0, int[]? prefix=None, int[]? actual_seq_qlen=None,
    int[]? actual_seq_kvlen=None, int sparse_mode=0, bool gen_mask_parallel=True, bool sync=False,
    str softmax_layout="", Tensor? sink=None) -> (Tensor, Tensor, Tensor, Tensor, Tensor)""",
    ignored="inner_precise numels gen_mask_parallel sync",
)
def fusion_attention_grad(
    dy: Tensor,
    softmax_max: Annotated[Tensor | None, FLOAT],
    softmax_sum: Annotated[Tensor | None, FLOAT],
    softmax_in: Tensor | None,
    attention_in: Annotated[Tensor | None, FLOAT],
    scale_value: float,
    **others: Any,
) -> tuple[Tensor, ...]:
    """Returns the gradients of `npu_fusion_attention` in the query, the key, the value, `pse` and
    `sink`. It uses the statistics and the output as they are given, so the keys may be one block of
    a ring.
    """
    require(softmax_in is None or not softmax_in.numel(), "softmax_in", "be empty", softmax_in)
    fields: Any = {name: others.get(name) for name in _fusion_attention.FusionArguments._fields}
    arguments = _fusion_attention.FusionArguments(**fields | {"scale": scale_value})
    call, operands, options = _fusion_attention.prepared(arguments)
    query, _, value, pse, sink = operands[:5]
    layout = call.input_layout
    results = []
    for name, tensor in {
        "dy": dy,
        "attention_in": attention_in,
        "softmax_max": softmax_max,
        "softmax_sum": softmax_sum,
    }.items():
        if tensor is None:
            raise check.ArgumentError(f"{name} must be given")
        if name.startswith("softmax"):
            tensor = _fusion_attention.statistic_by_heads(name, tensor, call, operands, options)
            results.append(tensor.to(torch.promote_types(query.dtype, torch.float32)))
        else:
            results.append(heads_first(name, tensor, layout, call.head_num, "head_num"))
            check.shape((*query.shape[:3], value.shape[3]), **{name: results[-1]})
            check.dtype_of("query", query, or_float32=name != "dy", **{name: tensor})
    if call.keep_prob < 1:
        operands = operands._replace(seed=philox.given_seed(call.seed, call.offset, query.device))
    grad, *results = results
    *grads, scores = _attention.backward_of_part(
        "npu_fusion_attention_grad", grad, results, operands, options
    )
    grad_pse = (
        dy.new_empty(0)
        if pse is None
        else (scores.sum_to_size(pse.shape) * scale_value).to(pse.dtype)
    )
    grad_sink = dy.new_empty(0) if sink is None else _attention.sink_grad(grad, results, sink)
    return *(in_layout(gradient, layout) for gradient in grads), grad_pse, grad_sink.float()
