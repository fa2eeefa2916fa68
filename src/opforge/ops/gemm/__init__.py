"""Matrix products: PyTorch's own, linear layers and grouped products."""
