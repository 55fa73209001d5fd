"""Ops and their schemas."""

from torch._ops import OpOverload, OpOverloadPacket

__all__ = ["Op", "OpPacket"]

Op = OpOverload
OpPacket = OpOverloadPacket
