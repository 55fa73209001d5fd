"""The workload that $WORKLOAD names, as a plain FastAPI endpoint that runs one example a call."""

import os

import torch
from benchmarks import workloads
from fastapi import FastAPI
from fastapi.responses import JSONResponse
from pydantic import BaseModel

app = FastAPI()


class Text(BaseModel):
    text: str


class Features(BaseModel):
    x: list[float]


# The handlers are async, so each worker runs one call at a time, which is faster than FastAPI's thread pool.
if os.environ["WORKLOAD"] == "embed":
    tokenize, encode = workloads.minilm()

    @app.post("/v1/functions/embed")
    async def embed(request: Text):
        with torch.inference_mode():
            return JSONResponse({"result": encode(tokenize(request.text)).tolist()})

else:
    model = workloads.mlp()

    @app.post("/v1/functions/mlp")
    async def mlp(request: Features):
        with torch.inference_mode():
            return JSONResponse({"result": model(torch.tensor(request.x)).tolist()})
