"""Picks the worker's device and imports the app, the same way in every worker."""

import importlib
import importlib.util
import os
import random
import sys
from types import ModuleType

import numpy as np
import torch

from abreast_server.service import Service
from abreast_server.workers.messages import AppModule, AppSource, Assignment


def choose_device(assignment: Assignment) -> int:
    """Counts the GPUs and hides all but this worker's, so it must come before anything starts CUDA."""
    torch.set_num_threads(assignment.threads)
    gpus = 0 if assignment.device == "cpu" else torch.cuda.device_count()
    if not gpus:
        if assignment.device == "cuda":
            raise SystemExit("the device is set to cuda, but torch finds no GPU")
        return 0
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpus)))).split(",")
    os.environ["CUDA_VISIBLE_DEVICES"] = visible[assignment.index % gpus]
    return gpus


def load_service(app: AppSource) -> Service:
    sys.path[:0], sys.argv = app.search_path, app.argv
    # One seed for the import, so that workers' weights agree; then a fresh one, so that draws differ.
    _seed(0)
    home, *_ = [_import(module) for module in app.modules]
    _seed(random.SystemRandom().getrandbits(32))
    found = {
        value
        for name, value in vars(home).items()
        if isinstance(value, Service) and app.variable in (name, None)
    }
    if len(found) != 1:
        raise RuntimeError(
            f"{app.modules[0].file} must hold one top-level Service, but it holds {len(found)}"
        )
    return found.pop()


def _import(module: AppModule) -> ModuleType:
    """By name where that leads to the file, so that the app's other modules get the same one.

    On another machine, an installed module may lie at another path.
    """
    try:
        spec = importlib.util.find_spec(module.name)
    except (ImportError, ValueError):
        spec = None
    if spec and (spec.origin == module.file or not os.path.exists(module.file)):
        return importlib.import_module(module.name)
    spec = importlib.util.spec_from_file_location("__abreast_app__", module.file)
    if spec is None or spec.loader is None:
        raise RuntimeError(f"{module.file} is not a Python file")
    loaded = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(loaded)
    return loaded


def _seed(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
