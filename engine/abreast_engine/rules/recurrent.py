"""Fused recurrent layers. Other recurrent layers arrive as products and elementwise ops."""

from typing import Any

import torch
from torch import Tensor

from abreast_engine.rules.table import Call, Shared, batches, decomposes


@batches("_thnn_fused_gru_cell _thnn_fused_lstm_cell")
def fused_cell(call: Call) -> Any:
    rows = [name for name in call.tensors() if not name.endswith("bias")]
    return (
        call.unfolded(call.run(**call.folded(**dict.fromkeys(rows, 0))))
        if call.only(*rows)
        else NotImplemented
    )


@batches("mkldnn_rnn_layer")
def lstm_layer(call: Call) -> Any:
    """[T, B * N, I]. The workspace is the whole batch's, so the backward pass below does without it."""
    if not call.only("input", "hx_", "cx_"):
        return NotImplemented
    folded = call.folded(input=1, hx_=call.rank("hx_") - 2, cx_=call.rank("cx_") - 2)
    out, h, c, workspace = call.run(**{name: x.contiguous() for name, x in folded.items()})
    return *call.unfolded((out, h, c), 1, h.dim() - 2, c.dim() - 2), Shared(workspace)


def _gates(summed: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    i, f, g, o = summed.chunk(4, -1)
    return i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()


def _in_time_order(x: Tensor, reverse: bool) -> Tensor:
    return x.flip(0) if reverse else x


@decomposes("mkldnn_rnn_layer")
def lstm_steps(
    x: Tensor, w_x: Tensor, w_h: Tensor, b_x: Tensor, b_h: Tensor, h: Tensor, c: Tensor, *options: Any
) -> Any:
    reverse, has_biases = options[0], options[5]
    outputs = []
    for step in torch.nn.functional.linear(
        _in_time_order(x, reverse), w_x, b_x + b_h if has_biases else None
    ).unbind():
        i, f, g, o = _gates(step + h @ w_h.t())
        c = f * c + i * g
        h = o * c.tanh()
        outputs.append(h)
    return _in_time_order(torch.stack(outputs), reverse), h, c, x.new_empty(0, dtype=torch.uint8)


@decomposes("mkldnn_rnn_layer_backward")
def lstm_backward(
    x: Tensor, w_x: Tensor, w_h: Tensor, b_x: Tensor, b_h: Tensor, h: Tensor, c: Tensor, *rest: Any
) -> Any:
    """Backpropagation through time. The outputs give every step's gates in two products."""
    out, _, _, d_out, d_h, d_c, reverse, _, _, _, has_biases = rest[:11]
    d_out = torch.zeros_like(out) if d_out is None else d_out
    d_h, d_c = (torch.zeros_like(h) if d is None else d for d in (d_h, d_c))
    x, out, d_out = (_in_time_order(each, reverse) for each in (x, out, d_out))
    previous = torch.cat([h.reshape(out[:1].shape), out[:-1]])
    i, f, g, o = _gates(
        torch.nn.functional.linear(x, w_x, b_x + b_h if has_biases else None) + previous @ w_h.t()
    )
    cells = [c.reshape(out.shape[1:])]
    for forget, added in zip(f.unbind(), (i * g).unbind(), strict=True):
        cells.append(forget * cells[-1] + added)
    squashed = torch.stack(cells[1:]).tanh()
    # How each step's h moves with its cell, and its cell (or h, for the last) with the gates' inputs.
    by_cell = o * (1 - squashed * squashed)
    by_gates = torch.cat(
        [g * i * (1 - i), torch.stack(cells[:-1]) * f * (1 - f), i * (1 - g * g), squashed * o * (1 - o)], -1
    )
    steps = []
    for t in reversed(range(x.shape[0])):
        d_h = d_h + d_out[t]
        d_c = d_c + d_h * by_cell[t]
        steps.append(torch.cat([d_c, d_c, d_c, d_h], -1) * by_gates[t])
        d_h, d_c = steps[-1] @ w_h, d_c * f[t]
    d_gates = torch.stack(steps[::-1]).reshape(by_gates.shape)  # [T, N, 4H]
    columns = d_gates.flatten(0, 1).t()
    d_biases = (columns.sum(1) if has_biases else torch.zeros_like(bias) for bias in (b_x, b_h))
    d_x = _in_time_order(d_gates @ w_x, reverse)
    return d_x, columns @ x.flatten(0, 1), columns @ previous.flatten(0, 1), *d_biases, d_h, d_c
