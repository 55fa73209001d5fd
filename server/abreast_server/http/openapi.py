"""Describes in OpenAPI the routes that are answered ahead of FastAPI."""

from typing import Any

from abreast.wire import MEDIA_TYPE
from abreast_server.replies import STATUS
from abreast_server.workers.messages import FunctionInfo

_BYTES = {"schema": {"type": "string", "format": "binary"}}
_TIMEOUT = {"name": "Abreast-Timeout", "in": "header", "description": "Seconds", "schema": {"type": "number"}}


def with_example_routes(document: dict[str, Any], functions: dict[str, FunctionInfo], keyed: bool) -> Any:
    paths = {f"/v1/functions/{name}": {"post": _function(name, info)} for name, info in functions.items()}
    any_json = {"application/json": {"schema": {"type": "object"}}}
    rows = {MEDIA_TYPE: _BYTES}
    for method, path, summary, request, reply in [
        ("post", "/v1/functions/{name}", "Run one example", any_json, any_json),
        ("post", "/v1/batches/{name}", "Run many examples", rows, rows),
        ("post", "/v1/programs/{digest}", "Run many examples through an uploaded program", rows, rows),
        (
            "put",
            "/v1/blobs/{digest}",
            "Upload a program or weight",
            {"application/octet-stream": _BYTES},
            any_json,
        ),
    ]:
        name = path.rpartition("/")[2].strip("{}")
        in_path = {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
        paths[path] = {method: {**_operation(summary, request, reply), "parameters": [in_path]}}
    security = {
        "components": {"securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
        "security": [{"key": []}],
    }
    return {**document, "paths": paths | document["paths"], **(security if keyed else {})}


def _function(name: str, info: FunctionInfo) -> dict[str, Any]:
    example = {} if info.example is None else {"example": info.example}
    request: dict[str, Any] = {"application/json": {"schema": info.request_schema, **example}}
    if info.takes_bytes:
        request = {"application/octet-stream": _BYTES, **request}
    reply = {"application/json": {"schema": _object(result=info.result_schema)}}
    return {**_operation(name, request, reply), "description": info.description, "parameters": [_TIMEOUT]}


def _operation(summary: str, request: dict[str, Any], reply: dict[str, Any]) -> dict[str, Any]:
    error = _object(error=_object(code={"enum": list(STATUS)}, message={"type": "string"}))
    return {
        "summary": summary,
        "requestBody": {"required": True, "content": request},
        "responses": {
            "200": {"description": "Success", "content": reply},
            "default": {"description": "Error", "content": {"application/json": {"schema": error}}},
        },
    }


def _object(**properties: Any) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties)}
