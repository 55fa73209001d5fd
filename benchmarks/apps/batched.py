"""The workloads that $WORKLOADS names, served by Abreast."""

import os

import numpy as np
import torch
from benchmarks import workloads
from benchmarks.apps import images

from abreast_server import Service

service = Service()
names = os.environ["WORKLOADS"].split()


def from_bytes(data):
    return torch.from_numpy(np.frombuffer(data, np.uint8).copy())


if "embed" in names:
    tokenize, embed = workloads.minilm()
    service.function(example="hello world", preprocess=tokenize)(embed)

if "mlp" in names:
    model = workloads.mlp()

    @service.function(example=torch.zeros(64))
    def mlp(x):
        return model(x)


if "resnet" in names:
    classify = images.resnet()

    @service.function(example=bytes(images.BYTES["resnet"]), preprocess=from_bytes)
    def resnet(pixels):
        return classify(pixels[None])[0]


if "photo" in names:

    @service.function(example=bytes(images.BYTES["photo"]), preprocess=from_bytes)
    def photo(pixels):
        return images.thumbnails(pixels[None])[0]
