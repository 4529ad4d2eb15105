"""One request to complete a prompt, from its body to its last byte or its client's leaving."""

import asyncio
import json
import logging
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any

from pydantic import ValidationError
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from spherical_steering.errors import SteeringError
from spherical_steering.serving.answer import Answer
from spherical_steering.serving.catalogue import JOINER, UnknownSteering
from spherical_steering.serving.engine import Engine, Order
from spherical_steering.serving.intake import Intake, TooLong
from spherical_steering.serving.metrics import Metrics
from spherical_steering.serving.replies import Refusal, Reply
from spherical_steering.serving.requests import Chat, Completion

MAX_BODY_BYTES = 4 * 2**20
# For a client to send its body, or to take one more piece of its answer.
PATIENCE_SECONDS = 30
STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


@dataclass
class Service:
    intake: Intake
    engine: Engine
    max_requests: int
    active: int = 0
    metrics: Metrics = field(default_factory=Metrics)


class Exchange(Response):
    """It reads its own body, so that one block holds its slot, whichever way it ends."""

    def __init__(self, service: Service, kind: type[Chat | Completion]) -> None:
        super().__init__()
        self.service, self.kind, self.began = service, kind, time.perf_counter()
        self.label, self.is_streaming, self.is_whole = "unknown", False, False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        outcome = "ok"
        try:
            await self._in_a_slot(Request(scope, receive), send)
        except (ClientDisconnect, TimeoutError):
            outcome = "disconnected"
        except Exception as error:
            refusal = _refusal(error)
            outcome = str(refusal.status)
            if self.is_streaming:
                await _event(send, json.dumps(refusal.body), last=True)
            else:
                await refused(refusal)(scope, receive, send)
        self.service.metrics.requests.labels(self.label, outcome).inc()

    async def _in_a_slot(self, request: Request, send: Send) -> None:
        service = self.service
        if service.active >= service.max_requests:
            raise Refusal(429, "The queue is full. Try again shortly.", "queue_full")
        service.active += 1
        try:
            body = self.kind.model_validate_json(await _read(request))
            order = await asyncio.to_thread(service.intake.order, body, service.engine.context)
            if order.trace and not service.engine.traces:
                raise Refusal(400, "This engine gives no trace. Leave it out.", param="trace")
            names = order.wish.names or service.intake.base
            self.label = "composition" if order.wish.names and JOINER in names else names
            await self._while_connected(request, self._answer(body, order, request, send))
        finally:
            service.active -= 1

    async def _while_connected(self, request: Request, work: Any) -> None:
        """Once the body is read, the only thing left to receive is the client's leaving."""
        working, leaving = asyncio.ensure_future(work), asyncio.ensure_future(request.receive())
        try:
            await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            working.cancel()
            leaving.cancel()
            await asyncio.wait([working, leaving])
        if not working.cancelled():
            working.result()
        elif not self.is_whole:
            raise ClientDisconnect

    async def _answer(
        self, body: Chat | Completion, order: Order, request: Request, send: Send
    ) -> None:
        answer = Answer(self.service.intake.tokenizer, order, body.stops)
        reply, texts, angles = Reply(body.model, self.kind is Chat), [], []
        async with aclosing(self._pieces(answer)) as pieces:
            async for text, angle in pieces:
                texts.append(text)
                angles.append(angle)
                if not body.stream:
                    continue
                if not self.is_streaming:
                    start = {"type": "http.response.start", "status": 200}
                    await send(start | {"headers": STREAM_HEADERS})
                    self.is_streaming = True
                trace = {"angles": [angle]} if order.trace else {}
                await _event(send, json.dumps(reply.chunk(text, answer, **trace)))
        self.is_whole = True
        if body.stream:
            if body.stream_options and body.stream_options.include_usage:
                await _event(send, json.dumps(reply.usage_chunk(answer)))
            await _event(send, "[DONE]", last=True)
        else:
            whole = reply.whole("".join(texts), answer, **{"angles": angles} if order.trace else {})
            await JSONResponse(whole)(request.scope, request.receive, send)

    async def _pieces(self, answer: Answer) -> AsyncGenerator[tuple[str, float], None]:
        metrics, order = self.service.metrics, answer.order
        try:
            async with aclosing(self.service.engine.tokens(order)) as tokens:
                async for token in tokens:
                    if not answer.tokens:
                        metrics.first_token.observe(time.perf_counter() - self.began)
                    yield answer.add(token.id), round(token.angle, 3)
                    if answer.finish_reason:
                        metrics.duration.observe(time.perf_counter() - self.began)
                        return
            raise RuntimeError("The engine ended an answer early.")
        finally:
            metrics.tokens.labels(self.label, "prompt").inc(len(order.prompt))
            metrics.tokens.labels(self.label, "completion").inc(len(answer.tokens))


def refused(refusal: Refusal) -> Response:
    headers = {"retry-after": "1"} if refusal.status == 429 else None
    return JSONResponse(refusal.body, refusal.status, headers)


def _refusal(error: Exception) -> Refusal:
    match error:
        case Refusal():
            return error
        case ValidationError():
            return Refusal.of_body(error)
        case UnknownSteering():
            return Refusal(404, str(error), "model_not_found", "model")
        case TooLong():
            return Refusal(400, str(error), "context_length_exceeded")
        case SteeringError():
            return Refusal(400, str(error))
    logging.getLogger("spherical_steering").error("A request failed.", exc_info=error)
    return Refusal(500, "The engine failed. The server's log says why.")


async def _read(request: Request) -> bytearray:
    body, length = bytearray(), request.headers.get("content-length", 0)
    too_large = Refusal(413, f"The body is over {MAX_BODY_BYTES // 2**20} MiB. Shorten it.")
    if int(length) > MAX_BODY_BYTES:
        raise too_large
    try:
        async with asyncio.timeout(PATIENCE_SECONDS):
            async for chunk in request.stream():
                body += chunk
                if len(body) > MAX_BODY_BYTES:
                    raise too_large
    except TimeoutError:
        raise Refusal(408, f"The body took over {PATIENCE_SECONDS} seconds to arrive.") from None
    return body


async def _event(send: Send, data: str, last: bool = False) -> None:
    message = {"type": "http.response.body", "body": f"data: {data}\n\n".encode()}
    async with asyncio.timeout(PATIENCE_SECONDS):
        await send(message | {"more_body": not last})
