"""A callable, run in this process."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

from abreast_engine.planning.plan import Plan


class LocalPlan:
    concurrency = 1

    def __init__(self, fn: Callable[..., Any], device: Any, tier: Any) -> None:
        self._plan = Plan(fn, device=device, tier=tier, follow_weights=False)

    def run(self, examples: Sequence[Any], stop: threading.Event) -> list[Any]:
        return self._plan.map(examples, return_exceptions=True)
