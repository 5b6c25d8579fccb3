"""How SGLang's requests want their next tokens chosen."""

import random
from collections.abc import Iterator, Sequence
from http import HTTPStatus
from typing import Any

import torch
from sglang.srt.managers.schedule_batch import FINISH_ABORT

from ..._serving import sampling
from ..._serving.sampling import Edit, Sampling


def looks_back(request: Any) -> bool:
    """Whether the host needs the last token to say how the next is chosen."""
    params = request.sampling_params
    penalties = params.frequency_penalty, params.presence_penalty, params.repetition_penalty - 1
    return any(penalties) or request.grammar is not None


def sampling_of(
    request: Any, position: int, drafts: list[int], seeds: random.Random, vocabulary: int
) -> Sampling:
    """Of the token at `position`, which follows the known ones and `drafts`."""
    params = request.sampling_params
    made = [*request.output_ids, *drafts] if looks_back(request) else []
    return Sampling(
        # SGLang's form of greedy.
        temperature=0.0 if params.top_k == 1 else params.temperature,
        top_k=0 if params.top_k == 1 else params.top_k,
        top_p=params.top_p,
        min_p=params.min_p,
        seed=seeds.getrandbits(64) if params.sampling_seed is None else params.sampling_seed,
        position=position,
        edits=list(_edits(request, made, position - len(request.origin_input_ids))),
        allowed=_allowed(request, vocabulary),
        logprobs=request.return_logprob,
    )


def _edits(request: Any, made: Sequence[int], count: int) -> Iterator[Edit]:
    """In the order of SGLang's own sampler, whose penalties do not count the prompt."""
    params = request.sampling_params
    if made and (params.frequency_penalty or params.presence_penalty):
        yield sampling.count_penalty(made, params.frequency_penalty, params.presence_penalty)
    if made and params.repetition_penalty != 1:
        yield sampling.repetition_penalty(made, params.repetition_penalty)
    if count < params.min_new_tokens:
        stops = {*(params.stop_token_ids or ()), *(request.eos_token_ids or ())}
        if tokenizer := request.tokenizer:
            stops |= {tokenizer.eos_token_id, *(tokenizer.additional_stop_token_ids or ())}
        yield sampling.ban([token for token in stops if token is not None])
    if params.logit_bias:
        biases = {int(token): bias for token, bias in params.logit_bias.items()}
        yield Edit(list(biases), list(biases.values()))


def _allowed(request: Any, vocabulary: int) -> Any:
    grammar = request.grammar
    if grammar is None or grammar.finished or grammar.is_terminated():
        return None
    mask = grammar.allocate_vocab_mask(vocab_size=vocabulary, batch_size=1, device="cpu")
    if mask is None:
        return None
    try:
        grammar.fill_vocab_mask(mask, 0)
    except Exception as error:
        # The grammar is the request's own, so its failure ends nothing else.
        message = f"The request's grammar failed: {error}"
        request.to_finish = FINISH_ABORT(message, HTTPStatus.BAD_REQUEST, "BadRequestError")
        return None
    # xgrammar's and llguidance's bits are the sampler's, and unpacking them would slow each step.
    if mask.dtype == torch.int32:
        return mask[0].numpy().copy()
    logits = torch.zeros(1, vocabulary)
    grammar.apply_vocab_mask(logits, mask)
    return sampling.packed(logits[0].numpy() == 0)
