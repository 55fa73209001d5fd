import functools
import operator
import re
import subprocess

import numpy as np
import pytest
import torch
from tests.oracle import assert_same
from tests.server.apps import everyday, interfaces
from tests.server.apps.interfaces import Query, Span, Weighting

from abreast import Client


def test_a_pydantic_model_comes_keyed_bare_or_from_the_client(server):
    query = Query(text="some words", weighting=Weighting(scale=3))
    expected = interfaces.answer(interfaces.rank(*interfaces.prepare(query))).model_dump()
    with Client(server.url) as client:
        assert_same(client.call("rank", query), expected)
    for body in ({"query": query.model_dump()}, query.model_dump()):
        found = server.call("rank", **body).json()["result"]
        assert_same({**found, "log_score": float(found["log_score"])}, expected)


def test_a_pydantic_model_refuses_by_its_own_rules(server):
    reply = server.call("rank", text="words", weighting={"scale": -1})
    assert reply.status_code == 422
    assert reply.json()["error"]["message"] == "query.weighting.scale: Input should be greater than 0"


def test_a_whole_float_is_an_integer_and_a_byte_order_mark_is_ignored(server):
    reply = server.http.post("/v1/functions/look_up", content=b'\xef\xbb\xbf{"ids": [2.0], "scale": 1}')
    assert_same(torch.tensor(reply.json()["result"]["rows"]), everyday.table[[2]])


def test_a_form_is_refused_with_the_remedy(server):
    reply = server.http.post("/v1/functions/look_up", files={"image": b"pixels"})
    assert reply.status_code == 400
    assert "--data-binary" in reply.json()["error"]["message"]


def test_nan_in_an_untyped_field_of_a_model_is_not_null_and_numpy_text_is_text(server):
    expected = {"model": {"label": "log", "details": {"values": ["NaN"]}}, "sign": "-"}
    assert server.call("log_width", span=[3, 1]).json() == {"result": expected}


def test_a_named_tuple_is_one_argument(server):
    with Client(server.url) as client:
        result = client.call("log_width", Span(torch.tensor(2.0), torch.tensor(3.0)))
    assert result["model"]["details"] == {"values": [0]}


def test_a_complex_number_is_a_pair_both_ways(server):
    assert server.call("rotate", z=[[1, 2], 3]).json() == {"result": [[-2, 1], [0, 3]]}


def test_a_finite_number_never_becomes_infinity(server):
    assert "out of that range" in server.call("logarithm", x=[1, 1e39]).json()["error"]["message"]
    largest, infinite = server.call("logarithm", x=[3.4028235e38, "Infinity"]).json()["result"]
    assert (round(largest), infinite) == (89, "Infinity")
    assert "got the text '1.0'" in server.call("logarithm", x=["1.0"]).json()["error"]["message"]


def test_a_list_of_arrays_is_an_array_and_a_mask_is_not_dropped(server):
    image = np.random.rand(3, 2).astype("float32")
    with Client(server.url) as client:
        assert_same(client.call("positives", list(image)), image.ravel())
        assert_same(client.call("logarithm", list(image[0])), np.log(image[0]))
        assert client.call("byte_sum", bytearray(b"\1\2")) == 3
        with pytest.raises(TypeError, match="MaskedArray"):
            client.call("positives", np.ma.masked_less(image, 0.5))


def test_the_docs_hold_real_schemas_whose_references_resolve(server):
    reply = server.http.get("/openapi.json")
    document = reply.json()
    body = document["paths"]["/v1/functions/rank"]["post"]["requestBody"]["content"]["application/json"]
    assert body["schema"]["properties"]["query"]["required"] == ["text"]
    references = re.findall(r'"\$ref":"#/(.*?)"', reply.text)
    assert "components/schemas/rank.request.Weighting" in references
    for reference in references:
        assert functools.reduce(operator.getitem, reference.split("/"), document)["type"] == "object"


@pytest.mark.parametrize("name", ["classify", "byte_sum", "rank", "positives", "rotate"])
def test_the_curl_line_of_start_up_works(server, name):
    (line,) = re.findall(rf"(?m)^  (curl .*/{name} .*)", server.log())
    printed = subprocess.run(line, shell=True, capture_output=True, check=True, timeout=60).stdout
    example = server.http.get(f"/v1/functions/{name}/example").json()
    assert printed == server.call(name, **example).raise_for_status().content
    assert re.search(rf"(?m)^{name}: tier (plan|vmap|loop)", server.log())
