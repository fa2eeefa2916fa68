"""The memory that native code shares with Python. All of it is int64 words.

    state   the fields below, and then the addresses of `abi.SYMBOLS`
    table   `WORKSPACES` locks, then `SLOTS` addresses of entries or zeros, then the workspaces
    entry   the length of its key, the key, and what to do

An entry never changes once its slot is set, so readers take no lock.
"""

from ..jit import Pointer, Value
from ..jit.foreign import Word, call_address, imported
from .abi import SYMBOLS

NAME = "opforge_state"
FIELDS = "readers", "table", "gate", "python_kernel", "described", *SYMBOLS

SLOTS = 1 << 15
MOST_KEY_WORDS, MOST_TENSORS = 512, 64
# Each call that is under way takes a workspace. Only the pages that kernels touch become resident.
WORKSPACES, WORKSPACE_BYTES = 16, 4 << 20
FIRST_WORKSPACE = 8 * SLOTS + 4096  # in bytes


def field(name: str) -> Pointer:
    return imported(NAME) + FIELDS.index(name)


def torch_call(name: str, *arguments: Word) -> Value:
    """Only as many low bits of the result count as its C type has."""
    return call_address(field(name)[0], *arguments)
