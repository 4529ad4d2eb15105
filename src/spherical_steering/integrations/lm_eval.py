"""A steered model for lm-eval. Importing this registers it there as `spherical-steering`."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from lm_eval.api.registry import register_model
from lm_eval.models.huggingface import HFLM

from spherical_steering.data.rendering import Encoded, Tokens
from spherical_steering.errors import SteeringError, listed
from spherical_steering.models.likelihood import target_log_probs
from spherical_steering.models.paths import Path, first_answers, scoring_paths
from spherical_steering.models.runner import Runner
from spherical_steering.progress import progress
from spherical_steering.steering.applying import checked_structure, steer
from spherical_steering.steering.composition import Strength, Target, composed
from spherical_steering.steering.steering import Steering, load

NAME = "spherical-steering"

Request = tuple[tuple[str, str] | None, list[int], list[int]]
"""Its text, which a window of a rolling request lacks, its context and its continuation."""


@register_model(NAME)
class SteeredLM(HFLM):
    """`steering` is a steering, a file, or a list of them. The rest is as for `steer` and `HFLM`.

    A request's context is its prompt. Likelihoods take our packed path, so `batch_size` matters
    only to generation.
    """

    def __init__(
        self,
        steering: Any,
        pretrained: Any = None,
        strength: Strength = 1.0,
        target: Target = None,
        **options: Any,
    ) -> None:
        steerings = [e if isinstance(e, Steering) else load(e) for e in listed(steering)]
        if pretrained is None:
            fitted = steerings[0].origin.model
            pretrained, options = fitted.name, {"revision": fitted.revision or "main"} | options
        super().__init__(pretrained, **options)
        self.structure = checked_structure(self.model, steerings)
        self.asked = composed(steerings, strength, None, target)
        if len(self.asked.schedule.strengths) > 1:
            raise SteeringError("lm-eval runs one setting. Give one strength for each steering.")
        self.steered = partial(steer, self.model, steerings, strength, target=target)
        self.record = {"steering": self.asked.digest, "strength": strength, "target": target}

    def get_model_info(self) -> dict:
        return super().get_model_info() | self.record

    def set_cache_hook(self, cache_hook: Any) -> None:
        """lm-eval knows a cached result by its request alone, so each setting needs its own."""
        if (cache := cache_hook.dbdict) is not None:
            own = [self.model.name_or_path, self.asked.digest, self.asked.schedule.strengths]
            if len(cache) and cache.get(NAME) != own:
                raise SteeringError(
                    "That cache holds results for another model, steering, strength or target. "
                    "Give use_cache a path for each."
                )
            cache[NAME] = own
        super().set_cache_hook(cache_hook)

    def _model_generate(self, context: Any, *args: Any, **options: Any) -> Any:
        with self.steered():
            return super()._model_generate(context, *args, **options)

    def _loglikelihood_tokens(
        self, requests: Sequence[Request], *_: Any, **__: Any
    ) -> list[tuple[float, bool]]:
        by_prompt, skipped = defaultdict(list), []
        for index, (text, context, continuation) in enumerate(requests):
            if not 0 < len(continuation) <= self.max_length:
                raise SteeringError(f"A continuation has {len(continuation)} tokens: {text!r:.200}")
            moved = self._moved(text[0], context, continuation) if text else 0
            context = context[-(self.max_length + 1 - len(continuation)) :]
            # What a window of a rolling request starts with is earlier answer, and no prompt.
            tokens, length = [*context, *continuation], len(context) + moved if text else 1
            by_prompt[tuple(tokens[:length]), moved].append((index, tokens[length:]))
            skipped.append(0 if text else len(context) - 1)
        examples = [
            Encoded(np.array(prompt, np.int32), [np.array(a, np.int32) for _, a in own], len(own))
            for (prompt, _), own in by_prompt.items()
        ]
        scores = self._token_scores(examples, [moved for _, moved in by_prompt])
        results: list[Any] = [None] * len(requests)
        indices = [index for own in by_prompt.values() for index, _ in own]
        for index, rows in zip(indices, scores, strict=True):
            counted = rows[skipped[index] :]
            results[index] = float(counted[:, 0].double().sum()), bool(counted[:, 1].all())
            if requests[index][0] is not None:
                self.cache_hook.add_partial("loglikelihood", requests[index][0], results[index])
        return results

    def _moved(self, text: str, context: list[int], continuation: list[int]) -> int:
        """lm-eval moves a context's last white space, such as a chat template's newline, into the
        continuation. Tokens that hold nothing else are scored with it, and still end the prompt."""
        if text == text.rstrip():
            return 0
        own = self.tok_encode(text)[len(context) :]
        return len(own) if own == continuation[:-1][: len(own)] else 0

    @torch.no_grad()
    def _token_scores(self, examples: list[Encoded], moved: list[int]) -> list[torch.Tensor]:
        """For each answer, [tokens, 2]: the log-probability, and whether it was the likeliest."""
        runner, schedule = Runner(self.structure), self.asked.schedule.for_rows(len(examples))
        order, edits = runner.order(examples), runner.structure.placed(self.asked.operators)
        groups = scoring_paths(examples, order, schedule.positions, schedule.strengths)
        paths = (
            [_reading_back(path, examples[index].prompt, moved[index]) for path in group]
            for index, group in zip(order, groups, strict=True)
        )
        found: list[list] = [[] for _ in range(first_answers(examples)[-1])]
        with progress("Scoring", sum(each.answer_tokens for each in examples)) as advance:
            for done in runner.run(runner.pack(paths), edits):
                assert done.logits is not None
                likeliest = done.logits.argmax(-1).cpu()[done.rows] == done.batch.targets
                rows = torch.stack([target_log_probs(done), likeliest], dim=1).tolist()
                for answer, row in zip(done.batch.answers.tolist(), rows, strict=True):
                    found[answer].append(row)
                advance(len(rows))
        return [torch.tensor(rows) for rows in found]


def _reading_back(path: Path, prompt: Tokens, count: int) -> Path:
    """A path that reads an answer's first token reads the prompt's last `count` as well."""
    if not count or len(path.tokens) - len(path.targets) != len(prompt) - 1:
        return path
    targets = np.concatenate([prompt[-count:], path.targets])
    plain = max(len(targets) - len(path.strengths), 0)
    return replace(path, targets=targets, strengths=np.pad(path.strengths, ((plain, 0), (0, 0))))
