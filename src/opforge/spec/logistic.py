"""The activations that are x times a sigmoid, which every back end computes alike."""

import math

# The weight is sigmoid(x (linear + cubic x^2)), which for "gelu_tanh" is (1 + tanh(u)) / 2 with
# nothing to cancel in the negative tail.
LOGISTIC = {
    "silu": (1.0, 0.0),
    "fast_gelu": (1.702, 0.0),
    "gelu_tanh": (math.sqrt(8 / math.pi), math.sqrt(8 / math.pi) * 0.044715),
}
