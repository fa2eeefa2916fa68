"""The inputs that an exported program takes, and the checks that name a wrong argument."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..program.expressions import Size, SizeExpression, evaluate, symbol
from ..program.strided import is_strided_on_cpu
from . import schema, sizes
from .schema import tagged
from .structures import Path, Structure, described

# Tracing gives a dynamic size this lower bound by itself, and PyTorch does not enforce it.
_ASSUMED_LEAST = 2


class TensorInput(NamedTuple):
    dtype: torch.dtype
    shape: tuple[Size, ...]
    order: tuple[int, ...]  # of the example's axes in memory, on which the graph's views rely

    def strides(self, shape: Sequence[Any]) -> tuple[Any, ...]:
        """Returns the strides that the graph gets a tensor of this shape in."""
        strides = [1] * len(shape)
        stride = 1
        for axis in reversed(self.order):
            strides[axis] = stride
            stride = stride * shape[axis]
        return tuple(strides)


class NumberInput(NamedTuple):
    """An integer that was exported as dynamic."""

    size: Size


class FixedInput(NamedTuple):
    value: Any


def _symbols_in(size: Size) -> set[int]:
    if type(size) is not SizeExpression:
        return set()
    if size.function == "symbol":
        return {size.operands[0]}
    return set().union(*map(_symbols_in, size.operands))


def _is_linear(size: Size) -> bool:
    """Returns whether it has one symbol, once, within sums and products alone."""
    if size.function == "symbol":
        return True
    varying = [operand for operand in size.operands if _symbols_in(operand)]
    return size.function in ("+", "*") and len(varying) == 1 and _is_linear(varying[0])


class _Place(NamedTuple):
    """Where a call shows a size: along an axis of a leaf, or with None, as the leaf's value."""

    leaf: int
    axis: int | None

    def of(self, leaves: Sequence[Any]) -> int:
        return leaves[self.leaf] if self.axis is None else leaves[self.leaf].shape[self.axis]


