"""Turns the scheduler's batches into the serving core's steps, and their results back."""

import dataclasses
import itertools
import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.layers.pooler import EmbeddingPoolerOutput
from sglang.srt.managers.utils import GenerationBatchResult

from ..._serving.adapters import Adapters
from ..._serving.batches import NO_ADAPTER, Chunk
from ..._serving.generation import Generator
from ..._serving.pooling import Pooler, Pooling, Wish
from ..._serving.runner import Step
from ..._serving.sampling import Choice, Sampling
from ..._serving.speculation import Drafter, accepted
from .choices import looks_back, sampling_of
from .pooling import PoolingModel

# What the scheduler passes on from one batch to the next, in place of a token.
_UNREAD = -1


class _Result(GenerationBatchResult):
    """It is its own `copy_done`, which the scheduler waits for before it reads any token."""

    fill: Callable[[], None] | None = None

    def copy_to_cpu(self, **_: Any) -> None:
        self.copy_done = self

    def synchronize(self) -> None:
        if fill := self.fill:
            self.fill = None
            fill()


@dataclasses.dataclass
class Chunker:
    page_size: int
    adapters: Adapters | None

    def __call__(self, batch: Any, tokens: Sequence[Any], starts: Sequence[int]) -> list[Chunk]:
        table, size = batch.req_to_token_pool.req_to_token.numpy(), self.page_size
        names = [request.lora_id for request in batch.reqs]
        slots = self.adapters.place(names) if self.adapters else [NO_ADAPTER] * len(names)
        columns = tokens, starts, batch.req_pool_indices.tolist(), slots
        return [
            Chunk(own, start, table[row, : start + len(own) : size] // size, slot)
            for own, start, row, slot in zip(*columns, strict=True)
        ]


def _scheduled(batch: Any) -> tuple[list[Any], list[int]]:
    """Each request's tokens, and the position of their first."""
    counts = [1] * len(batch.reqs) if batch.forward_mode.is_decode() else batch.extend_lens
    tokens, ends = batch.input_ids.numpy(), itertools.accumulate(counts)
    starts = [length - n for length, n in zip(batch.seq_lens.tolist(), counts, strict=True)]
    return [tokens[end - n : end] for end, n in zip(ends, counts, strict=True)], starts


def pool(batch: Any, chunker: Chunker, pooler: Pooler, model: PoolingModel) -> Any:
    """Unless a prefix's cache will do, a text is run whole once its last chunk is scheduled."""
    tokens, starts = _scheduled(batch)
    keeps_chunks = model.is_causal and model.head.pooling is Pooling.LAST
    places, chunks, wishes = [], [], []
    for place, chunk in enumerate(chunker(batch, tokens, starts)):
        request = batch.reqs[place]
        text, types = request.origin_input_ids, list(request.token_type_ids or ())
        ends = chunk.start + len(chunk.tokens) == len(text)
        if ends or keeps_chunks:
            whole = chunk._replace(
                tokens=text, start=0, second_text=[*types, 1].index(1) if types else None
            )
            places.append(place)
            chunks.append(chunk if keeps_chunks else whole)
            wishes.append(Wish(dimensions=request.dimensions) if ends else None)
    vectors = [torch.zeros(1)] * len(batch.reqs)
    for place, vector in zip(places, pooler.pool(chunks, wishes)() if chunks else (), strict=True):
        if vector is not None:
            vectors[place] = vector.squeeze(-1) if model.squeezes else vector
    return EmbeddingPoolerOutput(vectors)


@dataclasses.dataclass
class GeneratingSteps:
    """A step is launched before the tokens of the one before it are read."""

    chunker: Chunker
    generator: Generator
    drafter: Drafter | None
    vocabulary: int
    length: int
    # Every rank draws the same seeds, and so the same tokens.
    seeds: random.Random
    # Of the requests in the last step, by their identity.
    _last_rows: dict[int, int] = dataclasses.field(default_factory=dict)

    def __call__(self, batch: Any) -> Any:
        if self.drafter and batch.forward_mode.is_decode():
            return self._check_drafts(batch, self.drafter)
        (tokens, starts), requests = _scheduled(batch), list(batch.reqs)
        for i, request in enumerate(requests):
            if tokens[i][0] == _UNREAD:
                row = self._last_rows.get(id(request))
                tokens[i] = [request.output_ids[-1] if row is None else ~row]
        self._last_rows = {id(request): row for row, request in enumerate(requests)}
        ends = list(itertools.accumulate(map(len, tokens)))
        step = self.generator.forward(self.chunker(batch, tokens, starts), [x - 1 for x in ends])
        result = _Result(LogitsProcessorOutput(next_token_logits=None))
        if batch.return_logprob and not batch.forward_mode.is_decode():
            self._score_prompts(batch, step, ends, result.logits_output)
        positions = batch.seq_lens.tolist()

        def sample() -> Any:
            samplings = [
                sampling_of(request, position, [], self.seeds, self.vocabulary)
                for request, position in zip(requests, positions, strict=True)
            ]
            choice = self.generator.sample(step, samplings)
            result.next_token_ids = torch.full((len(requests),), _UNREAD)
            result.fill = lambda: _fill(result, choice, requests, np.arange(len(requests)))
            return result

        if not batch.enable_overlap:
            sample().synchronize()
        elif any(map(looks_back, requests)):
            # The scheduler calls it once it has the last step's tokens.
            result.delay_sample_func = sample
        else:
            sample()
        return result

    def _check_drafts(self, batch: Any, drafter: Drafter) -> Any:
        """The scheduler has pages ready for them, and takes `size + 1` places for each request."""
        starts, spare = batch.seq_lens.tolist(), self.generator.most_rows - len(batch.reqs)
        samplings: list[Sampling] = []
        tokens, firsts = [], []
        for request, start in zip(batch.reqs, starts, strict=True):
            known = [*request.origin_input_ids, *request.output_ids]
            # A grammar would have to be moved past each draft, and back.
            room = min(spare, self.length - len(known)) if request.grammar is None else 0
            drafts = drafter(known)[: max(room, 0)]
            spare -= len(drafts)
            tokens.append(known[-1:] + drafts)
            firsts.append(len(samplings))
            samplings += [
                sampling_of(request, start + 1 + i, drafts[:i], self.seeds, self.vocabulary)
                for i in range(len(drafts) + 1)
            ]
        chunks = self.chunker(batch, tokens, starts)
        step = self.generator.forward(chunks, np.arange(len(samplings)))
        choice = self.generator.sample(step, samplings)
        pairs = zip(tokens, firsts, strict=True)
        counts = torch.tensor([len(accepted(own[1:], choice.chosen[i:])) for own, i in pairs])
        result = _Result(
            LogitsProcessorOutput(next_token_logits=None),
            accept_lens=counts,
            new_seq_lens=batch.seq_lens + counts,
            speculative_num_draft_tokens=drafter.size + 1,
        )
        rows = np.add.outer(firsts, range(drafter.size + 1)).clip(max=len(samplings) - 1)
        _fill(result, choice, batch.reqs, rows)
        return result

    def _score_prompts(self, batch: Any, step: Step, ends: Sequence[int], output: Any) -> None:
        """SGLang lists in one row the tokens that follow the last rows of each request's chunk."""
        wanted = batch.extend_input_logprob_token_ids
        targets = iter([] if wanted is None else wanted.tolist())
        own: list[float] = []
        output.input_top_logprobs_val, output.input_top_logprobs_idx = [], []
        for request, count, skipped, end in zip(
            batch.reqs, batch.extend_lens, batch.extend_logprob_start_lens, ends, strict=True
        ):
            tokens = list(itertools.islice(targets, count - skipped))
            named, values = np.zeros((2, count - skipped, 1))
            if tokens and request.return_logprob:
                named, values, _ = self.generator.score(step, end - len(tokens), tokens)
            top = slice(1, 1 + request.logprob.top_logprobs_num)
            own += values[:, 0].tolist()
            output.input_top_logprobs_val.append(values[:, top].tolist())
            output.input_top_logprobs_idx.append(named[:, top].tolist())
        output.input_token_logprobs = torch.tensor(own)


def _fill(result: Any, choice: Choice, requests: list[Any], rows: Any) -> None:
    """`rows` has the choice's row, or rows, for each request."""
    result.next_token_ids = torch.tensor(choice.chosen)[rows].flatten()
    if choice.logprobs is None:
        return
    named, values = map(torch.from_numpy, choice.logprobs[:2])
    tops = [
        (row, slice(1, 1 + request.logprob.top_logprobs_num))
        for request, own in zip(requests, rows, strict=True)
        for row in np.atleast_1d(own)
    ]
    output = result.logits_output
    output.next_token_logprobs = values[:, 0][rows]
    output.next_token_top_logprobs_val = [values[top] for top in tops]
    output.next_token_top_logprobs_idx = [named[top] for top in tops]
