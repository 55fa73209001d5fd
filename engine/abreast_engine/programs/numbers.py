"""Stands in for a Python number that differs between examples.

Arithmetic on it, and torch functions that take it, become tensor ops. Any other use asks for its value, which
is a guard under capture and a split under vmap.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from abreast_engine.programs.graph import leaves, map_leaves
from abreast_engine.torch_private.tensors import require

_ARITHMETIC = ("add", "sub", "mul", "div", "truediv", "true_divide", "multiply", "divide", "subtract", "pow")
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_FORMS = ("{}", "{}_", "__{}__", "__r{}__", "__i{}__")
# These treat a number as they would a 0-d tensor of the dtype that the number promotes to.
_WEAK_SCALAR_FUNCTIONS = {
    form.format(name)
    for name in (*_ARITHMETIC, *_COMPARISONS, "clamp", "clip", "clamp_min", "clamp_max")
    for form in _FORMS
}
_EXACT_DTYPES = (torch.float32, torch.float64, torch.int64)


class Number:
    __array_ufunc__ = None

    def __init__(self, tensor: torch.Tensor, kind: type) -> None:
        self.tensor = tensor  # 0-d, float64 or int64
        self.kind = kind

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.kind

    def value(self) -> Any:
        return self.kind(float(self.tensor) if self.tensor.is_floating_point() else int(self.tensor))

    def __bool__(self) -> bool:
        return bool(self.tensor != 0)

    def __neg__(self) -> Any:
        return self * -1

    def __abs__(self) -> Any:
        return Number(self.tensor.abs(), self.kind) if self.tensor.is_floating_point() else abs(self.value())

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.value(), name)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return call_with_numbers(func, args, kwargs or {})


def is_number(item: object) -> bool:
    return type(item) is Number


def _plain(item: Any) -> Any:
    return item.value() if is_number(item) else item


def _operand(item: Any, like: torch.Tensor) -> torch.Tensor | None:
    if is_number(item):
        tensor: torch.Tensor = item.tensor
        return tensor
    if type(item) is float or (type(item) is int and abs(item) < 2**53):
        return torch.full(
            (), item, dtype=torch.float64 if type(item) is float else torch.int64, device=like.device
        )
    return None


def _binary(operation: Callable[[Any, Any], Any], reflected: bool) -> Callable[[Number, Any], Any]:
    def method(self: Number, other: Any) -> Any:
        if isinstance(other, torch.Tensor):
            return NotImplemented
        operands = (other, self) if reflected else (self, other)
        a, b = (_operand(item, self.tensor) for item in operands)
        exact = a is not None and b is not None and not (a.is_floating_point() or b.is_floating_point())
        if a is None or b is None or (exact and operation is operator.pow):
            return operation(*map(_plain, operands))
        rough = operation(a.double(), b.double())
        if rough.dtype is torch.bool:
            return bool(operation(a, b) if exact else rough)
        # Where Python would raise, or leave floats or int64 behind, the example must run alone.
        if operation in (operator.truediv, operator.pow):
            require(rough.isfinite())
        elif exact:
            require(rough.abs() < 2.0**62)
            return Number(operation(a, b), self.kind)
        return Number(rough, self.kind if self.tensor.is_floating_point() else float)

    return method


def _on_value(operation: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def method(*args: Any) -> Any:
        return operation(*map(_plain, args[::-1] if reflected else args))

    return method


for _name in ("add", "sub", "mul", "truediv", "pow", *_COMPARISONS):
    setattr(Number, f"__{_name}__", _binary(getattr(operator, _name), reflected=False))
    if _name not in _COMPARISONS:
        setattr(Number, f"__r{_name}__", _binary(getattr(operator, _name), reflected=True))
for _name in ("floordiv", "mod", "and", "or", "xor", "lshift", "rshift"):
    setattr(Number, f"__{_name}__", _on_value(getattr(operator, f"__{_name}__")))
    setattr(Number, f"__r{_name}__", _on_value(getattr(operator, f"__{_name}__"), reflected=True))
for _operation in (int, float, complex, hash, repr, str, format, round, divmod, operator.index, operator.pos):
    setattr(Number, f"__{_operation.__name__}__", _on_value(_operation))
for _operation in (math.floor, math.ceil, math.trunc):
    setattr(Number, f"__{_operation.__name__}__", _on_value(_operation))


def call_with_numbers(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    name = getattr(func, "__name__", "")
    if func in (torch.tensor, torch.as_tensor, torch.full) and "out" not in kwargs:
        data = args[func is torch.full] if len(args) == 1 + (func is torch.full) else None
        if all(is_number(item) or type(item) in (int, float) for item in leaves(data)):
            return _tensor_from(func, args, kwargs)
    operands = [*args, *kwargs.values()]
    if (
        name in _WEAK_SCALAR_FUNCTIONS
        and len(operands) <= 2 + name.startswith("cl")
        and "alpha" not in kwargs
    ):
        tensors = [item for item in operands if isinstance(item, torch.Tensor)]
        numbers = [item for item in operands if is_number(item)]
        if (
            len(tensors) == 1
            and numbers
            and not (name.startswith("cl") and len(operands) == 3 > len(numbers) + 1)
        ):
            dtype = torch.result_type(tensors[0], sum(number.kind(0) for number in numbers))
            if dtype in _EXACT_DTYPES and (dtype.is_floating_point or "pow" not in name):
                return _call(func, args, kwargs, lambda number: number.tensor.to(tensors[0].device, dtype))
    return _call(func, args, kwargs, Number.value)


def _call(func: Any, args: Any, kwargs: dict[str, Any], convert: Callable[[Number], Any]) -> Any:
    def change(item: Any) -> Any:
        if isinstance(item, slice):
            return slice(*map(_plain, (item.start, item.stop, item.step)))
        return convert(item) if is_number(item) else item

    return func(*map_leaves(change, args), **{name: map_leaves(change, arg) for name, arg in kwargs.items()})


def _tensor_from(func: Any, args: Any, kwargs: dict[str, Any]) -> torch.Tensor:
    # With zeros in the numbers' places, torch itself decides the shape, dtype and device.
    blank: torch.Tensor = _call(func, args, kwargs, lambda number: number.kind(0))

    def fill(data: Any) -> torch.Tensor:
        if isinstance(data, list | tuple):
            return torch.stack([fill(item) for item in data])
        return data.tensor.to(blank) if is_number(data) else blank.new_full((), data)  # type: ignore[no-any-return]

    if blank.dtype not in _EXACT_DTYPES or blank.requires_grad:
        blank = _call(func, args, kwargs, Number.value)
        return blank
    return fill(args[-1]).expand_as(blank).clone(memory_format=torch.contiguous_format)
