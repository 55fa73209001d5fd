"""Dispatch modes, dispatch keys and wrapper tensors."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._library.custom_ops import CustomOpDef
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode

from abreast_engine.torch_private.ops import Op

Function = TypeVar("Function", bound=Callable[..., Any])

_C: Any = torch._C
_Key = _C.DispatchKey

READ_SCALAR: Op = torch.ops.aten._local_scalar_dense.default
UNPACK_SEQUENCE: Any = torch._pad_packed_sequence

# Entering a mode with `with` also flips process-wide flags, which other threads would see.
push_mode: Callable[[TorchDispatchMode], None] = _C._push_on_torch_dispatch_stack
make_wrapper: Callable[..., Any] = Tensor._make_wrapper_subclass
no_torch_function: Any = _C._disabled_torch_function_impl
below_autograd: Callable[[], contextlib.AbstractContextManager[None]] = _C._AutoDispatchBelowADInplaceOrView
storage_address: Callable[[Tensor], int] = _C._storage_address
in_function_mode: Callable[[], bool] = _C._is_torch_function_mode_enabled
has_storage: Callable[[Tensor], bool] = _C._has_storage

_AUTOCAST = _C.DispatchKeySet(_Key.AutocastCPU).add(_Key.AutocastCUDA)


class DispatchMode(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # else torch wraps every call of the handler, at 2 µs an op; see never_compiled


def never_compiled(fn: Function) -> Function:
    """Keeps torch.compile out of `fn` and of all that it calls, at no cost per call."""
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(fn.__code__, frames._FrameExecStrategy(skip, skip))
    return fn


def pop_mode() -> TorchDispatchMode:
    mode: TorchDispatchMode = _C._pop_torch_dispatch_stack(None)
    return mode


def top_mode() -> Any:
    count = _C._len_torch_dispatch_stack()
    return _C._get_dispatch_stack_at(count - 1) if count else None


@contextlib.contextmanager
def interception_off() -> Iterator[None]:
    """No mode or function transform sees the ops in this block. Tensor subclasses still do."""
    modes = [pop_mode() for _ in range(_C._len_torch_dispatch_stack())]
    try:
        with _C.DisableTorchFunction(), _C._DisableFuncTorch():
            yield
    finally:
        for mode in reversed(modes):
            push_mode(mode)


def current_keys() -> Callable[[], contextlib.AbstractContextManager[None]]:
    """A way back to this thread's dispatch keys, less autocast: an op is cast before it is batched."""
    include, exclude = _C._dispatch_tls_local_include_set(), _C._dispatch_tls_local_exclude_set()
    return functools.partial(_C._ForceDispatchKeyGuard, include, exclude | _AUTOCAST)


def called_by_dispatcher() -> bool:
    """False in a handler that autograd calls directly, to make a shallow copy of a tensor that it saves."""
    return bool(_C._dispatch_tls_is_dispatch_key_excluded(_Key.PythonTLSSnapshot))


def is_composite(op: Op) -> bool:
    return bool(_C._dispatch_has_kernel(op.name()) and op._can_decompose())


def decomposition(op: Op, symbolic: bool) -> Callable[..., Any]:
    """A composite op's parts. Python's versions suit symbolic sizes, but may not alias as the op does."""
    if symbolic or not _C._dispatch_has_kernel_for_dispatch_key(op.name(), _Key.CompositeImplicitAutograd):
        return op.decompose
    return functools.partial(op._op_dk, _Key.CompositeImplicitAutograd)


def op_of(definition: Any) -> Any:
    """The op behind the result of `torch.library.custom_op`. Anything else is returned as it is."""
    return definition._opoverload if isinstance(definition, CustomOpDef) else definition


def schema(op: Op) -> torch.FunctionSchema:
    return op._schema


def is_fake(tensor: Tensor) -> bool:
    return isinstance(tensor, FakeTensor)


def copy_lazy_bits(source: Tensor, wrapper: Tensor) -> None:
    _C._set_conj(wrapper, source.is_conj())
    _C._set_neg(wrapper, source.is_neg())


def copy_metadata(source: Tensor, wrapper: Tensor) -> None:
    """Gives `wrapper` the shape, strides and dtype of `source`, and leaves its identity and history."""
    with _C.DisableTorchFunction(), _C._DisableTorchDispatch():
        _C.TensorBase.data.__set__(wrapper, source)


def read_wrapper_memory(error: Exception) -> bool:
    """Whether compiled code failed because it looked for data in a wrapper, which has none."""
    return isinstance(error, RuntimeError) and "but its data is not allocated yet" in str(error)
