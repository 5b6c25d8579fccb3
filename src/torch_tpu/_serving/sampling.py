"""Chooses the next tokens on the device.

Each stage is a program of its own that a step runs only if a request needs it, so the options that
requests combine make no new programs.
"""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import itertools
import threading
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch
import torch.nn.functional as F
from torch import Tensor

from .batches import Integers
from .buckets import upload
from .tracing import TracedFunction

_EDITS_AT_ONCE = 2048
# A request's numbers are clamped to this, or in float32 they would become infinite, and then NaN.
_HUGE = 1e15


class Edit(NamedTuple):
    """Lowers the logits of distinct tokens by the factor `penalty`, and then adds `add` to them.

    It passes over tokens that the model lacks, of which a tokenizer may have some.
    """

    tokens: Integers
    add: npt.ArrayLike = 0.0
    penalty: float = 1.0
    # Whether it is dropped if it would ban every token that `Sampling.allowed` leaves.
    gives_way: bool = False


def ban(tokens: Integers, gives_way: bool = True) -> Edit:
    return Edit(np.unique(tokens), -np.inf, gives_way=gives_way)


def packed(allowed: npt.NDArray[np.bool_]) -> npt.NDArray[np.int32]:
    """A flag for each token, as the bits of `Sampling.allowed`."""
    return np.packbits(np.pad(allowed, (0, -len(allowed) % 32)), bitorder="little").view(np.int32)


def unpacked(bits: npt.NDArray[np.int32], vocabulary: int) -> npt.NDArray[np.bool_]:
    """Tokens beyond the last bit are not allowed."""
    return np.unpackbits(bits.view(np.uint8), count=vocabulary, bitorder="little").view(bool)


def repetition_penalty(seen: Integers, penalty: float) -> Edit:
    return Edit(np.unique(seen), penalty=penalty)


def count_penalty(seen: Integers, frequency: float, presence: float) -> Edit:
    tokens, counts = np.unique(seen, return_counts=True)
    return Edit(tokens, -frequency * counts - presence)


@dataclasses.dataclass
class Sampling:
    """How to choose one token. A temperature of 0 is greedy, and a `top_k` of 0 has no limit."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    # The noise depends on these two alone, so not on the rest of the batch.
    seed: int = 0
    position: int = 0
    edits: Sequence[Edit] = ()
    # A bit for each token that may be chosen, the lowest first.
    allowed: npt.NDArray[np.int32] | None = None
    logprobs: bool = False


class Logprobs(NamedTuple):
    """By row: the token in question, and then the likeliest ones."""

    tokens: npt.NDArray[np.int32]
    values: npt.NDArray[np.float32]
    # Of the token in question, from 1.
    ranks: npt.NDArray[np.int32]

    @staticmethod
    def joined(parts: Sequence[Logprobs]) -> Logprobs:
        return Logprobs(*map(np.concatenate, zip(*parts, strict=True)))


class Scores(NamedTuple):
    """On the device. Rows beyond the requests' are padding."""

    logits: Tensor
    # Each row's likeliest token. It may be longer still, and the chosen tokens are then as long.
    best: Tensor


class Choice:
    """A step's tokens. They stay on the device, and a copy is on its way to the host.

    `table` has the columns of `Logprobs` side by side, so that the host reads one array.
    """

    def __init__(self, tokens: Tensor, count: int, table: Tensor | None = None) -> None:
        self.tokens, self._count, self._has_logprobs = tokens, count, table is not None
        self._source = tokens if table is None else table
        self._copy = self._source.to("cpu", non_blocking=True)
        self._arrived, self._thread = torch.Event("tpu"), threading.get_ident()
        self._arrived.record()

    @functools.cached_property
    def _rows(self) -> npt.NDArray[np.int32]:
        # An event raises only the failures of the thread that waits for it.
        if threading.get_ident() != self._thread:
            return self._source.cpu().numpy()[: self._count]
        self._arrived.synchronize()
        return self._copy.numpy()[: self._count]

    @functools.cached_property
    def logprobs(self) -> Logprobs | None:
        return _as_logprobs(self._rows) if self._has_logprobs else None

    @functools.cached_property
    def chosen(self) -> list[int]:
        return list((self._rows[:, 0] if self._has_logprobs else self._rows).tolist())


