import json

import ml_dtypes
import numpy as np
import pytest
import torch
import tritonclient.http as triton
from tests.oracle import assert_same, loop
from tests.server.apps import everyday as app
from tests.server.apps import interfaces
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

either_form = pytest.mark.parametrize("binary", [True, False], ids=["binary", "json"])


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(server.url.removeprefix("http://")) as connected:
        yield connected


def infer(client, name, arrays, binary=True, **options):
    inputs = [
        triton.InferInput(key, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(
            array, binary
        )
        for key, array in arrays.items()
    ]
    names = [each["name"] for each in client.get_model_metadata(name)["outputs"]]
    outputs = None if binary else [triton.InferRequestedOutput(each, binary_data=False) for each in names]
    reply = client.infer(name, inputs, outputs=outputs, request_id="r1", **options)
    assert (reply.get_response()["model_name"], reply.get_response()["id"]) == (name, "r1")
    return {each: reply.as_numpy(each).copy() for each in names}


def test_health_and_metadata(client):
    assert client.is_server_live()
    assert client.is_server_ready()
    assert client.is_model_ready("classify", "1")
    assert not client.is_model_ready("classify", "2")
    assert not client.is_model_ready("absent")
    assert client.get_server_metadata()["extensions"] == ["binary_tensor_data"]
    assert "embed" in [each["name"] for each in client.get_model_repository_index()]
    metadata = client.get_model_metadata("look_up")
    assert [tuple(each.values()) for each in metadata["inputs"] + metadata["outputs"]] == [
        ("ids", "INT32", [-1, -1]),
        ("scale", "FP64", [-1]),
        ("rows", "FP32", [-1, -1, -1]),
        ("count", "INT64", [-1]),
    ]
    assert client.get_model_config("embed")["input"][0]["data_type"] == "TYPE_STRING"
    with pytest.raises(InferenceServerException, match="no model is named 'absent'"):
        client.get_model_metadata("absent")


@either_form
@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
def test_the_first_dim_counts_examples(client, binary, compression):
    xs = torch.randn(70, 4)
    options = {"request_compression_algorithm": compression, "response_compression_algorithm": compression}
    found = infer(client, "classify", {"x": xs.numpy()}, binary, model_version="1", **options)
    assert_same(list(torch.from_numpy(found["result"])), loop(app.classify, xs))


@either_form
def test_several_inputs_and_outputs_and_nests(client, binary):
    ids, scales = np.array([[1, 2], [3, 4], [5, 6]], np.int32), np.array([1, 2, 3], np.float32)
    found = infer(client, "look_up", {"scale": scales, "ids": ids}, binary)
    assert_same(found, {"rows": app.table.numpy()[ids] * scales[:, None, None], "count": np.full(3, 2)})
    arrays = {"pair.a": np.float32([[1, 2], [3, 4]]), "pair.b": np.float32([[[[10]]], [[[20]]]])}
    assert_same(
        infer(client, "nested", arrays, binary),
        {"result.0": np.float32([13, 27]), "result.1": arrays["pair.a"]},
    )


@either_form
@pytest.mark.parametrize("shape", [(3,), (3, 1)])
def test_bytes_carry_text(client, binary, shape):
    texts = ["one", "a longer text", "x"]
    found = infer(client, "embed", {"text": np.array(texts, object).reshape(shape)}, binary)
    assert_same(list(torch.from_numpy(found["result"])), loop(app.embed, map(app.letters, texts)))


def test_bytes_carry_raw_bytes_and_json(client):
    found = infer(client, "byte_sum", {"data": np.array([b"\xff\0", b"\1"], object)})
    assert found["result"].tolist() == [255, 1]
    (text,) = infer(client, "rank", {"query": np.array([b'{"text": "abc"}'], object)})["result"]
    assert json.loads(text)["best"] == interfaces.rank(app.letters("abc"), 1).argmax()
    found = infer(client, "label", {"values": np.array([[1.0], [9.0]])})
    assert found["result.0"].tolist() == [b"small", b"big"]


@either_form
def test_nan_and_infinity_survive(client, binary):
    xs = torch.tensor([[-1, 0, torch.inf, torch.nan]])
    assert_same(infer(client, "logarithm", {"x": xs.numpy()}, binary)["result"], xs.log().numpy())


def test_half_precision_inputs(client):
    for dtype in (np.float16, ml_dtypes.bfloat16):
        found = infer(client, "logarithm", {"x": np.array([[1, 4]], dtype)})
        assert_same(found["result"], np.log(np.float32([[1, 4]])))


@pytest.mark.parametrize(
    ("name", "arrays", "cause"),
    [
        ("classify", {"y": np.ones((1, 4))}, r"must be \['x'\]"),
        ("classify", {"x": np.ones(4)}, "2 dims"),
        ("classify", {"x": np.ones((0, 4))}, "one or more"),
        ("classify", {"x": np.ones((2001, 4))}, "limit of 2000"),
        ("classify", {"x": np.array([[b"1"]], object)}, "FP32, not BYTES"),
        ("look_up", {"ids": np.ones((1, 1)) / 2, "scale": np.ones(1)}, "int32"),
        ("look_up", {"ids": np.ones((2, 1), int), "scale": np.ones(1)}, "the same in every input"),
        ("embed", {"text": np.array(["fine", ""], object)}, "example 1: 'no letters'"),
        ("embed", {"text": np.array([b"\xff"], object)}, "utf-8"),
        ("positives", {"image": np.float32([[[1, 1]], [[1, 0]]])}, "shape differs between examples"),
    ],
)
def test_an_error_names_its_cause(client, name, arrays, cause):
    with pytest.raises(InferenceServerException, match=cause):
        infer(client, name, arrays)


def request(**changes):
    tensor = {"name": "x", "datatype": "FP32", "shape": [1, 4], "data": [[1, 2, 3, 4]], **changes}
    return json.dumps({"inputs": [tensor]}).encode()


def test_a_bad_request_fails_alone_in_its_batch(server):
    bodies = [
        request(),
        b"{",
        request(data=[1, 2]),
        request(datatype="INT8", data=[1, 2, 3, 400]),
        request(datatype="INT8", data=[1, 2, 3, 1.5]),
        request(data=None, parameters={"binary_data_size": 16}),
        request(parameters={"shared_memory_region": "r"}),
        request(shape=[1, 3], data=[1, 2, 3]),
        request(data=[4, 3, 2, 1]),
    ]
    with server.held_up("pause", seconds=0.3) as threads:
        first, *bad, last = threads.map(
            lambda body: server.http.post("/v2/models/classify/infer", content=body), bodies
        )
    for reply, x in ((first, [1.0, 2, 3, 4]), (last, [4.0, 3, 2, 1])):
        assert_same(torch.tensor(reply.json()["outputs"][0]["data"]), app.classify(torch.tensor(x)))
    assert [reply.status_code for reply in bad] == [400, 422, 422, 422, 400, 400, 422]
    bad += [server.http.get("/v2/absent"), server.http.post("/v2/models/absent/infer", content=request())]
    assert {type(reply.json()["error"]) for reply in bad} == {str}
