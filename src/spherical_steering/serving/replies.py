"""What is sent back, in OpenAI's shapes."""

import secrets
import time
from typing import Any

from pydantic import ValidationError

from spherical_steering.serving.answer import Answer


class Refusal(Exception):
    def __init__(
        self, status: int, message: str, code: str | None = None, param: str | None = None
    ) -> None:
        kinds = {401: "authentication_error", 429: "rate_limit_error"}
        kind = "server_error" if status >= 500 else kinds.get(status, "invalid_request_error")
        self.status = status
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}

    @classmethod
    def of_body(cls, error: ValidationError) -> "Refusal":
        """A field that may have several types has a problem for each. The deepest is nearest."""
        problems = error.errors(include_input=False, include_url=False)
        own = [each for each in problems if each["loc"][:1] == problems[0]["loc"][:1]]
        problem = max(own, key=lambda e: (not e["type"].endswith("_type"), len(e["loc"])))
        param = str(problem["loc"][0])[:80] if problem["loc"] else None
        message = problem["msg"].removeprefix("Value error, ")
        return cls(400, f"{param}: " * bool(param) + f"{message}.", param=param)


class Reply:
    def __init__(self, model: str, is_chat: bool) -> None:
        self.is_chat = is_chat
        self.common = {
            "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": model,
        }

    def whole(self, text: str, answer: Answer, **more: Any) -> dict[str, Any]:
        choice = (
            {"message": {"role": "assistant", "content": text}} if self.is_chat else {"text": text}
        )
        return self._of("chat.completion", [choice | more], answer) | _usage(answer)

    def chunk(self, text: str, answer: Answer, **more: Any) -> dict[str, Any]:
        role = {"role": "assistant"} if len(answer.tokens) == 1 else {}
        choice = {"delta": role | {"content": text}} if self.is_chat else {"text": text}
        return self._of("chat.completion.chunk", [choice | more], answer)

    def usage_chunk(self, answer: Answer) -> dict[str, Any]:
        return self._of("chat.completion.chunk", [], answer) | _usage(answer)

    def _of(self, chat_kind: str, choices: list[dict], answer: Answer) -> dict[str, Any]:
        common = {"index": 0, "logprobs": None, "finish_reason": answer.finish_reason}
        kind = chat_kind if self.is_chat else "text_completion"
        return self.common | {"object": kind, "choices": [common | each for each in choices]}


def _usage(answer: Answer) -> dict[str, Any]:
    prompt, written = len(answer.order.prompt), len(answer.tokens)
    counts = {"prompt_tokens": prompt, "completion_tokens": written}
    return {"usage": counts | {"total_tokens": prompt + written}}
