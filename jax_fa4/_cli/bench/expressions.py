"""The score and mask expressions of a workloads file, as functions for any array library."""

from __future__ import annotations

import ast
import functools
import re
from collections.abc import Callable, Mapping
from typing import Any

SCORE_ARGUMENTS = ("s", "b", "h", "q", "k")
MASK_ARGUMENTS = SCORE_ARGUMENTS[1:]
FUNCTIONS = {"abs": 1, "exp": 1, "log": 1, "tanh": 1, "where": 3}  # and how many arguments

_SYNTAX = (
    *(ast.BinOp, ast.Add, ast.Sub, ast.Mult, ast.Div, ast.FloorDiv, ast.Mod, ast.BitAnd, ast.BitOr),
    *(ast.Compare, ast.Eq, ast.NotEq, ast.Lt, ast.LtE, ast.Gt, ast.GtE, ast.UnaryOp, ast.USub),
    *(ast.Call, ast.Subscript, ast.Tuple, ast.Name, ast.Load, ast.Constant),
)
_SLOPES = {
    "abs": "where(({x}) < 0, -1.0, 1.0)",
    "exp": "exp({x})",
    "log": "1.0 / ({x})",
    "tanh": "1.0 - tanh({x}) * tanh({x})",
}


def check(text: str, arguments: tuple[str, ...]) -> None:
    """Raises a ValueError unless `text` is arithmetic alone, and so is safe to evaluate."""
    try:
        nodes = list(ast.walk(_parse(text)))
    except SyntaxError as error:
        raise ValueError(f"{text!r} is not an expression") from error
    named = {id(node.func) for node in nodes if isinstance(node, ast.Call)}
    named |= {id(node.value) for node in nodes if isinstance(node, ast.Subscript)}
    for node in nodes:
        match node:
            case ast.Call(func=function, args=given):
                allowed = FUNCTIONS.get(ast.unparse(function)) == len(given)
            case ast.Subscript(value=ast.Name(id=name), slice=index):
                nested = any(isinstance(x, ast.Subscript) for x in ast.walk(index))
                allowed = not nested and name not in (*SCORE_ARGUMENTS, *FUNCTIONS)
                allowed &= "s" not in names(ast.unparse(index))
            case ast.Subscript():
                allowed = False
            case ast.Name(id=name):
                allowed = name in arguments or id(node) in named
            case ast.Constant(value=value):
                allowed = type(value) in (int, float)
            case ast.Compare(ops=comparisons):
                allowed = len(comparisons) == 1
            case _:
                allowed = isinstance(node, _SYNTAX)
        if not allowed:
            raise ValueError(f"{text!r} may not use {ast.unparse(node) or type(node).__name__}")


def function(text: str, arguments: tuple[str, ...], library: Any, arrays: Mapping[str, Any]) -> Any:
    """A plain closure, which is what the tracers of JAX, PyTorch and the DSL all take."""
    used = {name: getattr(library, name) for name in FUNCTIONS if name in names(text)}
    used |= {name: arrays[name] for name in sorted(names(text)) if name in arrays}
    return _factory(text, arguments, tuple(used))(**used)


@functools.cache
def _factory(text: str, arguments: tuple[str, ...], captured: tuple[str, ...]) -> Callable:
    """Cached, as PyTorch compiles again for a function with another code object."""
    body = ast.unparse(_parse(text))
    return eval(f"lambda {', '.join(captured)}: lambda {', '.join(arguments)}: {body}", globals())


@functools.cache
def names(text: str) -> frozenset[str]:
    return frozenset(node.id for node in ast.walk(_parse(text)) if isinstance(node, ast.Name))


def lookups(text: str) -> dict[str, tuple[str, ...]]:
    """Each array that `text` reads, and the expressions of its indices."""
    found: dict[str, tuple[str, ...]] = {}
    for node in ast.walk(_parse(text)):
        if isinstance(node, ast.Subscript):
            parts = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
            indices = tuple(map(ast.unparse, parts))
            if found.setdefault(ast.unparse(node.value), indices) != indices:
                raise ValueError(f"{text!r} reads {ast.unparse(node.value)} in two places")
    return found


def substitute(text: str, name: str, replacement: str) -> str:
    return re.sub(rf"\b{name}\b", f"({replacement})", text)


def is_relative(text: str) -> bool:
    """Whether `q` and `k` appear only as their difference."""

    def mentions_either(node: ast.AST) -> bool:
        if isinstance(node, ast.Name):
            return node.id in ("q", "k")
        is_difference = re.fullmatch("k - q|q - k", ast.unparse(node))
        return not is_difference and any(map(mentions_either, ast.iter_child_nodes(node)))

    return not mentions_either(_parse(text))


def derivative(text: str, variable: str) -> str:
    """By the score `s`, or by the element that `text` reads from the array of that name."""

    def times(factor: str, other: str) -> str:
        return other if factor == "1.0" else f"({factor}) * ({other})"

    def of(node: ast.expr) -> str | None:
        if variable not in names(ast.unparse(node)):
            return None
        match node:
            case ast.Name() | ast.Subscript():
                return "1.0"
            case ast.UnaryOp(operand=operand):
                return (slope := of(operand)) and f"-({slope})"
            case ast.Call(args=[condition, first, second]):
                slopes = (of(first) or "0.0", of(second) or "0.0")
                return f"where({ast.unparse(condition)}, {', '.join(slopes)})"
            case ast.Call(func=ast.Name(id=name), args=[inner]):
                return (slope := of(inner)) and times(
                    slope, _SLOPES[name].format(x=ast.unparse(inner))
                )
            case ast.BinOp(left=left, op=operator, right=right):
                x, y = f"({ast.unparse(left)})", f"({ast.unparse(right)})"
                partials = {
                    ast.Add: ("1.0", "1.0"),
                    ast.Sub: ("1.0", "-1.0"),
                    ast.Mult: (y, x),
                    ast.Div: (f"1.0 / {y}", f"-{x} / ({y} * {y})"),
                    ast.Mod: ("1.0", f"-({x} // {y})"),
                }.get(type(operator), ())
                terms = zip((of(left), of(right)), partials, strict=False)
                return " + ".join(times(slope, by) for slope, by in terms if slope) or None
        return None

    return of(_parse(text)) or "0.0"


def _parse(text: str) -> ast.expr:
    return ast.parse(text.strip(), mode="eval").body
