"""The everyday functions, and more that only the tests of interfaces need."""

from typing import Any, NamedTuple

import numpy as np
import torch
from pydantic import BaseModel, Field
from tests.server.apps.everyday import embed, letters, service


class Weighting(BaseModel):
    scale: float = Field(default=1, gt=0)


class Query(BaseModel):
    text: str
    weighting: Weighting = Weighting()


class Answer(BaseModel):
    best: int
    log_score: float


def prepare(query: Query):
    return letters(query.text), query.weighting.scale


def answer(scores):
    return Answer(best=int(scores.argmax()), log_score=float(scores.min().log()))


@service.function(example={"text": "it's $(here) `too`"}, preprocess=prepare, postprocess=answer, tier="vmap")
def rank(ids, scale):
    return embed(ids) * scale


@service.function(example=torch.zeros(40, 40), tier="vmap")
def positives(image):
    return image[image > 0]


class Span(NamedTuple):
    low: torch.Tensor
    high: torch.Tensor


class Report(BaseModel):
    label: str
    details: dict[str, Any]


def report(value):
    return {"model": Report(label="log", details={"values": [float(value)]}), "sign": SIGNS[int(value > 0)]}


SIGNS = np.array(["-", "+"])


@service.function(example=Span(torch.tensor(0.0), torch.tensor(2.0)), postprocess=report, tier="loop")
def log_width(span):
    return (span.high - span.low).log()


@service.function(example=torch.tensor([1 + 2j]), tier="loop")
def rotate(z):
    return z * 1j


@service.function(example="a b", preprocess=lambda text: len(next(iter(text.split()))), tier="loop")
def first_length(length):
    return length


@service.function(example=torch.zeros(()))
def floored(x):
    return x if x >= 0 else 0.5
