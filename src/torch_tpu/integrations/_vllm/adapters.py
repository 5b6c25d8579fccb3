"""Loads an adapter before its request is admitted, since a failure in a step ends the engine."""

import asyncio
from http import HTTPStatus
from typing import Any

from vllm.entrypoints.openai.models.serving import OpenAIServingModels
from vllm.exceptions import LoRAAdapterNotFoundError, VLLMValidationError
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.llm_engine import LLMEngine

from ..._patches.patch import wrap

_REFUSED = "Loading the adapter failed:"
# Where `add_request` has its `lora_request`, after the engine itself.
_PLACE = 4
_POLL_SECONDS = 0.05


def install() -> None:
    wrap(LLMEngine, "add_lora", _add)
    wrap(LLMEngine, "add_request", _add_request)
    wrap(AsyncLLM, "add_lora", _add_async)
    wrap(AsyncLLM, "add_request", _add_request_async)
    wrap(AsyncLLM, "remove_lora", _remove_async)
    wrap(OpenAIServingModels, "load_lora_adapter", _load_route)
    wrap(OpenAIServingModels, "unload_lora_adapter", _unload_route)


def _ask(engine: Any, adapter: Any) -> Any:
    arguments = adapter.lora_int_id, adapter.lora_path, adapter.load_inplace
    return engine.collective_rpc("tpu_load_adapter", args=arguments)


def _check(adapter: Any, answers: list[Any]) -> bool:
    for is_missing, reason in filter(None, answers):
        if is_missing:
            raise LoRAAdapterNotFoundError(adapter.lora_name, adapter.lora_path)
        raise VLLMValidationError(f"{_REFUSED} {reason}")
    return True


def _adapter_of(args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """A request that has been through the input processor carries its own."""
    given = args[_PLACE] if len(args) > _PLACE else options.get("lora_request")
    prompt = args[1] if len(args) > 1 else options.get("prompt")
    return given or getattr(prompt, "lora_request", None)


def _add(_: Any, engine: Any, lora_request: Any) -> bool:
    return _check(lora_request, _ask(engine, lora_request))


def _add_request(original: Any, engine: Any, *args: Any, **options: Any) -> Any:
    if adapter := _adapter_of(args, options):
        engine.add_lora(adapter)
    return original(engine, *args, **options)


def _loaded(engine: Any) -> set[int]:
    """Asking the workers would hold up a step for each request."""
    numbers: set[int] = vars(engine).setdefault("_tpu_adapters", set())
    return numbers


async def _add_async(_: Any, engine: Any, lora_request: Any) -> bool:
    _check(lora_request, await _ask(engine, lora_request))
    _loaded(engine).add(lora_request.lora_int_id)
    return True


async def _add_request_async(original: Any, engine: Any, *args: Any, **options: Any) -> Any:
    if (adapter := _adapter_of(args, options)) and adapter.lora_int_id not in _loaded(engine):
        await engine.add_lora(adapter)
    return await original(engine, *args, **options)


async def _remove_async(original: Any, engine: Any, lora_id: int) -> Any:
    """Waits for the requests that have it."""
    _loaded(engine).discard(lora_id)
    states = engine.output_processor.request_states
    while any(getattr(x.lora_request, "lora_int_id", 0) == lora_id for x in states.values()):
        await asyncio.sleep(_POLL_SECONDS)
    _loaded(engine).discard(lora_id)
    return await original(engine, lora_id)


async def _load_route(original: Any, *args: Any, **options: Any) -> Any:
    """vLLM takes any failure but a missing folder for the server's fault."""
    answer = await original(*args, **options)
    if (error := getattr(answer, "error", None)) and error.message.startswith(_REFUSED):
        error.code, error.type = HTTPStatus.BAD_REQUEST.value, "BadRequestError"
    return answer


async def _unload_route(original: Any, models: Any, request: Any) -> Any:
    """vLLM only forgets the name, since its own workers drop adapters as they see fit."""
    adapter = models.lora_requests.get(request.lora_name)
    answer = await original(models, request)
    if adapter and isinstance(answer, str):
        await models.engine_client.remove_lora(adapter.lora_int_id)
    return answer
