"""SGLang's worker: one rank's model and cache."""

import itertools
import logging
import random
from collections.abc import Iterator, Sequence
from http import HTTPStatus
from typing import Any

import numpy as np
import torch
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.layers.sampler import SGLANG_RETURN_ORIGINAL_LOGPROB
from sglang.srt.managers.schedule_batch import FINISH_ABORT
from sglang.srt.managers.tp_worker import TpModelWorker
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.runtime_context import get_schedule

from ..._serving import sampling
from ..._serving.attention import Chunk
from ..._serving.engines import refuse
from ..._serving.runner import Limits, Pass, Runner
from ..._serving.sampling import Edit, Sampler, Sampling
from .model import Model
from .requests import MOST_LOGPROBS

_logger = logging.getLogger(__name__)


def limits_of(model_config: Any, requests: int) -> Limits:
    chunk = get_schedule().chunked_prefill_size
    tokens = chunk if chunk and chunk > 0 else model_config.context_len
    return Limits(max(tokens, requests), requests, model_config.context_len)


class TpuWorker(TpModelWorker):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # The scheduler makes its tensors on this device.
        self.device = "cpu"
        # Every rank draws the same seeds, and so the same tokens.
        self._seeds = random.Random(self.random_seed)

    def _init_model_config(self) -> None:
        super()._init_model_config()
        refuse(_features_of(self.model_config))

    def init_cuda_graphs(self, capture_decode_cuda_graph: bool = True) -> None:
        stock = self.model_runner
        stock.decode_cuda_graph_runner = stock.prefill_cuda_graph_runner = None
        pool = stock.token_to_kv_pool
        self._runner = Runner(
            Model(stock.model, self.model_config),
            pool.shape,
            pool.pages,
            limits_of(self.model_config, stock.max_running_requests),
            Sampler(
                MOST_LOGPROBS,
                renormalizes=False,
                processed_logprobs=True,
                tempered_logprobs=not SGLANG_RETURN_ORIGINAL_LOGPROB,
            ),
        )
        self._runner.warm_up(_logger.info)

    def forward_batch_generation(self, batch: Any, **_: Any) -> Any:
        counts = [1] * len(batch.reqs) if batch.forward_mode.is_decode() else batch.extend_lens
        ends = list(itertools.accumulate(counts))
        passes = self._runner.forward(list(self._chunks(batch, counts, ends)))
        samplings = [self._sampling(request) for request in batch.reqs]
        tokens, logprobs = self._runner.sample(passes, [end - 1 for end in ends], samplings)
        output = LogitsProcessorOutput(next_token_logits=None)
        if batch.return_logprob and logprobs is not None:
            named, values = torch.from_numpy(logprobs.tokens), torch.from_numpy(logprobs.values)
            tops = [slice(1, 1 + request.logprob.top_logprobs_num) for request in batch.reqs]
            output.next_token_logprobs = values[:, 0]
            output.next_token_top_logprobs_val = [values[i, top] for i, top in enumerate(tops)]
            output.next_token_top_logprobs_idx = [named[i, top] for i, top in enumerate(tops)]
            if not batch.forward_mode.is_decode():
                self._score_prompts(batch, passes, ends, output)
        return GenerationBatchResult(logits_output=output, next_token_ids=torch.tensor(tokens))

    def _chunks(self, batch: Any, counts: Sequence[int], ends: Sequence[int]) -> Iterator[Chunk]:
        tokens, size = batch.input_ids.numpy(), self.model_runner.page_size
        slots = batch.req_to_token_pool.req_to_token.numpy()
        rows, lengths = batch.req_pool_indices.tolist(), batch.seq_lens.tolist()
        for row, length, count, end in zip(rows, lengths, counts, ends, strict=True):
            yield Chunk(tokens[end - count : end], length - count, slots[row, :length:size] // size)

    def _sampling(self, request: Any) -> Sampling:
        params = request.sampling_params
        seed = params.sampling_seed
        return Sampling(
            # SGLang's form of greedy.
            temperature=0.0 if params.top_k == 1 else params.temperature,
            top_k=0 if params.top_k == 1 else params.top_k,
            top_p=params.top_p,
            min_p=params.min_p,
            seed=self._seeds.getrandbits(64) if seed is None else seed,
            position=request.seqlen,
            edits=list(_edits(request)),
            allowed=_allowed(request, self.model_config.vocab_size),
            logprobs=request.return_logprob,
        )

    def _score_prompts(
        self, batch: Any, passes: Sequence[Pass], ends: Sequence[int], output: Any
    ) -> None:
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
                named, values, _ = self._runner.score(passes, end - len(tokens), tokens)
            top = slice(1, 1 + request.logprob.top_logprobs_num)
            own += values[:, 0].tolist()
            output.input_top_logprobs_val.append(values[:, top].tolist())
            output.input_top_logprobs_idx.append(named[:, top].tolist())
        output.input_token_logprobs = torch.tensor(own)


def _edits(request: Any) -> Iterator[Edit]:
    """In the order of SGLang's own sampler, whose penalties do not count the prompt."""
    params, made = request.sampling_params, request.output_ids
    if made and (params.frequency_penalty or params.presence_penalty):
        yield sampling.count_penalty(made, params.frequency_penalty, params.presence_penalty)
    if made and params.repetition_penalty != 1:
        yield sampling.repetition_penalty(made, params.repetition_penalty)
    if len(made) < params.min_new_tokens:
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


def _features_of(config: Any) -> dict[str, object]:
    text = config.hf_text_config
    experts = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
    kinds = set(getattr(text, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    return {
        f"quantization ({config.quantization})": config.quantization,
        "pooling and embedding models": not config.is_generation,
        "multimodal models": config.is_multimodal,
        "encoder-decoder models": config.is_encoder_decoder,
        "mixture-of-experts models": any(getattr(text, name, None) for name in experts),
        "latent attention (MLA)": config.attention_arch.name == "MLA",
        "chunked local attention": config.attention_chunk_size,
        f"layers of the types {sorted(kinds)}": kinds,
    }
