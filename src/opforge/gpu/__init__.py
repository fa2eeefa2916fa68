"""The Triton back end. Each function does what its namesake in `opforge.reference` does."""

import torch


def refusal(device: torch.device) -> str | None:
    """Why the kernels cannot run on this device, if they cannot."""
    return "this version has no Triton kernels"
