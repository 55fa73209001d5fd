"""The routes that FastAPI answers: listing, probes, metrics and docs."""

import contextlib
from importlib.metadata import version
from typing import Any

import msgspec
from fastapi import FastAPI, Request, Response
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.responses import HTMLResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from abreast_server.front import Front
from abreast_server.http import v2_routes
from abreast_server.http.access import Access
from abreast_server.http.openapi import shown_example, with_example_routes
from abreast_server.replies import Refusal, Reply, error_reply
from abreast_server.workers.pool import StartError

PUBLIC_PATHS = (
    frozenset({"/", "/docs", "/openapi.json", "/health/live", "/health/ready"}) | v2_routes.PUBLIC_PATHS
)
_CODES = {404: "not_found", 405: "method_not_allowed"}
# Swagger UI fetches its document once, before the visitor has typed a key under "Authorize".
_RELOAD_WITH_THE_KEY = b"""<script>
let shownFor;
ui.getStore().subscribe(async () => {
  const key = ui.authSelectors.authorized().getIn(["key", "value"]);
  if (key === shownFor) return;
  shownFor = key;
  const reply = await fetch("openapi.json", {headers: key ? {Authorization: `Bearer ${key}`} : {}});
  const text = await reply.text();
  if (key === shownFor) ui.specActions.updateSpec(text);
});
</script>"""
_WITHOUT_THE_KEY = "To see this server's functions, press **Authorize** and enter its API key."


def build_api(front: Front, access: Access) -> FastAPI:
    api = FastAPI(title="Abreast", version=version("abreast"), openapi_url=None, redirect_slashes=False)

    @api.get("/v1/functions")
    async def list_functions() -> Response:
        """Each served function, with its tier, its schemas and an example request."""
        with contextlib.suppress(StartError):
            await front.started()
        functions = [
            {
                "name": name,
                "description": info.description,
                "tier": info.tier,
                "request_schema": info.request_schema,
                "result_schema": info.result_schema,
                "example": shown_example(info),
                "weights": info.weights,
            }
            for name, info in front.functions.items()
        ]
        return _json({"functions": functions})

    @api.get("/v1/functions/{name}/example")
    async def example(name: str) -> Response:
        """A request body that the function accepts."""
        if name not in front.functions:
            raise Refusal("not_found", f"no function is named {name[:100]!r}")
        return _response(Reply(front.functions[name].example))

    @api.get("/health/live")
    async def live() -> Response:
        """The front is answering."""
        return _json({"status": "live"})

    @api.get("/health/ready")
    async def ready() -> Response:
        """A worker is up, and every function has answered its example there."""
        return (
            _json({"status": "ready"})
            if front.ready
            else _response(error_reply("unavailable", "no worker is up"))
        )

    @api.get("/metrics")
    async def metrics() -> Response:
        """Prometheus metrics."""
        return Response(generate_latest(front.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @api.get("/openapi.json", include_in_schema=False)
    async def openapi(request: Request) -> Response:
        # The docs page first asks without a key, and the functions' names and examples are not public.
        admitted = access.has_key(dict(request.headers.raw))
        functions = front.functions if admitted else {}
        document = with_example_routes(api.openapi(), functions, bool(front.settings.api_key))
        if not admitted:
            document["info"] = {**document["info"], "description": _WITHOUT_THE_KEY}
        return _json({**document, "servers": [{"url": request.scope.get("root_path") or "/"}]})

    @api.get("/docs", include_in_schema=False)
    async def docs() -> Response:
        page = bytes(get_swagger_ui_html(openapi_url="openapi.json", title="Abreast").body)
        return HTMLResponse(page.replace(b"</body>", _RELOAD_WITH_THE_KEY + b"</body>"))

    @api.exception_handler(Refusal)
    async def refuse(request: Request, refusal: Refusal) -> Response:
        if request.scope["path"].removeprefix(request.scope.get("root_path", "")).startswith("/v2"):
            return v2_routes.error_response(refusal.reply())
        return _response(refusal.reply())

    @api.exception_handler(HTTPException)
    async def refuse_route(request: Request, error: HTTPException) -> Response:
        code, path = _CODES.get(error.status_code, "bad_request"), request.scope["path"]
        message = f"there is no route {path[:200]!r}: check the URL" if code == "not_found" else error.detail
        return await refuse(request, Refusal(code, message))

    api.include_router(v2_routes.build_router(front))
    return api


def _json(content: Any) -> Response:
    return _response(Reply(msgspec.json.encode(content)))


def _response(reply: Reply) -> Response:
    return Response(reply.body, reply.status, media_type="application/json")
