"""The functions that the dispatcher calls, in the form of its boxed kernels.

The key of a site is its functor alone, and its entry has the operator's number of arguments. After
the key of a call comes one of:

    0, PyTorch's functor and its boxed function
    a plan's launches, its scratch or 0, the number of results, and the threads of its parallel
    region. Each result is -1 if it is absent and else its dtype, then its rank, sizes and strides.
"""

from ..jit import Int, Pointer, Value, Variable, loop, routine, when, where
from ..jit.executor import execute
from ..jit.foreign import at_address, atomic, jump, leave, load_published, on_stack, word
from .abi import CPU_DEVICE, VALUE_WORDS, Abi
from .keys import build_key, lookup, tag_of
from .state import (
    FIRST_LOCK,
    FIRST_WORKSPACE,
    MOST_KEY_WORDS,
    MOST_TENSORS,
    WORKSPACE_BYTES,
    WORKSPACES,
    field,
    torch_call,
)


def _arguments(table: Pointer, functor: Value, stack: Pointer) -> tuple[Pointer, Value]:
    """Returns where a call's values begin on the stack, and their number. Leaves if unknown."""
    key = on_stack(1)
    key[0] = functor
    site = at_address(lookup(table, key, 1))
    with when(~site.exists):
        leave(0)
    return at_address(stack[1]) + -VALUE_WORDS * site[0], site[0]


def _take_workspace(scratch: Pointer) -> Value:
    """Returns the number of a workspace, or -1 if there is no scratch. Leaves if all are taken."""
    workspace = Variable(-1)
    with when(scratch.exists):
        for lock in loop(0, scratch[WORKSPACES]):
            with when(workspace < 0):
                workspace.set(where(atomic("xchg", scratch + FIRST_LOCK + lock, 1) == 0, lock, -1))
        with when(workspace < 0):
            leave(0)
    return workspace.get()


@routine
def _run(action: Pointer, tensors: Pointer, results: Pointer) -> Value:
    """Runs a plan, and returns whether all went well. Each result gets a new handle, or 0."""
    slots = on_stack(2 + 2 * MOST_TENSORS)
    errors = Variable(0)
    count = action[2]
    scratch = at_address(action[1])
    workspace = _take_workspace(scratch)
    slots[0] = slots[1] = word(0)
    with when(workspace >= 0):
        slots[1] = word(scratch) + FIRST_WORKSPACE + workspace * scratch[WORKSPACE_BYTES]

    def check(code: Value) -> None:
        errors.set(errors | (code & 0xFFFFFFFF))

    for at in loop(0, tensors[0]):
        check(torch_call("get_data_ptr", tensors[1 + at], slots + 2 + at))
    slot = Variable(2 + tensors[0])
    position = Variable(4)  # of the next result's layout in the action
    for at in loop(0, count):
        dtype, rank, sizes = action[position], action[position + 1], action + position + 2
        results[at] = word(0)
        with when(dtype >= 0):
            layout = rank, sizes, sizes + rank, dtype, CPU_DEVICE, 0
            check(torch_call("empty_strided", *layout, results + at))
        with when(results[at] != 0):
            check(torch_call("get_data_ptr", results[at], slots + slot))
            slot += 1
        position += 2 + 2 * rank
    with when(errors == 0):
        check(execute(at_address(action[0]), slots, action[3]))
    with when(workspace >= 0):
        atomic("xchg", scratch + FIRST_LOCK + workspace, 0)
    with when(errors != 0):
        for at in loop(0, count):
            torch_call("delete_tensor_object", results[at])
    return word(errors == 0)


def _replace(values: Pointer, count: Value, results: Pointer, returns: Value, abi: Abi) -> None:
    """Puts the results in the place of the arguments, of which there are at least as many."""
    box = on_stack(1)
    undefined = field("undefined")[0]
    for at in loop(0, count * VALUE_WORDS, VALUE_WORDS):
        tag = tag_of(values + at)
        with when((tag == abi.tensor) | (tag == abi.sequence) | (tag == abi.string)):
            # The C interface can destroy only the values that it made, so this one moves into one.
            box[0] = word(0)
            torch_call("int64_to_ivalue", 0, box)
            with when(box[0] != 0):
                at_address(box[0])[0], at_address(box[0])[1] = values[at], values[at + 1]
                torch_call("delete_c10_value_object", box[0])
    for at in loop(0, returns):
        value = values + at * VALUE_WORDS
        handle = at_address(results[at])
        value[0], value[1] = undefined, word(abi.tensor)
        with when(handle.exists):
            value[0], handle[0] = handle[0], undefined
            torch_call("delete_tensor_object", handle)


@routine
def _serve(table: Pointer, stack: Pointer, onwards: Pointer, keys: Int, *, abi: Abi) -> Value:
    """Returns whether the call is done. If not, `onwards` has the kernel to go on to."""
    key = on_stack(MOST_KEY_WORDS)
    tensors = on_stack(MOST_TENSORS + 1)
    results = on_stack(MOST_TENSORS + 1)
    values, count = _arguments(table, onwards[0], stack)
    length = build_key(key, tensors, values, count, onwards[0], keys, abi=abi)
    action = at_address(lookup(table, key, length))
    with when(~action.exists):
        leave(0)
    with when(action[0] == 0):
        onwards[0], onwards[1] = action[1], action[2]
        leave(0)
    with when(torch_call("is_profiled") & 1 != 0):  # in Python, the profiler learns our name
        leave(0)
    with when(_run(action, tensors, results) == 0):  # Python will say what went wrong
        leave(0)
    _replace(values, count, results, action[2], abi)
    stack[1] = word(values + action[2] * VALUE_WORDS)
    return word(1)


@routine
def enter(functor: Int, operator: Int, keys: Int, stack: Int, *, abi: Abi) -> Value:
    """Stands in for the boxed function of a Python kernel."""
    onwards = on_stack(2)
    onwards[0], onwards[1] = functor, field("python_kernel")[0]
    with when(load_published(at_address(field("gate")[0])) == 0):
        atomic("add", field("readers"), 1)
        table = at_address(load_published(field("table")))
        is_done = _serve(table, at_address(stack), onwards, keys, abi=abi)
        atomic("add", field("readers"), -1)
        with when(is_done != 0):
            leave(0)
    return jump(onwards[1], onwards[0], operator, keys, stack)


@routine
def describe(functor: Int, operator: Int, keys: Int, stack: Int, *, abi: Abi) -> Value:
    """Leaves a call's key, after its length, for Python to publish. So keys have one maker."""
    described = at_address(field("described")[0])
    table = at_address(field("table")[0])
    described[0] = word(0)
    values, count = _arguments(table, functor, at_address(stack))
    tensors = on_stack(MOST_TENSORS + 1)
    described[0] = build_key(described + 1, tensors, values, count, functor, keys, abi=abi)
    return word(0)


@routine
def swap_table(table: Int) -> Value:
    """Makes this the current table, and returns how many threads may still see older memory."""
    atomic("xchg", field("table"), table)
    return load_published(field("readers"))
