"""Batches functions written for one example."""

from abreast_engine.batching.vmap import vmap
from abreast_engine.planning.plan import Plan, plan
from abreast_engine.registry import register_rule

__all__ = ["Plan", "plan", "register_rule", "vmap"]
