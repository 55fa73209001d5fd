"""Matrix products. A batch against shared weights is one product with more rows."""

from typing import Any

import torch
from torch import Tensor

from abreast_engine.rules.dims import example_numbers, fold, pad_rank
from abreast_engine.rules.table import Call, batches, decomposes, require, use_torch_decompositions


@batches("matmul.default")
@batches("dot", ranks=(1, 1))
@batches("mv", ranks=(2, 1))
@batches("mm.default", ranks=(2, 2))
def matmul(call: Call, ranks: tuple[int, int] | None = None) -> Any:
    left, right = call.parameters.names
    a, b, a_rank, b_rank = call[left], call[right], call.rank(left), call.rank(right)
    if not a_rank or not b_rank or ranks not in (None, (a_rank, b_rank)):
        return NotImplemented
    if call.only(left) and b_rank <= 2:  # [B * ..., n] @ [n, m]
        return (a.flatten(0, -2) @ b).unflatten(0, a.shape[:-1])
    if call.only(right) and b_rank == 1 and a_rank <= 2:  # [B, n] @ [n, m]
        return b @ a.t()
    a = a.unsqueeze(-2) if a_rank == 1 else a
    b = b.unsqueeze(-1) if b_rank == 1 else b
    rank = max(a_rank, b_rank, 2)
    a = pad_rank(a, rank) if left in call.batched else a
    b = pad_rank(b, rank) if right in call.batched else b
    out = a @ b  # [B, ..., k, n] @ [B, ..., n, m]
    out = out.squeeze(-2) if a_rank == 1 else out
    return out.squeeze(-1) if b_rank == 1 else out


@batches("bmm.default")
def bmm(call: Call) -> Any:
    if (call.rank("self"), call.rank("mat2")) != (3, 3):
        return NotImplemented
    if call.only("self"):  # [N, B * k, n] @ [N, n, m]: the shared side is not copied
        return call.unfolded(call.run(**call.folded(self=1)), 1)
    return call.unfolded(call.run(**call.folded(self=0, mat2=0)))


@batches("linear.default")
def linear(call: Call) -> Any:
    plain = call.rank("weight") == 2 and (call["bias"] is None or call.rank("bias") <= 1)
    return call.run() if plain and call.only("input") and call.rank("input") else NotImplemented


@batches("addmm.default _addmm_activation")
def addmm(call: Call) -> Any:
    if not call.only("mat1") or call.rank("mat1") != 2 or call.rank("self") > 1:
        return NotImplemented
    return call.run(mat1=fold(call["mat1"])).unflatten(0, call["mat1"].shape[:2])


@batches("_grouped_mm")
def grouped_mm(call: Call) -> Any:
    """`offs` cuts M rows into G groups. It may leave some rows over."""
    ranks = call.rank("self"), call.rank("mat2")
    if ranks not in ((2, 2), (2, 3)) or call["offs"] is None or call.arguments.get("bias") is not None:
        return NotImplemented
    rows = call.stacked("self") if ranks == (2, 3) else call.stacked("self").mT
    ends, count = call.stacked("offs").contiguous(), rows.shape[1]
    require((ends.diff(prepend=ends[:, :1] * 0) >= 0) & (ends <= count), "offs must rise within the rows")
    starts = (example_numbers(call.size, 1, ends) * count).to(ends.dtype)
    if ranks == (2, 2):  # [K, B * M] @ [B * M, N] -> [B * (G + 1), K, N], with a group for the rows left over
        ends = fold(torch.constant_pad_nd(ends, (0, 1), count) + starts)
        return call.unfolded(call.run(self=fold(rows).mT, **call.folded(mat2=0), offs=ends))[:, :-1]
    if "mat2" in call.batched:  # [B * M, K] @ [B * G, K, N]; the result of a row left over is undefined
        ends = fold(torch.constant_pad_nd(ends[:, :-1], (0, 1), count) + starts)
        return call.unfolded(call.run(**call.folded(self=0, mat2=0), offs=ends))
    # [B * M, K] @ [G, K, N]: all examples' rows are sorted by group
    places = torch.arange(count, device=rows.device).repeat(call.size, 1)
    order = torch.searchsorted(ends, places, right=True).flatten().argsort(stable=True)
    out = call.run(self=fold(rows)[order], offs=ends.sum(0, dtype=ends.dtype))
    return call.unfolded(out[order.argsort()])


def _added_to(product: Any) -> Any:
    def add(x: Tensor, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Any:
        out = product(a, b)
        if x.dtype != out.dtype:
            return NotImplemented
        if not (out.is_floating_point() or out.is_complex()):
            alpha, beta = int(alpha), int(beta)
        x = x.expand(out.shape)
        if alpha == 0 and product is torch.mm:  # BLAS skips the product, and any NaN in it
            out = out.nan_to_num()
        out = out if alpha == 1 else out * alpha
        return out if beta == 0 else torch.add(out, x, alpha=beta)  # with beta 0, a NaN in x is ignored

    return add


decomposes("addmm.default")(_added_to(torch.mm))
decomposes("addmv")(_added_to(torch.mv))
decomposes("baddbmm.default")(_added_to(torch.bmm))
decomposes("addbmm")(_added_to(lambda a, b: torch.bmm(a, b).sum(0, dtype=a.dtype)))
decomposes("vdot")(lambda a, b: torch.dot(a.conj(), b))
use_torch_decompositions("_addmm_activation addr")


@decomposes("_trilinear")
def trilinear(a: Tensor, b: Tensor, c: Tensor, *dims: Any) -> Tensor:
    *inserted, summed = dims[:4]
    rank = a.dim() + len(inserted[0])
    operands: list[Any] = []
    for x, new in zip((a, b, c), inserted, strict=True):
        for dim in sorted(dim % rank for dim in new):
            x = x.unsqueeze(dim)
        operands += [x, list(range(rank))]
    return torch.einsum(*operands, sorted(set(range(rank)) - {dim % rank for dim in summed}))
