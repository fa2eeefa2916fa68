"""Traced values. Arithmetic on them emits LLVM IR into the function being compiled."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, Any, Self, TypeAlias

from llvmlite import ir

Type: TypeAlias = ir.Type

BOOL, INT8, INT16, INT32, INT64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
FLOAT16, FLOAT32, FLOAT64 = _FLOATS = ir.HalfType(), ir.FloatType(), ir.DoubleType()
ADDRESS, VOID = ir.PointerType(), ir.VoidType()

# A stack, since tracing a kernel may trace the routines that it calls. The build lock guards it.
_builders: list[ir.IRBuilder] = []


def builder() -> ir.IRBuilder:
    return _builders[-1]


@contextmanager
def tracing(function: ir.Function) -> Iterator[None]:
    """Directs emitted code into `function`. Its first block is kept for stack slots."""
    slots, body = function.append_basic_block(), function.append_basic_block()
    ir.IRBuilder(slots).branch(body)
    _builders.append(ir.IRBuilder(body))
    try:
        yield
        if not builder().block.is_terminated:
            builder().ret_void()
    finally:
        _builders.pop()


def define(module: ir.Module, name: str, returns: Type, parameters: Sequence[Type]) -> ir.Function:
    """Adds a function to the module. It can never be unwound."""
    function = ir.Function(module, ir.FunctionType(returns, parameters), name)
    function.attributes.add("nounwind")
    return function


def typed(element: Type, lanes: int) -> Type:
    """Returns the type of a scalar, or of a vector if there is more than one lane."""
    return element if lanes == 1 else ir.VectorType(element, lanes)


def _operator(
    integer: str, floating: str = "", *, swapped: bool = False
) -> Callable[[Value, Operand], Value]:
    def emit(self: Value, other: Operand) -> Value:
        left, right = unify(other, self) if swapped else unify(self, other)
        name = floating if self.is_float else integer
        if not name:
            raise TypeError(f"this operator is not defined on {self.element}")
        return Value(getattr(builder(), name)(left.ir, right.ir))

    return emit


def _comparison(symbol: str) -> Callable[[Value, Operand], Value]:
    def emit(self: Value, other: Operand) -> Value:
        left, right = unify(self, other)
        if not self.is_float:
            return Value(builder().icmp_signed(symbol, left.ir, right.ir))
        # As in Python, NaN satisfies != and nothing else.
        compare = builder().fcmp_unordered if symbol == "!=" else builder().fcmp_ordered
        return Value(compare(symbol, left.ir, right.ir))

    return emit


class Value:
    """A scalar or a vector. Numbers and scalars broadcast, but element types never mix.

    Float arithmetic is strict IEEE: only `fma` fuses. Integers are signed and wrap, except that
    `//`, `%` and `>>` read their operands as unsigned.
    """

    def __init__(self, value: ir.Value) -> None:
        self._ir = value
        self.lanes: int = getattr(value.type, "count", 1)
        self.element: Type = getattr(value.type, "element", value.type)

    @property
    def ir(self) -> ir.Value:
        return self._ir

    @property
    def is_float(self) -> bool:
        return not isinstance(self.element, ir.IntType)

    def __bool__(self) -> bool:
        raise TypeError("a traced value has no truth at compile time; use `when` or `where`")

    __add__ = __radd__ = _operator("add", "fadd")
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __sub__, __rsub__ = _operator("sub", "fsub"), _operator("sub", "fsub", swapped=True)
    __truediv__, __rtruediv__ = _operator("", "fdiv"), _operator("", "fdiv", swapped=True)
    __floordiv__, __mod__ = _operator("udiv"), _operator("urem")
    __and__, __or__, __xor__ = _operator("and_"), _operator("or_"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("lshr")
    __lt__, __le__, __gt__, __ge__ = (_comparison(symbol) for symbol in ("<", "<=", ">", ">="))
    __eq__, __ne__ = _comparison("=="), _comparison("!=")  # type: ignore[assignment]

    def __neg__(self) -> Value:
        return Value(builder().fneg(self.ir)) if self.is_float else 0 - self

    def __invert__(self) -> Value:
        return self ^ -1

    def to(self, element: Type) -> Value:
        """Converts each lane. Integers widen with zeros, and turn to and from floats as signed."""
        if element == self.element:
            return self
        if self.is_float and element not in _FLOATS:
            name = "fptosi"
        elif self.is_float:
            name = "fpext" if _FLOATS.index(element) > _FLOATS.index(self.element) else "fptrunc"
        elif element == FLOAT32:
            name = "uitofp" if self.element == BOOL else "sitofp"
        else:
            name = "zext" if element.width > self.element.width else "trunc"
        return Value(getattr(builder(), name)(self.ir, typed(element, self.lanes)))

    def view(self, element: Type, lanes: int | None = None) -> Value:
        """Returns the same bits, read as another type."""
        return Value(builder().bitcast(self.ir, typed(element, lanes or self.lanes)))

    def broadcast(self, lanes: int) -> Value:
        if lanes == self.lanes:
            return self
        if self.lanes != 1:
            raise TypeError(f"cannot combine vectors of {self.lanes} and {lanes} lanes")
        return shuffle([self], [0] * lanes)


Operand: TypeAlias = Value | float

# Kernel parameters are annotated with these, which tell the launch how to pass them. A field of a
# record holds a number in the planner, and a `Value` in the kernel.
Int: TypeAlias = Annotated[Any, INT64]
Float: TypeAlias = Annotated[Any, FLOAT32]


class Variable(Value):
    """A value that loops and branches may change, with `set` or `+=`."""

    def __init__(self, initial: Operand) -> None:
        (first,) = unify(initial)
        self.lanes, self.element = first.lanes, first.element
        slots = ir.IRBuilder()
        slots.position_at_start(builder().function.entry_basic_block)
        self._slot = slots.alloca(typed(self.element, self.lanes))
        self.set(first)

    @property
    def ir(self) -> ir.Value:
        return builder().load(self._slot)

    def get(self) -> Value:
        """Returns the present value, which a later `set` leaves alone."""
        return Value(self.ir)

    def set(self, value: Operand) -> None:
        if not isinstance(value, Value):
            value = constant(value, self.element)
        builder().store(value.broadcast(self.lanes).ir, self._slot)

    def __iadd__(self, other: Operand) -> Self:
        self.set(self + other)
        return self


def constant(numbers: float | Sequence[float], element: Type) -> Value:
    """Returns a scalar for a number, or a vector for a sequence."""
    if isinstance(numbers, Sequence):
        lanes = [constant(number, element).ir for number in numbers]
        return Value(ir.Constant(ir.VectorType(element, len(lanes)), lanes))
    if isinstance(element, ir.IntType) and isinstance(numbers, float):
        raise TypeError(f"cannot combine {numbers} with an integer")
    return Value(ir.Constant(element, numbers))


def zeros(lanes: int, element: Type = FLOAT32) -> Value:
    return Value(ir.Constant(typed(element, lanes), None))


def unify(*operands: Operand) -> list[Value]:
    """Brings operands to one type. Numbers alone become float32 or int64."""
    traced = [operand for operand in operands if isinstance(operand, Value)]
    element = traced[0].element if traced else FLOAT32 if type(operands[0]) is float else INT64
    if any(value.element != element for value in traced):
        raise TypeError(f"cannot combine {[str(value.element) for value in traced]}")
    lanes = max((value.lanes for value in traced), default=1)
    values = (
        operand if isinstance(operand, Value) else constant(operand, element)
        for operand in operands
    )
    return [value.broadcast(lanes) for value in values]


def shuffle(sources: Sequence[Value], indices: Sequence[int]) -> Value:
    """Picks lanes, by position, from one value or from two of the same type laid end to end."""
    first, last = sources[0].ir, sources[-1].ir
    if sources[0].lanes == 1:
        first = ir.Constant(ir.VectorType(sources[0].element, 2), None)
        for lane, source in enumerate(sources):
            first = last = builder().insert_element(first, source.ir, INT32(lane))
    elif len(indices) == 1:
        index, lane = divmod(indices[0], sources[0].lanes)
        return Value(builder().extract_element(sources[index].ir, INT32(lane)))
    return Value(builder().shuffle_vector(first, last, constant(indices, INT32).ir))


def where(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    choices = unify(if_true, if_false)
    lanes = max(condition.lanes, choices[0].lanes)
    return Value(builder().select(condition.ir, *(side.broadcast(lanes).ir for side in choices)))


def call(name: str, returns: Type, *arguments: ir.Value) -> ir.Value:
    """Calls an LLVM intrinsic or a linked function."""
    module = builder().module
    if name not in module.globals:
        ir.Function(module, ir.FunctionType(returns, [value.type for value in arguments]), name)
    return builder().call(module.globals[name], arguments)


def opaque(value: Value) -> Value:
    """Returns an int64 unchanged, but in a register, and unrelated to any other value for LLVM."""
    signature = ir.FunctionType(INT64, [INT64])
    return Value(builder().asm(signature, "", "=r,0", [value.ir], side_effect=False))


def type_suffix(element: Type, lanes: int) -> str:
    """Returns a type as the name of an overloaded intrinsic spells it, such as "v8f32"."""
    return (f"v{lanes}" if lanes > 1 else "") + element.intrinsic_name
