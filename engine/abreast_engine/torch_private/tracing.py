"""Fake tensors and symbolic shapes."""

import contextlib
import functools
import logging
import types
from collections.abc import Iterator, Sequence
from typing import Any

import sympy
import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import DynamicOutputShapeException
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from abreast_engine.errors import CaptureError
from abreast_engine.programs.sizes import Formula, Symbol, Term
from abreast_engine.torch_private.dispatch import DispatchMode, pop_mode, push_mode
from abreast_engine.torch_private.fake_mode import FakeMode

NeedsShape = DynamicOutputShapeException

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

_ABOVE_REPLAY = functools.reduce(
    lambda keys, name: keys.add(getattr(torch._C.DispatchKey, name)),
    ("AutogradOther", "AutogradNestedTensor", "ADInplaceOrView", "AutocastCPU", "AutocastCUDA"),
    torch._C.DispatchKeySet(torch._C.DispatchKey.AutogradFunctionality),
)

# A failed shape check is logged with its traceback as well as raised. A trace reports its own failures.
logging.getLogger("torch._subclasses.fake_tensor").addFilter(
    lambda record: not str(record.msg).startswith("failed while attempting to run meta")
)

_SYMPY_NAMES = {
    "Add": "add", "Mul": "mul", "FloorDiv": "floordiv", "CleanDiv": "floordiv", "Mod": "mod",
    "PythonMod": "mod", "IntTrueDiv": "truediv", "FloatTrueDiv": "truediv", "FloatPow": "pow", "Max": "max",
    "Min": "min", "Abs": "abs", "FloorToInt": "floor", "floor": "floor", "CeilToInt": "ceil",
    "ceiling": "ceil", "TruncToInt": "trunc", "RoundToInt": "round", "ToFloat": "float",
    "OpaqueUnaryFn_sqrt": "sqrt", "Equality": "eq", "Unequality": "ne", "StrictLessThan": "lt",
    "LessThan": "le", "And": "and", "Or": "or", "Not": "not",
}  # fmt: skip


class FakeWorld:
    """Tensors without data whose sizes may be symbols, and all that was assumed about those symbols."""

    def __init__(self) -> None:
        self._env = ShapeEnv(allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False)
        self._mode = FakeMode(shape_env=self._env, allow_fallback_kernels=False)
        self._symbols: dict[sympy.Symbol, Symbol] = {}
        # Whether terms may be written in whichever of two equal symbols torch prefers. Not so if one of them
        # is only known part of the way through.
        self.merges_symbols = True

    def new_size(self, symbol: Symbol, hint: int) -> Any:
        """A size that stands for every length from 2 up; 0 and 1 stay as they are."""
        if hint < 2:
            return hint
        name = self._env.create_symbol(hint, ConstantSource(f"size{symbol.index}"), DimDynamic.DYNAMIC)
        self._symbols[name] = symbol
        return self._env.create_symintnode(name, hint=hint)

    def tensor(self, shape: Sequence[Any], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        with self._mode:
            return torch.empty(shape, dtype=dtype, device=device)

    def like(self, real: torch.Tensor) -> torch.Tensor:
        with self._mode:
            return torch.empty_strided(real.shape, real.stride(), dtype=real.dtype, device=real.device)

    def run(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        # A convolution asks about sizes only to predict its backend, which would tie a program to a range.
        choosy = op is torch.ops.aten.convolution.default
        with self._mode, self._env.suppress_guards() if choosy else contextlib.nullcontext():
            return op(*args, **kwargs)

    def term(self, number: Any) -> Term:
        """Call once tracing is over: until then a symbol may still turn out to equal another."""
        if not isinstance(number, SYMBOLIC):
            plain: Term = number
            return plain
        return self._convert(self._merged(number.node._expr))

    def assumptions(self) -> list[Term]:
        ranges = []
        for name in self._symbols:
            bounds = self._env.var_to_range[name]
            ranges.append(sympy.Le(bounds.lower, name, evaluate=False))
            if isinstance(bounds.upper, sympy.Integer):
                ranges.append(sympy.Le(name, bounds.upper, evaluate=False))
        checks = [check.expr for checks in self._env.deferred_runtime_asserts.values() for check in checks]
        merges = [sympy.Eq(name, self._env.replace(name), evaluate=False) for name in self._env.replacements]
        facts = [*ranges, *merges, *(guard.expr for guard in self._env.guards), *checks]
        terms = dict.fromkeys(self._convert(self._merged(fact)) for fact in facts)
        return [term for term in terms if term is not True]

    def _merged(self, expression: Any) -> Any:
        return self._env.replace(expression) if self.merges_symbols else expression

    def _convert(self, expression: Any) -> Term:
        kind = type(expression).__name__
        if expression in (sympy.true, sympy.false) and kind.startswith("Boolean"):
            return bool(expression)
        if isinstance(expression, sympy.Integer):
            return int(expression)
        if isinstance(expression, sympy.Number):
            return float(expression)
        if expression in self._symbols:
            return self._symbols[expression]
        if kind in ("GreaterThan", "StrictGreaterThan"):
            return self._convert(expression.reversed)
        args = tuple(map(self._convert, expression.args))
        if kind in ("Pow", "PowByNatural") and isinstance(args[1], int) and 0 < args[1] <= 8:
            return Formula("mul", args[:1] * args[1])
        if kind not in _SYMPY_NAMES:
            raise CaptureError(f"a size depends on the example's shape through {kind}")
        if kind in ("And", "Or", "Max", "Min"):
            return functools.reduce(lambda a, b: Formula(_SYMPY_NAMES[kind], (a, b)), args)
        return Formula(_SYMPY_NAMES[kind], args)


def intricacy(shape: Sequence[Any]) -> int:
    """How hard sympy finds these sizes. Rounding is what slows it, and more so with several symbols."""
    sizes = [size.node.expr for size in shape if isinstance(size, torch.SymInt)]
    symbols = {symbol for size in sizes for symbol in size.free_symbols}
    return max(map(_length_if_rounded, sizes), default=0) * min(len(symbols), 2)


@functools.lru_cache(maxsize=1024)
def _length_if_rounded(size: Any) -> int:
    return len(list(sympy.preorder_traversal(size))) if size.has(sympy.Function) else 0


def is_float_arithmetic_on_a_size(frame: types.FrameType) -> bool:
    """Whether the call takes a float that came from a size into a further sum or product."""
    if not frame.f_code.co_name.endswith("binary_magic_impl") or frame.f_locals.get("method") not in (
        "add",
        "sub",
        "mul",
    ):
        return False
    return any(isinstance(frame.f_locals.get(name), torch.SymFloat) for name in ("self", "other"))


def is_inside_an_op(frame: types.FrameType | None) -> bool:
    while frame is not None and frame.f_globals is not vars(torch._ops):
        frame = frame.f_back
    return frame is not None


def hint(number: Any) -> Any:
    """A symbolic number's value for the traced example, without assuming that it always has it."""
    return number.node.hint if isinstance(number, SYMBOLIC) else number


@contextlib.contextmanager
def tracing_with(mode: DispatchMode) -> Iterator[None]:
    # The Python dispatcher prefers torch's Python kernels, which accept symbolic sizes.
    push_mode(mode)
    try:
        with enable_python_dispatcher():
            yield
    finally:
        pop_mode()


def replaying() -> contextlib.AbstractContextManager[None]:
    """No autograd and no autocast, and composite ops arrive whole. The tensors made are ordinary ones."""
    guard: contextlib.AbstractContextManager[None] = torch._C._ExcludeDispatchKeyGuard(_ABOVE_REPLAY)
    return guard
