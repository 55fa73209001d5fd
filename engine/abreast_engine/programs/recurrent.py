"""A whole recurrent network as one op, so that a program need not unroll it for each length."""

from typing import Any

import torch
from torch import Tensor

from abreast_engine.registry import entry, register_rule
from abreast_engine.rules.dims import fold, to_front, unfold

aten = torch.ops.aten

# By the number that the op takes: torch's own op, and how many gates it has.
_KINDS = ((aten.lstm.input, 4), (aten.gru.input, 3), (aten.rnn_tanh.input, 1), (aten.rnn_relu.input, 1))

_library = torch.library.Library("abreast", "FRAGMENT")
_library.define(
    "recurrent(Tensor x, Tensor[] states, Tensor[] weights, int kind, bool biased, int layers,"
    " bool both_ways) -> Tensor[]"
)
RECURRENT = torch.ops.abreast.recurrent.default
entry(RECURRENT).allowed = True


def _outputs(x: Tensor, states: list[Tensor], weights: list[Tensor], *options: Any) -> list[Tensor]:
    """Empty outputs. It checks every size, because torch leaves that to its modules."""
    kind, biased, layers, both_ways = options
    gates, ways = _KINDS[kind][1], 1 + both_ways
    (steps, count, width), hidden = x.shape, states[0].shape[-1]
    expected = []
    for layer in range(min(layers, len(weights))):
        matrices = [(gates * hidden, ways * hidden if layer else width), (gates * hidden, hidden)]
        expected += (matrices + [(gates * hidden,)] * 2 * biased) * ways
    expected += [(layers * ways, count, hidden)] * (2 if gates == 4 else 1)
    given = [(each.dtype, tuple(each.shape)) for each in (*weights, *states)]
    if given != [(x.dtype, shape) for shape in expected] or not weights:
        raise RuntimeError(
            "the sizes or dtypes of a recurrent layer's input, states and weights do not match"
        )
    return [x.new_empty(steps, count, ways * hidden), *(x.new_empty(state.shape) for state in states)]


def _run(x: Tensor, states: list[Tensor], weights: list[Tensor], *options: Any) -> list[Tensor]:
    _outputs(x, states, weights, *options)
    kind, biased, layers, both_ways = options
    state = states if len(states) == 2 else states[0]
    outputs = _KINDS[kind][0](x, state, weights, biased, layers, 0.0, False, both_ways, False)
    return [output.contiguous() for output in outputs]


def on_interleaved(steps: Tensor, counts: Tensor, states: list[Tensor], *rest: Any) -> list[Tensor]:
    """For the data and batch sizes of a PackedSequence."""
    weights, kind, biased, layers, both_ways = rest
    state, op = states if len(states) == 2 else states[0], _KINDS[kind][0].overloadpacket.data
    return list(op(steps, counts, state, weights, biased, layers, 0.0, False, both_ways))


_library.impl("recurrent", _run, "CompositeExplicitAutograd")
torch.library.register_fake(RECURRENT, _outputs, lib=_library)


@register_rule(RECURRENT)
def _rule(in_dims: tuple[Any, ...], x: Tensor, states: list[Tensor], *rest: Any) -> Any:
    if any(dim is not None for dim in in_dims[2] or ()):
        return NotImplemented
    pairs = list(zip([x, *states], [in_dims[0], *(in_dims[1] or [None] * len(states))], strict=True))
    size = next(each.shape[dim] for each, dim in pairs if dim is not None)
    # [T, B * N, ...]
    x, *states = (
        fold(each.expand(size, *each.shape) if d is None else to_front(each, d), 1) for each, d in pairs
    )
    outputs = RECURRENT(x, states, *rest)
    return [unfold(output, size, 1) for output in outputs], [0] * len(outputs)


def _as_one_op(kind: int) -> Any:
    def decomposition(x: Tensor, state: Any, weights: list[Tensor], *options: Any) -> Any:
        biased, layers, dropout, training, both_ways, batch_first = options
        states = list(state) if isinstance(state, list | tuple) else [state]
        projected = states[0].shape[-1] != states[-1].shape[-1]
        if projected or (dropout and training):
            return _KINDS[kind][0].decompose(x, state, weights, *options)
        x = x.transpose(0, 1) if batch_first else x
        out, *states = RECURRENT(x, states, list(weights), kind, biased, layers, both_ways)
        return out.transpose(0, 1) if batch_first else out, *states

    return decomposition


DECOMPOSITIONS = {op: _as_one_op(kind) for kind, (op, _) in enumerate(_KINDS)}
