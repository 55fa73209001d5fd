import random

import msgspec
import numpy as np
import pytest
import torch
from tests.oracle import assert_same

from abreast_engine.errors import ProgramError
from abreast_engine.planning.blocks import Block
from abreast_engine.planning.runner import Runner
from abreast_engine.programs.admission import load_program
from abreast_engine.programs.paths import Paths
from abreast_engine.programs.program import Items, Named, Node, Ref, Weight
from abreast_engine.programs.sizes import Formula, Symbol

W = torch.randn(3, 2, generator=torch.Generator().manual_seed(0))


def fn(x):
    return (x @ W).mean(0) if x.sum() > 0 else x


@pytest.fixture(scope="module")
def path():
    return Paths(fn).route(torch.ones(4, 3))[0]


def altered(path, **changes):
    return msgspec.msgpack.encode(msgspec.structs.replace(path.program.contents, **changes))


def test_program_runs_from_its_bytes_and_keeps_its_guards(path):
    program = load_program(path.program.to_bytes())
    weights = {
        spec.digest: spec.tensor(path.weights[spec.digest].numpy().tobytes()) for spec in program.weights
    }
    examples = [
        torch.ones(7, 3),
        -torch.ones(7, 3),
        torch.ones(1, 3),
        torch.ones(7, 4),
        torch.ones(7, 3).double(),
    ]
    outcomes = Runner(program, weights).run(
        [Block(np.array([row]), [x[None]]) for row, x in enumerate(examples)]
    )
    assert program.digest == path.program.digest
    assert_same([block.example() for block in outcomes.done], [[fn(examples[0])]])
    assert sorted(block.rows[0] for block in outcomes.missed) == [1, 2, 3, 4]


def one_node(op, *args, result=Ref(2), **kwargs):  # noqa: B008
    return {"nodes": (Node(op, args, kwargs, result),), "outputs": (Ref(0),)}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (one_node("aten.from_file.default", "some file"), "may not use"),
        (one_node("aten.empty.memory_format", Items((9,))), "may not use"),
        (one_node("aten.as_strided.default", Ref(0), Items((9,)), Items((1,))), "may not use"),
        (one_node("aten._unsafe_index.Tensor", Ref(0), Items((Ref(0),))), "may not use"),
        (one_node("aten.add_.Tensor", Ref(1), 1), "may not use"),
        (one_node("aten.sin.out", Ref(0), out=Ref(1)), "may not use"),
        (one_node("aten.sin.default", Ref(2)), "before it is made"),
        (one_node("aten.sin.default", Ref(0), result=Ref(0)), "malformed result"),
        (one_node("aten.zeros.default", Items((Symbol(7),))), "before it is known"),
        (one_node("aten.zeros.default", Items((Formula("eval", ()),))), "unknown function"),
        (one_node("aten.zeros.default", Items((Formula("mul", (9,) * 999),))), "more than 256 terms"),
        (one_node("aten.zeros.default", Items((1,)), layout=Named("sparse_coo")), "unknown constant"),
        (one_node("aten.grid_sampler_2d.default", Ref(0), Ref(0), 7, 0, False), "unknown mode"),
        (one_node("aten._fft_c2c.default", Ref(0), Items((9,)), 0, True), "may not use"),
        ({"weights": (Weight("../secret", "float32", (1,)),)}, "digest"),
        ({"format": 99}, "format 99"),
    ],
)
def test_refusal_names_its_cause(path, changes, cause):
    with pytest.raises(ProgramError, match=cause):
        load_program(altered(path, **changes))


def test_text_in_a_program_stays_text(path, tmp_path):
    code = f"open({str(tmp_path / 'made')!r}, 'w')"
    node = one_node("aten.gelu.default", Ref(0), **{"approximate": f"' + {code} + '", f"x={code}, y": 1})
    runner = Runner(load_program(altered(path, **node)), path.weights)
    assert list(runner.run([Block(np.array([0]), [torch.ones(1, 4, 3)])]).failed) == [0]
    assert not list(tmp_path.iterdir())


def test_damaged_program_is_refused_or_loads(path):
    rng, refused = random.Random(0), 0
    for _ in range(2000):
        data = bytearray(path.program.to_bytes())
        for _ in range(rng.randint(1, 3)):
            data[rng.randrange(len(data))] = rng.randrange(256)
        try:
            load_program(bytes(data))
        except ProgramError:
            refused += 1
    assert refused > 1000


def test_weight_of_the_wrong_size_is_refused(path):
    with pytest.raises(ProgramError, match="5 bytes"):
        path.program.weights[0].tensor(b"12345")
