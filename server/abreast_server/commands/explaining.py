"""`abreast explain`: how each function of an app would run."""

from collections.abc import Iterator
from pathlib import Path

import torch

from abreast_server.execution.functions import ServedFunction
from abreast_server.execution.loading import load_service
from abreast_server.serving import source_of


def explanations(file: Path, device: str) -> Iterator[str]:
    """Runs each function on its example in this process, as a worker would."""
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    for name, declared in load_service(source_of(file.resolve())).declarations.items():
        yield ServedFunction(name, declared, device).explain()
