"""Draws one request's tokens, under its own settings and from its own seed."""

import secrets

import torch
from torch import Tensor
from transformers import (
    LogitsProcessorList,
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from spherical_steering.serving.engine import Sampling


class Sampler:
    def __init__(self, sampling: Sampling, prompt: list[int]) -> None:
        self.sampling, self.tokens, self.prompt_tokens = sampling, list(prompt), len(prompt)
        self.generator: torch.Generator | None = None
        self.filters = LogitsProcessorList()
        if sampling.top_k > 0:
            self.filters.append(TopKLogitsWarper(sampling.top_k))
        if sampling.top_p < 1:
            self.filters.append(TopPLogitsWarper(sampling.top_p))
        if sampling.min_p > 0:
            self.filters.append(MinPLogitsWarper(sampling.min_p))

    def draw(self, logits: Tensor) -> int:
        """`logits` is [1, vocabulary]."""
        scores = self._penalised(logits.float())
        if self.sampling.temperature > 0:
            chances = self.filters(None, scores / self.sampling.temperature).softmax(-1)  # type: ignore[arg-type]
            # The same draw as torch.multinomial's, which on bad input would stop a whole GPU.
            scores = chances / torch.empty_like(chances).exponential_(generator=self._own(chances))
        best, token = scores.max(-1)
        if best.isnan():
            raise ValueError("The model's output is not finite. Serve it in bfloat16 or float32.")
        self.tokens.append(int(token))
        return self.tokens[-1]

    def _penalised(self, scores: Tensor) -> Tensor:
        sampling = self.sampling
        if sampling.repetition_penalty != 1:
            seen = torch.tensor([self.tokens], device=scores.device)
            scores = RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty)(seen, scores)
        if sampling.presence_penalty or sampling.frequency_penalty:
            written = torch.tensor(self.tokens[self.prompt_tokens :], dtype=torch.long)
            counts = written.bincount(minlength=scores.shape[-1]).to(scores)
            scores = scores - sampling.frequency_penalty * counts
            scores = scores - sampling.presence_penalty * counts.sign()
        return scores

    def _own(self, like: Tensor) -> torch.Generator:
        if self.generator is None:
            seed = secrets.randbits(63) if self.sampling.seed is None else self.sampling.seed
            self.generator = torch.Generator(like.device).manual_seed(seed)
        return self.generator
