"""Turns the scheduler's steps into the serving core's, and their results back."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from vllm.v1.outputs import (
    AsyncModelRunnerOutput,
    DraftTokenIds,
    LogprobsLists,
    LogprobsTensors,
    ModelRunnerOutput,
)

from ..._serving.adapters import Adapters
from ..._serving.batches import NO_ADAPTER, Chunk, Image
from ..._serving.generation import Generator
from ..._serving.pooling import Pooler, Wish
from ..._serving.runner import Step
from ..._serving.sampling import Choice, Logprobs
from ..._serving.speculation import Drafter, accepted
from .requests import Request, Requests


class Later(AsyncModelRunnerOutput):
    """vLLM may wait for it on another thread, and does so on only one rank."""

    def __init__(self, wait: Callable[[], Any]) -> None:
        self._wait = wait

    def get_output(self) -> Any:
        return self._wait()


def _no_output(names: list[str]) -> Any:
    return ModelRunnerOutput(names, {name: i for i, name in enumerate(names)}, [[] for _ in names])


@dataclasses.dataclass
class Inputs:
    """Keeps what a step's requests need on the device, and makes their chunks."""

    requests: Requests
    adapters: Adapters | None
    encode: Callable[[Tensor], Tensor]
    # By the hash of each image. The scheduler says how long they are kept.
    embeddings: dict[str, Tensor] = dataclasses.field(default_factory=dict)

    def chunks(self, step: Any) -> list[Chunk]:
        self.requests.follow(step)
        for identifier in step.free_encoder_mm_hashes:
            self.embeddings.pop(identifier, None)
        for name, numbers in step.scheduled_encoder_inputs.items():
            for image in (self.requests[name].images[number] for number in numbers):
                self.embeddings[image.identifier] = self.encode(image.data["pixel_values"].data)
        counts, drafts = step.num_scheduled_tokens, step.scheduled_spec_decode_tokens
        requests = [self.requests[name] for name in counts]
        return [
            self._chunk(request, counts[name], drafts.get(name, []), slot)
            for name, request, slot in zip(counts, requests, self._slots(requests), strict=True)
        ]

    def _slots(self, requests: list[Request]) -> list[int]:
        if self.adapters is None:
            return [NO_ADAPTER] * len(requests)
        wanted = [request.adapter for request in requests]
        for adapter in filter(None, wanted):
            # It was removed while the request waited.
            if adapter.lora_int_id not in self.adapters.names():
                self.adapters.load(adapter.lora_int_id, adapter.lora_path)
        return self.adapters.place([adapter and adapter.lora_int_id for adapter in wanted])

    def _chunk(self, request: Request, count: int, drafts: list[int], slot: int) -> Chunk:
        start, end = request.computed, request.computed + count
        images = [
            Image(place.offset, self.embeddings[image.identifier])
            for image in request.images
            if (place := image.mm_position).offset < end and place.offset + place.length > start
        ]
        return Chunk(request.tokens[start:end] + drafts, start, request.pages, slot, images)


@dataclasses.dataclass
class PoolingSteps:
    inputs: Inputs
    pooler: Pooler

    def execute(self, step: Any) -> Any:
        names, chunks, wishes = list(step.num_scheduled_tokens), self.inputs.chunks(step), []
        output = _no_output(names)
        if not names:
            return output
        for i, request in enumerate(map(self.inputs.requests.__getitem__, names)):
            params, extras = request.params, request.params.extra_kwargs or {}
            chunks[i] = chunks[i]._replace(second_text=extras.get("compressed_token_type_ids"))
            ends = request.computed + len(chunks[i].tokens) == request.prompt_length
            wishes.append(Wish(bool(params.use_activation), params.dimensions) if ends else None)
        vectors = self.pooler.pool(chunks, wishes)
        return Later(lambda: dataclasses.replace(output, pooler_output=vectors()))


class _Answer(NamedTuple):
    """A request that gets tokens in this step, from a row for its last token and each draft."""

    name: str
    request: Request
    row: int
    drafts: list[int]

    def tokens(self, choice: Choice) -> list[int]:
        return accepted(self.drafts, choice.chosen[self.row : self.row + 1 + len(self.drafts)])


