"""Per-example functions of different kinds, each with the batched code that one would write by hand.

A case is made on a device, and gives (per-example function, hand-batched function, shapes of one example).
"""

import math

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks import workloads


def small_mlp(device):
    model = workloads.mlp().to(device)
    return model, model, [(64,)]


def gated_mlp(device):
    gate, up, down = (nn.Linear(*shape, device=device) for shape in ((256, 512), (256, 512), (512, 256)))

    def block(x):
        normed = x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()
        return x + down(F.silu(gate(normed)) * up(normed))

    return block, block, [(256,)]


def cnn(device):
    def stage(inputs, outputs):
        return nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)

    model = nn.Sequential(*stage(3, 16), *stage(16, 32), nn.Flatten(), nn.Linear(512, 10)).to(device).eval()
    return lambda x: model(x[None])[0], model, [(3, 16, 16)]


def transformer_layer(device):
    layer = nn.TransformerEncoderLayer(64, 4, 256, activation="gelu", batch_first=True, device=device).eval()
    return layer, layer, [(16, 64)]


def attention_pooling(device):
    keys, values = nn.Linear(32, 32, device=device), nn.Linear(32, 32, device=device)

    def pool(query, items):
        scores = (keys(items) @ query[..., None]) / math.sqrt(32)
        return (scores.softmax(-2) * values(items)).sum(-2)

    return pool, pool, [(32,), (20, 32)]


def rnn(device):
    """A GRU, written out: torch.func.vmap would loop over `nn.GRUCell`, and cannot run `nn.GRU`."""
    from_input, from_hidden, head = (
        nn.Linear(*shape, device=device) for shape in ((16, 192), (64, 192), (64, 4))
    )

    def run(x):
        hidden = x.new_zeros(*x.shape[:-2], 64)
        for step in x.unbind(-2):
            given, kept = from_input(step).chunk(3, -1), from_hidden(hidden).chunk(3, -1)
            reset, update = (given[0] + kept[0]).sigmoid(), (given[1] + kept[1]).sigmoid()
            hidden = torch.lerp((given[2] + reset * kept[2]).tanh(), hidden, update)
        return head(hidden)

    return run, run, [(12, 16)]


def pendulum(device):
    def swing(angle, speed, damping):
        for _ in range(20):
            speed = speed - 0.05 * (9.81 * angle.sin() + damping.abs() * speed)
            angle = angle + 0.05 * speed
        return angle, speed

    return swing, swing, [(), (), ()]


def n_body(device):
    def accelerations(positions, masses):
        offsets = positions[..., None, :, :] - positions[..., :, None, :]
        pull = masses[..., None, :].abs() * (offsets.square().sum(-1) + 0.1) ** -1.5
        return (offsets * pull[..., None]).sum(-2)

    return accelerations, accelerations, [(16, 3), (16,)]


def option_price(device):
    def price(spot, strike, years):
        spot, strike, years = spot.abs() + 1, strike.abs() + 1, years.abs() + 0.1
        spread = 0.3 * years.sqrt()
        upper = ((spot / strike).log() + 0.095 * years) / spread
        chance = [0.5 * (1 + torch.erf(d / math.sqrt(2))) for d in (upper, upper - spread)]
        return spot * chance[0] - strike * (-0.05 * years).exp() * chance[1]

    return price, price, [(8,), (8,), (8,)]


def nearest_centres(device):
    centres = torch.randn(100, 32, device=device)

    def nearest(x):
        return (x[..., None, :] - centres).square().sum(-1).sqrt().amin(-1)

    return nearest, nearest, [(32,)]


def gaussian_mixture(device):
    means, log_scales = torch.randn(2, 16, 8, device=device)
    log_weights = torch.randn(16, device=device).log_softmax(0)

    def log_density(x):
        z = (x[..., None, :] - means) / log_scales.exp()
        return (log_weights - (0.5 * z * z + log_scales + 0.919).sum(-1)).logsumexp(-1)

    return log_density, log_density, [(8,)]


def ridge_regression(device):
    def fit(features, targets):
        gram = features.mT @ features + torch.eye(4, device=device)
        return torch.linalg.solve(gram, features.mT @ targets)

    return fit, fit, [(12, 4), (12, 1)]


def robot_arm(device):
    def reach(angles):
        pose = torch.eye(3, device=device)
        for angle in angles.unbind(-1):
            cos, sin, zero = angle.cos(), angle.sin(), torch.zeros_like(angle)
            joint = torch.stack([cos, -sin, cos, sin, cos, sin, zero, zero, zero + 1], -1)
            pose = pose @ joint.unflatten(-1, (3, 3))
        return pose[..., :2, 2]

    return reach, reach, [(6,)]


CASES = [
    small_mlp, gated_mlp, cnn, transformer_layer, attention_pooling, rnn, pendulum, n_body, option_price,
    nearest_centres, gaussian_mixture, ridge_regression, robot_arm,
]  # fmt: skip
