"""The everyday functions, and more that only the tests of interfaces need."""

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
