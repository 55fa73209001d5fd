import time

import numpy as np
import torch
from torch import nn

from abreast_server import Service

service = Service()

with torch.random.fork_rng():
    torch.manual_seed(1)
    model = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 3)).eval().requires_grad_(False)
    table = torch.randn(128, 4)


@service.function(example=torch.zeros(4))
def classify(x):
    """Three scores for four features."""
    return model(x).softmax(-1)


def letters(text):
    if not text:
        raise KeyError("no letters")
    return torch.tensor(list(text.encode()))


@service.function(example="hello", preprocess=letters)
def embed(ids):
    return model(table[ids]).mean(0)


@service.function(example=(torch.zeros(2, dtype=torch.int32), 1.0))
def look_up(ids, scale):
    return {"rows": table[ids] * scale, "count": ids.shape[0]}


@service.function(example=torch.ones(2))
def logarithm(x):
    return x.log()


@service.function(example={"a": torch.ones(2), "b": [torch.ones(1, 1)]})
def nested(pair):
    return pair["a"].sum() + pair["b"][0].sum(), pair["a"].bfloat16()


@service.function(example=np.ones(2), postprocess=lambda total: ["big" if total > 5 else "small", None])
def label(values):
    return torch.from_numpy(values).sum()


@service.function(example=b"ab", preprocess=lambda data: torch.tensor(list(data)))
def byte_sum(values):
    return values.sum()


def pause(seconds):
    print("pausing")
    time.sleep(seconds)
    return torch.tensor(seconds)


def read(name):
    with open(f"{__file__}.{name}" if name else __file__):
        return torch.zeros(1)


service.function(example=0.0, preprocess=pause, name="pause", tier="loop")(torch.neg)
service.function(example="", preprocess=read, name="read", tier="loop")(torch.neg)
