"""Reads a model's config as transformers does, where an engine's own classes read it otherwise."""

import math
from typing import Any

_LONGER = {
    "longrope": "give short_factor the values of long_factor",
    "dynamic": 'use the rope_type "default" with a larger rope_theta',
}


def windows(config: Any) -> list[int] | None:
    """How many keys each layer's queries see, or 0 for all. None if the model's class has no say.

    A checkpoint may carry a `sliding_window` that its class ignores, or reads in its own way.
    """
    if not hasattr(type(config), "sliding_window"):
        return None
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    return [(config.sliding_window or 0) * (kind == "sliding_attention") for kind in kinds]


def settle_rope(config: Any, length: int, asked: bool, option: str) -> int:
    """Restates the rotary embedding in the engines' terms. Returns the context length to serve.

    Two kinds change their frequencies once a sequence outgrows a limit, even for the keys that are
    cached by then. They are served up to that limit. `asked` is whether the user set `length`.
    """
    parameters = getattr(config, "rope_parameters", None) or {}
    by_layer_type = [rope for rope in parameters.values() if isinstance(rope, dict)]
    for rope in by_layer_type or [parameters]:
        kind, limit = rope.get("rope_type", ""), length
        if kind == "yarn":
            _restate_yarn(rope)
        elif kind == "longrope":
            _restate_longrope(rope)
            if rope["short_factor"] != rope["long_factor"]:
                limit = rope["original_max_position_embeddings"]
        elif kind == "dynamic" and "alpha" not in rope:
            # The engines would scale short sequences too.
            rope["factor"], limit = 1.0, config.max_position_embeddings
        if asked and length > limit:
            raise NotImplementedError(
                f'Serving on "tpu" does not support {option} {length} for this model: its "{kind}" '
                f"rotary embedding changes beyond {limit} tokens. Ask for at most {limit}, or "
                f"{_LONGER[kind]} in the model's config."
            )
        length = min(length, limit)
    return length


def _restate_yarn(rope: dict[str, Any]) -> None:
    """SGLang knows only `attn_factor`, which multiplies the usual scale."""
    if (scale := rope.get("attention_factor")) is not None:
        rope["attn_factor"] = scale / (1 + 0.1 * math.log(max(rope["factor"], 1)))
        rope.pop("mscale", None)


def _restate_longrope(rope: dict[str, Any]) -> None:
    """The engines read neither `attention_factor` nor `factor`."""
    scale, factor = rope.get("attention_factor"), rope.get("factor")
    if scale is None and factor is not None:
        scale = math.sqrt(1 + math.log(max(factor, 1), rope["original_max_position_embeddings"]))
    if scale is not None:
        rope["short_mscale"] = rope["long_mscale"] = scale


def cache_scales(model: Any, layer: int) -> dict[str, Any]:
    """The fields of `attention.Layer` that the model's checkpoint has."""
    found = model.tpu_cache_scales
    return {f"{name}_scale": found.get((layer, name[0])) or 1.0 for name in ("key", "value")}
