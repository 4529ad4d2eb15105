"""vLLM behind our own server."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import asdict
from itertools import count
from typing import Any

from vllm import AsyncEngineArgs, SamplingParams, envs
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine.async_llm import AsyncLLM

from spherical_steering.errors import SteeringError
from spherical_steering.serving.engine import Order, Token
from spherical_steering.serving.vllm.admission import ARGUMENTS
from spherical_steering.serving.vllm.plugin import KEY
from spherical_steering.serving.vllm.settings import Settings


class VLLM:
    traces = False

    def __init__(self, settings: Settings, options: dict[str, Any]) -> None:
        """`options` are those of vLLM's `EngineArgs`."""
        if envs.VLLM_PLUGINS is not None and KEY not in envs.VLLM_PLUGINS:
            raise SteeringError(f"VLLM_PLUGINS leaves the plugin out. Add {KEY} to it.")
        extra = options.get("additional_config", {}) | {KEY: settings.model_dump()}
        # The server renders prompts, decodes answers and applies the model's defaults itself.
        own = {"additional_config": extra, "skip_tokenizer_init": True, "generation_config": "vllm"}
        try:
            self.config = AsyncEngineArgs(**options | own).create_engine_config()
        except SteeringError:
            raise
        except (TypeError, ValueError) as error:
            raise SteeringError(f"vLLM refused its options: {error}") from error
        if not self.config.additional_config[KEY]["digests"]:
            raise SteeringError(
                "vLLM did not load the plugin. Install spherical-steering with pip."
            )
        self.context, self.names = self.config.model_config.max_model_len, map(str, count())
        self.llm: Any = None

    @property
    def is_healthy(self) -> bool:
        return not self.llm.errored

    async def start(self) -> None:
        try:
            self.llm = AsyncLLM.from_vllm_config(self.config, disable_log_stats=True)
            await self.llm.get_supported_tasks()
        except Exception as error:  # What fails in its other processes comes as a bare Exception.
            raise SteeringError(f"vLLM did not start: {error}") from error

    async def tokens(self, order: Order) -> AsyncGenerator[Token, None]:
        params = SamplingParams(
            **asdict(order.sampling),
            max_tokens=order.max_tokens,
            stop_token_ids=order.stop_tokens,
            ignore_eos=True,
            detokenize=False,
            output_kind=RequestOutputKind.DELTA,
            extra_args=dict(zip(ARGUMENTS, order.wish, strict=True)),
        )
        outputs = self.llm.generate({"prompt_token_ids": order.prompt}, params, next(self.names))
        async with aclosing(outputs):
            async for output in outputs:
                for token in output.outputs[0].token_ids:
                    yield Token(token)

    def stop(self) -> None:
        if self.llm is not None:
            self.llm.shutdown()
