"""The ops that submitted programs may use.

None of them writes to an argument, touches a file or raw storage, or returns uninitialised memory, and each
checks the sizes and indices that it is given. Backward kernels that trust their saved indices are left out.
"""

from abreast_engine.registry import entry
from abreast_engine.rules.positions import pointwise_ops
from abreast_engine.rules.table import ops
from abreast_engine.torch_private.dispatch import schema

_LISTED = """
    alias diagonal expand permute select slice split split_with_sizes t transpose unbind unfold reshape.default
    view_as_complex view_as_real view.dtype _conj _neg_view unsafe_split squeeze unsqueeze
    _to_copy cat clone constant_pad_nd diag_embed diagonal_scatter flip repeat roll select_scatter slice_scatter
    stack tril triu pixel_shuffle pixel_unshuffle channel_shuffle im2col col2im rot90 block_diag
    reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d replication_pad3d
    arange eye full full_like linspace logspace new_full new_ones new_zeros ones ones_like scalar_tensor zeros
    zeros_like tril_indices triu_indices hann_window hamming_window blackman_window bartlett_window
    bernoulli exponential multinomial native_dropout normal normal_functional poisson rand rand_like randint
    randint_like randn randn_like randperm uniform
    all amax amin aminmax any argmax argmin count_nonzero linalg_vector_norm logsumexp max mean median min mode
    nanmedian nansum prod std std_mean sum var var_mean kthvalue trace
    cummax cummin cumprod cumsum logcumsumexp sort topk _softmax _log_softmax _safe_softmax glu
    bucketize searchsorted isin histc bincount nonzero masked_select _unique2 unique_dim unique_consecutive
    repeat_interleave
    embedding gather index index_add index_copy index_fill index_put index_select masked_fill masked_scatter
    scatter scatter_add scatter_reduce take
    addbmm addmm addmv addr baddbmm bmm.default dot mm.default mv vdot linear.default matmul.default
    linalg_cross _cdist_forward _euclidean_dist _pdist_forward _trilinear
    _linalg_check_errors _linalg_det _linalg_eigh _linalg_slogdet _linalg_solve_ex _linalg_svd cholesky
    cholesky_inverse cholesky_solve linalg_cholesky_ex linalg_eig linalg_inv_ex linalg_lu linalg_lu_factor_ex
    linalg_matrix_exp linalg_pinv linalg_qr linalg_solve_triangular linalg_lstsq
    _fft_c2c _fft_c2r _fft_r2c
    convolution _adaptive_avg_pool2d _adaptive_avg_pool3d adaptive_max_pool2d adaptive_max_pool3d avg_pool2d
    avg_pool3d max_pool2d.default max_pool2d_with_indices max_pool3d_with_indices grid_sampler_2d grid_sampler_3d
    upsample_nearest1d.vec upsample_nearest2d.vec upsample_nearest3d.vec upsample_linear1d.vec
    upsample_bilinear2d.vec upsample_bicubic2d.vec upsample_trilinear3d.vec _upsample_bilinear2d_aa.vec
    _upsample_bicubic2d_aa.vec _upsample_nearest_exact1d.vec _upsample_nearest_exact2d.vec
    layer_norm.default native_layer_norm group_norm.default _weight_norm_interface
    scaled_dot_product_attention.default
    binary_cross_entropy binary_cross_entropy_with_logits huber_loss mse_loss nll_loss_forward smooth_l1_loss
    _prelu_kernel complex floor_divide hardswish log_sigmoid_forward polar _assert_async
    _log_softmax_backward_data _softmax_backward_data select_backward slice_backward diagonal_backward
    elu_backward hardtanh_backward leaky_relu_backward softplus_backward
"""

for _op in (*ops(_LISTED), *pointwise_ops()):
    if not schema(_op).is_mutable:
        entry(_op).allowed = True
