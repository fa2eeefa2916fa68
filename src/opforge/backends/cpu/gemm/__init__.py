"""Matrix products: one driver over a table of micro-kernels, and the loops for thin shapes."""
