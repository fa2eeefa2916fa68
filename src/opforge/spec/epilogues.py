"""What a product may do to its sums after the bias, and before they are rounded."""

# The steps, in order: the names of activations, and `RESIDUAL` to add a tensor like the result.
Epilogue = tuple[str, ...]
RESIDUAL = "residual"
