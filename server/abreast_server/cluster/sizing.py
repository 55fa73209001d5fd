"""How many workers a cluster gets, and what each reserves. It knows no Ray."""

import math
from typing import NamedTuple

from abreast_server import machine
from abreast_server.settings import Settings
from abreast_server.workers.pool import StartError


class Shares(NamedTuple):
    workers: int
    cores: int  # the rest are for each worker
    gpu: float
    memory: int


def shares_of(nodes: list[dict[str, float]], free: dict[str, float], settings: Settings) -> Shares:
    """`nodes` has each live node's resources, and `free` the cluster's that no other job holds."""
    gpus = 0 if settings.device == "cpu" else int(sum(node.get("GPU", 0) for node in nodes))
    if settings.device == "cuda" and not gpus:
        raise StartError("the device is set to cuda, but the Ray cluster has no GPU")
    nodes = [node for node in nodes if node.get("GPU" if gpus else "CPU", 0) >= 1]
    natural = gpus or sum(machine.cpu_workers(int(node["CPU"])) for node in nodes) or 1
    workers = settings.workers or natural
    to_a_gpu = math.ceil(workers / gpus) if gpus else 0

    def places(cores: int) -> float:
        return sum(
            min(node.get("CPU", 0) // cores, node["GPU"] * to_a_gpu if gpus else math.inf) for node in nodes
        )

    largest = int(max((node.get("CPU", 0) for node in nodes), default=1))
    most = settings.threads or (machine.CORES_PER_WORKER if gpus else largest)
    cores = next((each for each in range(most, 0, -1) if places(each) >= workers), 0 if gpus else 1)
    memory = int(sum(node.get("memory", 0) for node in nodes)) // workers
    if not settings.workers:
        room = [free.get(name, 0) // need for name, need in (("CPU", cores), ("GPU", to_a_gpu)) if need]
        workers = max(int(min(workers, *room)), 1)
    return Shares(workers, cores, math.floor(1000 / to_a_gpu) / 1000 if gpus else 0, memory)
