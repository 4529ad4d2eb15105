"""A steered model for lm-eval. Importing this registers it there as `spherical-steering`."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from lm_eval.api.registry import register_model
from lm_eval.models.huggingface import HFLM

from spherical_steering.data.rendering import Encoded
from spherical_steering.errors import SteeringError
from spherical_steering.models.likelihood import target_log_probs
from spherical_steering.models.paths import first_answers, scoring_paths
from spherical_steering.models.runner import Runner
from spherical_steering.models.schedule import listed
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
            context = context[-(self.max_length + 1 - len(continuation)) :]
            # What a window of a rolling request starts with is earlier answer, and no prompt.
            prompt = context if text is not None else context[:1]
            by_prompt[tuple(prompt)].append((index, [*context[len(prompt) :], *continuation]))
            skipped.append(len(context) - len(prompt))
        examples = [
            Encoded(np.array(prompt, np.int32), [np.array(a, np.int32) for _, a in own], len(own))
            for prompt, own in by_prompt.items()
        ]
        results: list[Any] = [None] * len(requests)
        indices = [index for own in by_prompt.values() for index, _ in own]
        for index, tokens in zip(indices, self._token_scores(examples), strict=True):
            counted = tokens[skipped[index] :]
            results[index] = float(counted[:, 0].double().sum()), bool(counted[:, 1].all())
            if requests[index][0] is not None:
                self.cache_hook.add_partial("loglikelihood", requests[index][0], results[index])
        return results

    @torch.no_grad()
    def _token_scores(self, examples: list[Encoded]) -> list[torch.Tensor]:
        """For each answer, [tokens, 2]: the log-probability, and whether it was the likeliest."""
        runner, schedule = Runner(self.structure), self.asked.schedule.for_rows(len(examples))
        order, edits = runner.order(examples), runner.structure.placed(self.asked.operators)
        paths = scoring_paths(examples, order, schedule.positions, schedule.strengths)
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
