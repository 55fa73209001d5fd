"""Ops and their schemas."""

from typing import Any

from torch._ops import OpOverload, OpOverloadPacket

__all__ = ["Op", "OpPacket", "direct_call"]

Op = OpOverload
OpPacket = OpOverloadPacket


def direct_call(op: Any) -> Any:
    """The op without its Python wrapper, which costs as much as a small kernel."""
    return op._op if isinstance(op, Op) else op
