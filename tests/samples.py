"""Valid arguments for every public operator, which the tests of all of them start from."""

import torch
from torch.utils._pytree import tree_map_only

Z = torch.zeros
GRU = {
    "input": Z(4, 3, 5),
    "hx": Z(3, 6),
    "weight_input": Z(5, 18),
    "weight_hidden": Z(6, 18),
    "bias_input": Z(18),
    "bias_hidden": Z(18),
    "seq_length": torch.tensor([4]),
}
FLAGS = {
    "has_biases": True,
    "num_layers": 1,
    "dropout": 0.0,
    "train": False,
    "bidirectional": False,
    "batch_first": False,
}
STEPS = (
    "grady",
    "gradh",
    "y_output",
    "h_output",
    "output_updata",
    "output_reset",
    "output_new",
    "hidden_new",
)
NORM = {
    "grad_out": Z(10, 5),
    "input": Z(10, 5),
    "normalized_shape": [5],
    "mean": Z(10, 1),
    "rstd": Z(10, 1),
    "weight": Z(5),
    "bias": Z(5),
}
FUSED = {"alpha": 1.0, "prob": 0.5, "dim": 1}
PARAMS = [Z(18, 5), Z(18, 6), Z(18), Z(18)]
ADDENDS = {"x1": Z(3, 5), "x2": Z(3, 5), "gamma": Z(5)}
ADAM = {
    **{"beta1_power": 1.0, "beta2_power": 1.0, "lr": 0.1, "weight_decay": 0.2},
    **{"beta1": 0.9, "beta2": 0.99, "epsilon": 1e-3},
    **{"grad": torch.ones(4), "max_grad_norm": None, "amsgrad": False, "maximize": False},
}
PAIR = {"grad_output": Z(3, 4), "self": Z(3, 4)}
VALID = {
    "npu_dropout_with_add_softmax": {"self": Z(2, 8), "x1": Z(2, 8), **FUSED},
    "npu_dropout_with_add_softmax_backward": {
        "grad": Z(2, 8),
        "mask": Z(16).byte(),
        "softmax_out": Z(2, 8),
        **FUSED,
    },
    "native_layer_norm_backward": {**NORM, "output_mask": [True] * 3},
    "npu_layernorm_grad": NORM,
    "_log_softmax_backward_data": {
        "grad_output": Z(2, 8),
        "output": Z(2, 8),
        "dim": 1,
        "input_dtype": torch.float32,
        "out": Z(2, 8),
    },
    "npu_linear": {"input": Z(3, 4), "weight": Z(5, 4), "bias": Z(5)},
    "npu_linear_backward": {"grad": Z(3, 5), "input": Z(3, 4), "weight": Z(5, 4)},
    "npu_gru": GRU | FLAGS,
    "npu_gru_backward": GRU | dict.fromkeys(STEPS, Z(4, 3, 6)),
    "gru": {"input": Z(4, 3, 5), "hx": Z(1, 3, 6), "params": PARAMS, **FLAGS},
    "npu_rms_norm": {"self": Z(3, 5), "gamma": Z(5)},
    "npu_gemma_rms_norm": {"self": Z(3, 5), "gamma": Z(5)},
    "npu_rms_norm_backward": {"dy": Z(3, 5), "self": Z(3, 5), "gamma": Z(5), "rstd": Z(3)},
    "npu_add_rms_norm": ADDENDS,
    "npu_add_layer_norm": ADDENDS | {"beta": Z(5)},
    "npu_layer_norm_eval": {
        "input": Z(3, 5),
        "normalized_shape": [5],
        "weight": Z(5),
        "bias": Z(5),
    },
    "npu_scaled_masked_softmax": {"x": Z(3, 5), "mask": Z(5).bool()},
    "npu_cross_entropy_loss": {"input": Z(3, 5), "target": Z(3).long(), "weight": Z(5)},
    "npu_gelu": {"self": Z(3, 4)},
    "npu_gelu_backward": PAIR,
    "npu_fast_gelu": {"self": Z(3, 4)},
    "npu_fast_gelu_backward": {"grad": Z(3, 4), "self": Z(3, 4)},
    "npu_swiglu": {"self": Z(3, 4)},
    "npu_swiglu_backward": PAIR | {"grad_output": Z(3, 2)},
    "npu_geglu": {"self": Z(3, 4)},
    "npu_rotary_mul": {"self": Z(3, 4), "r1": Z(3, 4), "r2": Z(4)},
    "_npu_dropout": {"self": Z(3, 50), "p": 0.5},
    "npu_dropout_do_mask": {"self": Z(3, 50), "mask": Z(32).byte(), "p": 0.5},
    "_npu_dropout_gen_mask": {"self": Z(1), "size": [3, 50], "p": 0.5, "seed": 1, "offset": 2},
    "npu_confusion_transpose": {
        **{"self": Z(3, 4), "perm": [1, 0], "shape": [2, 6], "transpose_first": True}
    },
    "npu_bmmV2": {"self": Z(2, 3, 4), "mat2": Z(2, 4, 5), "output_sizes": [6, 5]},
    "npu_apply_adam_w": ADAM | {"var": Z(4), "m": Z(4), "v": Z(4)},
    "npu_fusion_attention": {
        **{"query": Z(2, 2, 3, 4), "key": Z(2, 1, 5, 4), "value": Z(2, 1, 5, 6)},
        **{"head_num": 2, "input_layout": "BNSD", "pse": Z(3, 5), "sink": Z(2)},
    },
    "npu_lstm": {
        **{"input": Z(4, 3, 5), "weight": Z(11, 24), "bias": Z(24), "seq_mask": Z(1)},
        **{"h": Z(3, 6), "c": Z(3, 6), **FLAGS, "flag_seq": False, "direction": False},
    },
}
# The tensors whose values count. Lengths are a matter of their own, and may stay on the host.
TENSORS = [
    (op, name)
    for op, arguments in VALID.items()
    for name, value in arguments.items()
    if torch.is_tensor(value) and not name.startswith("seq_") and op != "_npu_dropout_gen_mask"
]


def filled(op, dtype=torch.float32):
    """With random values in place of the floating-point zeros, in tensors of their own."""

    def fill(tensor):
        return torch.rand(tensor.shape).to(dtype) if tensor.is_floating_point() else tensor.clone()

    return tree_map_only(torch.Tensor, fill, VALID[op])
