"""Checks a program that came from elsewhere. Nothing in it is trusted."""

import functools
import re

import msgspec

import abreast_engine.rules  # noqa: F401  (fills the registry)
from abreast_engine.errors import ProgramError
from abreast_engine.programs.program import (
    FORMAT,
    NAMED,
    OWN_OPS,
    Argument,
    Contents,
    Items,
    Named,
    Program,
    Ref,
)
from abreast_engine.programs.recording import MAX_STEPS
from abreast_engine.programs.sizes import FUNCTIONS, Formula, Symbol
from abreast_engine.registry import ENTRIES

MAX_BYTES = 16 * 2**20
MAX_RANK = 32
MAX_FORMULA_TERMS = 256
_PLAIN_DTYPE = re.compile(r"bool|b?float\d\d|complex\d+|u?int(8|\d\d)|float8.*")
_DTYPES = {name for name in NAMED if _PLAIN_DTYPE.fullmatch(name)}


@functools.cache
def _allowed_names() -> frozenset[str]:
    return frozenset(str(op) for op, known in list(ENTRIES.items()) if known.allowed).union(OWN_OPS)


def load_program(data: bytes) -> Program:
    if len(data) > MAX_BYTES:
        raise ProgramError(f"the program has {len(data):,} bytes; the limit is {MAX_BYTES:,}")
    try:
        contents = msgspec.msgpack.decode(data, type=Contents)
    except (msgspec.DecodeError, RecursionError, UnicodeDecodeError) as error:
        raise ProgramError(f"the program is malformed: {error}") from None
    _Checker(contents).check()
    return Program(contents, data)


def _need(condition: object, problem: str) -> None:
    if not condition:
        raise ProgramError(f"the program {problem}")


class _Checker:
    def __init__(self, contents: Contents) -> None:
        self.contents = contents
        self.tensors = len(contents.inputs) + len(contents.weights)
        self.symbols = {size for spec in contents.inputs for size in spec.shape if isinstance(size, Symbol)}

    def check(self) -> None:
        contents = self.contents
        _need(contents.format == FORMAT, f"has format {contents.format}; this version reads {FORMAT}")
        _need(len(contents.nodes) <= MAX_STEPS, f"has more than {MAX_STEPS:,} ops")
        for dtype, shape in [(spec.dtype, spec.shape) for spec in (*contents.inputs, *contents.weights)]:  # type: ignore[attr-defined]
            _need(dtype in _DTYPES, f"names the unknown dtype {dtype[:40]!r}")
            _need(len(shape) <= MAX_RANK, f"has a tensor of more than {MAX_RANK} dims")
            _need(
                all(not isinstance(size, int) or 0 <= size < 2**40 for size in shape),
                "has a size out of range",
            )
            self.arguments(shape)
        for weight in contents.weights:
            _need(
                re.fullmatch("[0-9a-f]{64}", weight.digest), "names a weight by something other than a digest"
            )
        self.arguments(contents.guards)
        for node in contents.nodes:
            _need(node.op in _allowed_names(), f"uses {node.op[:80]!r}, which submitted programs may not use")
            _need(node.op != "expect" or len(node.args) == 1, "has a guard without one condition")
            if node.op.startswith("aten.grid_sampler"):  # with any other mode it writes no output
                modes = node.args[2:4]
                _need(
                    len(modes) == 2 and {*map(repr, modes)} <= {*"012"}, "samples a grid in an unknown mode"
                )
            self.arguments((*node.args, *node.kwargs.values()))
            self.define(node.result, node.op)
        self.arguments(contents.outputs)

    def arguments(self, arguments: tuple[Argument, ...], nested: bool = False) -> None:
        for argument in arguments:
            if isinstance(argument, Ref):
                _need(0 <= argument.index < self.tensors, "uses a tensor before it is made")
            elif isinstance(argument, Named):
                known = argument.name in _DTYPES or re.fullmatch(
                    "here|strided|.*_format|channels_last.*", argument.name
                )
                _need(known and argument.name in NAMED, f"names the unknown constant {argument.name[:40]!r}")
            elif isinstance(argument, Items):
                _need(not nested, "nests lists")
                self.arguments(argument.items, nested=True)
            elif isinstance(argument, Symbol | Formula):
                self.formula(argument)

    def formula(self, term: Symbol | Formula) -> None:
        terms: list[object] = [term]
        for each in terms:
            if isinstance(each, Formula):
                _need(each.function in FUNCTIONS, f"names the unknown function {each.function[:40]!r}")
                terms += each.args
                _need(len(terms) <= MAX_FORMULA_TERMS, f"has a size of more than {MAX_FORMULA_TERMS} terms")
            elif isinstance(each, Symbol):
                _need(each in self.symbols, "uses a size before it is known")

    def define(self, result: Argument, op: str, nested: bool = False) -> None:
        _need((op == "size_of") == isinstance(result, Symbol), "has a malformed result")
        if isinstance(result, Symbol):
            _need(result not in self.symbols, "defines a size twice")
            self.symbols.add(result)
        elif isinstance(result, Items) and not nested:
            for item in result.items:
                self.define(item, op, nested=True)
        elif result is not None:
            _need(result == Ref(self.tensors) and op != "expect", "has a malformed result")
            self.tensors += 1
