"""Serve functions written for one example; callers' requests run together as batches."""

from abreast_server.service import Service

__all__ = ["Service"]
