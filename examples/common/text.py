"""Text to learn from, and ways to turn it into tokens."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Protocol, TextIO

import torch
from torch import Tensor

from .errors import attempt, fail
from .flags import Flags, positive
from .folders import files_under

PROJECT = Path(__file__).resolve().parents[2]
# The default text has exactly these characters, so that a checkpoint outlives changes to it.
PROJECTS_ALPHABET = "".join(map(chr, range(32, 127))) + "\nµö─│▶▼"
PROMPT_TOKENS = 16
HELP = "a UTF-8 text file, or a folder of .txt files; default: this project's docs and source"


def add_flags(flags: Flags, context: int, sample: int) -> None:
    flags.add_argument("--context", type=positive, default=context, help="tokens in a row")
    flags.add_argument("--prompt", help="the text to continue; default: a stretch of the data")
    flags.add_argument("--sample", type=positive, default=sample, help="tokens to generate")


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Drops a byte-order mark, and reads every kind of line end as a line feed."""
    with attempt(f"read {path}"), path.open(encoding="utf-8-sig") as file:
        try:
            yield file
        except UnicodeDecodeError as error:
            fail(f"{path} is not UTF-8 text ({error.reason}). Save it as UTF-8.")


def read_file(path: Path) -> str:
    with open_text(path) as file:
        text = file.read()
    if "\0" in text:
        fail(f"{path} has NUL bytes, so it is not UTF-8 text. Save it as UTF-8.")
    return text


def projects_text() -> str:
    patterns = ("README.md", "docs/*.md", "csrc/**/*.*", "src/**/*.py", "examples/**/*.py")
    files = [file for pattern in patterns for file in sorted(PROJECT.glob(pattern))]
    text = "\n".join(map(read_file, files))
    return "".join(filter(PROJECTS_ALPHABET.__contains__, text)) + PROJECTS_ALPHABET


def read_text(path: Path | None) -> str:
    if path is None:
        return projects_text()
    files = files_under(path, [".txt"]) if path.is_dir() else [path]
    if not files:
        fail(f"{path} has no .txt files.")
    text = "\n".join(map(read_file, files))
    if not text.strip():
        fail(f"{path} is empty. Give a text to learn from.")
    return text


def show(text: str) -> None:
    """Control characters are left out, so that a sample cannot drive the terminal."""
    text = "".join(c for c in text if c.isprintable() or c in "\n\t")
    encoding = sys.stdout.encoding
    print(f"\n{text.encode(encoding, 'replace').decode(encoding)}\n")


class Tokenizer(Protocol):
    def __len__(self) -> int: ...
    def encode(self, text: str) -> list[int]: ...
    def decode(self, ids: list[int]) -> str: ...


class Characters:
    """A token for each character that a text has."""

    def __init__(self, text: str) -> None:
        self.alphabet = "".join(sorted(set(text)))

    def __len__(self) -> int:
        return len(self.alphabet)

    def encode(self, text: str) -> list[int]:
        index = {character: i for i, character in enumerate(self.alphabet)}
        if unknown := set(text) - index.keys():
            fail(f"the text to learn from has no {min(unknown)!r}, so the prompt cannot have one.")
        return [index[character] for character in text]

    def decode(self, ids: list[int]) -> str:
        return "".join(self.alphabet[i] for i in ids)


class Bytes:
    """A token for each byte of UTF-8. A model's tokens beyond those stand for nothing."""

    def __len__(self) -> int:
        return 256

    def encode(self, text: str) -> list[int]:
        return list(text.encode(errors="replace"))

    def decode(self, ids: list[int]) -> str:
        return bytes(i for i in ids if i < len(self)).decode(errors="replace")


class Corpus:
    def __init__(self, ids: Sequence[int], context: int, source: Path | None = None) -> None:
        if len(ids) <= context:
            fail(
                f"{source or 'the text'} has {len(ids)} tokens, but training needs more than the "
                f"context of {context}. Give a longer text or a smaller --context."
            )
        self.ids, self.context = torch.tensor(ids), context

    def batch(self, size: int) -> tuple[Tensor, Tensor]:
        """Random stretches of the text, and the same stretches one token on."""
        starts = torch.randint(len(self.ids) - self.context, (size, 1))
        rows = self.ids[starts + torch.arange(self.context + 1)]
        return rows[:, :-1].contiguous(), rows[:, 1:].contiguous()

    def prompt(self, tokenizer: Tokenizer, text: str | None) -> Tensor:
        """One row: the tokens of `text`, or else a short, random stretch."""
        if text:
            return torch.tensor([tokenizer.encode(text)])
        return self.batch(1)[0][:, :PROMPT_TOKENS]
