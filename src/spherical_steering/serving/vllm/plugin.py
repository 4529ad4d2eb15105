"""The entry point. vLLM calls it in each of its processes, and sometimes more than once.

It stays light, since it loads whether or not anything is steered. A process loads its plugins
while it is being set up, so only methods that are called after that are wrapped.
"""

from collections.abc import Callable
from functools import cache, wraps
from importlib import import_module
from typing import Any

KEY = "spherical_steering"
"""Of our part of `additional_config`, and of a request's dose among its extra arguments."""


@cache
def register() -> None:
    from vllm.engine.arg_utils import EngineArgs
    from vllm.v1.core import kv_cache_utils
    from vllm.v1.engine.core import EngineCore
    from vllm.v1.engine.input_processor import InputProcessor
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    _wrap(EngineArgs, "create_engine_config", "settings.completed")
    _wrap(InputProcessor, "_validate_params", "admission.validated")
    _wrap(EngineCore, "preprocess_add_request", "admission.dosed")
    _wrap(kv_cache_utils, "generate_block_hash_extra_keys", "admission.block_keys")
    # Every front end asks this before it takes a request.
    _wrap(EngineCore, "get_supported_tasks", "probe.probed")
    _wrap(WorkerWrapperBase, "init_device", "worker.equipped")


@cache
def guard_server() -> None:
    """Only for the process that reads the configuration, since these are slow to import."""
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.entrypoints.openai.completion.protocol import CompletionRequest

    for request in (ChatCompletionRequest, CompletionRequest):
        _wrap(request, "to_beam_search_params", "admission.without_beams")


def _wrap(owner: Any, name: str, around: str) -> None:
    original = getattr(owner, name)

    @wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return _imported(around)(original, *args, **kwargs)

    setattr(owner, name, wrapped)


@cache
def _imported(name: str) -> Callable:
    module, function = name.split(".")
    return getattr(import_module(f"{__package__}.{module}"), function)
