import torch
import uvicorn
from fastapi import FastAPI

from abreast_server import Service

service = Service()


@service.function(example=torch.zeros(2), tier="vmap")
def double(x):
    return 2 * x


app = FastAPI(lifespan=service.lifespan)
app.mount("/models", service.app)


@app.get("/own")
def own():
    return "the app's own route"


if __name__ == "__main__":
    uvicorn.run(app, host="127.0.0.1", port=0)
