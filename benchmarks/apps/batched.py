"""The workload that $WORKLOAD names, served by Abreast."""

import os

import torch
from benchmarks import workloads

from abreast_server import Service

service = Service()

if os.environ["WORKLOAD"] == "embed":
    tokenize, embed = workloads.minilm()
    service.function(example="hello world", preprocess=tokenize)(embed)
else:
    model = workloads.mlp()

    @service.function(example=torch.zeros(64))
    def mlp(x):
        return model(x)
