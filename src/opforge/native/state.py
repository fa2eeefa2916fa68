"""The memory that native code shares with Python. All of it is int64 words.

    state   the fields below, and then the addresses of `abi.SYMBOLS`
    table   the clock, and `BUCKETS` addresses of entries or zeros
    entry   the address of its bucket's next entry, its last use, its key's length, the key, and
            what to do
    scratch the number of workspaces, the bytes of each and their locks, then the workspaces

Readers take no lock. An entry is complete before anything points to it, and one that is unlinked
stays in memory until no thread is reading. The clock counts the entries that were ever added.
"""

from ..jit import Pointer, Value
from ..jit.foreign import Word, call_address, imported
from .abi import SYMBOLS

NAME = "opforge_state"
FIELDS = "readers", "table", "gate", "python_kernel", "described", *SYMBOLS

BUCKETS = 1 << 15
MOST_KEY_WORDS = 512
MOST_TENSORS = 64

# These are offsets in words, within a table, an entry and a scratch.
CLOCK, FIRST_BUCKET = range(2)
NEXT, LAST_USE, KEY_LENGTH, KEY = range(4)
WORKSPACES, WORKSPACE_BYTES, FIRST_LOCK = range(3)
FIRST_WORKSPACE = 4096  # in bytes


def field(name: str) -> Pointer:
    return imported(NAME) + FIELDS.index(name)


def torch_call(name: str, *arguments: Word) -> Value:
    """Calls one of `abi.SYMBOLS`. Only as many low bits of the result count as its C type has."""
    return call_address(field(name)[0], *arguments)
