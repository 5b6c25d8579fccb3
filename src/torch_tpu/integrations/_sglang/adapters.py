"""Stands in for SGLang's manager of LoRA adapters."""

from typing import Any

from sglang.srt.managers.io_struct import LoRAUpdateOutput
from sglang.srt.runtime_context import get_lora

from ..._serving import adapters
from ..._serving.adapters import Adapters, BadAdapter


class Manager:
    # SGLang's metrics would look into it.
    memory_pool = None

    def __init__(self, runner: Any) -> None:
        settings, self._references = get_lora(), dict[str, Any]()
        rank = settings.max_lora_rank or max(
            adapters.rank_of(reference.lora_path) for reference in settings.lora_paths
        )
        self.adapters = Adapters(runner.dtype, settings.max_loras_per_batch, rank)
        targets = settings.lora_target_modules
        self.adapters.attach(runner.model, None if not targets or "all" in targets else targets)
        for reference in settings.lora_paths:
            self._load(reference)

    def validate_lora_batch(self, names: set[str | None]) -> bool:
        return len(names - {None}) <= self.adapters.slots

    def load_lora_adapter(self, reference: Any) -> Any:
        try:
            self._load(reference)
        except BadAdapter as error:
            return self._outcome(str(error))
        return self._outcome()

    def load_lora_adapter_from_tensors(self, *_: Any, **__: Any) -> Any:
        return self._outcome('On "tpu", an adapter has to be loaded from a folder.')

    def unload_lora_adapter(self, reference: Any) -> Any:
        self._references.pop(reference.lora_id, None)
        was_loaded = self.adapters.unload(reference.lora_id)
        return self._outcome("" if was_loaded else f"{reference.lora_name} is not loaded.")

    def _load(self, reference: Any) -> None:
        if any(other.lora_name == reference.lora_name for other in self._references.values()):
            raise BadAdapter(f"The adapter {reference.lora_name} is already loaded.")
        self.adapters.load(reference.lora_id, reference.lora_path)
        self._references[reference.lora_id] = reference

    def _outcome(self, failure: str = "") -> Any:
        loaded = {each.lora_name: each.lora_path for each in self._references.values()}
        return LoRAUpdateOutput(success=not failure, error_message=failure, loaded_adapters=loaded)
