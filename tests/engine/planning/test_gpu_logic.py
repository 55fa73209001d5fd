"""What a plan does for a GPU, tried without one."""

import pytest
import torch
import torch.nn.functional as F
from tests.oracle import assert_same
from torch import nn

from abreast_engine.planning.gpu.graphs import GpuStage, bucket_for
from abreast_engine.planning.gpu.transfers import Staging
from abreast_engine.planning.pipeline import Group, Pipeline
from abreast_engine.planning.simplifying import simplified
from abreast_engine.planning.tracing import BATCH, batched, with_shapes
from abreast_engine.programs.indices import CheckedIndices
from abreast_engine.programs.paths import Paths

CPU, META = torch.device("cpu"), torch.device("meta")
TABLE = torch.randn(10, 4, generator=torch.Generator().manual_seed(0))


def graph_of(fn, example, device):
    path, tensors = Paths(fn).route(example)
    graph = path.program.graph(path.weights, device)
    return graph, graph.bind(tuple(x.shape for x in tensors))


def stage_of(fn, example, record):
    graph, sizes = graph_of(fn, example, CPU)
    lowered = simplified(batched(with_shapes(graph, sizes, (), CPU), {}, (), CPU), CPU)
    return GpuStage(lowered, CPU, BATCH, record)


def record_like_a_cuda_graph(run):
    outputs = run()
    return outputs, lambda: [old.copy_(new) for old, new in zip(outputs, run(), strict=True)]


def test_tensors_that_a_function_makes_or_closes_over_are_placed():
    linear = nn.Linear(4, 4)

    def fn(x):
        made = torch.arange(x.shape[0])[:, None] + torch.tensor([1.0, 2, 3, 4]) + torch.zeros(4, device="cpu")
        return (linear(x) + made + TABLE[0]).cumsum(0).cpu(), torch.ones(2)

    graph, sizes = graph_of(fn, torch.randn(3, 4), META)
    pipeline = Pipeline(graph, sizes, sizes.keys(), META)
    groups = [Group(pipeline.fit(((n, 4),)), 2, [torch.empty(2, n, 4, device=META)]) for n in (3, 5)]
    placed = [[(x.device, x.shape) for x in outputs] for _, outputs in pipeline.run(groups)]
    assert placed == [[(META, (2, n, 4)), (META, (2, 2))] for n in (3, 5)]


def test_buckets_waste_at_most_a_third():
    assert all(count <= bucket_for(count) <= 1.5 * count for count in range(1, 5000))
    assert len({bucket_for(count) for count in range(1, 4097)}) < 25


def test_replay_shows_nothing_of_an_earlier_batch():
    stage = stage_of(
        lambda ids: F.embedding(ids, TABLE).sum(0), torch.tensor([1, 2]), record_like_a_cuda_graph
    )
    batches = [torch.randint(10, (count, 2)) for count in (8, 8, 8, 7, 8, 7)]
    results = [stage({BATCH: len(ids)}, ids)[0] for ids in batches]
    assert stage.description == "replayed as CUDA graphs"
    with pytest.raises(IndexError):
        stage({BATCH: 8}, torch.tensor([[0, 0]] * 7 + [[0, 10]]))
    assert_same(stage({BATCH: 7}, batches[3])[0], results[3])  # the bad row is now a spare one
    assert_same(results, [TABLE[ids].sum(1) for ids in batches])


def test_graph_that_differs_from_the_plain_run_is_dropped():
    stage = stage_of(torch.sin, torch.ones(3), lambda run: (run(), lambda: None))  # replays nothing
    for xs in torch.randn(4, 5, 3):
        assert_same(stage({BATCH: 5}, xs)[0], xs.sin())
    assert stage.description is None


INDEXING = {
    "embedding": lambda k: F.embedding(k, TABLE),
    "index": lambda k: TABLE.t()[:, k],
    "index_select": lambda k: TABLE.index_select(0, k),
    "gather": lambda k: TABLE[:, 0].gather(0, k),
    "take": lambda k: TABLE[:, 0].take(k),
    "scatter": lambda k: torch.zeros(10).scatter(0, k, 1.0),
    "index_put": lambda k: torch.zeros(10).index_put((k,), torch.ones(())),
    "index_add": lambda k: torch.zeros(10).index_add(0, k, torch.ones(2)),
    "cross_entropy": lambda k: F.cross_entropy(TABLE.t()[:2], k),
}


@pytest.mark.parametrize("name", INDEXING)
def test_indices_are_checked_before_the_kernel(name):
    fn, good = INDEXING[name], torch.tensor([[0, 9], [3, 4]])
    stage = stage_of(fn, good[0], None)
    assert_same(stage({BATCH: 2}, good)[0], torch.stack([fn(k) for k in good]))
    for bad in (10, -11):
        with pytest.raises(IndexError, match="or an assertion"):
            stage({BATCH: 2}, torch.tensor([[0, bad], [3, 4]]))
        with pytest.raises(IndexError, match=f"index {bad} is out of range for"), CheckedIndices("cpu"):
            fn(torch.tensor([0, bad]))


def test_tensors_survive_staging_and_do_not_share_its_buffer():
    staging = Staging(CPU)
    tensors = [TABLE.t(), torch.tensor([True, False]), torch.arange(3), torch.zeros(0, 2), torch.tensor(1j)]
    there = staging.upload(tensors)
    back = staging.download(there)
    staging.download(staging.upload([torch.full((50,), 7.0)]))
    assert_same([there, back], [tensors, tensors])
