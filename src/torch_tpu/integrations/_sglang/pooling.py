"""SGLang's embedding, reranking and classification models, taken apart before they pool."""

import functools
import json
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from sglang.srt.layers.pooler import CrossEncodingPooler, Pooler
from torch import Tensor
from transformers.utils import cached_file

from ..._serving.engines import refuse
from ..._serving.pooling import Head, Pooling
from .model import Body

_TRUNKS = ("model", "bert", "roberta")
_KNOWN_PARTS = {
    *_TRUNKS,
    *("embeddings", "encoder", "pooler", "score", "classifier", "lm_head", "logits_processor"),
}
# By both generations of sentence-transformers' names.
_POOLINGS = {
    "cls": Pooling.CLS,
    "cls_token": Pooling.CLS,
    "mean": Pooling.MEAN,
    "mean_tokens": Pooling.MEAN,
    "lasttoken": Pooling.LAST,
}


class PoolingModel(Body):
    def __init__(self, module: Any, config: Any) -> None:
        super().__init__(module, config)
        pooler, parts = getattr(module, "pooler", None), dict(module.named_children())
        is_known = type(pooler) in (Pooler, CrossEncodingPooler) and parts.keys() <= _KNOWN_PARTS
        refuse({f"the pooler of {type(module).__name__}": not is_known})
        self._trunk = next((parts[name] for name in _TRUNKS if name in parts), module)
        self._options = {} if "model" in parts else {"get_embedding": True}
        if "roberta" in parts:
            embeddings = self._trunk.embeddings
            embeddings.forward = functools.partial(_roberta_embeddings, embeddings)
        # SGLang gives a reranker's only score as a number.
        self.squeezes = isinstance(pooler, CrossEncodingPooler)
        self.head = _scoring_head(pooler) if self.squeezes else _head(module, config)
        module.pooler.forward = lambda states, _batch: states

    def _forward(self, *inputs: Any) -> Tensor:
        states: Tensor = self._trunk.forward(*inputs, **self._options)
        return states


def _roberta_embeddings(
    layer: Any, input_ids: Tensor, position_ids: Tensor, forward_batch: Any, **_: Any
) -> Any:
    """SGLang's own read the lengths."""
    words = layer.word_embeddings(input_ids) + layer.token_type_embeddings(
        forward_batch.token_type_ids
    )
    return layer.LayerNorm(words + layer.position_embeddings(position_ids + layer.padding_idx + 1))


def _scoring_head(pooler: Any) -> Head:
    """Both kinds of layer take one text's states, and read the first token's."""

    def projection(vectors: Tensor) -> Any:
        text = vectors[None].to(next(pooler.classifier.parameters()).dtype)
        return pooler.classifier(text if pooler.pooler is None else pooler.pooler(text, None))

    return Head(Pooling.CLS, projection, pooler.default_activation_function)


def _head(module: Any, config: Any) -> Head:
    pooling = Pooling[module.pooler.pooling_type.name]
    if score := getattr(module, "score", None):
        return Head(pooling, lambda vectors: score(vectors.to(score.weight.dtype)), torch.clone)
    activation: Any = F.normalize if module.pooler.normalize else torch.clone
    return Head(_stated_pooling(config) or pooling, torch.clone, activation)


def _stated_pooling(config: Any) -> Pooling | None:
    """As sentence-transformers saved it. SGLang goes by the architecture alone."""

    def read(name: str) -> Any:
        revision = getattr(config, "revision", None)
        path = cached_file(
            config.model_path,
            name,
            revision=revision,
            _raise_exceptions_for_missing_entries=False,
            _raise_exceptions_for_connection_errors=False,
        )
        return json.loads(Path(path).read_bytes()) if path else []

    pooling = None
    for stage in read("modules.json"):
        kind = stage["type"].rpartition(".")[2]
        refuse({f"a {kind} stage": kind not in ("Transformer", "Pooling", "Normalize")})
        if kind == "Pooling":
            stated = dict(read(f"{stage['path']}/config.json"))
            flags = [
                name.removeprefix("pooling_mode_") for name, on in stated.items() if on is True
            ]
            modes = [stated["pooling_mode"]] if "pooling_mode" in stated else flags
            mode = " and ".join(str(mode) for mode in modes if mode != "include_prompt")
            refuse({f"pooling by {mode or 'an unstated mode'}": mode not in _POOLINGS})
            pooling = _POOLINGS[mode]
    return pooling
