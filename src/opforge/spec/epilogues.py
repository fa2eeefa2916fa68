"""What a product may do to its sums after the bias, and before they are rounded."""

# An epilogue lists its steps in order. They are the names of activations, and at most one of
# `RESIDUAL`, which adds a tensor like the result, and `GATE`, which multiplies by it.
Epilogue = tuple[str, ...]
RESIDUAL, GATE = "residual", "gate"
# This may be the first step. The bias then has two rows: a scale for each column, and a shift.
AFFINE = "affine"
