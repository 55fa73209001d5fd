"""Linear algebra and distances: ops on the last dims, which already broadcast over any that come before."""

from typing import Any

import torch
from torch import Tensor

from abreast_engine.rules.dims import pad_rank
from abreast_engine.rules.table import Call, Shared, batches, decomposes

aten = torch.ops.aten


@batches("""
    _cdist_backward _cdist_forward _linalg_det _linalg_eigh _linalg_eigvals _linalg_slogdet _linalg_svd
    cholesky cholesky_inverse cholesky_solve geqrf linalg_cholesky_ex linalg_eig linalg_inv_ex
    linalg_ldl_factor_ex linalg_lu linalg_lu_factor_ex linalg_matrix_sqrth linalg_polar linalg_qr
    linalg_solve_triangular triangular_solve tril triu
""")
@batches("linalg_householder_product", tau=1)
@batches("linalg_ldl_solve linalg_lu_solve", pivots=1)
@batches("linalg_pinv", atol=0, rtol=0)
@batches("lu_unpack", LU_pivots=1)
@batches("ormqr", input2=1)
def matrices(call: Call, **cores: int) -> Any:
    """Operands get equally many leading dims. `cores` gives the rank of each that is not a matrix."""
    cores = {name: cores.get(name, 2) for name in call.tensors()}
    leading = [call.rank(name) - core for name, core in cores.items()]
    vectors_fit = all(n == leading[0] for n, core in zip(leading, cores.values(), strict=True) if core == 1)
    if min(leading) < 0 or not vectors_fit:  # pivots and the like do not broadcast
        return NotImplemented
    out = call.run(**{name: pad_rank(call.stacked(name), max(leading) + cores[name]) for name in cores})
    if isinstance(out, Tensor):
        return out
    return tuple(Shared(x) if x.shape == (0,) else x for x in out)  # what was not asked for is left empty


@batches("linalg_matrix_exp")
def matrix_exp(call: Call) -> Any:
    return call.run(self=call["self"].contiguous()) if call.rank("self") >= 2 else NotImplemented


def _solve(call: Call, left: str, right: str) -> Any:
    """The right side may be vectors, which torch tells by shape: ask that of the example, not the batch."""
    if call.rank(right) != 1 and call.shape(right) != call.shape(left)[:-1]:
        return matrices(call)
    if call.arguments.get("left") is False:
        return NotImplemented
    call.arguments[right] = call[right].unsqueeze(-1)
    out = matrices(call)
    return out if out is NotImplemented else (out[0].squeeze(-1), *out[1:])


@batches("_linalg_solve_ex")
def solve(call: Call) -> Any:
    out = _solve(call, "A", "B")
    if out is NotImplemented:
        return out
    solution, *factors = out
    padding = list(range(1, factors[0].dim() - call.rank("A")))  # the factors have the leading dims of A
    return solution, *(x.squeeze(padding) for x in factors)


@batches("linalg_lstsq")
def least_squares(call: Call) -> Any:
    if call.rank("self") != call.rank("b") and call.shape("self")[:-1] != call.shape("b"):
        return NotImplemented
    out = _solve(call, "self", "b")
    if out is NotImplemented:
        return out
    rows, columns = call.shape("self")[-2:]
    # These drivers drop every matrix's residuals if one matrix lacks full rank.
    dropped = call["driver"] in ("gelsd", "gelss") and rows > columns and isinstance(out[1], Shared)
    return NotImplemented if dropped else out


@batches("_linalg_check_errors")
def check_errors(call: Call) -> Any:
    return call.run(info=call["info"].contiguous(), is_matrix=False)


def _pairs(x: Tensor) -> tuple[Tensor, ...]:
    return torch.triu_indices(x.shape[0], x.shape[0], 1, device=x.device).unbind()


@decomposes("_pdist_forward")
def pdist(x: Tensor, p: float = 2.0) -> Any:
    if p == torch.inf and x.shape[1]:  # cdist's maximum skips NaN
        first, second = _pairs(x)
        distances = torch.cdist(x, x, p)[first, second]
        return distances.masked_fill((x[first] - x[second]).isnan().any(1), torch.nan)
    return torch.cdist(x, x, p, compute_mode="donot_use_mm_for_euclid_dist")[_pairs(x)]


@decomposes("_pdist_backward")
def pdist_backward(grad: Tensor, x: Tensor, p: float, distances: Tensor) -> Any:
    upper = [x.new_zeros(x.shape[0], x.shape[0]).index_put(_pairs(x), each) for each in (grad, distances)]
    grad, distances = (each + each.t() for each in upper)
    return aten._cdist_backward(grad, x, x, p, distances)
