"""The same functions three times: in plain PyTorch, as SIMD kernels, and in Triton."""
