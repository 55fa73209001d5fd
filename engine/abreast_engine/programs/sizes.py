"""Sizes that depend on an example's shape: expressions over numbered symbols."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import msgspec
import torch


class Symbol(msgspec.Struct, frozen=True, array_like=True, tag="symbol"):
    index: int


class Formula(msgspec.Struct, frozen=True, array_like=True, tag="formula"):
    function: str
    args: tuple["Symbol | Formula | bool | int | float", ...]


Size = Symbol | Formula | int
Term = Size | float

# Each works on Python numbers and on torch's symbolic ones. None grows an integer faster than a product.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": lambda *terms: sum(terms),
    "mul": lambda *terms: math.prod(terms),
    "floordiv": lambda a, b: a // b,
    "truediv": lambda a, b: a / b,
    "mod": lambda a, b: a % b,
    "pow": lambda a, b: torch.sym_float(a) ** b,
    "max": torch.sym_max,
    "min": torch.sym_min,
    "abs": abs,
    "floor": math.floor,
    "ceil": math.ceil,
    "trunc": math.trunc,
    "round": round,
    "float": torch.sym_float,
    "sqrt": torch.sym_sqrt,
    "eq": lambda a, b: a == b,
    "ne": lambda a, b: a != b,
    "lt": lambda a, b: a < b,
    "le": lambda a, b: a <= b,
    "and": lambda a, b: a & b,
    "or": lambda a, b: a | b,
    "not": torch.sym_not,
}


def is_symbolic(term: object) -> bool:
    return isinstance(term, Symbol | Formula)


def evaluate(term: Term, values: Mapping[Symbol, Any]) -> Any:
    if isinstance(term, Formula):
        return FUNCTIONS[term.function](*[evaluate(arg, values) for arg in term.args])
    return values[term] if isinstance(term, Symbol) else term


def symbols_in(*terms: object) -> Iterator[Symbol]:
    for term in terms:
        if isinstance(term, Symbol):
            yield term
        elif isinstance(term, Formula):
            yield from symbols_in(*term.args)


def is_sensitive_to_rounding(term: object) -> bool:
    """Whether the last bit of a float could change the term by more than that."""
    if not isinstance(term, Formula):
        return False
    steps = term.function in ("floor", "ceil", "trunc", "round", "eq", "ne", "lt", "le")
    return (steps and any(map(_is_float, term.args))) or any(map(is_sensitive_to_rounding, term.args))


def _is_float(term: object) -> bool:
    if isinstance(term, Formula):
        return term.function in ("float", "truediv", "sqrt", "pow") or any(map(_is_float, term.args))
    return isinstance(term, float)
