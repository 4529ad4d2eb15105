"""Servers for tests and benchmarks, on loopback."""

import os
import re
import signal
import socket
import subprocess
import threading
import time
from contextlib import contextmanager

import openai
import urllib3

from spherical_steering.serving.catalogue import Catalogue
from spherical_steering.serving.embedded import Embedded
from spherical_steering.serving.exchange import Service
from spherical_steering.serving.intake import Intake
from spherical_steering.serving.server import Server, bound
from spherical_steering.steering.applying import checked_structure

QUIET = {"HF_HUB_DISABLE_TELEMETRY": "1", "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}
VLLM_ON_CPU = {"VLLM_HOST_IP": "127.0.0.1", "VLLM_CPU_CI_ENV": "1", "GLOO_SOCKET_IFNAME": "lo"}
# Its environment is installed uncompiled, and each of its processes would compile it again.
VLLM_ON_CPU |= {"PYTHONDONTWRITEBYTECODE": ""}


def client_of(url, key="none"):
    # A socket that is kept may be closing just as it is used again, and nothing is retried.
    options = {"max_retries": 0, "timeout": 120, "default_headers": {"Connection": "close"}}
    return openai.OpenAI(base_url=f"{url}/v1", api_key=key, **options)


def fetch(method, url, **options):
    """urllib3's own three seconds are too few on a busy machine."""
    with urllib3.PoolManager(timeout=120, retries=False) as pool:
        return pool.request(method, url, **options)


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "Timed out."
        time.sleep(0.01)
    return found


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


@contextmanager
def sent(url, body, length=None):
    """A bare socket that has asked for a completion, and leaves at the end of the block."""
    with socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2])), timeout=120) as raw:
        head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length:"
        raw.sendall(f"{head} {length or len(body)}\r\n\r\n{body}".encode())
        yield raw


@contextmanager
def in_a_thread(model, tokenizer, steerings, key=None, max_requests=64, cache_gb=None):
    """The embedded engine. Yields the URL and the server."""
    catalogue = Catalogue(steerings, (-1.0, 1.0))
    structure = checked_structure(model, list(steerings.values()))
    engine = Embedded(structure, catalogue, structure.context, cache_gb)
    server = Server(Service(Intake(structure, tokenizer, catalogue), engine, max_requests), key)
    with bound("127.0.0.1", 0, key) as listener:
        thread = threading.Thread(target=server.run_on, args=[listener])
        thread.start()
        try:
            wait_for(lambda: server.started or not thread.is_alive())
            yield f"http://127.0.0.1:{listener.getsockname()[1]}", server
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def launched(command, log, ready=r"Serving on (\S+)/v1", **environment):
    """Yields what `ready` finds in the log, and the process."""
    with log.open("w") as output:
        process = subprocess.Popen(
            list(map(str, command)),
            stdout=output,
            stderr=output,
            env=os.environ | QUIET | VLLM_ON_CPU | environment,
            start_new_session=True,
        )

    def address():
        assert process.poll() is None, log.read_text()[-6000:]
        return re.search(ready, log.read_text())

    try:
        yield wait_for(address, 900)[1], process
    finally:
        process.terminate()
        try:
            process.wait(90)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            raise
