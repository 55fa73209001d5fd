"""Functions on whole numbers, whose results a test can work out exactly and cheaply."""

import torch

from abreast_server import Service

service = Service()
squares = torch.arange(1000) ** 2


@service.function(example=torch.zeros(3, dtype=torch.int64))
def affine(x):
    return 3 * x + 1


@service.function(example=(torch.tensor(0), torch.tensor(0)))
def look_up(index, tag):
    return squares[index] + tag


weight = torch.ones(3, 3)


@service.function(example=torch.zeros(3))
def product(x):
    return x @ weight


@service.function(example=1.0)
def set_weight(value):
    return weight.fill_(value).sum()


@service.function(example="12", preprocess=lambda text: torch.tensor(int(text)), postprocess=lambda n: f"{n}")
def negate(n):
    return -n
