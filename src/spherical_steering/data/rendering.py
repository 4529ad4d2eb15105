"""Text to token ids. Fitting, scoring and generation all come through here."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

import numpy as np
from jinja2 import TemplateError
from numpy.typing import NDArray

from spherical_steering.data.examples import Example, Prompt, as_messages
from spherical_steering.data.images import picture_of, pictured
from spherical_steering.errors import SteeringError, check_choice, listing

Template = Literal["chat", "raw"]
Tokens = NDArray[np.int32]

# The tokenizer's own records are large, so only this many texts are in it at once.
TEXTS_AT_ONCE = 256


@dataclass(frozen=True, eq=False)
class Encoded:
    """An example as token ids. The first `positives` of its answers are the wanted ones."""

    prompt: Tokens
    answers: list[Tokens]
    positives: int
    content: frozenset[int] = frozenset()
    """Tokens that both sides agree on."""
    ends: bool = True
    """False for text that was cut off."""
    channel: int | None = None
    """The class that it is steered toward, where there are several."""

    @property
    def key(self) -> bytes:
        """Equal for equal prompts."""
        picture = picture_of(self.prompt)
        return self.prompt.tobytes() + (picture.key.encode() if picture else b"")

    @property
    def wanted(self) -> list[Tokens]:
        return self.answers[: self.positives]

    @property
    def unwanted(self) -> list[Tokens]:
        return self.answers[self.positives :]

    def only(self, answers: list[Tokens]) -> "Encoded":
        """The same prompt with these answers alone, all counted as wanted."""
        return replace(self, answers=answers, positives=len(answers))

    @property
    def answer_tokens(self) -> int:
        return sum(map(len, self.answers))


def answer_tokens(examples: Sequence[Encoded]) -> int:
    return sum(example.answer_tokens for example in examples)


def sample_within(examples: Sequence[Encoded], tokens: int) -> list[Encoded]:
    """The first examples, up to the one that brings their answers to this many tokens."""
    totals = np.cumsum([example.answer_tokens for example in examples])
    return list(examples[: int(np.searchsorted(totals, tokens)) + 1])


class Renderer:
    """A tokenizer or a processor and a template, with the limits of the model that reads them."""

    classes: tuple[str, ...] = ()
    """Where set, each example's label is one of these, and names its channel."""
    adds_special_tokens = True
    """Round a raw prompt."""

    def __init__(
        self,
        tokenizer: Any,
        template: str | None,
        context: int | None,
        vocabulary: int,
        image_token: int | None = None,
    ) -> None:
        if not hasattr(tokenizer, "apply_chat_template"):
            raise SteeringError(f"Expected a transformers tokenizer, got {tokenizer!r:.80}.")
        if template is None:
            template = "chat" if tokenizer.chat_template else "raw"
        self.template: Template = check_choice("template", template, get_args(Template))
        if template == "chat" and not tokenizer.chat_template:
            raise SteeringError(
                "The template is 'chat', but this tokenizer has no chat template. "
                "Use the instruct model's tokenizer, or the template 'raw'."
            )
        self.processor: Any = tokenizer if hasattr(tokenizer, "image_processor") else None
        self.tokenizer = tokenizer.tokenizer if self.processor else tokenizer
        self.chat_template = tokenizer.chat_template
        self.context = context
        self.vocabulary = vocabulary
        self.image_token = image_token

    def examples(self, examples: Sequence[Example]) -> list[Encoded]:
        """Prompts and answers are tokenised apart, so no token spans their boundary."""
        names = [example.source or f"Example {index}" for index, example in enumerate(examples)]
        prompts = self.prompts(
            [example.prompt for example in examples], names, [e.image for e in examples]
        )
        answers = iter(self.texts([text for example in examples for text in example.answers]))
        encoded = []
        for example, prompt, name in zip(examples, prompts, names, strict=True):
            own = [next(answers) for _ in example.answers]
            if not all(map(len, own)):
                raise SteeringError(f"{name} has an answer that gives no tokens. Rewrite it.")
            self.check_length(len(prompt) + max(map(len, own)), f"{name}, with its answer,")
            encoded.append(
                Encoded(prompt, own, len(example.positives), channel=self.channel(example))
            )
        return encoded

    def channel(self, example: Example) -> int | None:
        if not self.classes:
            return None
        if (label := example.class_name) not in self.classes:
            raise SteeringError(
                f"{example.source or 'An example'} has the unknown class {example.label!r}. "
                f"The steering's are {listing(self.classes)}."
            )
        return self.classes.index(label)

    def prompts(
        self, prompts: Sequence[Prompt], names: Sequence[str], images: Sequence[Any] | None = None
    ) -> list[Tokens]:
        rows = list(zip(prompts, names, images or [None] * len(prompts), strict=True))
        texts = [self._text(prompt, name, image is not None) for prompt, name, image in rows]
        # A chat template writes its own special tokens; adding more would double the BOS.
        special = self.template == "raw" and self.adds_special_tokens
        encoded = [
            tokens
            if image is None
            else pictured(self.processor, text, image, special, name, self.image_token)
            for tokens, text, (_, name, image) in zip(
                self.texts(texts, special), texts, rows, strict=True
            )
        ]
        return [tokens if len(tokens) else self.start() for tokens in encoded]

    def texts(self, texts: Sequence[str], special: bool = False) -> list[Tokens]:
        encoded: list[Tokens] = []
        for first in range(0, len(texts), TEXTS_AT_ONCE):
            try:
                rows = self.tokenizer(
                    list(texts[first : first + TEXTS_AT_ONCE]),
                    add_special_tokens=special,
                    return_attention_mask=False,
                    verbose=False,
                )["input_ids"]
            except Exception as error:  # The tokenizers library raises nothing narrower.
                raise SteeringError(
                    f"The tokenizer cannot read a text ({error}). Use one that covers any text."
                ) from error
            if (largest := max(max(row, default=0) for row in rows)) >= self.vocabulary:
                raise SteeringError(
                    f"The tokenizer gives token id {largest}, but the model knows only "
                    f"{self.vocabulary} tokens. Use the model's own tokenizer."
                )
            encoded += [np.array(row, dtype=np.int32) for row in rows]
        return encoded

    def start(self) -> Tokens:
        """What stands for an empty prompt: the first answer token needs one before it."""
        for token in (self.tokenizer.bos_token_id, self.tokenizer.eos_token_id):
            if token is not None:
                return np.array([token], dtype=np.int32)
        raise SteeringError("A prompt is empty and the tokenizer has no start token. Fill it in.")

    def room(self, prompts: Sequence[Tokens], wanted: int) -> int:
        """How many of the `wanted` tokens fit in the context after the longest prompt."""
        if self.context is None:
            return wanted
        return max(1, min(wanted, self.context - max(map(len, prompts))))

    def check_length(self, tokens: int, what: str) -> None:
        if self.context is not None and tokens > self.context:
            raise SteeringError(
                f"{what} is {tokens} tokens long, but the model's context holds {self.context}. "
                "Shorten it."
            )

    def _text(self, prompt: Prompt, name: str, has_image: bool) -> str:
        if has_image and self.processor is None:
            raise SteeringError(
                f"{name} has an image, which a tokenizer cannot read. Use a vision-language "
                "model, and give its processor in the tokenizer's place."
            )
        if self.template == "raw":
            if not isinstance(prompt, str):
                raise SteeringError(
                    f"{name} has chat messages for a prompt, which the template 'raw' cannot "
                    "write out. Give it as text, or use a model with a chat template."
                )
            if not has_image:
                return prompt
            mark = getattr(self.processor, "boi_token", None) or self.processor.image_token
            return prompt if mark in prompt else mark + prompt
        messages: list[dict[str, Any]] = [dict(message) for message in as_messages(prompt)]
        if self.processor is not None:
            for message in messages:
                message["content"] = [{"type": "text", "text": message["content"]}]
            asking = next((each for each in messages if each["role"] == "user"), messages[-1])
            asking["content"][:0] = [{"type": "image"}] * has_image
        try:
            return (self.processor or self.tokenizer).apply_chat_template(
                messages, add_generation_prompt=True, tokenize=False
            )
        except TemplateError as error:
            raise SteeringError(
                f"{name}: the model's chat template refuses these messages ({error}). Change them."
            ) from error
