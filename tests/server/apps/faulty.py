import os
import time

import torch

from abreast_server import Service

service = Service()
offset = torch.rand(())  # unseeded: a replacement worker must still agree with the first


def lost_context():
    raise RuntimeError("CUDA error: device-side assert triggered")


def obey(number, order):
    if order == "exhaust":
        torch.empty(1 << 60, dtype=torch.uint8)
    if order == "poison":  # stands in for a GPU, on which every later call would fail
        torch.cuda.is_initialized, torch.cuda.synchronize = lambda: True, lost_context
        lost_context()
    if order in ("dawdle", "hang", "dawdle and die"):
        print("pausing")
        time.sleep(600 if order == "hang" else 0.6)
    if order in ("die", "dawdle and die"):
        os._exit(3)
    if order == "plod":
        time.sleep(0.003)
    if order.startswith("say "):
        print(order)
    return torch.tensor(number)


@service.function(example=(0.0, "work"), preprocess=obey, tier="loop")
def shift(x):
    return x + offset
