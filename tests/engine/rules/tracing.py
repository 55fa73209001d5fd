"""Runs the rules once with a symbolic batch size, as plans do."""

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext

from abreast_engine.batching.vmap import vmap


def traced(fn, inputs, in_dims):
    """The batched graph, and the conditions on the batch size under which it was recorded."""
    sizes = ShapeEnv()
    mode = FakeTensorMode(shape_env=sizes, allow_non_fake_inputs=True)

    def fake(x, batch_dim):
        kinds = [DimDynamic.STATIC] * x.dim()
        if batch_dim is not None:
            kinds[batch_dim] = DimDynamic.DUCK  # all the batched inputs share one symbol
        return mode.from_tensor(x, symbolic_context=StatelessSymbolicContext(dynamic_sizes=kinds))

    fakes = [fake(x, d) for x, d in zip(inputs, in_dims, strict=True)]
    batched = vmap(fn, in_dims, fallback="error")
    graph = make_fx(lambda *xs: batched(*xs), tracing_mode="symbolic")(*fakes)
    return graph, [guard.expr for guard in sizes.guards]


def ops_in(graph):
    return [node.target for node in graph.graph.nodes if isinstance(node.target, torch._ops.OpOverload)]
