"""Guesses the next tokens from where the last few have occurred before.

Each draft's row is sampled as usual, and the drafts count for as long as they equal the tokens
drawn. The noise goes by the position alone, so the answer is the one that no drafts would give.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .batches import Integers

# With more rows than this, a step is bound by arithmetic, and drafts no longer come for free.
_MOST_DRAFTS = 64


class Drafter(NamedTuple):
    # How many tokens it drafts.
    size: int
    # Of the run of tokens that must match.
    shortest: int
    longest: int

    def rows(self, sequences: int) -> int:
        """How many drafts a step checks at most."""
        return max(min(sequences * self.size, _MOST_DRAFTS), self.size)

    def __call__(self, known: Integers) -> list[int]:
        """What followed the latest of the longest matches."""
        tokens, follows = np.asarray(known), None
        ends = np.arange(1, len(tokens))
        for length in range(1, self.longest + 1):
            ends = ends[ends >= length]
            ends = ends[tokens[ends - length] == tokens[-length:][0]]
            if not len(ends):
                break
            if length >= self.shortest:
                follows = ends[-1]
        # A match that is so recent that the text ends first is taken to repeat.
        return [] if follows is None else np.resize(tokens[follows:], self.size).tolist()


def accepted(drafts: Sequence[int], sampled: Sequence[int]) -> list[int]:
    """`sampled` has the token after the last known one, and then the token after each draft."""
    wrong = (i for i, draft in enumerate(drafts) if draft != sampled[i])
    return list(sampled[: next(wrong, len(drafts)) + 1])