class Signature:
    def __init__(self, description: dict[str, Any]) -> None:
        module = description["graph_module"]
        call = module["module_call_graph"][0]["signature"]
        tuples = module.get("treespec_namedtuple_fields", {})
        self.results = Structure.parsed(call["out_spec"], tuples)
        by_position, by_name = Structure.parsed(call["in_spec"], tuples).children
        count = len(by_position.children)
        names = call["forward_arg_names"] or [f"args_{index}" for index in range(count)]
        self._positional = count
        self._names = [*names[:count], *by_name.keys]
        self._structures = [*by_position.children, *by_name.children]
        self._is_flat = all(structure.is_leaf for structure in self._structures)
        pairs = zip(self._names, self._structures, strict=True)
        self._paths = [path for name, structure in pairs for path in structure.paths((name,))]

        self.repeats: list[tuple[int, int]] = []  # leaves that have to be equal
        self._numbers: dict[str, int] = {}  # of the symbols
        self.inputs = list(self._read_inputs(module))
        self._sizes = dict(self._places())
        self._sources = list(map(self._source, range(len(self._numbers))))
        self._ranges = list(self._read_ranges(description["range_constraints"]))
        self._guards = [
            (code, sizes.parse(code, self._measured)) for code in description.get("guards_code", ())
        ]

    def _size(self, union: dict[str, Any]) -> Size:
        def numbered(steps: list[Any]) -> Size:
            return symbol(self._numbers.setdefault(steps[0], len(self._numbers)))

        tag, value = tagged(union)
        return value if tag == "as_int" else sizes.parse(value["expr_str"], numbered)

    def _read_inputs(self, module: dict[str, Any]) -> Iterator[Any]:
        graph = module["graph"]
        for kind, spec in map(tagged, module["signature"]["input_specs"]):
            if kind not in ("user_input", "constant_input"):
                continue
            tag, value = tagged(spec["arg" if kind == "user_input" else "value"])
            if tag == "as_tensor":
                meta = graph["tensor_values"][value["name"]]
                schema.check_on_cpu(value["name"], meta)
                shape = tuple(map(self._size, meta["sizes"]))
                strides = schema.examples(meta["strides"])
                order = sorted(range(len(shape)), key=lambda axis: -strides[axis] or -(1 << 63))
                yield TensorInput(schema.DTYPES[meta["dtype"]], shape, tuple(order))
            elif tag == "as_sym_int":
                yield NumberInput(self._size(graph["sym_int_values"][value["as_name"]]))
            elif tag in ("as_none", "as_float"):
                yield FixedInput(None if tag == "as_none" else float(value))
            elif tag in ("as_int", "as_bool", "as_string"):
                yield FixedInput(value)
            else:
                raise schema.Unsupported(f"it has an input of the kind {tag.removeprefix('as_')}")

    def _places(self) -> Iterator[tuple[_Place, Size]]:
        for leaf, input in enumerate(self.inputs):
            if type(input) is NumberInput:
                yield _Place(leaf, None), input.size
            elif type(input) is TensorInput:
                yield from ((_Place(leaf, axis), size) for axis, size in enumerate(input.shape))

    def _source(self, number: int) -> tuple[_Place, int, int]:
        """Returns the first place that shows a symbol, with its factor and its addend there."""
        for place, size in self._sizes.items():
            if _symbols_in(size) == {number} and _is_linear(size):
                at_zero, at_one = (evaluate(size, [value] * (number + 1)) for value in (0, 1))
                return place, at_one - at_zero, at_zero
        raise schema.Unsupported("one of its dynamic sizes does not follow from any single input's")

    def _read_ranges(self, ranges: dict[str, Any]) -> Iterator[tuple[_Place, float, float]]:
        for name, number in self._numbers.items():
            if bounds := ranges.get(name):
                place, factor, addend = self._sources[number]
                least = 0 if bounds["min_val"] in (None, _ASSUMED_LEAST) else bounds["min_val"]
                most = float("inf") if bounds["max_val"] is None else bounds["max_val"]
                ends = least * factor + addend, most * factor + addend
                yield place, min(ends), max(ends)

    def _leaf_at(self, path: Path) -> int:
        """Returns the number of the leaf that a guard names by the model's own parameters."""
        name, *keys = path
        if name == "flat_args":
            return keys[0]
        variadic = [(f"{name}_{keys[0]}", *keys[1:]), tuple(keys)] if keys else []
        numbers = {own: leaf for leaf, own in enumerate(self._paths)}
        return numbers[next(filter(numbers.__contains__, [path, *variadic]), path)]

    def _measured(self, steps: list[Any]) -> Size:
        if steps[-2:-1] == ["size"]:
            return self._sizes[_Place(self._leaf_at(tuple(steps[1:-2])), steps[-1])]
        if steps[-1] == "storage_offset":
            return 0
        if steps[-2:-1] == ["stride"]:
            input = self.inputs[self._leaf_at(tuple(steps[1:-2]))]
            inner = input.order[input.order.index(steps[-1]) + 1 :]
            return SizeExpression("*", 1, *(input.shape[axis] for axis in inner))
        return self._sizes[_Place(self._leaf_at(tuple(steps[1:])), None)]

    def leaves(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Sequence[Any]:
        """Returns the tensors and the numbers in a call's arguments, in the graph's order."""
        if kwargs or len(args) != len(self._names) or len(args) > self._positional:
            rest = self._names[len(args) :]
            if len(args) > self._positional or kwargs.keys() != {*rest}:
                raise TypeError(self._misuse(len(args), kwargs))
            args = *args, *[kwargs[name] for name in rest]
        if self._is_flat:
            return args
        found: list[Any] = []
        for name, structure, value in zip(self._names, self._structures, args, strict=True):
            structure.add_leaves(value, (name,), found)
        return found

    def note_repeats(self, examples: Any, unused: Sequence[int]) -> None:
        """Finds the `unused` leaves whose example was also another's. Export took them for one."""
        leaves = self.leaves(*examples)
        for leaf in unused:
            twins = [other for other, value in enumerate(leaves) if value is leaves[leaf]]
            if isinstance(leaves[leaf], Tensor):
                self.repeats += [(leaf, other) for other in twins if other not in unused]

    def check_repeats(self, leaves: Sequence[Any]) -> None:
        for pair in self.repeats:
            first, second = (leaves[leaf] for leaf in pair)
            if first is not second and not torch.equal(first, second):
                names = " and ".join(described(self._paths[leaf]) for leaf in sorted(pair))
                raise ValueError(
                    f"{names} were exported with one example tensor, so the program takes them to"
                    " be equal. Export it again with a tensor for each"
                )

    def _misuse(self, count: int, kwargs: dict[str, Any]) -> str:
        by_name = self._names[self._positional :]
        call = ", ".join([*self._names[: self._positional], *(f"{name}=..." for name in by_name)])
        rest = self._names[count:]
        if count > self._positional:
            fault = f"got {count} by position"
        elif unknown := [name for name in kwargs if name not in rest]:
            fault = f"got {unknown[0]} as well"
        else:
            fault = f"{next(name for name in rest if name not in kwargs)} is missing"
        return f"the program was exported with the arguments ({call}), but {fault}"

    def _name(self, place: _Place) -> str:
        name = described(self._paths[place.leaf])
        return name if place.axis is None else f"{name}.shape[{place.axis}]"

    def _check_kind(self, name: str, input: Any, value: Any) -> None:
        if type(input) is FixedInput:
            is_number = {type(value), type(input.value)} <= {int, float}
            if not (repr(value) == repr(input.value) or (is_number and value == input.value)):
                raise ValueError(f"{name} was exported as {input.value!r}, but got {value!r:.80}")
        elif type(input) is NumberInput:
            if type(value) is not int:
                raise TypeError(f"{name} must be an int, but got {type(value).__name__}")
        elif not isinstance(value, Tensor):
            raise TypeError(f"{name} must be a tensor, but got {type(value).__name__}")
        elif not is_strided_on_cpu(value):
            kind = f"{'nested' if value.is_nested else value.layout} on {value.device}"
            raise ValueError(f"{name} must be a dense tensor on the CPU, but is {kind}")
        elif value.dtype is not input.dtype:
            raise TypeError(f"{name} was exported as {input.dtype}, but got {value.dtype}")
        elif value.dim() != len(input.shape):
            rank = len(input.shape)
            raise ValueError(f"{name} must have {rank} axes, but has shape {tuple(value.shape)}")

    def symbols_of(self, leaves: Sequence[Any]) -> tuple[int, ...]:
        """Checks a call's leaves, and returns the values of the dynamic sizes."""
        for path, input, value in zip(self._paths, self.inputs, leaves, strict=True):
            self._check_kind(described(path), input, value)
        for place, least, most in self._ranges:
            if not least <= (found := place.of(leaves)) <= most:
                bound = f"at least {least}" if found < least else f"at most {most}"
                raise ValueError(f"{self._name(place)} must be {bound}, but is {found}")
        symbols = []
        for place, factor, addend in self._sources:
            quotient, rest = divmod(place.of(leaves) - addend, factor)
            if rest:
                form = f"a multiple of {factor}" + (f" plus {addend}" if addend else "")
                raise ValueError(f"{self._name(place)} must be {form}, but is {place.of(leaves)}")
            symbols.append(quotient)
        for place, size in self._sizes.items():
            if (wanted := evaluate(size, symbols)) != place.of(leaves):
                others = [self._name(self._sources[number][0]) for number in _symbols_in(size)]
                cause = f"to suit {' and '.join(others)}" if others else "as it was exported"
                raise ValueError(
                    f"{self._name(place)} must be {wanted}, {cause}, but is {place.of(leaves)}"
                )
        for code, guard in self._guards:
            if not evaluate(guard, symbols):
                condition = re.sub(r"L\['(\w+)'\]", r"\1", code).replace(".size()", ".shape")
                raise ValueError(f"the program was exported only for inputs with {condition}")
        return tuple(symbols)
