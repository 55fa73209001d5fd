"""A tensor or NumPy array as raw little-endian bytes."""

import contextlib
import gc
import math
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    import torch

MAX_RANK = 32

_NUMPY_DTYPES = {
    name: np.dtype(name)
    for names in (
        ("bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64"),
        ("float16", "float32", "float64", "complex64", "complex128"),
    )
    for name in names
}
_NUMPY_NAMES = {dtype: name for name, dtype in _NUMPY_DTYPES.items()}
_ITEM_BYTES = {
    **{name: dtype.itemsize for name, dtype in _NUMPY_DTYPES.items()},
    **{f"float8_{form}": 1 for form in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")},
    "bfloat16": 2,
    "complex32": 4,
}
_NUMPY_KINDS = (np.ndarray, np.generic)
_pausing = threading.RLock()


def is_tensor(value: object) -> bool:
    # A process that has not imported torch holds no tensor.
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_array(value: object) -> bool:
    """Whether this is a tensor, or a NumPy array or scalar of numbers that has no mask."""
    if isinstance(value, _NUMPY_KINDS):
        return value.dtype.kind in "biufc" and not hasattr(value, "mask")
    return is_tensor(value)


def dtype_name(value: Any) -> str:
    name = _NUMPY_NAMES.get(value.dtype) or getattr(value.dtype, "name", None) or str(value.dtype)[6:]
    if name not in _ITEM_BYTES:
        raise TypeError(f"an array of dtype {value.dtype} cannot be sent")
    return name


class Array(msgspec.Struct, gc=False):
    dtype: str
    shape: Annotated[tuple[Annotated[int, msgspec.Meta(ge=0)], ...], msgspec.Meta(max_length=MAX_RANK)]
    data: memoryview

    def __post_init__(self) -> None:
        if self.dtype not in _ITEM_BYTES:
            raise ValueError(f"unknown dtype {self.dtype[:40]!r}")
        if len(self.data) != math.prod(self.shape) * _ITEM_BYTES[self.dtype]:
            raise ValueError(f"{len(self.data)} bytes do not make a {self.dtype} array of shape {self.shape}")

    @classmethod
    def of(cls, value: Any) -> "Array":
        """Shares the value's memory where that is contiguous and on the CPU."""
        name = dtype_name(value)
        if is_tensor(value):
            dense = value.detach().cpu().resolve_conj().resolve_neg().contiguous()
            raw = dense.as_strided((dense.numel(),), (1,)).view(sys.modules["torch"].uint8).numpy()
        else:
            raw = np.ascontiguousarray(value, _NUMPY_DTYPES[name]).reshape(-1).view(np.uint8)
        return cls(name, tuple(value.shape), raw.data)

    @classmethod
    def stack(cls, values: Sequence[Any]) -> "Array":
        """Values of one dtype and shape, along a new first dim."""
        if is_tensor(values[0]):
            return cls.of(sys.modules["torch"].stack(values))
        return cls.of(np.array(values))

    @classmethod
    def concatenate(cls, arrays: Sequence["Array"]) -> "Array":
        shape = (sum(array.shape[0] for array in arrays), *arrays[0].shape[1:])
        return cls(arrays[0].dtype, shape, memoryview(b"".join(array.data for array in arrays)))

    def __getitem__(self, rows: slice) -> "Array":
        start, stop, _ = rows.indices(self.shape[0])
        row_bytes = len(self.data) // self.shape[0]
        data = self.data[start * row_bytes : stop * row_bytes]
        return Array(self.dtype, (stop - start, *self.shape[1:]), data)

    def tensor(self) -> "torch.Tensor":
        """A copy, since received bytes are neither aligned nor writable."""
        import torch

        raw = torch.empty(len(self.data), dtype=torch.uint8)
        raw.numpy()[:] = np.frombuffer(self.data, np.uint8)
        return raw.view(getattr(torch, self.dtype)).reshape(self.shape)

    def numpy(self) -> NDArray[Any]:
        """Possibly a view of the bytes. Dtypes that NumPy lacks are widened, which is exact."""
        if self.dtype in _NUMPY_DTYPES:
            return np.frombuffer(self.data, _NUMPY_DTYPES[self.dtype]).reshape(self.shape)
        if self.dtype == "bfloat16":
            high_bits = np.frombuffer(self.data, np.uint16).astype(np.uint32) << 16
            return high_bits.view(np.float32).reshape(self.shape)
        import torch

        return self.tensor().to(torch.complex64 if self.dtype == "complex32" else torch.float32).numpy()


def as_tensors(column: Array) -> Sequence[Any]:
    """One tensor per row. Each owns its memory: a view would keep its batch-mates' data."""
    import torch

    rows: Sequence[Any] = torch.ops.aten.unbind_copy.int(column.tensor())
    return rows


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """For making thousands of tensors: they hold no cycles, and the search for some doubles their cost."""
    with _pausing:
        if running := gc.isenabled():  # else whoever stopped it starts it again
            gc.disable()
        try:
            yield
        finally:
            if running:
                gc.enable()


def as_ndarrays(column: Array) -> Sequence[Any]:
    """One NumPy array per row, each owning its memory."""
    return list(map(np.array, column.numpy()))
