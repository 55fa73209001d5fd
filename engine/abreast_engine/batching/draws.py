from typing import Any
from abreast_engine.batching.loop import loop


def draws_now(facts: Any, args: Any, kwargs: Any) -> bool:
    return all(
        facts.argument(n, args, kwargs, 1) not in (0, False)
        for n in ("dropout_p", "dropout", "train", "training")
    )


def serve_draw(level: Any, facts: Any, args: Any, kwargs: Any) -> Any:
    return loop(level, facts, args, kwargs)
