"""Describes in OpenAPI the routes that are answered ahead of FastAPI."""

from typing import Any

import msgspec

from abreast.wire import MEDIA_TYPE
from abreast_server.replies import STATUS
from abreast_server.workers.messages import FunctionInfo

_LONGEST_EXAMPLE = 1 << 20
_BYTES = {"schema": {"type": "string", "format": "binary"}}
_TIMEOUT = {"name": "Abreast-Timeout", "in": "header", "description": "Seconds", "schema": {"type": "number"}}


def with_example_routes(document: dict[str, Any], functions: dict[str, FunctionInfo], keyed: bool) -> Any:
    schemas = dict(document.get("components", {}).get("schemas", {}))
    paths = {
        f"/v1/functions/{name}": {"post": _function(name, info, schemas)} for name, info in functions.items()
    }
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
    document = {**document, "paths": paths | document["paths"], "components": {"schemas": schemas}}
    if keyed:
        document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        document["security"] = [{"key": []}]
    return document


def shown_example(info: FunctionInfo) -> msgspec.Raw | None:
    """None if it is too long for a page."""
    return msgspec.Raw(info.example) if len(info.example) <= _LONGEST_EXAMPLE else None


def _function(name: str, info: FunctionInfo, schemas: dict[str, Any]) -> dict[str, Any]:
    example: dict[str, Any] = {"example": shown_example(info)}
    if example["example"] is None:
        example = {"examples": {name: {"externalValue": f"v1/functions/{name}/example"}}}
    schema = _placed(info.request_schema, f"{name}.request", schemas)
    request: dict[str, Any] = {"application/json": {"schema": schema, **example}}
    if info.takes_bytes:
        request = {"application/octet-stream": _BYTES, **request}
    result = _placed(info.result_schema, f"{name}.result", schemas)
    reply = {"application/json": {"schema": _object(result=result)}}
    return {**_operation(name, request, reply), "description": info.description, "parameters": [_TIMEOUT]}


def _placed(schema: dict[str, Any], prefix: str, schemas: dict[str, Any]) -> dict[str, Any]:
    """Moves the schema's definitions among the document's, since references count from its root."""
    text = msgspec.json.encode(schema).replace(b'"#/$defs/', f'"#/components/schemas/{prefix}.'.encode())
    moved: dict[str, Any] = msgspec.json.decode(text)
    schemas |= {f"{prefix}.{name}": each for name, each in moved.pop("$defs", {}).items()}
    return moved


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
