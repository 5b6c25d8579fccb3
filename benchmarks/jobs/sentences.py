"""Made-up text of varying length, in place of a data set."""

from __future__ import annotations

import random

_PEOPLE = ("the teacher", "my neighbour", "a young doctor", "the old captain", "her brother")
_ACTIONS = ("repaired", "painted", "sold", "found", "carried", "photographed")
_THINGS = ("a wooden boat", "the red bicycle", "two chairs", "a very heavy clock", "the door")
_ENDINGS = ("", " yesterday", " near the station", " before the rain began", " in the garden")


def story(draw: random.Random, most_sentences: int) -> str:
    def sentence() -> str:
        who, did, what, when = map(draw.choice, (_PEOPLE, _ACTIONS, _THINGS, _ENDINGS))
        return f"{who} {did} {what}{when}.".capitalize()

    return " ".join(sentence() for _ in range(draw.randint(1, most_sentences)))
