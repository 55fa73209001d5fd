import torch
from tests.oracle import assert_same

from abreast.wire import parts as wire
from abreast.wire.arrays import as_tensors
from abreast_server.execution.stacking import LONG_RUN, run_parts


def test_long_runs_stay_stacked_and_the_rest_share_one_list():
    examples = [torch.randn(1), *torch.randn(LONG_RUN, 2), torch.randn(3)]
    calls = []

    def stacked(rows):
        calls.append(("stacked", rows.count))
        return [wire.pack_stacked(-rows.columns[0].tensor(), rows.count)]

    def each(loose):
        calls.append(("each", len(loose)))
        return [-x for x in loose]

    assert_same(
        wire.unpack(run_parts(wire.pack(examples), stacked, each), as_tensors), [-x for x in examples]
    )
    assert calls == [("stacked", LONG_RUN), ("each", 2)]


def test_an_example_that_breaks_the_whole_list_fails_alone():
    parts = run_parts(wire.pack([1, 0, 4]), lambda rows: None, lambda loose: [1 / x for x in loose])
    first, failure, last = wire.unpack(parts, as_tensors)
    assert (first, failure.type, last) == (1, "ZeroDivisionError", 0.25)
