"""Checks requests in the front end, since whatever raises in the scheduler ends the server."""

import functools
import re
from collections.abc import Callable
from http import HTTPStatus
from typing import Any

import msgspec
from fastapi import HTTPException

from ..._serving import engines

_Original = Callable[..., Any]
MOST_LOGPROBS = 20
# The front end copies a request for each answer before it sends any.
_MOST_ANSWERS = 16384
# SGLang converts or checks these itself.
_CHECKED_ALREADY = ("input_ids", "kv_hints", "sampling_params", "session_params")
# They control features that are refused at start-up, and can raise in a scheduler without them.
REFUSED_CONTROLS = (
    "dump_expert_distribution_record",
    "release_memory_occupation",
    "resume_memory_occupation",
    "set_internal_state",
    "start_expert_distribution_record",
    "stop_expert_distribution_record",
)


class _BadRequest(HTTPException):
    def __init__(self, message: str) -> None:
        super().__init__(HTTPStatus.BAD_REQUEST, message)


def refuse_control(original: _Original, *_: Any, **__: Any) -> None:
    engines.refuse({original.__name__: True}, _BadRequest)


def normalize(original: _Original, request: Any) -> None:
    """The request may still be a batch. SGLang takes its two dictionaries on trust."""
    from sglang.srt.managers.io_struct import SessionParams

    if isinstance(request.sampling_params, list):
        request.sampling_params = [_sampling_params(each) for each in request.sampling_params]
    elif request.sampling_params is not None:
        request.sampling_params = _sampling_params(request.sampling_params)
    if request.session_params:
        request.session_params = _as_fields(request.session_params, SessionParams)
    original(request)


def validate(original: _Original, manager: Any, request: Any, tokens: Any) -> None:
    """The request is a single one, and `tokens` are its prompt."""
    from sglang.srt.managers import io_struct

    params, vocabulary = request.sampling_params, manager.model_config.vocab_size
    generates = isinstance(request, io_struct.GenerateReqInput)
    if generates and not manager.is_generation:
        raise ValueError("This model gives embeddings or scores, and makes no tokens.")
    options = ("input_embeds", "positional_embed_overrides", "token_indices_to_pool")
    used = {name: getattr(request, name, None) is not None for name in options}
    for name in ("return_pooled_hidden_states", "return_sampling_mask", "token_ids_logprob"):
        used[name] = bool(getattr(request, name, None))
    engines.refuse(used | {"beam_width": params.get("beam_width") is not None}, ValueError)
    sent = (
        io_struct.TokenizedGenerateReqInput if generates else io_struct.TokenizedEmbeddingReqInput
    )
    # The HTTP server admits a list in any field that can be one in a batch.
    for name, kind in _types_of(sent).items():
        if name not in _CHECKED_ALREADY and (value := getattr(request, name, None)) is not None:
            setattr(request, name, _converted(name, value, kind))
    original(manager, request, tokens)

    if not tokens and not (getattr(request, "session_params", None) or {}).get("id"):
        raise ValueError("The prompt is empty. Give it at least one token.")
    engines.check_tokens(tokens or (), vocabulary, "The prompt")
    if not generates:
        return
    # The scheduler would look for these logprobs even if the list is empty.
    request.token_ids_logprob = None
    engines.check_tokens(params.get("stop_token_ids") or (), vocabulary, "stop_token_ids")
    _check_range("The number of top logprobs", request.top_logprobs_num, 0, MOST_LOGPROBS)
    _check_range("logprob_start_len", request.logprob_start_len, -1, manager.context_len)


def send(original: _Original, manager: Any, message: Any) -> None:
    """A request's `n` copies share one object, and so get seed, seed + 1 and on, as in vLLM."""
    original(manager, message)
    params: Any = getattr(message, "sampling_params", None)
    if getattr(params, "sampling_seed", None) is not None:
        params.sampling_seed += 1


def _sampling_params(given: dict[str, Any]) -> dict[str, Any]:
    from sglang.srt.sampling.sampling_params import SamplingParams

    params = _as_fields(given, SamplingParams)
    if params.get("is_normalized"):
        raise ValueError("is_normalized is for SGLang's own use. Leave it out.")
    params["n"] = 1 if params.get("n") is None else params["n"]
    _check_range("n", params["n"], 1, _MOST_ANSWERS)
    _check_range("top_k", params.get("top_k"), -1, 2**31 - 1)
    patterns = params.get("stop_regex") or []
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        try:
            re.compile(pattern)
        except re.error as error:
            raise ValueError(f"stop_regex cannot be {pattern!r:.80}: {error}") from None
    return params


def _as_fields(given: dict[str, Any], struct: type) -> dict[str, Any]:
    types = _types_of(struct)
    if unknown := given.keys() - types.keys():
        raise ValueError(f"{struct.__name__} has no {', '.join(sorted(map(ascii, unknown)))}.")
    return {
        name: None if value is None else _converted(name, value, types[name])
        for name, value in given.items()
    }


@functools.cache
def _types_of(struct: type) -> dict[str, Any]:
    types = {field.name: field.type for field in msgspec.structs.fields(struct)}
    # Its declared type is narrower than what callers pass.
    return types | {"custom_params": dict} if "custom_params" in types else types


def _converted(name: str, value: Any, kind: Any) -> Any:
    """Encoding also finds integers beyond 64 bits, and text that is not Unicode."""
    try:
        plain = msgspec.to_builtins(value, str_keys=True, enc_hook=lambda array: array.tolist())
        return msgspec.msgpack.decode(msgspec.msgpack.encode(plain), type=kind, strict=False)
    except (AttributeError, OverflowError, TypeError, ValueError, msgspec.MsgspecError) as error:
        raise ValueError(f"{name} cannot be {value!a:.80}: {error}") from None


def _check_range(name: str, value: int | None, least: int, most: int) -> None:
    if value is not None and not least <= value <= most:
        raise ValueError(f"{name} must be from {least} to {most}, but it is {value}.")
