import hashlib

import msgspec
import pytest
import torch

from abreast.wire import parts as wire


def rows(count=1, layout=None, **array):
    column = {"dtype": "float32", "shape": [1, 4], "data": bytes(16), **array}
    return msgspec.msgpack.encode([{"part": "rows", "count": count, "layout": layout, "columns": [column]}])


def test_the_documented_encoding_is_accepted(server):
    (part,) = msgspec.msgpack.decode(server.http.post("/v1/batches/classify", content=rows()).content)
    assert (part["count"], part["columns"][0]["shape"]) == (1, [1, 3])


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (b"\x80\x04pickle", 400),
        (b"\x91" * 100_000, 400),
        (rows(count=2), 400),
        (rows(dtype="object"), 400),
        (rows(shape=[1, 5]), 400),
        (rows(shape=[-1, -4]), 400),
        (rows(layout={"kind": "tuple", "children": [None, None]}), 400),
        (rows(count=10**12, shape=[10**12, 0], data=b""), 413),
        (wire.encode([wire.Failure("made up", "")]), 400),
    ],
    ids=range(9),
)
def test_malformed_rows_are_refused(server, body, status):
    assert server.http.post("/v1/batches/classify", content=body).status_code == status


def test_a_shape_that_torch_cannot_hold_fails_its_example(server):
    reply = server.http.post("/v1/batches/classify", content=rows(shape=[1, 0, 2**63], data=b""))
    assert [type(part) for part in wire.decode(reply.content)] == [wire.Failure]
    assert server.metric("abreast_worker_restarts_total") == 0


def test_blobs_are_verified_and_programs_admitted(server):
    blob = b"not a program"
    digest = hashlib.sha256(blob).hexdigest()
    body = wire.encode(wire.pack([(torch.ones(2),)]))
    assert server.http.post(f"/v1/programs/{digest}", content=body).json()["error"]["missing"] == [digest]
    assert server.http.put(f"/v1/blobs/{digest}", content=b"something else").status_code == 400
    assert server.http.put("/v1/blobs/short", content=blob).status_code == 400
    assert server.http.put(f"/v1/blobs/{digest}", content=blob).status_code == 200
    assert server.http.post(f"/v1/programs/{digest}", content=body).json()["error"]["code"] == "bad_program"
