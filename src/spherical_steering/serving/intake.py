"""Turns a request's body into an order for an engine, or refuses it."""

import warnings
from pathlib import Path
from typing import Any

from spherical_steering.data.rendering import Renderer
from spherical_steering.errors import SteeringError, SteeringWarning
from spherical_steering.models.structure import Structure
from spherical_steering.serving.catalogue import Catalogue, UnknownSteering, Wish
from spherical_steering.serving.engine import Order
from spherical_steering.serving.requests import COMPLETION_TOKENS, Chat, Completion
from spherical_steering.steering.applying import checked_renderer

SAMPLING_DEFAULTS = ("temperature", "top_p", "top_k", "min_p")
UNSERVED = {"num_beams": 1, "no_repeat_ngram_size": 0, "min_new_tokens": 0, "min_length": 0}
UNSERVED |= dict.fromkeys(("suppress_tokens", "begin_suppress_tokens", "bad_words_ids"), 0)
# No vocabulary averages so many characters a token, so longer text need not be tokenised.
CHARACTERS_A_TOKEN = 64


class TooLong(SteeringError):
    pass


class Intake:
    """`structure` may be a model without weights."""

    def __init__(self, structure: Structure, tokenizer: Any, catalogue: Catalogue) -> None:
        self.structure, self.tokenizer, self.catalogue = structure, tokenizer, catalogue
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise SteeringError("Serving needs a model with a tokenizer.json. Give it one.")
        for steering in catalogue.steerings.values():
            checked_renderer(structure, tokenizer, steering, None)
        templates = ["raw", *["chat"] * bool(tokenizer.chat_template)]
        self.renderers = {t: Renderer(tokenizer, t, None, structure.vocabulary) for t in templates}
        given = structure.model.config.name_or_path
        self.base = (
            Path(given).resolve().name if given and Path(given).is_dir() else given or "base"
        )
        fitted = {each.origin.model.name for each in catalogue.steerings.values()}
        self.base_names = {self.base, given, *fitted} - {""}
        if taken := self.base_names & catalogue.steerings.keys():
            raise SteeringError(f"The file {min(taken)} has the name of its model. Rename it.")
        option = structure.generation_option
        for name in (each for each, off in UNSERVED.items() if option({}, each) not in (None, off)):
            message = f"The model's generation settings have {name}, which the server ignores."
            warnings.warn(message, SteeringWarning, stacklevel=2)
        names = ["repetition_penalty", *SAMPLING_DEFAULTS * bool(option({}, "do_sample"))]
        self.defaults = {n: option({}, n) for n in names if option({}, n) is not None}

    def order(self, body: Chat | Completion, context: int) -> Order:
        wish = Wish(
            None if body.model in self.base_names else body.model, body.strength, body.target
        )
        try:
            names = self.catalogue.names(wish)
        except UnknownSteering as error:
            raise UnknownSteering(f"{error} The plain model is {self.base!r}.") from error
        if isinstance(body, Chat):
            for name in names:
                if self.catalogue.steerings[name].template == "raw":
                    raise SteeringError(f"{name} was fitted on raw text. Use /v1/completions.")
            if "chat" not in self.renderers:
                raise SteeringError("This model has no chat template. Use /v1/completions.")
        prompt = self._prompt(body, context)
        room = context - len(prompt)
        if room < (body.limit or 1):
            raise TooLong(
                f"The prompt has {len(prompt)} tokens and the answer may have {body.limit or 1}, "
                f"but together they can have {context}. Shorten one of them."
            )
        return Order(
            prompt,
            wish,
            self.catalogue.dose(wish, len(prompt)),
            body.sampling(self.defaults),
            body.limit or (room if isinstance(body, Chat) else min(room, COMPLETION_TOKENS)),
            [] if body.ignore_eos else self.structure.stop_tokens({}),
            bool(body.trace),
        )

    def models(self) -> list[dict[str, Any]]:
        """As /v1/models lists them."""
        entries: dict[str, Any] = {self.base: None}
        for name, steering in self.catalogue.steerings.items():
            report = steering.report
            entries[name] = {
                "method": steering.method,
                "template": steering.template or list(self.renderers)[-1],
                "classes": steering.classes,
                "strengths": self.catalogue.range_of(name),
                "verdict": report and report.verdict,
                "reason": report and report.reason,
            }
        common = {"object": "model", "created": 0, "owned_by": "spherical-steering"}
        return [{"id": name, **common, "steering": own} for name, own in entries.items()]

    def _prompt(self, body: Chat | Completion, context: int) -> list[int]:
        content: Any = body.content
        is_chat = isinstance(body, Chat)
        if not is_chat and not isinstance(content, str):
            if max(content) >= self.structure.vocabulary:
                raise SteeringError(f"The model has no token {max(content)}. Send text.")
            return content
        texts = [each["content"] + " " * 16 for each in content] if is_chat else [content]
        if sum(map(len, texts)) > CHARACTERS_A_TOKEN * context:
            raise TooLong(f"The prompt has more than {context} tokens. Shorten it.")
        renderer = self.renderers["chat" if is_chat else "raw"]
        return renderer.prompts([content], ["The prompt"])[0].tolist()
