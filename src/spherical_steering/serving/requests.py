"""The bodies that OpenAI's clients send, with our own fields and the limits on all of them."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

from spherical_steering.data.examples import Prompt
from spherical_steering.serving.engine import Sampling

# These change nothing that is written.
IGNORED = {"user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key"}
# These would, unless they have the value that leaves them off.
OFF: dict[str, list] = {
    "n": [1],
    "best_of": [1],
    "echo": [False],
    "logprobs": [False],
    "top_logprobs": [0],
    "logit_bias": [{}],
    "suffix": [""],
    "tools": [[]],
    "tool_choice": ["none", "auto"],
    "parallel_tool_calls": [False, True],
    "response_format": [{"type": "text"}],
    "modalities": [["text"]],
    "annotations": [[]],
    "tool_calls": [[]],
}
COLDEST = 1e-4
COMPLETION_TOKENS = 16

Stop = Annotated[str, Field(min_length=1, max_length=256)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Count = Annotated[int, Field(ge=1)]
Ids = Annotated[list[Annotated[int, Field(ge=0)]], Field(min_length=1)]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="allow", strict=True, allow_inf_nan=False)

    @model_validator(mode="after")
    def _refuse_what_would_be_ignored(self) -> Any:
        for name, value in (self.model_extra or {}).items():
            is_off = any(value == off and type(value) is type(off) for off in OFF.get(name, ()))
            if not (value is None or is_off or name in IGNORED):
                raise ValueError(f"The field {name!r:.80} is not supported. Leave it out")
        return self


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class Body(_Strict):
    model: str
    strength: float | Annotated[list[float], Field(min_length=1)] | None = None
    target: str | Annotated[list[str | None], Field(min_length=1)] | None = None
    trace: bool | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    max_tokens: Count | None = None
    stop: Stop | Annotated[list[Stop], Field(max_length=16)] | None = None
    ignore_eos: bool | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Field(ge=0.1, le=10)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []

    def sampling(self, defaults: dict[str, Any]) -> Sampling:
        """`defaults` are the model's own."""
        given = self.model_dump(include=set(Sampling.__annotations__), exclude_none=True)
        settings: dict[str, Any] = {"temperature": 1.0} | defaults | given
        if settings["temperature"] < COLDEST or settings.get("top_p") == 0:
            settings |= {"temperature": 0.0, "top_p": 1.0}
        return Sampling(**settings | {"top_k": max(settings.get("top_k", 0), 0)})


class Completion(Body):
    prompt: str | Annotated[list[str], Field(min_length=1, max_length=1)] | Ids

    @property
    def content(self) -> Any:
        """Text, or token ids."""
        is_listed = isinstance(self.prompt, list) and isinstance(self.prompt[0], str)
        return self.prompt[0] if is_listed else self.prompt

    @property
    def limit(self) -> int | None:
        return self.max_tokens


class TextPart(_Strict):
    type: Literal["text"]
    text: str


class Message(_Strict):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[TextPart]

    @property
    def text(self) -> str:
        parts = self.content
        return parts if isinstance(parts, str) else "\n".join(part.text for part in parts)


class Chat(Body):
    messages: Annotated[list[Message], Field(min_length=1)]
    max_completion_tokens: Count | None = None

    @property
    def content(self) -> Prompt:
        return [
            {"role": "system" if each.role == "developer" else each.role, "content": each.text}
            for each in self.messages
        ]

    @property
    def limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens
