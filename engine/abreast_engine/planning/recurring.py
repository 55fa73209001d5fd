"""A recurrent network on packed examples: one step for each position of the longest, for all at once."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from abreast_engine.planning.segments import Layout, Segments
from abreast_engine.planning.staging import ragged_dim
from abreast_engine.programs.graph import Step
from abreast_engine.programs.recurrent import RECURRENT, on_interleaved

_FEWEST_TIMES_FEWER_STEPS = 3  # torch has faster steps for sequences of one length


def saves_steps(segments: Segments) -> bool:
    lengths = [length for _, length in segments.groups]
    return sum(lengths) >= _FEWEST_TIMES_FEWER_STEPS * max(lengths)


def recurring(step: Step) -> Callable[..., list[Tensor]] | None:
    if step.op is not RECURRENT:
        return None
    source, firsts, weights = step.args[:3]
    if ragged_dim(source) != 0 or source.shape[1] != 1 or any(x.constant is None for x in weights):
        return None

    def kernel(layout: Layout, x: Tensor, states: list[Tensor], *rest: Any) -> list[Tensor]:
        segments = layout[source.shape[0]]
        lengths = segments.lengths
        order = np.argsort(-lengths, kind="stable")
        ranks = np.argsort(order)
        counts = len(lengths) - np.cumsum(np.bincount(lengths))[:-1]  # of the examples that reach each step
        times = np.arange(segments.total) - np.repeat(segments.starts, lengths)
        places = segments.tensor((np.cumsum(counts) - counts)[times] + np.repeat(ranks, lengths))
        states = [  # [S, 1, H] or [B, S, 1, H] -> [S, B, H]
            state.repeat(1, len(order), 1)
            if first.constant is not None
            else state[:, :, 0].transpose(0, 1).index_select(1, segments.tensor(order))
            for state, first in zip(states, firsts, strict=True)
        ]
        steps = torch.empty_like(x[:, 0]).index_copy_(0, places, x[:, 0])
        out, *lasts = on_interleaved(steps, torch.from_numpy(counts), states, *rest)
        lasts = [last.transpose(0, 1).index_select(0, segments.tensor(ranks)) for last in lasts]
        return [each.unsqueeze(-2) for each in (out.index_select(0, places), *lasts)]

    return kernel
