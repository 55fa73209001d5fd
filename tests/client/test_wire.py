import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tests.oracle import assert_same

from abreast.wire import parts as wire
from abreast.wire.arrays import as_ndarrays, as_tensors


def round_trip(values, split=as_tensors):
    return wire.unpack(wire.decode(wire.encode(wire.pack(values))), split)


@pytest.mark.parametrize(
    "dtype",
    "bool uint8 int8 int16 uint16 int32 int64 uint64 float16 bfloat16 float32 float64 complex64 complex128 "  # noqa: SIM905
    "float8_e4m3fn float8_e5m2".split(),
)
def test_tensors_round_trip_exactly(dtype):
    x = (torch.rand(4, 6) * 100).to(getattr(torch, dtype))
    values = [x, x.T, x[::2, 1::3], x[1, 2], x[:0], x[:1, 0], x[0].expand(3, 6), x.conj()]
    for got, want in zip(round_trip(values), values, strict=True):
        assert (got.dtype, got.tolist()) == (want.dtype, want.tolist())
        assert got.shape == want.shape


def test_numpy_arrays_round_trip_and_bfloat16_widens():
    values = [np.arange(6).reshape(2, 3).T, np.arange(3, dtype=">f4"), np.float16(1.5), np.zeros((0, 2))]
    for got, want in zip(round_trip(values, as_ndarrays), values, strict=True):
        assert (got.dtype.name, got.shape, got.tolist()) == (want.dtype.name, want.shape, want.tolist())
    x = torch.randn(5).bfloat16()
    assert_same(round_trip([x], as_ndarrays), [x.float().numpy()], rtol=0, atol=0)


def test_alike_examples_travel_stacked_and_arrive_owning_their_memory():
    values = [(x, {"n": n}) for n, x in enumerate(torch.randn(50, 3))]
    assert [part.count for part in wire.pack(values)] == [50]
    assert_same(round_trip(values), values)
    assert {x.untyped_storage().nbytes() for x, _ in round_trip(values)} == {12}
    assert all(x.flags.owndata and x.flags.writeable for x, _ in round_trip(values, as_ndarrays))


@pytest.mark.parametrize(
    "bad", [object(), 1 << 70, "\ud800", {(1, 2): 3}, torch.eye(2).to_sparse()], ids=range(5)
)
def test_a_value_that_cannot_travel_fails_alone(bad):
    before, failure, after = round_trip([1, bad, 2])
    assert (before, failure.code, after) == (1, "unsendable", 2)


leaves = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-9, 9),
    st.text(max_size=2),
    st.lists(st.integers(0, 99), max_size=2).map(torch.tensor),
)
nests = st.recursive(
    leaves,
    lambda inner: st.lists(inner, max_size=2) | st.tuples(inner) | st.dictionaries(st.just("k"), inner),
    max_leaves=3,
)


@given(st.lists(nests, max_size=8), st.integers(0, 8))
@settings(max_examples=150, deadline=None, database=None)
def test_cutting_and_merging_keep_the_sequence(values, at):
    at = min(at, len(values))
    head, tail = wire.cut(wire.decode(wire.encode(wire.pack(values))), [at, len(values) - at])
    assert_same(wire.unpack(head, as_tensors), values[:at])
    assert_same(wire.unpack(wire.merge(head + tail), as_tensors), values)
    parts, order = wire.pack_sorted(values)
    assert_same(wire.unpack(parts, as_tensors), [values[n] for n in order or range(len(values))])


@pytest.mark.parametrize(
    "values",
    [
        [torch.ones(2), torch.ones(2).double()],
        [{"a": 1, "b": torch.ones(1)}, {"b": torch.zeros(1), "a": 2}],
        [(1, torch.ones(1)), [1, torch.ones(1)]],
        [[1, [2.0, True]], [1, [torch.ones(1), True]]],
        [(1,), (1, 2)],
    ],
    ids=range(5),
)
def test_values_that_are_nearly_alike_stay_different(values):
    assert_same(round_trip(values), values)
