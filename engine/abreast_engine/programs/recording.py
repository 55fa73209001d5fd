"""Records the ops that code runs on fake tensors as a graph."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from abreast_engine.errors import CaptureError, ImpureError, user_line
from abreast_engine.programs.decompositions import decomposition_of
from abreast_engine.programs.graph import Graph, Here, Step, Value, map_leaves
from abreast_engine.programs.memory import Memory
from abreast_engine.programs.sizes import Symbol
from abreast_engine.torch_private.decompositions import parameters
from abreast_engine.torch_private.dispatch import DispatchMode, is_fake
from abreast_engine.torch_private.ops import Op
from abreast_engine.torch_private.tracing import SYMBOLIC, FakeWorld, tracing_with

aten = torch.ops.aten

MAX_STEPS = 50_000
# Questions about a tensor, not computations on it.
QUERIES = {
    torch.ops.prim.device.default, torch.ops.prim.layout.default, aten.sym_size.int, aten.sym_numel.default,
    aten.sym_stride.int, aten.sym_storage_offset.default, aten.is_same_size.default, aten.size.default,
}  # fmt: skip
# Kernels whose callers in torch make their inputs contiguous first.
_TRUST_STRIDES = (
    "aten::native_group_norm", "aten::mkldnn_", "aten::_pdist", "aten::_scaled_dot_product", "aten::_thnn",
    "aten::_weight_norm", "aten::_embedding_bag", "aten::view_as_complex", "aten::view.dtype",
)  # fmt: skip


class Recorder(DispatchMode):
    """Real tensors that the code uses become constants."""

    def __init__(self) -> None:
        self.world = FakeWorld()
        self.memory = Memory(self)
        self.inputs: list[Value] = []
        self.steps: list[Step] = []
        self.line: str | None = None  # set while replaying a graph, whose steps know their lines
        self._values: dict[int, tuple[torch.Tensor, torch.Tensor, Value]] = {}  # by id: tensor, fake, value
        self._symbol_numbers = itertools.count()

    def new_symbol(self) -> Symbol:
        return Symbol(next(self._symbol_numbers))

    def new_input(self, shape: Sequence[Any], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        fake = self.world.tensor(shape, dtype, device)
        self.inputs.append(self.define(fake))
        return fake

    def define(self, fake: torch.Tensor) -> Value:
        value = Value(fake.dtype, tuple(fake.shape))
        self._values[id(fake)] = fake, fake, value
        return value

    def value_of(self, tensor: torch.Tensor) -> Value:
        return self._entry(tensor)[2]

    def fake_of(self, item: Any) -> Any:
        return self._entry(item)[1] if isinstance(item, torch.Tensor) and not is_fake(item) else item

    def constant_for(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op in QUERIES:
            return op(*args, **kwargs)
        if decomposition := decomposition_of(op):
            with tracing_with(self):
                out = decomposition(*args, **kwargs)
            if out is not NotImplemented:
                return out
        return self.memory.apply(op, args, kwargs)

    def record(self, op: Op, args: Any, kwargs: dict[str, Any]) -> Any:
        if op.name().startswith(_TRUST_STRIDES) or op.namespace != "aten":
            args = map_leaves(self._dense, args)
        out = self.infer(op, args, kwargs)
        self.append(op, args, kwargs, out)
        return out

    def infer(self, op: Op, args: Any, kwargs: dict[str, Any]) -> Any:
        """The op's result, unrecorded."""
        fake_kwargs = {name: map_leaves(self.fake_of, arg) for name, arg in kwargs.items()}
        return self.world.run(op, map_leaves(self.fake_of, args), fake_kwargs)

    def append(self, op: Op, args: Any, kwargs: dict[str, Any], out: Any) -> None:
        if len(self.steps) >= MAX_STEPS:
            raise CaptureError(f"it runs more than {MAX_STEPS:,} ops")
        step = Step(op, args, kwargs, None, self.line or user_line()).mapped(self.argument)
        if not step.inputs and isinstance(out, torch.Tensor) and "dtype" in parameters(op).names:
            step.kwargs |= {
                "dtype": out.dtype,
                "device": Here,
            }  # the defaults may differ where it is replayed
        step.kwargs.pop("pin_memory", None)
        step.result = map_leaves(self._result, list(out) if isinstance(out, tuple) else out)
        self.steps.append(step)

    def graph(self, outputs: Sequence[torch.Tensor]) -> Graph:
        """Ends the recording: torch's symbolic numbers become terms."""
        values = [self.value_of(self.memory.read(output)) for output in outputs]
        steps = [step.mapped(self._term) for step in self.steps]
        for value in (*self.inputs, *(value for step in steps for value in step.outputs)):
            value.shape = map_leaves(self._term, value.shape)
        return Graph(self.inputs, steps, values, self.world.assumptions())

    def _dense(self, item: Any) -> Any:
        """When the graph runs, strides may differ from the traced ones."""
        if not isinstance(item, torch.Tensor):
            return item
        dense = self.world.tensor(item.shape, item.dtype, item.device)
        self.append(aten.contiguous.default, (item,), {}, dense)
        return dense

    def _term(self, item: Any) -> Any:
        return self.world.term(item) if isinstance(item, SYMBOLIC) else item

    def _entry(self, tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, Value]:
        if id(tensor) not in self._values:
            if is_fake(tensor):
                raise CaptureError(f"a tensor at {user_line()} was made in a way that cannot be traced")
            plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
            if not plain or tensor.is_quantized or tensor.is_nested:
                raise CaptureError(f"it uses a sparse, quantized or subclassed tensor at {user_line()}")
            constant = Value.of(self.constant_for(tensor).detach())
            self._values[id(tensor)] = tensor, self.world.like(tensor), constant
        return self._values[id(tensor)]

    def argument(self, item: Any) -> Any:
        if isinstance(item, torch.Tensor):
            return self.value_of(item)
        if isinstance(item, torch.Generator):
            raise ImpureError(f"it draws from a generator of its own at {user_line()}")
        return Here if isinstance(item, torch.device) else item

    def _result(self, item: Any) -> Value | None:
        if isinstance(item, torch.Tensor):
            if item.layout is not torch.strided:
                raise CaptureError(f"it makes a sparse tensor at {user_line()}")
            # An op may hand back its argument itself, which keeps the name that it has.
            return Value(item.dtype, tuple(item.shape)) if id(item) in self._values else self.define(item)
        return None
