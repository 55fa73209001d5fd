"""The ops that submitted programs may use.

None of them writes to an argument, touches a file or raw storage, or returns uninitialised memory, and each
checks the sizes and indices that it is given. Backward kernels that trust their saved indices are left out.
"""

from abreast_engine.registry import entry
from abreast_engine.rules.positions import pointwise_ops
from abreast_engine.rules.table import ops
from abreast_engine.torch_private.dispatch import schema

_FAMILIES = {
    "views": """
        alias contiguous.default diagonal expand permute reshape.default select slice split split_with_sizes
        squeeze t transpose
        unbind unfold unsafe_split unsqueeze view.dtype view_as_complex view_as_real _conj _neg_view
    """,
    "copies": """
        _to_copy block_diag cat channel_shuffle clone col2im constant_pad_nd diag_embed diagonal_scatter flip
        im2col pixel_shuffle pixel_unshuffle reflection_pad1d reflection_pad2d reflection_pad3d repeat
        replication_pad1d replication_pad2d replication_pad3d roll rot90 select_scatter slice_scatter stack
        tril triu fill
    """,
    "factories": """
        arange bartlett_window blackman_window eye full full_like hamming_window hann_window linspace logspace
        new_full new_ones new_zeros ones ones_like scalar_tensor tril_indices triu_indices zeros zeros_like
    """,
    "draws": """
        bernoulli exponential multinomial native_dropout normal normal_functional poisson rand rand_like
        randint randint_like randn randn_like randperm uniform
    """,
    "along a dim": """
        _log_softmax _safe_softmax _softmax all amax amin aminmax any argmax argmin count_nonzero cummax
        cummin cumprod cumsum glu kthvalue linalg_vector_norm logcumsumexp logsumexp max mean median min mode
        nanmedian nansum norm prod sort std std_mean sum topk trace var var_mean
    """,
    "searching": """
        _unique2 bincount bucketize histc isin masked_select nonzero repeat_interleave searchsorted
        unique_consecutive unique_dim
    """,
    "indexing": """
        embedding gather index index_add index_copy index_fill index_put index_select masked_fill
        index_reduce masked_scatter scatter scatter_add scatter_reduce take
    """,
    "linear algebra": """
        _cdist_forward _euclidean_dist _linalg_check_errors _linalg_det
        _linalg_eigh _linalg_slogdet _linalg_solve_ex _linalg_svd addbmm addmm addmv addr
        baddbmm bmm.default cholesky cholesky_inverse cholesky_solve dot linalg_cholesky_ex linalg_cross
        linalg_eig linalg_inv_ex linalg_lstsq linalg_lu linalg_lu_factor_ex linalg_matrix_exp linalg_pinv
        linalg_qr linalg_solve_triangular linear.default matmul.default mm.default mv vdot
        triangular_solve
    """,
    "Fourier transforms": """
        fft_fft.default fft_fft2.default fft_fftn.default fft_hfft.default fft_ifft.default fft_ifft2.default
        fft_ifftn.default fft_ihfft.default fft_irfft.default fft_irfft2.default fft_irfftn.default
        fft_rfft.default fft_rfft2.default fft_rfftn.default
    """,
    "images": """
        _adaptive_avg_pool2d _adaptive_avg_pool3d _upsample_bicubic2d_aa.vec _upsample_bilinear2d_aa.vec
        _upsample_nearest_exact1d.vec _upsample_nearest_exact2d.vec adaptive_max_pool2d adaptive_max_pool3d
        avg_pool2d avg_pool3d convolution grid_sampler_2d grid_sampler_3d max_pool2d.default
        max_pool2d_with_indices max_pool3d_with_indices upsample_bicubic2d.vec upsample_bilinear2d.vec
        upsample_linear1d.vec upsample_nearest1d.vec upsample_nearest2d.vec upsample_nearest3d.vec
        upsample_trilinear3d.vec _upsample_bicubic2d_aa _upsample_bilinear2d_aa
    """,
    "layers and losses": """
        _assert_async binary_cross_entropy binary_cross_entropy_with_logits
        group_norm.default huber_loss layer_norm.default log_sigmoid_forward mse_loss native_layer_norm
        scaled_dot_product_attention.default smooth_l1_loss native_group_norm
    """,
    "gradients": """
        diagonal_backward select_backward slice_backward
    """,
}

_UNCHECKED = ("polynomial", "soft_margin_loss")  # elementwise, but odd arguments leave their output unwritten

for _op in (*ops(" ".join(_FAMILIES.values())), *pointwise_ops(), *ops("clamp.Tensor")):
    if not schema(_op).is_mutable and not any(name in _op.name() for name in _UNCHECKED):
        entry(_op).allowed = True
