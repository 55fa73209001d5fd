"""Pooling, resampling and padding: ops that already take [N, C, *spatial], and often [C, *spatial]."""

from typing import Any

from abreast_engine.rules.dims import formatted_like
from abreast_engine.rules.table import Call, batches


def _with_backward(names: str) -> str:
    return " ".join(f"{name} {name}_backward" for name in names.split())


_TREAT_CHANNELS_ALIKE = """
    _adaptive_avg_pool2d _adaptive_avg_pool3d adaptive_max_pool2d adaptive_max_pool3d avg_pool2d avg_pool3d
    max_pool2d_with_indices max_pool3d_with_indices reflection_pad1d reflection_pad2d reflection_pad3d
    replication_pad1d replication_pad2d replication_pad3d
"""
_NEED_N = """
    _upsample_bicubic2d_aa _upsample_bilinear2d_aa _upsample_lanczos2d_aa _upsample_nearest_exact1d
    _upsample_nearest_exact2d _upsample_nearest_exact3d cudnn_grid_sampler grid_sampler_2d grid_sampler_3d
    upsample_bicubic2d upsample_bilinear2d upsample_linear1d upsample_nearest1d upsample_nearest2d
    upsample_nearest3d upsample_trilinear3d
"""


@batches(_with_backward(_TREAT_CHANNELS_ALIKE + _NEED_N))
@batches("channel_shuffle max_unpool2d max_unpool3d max_pool2d.default")
def into_first_dim(call: Call) -> Any:
    """[B, N, ...] -> [B * N, ...] for every tensor, and back."""
    changes: dict[str, Any] = call.folded(**dict.fromkeys(call.tensors(), 0))
    if "input_size" in call.arguments:
        first, *rest = call["input_size"]
        changes["input_size"] = [call.size * first, *rest]
    return call.unfolded(call.run(**changes))


@batches("im2col", plain_rank=3)
@batches("col2im", plain_rank=2)
@batches(_with_backward("fractional_max_pool2d"), plain_rank=3)
@batches(_with_backward("fractional_max_pool3d"), plain_rank=4)
def into_optional_n(call: Call, plain_rank: int) -> Any:
    """An example without an N gets the batch as its N."""
    if call.rank("self") != plain_rank:
        return into_first_dim(call)
    changes = {name: call.stacked(name) for name in call.tensors()}
    if "random_samples" in changes:  # has an N of 1 even so
        changes["random_samples"] = changes["random_samples"].select(1, 0)
    return call.run(**changes)


@batches("affine_grid_generator")
def affine_grid(call: Call) -> Any:
    first, *rest = call["size"]
    return call.unfolded(call.run(**call.folded(theta=0), size=[call.size * first, *rest]))


@batches("constant_pad_nd")
def constant_pad(call: Call) -> Any:
    return (
        formatted_like(call.run(), call["self"])
        if len(call["pad"]) <= 2 * call.rank("self")
        else NotImplemented
    )


@batches("pixel_shuffle pixel_unshuffle")
def pixel_shuffle(call: Call) -> Any:
    return formatted_like(call.run(), call["self"]) if call.rank("self") >= 3 else NotImplemented
