"""The routes of the Open Inference Protocol. Workers read and write its tensors."""

from importlib.metadata import version
from typing import Any

import msgspec
from fastapi import APIRouter, Request, Response

from abreast_server import v2
from abreast_server.front import Front
from abreast_server.replies import Refusal, Reply
from abreast_server.workers.messages import FunctionInfo

PUBLIC_PATHS = frozenset({"/v2/health/live", "/v2/health/ready"})
_NOT_READY = 400  # the protocol wants a 4xx


def build_router(front: Front) -> APIRouter:
    router = APIRouter(prefix="/v2", tags=["Open Inference Protocol"])
    model = APIRouter()

    def function(name: str, request: Request) -> FunctionInfo:
        if name not in front.functions:
            served = ", ".join(front.functions) or "none"
            raise Refusal("not_found", f"no model is named {name[:100]!r}; those ready are: {served}")
        _require_version(request)
        return front.functions[name]

    @router.get("")
    async def server_metadata() -> dict[str, Any]:
        return {"name": "abreast", "version": version("abreast"), "extensions": ["binary_tensor_data"]}

    @router.get("/health/live")
    async def server_live() -> Response:
        return Response()

    @router.get("/health/ready")
    async def server_ready() -> Response:
        return Response(status_code=200 if front.ready else _NOT_READY)

    @router.post("/repository/index")
    async def model_index() -> list[dict[str, str]]:
        state = "READY" if front.ready else "UNAVAILABLE"
        return [{"name": name, "version": v2.VERSION, "state": state} for name in front.functions]

    @model.get("")
    async def model_metadata(name: str, request: Request) -> dict[str, Any]:
        return {
            "name": name,
            "versions": [v2.VERSION],
            "platform": "abreast",
            **function(name, request).tensors,
        }

    @model.get("/ready")
    async def model_ready(name: str, request: Request) -> Response:
        function(name, request)
        return await server_ready()

    @model.get("/config")
    async def model_config(name: str, request: Request) -> dict[str, Any]:
        """The part of Triton's model configuration that its clients read to shape their requests."""
        tensors = function(name, request).tensors
        return {
            "name": name,
            "platform": "abreast",
            "max_batch_size": front.settings.request_examples,
            "input": list(map(_configured, tensors["inputs"])),
            "output": list(map(_configured, tensors["outputs"])),
        }

    @model.post("/infer")
    async def infer(name: str, request: Request) -> Response:
        """The first dim of every tensor counts examples."""
        _require_version(request)
        calls, headers = request.app.state.calls, dict(request.headers.raw)
        body = await calls.read(headers, request.receive)
        length = headers.get(v2.LENGTH_HEADER.encode(), b"%d" % len(body))
        if not (length.isdigit() and len(length) < 20 and int(length) <= len(body)):
            raise Refusal("bad_request", "Inference-Header-Content-Length must be a length within the body")
        reply: Reply = await calls.run(name, "v2", v2.wrap(name, int(length), body), headers, request.receive)
        if reply.status != 200:
            return error_response(reply)
        media_type = "application/octet-stream" if reply.binary else "application/json"
        return Response(reply.body, headers=reply.headers, media_type=media_type)

    router.include_router(model, prefix="/models/{name}")
    router.include_router(model, prefix="/models/{name}/versions/{version}", include_in_schema=False)
    return router


def error_response(reply: Reply) -> Response:
    """An error reply, in the protocol's shape."""
    body = msgspec.json.encode({"error": msgspec.json.decode(reply.body)["error"]["message"]})
    headers = (reply.headers or {}) | ({"retry-after": "1"} if reply.status in (429, 503) else {})
    return Response(body, reply.status, headers, media_type="application/json")


def _require_version(request: Request) -> None:
    if request.path_params.get("version", v2.VERSION) != v2.VERSION:
        raise Refusal("not_found", f"a model's only version is {v2.VERSION}")


def _configured(tensor: dict[str, Any]) -> dict[str, Any]:
    datatype = "STRING" if tensor["datatype"] == "BYTES" else tensor["datatype"]
    return {"name": tensor["name"], "data_type": f"TYPE_{datatype}", "dims": tensor["shape"][1:]}