@dataclasses.dataclass(frozen=True)
class Sampler:
    """The fields are where the engines differ."""

    most_logprobs: int
    # Whether top-p is a share of what top-k and min-p leave, or of everything.
    renormalizes: bool
    # Whether logprobs are taken after the edits and the temperature, or from the model's logits.
    processed_logprobs: bool
    # If false, processed logprobs are taken before the temperature.
    tempered_logprobs: bool = True

    def __call__(self, scores: Scores, rows: Sequence[Sampling]) -> Choice:
        (logits, tokens), count = scores, len(rows)
        vocabulary = logits.shape[1]
        rows = [*rows, *[Sampling()] * (len(logits) - count)]
        edited = _edited(logits, rows)
        temperatures = [min(row.temperature, _HUGE) for row in rows]
        if any(temperatures):
            limits = [
                (min(row.top_k or vocabulary, vocabulary), row.top_p, row.min_p) for row in rows
            ]
            tokens = _draw(
                edited,
                upload(np.column_stack([temperatures, limits]).astype(np.float32)),
                upload(_keys(rows)),
                truncates=any(limit != (vocabulary, 1, 0) for limit in limits),
                renormalizes=self.renormalizes,
                length=len(tokens),
            )
        elif edited is not logits:
            tokens = _greedy(edited, length=len(tokens))
        if not any(row.logprobs for row in rows):
            return Choice(tokens, count)
        if not (self.processed_logprobs and self.tempered_logprobs):
            temperatures = [1] * len(rows)
        source = edited if self.processed_logprobs else logits
        table = _logprobs(source, _column(temperatures), tokens, most=self.most_logprobs)
        return Choice(tokens, count, table)

    def score(self, scores: Scores, tokens: Integers) -> Logprobs:
        """The model's own logprobs of given tokens."""
        padded, ones = np.zeros(len(scores.best), np.int64), _column([1] * len(scores.logits))
        padded[: len(tokens)] = tokens
        table = _logprobs(scores.logits, ones, upload(padded), most=self.most_logprobs)
        return _as_logprobs(table.cpu().numpy()[: len(tokens)])

    def warm_up(self, scores: Scores) -> None:
        self(scores, [Sampling(edits=[Edit([0])], allowed=np.array([-1], np.int32))])
        self(scores, [Sampling(1.0)])
        self(scores, [Sampling(1.0, top_k=1, logprobs=True)])


def _as_logprobs(rows: npt.NDArray[np.int32]) -> Logprobs:
    named, values = np.hsplit(rows[:, :-1], 2)
    return Logprobs(named.copy(), values.copy().view(np.float32), rows[:, -1].copy())


def _column(values: Sequence[float]) -> Tensor:
    return upload(np.array(values, np.float32)[:, None])


def _edits_of(row: Sampling, vocabulary: int) -> Sequence[Edit]:
    """A grammar that is complete allows only the stop tokens, which `min_tokens` may still ban."""
    if row.allowed is None or not any(edit.gives_way for edit in row.edits):
        return row.edits
    left = unpacked(row.allowed, vocabulary)
    for edit in row.edits:
        _, tokens, add, _ = _entries(0, edit, vocabulary).T
        left[tokens[add == -np.inf].astype(int)] = False
    return row.edits if left.any() else [edit for edit in row.edits if not edit.gives_way]


def _entries(row: int, edit: Edit, vocabulary: int) -> npt.NDArray[np.float64]:
    """(row, token, add, penalty) for each token of the edit that the model has."""
    tokens, add = np.asarray(edit.tokens, np.float64), np.asarray(edit.add, np.float64)
    add = np.where(add == -np.inf, add, add.clip(-_HUGE, _HUGE))
    columns = np.broadcast_arrays(row, tokens, add, np.clip(edit.penalty, 1 / _HUGE, _HUGE))
    return np.stack(columns, 1, dtype=np.float64)[(tokens >= 0) & (tokens < vocabulary)]


