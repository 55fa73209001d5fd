"""Losses. Each runs unreduced on the batch, and is then reduced example by example."""

from typing import Any

import torch
from torch import Tensor

from abreast_engine.rules.dims import as_rows, fold, pad_rank
from abreast_engine.rules.table import Call, batches, decomposes, require

_NONE, _MEAN = 0, 1


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    if reduction == _NONE:
        return losses
    return as_rows(losses).mean(1) if reduction == _MEAN else as_rows(losses).sum(1)


@batches("""
    binary_cross_entropy binary_cross_entropy_with_logits huber_loss mse_loss smooth_l1_loss soft_margin_loss
""")
def elementwise_loss(call: Call) -> Any:
    rank = max(map(call.rank, call.tensors()))
    tensors = {name: pad_rank(call.stacked(name), rank) for name in call.tensors()}
    return _reduced(call.run(**tensors, reduction=_NONE), call["reduction"])


@batches("nll_loss_forward nll_loss2d_forward")
def nll_loss(call: Call) -> Any:
    """Class weights are applied here, since they may differ by example and the mean divides by their sum."""
    x, target, reduction = call.stacked("self"), call.stacked("target"), call["reduction"]
    single = x.dim() == 2  # [C] scores for one target
    if x.dim() < 2 or (target.dim() != x.dim() - 1 and not (single and target.shape[1:] == (1,))):
        return NotImplemented
    rows = {"self": x, "target": target.flatten()} if single else {"self": fold(x), "target": fold(target)}
    losses = call.run(**rows, weight=None, reduction=_NONE)[0]
    losses = losses if single else call.unfolded(losses)
    counted = (target != call["ignore_index"]).reshape(losses.shape)
    weights = counted.to(x.dtype)
    if call["weight"] is not None:
        if call.shape("weight") != (x.shape[1 if single else 2],) or call["weight"].dtype != x.dtype:
            return NotImplemented
        classes = as_rows(target).long() * as_rows(counted)
        weights = call.stacked("weight").detach().gather(1, classes).view(losses.shape).where(counted, 0)
        losses = losses * weights
    total = as_rows(weights).sum(1)
    if reduction == _NONE:
        return losses, total if single else torch.zeros_like(total)
    summed = as_rows(losses).sum(1)
    return summed / total if reduction == _MEAN else summed, total


def _score_rows(call: Call) -> Tensor:
    """[B * N, C], from examples of shape [N, C], [C] or []."""
    return fold(pad_rank(call.stacked("self"), 2))


def _reduced_rows(call: Call, losses: Tensor, kept: bool) -> Tensor:
    return _reduced(call.unfolded(losses) if kept else losses, call["reduction"])


@batches("multi_margin_loss")
def multi_margin(call: Call) -> Any:
    rank, target = call.rank("self"), as_rows(call.stacked("target"))
    if rank > 2 or call.rank("target") > 1:
        return NotImplemented
    scores = _score_rows(call)
    losses = call.run(self=scores, target=target.flatten(), weight=None, reduction=_NONE)
    if call["weight"] is not None:
        weight = as_rows(call.stacked("weight")).detach()
        if call.rank("weight") > 1 or weight.shape[1] != scores.shape[1]:
            return NotImplemented
        losses = losses * weight.gather(1, target).flatten()
    return _reduced_rows(call, losses, kept=call.rank("target") == 1)


@batches("multilabel_margin_loss_forward")
def multilabel_margin(call: Call) -> Any:
    rank, target = call.rank("self"), call.stacked("target")
    if rank > 2 or (rank == 2) != (call.rank("target") == 2):
        return NotImplemented
    losses, is_target = call.run(self=_score_rows(call), target=fold(pad_rank(target, 2)), reduction=_NONE)
    return _reduced_rows(call, losses, kept=rank == 2), is_target.view(target.shape)


def _row_gradients(grad: Tensor, scores: Tensor, reduction: int) -> Tensor:
    """The gradient of each row's loss, [N, 1], given that of the reduced loss."""
    return grad.reshape(-1, 1) / (scores.shape[0] if reduction == _MEAN else 1)


@decomposes("multi_margin_loss_backward")
def multi_margin_backward(
    grad: Tensor, x: Tensor, target: Tensor, p: int, margin: float, weight: Any = None, reduction: int = _MEAN
) -> Tensor:
    scores, target = torch.atleast_2d(x), target.reshape(-1, 1)
    excess = (margin - scores.gather(1, target) + scores).scatter(1, target, 0).clamp(min=0)
    slopes = (excess.sign() if p == 1 else 2 * excess) / scores.shape[1]
    slopes = slopes.scatter(1, target, -slopes.sum(1, keepdim=True))
    slopes = slopes if weight is None else slopes * weight.take(target)
    return _row_gradients(grad, scores, reduction).mul(slopes).view(x.shape)


@decomposes("multilabel_margin_loss_backward")
def multilabel_margin_backward(
    grad: Tensor, x: Tensor, target: Tensor, reduction: int, is_target: Tensor
) -> Tensor:
    scores, target, is_target = torch.atleast_2d(x, target, is_target)
    listed = (target >= 0).cumprod(1).bool()  # a row's labels end at its first negative one
    target = target * listed
    # [N, label, class]: whether a class that is not a label comes within the margin of the label
    close = (1 - scores.gather(1, target).unsqueeze(2) + scores.unsqueeze(1) > 0) & listed.unsqueeze(2)
    close = (close & (is_target == 0).unsqueeze(1)).to(x.dtype)
    slopes = close.sum(1).scatter_add(1, target, -close.sum(2)) / scores.shape[1]
    return _row_gradients(grad, scores, reduction).mul(slopes).view(x.shape)


@batches("_ctc_loss _ctc_loss_backward")
def ctc_loss(call: Call) -> Any:
    """[T, B * N, C]. Lengths go in as tensors, which a batch of any size can repeat."""
    for name in ("input_lengths", "target_lengths"):
        if not isinstance(call[name], Tensor):
            call.arguments[name] = torch.tensor(call[name], dtype=torch.long)
    targets, lengths = call.stacked("targets"), call.stacked("target_lengths")
    # The kernel trusts these, and would read a batch-mate's targets or scores.
    valid = (targets >= 0) & (targets < call.shape("log_probs")[-1])
    if targets.dim() == 2:
        require(
            as_rows(lengths).sum(1) == targets.shape[1], "target_lengths must add up to the number of targets"
        )
    else:
        places = torch.arange(targets.shape[2], device=targets.device)
        valid = valid | (places >= as_rows(lengths).unsqueeze(2).to(targets.device))
    require(valid, "targets must be less than the number of classes")
    names = [name for name in call.parameters.names if isinstance(call.arguments.get(name), Tensor)]
    rows = {name: call.stacked(name) for name in names}
    folded = {
        name: fold(as_rows(x) if x.dim() == 1 else x, int(name == "log_probs")) for name, x in rows.items()
    }
    out = call.op.overloadpacket.Tensor(**(call.arguments | folded))
    return call.unfolded(out, 1) if isinstance(out, Tensor) else call.unfolded(out)
