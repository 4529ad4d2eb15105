"""The routes, and who may use them."""

import base64
import hashlib
import ipaddress
import re
import secrets
from pathlib import Path
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.responses import HTMLResponse, JSONResponse, Response

from spherical_steering.serving.exchange import Exchange, Service, refused
from spherical_steering.serving.replies import Refusal
from spherical_steering.serving.requests import Chat, Completion

PLAYGROUND = Path(__file__).with_name("playground.html")


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def make_app(service: Service, api_key: str | None) -> FastAPI:
    async def admit(request: Request) -> None:
        if api_key:
            given = request.headers.get("authorization", "").partition(" ")[2]
            if not secrets.compare_digest(given.encode("latin-1"), api_key.encode()):
                raise Refusal(401, "Send the API key as a bearer token.", "invalid_api_key")
            return
        # Without a key, any page in the user's browser could otherwise call this server.
        origin, own = request.headers.get("origin"), f"http://{request.url.netloc}"
        if not is_loopback(request.url.hostname) or origin not in (None, own):
            raise Refusal(403, "Other sites and host names need a server with an API key.")

    app = FastAPI(openapi_url=None)
    guarded, page = APIRouter(dependencies=[Depends(admit)]), PLAYGROUND.read_text("utf-8")
    policy = {"content-security-policy": _policy(page)}
    traces = {"traces": service.engine.traces}
    service.metrics.active.set_function(lambda: service.active)

    @app.exception_handler(Refusal)
    async def on_refusal(_: Request, refusal: Refusal) -> Response:
        return refused(refusal)

    @app.exception_handler(HTTPException)
    async def on_no_route(_: Request, error: HTTPException) -> Response:
        return refused(Refusal(error.status_code, f"{error.detail}."))

    @app.get("/")
    async def playground() -> Response:
        return HTMLResponse(page, headers=policy)

    @app.get("/health")
    async def health() -> Response:
        healthy = service.engine.is_healthy
        return JSONResponse({"status": "ok" if healthy else "failed"}, 200 if healthy else 503)

    @guarded.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @guarded.get("/v1/models")
    async def models() -> Any:
        return {"object": "list", "data": service.intake.models()} | traces

    @guarded.get("/v1/models/{name:path}")
    async def model(name: str) -> Any:
        if not (found := [each for each in service.intake.models() if each["id"] == name]):
            raise Refusal(404, f"Unknown steering {name!r:.80}.", "model_not_found", "model")
        return found[0]

    @guarded.post("/v1/chat/completions")
    async def chat() -> Response:
        return Exchange(service, Chat)

    @guarded.post("/v1/completions")
    async def complete() -> Response:
        return Exchange(service, Completion)

    app.include_router(guarded)
    return app


def _policy(page: str) -> str:
    """The page's own script may run, and may call nothing but this server."""
    (script,) = re.findall(r"<script>(.*?)</script>", page, re.DOTALL)
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return (
        f"default-src 'none'; script-src 'sha256-{digest}'; style-src 'unsafe-inline'; "
        "connect-src 'self'; img-src data:; frame-ancestors 'none'"
    )
