"""Moves a batch's tensors between the host and a GPU in one transfer each way, through pinned memory."""

from collections.abc import Sequence

import torch
from torch import Tensor

_ALIGNMENT = 256


class Staging:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._host = torch.empty(0, dtype=torch.uint8)

    def upload(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Those that are not on the host are moved by themselves."""
        on_host = [x for x in tensors if x.is_cpu]
        buffer = self._host_buffer(_bytes_for(on_host))
        for place, x in zip(_places(buffer, on_host), on_host, strict=True):
            place.copy_(x)
        moved = iter(_places(buffer.to(self.device, copy=True), on_host))
        return [next(moved) if x.is_cpu else x.to(self.device) for x in tensors]

    def download(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        gathered = torch.empty(_bytes_for(tensors), dtype=torch.uint8, device=self.device)
        for place, x in zip(_places(gathered, tensors), tensors, strict=True):
            place.copy_(x)
        # The pinned buffer is reused by the next batch.
        return _places(self._host_buffer(len(gathered)).copy_(gathered).clone(), tensors)

    def _host_buffer(self, size: int) -> Tensor:
        if len(self._host) < size:
            self._host = torch.empty(2 * size, dtype=torch.uint8, pin_memory=self.device.type == "cuda")
        return self._host[:size]


def _padded(tensor: Tensor) -> int:
    return -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT


def _bytes_for(tensors: Sequence[Tensor]) -> int:
    return sum(map(_padded, tensors))


def _places(buffer: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
    pieces = buffer.split_with_sizes([_padded(x) for x in tensors])
    return [piece[: x.nbytes].view(x.dtype).view(x.shape) for piece, x in zip(pieces, tensors, strict=True)]
