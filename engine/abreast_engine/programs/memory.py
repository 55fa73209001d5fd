"""Turns writes into new values, so that a graph has no op that changes a tensor.

The traced code goes on seeing tensors that alias each other. Behind each is a cell that holds its value now.
A write is carried up the chain of views to the tensor that owns the memory, and its other views are taken
again when they are next read.
"""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from abreast_engine.batching.op_facts import facts_of, functional_twin, tensors_in
from abreast_engine.errors import CaptureError, ImpureError, user_line
from abreast_engine.programs.graph import map_leaves
from abreast_engine.torch_private.dispatch import is_fake, schema, storage_address
from abreast_engine.torch_private.ops import Op
from abreast_engine.torch_private.tracing import NeedsShape

aten = torch.ops.aten

RESHAPES = {
    aten.reshape.default, aten.view.default, aten._unsafe_view.default, aten.alias.default,
    aten.detach.default, aten.unsqueeze.default, aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims,
    aten.contiguous.default,
}  # fmt: skip
_SCATTERS = {aten.select.int: aten.select_scatter.default, aten.slice.Tensor: aten.slice_scatter.default}
_REARRANGEMENTS = {  # each element of the view is a different element of its base
    aten.t.default, aten.transpose.int, aten.permute.default, aten.diagonal.default, aten.unbind.int,
    aten.split.Tensor, aten.split_with_sizes.default, aten.unsafe_split.Tensor,
}  # fmt: skip
_UNINITIALISED = (aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided)
_RAW_STORAGE = (aten.as_strided, aten.as_strided_, aten.as_strided_scatter, aten.set_, aten.resize_)


class Ops(Protocol):
    def record(self, op: Op, args: Any, kwargs: dict[str, Any]) -> Any: ...
    def infer(self, op: Op, args: Any, kwargs: dict[str, Any]) -> Any: ...
    def append(self, op: Op, args: Any, kwargs: dict[str, Any], out: Any) -> None: ...
    def fake_of(self, item: Any) -> Any: ...


@dataclass(frozen=True)
class _View:
    op: Op
    args: tuple[Any, ...]  # after the base
    kwargs: dict[str, Any]
    output: int
    shape: Any


@dataclass(eq=False)
class _Cell:
    value: Tensor
    base: "_Cell | None" = None
    view: _View | None = None
    writes: int = 0  # that `value` reflects, counted on the owner
    siblings: Sequence["_Cell"] = ()  # the pieces of one split, which do not overlap

    @property
    def owner(self) -> "_Cell":
        return self.base.owner if self.base else self


def _with_defaults(op: Op, args: Any) -> Any:
    """An in-place op may have defaults that its twin lacks."""
    return (*args, *(each.default_value for each in schema(op).arguments[len(args) :] if not each.kwarg_only))


def _is_reshape(view: Tensor, base: Tensor) -> bool:
    same_elements = view.numel() == base.numel() and view.storage_offset() == base.storage_offset()
    return bool(same_elements and view.is_contiguous() and base.is_contiguous())


def _moves_nothing(x: Tensor, shape: Any, strides: Any, offset: Any = None) -> bool:
    """The stride of a dim of size 1 only marks a layout."""
    alike = offset is None and list(shape) == list(x.shape)
    return alike and all(
        new == old or size == 1 for size, new, old in zip(shape, strides, x.stride(), strict=True)
    )


