"""Listens, serves until it is told to stop, and lets running answers finish."""

import asyncio
import socket
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn

from spherical_steering.errors import SteeringError
from spherical_steering.progress import announce
from spherical_steering.serving.app import is_loopback, make_app
from spherical_steering.serving.catalogue import Wish
from spherical_steering.serving.engine import Order, Sampling
from spherical_steering.serving.exchange import Service

DRAIN_SECONDS = 60


@contextmanager
def bound(host: str, port: int, api_key: str | None) -> Iterator[socket.socket]:
    """Comes before the model is loaded, so that a taken port shows at once."""
    if not (api_key or is_loopback(host)):
        raise SteeringError(
            f"Anyone who can reach {host!r} could use this server. Set STEER_API_KEY, or leave out "
            "--host."
        )
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    # asyncio turns off Nagle's delay only on sockets that name their protocol.
    with socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            listener.bind((host, port))
        except OSError as error:
            raise SteeringError(
                f"Cannot listen on {host} port {port}: {error.strerror}. Use another."
            ) from error
        yield listener


class Server(uvicorn.Server):
    def __init__(self, service: Service, api_key: str | None) -> None:
        self.service = service
        app = make_app(service, api_key)
        super().__init__(
            uvicorn.Config(
                app, log_level="warning", lifespan="off", timeout_graceful_shutdown=DRAIN_SECONDS
            )
        )

    def run_on(self, listener: socket.socket) -> None:
        asyncio.run(self._run_on(listener))

    async def _run_on(self, listener: socket.socket) -> None:
        try:
            await self.service.engine.start()
            await self._try_engine()
            listener.listen()
            host, port = listener.getsockname()[:2]
            address = f"http://{f'[{host}]' if ':' in host else host}:{port}"
            announce(f"Serving on {address}/v1, with a playground at {address}/")
            await self.serve([listener])
            if not self.service.engine.is_healthy:
                raise RuntimeError("The engine failed, for the reason logged above.")
        finally:
            self.service.engine.stop()

    async def _try_engine(self) -> None:
        trial = Order([0, 0], Wish(), [], Sampling(), 2, [])
        try:
            _, _ = [token async for token in self.service.engine.tokens(trial)]
        except Exception as error:  # Each engine has errors of its own.
            raise SteeringError(f"A trial request failed, so nothing is served: {error}") from error

    async def on_tick(self, counter: int) -> bool:
        """A dead engine ends the process, so that whatever started it can start it again."""
        return await super().on_tick(counter) or not self.service.engine.is_healthy

    def handle_exit(self, sig: int, frame: object) -> None:
        """uvicorn would raise the signal again after draining, before the engine is stopped."""
        self.force_exit, self.should_exit = self.should_exit, True
