"""Batched, cached generation, plain or steered."""

from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from itertools import takewhile
from typing import Any

import torch

from spherical_steering import processes
from spherical_steering.data.examples import Prompt, check_image, check_prompt
from spherical_steering.data.images import image_inputs, picture_of
from spherical_steering.data.rendering import Renderer, Tokens
from spherical_steering.errors import SteeringError, check_count
from spherical_steering.geometry.operator import Operators
from spherical_steering.models.attachment import Attachment
from spherical_steering.models.schedule import Schedule, per_row
from spherical_steering.models.structure import Structure
from spherical_steering.models.twin import make_twin
from spherical_steering.progress import progress
from spherical_steering.steering.applying import (
    checked_renderer,
    checked_structure,
)
from spherical_steering.steering.composition import Steerings, Strength, Target, composed

NEW_TOKENS = 128
BATCH_SIZE = 64
# Prompt tokens in one batch, so that long prompts get fewer rows.
BATCH_TOKENS = 16_384


def generate(
    model: Any,
    tokenizer: Any,
    prompts: Iterable[Prompt] | Prompt,
    steering: Steerings | None = None,
    strength: Strength = 1.0,
    *,
    target: Target = None,
    images: Any = None,
    template: str | None = None,
    positions: str | None = None,
    batch_size: int = BATCH_SIZE,
    **options: Any,
) -> list[str]:
    """The new text for each prompt. `options` go to the model's own `generate`.

    `strength` and `target` are as for `steer`, with a prompt for a row. `images` is one image,
    or one or None for each prompt. With `num_return_sequences`, each prompt's texts follow one
    another in the list.
    """
    structure = checked_structure(model, steering)
    renderer = checked_renderer(structure, tokenizer, steering, template)
    listed = listed_prompts(prompts)
    if not listed:
        return []
    names = [f"Prompt {index}" for index in range(len(listed))]
    shown = per_row(
        tuple(images if isinstance(images, list | tuple) else [images]), len(listed), "images"
    )
    for image, name in zip(shown, names, strict=True):
        check_image(image, name)
    encoded, asked = (
        renderer.prompts(listed, names, shown),
        composed(steering, strength, positions, target),
    )
    operators, schedule = asked.operators, asked.schedule.for_rows(len(listed))
    return continue_prompts(
        structure,
        renderer,
        encoded,
        operators,
        schedule,
        check_count("batch_size", batch_size),
        **options,
    )


def continue_prompts(
    structure: Structure,
    renderer: Renderer,
    prompts: Sequence[Tokens],
    operators: Operators,
    schedule: Schedule,
    batch_size: int = BATCH_SIZE,
    **options: Any,
) -> list[str]:
    """`schedule` has a strength for each prompt."""
    twin, tokenizer = make_twin(structure), renderer.tokenizer
    options = _completed(options, renderer, prompts)
    stops = twin.stop_tokens(options)
    padding = stops[0] if stops else tokenizer.pad_token_id
    options = {"pad_token_id": padding} | options
    texts: dict[int, list[str]] = {}
    # What is sampled depends on the rest of its batch, so each process then writes all of it.
    sampled, every = twin.generation_option(options, "do_sample"), range(len(prompts))
    with progress("Generating", len(prompts)) as advance:
        for rows in _batches(prompts, every if sampled else processes.own(every), batch_size):
            inputs = twin.moved(_left_padded([prompts[row] for row in rows]))
            own = Schedule(tuple(schedule.strengths[row] for row in rows), schedule.positions)
            steered = operators and not own.is_plain
            try:
                with Attachment(twin, operators, "", own).attached() if steered else nullcontext():
                    output = twin.model.generate(**inputs, **options)
            except SteeringError:
                raise
            except (ValueError, TypeError) as error:
                raise SteeringError(f"generate refused its options: {error}") from error
            new_tokens = output[:, inputs["input_ids"].shape[1] :]
            for row, samples in zip(rows, new_tokens.chunk(len(rows)), strict=True):
                texts[row] = [_text(tokenizer, sample, stops) for sample in samples.tolist()]
            advance(len(rows))
    every_share = ChainMap(*processes.gathered(texts))
    return [text for row in every for text in every_share[row]]


def _text(tokenizer: Any, tokens: list[int], stops: list[int]) -> str:
    """What follows a stop token is padding."""
    answer = list(takewhile(lambda token: token not in stops, tokens))
    return tokenizer.decode(answer, skip_special_tokens=True)


def listed_prompts(prompts: Any) -> list[Prompt]:
    """One text or one conversation is one prompt."""
    many = isinstance(prompts, Iterable) and not isinstance(prompts, str | Mapping)
    listed: list = list(prompts) if many else [prompts]
    if listed and many and all(isinstance(item, Mapping) for item in listed):
        listed = [listed]
    for index, prompt in enumerate(listed):
        check_prompt(prompt, f"Prompt {index}")
    return listed


def _completed(options: dict[str, Any], renderer: Renderer, prompts: Sequence[Tokens]) -> dict:
    """The options with a length that fits the context."""
    tokenizer, config = renderer.tokenizer, options.get("generation_config")
    longest = max(range(len(prompts)), key=lambda row: len(prompts[row]))
    length = len(prompts[longest])
    if "max_length" in options:
        raise SteeringError("max_length would count a batch's padding. Use max_new_tokens.")
    new_tokens = options.get("max_new_tokens", getattr(config, "max_new_tokens", None))
    if new_tokens is None:
        new_tokens = renderer.room(prompts, NEW_TOKENS)
    check_count("max_new_tokens", new_tokens)
    renderer.check_length(length + new_tokens, f"Prompt {longest}, with {new_tokens} new tokens,")
    return (
        ({"tokenizer": tokenizer} if options.get("stop_strings") else {})
        | options
        | {"max_new_tokens": new_tokens, "return_dict_in_generate": False}
    )


def _batches(prompts: Sequence[Tokens], rows: Sequence[int], batch_size: int) -> list[list[int]]:
    """Prompts of like length go together, which saves padding."""
    batches: list[list[int]] = []
    for row in sorted(rows, key=lambda row: len(prompts[row])):
        most = min(batch_size, max(1, BATCH_TOKENS // len(prompts[row])))
        if not batches or len(batches[-1]) >= most:
            batches.append([])
        batches[-1].append(row)
    return batches


def _left_padded(prompts: Sequence[Tokens]) -> dict[str, torch.Tensor]:
    width = max(map(len, prompts))
    input_ids = torch.zeros(len(prompts), width, dtype=torch.long)
    mask = torch.zeros_like(input_ids)
    for row, prompt in enumerate(prompts):
        # A repetition penalty sees the padding, so it is a token that the row has anyway.
        picture = picture_of(prompt)
        input_ids[row] = int(prompt[picture.is_image.argmin() if picture else 0])
        input_ids[row, -len(prompt) :] = torch.from_numpy(prompt)
        mask[row, -len(prompt) :] = 1
    pictures, starts = list(map(picture_of, prompts)), [width - len(each) for each in prompts]
    return {"input_ids": input_ids, "attention_mask": mask} | image_inputs(pictures, starts, width)
