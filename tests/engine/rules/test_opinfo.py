"""A seeded sample of the OpInfo comparison. `make opinfo` runs all of it."""

import random

import pytest
import torch
from tests.engine.rules.opinfo import CHECKS, Verdict, judge
from tests.engine.rules.opinfo_samples import ENTRIES

# These loop or split, for the reasons in docs/ops.md.
FALLBACKS = {
    "cov",
    "nn.functional.linear_cross_entropy.chunked",
    "nn.functional.linear_cross_entropy.chunked_none",
}
GRADIENT_FALLBACKS = {
    "__getitem__",
    "index_fill",
    "index_put",
    "nn.functional.embedding",
    "nn.functional.embedding_bag",
    "nn.functional.one_hot",
}


@pytest.fixture(autouse=True)
def one_thread():
    """With repeated indices, which write wins depends on the threads."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.mark.parametrize("check", CHECKS)
def test_agrees_with_the_loop(check):
    every = check in ("results", "in-place", "errors")
    names = list(ENTRIES) if every else random.Random(check).sample(list(ENTRIES), 160)
    may_fall_back = FALLBACKS | (GRADIENT_FALLBACKS if check in ("gradients", "backward") else set())
    verdicts = {name: judge(name, check, limit=8) for name in names}
    allowed = {name: Verdict.FALLBACK if name in may_fall_back else Verdict.RULES for name in names}
    assert {name: found for name, found in verdicts.items() if found[0] > allowed[name]} == {}
    assert sum(verdict == Verdict.RULES for verdict, _ in verdicts.values()) > 80
