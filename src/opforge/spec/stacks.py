"""The format of a *stack* of quantised matrices, which has one for each expert of a mixture.

The matrices have the same form, and their bytes lie end to end. Each has a balance of its own, so
it is by itself a matrix as `quantised.py` describes.

A product with a stack takes an index for each of its rows. An index that equals the stack's size
stands for no expert, and gives zeros. Any other that is out of range gives NaN.
"""

STACK_VERSION = 2  # of state dicts and pickles; a single matrix has `quantised.VERSION`