class Memory:
    def __init__(self, ops: Ops) -> None:
        self._ops = ops
        self._cells: dict[int, tuple[Tensor, _Cell]] = {}

    def read(self, item: Any) -> Any:
        return self._current(self._cell(item)) if isinstance(item, Tensor) else item

    def was_written(self, tensor: Tensor) -> bool:
        return self._cell(tensor).writes > 0

    def apply(self, op: Op, args: Any, kwargs: dict[str, Any]) -> Any:
        if op is aten.as_strided.default and _is_reshape(self._ops.infer(op, args, kwargs), args[0]):
            op, args, kwargs = aten.view.default, args[:2], {}  # autograd does this after a write to a view
        if op is aten.as_strided_.default and is_fake(args[0]) and _moves_nothing(*args):
            return self._ops.infer(op, args, kwargs)  # global pooling does this to a channels-last image
        if op.overloadpacket in _RAW_STORAGE:
            raise CaptureError(f"it reads or resizes raw storage ({op}) at {user_line()}")
        if targets := facts_of(op).targets(args, kwargs):
            return self._write(op, args, kwargs, targets)
        if op is aten.lift_fresh.default:  # `torch.tensor(data)`, which the code may go on to change
            op = aten.clone.default
        if op.overloadpacket in _UNINITIALISED:
            seen = self._ops.infer(op, args, kwargs)
            self._cells[id(seen)] = seen, _Cell(self._filled(seen, 0))
            return seen
        now, keywords = self._read_all(args, kwargs)
        operands = tensors_in([args, list(kwargs.values())])
        if op in RESHAPES:
            seen = values = self._ops.infer(op, args, kwargs)
            if now[0] is args[0]:
                self._ops.append(aten.reshape.default, (now[0], list(seen.shape)), {}, seen)
            else:
                values = self._reshaped(now[0], seen.shape)
        else:
            seen = values = self._ops.record(op, now, keywords)
            if any(self.read(tensor) is not tensor for tensor in operands):
                with contextlib.suppress(NeedsShape):  # such an op's output is new memory in any case
                    seen = self._ops.infer(op, args, kwargs)  # what aliases what depends on the true strides
        siblings: list[_Cell] = []
        for index, (tensor, value) in enumerate(zip(tensors_in(seen), tensors_in(values), strict=True)):
            cell = _Cell(value)
            if operands and storage_address(tensor) == storage_address(self._ops.fake_of(operands[0])):
                base = self._cell(operands[0])
                cell = _Cell(value, base, _View(op, args[1:], kwargs, index, tensor.shape), base.owner.writes)
                cell.siblings = siblings
                siblings.append(cell)
            self._cells.setdefault(id(tensor), (tensor, cell))
        return seen

    def _write(self, op: Op, args: Any, kwargs: dict[str, Any], targets: list[Tensor]) -> Any:
        facts, target = facts_of(op), targets[0]
        cell = self._cell(target)
        if not is_fake(cell.owner.value):
            raise ImpureError(f"it writes to a tensor from outside at {user_line()}")
        now, keywords = self._read_all(args, {k: v for k, v in kwargs.items() if k not in facts.outs})
        twin = aten.normal_functional.default if op is aten.normal_.default else functional_twin(op)
        if twin is None or len(targets) > 1:
            raise CaptureError(f"{op} at {user_line()} changes a tensor in a way that cannot be recorded")
        if facts.reshapes_self:
            cell.value = self._call(aten.alias.default, now[0])  # `target` itself is about to change shape
            view = _View(twin, args[1:], kwargs, 0, self._ops.infer(op, args, kwargs).shape)
            self._cells[id(target)] = (
                target,
                _Cell(self._take(view, cell.value), cell, view, cell.owner.writes),
            )
            return target
        self._ops.infer(op, args, kwargs)  # raises what the op would
        if op in (aten.zero_.default, aten.fill_.Scalar):
            value = self._filled(target, (*now, 0)[1])
        elif op in (aten.copy_.default, aten.fill_.Tensor):
            value = self._call(aten.expand.default, now[1], target.shape)
        else:
            value = self._ops.record(twin, _with_defaults(op, now), keywords)
        if value.dtype != target.dtype:
            value = self._ops.record(aten._to_copy.default, (value,), {"dtype": target.dtype})
        self._store(cell, value)
        return target

    def _store(self, cell: _Cell, value: Tensor) -> None:
        if cell.base is None or cell.view is None:
            cell.value, cell.writes = value, cell.writes + 1
            return
        base, view = self._current(cell.base), cell.view
        if view.op in RESHAPES:
            whole = self._reshaped(value, base.shape)
        elif view.op in _SCATTERS:
            whole = self._ops.record(_SCATTERS[view.op], (base, value, *view.args), view.kwargs)
        elif view.op in _REARRANGEMENTS:
            numbers = self._ops.record(aten.arange.default, (base.numel(),), {"device": base.device})
            places = self._take(view, self._reshaped(numbers, base.shape))
            flat = self._call(aten.index_put.default, self._reshaped(base, [base.numel()]), [places], value)
            whole = self._reshaped(flat, base.shape)
        else:
            raise CaptureError(f"it writes through {view.op} at {user_line()}")
        untouched = [sibling for sibling in cell.siblings if sibling.writes == cell.owner.writes]
        self._store(cell.base, whole)
        cell.value = value
        for current in (cell, *untouched):
            current.writes = cell.owner.writes

    def _current(self, cell: _Cell) -> Tensor:
        if cell.base is not None and cell.view is not None and cell.writes != cell.owner.writes:
            cell.value, cell.writes = self._take(cell.view, self._current(cell.base)), cell.owner.writes
        return cell.value

    def _take(self, view: _View, base: Tensor) -> Tensor:
        if view.op in RESHAPES:
            return self._reshaped(base, view.shape)
        return tensors_in(self._ops.record(view.op, (base, *view.args), view.kwargs))[view.output]

    def _cell(self, tensor: Tensor) -> _Cell:
        if id(tensor) not in self._cells:
            self._cells[id(tensor)] = tensor, _Cell(tensor)
        return self._cells[id(tensor)][1]

    def _read_all(self, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        return map_leaves(self.read, args), {name: map_leaves(self.read, arg) for name, arg in kwargs.items()}

    def _reshaped(self, value: Tensor, shape: Any) -> Tensor:
        """Unlike `view`, this holds whatever strides the value has when the graph runs."""
        return self._call(aten.reshape.default, value, list(shape))

    def _filled(self, like: Tensor, number: Any) -> Tensor:
        options = {"dtype": like.dtype, "device": like.device}
        filled: Tensor = self._ops.record(aten.full.default, (list(like.shape), number), options)
        return filled

    def _call(self, op: Op, *args: Any) -> Tensor:
        result: Tensor = self._ops.record(op, args, {})
        return result
