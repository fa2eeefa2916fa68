"""The dropout stream, which every back end reproduces bit for bit.

A seed is two int64 values, (key, offset). Element i of a tensor, counted in row-major order, takes
16 bits from Philox4x32-10 with that key and the counter (i // 8, offset): of the four words
that come out, low half first, the half numbered i % 8. It is kept if those bits, as an unsigned
number, reach `threshold(p)`. A bit mask has that verdict in bit i % 8 of byte i // 8.
"""

import torch

ROUNDS = 10
MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
BUMPS = 0x9E3779B9, 0xBB67AE85  # added to the key's two words after each round

MASK_ALIGNMENT = 16  # bytes


def new_seed(device: torch.device) -> torch.Tensor:
    """Draws a seed from the device's default generator, and so advances that."""
    return torch.randint(-(1 << 63), (1 << 63) - 1, (2,), dtype=torch.int64, device=device)


def given_seed(key: int, offset: int, device: torch.device) -> torch.Tensor:
    """Builds a seed with operators, since an exported program cannot hold a lifted constant."""
    return torch.stack(
        [torch.full((), word, dtype=torch.int64, device=device) for word in (key, offset)]
    )


def threshold(p: float) -> int:
    """Returns the least 16-bit draw that is kept.

    The rate of dropout is then p to within 2^-17. Any p below 1 keeps at least one draw in 2^16.
    """
    return min(round(p * 0x10000), 0xFFFF)


def mask_bytes(numel: int) -> int:
    """Returns the size of a bit mask, with room for a kernel to read a word past its end."""
    return (numel // (8 * MASK_ALIGNMENT) + 2) * MASK_ALIGNMENT


def boost(p: float) -> float:
    """Returns the scale of inverted dropout, by which the kept elements are multiplied."""
    return 1 / (1 - p) if p < 1 else 0.0
