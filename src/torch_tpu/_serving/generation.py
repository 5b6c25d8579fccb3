"""The head of a model that makes tokens."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .batches import Chunk, Integers
from .buckets import upload
from .runner import Model, Runner, Setup, Step, total
from .sampling import Choice, Logprobs, Sampler, Sampling, Scores
from .tracing import TracedFunction


class LanguageModel(Model, Protocol):
    def logits(self, hidden_states: Tensor) -> Tensor: ...


class Generator(Runner):
    def __init__(self, model: LanguageModel, setup: Setup, sampler: Sampler) -> None:
        super().__init__(model, setup)
        self._logits, self._sampler = model.logits, sampler
        self._head, self._pick = TracedFunction(self._scores), TracedFunction(self._sum_rows)

    @property
    def most_rows(self) -> int:
        return self._rows.largest

    def forward(self, chunks: Sequence[Chunk], sampled: Integers) -> Step:
        """Starts a step. `sampled` are the places, among its tokens, of those that get a next."""
        rows = self._no_rows(sum(len(chunk.tokens) for chunk in chunks))
        rows[sampled] = np.arange(len(sampled))
        return self._step(chunks, rows)

    def sample(self, step: Step, samplings: Sequence[Sampling]) -> Choice:
        """Waits for nothing either. The next step may use the tokens before they are read."""
        choice = self._sampler(self._scores_of(step.sums, len(samplings)), samplings)
        self._last_tokens = choice.tokens
        return choice

    def score(self, step: Step, first: int, tokens: Integers) -> Logprobs:
        """The logprobs of `tokens`, the first of which follows the step's token at `first`."""
        parts = []
        for done in range(0, len(tokens), self.most_rows):
            some, sums = tokens[done : done + self.most_rows], []
            for start, length, states in step.passes:
                rows = self._no_rows(len(states))
                places = np.arange(length) + start - first - done
                np.copyto(rows[:length], places, where=(places >= 0) & (places < len(some)))
                if rows.min() < self.most_rows:
                    sums.append(self._pick(upload(rows), states))
            parts.append(self._sampler.score(self._scores_of(total(sums), len(some)), some))
        return Logprobs.joined(parts)

    def _warm_up_pass(self, step: Step) -> None:
        states = step.passes[0].states
        self._pick(upload(self._no_rows(len(states))), states)

    def _warm_up_head(self, step: Step, rows: int) -> None:
        self._sampler.warm_up(self._scores_of(step.sums, rows))

    def _scores_of(self, sums: Tensor, count: int) -> Scores:
        return Scores(*self._head(sums, rows=self._rows.fit(count)))

    def _scores(self, sums: Tensor, rows: int) -> Scores:
        # The logits may be a view of a padded vocabulary, for which sampling has no programs.
        logits = self._logits(sums[:rows]).float().clone(memory_format=torch.contiguous_format)
        return Scores(logits, F.pad(logits.argmax(1), (0, len(sums) - rows)))
