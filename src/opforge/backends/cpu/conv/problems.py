"""The two computations that every convolution and each of its gradients comes down to."""

from typing import NamedTuple

from torch import Tensor

from ....spec.convolution import Windows
from ..gemm.sinks import Result


class Correlation(NamedTuple):
    """A convolution, or the gradient of its input.

        out[n, y, x, g, o] = sum of input[n, input_y(y, i), input_x(x, j), g, c]
                                  * filters[g, o, i, j, c]

    where (g, o) and (g, c) are the channels, and `Geometry` has the two functions. The residual
    lies as `out` does.
    """

    input: Tensor
    filters: Tensor
    windows: Windows
    result: Result


class FilterGradient(NamedTuple):
    """The gradient of a correlation's filters, given `grad`, which is that of its result.

    `sums` is float32 in the shape of the filters. It is contiguous, except that a depthwise layer
    has the groups as its adjacent axis. The pixels of `grad` are evenly spaced.
    """

    sums: Tensor
    grad: Tensor
    input: Tensor
    windows: Windows
