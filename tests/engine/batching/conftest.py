import pytest
import torch


@pytest.fixture(
    params=[torch.enable_grad, torch.no_grad, torch.inference_mode], ids=lambda mode: mode.__name__
)
def any_grad_mode(request):
    """Composite ops reach the engine in pieces under the first two, and whole under the third."""
    with request.param():
        yield