def _edited(logits: Tensor, rows: Sequence[Sampling]) -> Tensor:
    vocabulary = logits.shape[1]
    # The n-th edits of all rows go together. Those of one row may name the same token.
    for edits in itertools.zip_longest(*(_edits_of(row, vocabulary) for row in rows)):
        entries = np.concatenate(
            [_entries(row, edit, vocabulary) for row, edit in enumerate(edits) if edit is not None]
        )
        for first in range(0, len(entries), _EDITS_AT_ONCE):
            # The padding repeats the last entry, and so writes the same value again.
            part = entries.take(np.arange(first, first + _EDITS_AT_ONCE), 0, mode="clip").T
            places, amounts = part[:2].astype(np.int64, "C"), part[2:].astype(np.float32, "C")
            logits = _edit(logits, upload(places), upload(amounts))
    if any(row.allowed is not None for row in rows):
        masks = np.full((len(rows), (vocabulary + 31) // 32), -1, np.int32)
        for mask, row in zip(masks, rows, strict=True):
            if row.allowed is not None:
                mask[: len(row.allowed)] = row.allowed[: len(mask)]
                mask[len(row.allowed) :] = 0
        logits = _mask(logits, upload(masks))
    return logits


@TracedFunction
def _edit(logits: Tensor, places: Tensor, amounts: Tensor) -> Tensor:
    where, (add, penalty) = places.unbind(), amounts.unbind()
    old = logits[where]
    return logits.index_put(where, torch.where(old > 0, old / penalty, old * penalty) + add)


@TracedFunction
def _mask(logits: Tensor, masks: Tensor) -> Tensor:
    bits = masks[:, :, None] >> torch.arange(32, dtype=torch.int32, device=masks.device) & 1
    return logits.masked_fill(bits.flatten(1)[:, : logits.shape[1]] == 0, -torch.inf)


@TracedFunction
def _greedy(logits: Tensor, length: int) -> Tensor:
    return F.pad(logits.argmax(1), (0, length - len(logits)))


def _tempered(logits: Tensor, temperatures: Tensor) -> Tensor:
    return (logits - logits.amax(1, keepdim=True)) / torch.where(temperatures > 0, temperatures, 1)


def _truncate(weights: Tensor, limits: Tensor, renormalizes: bool) -> Tensor:
    """Tokens that tie with the last one that a limit admits are kept too."""
    top_k, top_p, min_p = limits.split(1, 1)
    level_for_mass = torch.ops.systole.level_for_mass
    level = torch.maximum(level_for_mass(weights, torch.ones_like(weights), top_k), min_p)
    whole = torch.where(weights >= level, weights, 0) if renormalizes else weights
    mass = (top_p * whole.sum(1, keepdim=True)).clamp(min=1)
    nucleus = torch.where(top_p < 1, level_for_mass(weights, weights, mass), 0)
    return torch.where(weights >= torch.maximum(level, nucleus), weights, 0)


@TracedFunction
def _logprobs(logits: Tensor, temperatures: Tensor, tokens: Tensor, most: int) -> Tensor:
    """The table that a `Choice` takes."""
    tokens = tokens[: len(logits)]
    logprobs = _tempered(logits, temperatures).log_softmax(1)
    own = logprobs.gather(1, tokens[:, None])
    best, best_tokens = logprobs.topk(min(most, logits.shape[1]))
    ranks = (logprobs >= own).sum(1, keepdim=True, dtype=torch.int32)
    named = torch.cat([tokens[:, None], best_tokens], 1).int()
    return torch.cat([named, torch.cat([own, best], 1).view(torch.int32), ranks], 1)


def _keys(rows: Sequence[Sampling]) -> npt.NDArray[np.int32]:
    texts = (f"{row.seed} {row.position}".encode() for row in rows)
    digests = bytearray().join(hashlib.blake2b(text, digest_size=8).digest() for text in texts)
    return np.frombuffer(digests, np.int32).reshape(-1, 2)


def _scramble(x: Tensor) -> Tensor:
    """MurmurHash3's finalizer, in signed integers."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        x = (x ^ (x >> shift) & (1 << 32 - shift) - 1) * (factor - (1 << 32))
    return x ^ (x >> 16) & 0xFFFF


@TracedFunction
def _draw(
    logits: Tensor, rules: Tensor, keys: Tensor, truncates: bool, renormalizes: bool, length: int
) -> Tensor:
    """Divides each weight by exponential noise, and takes the greatest.

    That draws in proportion to the weights, and a rounding in the logits seldom changes the choice.
    """
    temperatures, limits = rules.split([1, 3], 1)
    # The probabilities over the greatest one.
    weights = _tempered(logits, temperatures).exp()
    if truncates:
        weights = _truncate(weights, limits, renormalizes)
    tokens = torch.arange(logits.shape[1], dtype=torch.int32, device=logits.device)
    bits = _scramble(_scramble(tokens + keys[:, :1]) ^ keys[:, 1:]) & 0x7FFFFFFF
    uniform = ((bits.float() + 0.5) * 2.0**-31).clamp(max=1 - 2.0**-24)
    chosen = torch.where(temperatures > 0, weights / -torch.log1p(-uniform), logits).argmax(1)
    return F.pad(chosen, (0, length - len(logits)))
