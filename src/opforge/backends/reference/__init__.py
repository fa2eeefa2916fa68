"""The formulas in plain PyTorch, for any device and dtype. They define what a back end does.

Arguments have been checked, and `dim` is not negative. Results are contiguous, rounded once, and
share memory with nothing. All of it is differentiable, which is where second derivatives come from.
"""

from .. import functions_of

globals().update(functions_of(__name__))
