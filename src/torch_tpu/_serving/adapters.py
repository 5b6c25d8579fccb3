"""LoRA. The device has a few slots for adapters, which are filled from the host as they are needed.

Each token is multiplied by all the slots, and a mask keeps its own. So a batch may mix them freely,
and filling a slot changes no program.
"""

import collections
import dataclasses
import json
import math
import re
from collections.abc import Hashable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .batches import NO_ADAPTER
from .buckets import upload
from .tracing import TracedFunction
from .weights import is_a, is_parallel_linear

# The layers that an engine fuses, with what its loader calls each part.
_FUSED: dict[str, dict[str, Any]] = {
    "qkv_proj": {"q_proj": "q", "k_proj": "k", "v_proj": "v"},
    "gate_up_proj": {"gate_proj": 0, "up_proj": 1},
}
_UNSUPPORTED = ("alora_invocation_tokens", "alpha_pattern", "layer_replication", "use_dora")
# From the layer's number on, a checkpoint's names and an engine's agree.
_IN_A_LAYER = re.compile(r"(?:^|\.)(\d+\..+)")


class BadAdapter(ValueError):
    """It fails only the request that names it."""


class MissingAdapter(BadAdapter):
    pass


class _LowRank:
    """A layer's `quant_method`, which adds the adapters' product to that of the one before."""

    def __init__(self, layer: Any, owner: "Adapters") -> None:
        self.layer, self._owner, self._base = layer, owner, layer.quant_method
        # On this rank, the outputs of each part of a fused layer.
        self.widths = getattr(layer, "output_partition_sizes", [layer.output_size])
        inputs = getattr(layer, "input_size_per_partition", layer.input_size)
        self.shapes = (len(self.widths), owner.rank, inputs), (owner.rank, sum(self.widths))
        # Both are [slot, ...], and `down` has its parts and ranks as one dimension.
        self.down, self.up = (
            torch.zeros(owner.slots, math.prod(shape[:-1]), shape[-1], dtype=owner.dtype).to("tpu")
            for shape in self.shapes
        )

    def apply(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        low = F.linear(x, self.down.flatten(0, 1)).unflatten(
            1, (len(self.down), len(self.widths), -1)
        )
        low = torch.where(self._owner.mask[:, :, None, None], low, 0)
        ups = self.up.flatten(0, 1).split(self.widths, 1)
        parts = [part.flatten(1) @ up for part, up in zip(low.unbind(2), ups, strict=True)]
        product: Tensor = self._base.apply(layer, x, bias)
        return product + torch.cat(parts, 1)

    def blank(self) -> list[Tensor]:
        return [torch.zeros(shape, dtype=self._owner.dtype, device="cpu") for shape in self.shapes]


# On the host, and cut for this rank: `down` and `up` for the layers that it changes.
_Adapter = dict[_LowRank, list[Tensor]]


@dataclasses.dataclass(eq=False)
class Adapters:
    dtype: torch.dtype
    slots: int
    rank: int

    def __post_init__(self) -> None:
        self._layers: dict[str, _LowRank] = {}
        self._loaded: dict[Hashable, _Adapter] = {}
        # The slot of each adapter on the device, the one that has gone unused for longest first.
        self._placed = collections.OrderedDict[Hashable, int]()

    def attach(self, decoder: nn.Module, targets: Iterable[str] | None = None) -> None:
        """To the linear layers with the names in `targets`, or to all."""
        for path, layer in decoder.named_modules():
            name, inside = path.rpartition(".")[2], _IN_A_LAYER.search(path)
            is_target = targets is None or {name, *_FUSED.get(name, ())} & set(targets)
            if inside and is_target and is_parallel_linear(layer):
                self._layers[inside[1]] = layer.quant_method = _LowRank(layer, self)

    def choose(self, slots: Tensor) -> None:
        """For the forward that is being traced: each token's slot."""
        self.mask = slots[:, None] == torch.arange(
            self.slots, dtype=slots.dtype, device=slots.device
        )

    def names(self) -> set[Any]:
        return set(self._loaded)

    def load(self, name: Hashable, path: str) -> None:
        """Raises `BadAdapter`, with nothing changed, unless all of it can be applied."""
        config, tensors = _read(path)
        adapter: _Adapter = {}
        for module, (down, up) in _pairs(tensors).items():
            rank = len(down)
            if rank > self.rank:
                raise BadAdapter(f"The adapter's rank is {rank}, and --max-lora-rank {self.rank}.")
            scale = config["lora_alpha"] / (math.sqrt(rank) if config.get("use_rslora") else rank)
            self._add(adapter, module, down.to(self.dtype), (up.float() * scale).to(self.dtype))
        self.unload(name)
        self._loaded[name] = adapter

    def unload(self, name: Hashable) -> bool:
        self._placed.pop(name, None)
        return self._loaded.pop(name, None) is not None

    def place(self, names: list[Any]) -> list[int]:
        """The slots of a step's adapters, where None is none. Earlier steps are not affected."""
        needed = dict.fromkeys(name for name in names if name is not None)
        for name in sorted(needed, key=lambda name: name not in self._placed):
            if name not in self._placed:
                if len(self._placed) == self.slots:
                    self._placed.popitem(last=False)
                self._placed[name] = min(set(range(self.slots)) - set(self._placed.values()))
                self._fill(self._placed[name], self._loaded[name])
            self._placed.move_to_end(name)
        return [NO_ADAPTER if name is None else self._placed[name] for name in names]

    def warm_up(self) -> None:
        self._fill(0, {})

    def _fill(self, slot: int, adapter: _Adapter) -> None:
        is_slot = upload(np.arange(self.slots) == slot)
        for layer in self._layers.values():
            down, up = adapter.get(layer) or layer.blank()
            _put(is_slot, layer.down, layer.up, down.flatten(0, 1).to("tpu"), up.to("tpu"))

    def _add(self, adapter: _Adapter, module: str, down: Tensor, up: Tensor) -> None:
        target, part, shard = self._find(module)
        layer, rank = target.layer, len(down)
        shapes = (rank, layer.input_size), (_outputs(layer, part), rank)
        if (down.shape, up.shape) != shapes:
            raise BadAdapter(
                f"The adapter is for another model: {module} has the shapes {tuple(down.shape)} "
                f"and {tuple(up.shape)}, where this model needs {shapes[0]} and {shapes[1]}."
            )
        if not (down.isfinite().all() and up.isfinite().all()):
            raise BadAdapter(f"The adapter's {module} has numbers that are not finite.")
        downs, ups = adapter.setdefault(target, target.blank())
        rows = downs[slice(None) if part is None else part, :rank]
        rows.copy_(
            down.split(downs.shape[-1], 1)[layer.tp_rank * (downs.shape[-1] < down.shape[1])]
        )
        if is_a(layer, "RowParallelLinear"):
            ups[:rank] = up.T
            return
        # The layer's own loader knows which heads this rank has.
        columns: Any = nn.Parameter(ups[:rank].T, requires_grad=False)
        columns.output_dim = 0
        layer.weight_loader(columns, up, *([] if part is None else [shard]))

    def _find(self, module: str) -> tuple[_LowRank, int | None, Any]:
        """The layer, and the part's place and name in it if that is fused."""
        inside = _IN_A_LAYER.search(module)
        path = inside[1] if inside and "vision" not in module else ""
        if path in self._layers:
            return self._layers[path], None, None
        parent, _, name = path.rpartition(".")
        for fused, parts in _FUSED.items():
            if name in parts and f"{parent}.{fused}" in self._layers:
                return self._layers[f"{parent}.{fused}"], list(parts).index(name), parts[name]
        raise BadAdapter(
            f"The adapter changes {module}, which is not among the layers that can have one here: "
            "the decoder's linear layers, less any that --lora-target-modules leaves out."
        )


@TracedFunction
def _put(is_slot: Tensor, downs: Tensor, ups: Tensor, down: Tensor, up: Tensor) -> list[Tensor]:
    """The stacks are written whole, which keeps them in the form that the model's programs read."""
    is_slot = is_slot[:, None, None]
    return [old.copy_(torch.where(is_slot, new, old)) for old, new in ((downs, down), (ups, up))]


def _outputs(layer: Any, part: int | None) -> int:
    """As in a checkpoint, over all ranks."""
    if is_a(layer, "QKVParallelLinear"):
        heads = layer.total_num_heads, layer.total_num_kv_heads, layer.total_num_kv_heads
        sizes = [count * layer.head_size for count in heads]
    else:
        sizes = getattr(layer, "output_sizes", None) or [layer.output_size]
    return int(sum(sizes) if part is None else sizes[part])


def rank_of(path: str) -> int:
    return max(len(down) for down, _ in _pairs(_read(path)[1]).values())


def _read(path: str) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """PEFT's config and tensors, from a folder or by their name on the hub."""
    import huggingface_hub
    import safetensors.torch

    try:
        folder = Path(path).expanduser()
        if not folder.is_dir():
            folder = Path(huggingface_hub.snapshot_download(path, allow_patterns="adapter_*"))
        text = (folder / "adapter_config.json").read_bytes()
    except Exception:
        raise MissingAdapter(f"No adapter_config.json was found for {path!r}.") from None
    try:
        config = json.loads(text)
        config["lora_alpha"] = float(config["lora_alpha"])
        file = folder / "adapter_model.safetensors"
        if file.exists() or not file.with_suffix(".bin").exists():
            tensors = safetensors.torch.load_file(file)
        else:
            tensors = dict(torch.load(file.with_suffix(".bin"), "cpu", weights_only=True))
    except Exception as error:
        raise BadAdapter(f"The adapter in {path!r} cannot be read: {error!r:.300}") from None
    kind = config.get("peft_type", "LORA")
    if used := [name for name in _UNSUPPORTED if config.get(name)] + [kind] * (kind != "LORA"):
        raise BadAdapter(f'Serving on "tpu" does not support adapters with {used[0]}.')
    return config, tensors


def _pairs(tensors: Mapping[str, Tensor]) -> dict[str, tuple[Tensor, Tensor]]:
    pairs = {}
    for name in tensors:
        module = re.sub(r"\.lora_[AB]\.weight$", "", str(name))
        pair: Any = tuple(tensors.get(f"{module}.lora_{letter}.weight") for letter in "AB")
        if not all(isinstance(x, Tensor) and x.dim() == 2 and x.numel() for x in pair):
            raise BadAdapter(f"The adapter has {name}, which is not half of a low-rank pair.")
        pairs[module] = pair
    if not pairs:
        raise BadAdapter("The adapter has no weights.")
    return pairs
