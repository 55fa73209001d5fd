"""The tensor that a function sees under vmap: one example on the outside, the whole batch inside."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeGuard

import torch
from torch import Tensor

from abreast_engine.batching.level import STALE, Level, Rows, explained
from abreast_engine.errors import VmapError
from abreast_engine.torch_private import dispatch
from abreast_engine.torch_private.dispatch import in_function_mode, make_wrapper
from abreast_engine.torch_private.nests import tree_leaves
from abreast_engine.torch_private.ops import Op
from abreast_engine.torch_private.transforms import without_transforms


class BatchedTensor(Tensor):
    """Has the shape and strides of one example. `value` may itself be batched, at a level further out."""

    value: Tensor
    bdim: int
    level: Level
    rows: Rows | None  # the examples in `value`, which falls behind the level's when that splits

    owner: "BatchedTensor | None" = None  # for a view, the tensor whose memory it shares
    viewed_at: Rows | None = None  # for a view, the level's examples when it last shared that memory
    views: "list[weakref.ref[BatchedTensor]] | None" = None
    before_write: Callable[[], None] | None = None  # set on the function's arguments
    held: Tensor | None = None  # what `value` repeats for each example; see outer_transforms.py

    __torch_function__ = dispatch.no_torch_function

    @classmethod
    def __torch_dispatch__(cls, op: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Reached only where no level's mode is active: after the vmap call, or on another thread."""
        levels = [leaf.level for leaf in tree_leaves((args, kwargs)) if type(leaf) is BatchedTensor]
        for level in levels:
            check_live(level, op)
        level = max(levels, key=lambda level: level.depth)
        return level.mode.__torch_dispatch__(op, types, args, kwargs)

    def tolist(self) -> Any:
        check_live(self.level, "tolist()")
        return Tensor.tolist(self)

    def numpy(self, *, force: bool = False) -> Any:
        check_live(self.level, "numpy()")
        return Tensor.numpy(self, force=force)

    def __repr__(self, *, tensor_contents: Any = None) -> Any:  # type: ignore[override]
        if self.level.live and in_function_mode():
            return Tensor.__repr__(self)  # type: ignore[no-untyped-call]
        state = "" if self.level.live else ", left over from a vmap call"
        return f"BatchedTensor(shape={tuple(self.shape)}, dtype={self.dtype}{state})"


def check_live(level: Level, what: object) -> None:
    if not level.live:
        cause = "it uses a batched tensor that escaped from a vmap call, or a run of one, that has ended"
        raise VmapError(explained(what, cause, "Return the tensor from the function instead of storing it"))


def is_batched(leaf: Any, level: Level) -> TypeGuard[BatchedTensor]:
    return type(leaf) is BatchedTensor and leaf.level is level


def wrap(value: Tensor, bdim: int, level: Level, offset: Any = None) -> BatchedTensor:
    shape, strides = list(value.shape), list(value.stride())
    del shape[bdim], strides[bdim]
    tensor: BatchedTensor = make_wrapper(
        BatchedTensor, shape, strides, offset, None, value.dtype, torch.strided, value.device
    )
    tensor.value, tensor.bdim, tensor.level, tensor.rows = value, bdim, level, level.rows
    if value.requires_grad:
        level.has_history = True
    return tensor


def wrap_fresh(value: Tensor, bdim: int, level: Level) -> BatchedTensor:
    """Wraps new memory. Each example gets a block to itself, so that its strides are as alone."""
    if bdim == 0 and value.is_contiguous():
        return wrap(value, 0, level)
    value = value.movedim(bdim, 0)
    order = _memory_order(value.stride())
    blocks = value.permute(order)
    if not blocks.is_contiguous():
        value = _unpermuted(blocks.contiguous(), order)
    return with_lazy_bits(wrap(value, 0, level))


