import pytest
import torch
from tests.oracle import assert_same
from tests.server.apps import everyday as app


def result(reply):
    assert reply.status_code == 200, reply.text
    return reply.json()["result"]


def behind_a_pause(server, name, requests):
    """Sends the requests while the worker is held up, so that they meet in the queue."""
    with server.held_up("pause", seconds=0.5) as threads:
        return list(threads.map(lambda arguments: server.call(name, **arguments), requests))


def test_requests_from_different_connections_share_batches(server):
    xs = torch.randn(24, 4)
    before = server.metric("abreast_batch_size_count", function="classify")
    replies = behind_a_pause(server, "classify", [{"x": x.tolist()} for x in xs])
    assert_same([torch.tensor(result(reply)) for reply in replies], [app.classify(x) for x in xs])
    assert server.metric("abreast_batch_size_count", function="classify") - before < len(xs) / 2


def test_bad_requests_fail_alone(server):
    xs = torch.randn(8, 4)
    bad = [{"x": [1.0, 2.0]}, {"x": "text"}, {"y": 1}, {"x": [[1.0] * 4]}]
    requests = [each for x, other in zip(xs, bad * 2, strict=True) for each in ({"x": x.tolist()}, other)]
    replies = behind_a_pause(server, "classify", requests)
    assert_same([torch.tensor(result(reply)) for reply in replies[::2]], [app.classify(x) for x in xs])
    assert [reply.status_code for reply in replies[1::2]] == [422] * 8


def test_texts_of_different_lengths_go_through_preprocess(server):
    texts = ["a", "", "somewhat longer", "é", "mid size"]
    replies = behind_a_pause(server, "embed", [{"text": text} for text in texts])
    for text, reply in zip(texts, replies, strict=True):
        if text in ("", "é"):
            assert reply.json()["error"]["code"] == "function_error"
        else:
            assert_same(torch.tensor(result(reply)), app.embed(app.letters(text)))


def test_several_parameters_nests_and_postprocess(server):
    found = result(server.call("look_up", ids=[3, 1, 4], scale=2))
    assert_same(torch.tensor(found["rows"]), app.table[[3, 1, 4]] * 2)
    assert found["count"] == 3
    assert result(server.call("nested", pair={"a": [1, 2], "b": [[[3, 4]]]})) == [10, [1, 2]]
    assert result(server.call("label", values=[1, 2, 3])) == ["big", None]


def test_bytes_come_raw_or_as_base64(server):
    assert result(server.http.post("/v1/functions/byte_sum", content=b"\x01\x02\xff")) == 258
    assert result(server.call("byte_sum", data="AQL/")) == 258


def test_nan_and_infinity_have_a_spelling(server):
    assert result(server.call("logarithm", x=[-1, 0, "Infinity", "NaN", 1])) == [
        *("NaN", "-Infinity", "Infinity", "NaN", 0)
    ]


@pytest.mark.parametrize(
    ("name", "body", "status", "cause"),
    [
        ("classify", b"{", 400, "not JSON"),
        ("classify", b'{"x": [NaN]}', 400, 'as "NaN"'),
        ("classify", b"[" * 100_000, 400, "not JSON"),
        ("classify", b"[1]", 422, "the keys ['x']"),
        ("classify", b'{"x": [1, 2, 3, null]}', 422, "x[3]"),
        ("classify", b'{"x": 1}', 422, "rank 1"),
        ("classify", b'{"x": [1, 2, 3]}', 422, "shapes cannot be multiplied"),
        ("look_up", b'{"ids": [1.5], "scale": 1}', 422, "int32"),
        ("look_up", b'{"ids": [4294967297], "scale": 1}', 422, "int32"),
        ("look_up", b'{"ids": [999], "scale": 1}', 422, "out of bounds"),
        ("nested", b'{"pair": {"a": [1], "b": [[[1], [1, 2]]]}}', 422, "pair.b[0]"),
        ("classify", b" " * (2 << 20), 413, "limit of 1048576 bytes"),
        ("absent", b"{}", 404, "classify"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_refusal_names_its_cause(server, name, body, status, cause):
    reply = server.http.post(f"/v1/functions/{name}", content=body)
    assert reply.status_code == status
    assert cause in reply.json()["error"]["message"]


def test_a_body_without_a_length_is_limited_too(server):
    reply = server.http.post("/v1/functions/classify", content=iter([b" " * 65536] * 40))
    assert reply.json()["error"]["code"] == "too_large"


def test_the_log_has_paths_and_tracebacks_but_replies_do_not(server):
    error = server.call("read", name="absent").json()["error"]
    assert error["type"] == "FileNotFoundError"
    assert error["message"] == "[Errno 2] No such file or directory: '<path>'"
    assert "everyday.py.absent" in server.log()


def test_a_deadline(server):
    assert server.call("pause", {"abreast-timeout": "0.05"}, seconds=0.3).status_code == 504
    assert server.call("pause", {"abreast-timeout": "30"}, seconds=0).status_code == 200
    assert server.call("pause", {"abreast-timeout": "soon"}, seconds=0).status_code == 400


def test_listing_probes_and_docs(server):
    listed = {each["name"]: each for each in server.http.get("/v1/functions").json()["functions"]}
    assert listed["classify"]["tier"] == "plan"
    paths = server.http.get("/openapi.json").json()["paths"]
    for name in listed:
        request = paths[f"/v1/functions/{name}"]["post"]["requestBody"]["content"]["application/json"]
        assert server.http.post(f"/v1/functions/{name}", json=request["example"]).status_code == 200
    for path in ("/health/live", "/health/ready", "/docs", "/"):
        assert server.http.get(path, follow_redirects=True).status_code == 200
    assert server.http.get("/absent").json()["error"]["code"] == "not_found"
    assert server.http.get("/v1/functions/classify").status_code == 405
