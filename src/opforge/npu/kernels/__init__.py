"""PyTorch's operators on the device, most of which run on CPU tensors that share its memory."""
