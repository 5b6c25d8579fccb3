"""The worker's copy of each request, kept up to date from the scheduler's messages."""

import dataclasses
import random
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..._serving import sampling
from ..._serving.attention import Chunk
from ..._serving.sampling import Edit, Logprobs, Sampling


@dataclasses.dataclass
class Request:
    # The prompt's, and then those made so far.
    tokens: list[int]
    prompt_length: int
    params: Any
    seed: int
    pages: list[int]
    computed: int
    # The prompt's logprobs so far, while there are more to come.
    scores: list[Logprobs] | None

    def chunk(self, count: int) -> Chunk:
        return Chunk(self.tokens[self.computed : self.computed + count], self.computed, self.pages)

    def sampling(self) -> Sampling:
        params = self.params
        return Sampling(
            temperature=params.temperature,
            top_k=max(params.top_k, 0),
            top_p=params.top_p,
            min_p=params.min_p,
            seed=self.seed,
            position=len(self.tokens),
            edits=list(self._edits()),
            logprobs=params.logprobs is not None,
        )

    def _edits(self) -> Iterator[Edit]:
        """In the order of vLLM's own sampler."""
        params, made = self.params, self.tokens[self.prompt_length :]
        if params.logit_bias:
            yield Edit(list(params.logit_bias), list(params.logit_bias.values()))
        banned = [
            last
            for *lead, last in params.bad_words_token_ids or ()
            if not lead or made[-len(lead) :] == lead
        ]
        if banned:
            yield sampling.ban(banned, gives_way=False)
        if len(made) < params.min_tokens:
            yield sampling.ban(list(params.all_stop_token_ids))
        if params.repetition_penalty != 1:
            yield sampling.repetition_penalty(self.tokens, params.repetition_penalty)
        if made and (params.frequency_penalty or params.presence_penalty):
            yield sampling.count_penalty(made, params.frequency_penalty, params.presence_penalty)

    def allowed(self, vocabulary: int, by_grammar: Any) -> Any:
        """The bits of the tokens that may come next, or None for all."""
        if not self.params.allowed_token_ids:
            return by_grammar
        flags = np.zeros(vocabulary, bool)
        flags[self.params.allowed_token_ids] = True
        if by_grammar is not None:
            flags &= sampling.unpacked(by_grammar, vocabulary)
        return sampling.packed(flags)


class Requests(dict[str, Request]):
    def __init__(self, seed: int) -> None:
        super().__init__()
        # Every rank draws the same seeds, and so the same tokens.
        self._seeds = random.Random(seed)

    def follow(self, step: Any) -> None:
        for name in step.finished_req_ids:
            self.pop(name, None)
        for new in step.scheduled_new_reqs:
            params, earlier = new.sampling_params, self.get(new.req_id)
            seed = self._seeds.getrandbits(64) if params.seed is None else params.seed
            request = self[new.req_id] = Request(
                tokens=list(new.prefill_token_ids or new.prompt_token_ids),
                prompt_length=len(new.prompt_token_ids),
                params=params,
                seed=seed,
                pages=list(new.block_ids[0]),
                computed=new.num_computed_tokens,
                scores=None if params.prompt_logprobs is None else [],
            )
            # It was preempted, and has come back as a new one.
            if earlier is not None:
                request.seed, request.scores = earlier.seed, earlier.scores
        known = step.scheduled_cached_reqs
        for name, pages, computed in zip(
            known.req_ids, known.new_block_ids, known.num_computed_tokens, strict=True
        ):
            request = self[name]
            request.computed = computed
            if name in known.resumed_req_ids:
                request.pages = []
            if pages is not None:
                request.pages += pages[0]
