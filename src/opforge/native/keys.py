"""The key of a boxed call: all that its plan, or the choice of PyTorch, may depend on."""

import torch

from ..jit import INT64, Int, Pointer, Value, Variable, loop, repeat_while, routine, when, where
from ..jit.foreign import Word, at_address, leave, load_published, on_stack, word
from .abi import CPU_DEVICE, OBJECT_HEADER_WORDS, ONEDNN, OPERATIONS, VALUE_WORDS, Abi
from .state import (
    BUCKETS,
    CLOCK,
    FIRST_BUCKET,
    KEY,
    KEY_LENGTH,
    LAST_USE,
    MOST_KEY_WORDS,
    MOST_TENSORS,
    NEXT,
    field,
    torch_call,
)

_GOLDEN = 0x9E3779B97F4A7C15 - (1 << 64)  # 2^64 over the golden ratio, which mixes bits upwards
_BYTE = 0xFF
_INT32 = 0xFFFFFFFF


def tag_of(value: Pointer) -> Value:
    return value[1] & _INT32


def _refuse_if(condition: Value) -> None:
    with when(condition):
        leave(0)


@routine
def build_key(
    key: Pointer,
    tensors: Pointer,
    values: Pointer,
    count: Int,
    functor: Int,
    keys: Int,
    *,
    abi: Abi,
) -> Value:
    """Describes `count` boxed values. Returns the key's length, or 0 for a call that is unusual.

    `tensors` receives their number, and then a handle for each, in the order of a plan's inputs.
    """
    length = Variable(0)
    found = Variable(0)  # tensors
    answer = on_stack(1)

    def add(*parts: Word) -> None:
        _refuse_if(length + len(parts) > MOST_KEY_WORDS)
        for at, part in enumerate(parts):
            key[length + at] = word(part)
        length.set(length + len(parts))

    def ask(function: str, *arguments: Word) -> Value:
        answer[0] = word(0)
        _refuse_if(torch_call(function, *arguments, answer) & _INT32 != 0)
        return answer[0]

    def add_tensor(value: Pointer) -> None:
        tensor = at_address(value[0])
        _refuse_if((tensor[abi.keys_word] & ~abi.plain_keys != 0) | (found == MOST_TENSORS))
        _refuse_if(at_address(torch_call("tangent", tensor, 0, value))[0] != field("undefined")[0])
        rank = ask("get_dim", value)
        has_memory = ask("get_storage_size", value) != 0
        flags = (torch_call("requires_grad", tensor) & 1) * 2 + has_memory.to(INT64)
        add(rank, ask("get_dtype", value) * 4 + flags)
        sizes = at_address(ask("get_sizes", value))
        strides = at_address(ask("get_strides", value))
        for axis in loop(0, rank):
            add(sizes[axis], strides[axis])
        found.set(found + 1)
        tensors[found] = word(value)

    def add_value(value: Pointer) -> None:
        is_undefined = (tag_of(value) == abi.tensor) & (value[0] == field("undefined")[0])
        add(tag := where(is_undefined, abi.none, tag_of(value)))
        is_number = (tag == abi.integer) | (tag == abi.floating) | (tag == abi.boolean)
        _refuse_if(~(is_number | (tag == abi.tensor) | (tag == abi.none) | (tag == abi.string)))
        with when(is_number):
            add(where(tag == abi.boolean, value[0] & _BYTE, value[0]))
        with when(tag == abi.tensor):
            add_tensor(value)
        with when(tag == abi.string):
            text = at_address(value[0]) + OBJECT_HEADER_WORDS
            add(text[1])
            for at in loop(0, text[1]):
                add(at_address(text[0], torch.uint8)[at])

    _refuse_if(keys & ~abi.plain_keys != 0)
    context = torch_call("context")
    settings = (
        torch_call("grad_mode_is_enabled"),
        torch_call("is_autocast_enabled", CPU_DEVICE),
        torch_call("is_onednn_enabled", context),
        *(torch_call("precision", context, ONEDNN, operation) for operation in OPERATIONS),
    )
    add(functor, keys, ask("get_num_threads"))
    add(sum((setting & _BYTE) << 8 * index for index, setting in enumerate(settings)))
    for at in loop(0, count * VALUE_WORDS, VALUE_WORDS):
        items = Variable(word(values + at))
        size = Variable(VALUE_WORDS)
        with when(tag_of(values + at) == abi.sequence):
            bounds = at_address(values[at]) + OBJECT_HEADER_WORDS
            items.set(bounds[0])
            size.set((bounds[1] - bounds[0]) // 8)
            add(abi.sequence, size)
        for item in loop(0, size, VALUE_WORDS):
            add_value(at_address(items) + item)
    tensors[0] = found
    return length.get()


@routine
def find_link(table: Pointer, key: Pointer, length: Int) -> Value:
    """Returns the address of the word that points to this key's entry, or that ends its bucket.

    Only the writer may use it, since that word can change at any moment.
    """
    return _search(table, key, length, is_writer=True)


@routine
def lookup(table: Pointer, key: Pointer, length: Int) -> Value:
    """Returns the address of what follows this key in its entry, or 0, and notes the use."""
    return _search(table, key, length, is_writer=False)


def _search(table: Pointer, key: Pointer, length: Value, is_writer: bool) -> Value:
    mixed = Variable(0)
    for at in loop(0, length):
        mixed.set((mixed + key[at] + (mixed >> 32)) * _GOLDEN)
    link = Variable(word(table + FIRST_BUCKET + (mixed >> 40) % BUCKETS))
    for _ in repeat_while(Variable(0), 1):  # until it leaves
        entry = at_address(load_published(at_address(link.get())))
        with when(~entry.exists):
            leave(link if is_writer else 0)
        with when(entry[KEY_LENGTH] == length):
            difference = Variable(0)
            for at in loop(0, length):
                difference.set(difference | (entry[KEY + at] ^ key[at]))
            with when(difference == 0):
                if not is_writer:
                    _note_use(table, entry)
                leave(link if is_writer else entry + KEY + length)
        link.set(word(entry + NEXT))
    return word(0)


def _note_use(table: Pointer, entry: Pointer) -> None:
    """Stores nothing while no entry is added, so that threads do not fight over the cache line."""
    now = table[CLOCK]
    with when(entry[LAST_USE] != now):
        entry[LAST_USE] = now