class GeneratingSteps:
    """A step is launched before the tokens of the one before it are read."""

    def __init__(
        self, inputs: Inputs, generator: Generator, drafter: Drafter | None, vocabulary: int
    ) -> None:
        self._inputs, self._generator = inputs, generator
        self._drafter, self._vocabulary = drafter, vocabulary
        self._unread: tuple[Choice, list[_Answer]] | None = None
        self._answered: list[_Answer] = []

    def execute(self, step: Any) -> Any:
        """Starts the forward. The scheduler then works out its grammars while that runs."""
        # A resumed request's tokens are counted, so they have to be final.
        if step.scheduled_cached_reqs.resumed_req_ids or not step.num_scheduled_tokens:
            self._read_last_step()
        chunks = self._inputs.chunks(step)
        if not chunks:
            return _no_output([])
        answers, sampled, end = [], list[int](), 0
        spare = self._generator.most_rows - len(chunks)
        for name, chunk in zip(step.num_scheduled_tokens, chunks, strict=True):
            request, end = self._inputs.requests[name], end + len(chunk.tokens)
            drafts = step.scheduled_spec_decode_tokens.get(name, [])
            if chunk.start + len(chunk.tokens) >= len(request.tokens):
                answers.append(_Answer(name, request, len(sampled), checked := drafts[:spare]))
                spare -= len(checked)
                sampled += range(end - len(drafts) - 1, end - len(drafts) + len(checked))
        self._under_way = step, self._generator.forward(chunks, sampled), answers
        return None

    def sample(self, grammars: Any) -> Any:
        step, states, answers = self._under_way
        del self._under_way
        if any(answer.request.looks_back for answer in answers):
            self._read_last_step()
        masks, samplings = _masks_of(grammars, step), []
        for name, request, _, drafts in answers:
            for known in range(len(drafts) + 1):
                samplings.append(request.sampling(drafts[:known]))
                by_grammar = masks[name][known] if name in masks else None
                samplings[-1].allowed = request.allowed(self._vocabulary, by_grammar)
        choice = self._generator.sample(states, samplings) if samplings else None
        output, first = _no_output(list(step.num_scheduled_tokens)), 0
        for name, count in step.num_scheduled_tokens.items():
            if scores := self._score_prompt(self._inputs.requests[name], states, first, count):
                output.prompt_logprobs_dict[name] = scores
            first += count
        self._read_last_step()
        self._answered = answers
        if choice is None:
            return output
        self._unread = choice, answers
        for answer in answers:
            answer.request.tokens.append(~answer.row)
        # With drafts, the next step depends on how many tokens this one gives.
        if self._drafter:
            self._read_last_step()
        return Later(functools.partial(_filled, output, choice, answers))

    def drafts(self, length: int) -> Any:
        assert self._drafter is not None
        requests = {answer.name: answer.request.tokens for answer in self._answered}
        drafts = [
            self._drafter(known)[: max(length - len(known), 0)] for known in requests.values()
        ]
        return DraftTokenIds(list(requests), drafts)

    def _read_last_step(self) -> None:
        if self._unread:
            (choice, answers), self._unread = self._unread, None
            for answer in answers:
                answer.request.tokens[-1:] = answer.tokens(choice)

    def _score_prompt(self, request: Request, states: Step, first: int, count: int) -> Any:
        """The logprobs of the whole prompt, in the step that ends it."""
        if request.scores is None:
            return None
        # After a preemption, some are known already.
        done = max(sum(len(part.ranks) for part in request.scores), request.computed)
        end = request.computed + count
        if targets := request.tokens[done + 1 : min(end + 1, request.prompt_length)]:
            first += done - request.computed
            request.scores.append(self._generator.score(states, first, targets))
        if end < request.prompt_length:
            return None
        parts, request.scores = request.scores, None
        asked = request.params.prompt_logprobs
        width = 1 + (self._vocabulary if asked == -1 else asked)
        if not parts:
            return LogprobsTensors.empty_cpu(0, width)
        tokens, values, ranks = Logprobs.joined(parts)
        arrays = tokens[:, :width].copy(), values[:, :width].copy(), ranks
        return LogprobsTensors(*map(torch.from_numpy, arrays))


def _masks_of(grammars: Any, step: Any) -> dict[str, Any]:
    """By request: a mask for its next token, and one for the token after each draft."""
    if grammars is None:
        return {}
    names, drafts = grammars.structured_output_request_ids, step.scheduled_spec_decode_tokens
    ends = np.cumsum([1 + len(drafts.get(name, ())) for name in names])
    return dict(zip(names, np.split(grammars.grammar_bitmask, ends), strict=False))


def _filled(output: Any, choice: Choice, answers: list[_Answer]) -> Any:
    # vLLM reads as many logprobs from each request's first row as that has tokens.
    first_rows = [0] * len(output.req_ids)
    for answer in answers:
        place = output.req_id_to_index[answer.name]
        output.sampled_token_ids[place], first_rows[place] = answer.tokens(choice), answer.row
    if choice.logprobs is not None:
        output.logprobs = LogprobsLists(*choice.logprobs, first_rows)
    return output