def wrap_view(value: Tensor, bdim: int, base: BatchedTensor) -> BatchedTensor:
    level, bdim = base.level, bdim % value.dim()
    if base.is_inference() == torch.is_inference_mode_enabled():
        view = wrap(value, bdim, level, value.storage_offset())
    else:  # a view shares its base's version counter, or its lack of one
        with torch.inference_mode(base.is_inference()):
            view = wrap(value, bdim, level, value.storage_offset())
    view.owner = owner = owner_of(base)
    view.viewed_at = level.rows if base is owner else base.viewed_at
    if owner.views is None:
        owner.views = []
    owner.views.append(weakref.ref(view))
    return with_lazy_bits(view)


def with_lazy_bits(tensor: BatchedTensor) -> BatchedTensor:
    if tensor.value.is_conj() or tensor.value.is_neg():
        dispatch.copy_lazy_bits(tensor.value, tensor)
    return tensor


def broadcast(tensor: Tensor, level: Level) -> BatchedTensor:
    """A copy of `tensor` for each example."""
    order = _memory_order((0, *tensor.stride()))
    copies = tensor.expand(level.size, *tensor.shape).permute(order)
    return wrap(_unpermuted(copies.clone(memory_format=torch.contiguous_format), order), 0, level)


def hold(tensor: Tensor, level: Level, fresh: bool = False) -> BatchedTensor:
    """Wraps a tensor that all examples share. If nothing aliases it, a write gives each example a copy."""
    with level.outside():
        wrapper = with_lazy_bits(wrap(tensor.expand(level.size, *tensor.shape), 0, level))
    reference = weakref.ref(wrapper)

    def before_write() -> None:
        target = reference()
        if not fresh or target is None or target.views:
            level.run_alone("an in-place op", "it writes to a tensor of torch.func")
        with level.outside():
            target.value, target.held, target.before_write = broadcast(tensor, level).value, None, None

    wrapper.held, wrapper.before_write = tensor, before_write
    return wrapper


def owner_of(tensor: BatchedTensor) -> BatchedTensor:
    return tensor if tensor.owner is None else tensor.owner


def value_of(tensor: BatchedTensor) -> Tensor:
    """The batch inside `tensor`, less the examples that have left its level since it was last used."""
    level = tensor.level
    if tensor.rows is not level.rows:
        if tensor.rows is STALE:
            level.index_by_value()
        positions, inference = level.positions_in(tensor.rows), tensor.is_inference()
        if inference == torch.is_inference_mode_enabled():
            tensor.value = take_rows(tensor.value, tensor.bdim, positions)
        else:
            with torch.inference_mode(inference):
                tensor.value = take_rows(tensor.value, tensor.bdim, positions)
        tensor.bdim, tensor.rows = 0, level.rows
    return tensor.value


def take_rows(value: Tensor, bdim: int, positions: Tensor) -> Tensor:
    """A copy of some examples, along dim 0, each laid out as before."""
    if value.is_conj():
        return take_rows(value.conj(), bdim, positions).conj()
    positions = positions.to(value.device)
    if bdim == 0 and value.is_contiguous():
        return value.index_select(0, positions)
    value = value.movedim(bdim, 0)
    order = _memory_order(value.stride())
    return _unpermuted(value.permute(order).index_select(0, positions), order)


def _memory_order(strides: Sequence[int]) -> list[int]:
    """Dim 0, then the others from the outermost in memory."""
    return [0, *sorted(range(1, len(strides)), key=lambda dim: -strides[dim])]


def _unpermuted(value: Tensor, order: list[int]) -> Tensor:
    return value if order == sorted(order) else value.permute([order.index(dim) for dim in range(len(order))])


def innermost(tensor: Tensor) -> Tensor:
    while type(tensor := without_transforms(tensor)) is BatchedTensor:
        tensor = tensor.value
    return tensor


def memory_of(tensor: Tensor) -> int:
    """A number that tensors have in common if they share memory."""
    tensor = without_transforms(tensor)
    if type(tensor) is BatchedTensor:
        return id(owner_of(tensor))
    return dispatch.storage_address(tensor) if dispatch.has_storage(tensor) else id(tensor)
