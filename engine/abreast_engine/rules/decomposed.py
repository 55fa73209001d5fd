"""Ops that torch's own decompositions serve."""

from abreast_engine.rules.table import use_torch_decompositions

use_torch_decompositions("""
    _chunk_cat _euclidean_dist _fused_rms_norm_backward _unsafe_masked_index
    _unsafe_masked_index_put_accumulate binary_cross_entropy_backward block_diag dist huber_loss_backward
    linspace log_sigmoid_backward logspace mse_loss_backward nll_loss2d_backward nll_loss_backward norm.Scalar
    norm.ScalarOpt_dtype renorm rot90 rrelu_with_noise_backward smooth_l1_loss_backward
    soft_margin_loss_backward trace unfold_backward
""")
