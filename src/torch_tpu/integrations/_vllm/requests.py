"""The worker's copy of each request, kept up to date from the scheduler's messages."""

import dataclasses
import random
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..._serving import sampling
from ..._serving.sampling import Edit, Logprobs, Sampling


@dataclasses.dataclass
class Request:
    # The prompt's, and then those made so far. The last may be `~row`, as in a `Chunk`.
    tokens: list[int]
    prompt_length: int
    # For sampling, or for pooling.
    params: Any
    seed: int
    # By group of layers.
    pages: list[list[int]]
    computed: int
    # The prompt's logprobs so far, while there are more to come.
    scores: list[Logprobs] | None
    adapter: Any
    images: list[Any]

    @property
    def looks_back(self) -> bool:
        """Whether the host needs the last token to say how the next is chosen."""
        params = self.params
        penalties = params.frequency_penalty, params.presence_penalty, params.repetition_penalty - 1
        return bool(any(penalties) or params.bad_words_token_ids)

    def sampling(self, drafts: list[int]) -> Sampling:
        """Of the token after the known ones and `drafts`."""
        params, position = self.params, len(self.tokens) + len(drafts)
        return Sampling(
            temperature=params.temperature,
            top_k=max(params.top_k, 0),
            top_p=params.top_p,
            min_p=params.min_p,
            seed=self.seed,
            position=position,
            edits=list(self._edits(self.tokens + drafts if self.looks_back else [], position)),
            logprobs=params.logprobs is not None,
        )

    def _edits(self, tokens: list[int], position: int) -> Iterator[Edit]:
        """In the order of vLLM's own sampler."""
        params, made = self.params, tokens[self.prompt_length :]
        if params.logit_bias:
            yield Edit(list(params.logit_bias), list(params.logit_bias.values()))
        banned = [
            last
            for *lead, last in params.bad_words_token_ids or ()
            if not lead or made[-len(lead) :] == lead
        ]
        if banned:
            yield sampling.ban(banned, gives_way=False)
        if position - self.prompt_length < params.min_tokens:
            yield sampling.ban(list(params.all_stop_token_ids))
        if params.repetition_penalty != 1:
            yield sampling.repetition_penalty(tokens, params.repetition_penalty)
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
            params, earlier = new.sampling_params or new.pooling_params, self.get(new.req_id)
            seed = getattr(params, "seed", None)
            request = self[new.req_id] = Request(
                tokens=list(new.prefill_token_ids or new.prompt_token_ids),
                prompt_length=len(new.prompt_token_ids),
                params=params,
                seed=self._seeds.getrandbits(64) if seed is None else seed,
                pages=list(map(list, new.block_ids)),
                computed=new.num_computed_tokens,
                scores=None if getattr(params, "prompt_logprobs", None) is None else [],
                adapter=new.lora_request,
                images=new.mm_features,
            )
            # It was preempted, and has come back as a new one.
            if earlier is not None:
                request.seed, request.scores = earlier.seed, earlier.scores
        known = step.scheduled_cached_reqs
        columns = known.req_ids, known.new_block_ids, known.num_computed_tokens
        for name, pages, computed, made in zip(*columns, known.num_output_tokens, strict=True):
            request = self[name]
            request.computed = computed
            if name in known.resumed_req_ids:
                request.pages = [[] for _ in request.pages]
                # The scheduler may have dropped a token that was under way at the preemption.
                del request.tokens[request.prompt_length + made :]
            for own, more in zip(request.pages, pages or (), strict=False):
                own += more
