"""The containers in which an exported module takes its arguments and returns its results."""

import json
from collections import OrderedDict, namedtuple
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from ..runtime import internals

Path = tuple[Any, ...]  # an argument's name, and the keys that lead from it to a leaf

_SEQUENCES = {"builtins.tuple": tuple, "builtins.list": list}
_LEAF: dict[str, Any] = {"type": None, "context": None, "children_spec": []}


class Fields(OrderedDict[str, Any]):
    """Stands in for a result whose class this process lacks. It takes names and positions."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"the result has no field {name!r}, but has {', '.join(self)}")
        return self[name]

    def to_tuple(self) -> tuple[Any, ...]:
        return tuple(self.values())

    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__(key) if type(key) is str else self.to_tuple()[key]


def described(path: Path) -> str:
    return path[0] + "".join(f"[{key!r}]" for key in path[1:])


def _field_names(spec: dict[str, Any], tuples: Mapping[str, Any]) -> list[Any] | None:
    """Returns the keys of a dictionary, a dataclass or a named tuple, and otherwise None."""
    if spec["type"] == "collections.namedtuple":
        return tuples[spec["context"]]["field_names"]
    with suppress(ValueError, TypeError):  # a class may write any context
        context = json.loads(spec["context"])
        for names in context, *context[:1]:  # a dataclass also lists its fields that are None
            is_flat = type(names) is list and all(type(name) in (str, int) for name in names)
            if is_flat and len(names) == len(spec["children_spec"]):
                return names
    return None


class Structure:
    """One container and all that is in it, or a leaf. `tuples` has the fields of named tuples."""

    def __init__(self, spec: dict[str, Any], tuples: Mapping[str, Any]) -> None:
        self._kind = spec["type"]
        self.children = [Structure(child, tuples) for child in spec["children_spec"]]
        names = _field_names(spec, tuples)
        self._has_names = names is not None
        self.keys: list[Any] = list(range(len(self.children))) if names is None else names
        self._registered = None
        if self._kind not in (None, "builtins.dict", *_SEQUENCES):
            shallow = spec | {"children_spec": [_LEAF] * len(self.children)}
            self._registered = internals.registered_structure(json.dumps([1, shallow]))
        self._make = self._maker()
        is_flat = all(child.is_leaf for child in self.children)
        self._flat_length = len(self.children) if is_flat else None

    @staticmethod
    def parsed(text: str, tuples: Mapping[str, Any]) -> "Structure":
        return Structure(json.loads(text)[1], tuples)

    @property
    def is_leaf(self) -> bool:
        return self._kind is None

    def _maker(self) -> Callable[[list[Any]], Any]:
        if self._registered:
            return self._registered.unflatten
        if self._kind == "collections.namedtuple":
            make_class: Any = namedtuple
            return make_class("Result", self.keys)._make
        if not self._has_names:
            return _SEQUENCES.get(self._kind, tuple)
        kind = dict if self._kind == "builtins.dict" else Fields
        return lambda values: kind(zip(self.keys, values, strict=True))

    def built(self, leaves: Iterator[Any]) -> Any:
        if self._kind is None:
            return next(leaves)
        return self._make(
            [child.built(leaves) if child._kind else next(leaves) for child in self.children]
        )

    def paths(self, path: Path) -> Iterator[Path]:
        if self.is_leaf:
            yield path
        for key, child in zip(self.keys, self.children, strict=True):
            yield from child.paths((*path, key))

    def _parts(self, value: Any, path: Path) -> Any:
        if self._has_names and isinstance(value, Mapping):
            if value.keys() == {*self.keys}:
                return [value[key] for key in self.keys]
        elif isinstance(value, tuple | list):
            if len(value) == len(self.keys) and self._kind != "builtins.dict":
                return value
        elif self._registered:
            with suppress(ValueError):
                return self._registered.flatten_up_to(value)
        contents = f"the keys {self.keys}" if self._has_names else f"{len(self.keys)} items"
        raise TypeError(
            f"{described(path)} must be a {self._kind.rpartition('.')[2]} with {contents}, as it"
            f" was when the program was exported, but got {value!r:.80}"
        )

    def add_leaves(self, value: Any, path: Path, found: list[Any]) -> None:
        if self._kind is None:
            return found.append(value)
        if type(value) is tuple and self._kind in _SEQUENCES and len(value) == self._flat_length:
            return found.extend(value)  # the quick way, for a recurrent layer's states
        for key, child, part in zip(
            self.keys, self.children, self._parts(value, path), strict=True
        ):
            child.add_leaves(part, (*path, key), found)
