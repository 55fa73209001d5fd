"""Turns the samples in PyTorch's OpInfo database into batches of examples that differ."""

import itertools
import os
import random
import warnings
from dataclasses import dataclass

import numpy as np
import torch
from torch.utils import _pytree as pytree

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    from torch.testing._internal.common_methods_invocations import op_db

BATCH = 3
DEVICE = os.environ.get("OPINFO_DEVICE", "cpu")
ENTRIES = {".".join(filter(None, (op.name, op.variant_test_name))): op for op in op_db}

# Entries that have no loop to compare with. Those that take no tensor or do not run here are found by trying.
NOT_COMPARABLE = {
    "random": """
        bernoulli cauchy exponential geometric log_normal multinomial normal normal.in_place
        normal.number_mean rand_like randint_like randn_like uniform nn.functional.dropout
        nn.functional.dropout2d nn.functional.dropout3d nn.functional.feature_alpha_dropout.with_train
    """,
    "uninitialised memory": "empty_like new_empty new_empty_strided resize_ resize_as_",
    "data-dependent shape": "argwhere bincount masked_select nonzero unique unique_consecutive",
    "raw storage": "as_strided as_strided.partial_views as_strided_copy as_strided_scatter",
    "Python value": "allclose equal item",
    "sparse": "sparse.mm.reduce sparse.sampled_addmm to_sparse",
}
EXCLUDED = {name: reason for reason, names in NOT_COMPARABLE.items() for name in names.split()}


@dataclass
class Sample:
    """One call. `variants[i]` holds the values that its i-th tensor takes in the examples."""

    leaves: list
    structure: pytree.TreeSpec
    places: list[int]
    variants: list[list[torch.Tensor]]

    def call(self, op, tensors):
        leaves = list(self.leaves)
        for place, tensor in zip(self.places, tensors, strict=True):
            leaves[place] = tensor
        args, kwargs = pytree.tree_unflatten(leaves, self.structure)
        return op(*args, **kwargs)

    def in_dims(self):
        """Each subset of the tensors batched, with the batch dim first and last."""
        count = len(self.places)
        sizes = range(1, count + 1) if count <= 5 else (1, count - 1, count)
        subsets = [subset for size in sizes for subset in itertools.combinations(range(count), size)]
        return [
            tuple(dim if i in subset else None for i in range(count)) for subset in subsets for dim in (0, -1)
        ]


def dtype_for(op, preferred=torch.float32):
    supported = op.supported_dtypes(DEVICE)
    return next((d for d in (preferred, torch.float32, torch.int64, torch.complex64) if d in supported), None)


def samples(op, dtype):
    """The entry's samples, drawn once per example under different seeds."""
    draws = [_drawn(lambda: op.sample_inputs_func(op, DEVICE, dtype, False), seed) for seed in range(BATCH)]
    merged = [sample for versions in zip(*draws, strict=False) if (sample := _merged(versions)).places]
    if op.name == "nn.functional.rrelu":  # draws once per negative element, so examples cannot share draws
        return [sample for sample in merged if not any(leaf is True for leaf in sample.leaves)]
    return merged


def error_samples(op):
    """Calls that the op refuses."""
    if op.error_inputs_func is None:
        return []
    draws = _drawn(lambda: (error.sample_input for error in op.error_inputs_func(op, DEVICE)), 0)
    # Most calls with `out=` are refused for overlapping their inputs, which copying them undoes.
    draws = [draw for draw in draws if "out" not in pytree.tree_unflatten(*draw)[1]]
    return [sample for draw in draws if (sample := _merged([draw] * BATCH, vary=False)).places]


def _drawn(generate, seed):
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)
    # Some generators go on to change what they have yielded.
    calls = (((sample.input, *sample.args), dict(sample.kwargs)) for sample in generate())
    return [pytree.tree_flatten(call, is_leaf=lambda x: isinstance(x, torch.Size)) for call in calls]


def _merged(versions, vary=True):
    leaves, structure = versions[0]
    places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
    if any(leaves[i].layout != torch.strided or leaves[i].device.type != DEVICE for i in places):
        places = []
    alike = [other if _same_call(other, leaves) else leaves for other, _ in versions]
    variants = [[version[i].detach() for version in alike] for i in places]
    if vary and all(torch.equal(each[0], other) for each in variants for other in each[1:2]):
        variants[:1] = [[_shifted(x, n) for n, x in enumerate(each)] for each in variants[:1]]
    return Sample(leaves, structure, places, variants)


def _same_call(first, second):
    def outline(leaf):
        if isinstance(leaf, torch.Tensor):
            return leaf.shape, leaf.dtype
        return type(leaf) if callable(leaf) else repr(leaf)

    return list(map(outline, first)) == list(map(outline, second))


def _shifted(x, n):
    """Another value for a tensor that the seed does not change."""
    if x.is_floating_point() or x.is_complex():
        return x * (1 - n / 8)
    return x.roll(n) if x.dim() else x
