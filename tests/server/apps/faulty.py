import os
import time

import torch

from abreast_server import Service

service = Service()
offset = torch.rand(())  # unseeded: a replacement worker must still agree with the first


def obey(number, order):
    if order == "die":
        os._exit(3)
    if order == "exhaust":
        torch.empty(1 << 60, dtype=torch.uint8)
    if order in ("dawdle", "hang"):
        print("pausing")
        time.sleep(0.6 if order == "dawdle" else 600)
    return torch.tensor(number)


@service.function(example=(0.0, "work"), preprocess=obey, tier="loop")
def shift(x):
    return x + offset
