"""Parses the sizes and the guards of an exported program, which its file has as Python code.

None of that code is run.
"""

import ast
from collections.abc import Callable
from typing import Any

from ..program.expressions import CLASS_FUNCTIONS, FUNCTIONS, Size, SizeExpression
from .schema import Unsupported

_OPERATORS: dict[type, str] = {
    ast.Add: "+",
    ast.Mult: "*",
    ast.Div: "/",
    ast.FloorDiv: "//",
    ast.Mod: "%",
    ast.Pow: "**",
    ast.BitAnd: "&",
    ast.BitOr: "|",
    ast.BitXor: "^",
    ast.Lt: "<",
    ast.LtE: "<=",
    ast.Gt: ">",
    ast.GtE: ">=",
    ast.Eq: "==",
    ast.NotEq: "!=",
    ast.And: "and",
    ast.Or: "or",
    ast.Not: "not",
}


def _steps(node: Any) -> list[Any]:
    """Returns `L['x'].size()[0]` as ["L", "x", "size", 0]."""
    match node:
        case ast.Name(name):
            return [name]
        case ast.Subscript(value, ast.Constant(key)) | ast.Attribute(value, key):
            return [*_steps(value), key]
        case ast.Call(function, []):
            return _steps(function)
    raise LookupError


def parse(code: str, lookup: Callable[[list[Any]], Size]) -> Size:
    """Returns the code as a size. `lookup` takes the steps to a symbol or to part of an input."""

    def size(node: Any) -> Size:
        match node:
            case ast.Constant(value) if type(value) in (int, float, bool):
                return value
            case ast.UnaryOp(ast.USub(), operand):
                return SizeExpression("*", -1, size(operand))
            case ast.BinOp(left, ast.Sub(), right):
                return SizeExpression("+", size(left), SizeExpression("*", -1, size(right)))
            case ast.UnaryOp(op, operand):
                return SizeExpression(_OPERATORS[type(op)], size(operand))
            case ast.BinOp(left, op, right):
                return SizeExpression(_OPERATORS[type(op)], size(left), size(right))
            case ast.BoolOp(op, operands):
                return SizeExpression(_OPERATORS[type(op)], *map(size, operands))
            case ast.Compare(left, ops, others):
                sizes = list(map(size, (left, *others)))
                links = zip(ops, sizes, sizes[1:], strict=False)
                parts = [SizeExpression(_OPERATORS[type(op)], *pair) for op, *pair in links]
                return parts[0] if len(parts) == 1 else SizeExpression("and", *parts)
            case ast.IfExp(condition, chosen, otherwise):
                return SizeExpression("where", *map(size, (condition, chosen, otherwise)))
            case ast.Call(ast.Name("Symbol"), [ast.Constant(name)]):
                return lookup([name])
            case ast.Call(ast.Name("Integer"), [operand]):
                return ast.literal_eval(operand)
            case ast.Call(function, [_, *_] as operands):
                name = _steps(function)[-1].removeprefix("_").removeprefix("sym_")
                own = name if name in FUNCTIONS else CLASS_FUNCTIONS[name]
                return SizeExpression(own, *map(size, operands))
        return lookup(_steps(node))

    try:
        return size(ast.parse(code, mode="eval").body)
    except LookupError:
        raise Unsupported(f"it relies on `{code}`, which opforge cannot check") from None
