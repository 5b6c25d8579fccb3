"""The text to learn from, as a tensor of character ids."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor

PROJECT = Path(__file__).resolve().parents[2]


def read_text(path: Path) -> str:
    """Raises ValueError or OSError, with the cause, for what is not a text file."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from None
    if "\0" in text:
        raise ValueError(f"{path} has NUL bytes, so it is not text. Save it as UTF-8.")
    return text


def project_text() -> str:
    patterns = ("README.md", "docs/*.md", "csrc/*/*", "src/**/*.py", "examples/**/*.py")
    return "\n".join(read_text(path) for p in patterns for path in sorted(PROJECT.glob(p)))


class Corpus:
    def __init__(self, text: str, context: int) -> None:
        if len(text) <= context:
            raise ValueError(
                f"The text has {len(text)} characters, but training needs more than the context "
                f"of {context}. Give a longer text or a smaller --context."
            )
        self.context = context
        points = torch.frombuffer(bytearray(text.encode("utf-32-le")), dtype=torch.int32)
        alphabet, self.ids = points.unique(return_inverse=True)
        self.alphabet = [chr(point) for point in alphabet.tolist()]

    def batch(self, size: int) -> tuple[Tensor, Tensor]:
        """Random stretches of the text, and the same stretches one character on."""
        starts = torch.randint(len(self.ids) - self.context, (size, 1))
        rows = self.ids[starts + torch.arange(self.context + 1)]
        return rows[:, :-1], rows[:, 1:]

    def decode(self, ids: Iterable[int]) -> str:
        """Control characters are left out, so that a sample cannot drive the terminal."""
        characters = (self.alphabet[i] for i in ids)
        return "".join(c for c in characters if c.isprintable() or c in "\n\t")
